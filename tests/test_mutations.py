"""Seeded damage to headers and configs gives a LagunaError or a model, and nothing else."""

import contextlib
import copy
import json
import random
import shutil

import pytest

import laguna_lab
from laguna_lab import LagunaError
from . import tiny
from .gguf_files import metadata_of, write_gguf
from .test_quantized import FP8_CONFIG, fp8, guppy, write_quantized

pytestmark = pytest.mark.thorough

ODD = [None, True, -1, 0, 1, 3, 64, 2**31, 10**30, 0.5, 1e39, float("nan"), "", "x", "I32", [], [1], [0, 0], [[]], {}]
INTEGERS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"a": {"weights": {"type": "int", "num_bits": 4, "group_size": 32, "block_structure": None}}},
    "transform_config": {"config_groups": {"r": {"apply": [{"location": "weight_input"}]}}},
}
ROUNDS = 150


def mutated(value, chance):
    """One entry, at any depth, is replaced or removed."""
    holder = value = copy.deepcopy(value)
    while True:
        key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key] and chance.random() < 0.85):
            break
        holder = holder[key]
    if chance.random() < 0.2:
        del holder[key]
    else:
        holder[key] = chance.choice(ODD)
    return value


def refuses(source, dest):
    shutil.rmtree(dest, ignore_errors=True)
    with contextlib.suppress(LagunaError), laguna_lab.load(laguna_lab.convert(source, dest), profile=False) as model:
        model.logits([1, 2])
        return False
    return True


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


def packed(name, weights):
    stored, _ = guppy(name, weights, 4, 32)
    codes, scales = (each.reshape(len(weights), -1) for each in stored.values())
    return {f"{name}_packed": codes.view("<i4"), f"{name}_scale": scales}, weights


@pytest.mark.parametrize(
    ("encode", "config"),
    [
        (fp8, FP8_CONFIG),
        (packed, {**FP8_CONFIG, "quantization_config": INTEGERS}),
        (lambda *matrix: guppy(*matrix, 4, 32), tiny.CONFIGS["laguna-s"]),
    ],
)
def test_safetensors(tmp_path, encode, config):
    write_quantized(source := tmp_path / "source", encode, config)
    assert not refuses(source, tmp_path / "out")
    chance, shard, refusals = random.Random(0), source / "out-00001.safetensors", 0
    data = shard.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    for _ in range(ROUNDS // 3):
        header, changed = json.loads(data[8:end]), dict(config)
        match chance.randrange(4):
            case 0:
                changed = mutated(config, chance)
            case 1 if "quantization_config" in config:
                changed["quantization_config"] = mutated(config["quantization_config"], chance)
            case 2:  # the same bytes, under another shape
                entry = chance.choice(list(header.values()))
                entry["shape"] = chance.choice([[*entry["shape"], 1], [1, *entry["shape"]], entry["shape"][::-1]])
            case _:
                header = mutated(header, chance)
        text = json.dumps(header).encode()
        shard.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
        tiny.write_json(source / "config.json", changed)
        refusals += refuses(source, tmp_path / "out")
    assert refusals > ROUNDS // 9


def test_gguf_bytes(tmp_path):
    write_gguf(path := tmp_path / "model.gguf", tiny.CONFIGS["granite"], lambda name: "Q4_0")
    chance, data, refusals = random.Random(0), path.read_bytes(), 0
    tokens, end = range(data.index(b"ggml.tokens") + 40, data.index(b"ggml.token_type")), data.rindex(b".weight") + 50
    places = [at for at in range(end) if at not in tokens or at % 16 == 0]
    for _ in range(ROUNDS):
        at = chance.choice(places)
        path.write_bytes(data[:at] + bytes([chance.choice([0, 1, 9, 255, data[at] ^ 1])]) + data[at + 1 :])
        refusals += refuses(path, tmp_path / "out")
    assert refusals > ROUNDS // 4


@pytest.mark.parametrize("name", ["laguna-s", "llama-linear"])
def test_gguf_metadata(tmp_path, name):
    chance, config, refusals = random.Random(0), tiny.CONFIGS[name], 0
    values = [None, True, -1, 0, 1, 3, 2**31 - 1, 0.5, 1e38, float("nan"), "x", "llama", [1], [0.5], ["a"], [[1]]]
    for _ in range(ROUNDS // 4):
        changes = {chance.choice([*metadata_of(config), "tokenizer.ggml.merges"]): chance.choice(values)}
        write_gguf(tmp_path / "model.gguf", config, changes=changes)
        refusals += refuses(tmp_path / "model.gguf", tmp_path / "out")
    assert refusals > ROUNDS // 12
