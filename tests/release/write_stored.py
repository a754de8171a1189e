"""How the files of tests/data/release-41dbc83 were written. It runs on that commit only, and overwrites nothing.

python -m tests.release.write_stored FOLDER

No test imports this. To stop work halfway it patches that commit's internals.
"""

import json
import os
import pkgutil
import shutil
import subprocess
import sys
import tempfile
import zipfile
from contextlib import suppress
from itertools import count, pairwise
from pathlib import Path
from unittest.mock import patch

import numpy as np

import laguna_export
import laguna_lab
from laguna_lab import lab
from .. import gguf_files, tiny
from ..stand_in_hub import Hub
from . import stored
from .browser import app_page, ask
from .commands import run

FAMILIES = "laguna-xs-2.1", "laguna-m.1", "granite", "olmoe", "qwen3-moe", "llama-linear", "llama-yarn", "llama-3"
CALL = "<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"


def small_config(name):
    config = tiny.config_of(name) | {"hidden_size": 32, "intermediate_size": 32}
    if config["model_type"] == "laguna":
        config = {key: value[:3] if isinstance(value, list) else value for key, value in config.items()}
        config |= {"num_hidden_layers": 3, "head_dim": 16, "num_key_value_heads": 1}
        config |= {"num_experts": 4, "num_experts_per_tok": 2, "mlp_layer_types": ["dense", "sparse", "sparse"]}
        config |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    elif config["model_type"] != "llama":
        config["num_local_experts" if name == "granite" else "num_experts"] = 4
    return config


def small_checkpoint(folder, name="laguna-s", **options):
    """Without the huge weights of tests/tiny.py, which would hide an error in any other."""
    config = small_config(name)
    tensors = tiny.random_tensors(config)
    for tensor in tensors.values():
        if tensor.std() > 1.1:
            tensor /= tensor.std() * tensor.shape[-1] ** 0.5
    return tiny.write_checkpoint(folder, config, tensors, "bfloat16", **options)


def save_logits(folder):
    with laguna_lab.load(folder, profile=False) as model:
        np.save(f"{folder}.npy", model.logits(stored.PROMPT[:40])[4::5])


def containers(root, work):
    for name in FAMILIES:
        save_logits(laguna_lab.convert(small_checkpoint(work / name, name, text=False), root / name))
    source = work / "mixed.gguf"
    gguf_files.write_gguf(source, small_config("granite"), lambda name: "Q4_1" if "_exps" in name else "Q5_1")
    precision = {"layers.0.attention": "int4", "layers.1.attention.out": "f32", "layers.1.experts.down": "int8"}
    save_logits(laguna_lab.convert(source, root / "spread", precision=precision, drives=[root / "second-drive"]))


def exports(root, work):
    container = laguna_lab.convert(small_checkpoint(work / "tiny"), root / "container")
    for place in ("device", "host"):
        save_logits(laguna_export.export(container, root / f"cpu-{place}", "cpu", place))
    for target in ("cuda", "webgpu"):
        laguna_export.export(container, root / target, target)
    with stopped_at("laguna_export.writer", "write_file", 11), suppress(KeyboardInterrupt):
        laguna_export.export(container, root / "unfinished")


def stopped_at(owner, name, call):
    """Ctrl-C arrives just before that call of a function."""
    owner, calls = pkgutil.resolve_name(owner), count(1)
    function = getattr(owner, name)

    def stopping(*arguments):
        if next(calls) == call:
            raise KeyboardInterrupt
        return function(*arguments)

    return patch.object(owner, name, stopping)


def interrupt(source, dest):
    """Leaves an unfinished conversion, and beside it the text whose hash is its journal's key."""

    def keep(recipe):
        Path(f"{dest}.recipe").write_text(ascii(recipe))
        return ascii(recipe)

    with (
        patch("laguna_lab.store.convert.ascii", keep, create=True),
        patch("laguna_lab.store.output.SAVE_BYTES", 1),
        patch("laguna_lab.checkpoints.hub.PAUSES", (0,) * 8),
        stopped_at("laguna_lab.store.output:Output", "write", 62 if os.path.exists(source) else 0),
        suppress(KeyboardInterrupt, laguna_lab.LagunaError),
    ):
        laguna_lab.convert(source, dest)


def conversions(root, work):
    source = small_checkpoint(root / "hub" / stored.HUB_ID, shards=3)
    stored.set_back(root)
    interrupt(source, root / "from-disk")
    with Hub(root / "hub") as hub:
        hub.send_weights = lambda name, start, body: [body[: 5000 * (not start)] if "00003-of" in name else body]
        script = f"from {__spec__.name} import interrupt; interrupt({stored.HUB_ID!r}, {str(root / 'from-hub')!r})"
        subprocess.run([sys.executable, "-c", script], env=hub.environment() | {"HF_HOME": str(work)}, check=True)
    whole = laguna_lab.convert(source)
    assert whole.name == stored.converted_name(source)
    shutil.copytree(whole, root / "whole")


