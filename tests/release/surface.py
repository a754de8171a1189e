"""What a user's program can see of the installed laguna-lab, as a list of facts.

Each section takes an empty folder to work in, and yields facts. write_surface.py ran the sections on 466a682, and
stored the facts that its docs show. They must all still be true.
"""

import inspect
import json
import os
import pkgutil
from contextlib import closing, suppress
from http.client import HTTPConnection
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import typer

import laguna_export
import laguna_lab
from laguna_lab import lab
from . import DATA, RELEASE, stored
from .commands import command_line, listening, run

FILE = DATA / "release-466a682" / "surface.json"
MODULES = "laguna_lab", "laguna_lab.lab", "laguna_lab.lab.plots", "laguna_export"
METHODS = {
    "laguna_lab.Model": "logits generate chat close",
    "laguna_lab.lab.Policy": "__init__ requested admitted evicted victim worth cached_mask",
    "laguna_lab.lab.ScoredPolicy": "scores",
    "laguna_lab.lab.Lookahead": "guess requested",
    "laguna_lab.lab.Trace": "only",
    "laguna_lab.lab.Table": "to_pandas",
}
POLICIES = "due", "knn", "ema", "lru", "lru-layer", "lfu", "lfru", "s3-fifo", "fifo", "random", "belady"
# Programs branch on the values of these keys, so the values are facts too.
ENUMS = {"object", "role", "type", "code", "status", "state", "kind", "finish_reason", "stop_reason", "policy"}

SAMPLING = {"temperature": 0.5, "top_k": 1, "top_p": 0.9, "min_p": 0.1, "seed": 1}
SAMPLING |= {"repetition_penalty": 1.01, "presence_penalty": 0.1, "frequency_penalty": 0.1}
MESSAGES = [{"role": "system", "content": "Add."}, {"role": "user", "content": [{"type": "text", "text": "One"}]}]
FUNCTION = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]


class Fact(NamedTuple):
    """Such as that "laguna_lab.load" "takes ram=". A user relies on it if the docs of the subject show `names`."""

    subject: str
    text: str
    names: tuple = ()


def broken(documented, facts):
    """The facts of `documented`, a list of texts for each subject, that are not among `facts`."""
    true = {(fact.subject, fact.text) for fact in facts}
    return [
        f"{subject} {text}" for subject in documented for text in documented[subject] if (subject, text) not in true
    ]


def documented(section):
    return stored.read_json(FILE)[section.__name__]


