"""What a user's program can rely on, read from the installed laguna-lab, and its comparison with the release's.

python -m tests.release.surface FILE    # how surface.json was written, on 41dbc83

Each section takes an empty folder to work in. It goes by documented names only, so that the internals may change.
"""

import inspect
import json
import os
import pkgutil
import sys
import tempfile
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from unittest.mock import patch

import numpy as np
import typer

import laguna_lab
from laguna_lab import lab
from . import RELEASE, stored
from .commands import command_line, listening, run

REQUIRED = "(required)"
MODULES = "laguna_lab", "laguna_lab.lab", "laguna_lab.lab.plots", "laguna_export"
METHODS = {
    "laguna_lab.Model": "logits generate chat close __enter__",
    "laguna_lab.lab.Policy": "__init__ requested admitted evicted victim worth",
    "laguna_lab.lab.ScoredPolicy": "__init__ requested admitted evicted victim worth scores",
    "laguna_lab.lab.Lookahead": "__init__ guess requested",
    "laguna_lab.lab.Trace": "only",
}
STATS = """prefill_tokens prefill_seconds prefill_tok_s reused_tokens drafted_tokens accepted_tokens decode_tokens
    decode_seconds decode_tok_s hits misses hit_rate prefetch_hits wasted_guesses bytes_read stall_seconds
    bytes_per_token peak_rss_bytes"""
POLICIES = "lru", "lru-layer", "lfu", "lfru", "ema", "due", "fifo", "random", "s3-fifo", "belady"
# Clients branch on these, so their values count too.
WORDS = {"object", "role", "type", "code", "param", "status", "state", "kind", "finish_reason", "backend", "policy"}

SAMPLING = {"max_tokens": 9, "temperature": 0.5, "top_k": 1, "top_p": 0.9, "min_p": 0.1, "seed": 1, "stop": ["never"]}
SAMPLING |= {"repetition_penalty": 1.01, "presence_penalty": 0.1, "frequency_penalty": 0.1}
MESSAGES = [{"role": "system", "content": "Add."}, {"role": "user", "content": [{"type": "text", "text": "One"}]}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}]


def breaks(released, today, where=""):
    """What would break a program that was written for the release. Additions do not, unless they are required."""
    if isinstance(released, dict) and isinstance(today, dict):
        for name, value in released.items():
            if name in today:
                yield from breaks(value, today[name], f"{where}/{name}")
            else:
                yield f"{where}/{name} is gone"
        for name, value in today.items():
            if name not in released and isinstance(value, dict) and value.get("default") == REQUIRED:
                yield f"{where}/{name} is new, and required"
    elif released != (today[: len(released)] if isinstance(released, list) else today) and released != REQUIRED:
        yield f"{where} was {released}, and is {today}"


def signature(function):
    positional, parameters = [], {}
    for each in inspect.signature(function).parameters.values():
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            parameters["*" if each.kind == each.VAR_POSITIONAL else "**"] = {}
            continue
        positional += [each.name] * (each.kind != each.KEYWORD_ONLY)
        default = REQUIRED if each.default is each.empty else repr(each.default)
        parameters[each.name] = {"default": default} | ({} if each.kind == each.POSITIONAL_ONLY else {"named": True})
    return {"positional": positional, "parameters": parameters}


def signatures(work):
    found = {}
    for module in MODULES:
        for name in pkgutil.resolve_name(module).__all__:
            value = pkgutil.resolve_name(f"{module}:{name}")
            found[f"{module}.{name}"] = {} if isinstance(value, type) else signature(value)
    for owner, names in METHODS.items():
        kind = pkgutil.resolve_name(owner)
        found[owner] = {name: signature(getattr(kind, name)) for name in names.split() if hasattr(kind, name)}
    return found


def command_flags(command):
    positional, parameters = [], {}
    for each in command.params:
        about = {"default": REQUIRED if each.required else json.dumps(each.default, default=str)}
        about["switch"] = getattr(each, "is_flag", False)
        about |= {"repeats": True} if each.multiple or each.nargs == -1 else {}
        about |= {"variable": each.envvar} if each.envvar else {}
        positional += [each.name] * (each.param_type_name == "argument")
        parameters |= dict.fromkeys([*each.opts, *each.secondary_opts], about)
    return {"positional": positional, "parameters": parameters}


def flags(work):
    """Of the commands that the entry points hand to typer, wherever those are defined."""
    found, build = {}, typer.main.get_command
    for program in ("laguna-lab", "laguna-export"):
        with patch("typer.main.get_command", wraps=build) as watched:
            run(program, "--help")
        root = build(watched.call_args.args[0])
        found[program] = command_flags(root)
        found |= {f"{program} {name}": command_flags(each) for name, each in getattr(root, "commands", {}).items()}
    return found


