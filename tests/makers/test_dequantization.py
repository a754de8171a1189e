"""Random blocks in each form: our reader against the maker's own dequantization."""

from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
import torch

from ..encoded import CONFIG, FORMS, encode_model, write_form
from ..test_encodings import assert_holds


def tensors_of(stored):
    """In torch. Float16 scales are widened, or the makers' products would be rounded."""

    def convert(array):
        if "float8" in array.dtype.name:
            return torch.tensor(array.view(np.uint8)).view(torch.float8_e4m3fn)
        return torch.tensor(np.array(array, np.float32 if array.dtype == np.float16 else None, order="C"))

    return SimpleNamespace(**{suffix: convert(array) for suffix, array in stored.items()})


def by_awq(stored, settings, rows, columns):
    from awq.utils.packing_utils import dequantize_gemm

    parts = tensors_of(stored)
    return dequantize_gemm(parts.qweight, parts.qzeros, parts.scales, 4, settings["group_size"]).T


def by_gptq(stored, settings, rows, columns):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    bits, sym, desc_act = len(stored["qweight"]) * 32 // columns, settings["sym"], settings["desc_act"]
    module = TorchLinear(bits, settings["group_size"], sym, desc_act, columns, rows, register_buffers=True)
    for suffix in ("qweight", "qzeros", "scales", "g_idx"):
        setattr(module, suffix, getattr(tensors_of(stored), suffix))
    if settings["checkpoint_format"] == "gptq":
        convert_gptq_v1_to_v2_format_module(module, bits, torch.int32)
    return module.dequantize_weight().T


def by_mlx(stored, settings, rows, columns):
    codes, scales = mx.array(stored["weight"]), mx.array(stored["scales"])
    if "biases" in stored:
        floats = scales.astype(mx.float32), mx.array(stored["biases"]).astype(mx.float32)
        return mx.dequantize(codes, *floats, columns // scales.shape[1], codes.shape[1] * 32 // columns)
    more = {"global_scale": mx.array(stored["global_scale"])} if "global_scale" in stored else {}
    return mx.dequantize(codes, scales, mode="nvfp4", dtype=mx.float32, **more)


def by_modelopt(stored, settings, rows, columns):
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    parts, shape = tensors_of(stored), torch.Size([rows, columns])
    if "weight_scale_2" in stored:
        scales = {"scale": parts.weight_scale, "double_scale": parts.weight_scale_2, "block_sizes": {-1: 16}}
        return NVFP4QTensor(shape, torch.float32, parts.weight).dequantize(**scales)
    blocks = {-1: size, -2: size} if (size := settings.get("group_size")) else None
    scales = parts.weight_scale[:, 0, :, 0] if blocks else parts.weight_scale
    return FP8QTensor(shape, torch.float32, parts.weight).dequantize(scale=scales, block_sizes=blocks)


MAKERS = {"awq": by_awq, "gptq": by_gptq, "mlx": by_mlx, "modelopt": by_modelopt}


@pytest.mark.parametrize("form", FORMS)
def test_each_form(tmp_path, form):
    _, modules, plain, weights = encode_model(form)
    dequantize, settings = MAKERS[form.partition("-")[0]], FORMS[form][0]
    theirs = {
        f"{module}.weight": np.asarray(dequantize(stored, settings, *weights[f"{module}.weight"].shape)).copy()
        for module, stored in modules.items()
    }
    write_form(tmp_path / "source", form)
    assert_holds(tmp_path / "source", CONFIG, plain | theirs)
