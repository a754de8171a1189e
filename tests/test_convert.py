import errno
import hashlib
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import xxhash
from safetensors.numpy import load_file

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.weights.checkpoints.safetensors_file import read_header
from laguna_lab.weights.container import jobs, output
from laguna_lab.weights.container.verify import verify
from . import tiny

CONFIG = tiny.CONFIGS["laguna-s"]
Q = "model.layers.1.self_attn.q_proj.weight"
EXPERT = "model.layers.4.mlp.experts.11.down_proj.weight"


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def weights_of(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


def converted(tmp_path, name, tensors, config=CONFIG, **how):
    return laguna_lab.convert(tiny.write_checkpoint(tmp_path / name, config, tensors, **how), tmp_path / f"{name}-out")


def test_a_container_is_valid_aligned_and_checksummed(container):
    folder = container("laguna-odd-sizes")
    manifest = manifest_of(folder)
    assert (manifest["version"], manifest["source"]["name"]) == (3, "laguna-odd-sizes")
    assert {path.name for path in folder.iterdir()} == {"manifest.json", *manifest["files"]}
    for name, entry in manifest["files"].items():
        data = (folder / name).read_bytes()
        xxh3 = entry.pop("xxh3", None)
        assert (xxh3 is not None) == name.endswith(".safetensors")
        assert entry == {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    assert load_file(folder / "dense.safetensors")["norm"].shape == (37,)
    for layer in range(1, 5):
        path = folder / f"experts-{layer:03}.safetensors"
        records = load_file(path)["experts"]
        assert records.shape == (5, 4096)
        assert manifest_of(folder)["files"][path.name]["xxh3"] == "".join(map(xxhash.xxh3_64_hexdigest, records))
        assert read_header(path)["experts"].offset % 4096 == 0


@pytest.mark.parametrize(("dense", "embedding"), [("int4", "int8"), ("int8", "int8"), ("f32", "f32")])
def test_precision_is_per_matrix(container, dense, embedding):
    precision = manifest_of(container("laguna-s", "int4", dense))["precision"]
    assert precision["embedding"] == precision["head"] == embedding
    assert precision["layers.1.attention.qkv"] == precision["layers.1.mlp.down"] == dense
    assert (precision["layers.1.router"], precision["layers.1.experts.down"]) == ("f32", "int4")


@pytest.mark.parametrize(("dtype", "numpy_type"), [("bfloat16", ml_dtypes.bfloat16), ("float16", np.float16)])
def test_half_precision_shards_convert_like_their_float32_values(tmp_path, monkeypatch, dtype, numpy_type):
    tensors = {name: t.astype(numpy_type).astype(np.float32) for name, t in tiny.random_tensors(CONFIG).items()}
    expected = weights_of(converted(tmp_path, "whole", tensors))
    monkeypatch.setattr(jobs, "PIECE", 3000)  # and in pieces that straddle q, k and v
    assert weights_of(converted(tmp_path, "shards", tensors, dtype=dtype, shards=3)) == expected


def test_resaved_names_and_fused_experts(tmp_path, container):
    tensors = {}
    for name, tensor in tiny.random_tensors(CONFIG).items():
        tensors[name.replace("shared_expert.", "shared_experts.").replace("experts.e_score", "gate.e_score")] = tensor
    for prefix in (f"model.layers.{layer}.mlp.experts" for layer in range(1, 5)):
        gate, up, down = (
            np.stack([tensors.pop(f"{prefix}.{e}.{part}_proj.weight") for e in range(12)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": np.concatenate([gate, up], 1), f"{prefix}.down_proj": down}
    assert weights_of(converted(tmp_path, "fused", tensors)) == weights_of(container())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({EXPERT: None}, f"{EXPERT} is missing"),
        ({"model.layers.1.mlp.experts.e_score_correction_bias": None}, "e_score_correction_bias is missing"),
        ({Q: np.zeros((128, 64), np.float32)}, rf"{Q} .* shape \[128, 64\], but config.json calls for \[192, 64\]"),
        ({Q: np.zeros((192, 64), np.int8)}, f"{Q} .* is I8"),
        ({EXPERT: np.full((64, 32), np.nan, np.float32)}, f"{EXPERT} holds NaN"),
        ({EXPERT: np.full((64, 32), -1e9, np.float32)}, "too large for int4"),
        ({"model.layers.1.self_attn.sink": np.ones(6, np.float32)}, "self_attn.sink, for which config.json has no"),
    ],
)
def test_a_bad_tensor_is_named_and_leaves_no_model(tmp_path, change, message):
    tensors = {name: t for name, t in (tiny.random_tensors(CONFIG) | change).items() if t is not None}
    with pytest.raises(LagunaError, match=message):
        converted(tmp_path, "bad", tensors)
    assert not (tmp_path / "bad-out").exists()


SHARD = "model-00002-of-00002.safetensors"


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (SHARD, lambda data: data[:-1], f"{SHARD} is truncated: tensor"),
        (SHARD, lambda data: data[:100], "truncated"),
        (SHARD, lambda data: b"", "truncated"),
        (SHARD, lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (SHARD, lambda data: b"<!doctype html><p>Sign in", "is an HTML page"),
        (SHARD, lambda data: data[:8] + b"[" + data[9:], "damaged"),
        (SHARD, lambda data: data.replace(b"[64,32]", b"[64,33]", 1), "damaged header"),
        (SHARD, None, f"{SHARD} is missing"),
        ("model.safetensors.index.json", lambda data: data.replace(b'"model-', b'"../model-'), "in its folder"),
        ("config.json", None, "not a model"),
        ("config.json", lambda data: data[:-1], "config.json is not valid JSON"),
        ("config.json", lambda data: b"[" * 100_000, "config.json is not valid JSON"),
        ("config.json", lambda data: data[:-1] + b', "quantization_config": {"a": 1}}', "is not supported"),
        ("tokenizer.json", lambda data: b"{}", "not a valid tokenizer"),
        ("generation_config.json", lambda data: b'{"top_p": 7}', "generation_config.json: top_p"),
    ],
)
def test_a_bad_file_is_named(tmp_path, file, damage, message):
    path = tiny.write_checkpoint(tmp_path / "bad", CONFIG, shards=2) / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(LagunaError, match=message):
        laguna_lab.convert(tmp_path / "bad", tmp_path / "out")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_text_files_may_be_saved_by_any_editor(tmp_path, checkpoint, model, encoding):
    folder = shutil.copytree(checkpoint("laguna-s"), tmp_path / "édited copy")
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    messages = [{"role": "user", "content": "Hi"}]
    with laguna_lab.load(folder) as edited:
        assert list(edited.chat(messages, max_tokens=9)) == list(model.chat(messages, max_tokens=9))


def test_nothing_of_the_users_is_overwritten(tmp_path, checkpoint, own_container):
    source = checkpoint("llama")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "config.json").write_text("mine")
    refusals = {tmp_path / "mine": "not empty", source: "not empty", own_container: "already holds a model"}
    refusals |= {source / "config.json": "is a file", source / "config.json" / "below": "Cannot write"}
    before = {path: path.read_bytes() for path in [*tmp_path.glob("*/*"), *source.iterdir()]}
    for dest, message in refusals.items():
        with pytest.raises(LagunaError, match=message):
            laguna_lab.convert(source, dest)
    assert {path: path.read_bytes() for path in [*tmp_path.glob("*/*"), *source.iterdir()]} == before
    with pytest.raises(LagunaError, match="already a container"):
        laguna_lab.convert(own_container)
    with pytest.raises(LagunaError, match="int3, int4, int6, int8, f32, not 'int2'"):
        laguna_lab.convert(source, tmp_path / "again", experts="int2")


@pytest.fixture
def interrupt(monkeypatch):
    """interrupt(source, dest): a conversion that stops after 100 jobs. Returns the list of all later writes."""

    def run(source, dest, fault=KeyboardInterrupt(), raised=KeyboardInterrupt, **options):  # noqa: B008
        writes, write = [], output.Output.write

        def count(*args):
            writes.append(args[1])
            if len(writes) == 100 and faults:
                raise faults.pop()
            write(*args)

        faults = [fault]
        monkeypatch.setattr(output, "SAVE_BYTES", 1)
        monkeypatch.setattr(output.Output, "write", count)
        with pytest.raises(raised):
            laguna_lab.convert(source, dest, **options)
        writes.clear()
        return writes

    return run


@pytest.mark.parametrize(
    ("fault", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "Disk full"), LagunaError)]
)
def test_an_interrupted_conversion_goes_on(tmp_path, checkpoint, container, interrupt, fault, raised):
    expected = container()
    writes = interrupt(source := checkpoint("laguna-s"), dest := tmp_path / "out", fault, raised)
    with pytest.raises(LagunaError, match="unfinished conversion of .*laguna-s"):
        laguna_lab.convert(checkpoint("llama"), dest)
    assert manifest_of(laguna_lab.convert(source, dest)) == manifest_of(expected)
    assert "dense.safetensors" not in writes
    assert {path.name for path in dest.iterdir()} == {path.name for path in container().iterdir()}