def signature_facts(subject, function):
    signature = inspect.signature(function)
    named = [each for each in signature.parameters.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    yield Fact(subject, "exists")
    for count, each in enumerate(named, 1):
        optional = each.default is not each.empty
        with suppress(TypeError):
            signature.bind(*range(count))
            yield Fact(subject, f"can be called with {count} arguments", (each.name,) * optional)
        if each.kind != each.KEYWORD_ONLY:
            yield Fact(subject, f"has {each.name} as argument {count}", (each.name,))
        if each.kind != each.POSITIONAL_ONLY:
            yield Fact(subject, f"takes {each.name}=", (each.name,))
        if optional:
            yield Fact(subject, f"has the default {each.name}={each.default!r}", (each.name, str(each.default)))


def signatures(work):
    for module in MODULES:
        for name in pkgutil.resolve_name(module).__all__:
            value, subject = pkgutil.resolve_name(f"{module}:{name}"), f"{module}.{name}"
            yield from [Fact(subject, "exists")] if isinstance(value, type) else signature_facts(subject, value)
    for owner, names in METHODS.items():
        for name in names.split():
            yield from signature_facts(f"{owner}.{name}", getattr(pkgutil.resolve_name(owner), name))


def command_facts(subject, command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for count in range(sum(each.required for each in command.params), len(arguments) + 1):
        yield Fact(subject, f"can be run with {count} arguments")
    for each in command.params:
        for flag in [] if each in arguments else [*each.opts, *each.secondary_opts]:
            yield Fact(subject, f"takes {flag}" + " VALUE" * (not each.is_flag), (flag,))
            if each.multiple:
                yield Fact(subject, f"takes {flag} repeatedly", (flag,))
            if each.envvar:
                yield Fact(subject, f"reads {flag} from {each.envvar}", (flag, each.envvar))
            if each.default is not None and not each.is_flag:
                yield Fact(subject, f"has the default {flag}={each.default}", (flag, str(each.default)))


def flags(work):
    """Of the commands that the entry points hand to typer, wherever those are defined."""
    build = typer.main.get_command
    for program in ("laguna-lab", "laguna-export"):
        with patch("typer.main.get_command", wraps=build) as watched:
            run(program, "--help")
        root = build(watched.call_args.args[0])
        yield from command_facts(program, root)
        for name, command in getattr(root, "commands", {}).items():
            yield from command_facts(f"{program} {name}", command)


def key_facts(subject, value, path=()):
    """The path of each key in a JSON value, and the type that is there. Null stands for any type."""
    where = ".".join(path)
    if path:
        yield Fact(subject, f"has {where}", path)
    if isinstance(value, dict):
        any_key = path[-2:] == ("logprobs", "top_logprobs") or path == ("memory",)  # tokens; a plan's moments
        for name, each in value.items():
            yield from key_facts(subject, each, (*path, "*" if any_key else name))
    elif isinstance(value, list | tuple):
        yield Fact(subject, f"has {where or 'rows'} as a list", path)
        for each in value:
            yield from key_facts(subject, each, path)
    elif isinstance(value, str) and path[-1] in ENUMS:
        yield Fact(subject, f"has {where} as {value!r}", (*path, value))
    elif isinstance(value, np.ndarray):
        yield Fact(
            subject, f"has {where} as {value.ndim} axes of {'floats' if value.dtype.kind == 'f' else 'ints'}", path
        )
    elif isinstance(value, str | int | float | np.number):
        kind = "text" if isinstance(value, str) else "a boolean" if isinstance(value, bool) else "a number"
        yield Fact(subject, f"has {where} as {kind}", path)


def member_facts(subject, names, *objects):
    for each in filter(None, objects):
        yield from key_facts(subject, {name: getattr(each, name) for name in names.split()})


def parrot(work):
    """A model whose every chat turn has reasoning, text and a tool call, on any CPU."""
    return stored.unpack("parrot.zip", work / "parrot") / "parrot"


def results(work):
    """What the Python API returns, and what it hands to a user's own functions and classes."""
    requests, places = [], []
    options = SAMPLING | {"stop": ["never"], "stop_ids": [0], "logit_bias": {0: -1}, "speculate": True}
    counts = "hits misses hit_rate prefetch_hits wasted_guesses bytes_per_token"
    stats = f"""{counts} prefill_tokens prefill_seconds prefill_tok_s reused_tokens drafted_tokens accepted_tokens
        decode_tokens decode_seconds decode_tok_s device_hits bytes_read stall_seconds peak_rss_bytes"""

    class Watching(lab.ScoredPolicy):
        def requested(self, request):
            requests.append(request)

        def scores(self):
            return self.routing_ema

    with laguna_lab.load(parrot(work), expert_slots=3, policy=Watching, prefetch=lab.Lookahead) as model:
        before = model.stats
        events = list(model.chat(MESSAGES, TOOLS, thinking=True, thinking_budget=5, max_tokens=9, **options))
        yield from member_facts("model", "name vocab_size context threads expert_slots", model)
        yield from key_facts("model", {"logits": model.logits("ab"), "cached_mask": model.cache.cached_mask()})
        yield from member_facts("token", "id text finish_reason", *model.generate("<think>", max_tokens=2, **options))
        yield from member_facts("event", "kind text finish_reason", *events)
        yield from member_facts("event.tool_call", "id name arguments", *(event.tool_call for event in events))
        yield from member_facts("model.stats", stats, model.stats - before)
        yield from member_facts("a policy's request", "layer chosen experts prefill", *requests)
        for table in (lab.tokens, lab.token_losses, lab.logit_lens):
            yield from key_facts(f"lab.{table.__name__}()", table(model, "abc"))
    with laguna_lab.load(stored.unpack("models.zip", work / "laguna") / "models" / "owner--tiny") as model:
        yield from key_facts("lab.activations()", lab.activations(model, [1, 2, 3], ["embedding", "layers.1.*"]))
        with lab.hook(model, "layers.1.q", lambda value, where: places.append(where)):
            model.logits([1, 2, 3])
        yield from member_facts("a hook's where", "name layer start", *places)
    trace = RELEASE / "nano.trace"
    yield from member_facts("lab.simulate()", f"{counts} tok_s", lab.simulate(trace, "ema", 40, disk_speed=3))
    yield from key_facts("lab.sweep()", lab.sweep(trace, POLICIES, [40], disk_speed=3))
    yield from key_facts("lab.recall()", lab.recall(trace))
    yield from key_facts("lab.top_tokens()", lab.top_tokens(trace, 1, int(lab.read_trace(trace)["experts"][0])))


def posts():
    """Bodies by route and name. Between them, they have the fields of docs/server.md."""
    stream, schema = {"stream": True}, {"name": "one", "schema": {"const": 1}}
    usage = stream | {"stream_options": {"include_usage": True}}
    choices = SAMPLING | {"model": "any", "n": 1, "logit_bias": {}, "stop": ["never"], "metadata": {}, "user": "me"}
    text = choices | {"prompt": "<think>", "max_tokens": 3, "logprobs": 2}
    plain = {"messages": MESSAGES, "reasoning_effort": "low", "max_tokens": 9}
    calls = {"tool_choice": "auto", "parallel_tool_calls": True}
    chat = choices | plain | calls | {"tools": TOOLS, "logprobs": True, "top_logprobs": 1, "max_completion_tokens": 9}
    chat |= {"thinking_budget": 5, "chat_template_kwargs": {"enable_thinking": True}, "keep_alive": "5m"}
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    history = [*MESSAGES, {"role": "assistant", "content": None, "reasoning_content": "t", "tool_calls": [call]}]
    response = SAMPLING | calls | {"input": "One", "instructions": "Add.", "tools": [{"type": "function", **FUNCTION}]}
    response |= {"reasoning": {"effort": "low"}, "max_output_tokens": 9, "truncation": "auto", "store": True}
    counted = {"messages": MESSAGES[1:], "system": "Add.", "thinking": {"type": "enabled", "budget_tokens": 5}}
    counted |= {"tools": [{"name": "add", "input_schema": FUNCTION["parameters"]}]}
    message = SAMPLING | counted | {"max_tokens": 9, "stop_sequences": ["never"], "metadata": {"user_id": "me"}}
    efforts = "none", "minimal", "medium", "high", "xhigh", "max"
    return {
        "/v1/chat/completions": {
            "whole": chat,
            "streamed": chat | usage | {"tool_stream": True},
            "a tool's result": plain | {"messages": [*history, {"role": "tool", "tool_call_id": "1", "content": "1"}]},
            "a required tool": plain | {"tools": TOOLS, "tool_choice": "required", "max_tokens": 4},
            "json_object": plain | {"max_tokens": 3, "response_format": {"type": "json_object"}},
            "json_schema": plain | {"response_format": {"type": "json_schema", "json_schema": schema}},
            "directly": {"messages": MESSAGES, "enable_thinking": True, "preserve_thinking": True, "max_tokens": 1},
            "an unknown field": plain | {"unknown": 1},
            "an unsupported field": plain | {"audio": {}},
            **{effort: plain | {"reasoning_effort": effort, "verbosity": "low", "max_tokens": 1} for effort in efforts},
        },
        "/v1/completions": {
            "whole": text,
            "streamed": text | usage,
            "ids": text | {"prompt": [1]},
            "too long": {"prompt": [1] * 999},
        },
        "/v1/responses": {"whole": response, "streamed": response | stream},
        "/v1/messages": {"whole": message, "streamed": message | stream},
        "/v1/messages/count_tokens": {"whole": counted},
        "/tokenize": {
            "llama.cpp's": {"content": "ab", "add_special": True, "with_pieces": False},
            "vLLM's": {"prompt": "ab", "add_special_tokens": True},
        },
        "/detokenize": {"whole": {"tokens": [1, 2]}},
    }


def ask(address, method, path, body=None, key="key"):
    """The status, and the answer: its JSON, that of each event of a stream, or the names of the metrics."""
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    with closing(HTTPConnection(address.removeprefix("http://"), timeout=240)) as connection:  # kernels may be compiled
        connection.request(method, path, body and json.dumps(body), headers)
        response = connection.getresponse()
        text, kind = response.read().decode(), response.headers.get_content_type()
    if kind == "text/event-stream":
        return response.status, [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    if path == "/metrics":
        return response.status, {line.split()[2]: None for line in text.splitlines() if line.startswith("# TYPE")}
    return response.status, json.loads(text)


def routes(work):
    def facts(method, path, name="", body=None, key="key", response_id=None):
        status, answer = ask(address, method, path.format(id=response_id or "parrot"), body, key)
        yield Fact(f"{method} {path}", f"answers {status}" + f" to: {name}" * bool(name))
        if body or status == 200:
            yield from key_facts(f"{method} {path}" + ", streamed" * (name == "streamed"), answer)

    command = command_line("laguna-lab", "serve", parrot(work), "--port", 0, "--threads", 1, "--context", 500)
    with listening(command, LAGUNA_LAB_API_KEY="key") as address:
        for path, bodies in posts().items():
            for name, body in bodies.items():
                yield from facts("POST", path, name, body)
        response_id = ask(address, "POST", "/v1/responses", {"input": "One", "max_output_tokens": 9})[1]["id"]
        for method in ("GET", "DELETE"):
            yield from facts(method, "/v1/responses/{id}", response_id=response_id)
        yield from facts("POST", "/v1/responses", "a deleted id", {"input": "A", "previous_response_id": response_id})
        for path in ("/v1/models", "/v1/models/{id}", "/health", "/metrics", "/props", "/experts", "/profile"):
            yield from facts("GET", path)
            yield from facts("GET", path, "a wrong key", key="wrong")


def printed(command, *arguments):
    output = run(*command.split(), *arguments, "--json")
    return key_facts(f"{command} --json", json.loads(output))


def outputs(work):
    """What commands print under --json."""
    text = work / "text.txt"
    model = stored.unpack("models.zip", work) / "models" / "owner--tiny"
    text.write_text("A few words to score. " * 4)
    with patch.dict(os.environ, LAGUNA_LAB_MODELS=str(model.parent)):
        yield from printed("laguna-lab list")
        yield from printed("laguna-lab show", model)
        yield from printed("laguna-lab eval", model, text, "--reference", model, "--window", 32, "--decode")
        yield from printed("laguna-lab simulate", RELEASE / "nano.trace", "--slots", 40, "--disk-speed", 3)


def measurements(work):
    """The same for what takes seconds."""
    root = stored.unpack("exports.zip", work)
    model, few = root / "container", ("--new-tokens", 3, "--expert-slots", 3, "--threads", 1)
    yield from printed("laguna-lab pull", "nano")
    yield from printed("laguna-lab bench", model, "--prompt-tokens", 8, "--follow-up-tokens", 2, *few)
    yield from printed("laguna-lab plan", model / "config.json", "--disk-speed", 3, "--vram", "12GB", "--threads", 1)
    yield from printed("laguna-lab ab", model, "lru", "ema,kv=int8", "--rounds", 2, "--out", work / "ab", *few)
    yield from printed("laguna-export --check", root / "cpu-device", "--tokens", 8)
    yield from key_facts("laguna_export.check()", laguna_export.check(root / "cpu-device", tokens=8, ram="2GB"))


QUICK = signatures, flags, results, routes, outputs