def leaves(value, path=""):
    if isinstance(value, dict):
        for name, each in value.items():
            by_token = path.endswith(".logprobs.top_logprobs[]")
            yield from leaves(each, f"{path}.{'*' if by_token else name}")
    elif isinstance(value, list | tuple):
        yield f"{path}[]", None
        for each in value:
            yield from leaves(each, f"{path}[]")
    else:
        yield path, value


def keys(value):
    """Each path in a JSON value, with the types that it has there. Null goes with any."""
    found = {}
    for path, leaf in leaves(value):
        kinds = found.setdefault(path.lstrip("."), {})
        if isinstance(leaf, str):
            kinds[repr(leaf) if path.rpartition(".")[2] in WORDS else "string"] = True
        elif isinstance(leaf, np.ndarray):
            kinds[f"{leaf.ndim} axes of {leaf.dtype if leaf.dtype.kind == 'f' else 'integers'}"] = True
        elif leaf is not None:
            kinds["boolean" if isinstance(leaf, bool) else "number" if np.isreal(leaf) else "object"] = True
    return found


def members(names, *objects):
    return keys([{name: getattr(each, name) for name in names.split() if hasattr(each, name)} for each in objects])


def parrot(work):
    """A model whose every chat turn has reasoning, text and a tool call, on any CPU."""
    return stored.unpack("parrot.zip", work / "parrot") / "parrot"


def results(work):
    """What the Python API returns, and what it hands to a user's own functions and classes."""
    requests, places, options = [], [], SAMPLING | {"stop_ids": [0], "speculate": True}

    class Watching(lab.ScoredPolicy):
        def requested(self, request):
            requests.append(request)

        def scores(self):
            return self.routing_ema

    with laguna_lab.load(parrot(work), expert_slots=3, policy=Watching, prefetch=lab.Lookahead) as model:
        before, events = model.stats, list(model.chat(MESSAGES, TOOLS, thinking=True, thinking_budget=5, **options))
        found = {
            "model": members("name vocab_size context threads expert_slots", model),
            "logits": keys({"logits": model.logits("ab")}),
            "token": members("id text finish_reason", *model.generate("<think>", **options | {"max_tokens": 2})),
            "event": members("kind text finish_reason", *events),
            "tool_call": members("id name arguments", *(event.tool_call for event in events)),
            "stats": members(STATS, model.stats - before),
            "request": members("layer chosen experts prefill", *requests),
        }
    with laguna_lab.load(stored.unpack("models.zip", work / "laguna") / "models" / "owner--tiny") as model:
        found["activations"] = keys(lab.activations(model, [1, 2, 3]))
        with lab.hook(model, "layers.1.q", lambda value, where: places.append(where)):
            model.logits([1, 2, 3])
        found["where"] = members("name layer start", *places)
    replay = lab.simulate(RELEASE / "nano.trace", "ema", 40, prefetch=True, disk_speed=3)
    found["replay"] = members("hits misses hit_rate prefetch_hits wasted_guesses bytes_per_token tok_s", replay)
    found["sweep"] = keys(lab.sweep(RELEASE / "nano.trace", POLICIES, [40], disk_speed=3))
    return found


