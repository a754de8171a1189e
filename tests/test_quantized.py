"""guppy's container and scale_inv FP8, written from their descriptions; and precision by pattern.

tests/slow/test_compressed_tensors.py has the formats whose makers' tools need torch.
"""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import laguna_lab
from laguna_lab import LagunaError
from . import tiny
from .test_convert import manifest_of, weights_of

CONFIG = tiny.CONFIGS["laguna-s"]


def guppy(name, weights, bits, group):
    rows, top = len(weights), 2 ** (bits - 1)
    grouped = weights.reshape(rows, -1, min(group, weights.shape[1]))
    scales = (np.abs(grouped).max(2, keepdims=True) / top).astype(np.float16).astype(np.float32)
    codes = np.clip(np.rint(grouped / scales), -top, top - 1).astype(np.int64)
    packed = codes % 256 if bits == 8 else ((codes + top).reshape(-1, 8 // bits) << np.arange(0, 8, bits)).sum(1)
    stored = {name: packed.astype(np.uint8).ravel(), f"{name}.qs": scales.ravel()}
    return stored, (codes * scales).astype(np.float32).reshape(weights.shape)


def fp8(name, weights):
    scales = np.random.RandomState(0).uniform(1, 2, [-(-size // 24) for size in weights.shape]) * weights.max() / 200
    spread = np.kron(scales.astype(np.float32), np.ones((24, 24), np.float32))[: len(weights), : weights.shape[1]]
    codes = (weights / spread).astype(ml_dtypes.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales.astype(np.float32)}, codes.astype(np.float32) * spread


def write_quantized(folder, encode, config=CONFIG):
    """In two files with no index, and a matrix apart from its scales. Returns the weights that it holds."""
    tensors, stored = tiny.random_tensors(CONFIG), {}
    for name, weights in tensors.items():
        pieces = {name: weights}
        if "_proj" in name:
            pieces, tensors[name] = encode(name.replace("shared_expert.", "shared_experts."), weights)
        stored |= pieces
    folder.mkdir()
    tiny.write_json(folder / "config.json", config)
    for number in range(2):
        save_file(dict(list(stored.items())[number::2]), folder / f"out-{number:05}.safetensors")
    return tensors


FP8_CONFIG = {**CONFIG, "quantization_config": {"quant_method": "fp8", "weight_block_size": [24, 24]}}


@pytest.mark.parametrize(
    ("encode", "config", "experts", "reported"),
    [
        (lambda *matrix: guppy(*matrix, 4, 10**6), CONFIG, "int4", []),
        (lambda *matrix: guppy(*matrix, 8, 32), CONFIG, "int8", []),
        (lambda *matrix: guppy(*matrix, 2, 10**6), CONFIG, "int4", []),
        (lambda *matrix: guppy(*matrix, 4, 16), CONFIG, "int8", ["INT4 to int8"]),
        (fp8, FP8_CONFIG, "int4", ["FP8 to int4", "FP8 to int8"]),
    ],
)
def test_each_encoding(tmp_path, encode, config, experts, reported):
    tensors = write_quantized(source := tmp_path / "source", encode, config)
    exact = laguna_lab.convert(tiny.write_checkpoint(tmp_path / "hf", CONFIG, tensors), tmp_path / "x", "f32", "f32")
    assert weights_of(laguna_lab.convert(source, tmp_path / "f32", "f32", "f32")) == weights_of(exact)
    manifest = manifest_of(folder := laguna_lab.convert(source, tmp_path / "out"))
    assert (manifest["precision"]["layers.2.experts.down"], list(manifest["source"].get("rounding", []))) == (
        experts,
        reported,
    )
    errors = tiny.weight_errors(folder, exact)
    assert max(error for name, error in errors.items() if name.startswith("layers")) <= (0.1 if reported else 0)


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "'marlin-24' is not supported"),
        ({"quant_method": "fp8", "weight_block_size": [7, 7]}, "fits no group size"),
    ],
)
def test_what_is_not_supported_is_named(tmp_path, declared, message):
    write_quantized(tmp_path / "source", fp8, {**CONFIG, "quantization_config": declared})
    with pytest.raises(LagunaError, match=message):
        laguna_lab.convert(tmp_path / "source", tmp_path / "out")


def test_precision_by_layer_and_by_pattern(tmp_path, checkpoint, container, cli):
    patterns = "layers.3-4.experts=int8", "*.attention.out=f32", "layers.1=int4", "layers.4.experts.down=f32"
    assert (
        cli("convert", checkpoint("laguna-s"), tmp_path / "out", *(f"--precision={each}" for each in patterns))[0] == 0
    )
    usual, chosen = manifest_of(container())["precision"], manifest_of(tmp_path / "out")["precision"]
    assert {name: value for name, value in chosen.items() if value != usual[name]} == {
        **dict.fromkeys(["layers.3.experts.gate_up", "layers.3.experts.down", "layers.4.experts.gate_up"], "int8"),
        **dict.fromkeys([f"layers.{n}.attention.out" for n in (0, 2, 3, 4)] + ["layers.4.experts.down"], "f32"),
        **{f"layers.1.attention.{name}": "int4" for name in ("qkv", "gate", "out")},
        **{f"layers.1.mlp.{name}": "int4" for name in ("gate_up", "down")},
    }
    for bad, message in (
        ("layers.9=int8", "No matrix matches"),
        ("head", "PATTERN="),
        ("head=q4", "int4, int6, int8, f32"),
    ):
        assert message in cli("convert", checkpoint("laguna-s"), tmp_path / "bad", "--precision", bad)[2]