def models(root, work):
    small_checkpoint(work / stored.HUB_ID)
    os.environ["LAGUNA_LAB_MODELS"] = str(root / "models")
    with Hub(work) as hub:
        script = f"import laguna_lab; laguna_lab.convert({stored.HUB_ID!r}, None, 'f32', 'f32')"
        subprocess.run([sys.executable, "-c", script], env=hub.environment(), check=True)
    for kv in ("f32", "f16", "int8"):
        with laguna_lab.load(stored.HUB_ID, kv=kv, prefix_cache="9MB") as model:
            list(model.generate(stored.PROMPT, max_tokens=1))
    for path in list((root / "models" / ".prefixes").iterdir()):
        header, *rest = stored.read_prefix(path)
        assert stored.write_prefix(work, header, *rest, header["owner"]["isa"]).name == path.name
        if header["length"] < len(stored.PROMPT):
            path.unlink()


def parrot(root, work):
    """Each token decides the next: it thinks "t", says "a", calls a tool and ends its turn."""
    config, tokenizer = small_config("olmoe"), tiny.byte_tokenizer()
    tokenizer.add_tokens([CALL])
    chain = [tokenizer.token_to_id(text) for text in ("<think>", "t", "</think>", "a", CALL, "</assistant>")]
    tensors = {name: 0 * tensor + (tensor.ndim == 1) for name, tensor in tiny.random_tensors(config).items()}
    for column, (token, following) in enumerate(pairwise(chain)):
        tensors["model.embed_tokens.weight"][token, column] = 1
        tensors["lm_head.weight"][following, column] = 10
    source = tiny.write_checkpoint(work / "parrot", config, tensors)
    tokenizer.save(str(source / "tokenizer.json"))
    calls = "{% for call in message.tool_calls or [] %}" + CALL + "{% endfor %}</assistant>"
    (source / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("</assistant>", calls))
    laguna_lab.convert(source, root / "parrot")


def archive(write, dest):
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as work:
        root = Path(root).resolve()
        os.environ["LAGUNA_LAB_MODELS"] = f"{work}/models"
        write(root, Path(work))
        files = {path: path.read_bytes() for path in sorted(root.rglob("*")) if path.is_file()}
        stored.relocate(root, str(root), str(root))
        assert files == {path: path.read_bytes() for path in files}, "relocate must write what the release does"
        stored.relocate(root, str(root), stored.PLACEHOLDER)
        with zipfile.ZipFile(dest, "x") as packed:
            for path in files:
                assert tempfile.gettempdir().encode() not in path.read_bytes(), path
                packed.writestr(zipfile.ZipInfo(str(path.relative_to(root))), path.read_bytes(), zipfile.ZIP_DEFLATED)


def lab_files(dest):
    with laguna_lab.load("nano") as model:  # a usage profile, for `pin`
        model.logits("import os")
    with laguna_lab.load("nano", expert_slots=40, pin=3) as model, lab.record(model) as recording:
        for topic, prompt in (("code", "def fib(n):"), ("prose", "# Café")):
            recording.topic(topic)
            list(model.generate(prompt, max_tokens=10, seed=0, stop_ids=[]))
    for name in ("nano.trace", "nano.csv", "nano.csv.gz"):
        lab.write_trace(recording.trace, dest / name)
    flags = "--expert-slots", 40, "--rounds", 2, "--new-tokens", 4, "--out", dest / "ab-report"
    run("laguna-lab", "ab", "nano", "lru", "ema,prefetch=off", *flags)
    (dest / "ab-report.html").unlink()


def browser_storage(dest):
    with app_page("nano") as page:
        page.get_by_text("System prompt, thinking and sampling").click()
        page.wait_for_timeout(3000)  # the model's defaults arrive
        page.get_by_label("Most new tokens").fill("40")
        page.get_by_label("Thinking budget").fill("6")
        page.get_by_label("Seed").fill("1")
        page.get_by_label("System prompt", exact=True).fill("Be brief.")
        page.get_by_label("Think before answering").check()
        ask(page, "Add two numbers.")
        ask(page, "Now in a café, with <b>tags</b>.")
        page.get_by_role("button", name="New chat").click()
        page.get_by_test_id("user").first.wait_for(state="detached")
        page.get_by_label("Think before answering").uncheck()
        page.get_by_label("System prompt", exact=True).fill("")
        ask(page, "Return the name of the file.")
        storage = page.evaluate("({...localStorage})")
    (dest / "local-storage.json").write_text(json.dumps(storage, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    for write in (containers, exports, conversions, models, parrot):
        archive(write, folder / f"{write.__name__}.zip")
    with tempfile.TemporaryDirectory() as os.environ["LAGUNA_LAB_MODELS"]:
        lab_files(folder)
        browser_storage(folder)