def requests():
    """By name: a method, a path and a body. Between them they have every field that the release accepted."""
    common = SAMPLING | {"model": "any", "user": "me", "n": 1, "logit_bias": {}, "metadata": {"a": "b"}, "store": True}
    common |= {"service_tier": "auto", "prompt_cache_key": "k", "prompt_cache_retention": "24h", "cache_prompt": True}
    common |= {"safety_identifier": "me", "prediction": {"type": "content", "content": "a"}, "modalities": ["text"]}
    text = common | {"prompt": "<think>", "max_tokens": 3, "logprobs": 2, "best_of": 1, "echo": False, "suffix": ""}
    plain = {"messages": MESSAGES, "reasoning_effort": "low"}
    chat = common | plain | {"tools": TOOLS, "tool_choice": "auto", "parallel_tool_calls": True}
    chat |= {"logprobs": True, "top_logprobs": 1, "max_completion_tokens": 9, "response_format": {"type": "text"}}
    chat |= {"thinking_budget": 5, "chat_template_kwargs": {"enable_thinking": True}}
    stream = {"stream": True, "stream_options": {"include_usage": True, "include_obfuscation": False}}
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    history = [*MESSAGES, {"role": "assistant", "content": None, "reasoning_content": "t", "tool_calls": [call]}]
    short, schema = plain | {"max_tokens": 4}, {"name": "one", "schema": {"const": 1}}
    chats = {
        "whole": chat,
        "streamed": chat | stream,
        "a tool's result": plain | {"messages": [*history, {"role": "tool", "tool_call_id": "1", "content": "1"}]},
        "a required tool": short | {"tools": TOOLS, "tool_choice": "required"},
        "a named tool": short | {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "add"}}},
        "json_object": plain | {"max_tokens": 3, "response_format": {"type": "json_object"}},
        "json_schema": plain | {"response_format": {"type": "json_schema", "json_schema": schema}},
        "an unknown field": plain | {"unknown": 1},
    }
    chats |= {
        f"effort {effort}": plain | {"reasoning_effort": effort, "max_tokens": 1}
        for effort in ("none", "minimal", "medium", "high", "xhigh")
    }
    texts = {"whole": text, "streamed": text | stream, "ids": text | {"prompt": [1]}, "too long": {"prompt": [1] * 999}}
    found = {}
    for path, bodies in (("/v1/chat/completions", chats), ("/v1/completions", texts)):
        found |= {f"POST {path}, {name}": ("POST", path, json.dumps(body)) for name, body in bodies.items()}
    paths = "/v1/models", "/health", "/props", "/experts", "/profile", "/unknown"  # last, when the cache has experts
    return found | {f"GET {path}": ("GET", path, None) for path in paths}


def answer(address, method, path, body=None, key="key"):
    with closing(HTTPConnection(address.removeprefix("http://"), timeout=240)) as connection:  # kernels may be compiled
        connection.request(method, path, body, {"Authorization": f"Bearer {key}", "Content-Type": "application/json"})
        response = connection.getresponse()
        text, found = response.read().decode(), {"status": response.status}
    found["type"] = response.headers.get_content_type()
    if found["type"] != "text/event-stream":
        return found | {"keys": keys(json.loads(text))}
    *events, last = (line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: "))
    return found | {"keys": keys([json.loads(event) for event in events]), "last": last}


def routes(work):
    command = command_line("laguna-lab", "serve", parrot(work), "--port", 0, "--threads", 1, "--context", 500)
    with listening(command, LAGUNA_LAB_API_KEY="key") as address:
        found = {name: answer(address, *request) for name, request in requests().items()}
        for path in ("/health", "/props"):
            found[f"GET {path}, a wrong key"] = answer(address, "GET", path, key="wrong")
    return found


def printed(program, *arguments):
    return keys(json.loads(run(program, *arguments, "--json")))


def outputs(work):
    """What commands print under --json."""
    text = work / "text.txt"
    model = stored.unpack("models.zip", work) / "models" / "owner--tiny"
    text.write_text("A few words to score. " * 4)
    with patch.dict(os.environ, LAGUNA_LAB_MODELS=str(model.parent)):
        return {
            "list": printed("laguna-lab", "list"),
            "eval": printed("laguna-lab", "eval", model, text, "--reference", model, "--window", 32),
            "simulate": printed("laguna-lab", "simulate", RELEASE / "nano.trace", "--slots", 40, "--disk-speed", 3),
        }


def measurements(work):
    """The same for the commands that take seconds."""
    root = stored.unpack("exports.zip", work)
    model, few = root / "container", ("--new-tokens", 3, "--expert-slots", 3, "--threads", 1)
    return {
        "bench": printed("laguna-lab", "bench", model, "--prompt-tokens", 8, "--follow-up-tokens", 2, *few),
        "plan": printed("laguna-lab", "plan", model, "--disk-speed", 3, "--vram", "12GB", "--threads", 1),
        "ab": printed("laguna-lab", "ab", model, "lru", "ema,prefetch=off", "--rounds", 2, "--out", work / "ab", *few),
        "export --check": printed("laguna-export", root / "cpu-device", "--check", "--tokens", 8),
    }


QUICK = signatures, flags, results, routes, outputs


def released(section):
    return stored.read_json(RELEASE / "surface.json")[section.__name__]


def as_text(value, indent=""):
    """JSON, with whatever is short on one line."""
    if len(line := json.dumps(value)) <= 100 or not isinstance(value, dict):
        return line
    lines = (f"{indent} {json.dumps(name)}: {as_text(each, indent + ' ')}" for name, each in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


if __name__ == "__main__":
    surface = {}
    for section in (*QUICK, measurements):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["LAGUNA_LAB_MODELS"] = f"{folder}/models"
            surface[section.__name__] = section(Path(folder))
    with open(sys.argv[1], "x", encoding="utf-8") as file:
        file.write(as_text(surface) + "\n")
