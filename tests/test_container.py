import json
import random
import zipfile

import numpy as np
import pytest

import laguna_lab
from laguna_lab import LagunaError
from . import tiny
from .editing import rehash, write_manifest
from .test_configs import mutate


def test_a_version_1_container_still_opens(tmp_path):
    """The stored container holds all three precisions. Never write it again: add one for each new version."""
    with zipfile.ZipFile(tiny.DATA / "container-v1.zip") as archive:
        archive.extractall(tmp_path)
    with laguna_lab.load(tmp_path / "container") as model:
        logits = model.logits("def fib(n):")
    assert tiny.error(logits, np.load(tmp_path / "logits.npy")) < 0.02  # a CPU's last bit can flip an int8 rounding


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("experts-003.safetensors", lambda data: data[:-1], "experts-003.safetensors is truncated"),
        ("experts-003.safetensors", None, "experts-003.safetensors is missing"),
        ("dense.safetensors", lambda data: data[:9000], "dense.safetensors is truncated"),
        ("dense.safetensors", lambda data: data.replace(b'"norm"', b'"morn"'), "Tensor norm is missing"),
        ("dense.safetensors", None, "dense.safetensors is missing"),
        ("tokenizer.json", None, "tokenizer.json is missing"),
        ("manifest.json", lambda data: data.replace(b'"version": 3', b'"version": 4'), "version 4.*Upgrade"),
        ("manifest.json", lambda data: data.replace(b'"version": 3', b'"version": 1'), "manifest.json is damaged"),
        ("manifest.json", lambda data: data[:50], "not valid JSON"),
    ],
)
def test_a_damaged_container_is_refused(own_container, file, damage, message):
    path = own_container / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(LagunaError, match=message):
        laguna_lab.load(own_container)


@pytest.mark.parametrize(("old", "new"), [('"experts": 12', '"experts": 13'), ('"int4"', '"int8"')])
def test_a_manifest_that_does_not_describe_the_files_is_refused(own_container, old, new):
    path = own_container / "manifest.json"
    write_manifest(path, json.loads(path.read_text().replace(old, new)))
    with pytest.raises(LagunaError, match="the manifest calls for"):
        laguna_lab.load(own_container)


@pytest.mark.thorough
def test_mutated_manifests_and_headers_run_or_give_a_laguna_error(own_container):
    choose, refused = random.Random(0).choice, 0
    for _ in range(400):
        path = own_container / choose(
            ["manifest.json", "manifest.json", "dense.safetensors", "experts-001.safetensors"]
        )
        data = path.read_bytes()
        if path.suffix == ".json":
            tree = json.loads(data)
            mutate(choose([tree, tree["spec"], choose(tree["spec"]["layers"])]), choose)
            write_manifest(path, tree)
        else:
            length = int.from_bytes(data[:8], "little")
            tree = json.loads(data[8 : 8 + length])
            mutate(tree, choose)
            path.write_bytes(
                data[:8] + json.dumps(tree, separators=(",", ":")).encode().ljust(length) + data[8 + length :]
            )
        try:
            with laguna_lab.load(own_container) as model:
                assert np.isfinite(model.logits([1, 2, 3])).all()
        except LagunaError:
            refused += 1
        path.write_bytes(data)
    assert 200 < refused < 400


@pytest.mark.parametrize("file", ["dense.safetensors", "experts-002.safetensors"])
def test_nan_weights_give_an_error_not_tokens(own_container, file):
    data = (own_container / file).read_bytes()
    (own_container / file).write_bytes(data[:8192] + b"\xff" * (len(data) - 8192))
    rehash(own_container)
    with laguna_lab.load(own_container) as model:
        with pytest.raises(LagunaError, match="NaN or infinite logits"):
            model.logits(tiny.PROMPT)
        with pytest.raises(LagunaError, match="NaN or infinite logits"):
            next(model.generate(tiny.PROMPT))
