"""Random matrices as each maker stores them, with what they stand for, worked out in Python's own integers.

An encoder takes a module's name and its shape, and returns its tensors and the float32 weights [rows, columns].
"""

import zlib
from functools import partial

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from . import tiny

CONFIG = {**tiny.CONFIGS["qwen3-moe"], "hidden_size": 128, "moe_intermediate_size": 64, "intermediate_size": 192}
CONFIG |= {"num_hidden_layers": 2, "num_experts": 3, "num_experts_per_tok": 2}  # layer 0 has experts, and 1 has none
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def random_for(module):
    return np.random.RandomState(zlib.crc32(module.encode()))


def pack(codes, bits):
    """[n, count] -> uint32 [n, words]. Each row becomes one long number, with its first code lowest."""
    size = -(-codes.shape[1] * bits // 32) * 4
    numbers = [sum(code << bits * at for at, code in enumerate(row)) for row in codes.tolist()]
    return np.array([np.frombuffer(number.to_bytes(size, "little"), "<u4") for number in numbers])


def random_integers(module, rows, columns, bits, group, symmetric):
    """Codes [rows, columns], and float16 scales and zero points [rows, groups]."""
    random, groups = random_for(module), -(-columns // group)
    scales = (random.uniform(0.2, 0.4, (rows, groups)) / 2**bits).astype(np.float16)
    zeros = np.full((rows, groups), 2 ** (bits - 1)) if symmetric else random.randint(2**bits, size=(rows, groups))
    return random.randint(2**bits, size=(rows, columns)), scales, zeros


def gptq(module, rows, columns, bits=4, group=64, symmetric=True, act_order=False, version=1):
    codes, scales, zeros = random_integers(module, rows, columns, bits, group, symmetric)
    g_idx = (random_for(module).permutation(columns) if act_order else np.arange(columns)) // group
    qzeros = pack(zeros.T, bits)
    if version == 1:
        qzeros = pack((zeros.T - 1) % 8, 3) if bits == 3 else qzeros - pack(np.ones_like(zeros.T), bits)
    stored = {"qweight": pack(codes, bits).view(np.int32).T, "qzeros": qzeros.view(np.int32), "scales": scales.T}
    stored |= {"g_idx": g_idx.astype(np.int32), "bias": np.zeros(rows, np.float16)}
    return stored, (codes - zeros[:, g_idx]).astype(np.float32) * scales[:, g_idx]


def awq(module, rows, columns, group=64, symmetric=False):
    codes, scales, zeros = random_integers(module, rows, columns, 4, group, symmetric)
    order, groups = (np.arange(0, rows, 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel(), np.arange(columns) // group
    qweight, qzeros = (pack(each[order].T, 4).view(np.int32) for each in (codes, zeros))
    weights = (codes - zeros[:, groups]).astype(np.float32) * scales[:, groups]
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, weights


def mlx_affine(module, rows, columns, bits=4, group=64):
    codes, scales, _ = random_integers(module, rows, columns, bits, group, True)
    biases, groups = (
        random_for(module).uniform(-0.2, -0.1, scales.shape).astype(np.float16),
        np.arange(columns) // group,
    )
    scales[::3] *= -1
    weights = codes.astype(np.float32) * scales[:, groups] + biases[:, groups]
    return {"weight": pack(codes, bits), "scales": scales, "biases": biases}, weights


def nvfp4(module, rows, columns, factor):
    random = random_for(module)
    codes = random.randint(16, size=(rows, columns))
    scales = random.randint(40, size=(rows, columns // 16)).astype(np.uint8).view(ml_dtypes.float8_e4m3fn)
    return pack(codes, 4), scales, E2M1[codes] * (scales.astype(np.float32) * np.float32(factor)).repeat(16, axis=1)


def mlx_nvfp4(module, rows, columns, global_scale=None):
    codes, scales, weights = nvfp4(module, rows, columns, np.float32(global_scale or 2688) / np.float32(2688))
    more = {"global_scale": np.array(global_scale, np.float32)} if global_scale else {}
    return {"weight": codes, "scales": scales.view(np.uint8), **more}, weights


def modelopt_nvfp4(module, rows, columns):
    factor = np.array(random_for(module).uniform(0.2, 0.4), np.float32)
    codes, scales, weights = nvfp4(module, rows, columns, factor)
    stored = {"weight": codes.view(np.uint8), "weight_scale": scales, "weight_scale_2": factor}
    return stored | {"input_scale": np.array(9, np.float32)}, weights


def modelopt_fp8(module, rows, columns, block=None):
    random = random_for(module)
    codes = (100 * random.standard_normal((rows, columns))).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    scales = np.array(random.uniform(1e-3, 2e-3, (rows // block, 1, columns // block, 1) if block else ()), np.float32)
    weights = codes.astype(np.float32).reshape((-1, block, columns // block, block) if block else -1) * scales
    stored = {"weight": codes, "weight_scale": scales, "input_scale": np.array(9, np.float32)}
    return stored, weights.reshape(rows, columns)


def by_module(default, **others):
    """An encoder that gives a module the one of `others` whose key is in its name. None leaves it unquantized."""

    def encode(module, *shape):
        chosen = next((each for key, each in others.items() if key in module), default)
        return chosen and chosen(module, *shape)

    return encode


def gptq_form(bits=4, group=64, symmetric=True, act_order=False, version=1):
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric, "desc_act": act_order}
    encode = partial(gptq, bits=bits, group=10**6 if group < 0 else group, symmetric=symmetric, act_order=act_order)
    return settings | {"checkpoint_format": "gptq" if version == 1 else "gptq_v2"}, partial(encode, version=version)


def mlx_form(bits, group=64):
    return {"bits": bits, "group_size": group}, partial(mlx_affine, bits=bits, group=group)


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
_MODELOPT = {"quant_method": "modelopt", "ignore": ["lm_head*"]}
_MIXED = {f"model.layers.{layer}.self_attn.{name}_proj": {"quant_algo": "FP8"} for layer in (0, 1) for name in "qkvo"}
_MIXED["model.layers.0.mlp.experts"] = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
_DOWN = "model.layers.0.mlp.switch_mlp.down_proj", "model.layers.1.mlp.down_proj"

# The settings, the encoder, and the precisions that the experts' down and attention's out must get.
FORMS = {
    "awq": (AWQ, awq, "int4+offset", "int4+offset"),
    "awq-symmetric": (AWQ | {"zero_point": False}, partial(awq, symmetric=True), "int4", "int4"),
    "awq-spared": (
        AWQ | {"modules_to_not_convert": ["self_attn"]},
        by_module(awq, self_attn=None),
        *("int4+offset", "int8"),
    ),
    "gptq-2": (*gptq_form(2, symmetric=False), "int4", "int4"),
    "gptq-3": (*gptq_form(3, 32, symmetric=False), "int4", "int4"),
    "gptq-3-v2": (*gptq_form(3, symmetric=False, version=2), "int4", "int4"),
    "gptq-4": (*gptq_form(4, 128), "int4", "int4"),
    "gptq-4-asymmetric": (*gptq_form(4, symmetric=False), "int4+offset", "int4+offset"),
    "gptq-4-v2": (*gptq_form(4, symmetric=False, version=2), "int4+offset", "int4+offset"),
    "gptq-4-act-order": (*gptq_form(4, 32, act_order=True), "int8", "int8"),
    "gptq-4-whole-rows": (*gptq_form(4, -1, act_order=True), "int4", "int4"),
    "gptq-8": (*gptq_form(8), "int8", "int8"),
    "gptq-8-asymmetric": (*gptq_form(8, symmetric=False), "int8", "int8"),
    "gptq-dynamic": (
        gptq_form()[0] | {"dynamic": {"-:.*attn.*": {}, r"+:.*\.down_proj": {"bits": 8, "group_size": 32}}},
        by_module(gptq, attn=None, down_proj=partial(gptq, bits=8, group=32)),
        *("int8", "int8"),
    ),
    **{f"mlx-{bits}": (*mlx_form(bits), "int4+offset", "int4+offset") for bits in (2, 3, 4)},
    "mlx-5": (*mlx_form(5), "q5_1", "q5_1"),
    **{f"mlx-{bits}": (*mlx_form(bits, 32), "int8", "int8") for bits in (6, 8)},
    "mlx-mixed": (
        mlx_form(4)[0] | dict.fromkeys(_DOWN, mlx_form(6, 32)[0]),
        by_module(mlx_affine, down_proj=mlx_form(6, 32)[1]),
        *("int8", "int4+offset"),
    ),
    "mlx-nvfp4": (
        {"bits": 4, "group_size": 16, "mode": "nvfp4"},
        by_module(mlx_nvfp4, experts=partial(mlx_nvfp4, global_scale=1000.0)),
        *("nvfp4", "nvfp4"),
    ),
    "modelopt-nvfp4": (_MODELOPT | {"quant_algo": "NVFP4"}, modelopt_nvfp4, "nvfp4", "nvfp4"),
    "modelopt-fp8": (_MODELOPT | {"quant_algo": "FP8"}, modelopt_fp8, "int4", "int8"),
    "modelopt-fp8-blocks": (
        _MODELOPT | {"quant_algo": "FP8_PB_WO", "group_size": 32},
        partial(modelopt_fp8, block=32),
        *("int4", "int8"),
    ),
    "modelopt-mixed": (
        _MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": _MIXED},
        by_module(None, experts=modelopt_nvfp4, self_attn=modelopt_fp8),
        *("nvfp4", "int8"),
    ),
}


def encode_model(form):
    """Its config, each quantized module's tensors by suffix, the other tensors, and the weights that they stand for."""
    settings, encode = FORMS[form][:2]
    is_mlx, weights, modules, plain = form.startswith("mlx"), tiny.random_tensors(CONFIG), {}, {}
    for name, tensor in weights.items():
        module = name.removesuffix(".weight")
        if tensor.ndim == 2 and (is_mlx or "_proj" in name) and (encoded := encode(module, *tensor.shape)):
            modules[module], weights[name] = encoded
        else:
            plain[name] = tensor
    return CONFIG | {"quantization" if is_mlx else "quantization_config": settings}, modules, plain, weights


def write_form(folder, form, change=lambda config, tensors: None):
    """Returns the weights that the checkpoint holds. `change` may edit it before it is written."""
    config, modules, tensors, weights = encode_model(form)
    for module, stored in modules.items():
        if form.startswith("mlx") and ".experts." in module:
            copies = [modules[f"model.layers.0.mlp.experts.{n}.{module.rpartition('.')[2]}"] for n in range(3)]
            module = f"model.layers.0.mlp.switch_mlp.{module.rpartition('.')[2]}"
            stored = {suffix: np.stack([each[suffix] for each in copies]) for suffix in stored}
        tensors |= {f"{module}.{suffix}": np.array(tensor, order="C") for suffix, tensor in stored.items()}
    change(config, tensors)
    folder.mkdir(parents=True)
    tiny.write_json(folder / "config.json", config)
    save_file(tensors, folder / "model.safetensors")
    return weights
