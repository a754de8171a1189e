"""Checkpoints that compressed-tensors itself rounds and writes, against its own dequantization."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors.nvfp4 import base as nvfp4
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file

import laguna_lab
from .. import tiny
from ..gguf_files import WIDE
from ..test_convert import manifest_of

EXPERTS = r"re:.*layers\.{}\.mlp\.experts\..*_proj$"


def scheme(layers="[12]", bits=4, kind="int", **more):
    weights = {"num_bits": bits, "type": kind, "strategy": "group" if "group_size" in more else "channel", **more}
    return {"targets": [EXPERTS.format(layers)], "weights": weights}


def calibrate(module):
    """The plainest observer: each group's least and greatest weight."""
    args, weights = module.quantization_scheme.weights, module.weight.data.float()
    rows, groups = (*module.weight_scale.shape, 1)[:2]
    grid = weights.reshape(rows, len(weights) // rows, groups, -1)
    whole = getattr(module, "weight_global_scale", None)
    if whole is not None:
        whole.data = generate_gparam(weights.min(), weights.max())
    scale, zero = calculate_qparams(grid.amin((1, 3)), grid.amax((1, 3)), args, whole)
    module.weight_scale.data = scale.reshape(module.weight_scale.shape).to(module.weight_scale.dtype)
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data = zero.reshape(module.weight_scale.shape).to(module.weight_zero_point.dtype)


def write_compressed(folder, schemes):
    """A tree of modules under the published names. Returns the weights that the library takes them for."""
    model, tensors = torch.nn.Module(), {}
    for name, weights in tiny.random_tensors(WIDE).items():
        *path, last = name.split(".")
        module, tensor = model, torch.tensor(weights).bfloat16()
        for step in path:
            if not hasattr(module, step):
                module.add_module(
                    step, torch.nn.Linear(*tensor.shape[::-1], False) if "_proj" in step else torch.nn.Module()
                )
            module = getattr(module, step)
        setattr(module, last, torch.nn.Parameter(tensor, False))
        tensors[name] = tensor.float().numpy()
    apply_quantization_config(model, QuantizationConfig(config_groups={f"g{n}": s for n, s in enumerate(schemes)}))
    rounded = {name: module for name, module in model.named_modules() if hasattr(module, "quantization_scheme")}
    for module in rounded.values():
        calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    folder.mkdir()
    tiny.write_json(folder / "config.json", WIDE)
    compressor.update_config(folder)
    save_file({name: tensor.contiguous() for name, tensor in model.state_dict().items()}, folder / "model.safetensors")
    for module in rounded.values():  # or the products would be rounded to bfloat16
        module.weight_scale.data = module.weight_scale.float()
    with mock.patch.object(nvfp4, "unpack_fp4_from_uint8", partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)):
        compressor.decompress_model(model)  # NVFP4 takes its type from the unpacked codes
    return tensors | {f"{name}.weight": module.weight.detach().float().numpy() for name, module in rounded.items()}


CASES = {
    "INT4": ([scheme(group_size=32)], ["int4", "int4"], [0, 0]),
    "INT4 and INT8 by layer": ([scheme(1, group_size=128), scheme(2, 8, group_size=128)], ["int4", "int8"], [0, 0]),
    "INT4 and BF16 by layer": ([scheme(1, group_size=64)], ["int4", "int8"], [0, 0.01]),
    "a scale for each row": ([scheme(1), scheme(2, 8)], ["int4", "int8"], [0, 0]),
    "groups of 16": ([scheme(group_size=16)], ["int8", "int8"], [0.01, 0.01]),
    "zero points": (
        [scheme(1, group_size=32, symmetric=False), scheme(2, 8, group_size=32, symmetric=False)],
        ["int4+offset", "int8"],
        [1e-3, 0.01],
    ),
    "FP8 blocks": (
        [scheme(bits=8, kind="float", strategy="block", block_structure=[128, 128])],
        ["int4"] * 2,
        [0.1] * 2,
    ),
    "FP8 rows and tensors": (
        [scheme(1, 8, "float"), scheme(2, 8, "float", strategy="tensor")],
        ["int4"] * 2,
        [0.1] * 2,
    ),
    "NVFP4": (
        [scheme(kind="float", strategy="tensor_group", group_size=16, scale_dtype=torch.float8_e4m3fn)],
        ["nvfp4"] * 2,
        [1e-7] * 2,  # it divides by its global scale, and we multiply by the inverse
    ),
}


@pytest.mark.parametrize(("schemes", "precision", "most_error"), CASES.values(), ids=CASES)
def test_each_format(tmp_path, schemes, precision, most_error):
    tensors = write_compressed(source := tmp_path / "source", schemes)
    exact = laguna_lab.convert(tiny.write_checkpoint(tmp_path / "hf", WIDE, tensors), tmp_path / "x", "f32", "f32")
    assert max(tiny.weight_errors(laguna_lab.convert(source, tmp_path / "f32", "f32", "f32"), exact).values()) < 1e-6

    manifest = manifest_of(folder := laguna_lab.convert(source, tmp_path / "out"))
    names, errors = ["layers.1.experts.gate_up", "layers.2.experts.gate_up"], tiny.weight_errors(folder, exact)
    assert [manifest["precision"][name] for name in names] == precision
    assert np.less_equal([errors[name] for name in names], most_error).all()
    assert ("rounding" in manifest["source"]) == (most_error[0] > 1e-7)