@pytest.mark.parametrize("change", ["precision", "source", "file", "journal"])
def test_what_no_longer_holds_is_not_resumed(tmp_path, container, interrupt, change):
    source, dest = tiny.write_checkpoint(tmp_path / "source", CONFIG), tmp_path / "out"
    writes = interrupt(source, dest, experts="int8" if change == "precision" else None)
    if change == "source":
        os.utime(source / "model.safetensors", (0, 0))
    elif change != "precision":
        os.truncate(dest / ("dense.safetensors" if change == "file" else ".converting"), 50)
    assert weights_of(laguna_lab.convert(source, dest)) == weights_of(container())
    assert "dense.safetensors" in writes


def test_a_disk_that_is_too_small_is_refused_first(tmp_path, checkpoint, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(LagunaError, match="GB free"):
        laguna_lab.convert(checkpoint("laguna-s"), tmp_path / "out")


def test_a_kill_between_two_drives_manifests_can_be_resumed(tmp_path, checkpoint, monkeypatch):
    source, dest, drive, replace = checkpoint("laguna-s"), tmp_path / "out", tmp_path / "drive", os.replace
    with monkeypatch.context() as patched:
        patched.setattr(
            os, "replace", lambda old, new: sys.exit() if new == dest / "manifest.json" else replace(old, new)
        )
        with pytest.raises(SystemExit):
            laguna_lab.convert(source, dest, drives=[drive])
    assert (drive / "manifest.json").exists()
    assert verify(laguna_lab.convert(source, dest, drives=[drive])) == 11


def test_every_file_reaches_the_disk_before_the_manifest_appears(tmp_path, checkpoint, monkeypatch):
    dest, synced = tmp_path / "out", set()

    def record(descriptor):
        if not (dest / "manifest.json").exists():
            synced.add((os.fstat(descriptor).st_ino, os.fstat(descriptor).st_size))

    monkeypatch.setattr(os, "fsync", record)
    laguna_lab.convert(checkpoint("laguna-s"), dest)
    assert {(path.stat().st_ino, path.stat().st_size) for path in dest.iterdir()} <= synced


def test_load_converts_a_checkpoint_once_until_it_changes(tmp_path, models_folder, capsys):
    source = tiny.write_checkpoint(tmp_path / "source", CONFIG)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: laguna_lab.load(source).close(), range(3)))
    assert capsys.readouterr().err.count("Converting") == 1
    tiny.write_json(source / "config.json", {**CONFIG, "sliding_window": 8})
    laguna_lab.load(source).close()
    assert len(list(models_folder.iterdir())) == 2
