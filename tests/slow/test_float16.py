"""The cuda75 graphs, run in float16 on the CPU provider, against transformers in float32."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import laguna_export
import laguna_lab
from laguna_export import builder, float16
from laguna_lab.backends.onnx.targets import TARGETS, Target
from .. import exports, tiny
from .reference import load_reference, logits_of

LARGEST = 65_504


def amplified(folder, name, factors, dense, **changes):
    """A tiny model in which each tensor whose name holds a key of `factors` is multiplied by that."""
    tensors = exports.exact_tensors(name, "f32", dense)
    for part, factor in factors.items():
        tensors |= {key: weights * np.float32(factor) for key, weights in tensors.items() if part in key}
    source = tiny.write_checkpoint(folder / "source", tiny.CONFIGS[name] | changes, tensors)
    return load_reference(source), laguna_lab.convert(source, folder / "container", "f32", dense)


def peaks_and_logits(reference):
    """The largest input and output of each of transformers' modules, and the logits."""
    inputs, outputs = {}, {}
    for name, module in reference.named_modules():

        def record(module, arguments, result, name=name):
            if arguments and torch.is_tensor(result):
                inputs[name], outputs[name] = (float(each.abs().max()) for each in (arguments[0], result))

        module.register_forward_hook(record)
    return inputs, outputs, logits_of(reference, tiny.PROMPT)


def error_of_rounding(reference, expected, monkeypatch):
    """How far transformers itself moves if q, k, v and attention's output keep only float16's 11 bits."""
    module = sys.modules[type(reference).__module__]
    attend = module.eager_attention_forward

    def rounded(x):
        mantissas, exponents = torch.frexp(x)
        return torch.ldexp(mantissas.half().float(), exponents)

    def attend_rounded(layer, q, k, v, *more, **options):
        heads, weights = attend(layer, rounded(q), rounded(k), rounded(v), *more, **options)
        return rounded(heads), weights

    monkeypatch.setattr(module, "eager_attention_forward", attend_rounded)
    return tiny.error(logits_of(reference, tiny.PROMPT), expected)


def float16_logits(container, dest, monkeypatch):
    """The CPU provider has float16 kernels for attention and products, so the graphs run as they are written."""
    laguna_export.export(container, dest, "cuda75")
    with monkeypatch.context() as patch:
        patch.setitem(TARGETS, "cuda75", replace(TARGETS["cuda75"], name="cpu", platform="cpu"))
        with laguna_lab.load(dest) as model:
            return exports.forced_logits(model)


@pytest.mark.parametrize("dense", ["int8", "int4"])
def test_activations_as_large_as_laguna_s_has(tmp_path, monkeypatch, dense):
    """The last MLP of each tiny Laguna has them. Here the MLP and the attention before it do too."""
    factors = {"3.mlp.shared_expert.up_proj": 2**15, "4.self_attn.o_proj": 2**15}
    # Every expert is chosen, since rounding would flip the router's near ties.
    reference, container = amplified(tmp_path, "laguna-s", factors, dense, num_experts_per_tok=12)
    inputs, outputs, expected = peaks_and_logits(reference)
    assert inputs["model.layers.4.input_layernorm"] > 74_398
    assert inputs["model.norm"] > 956_909
    assert inputs["model.layers.3.mlp.shared_experts.down_proj"] > LARGEST
    assert outputs["model.layers.4.mlp.shared_experts.down_proj"] > LARGEST
    assert outputs["model.layers.4.self_attn.o_proj"] > LARGEST
    error = tiny.error(float16_logits(container, tmp_path / "x", monkeypatch), expected)
    assert error == pytest.approx(error_of_rounding(reference, expected, monkeypatch), rel=0.5)

    monkeypatch.setattr(Target, "product_dtype", Target.dtype)
    monkeypatch.setitem(builder._FILE_TYPES, np.dtype(np.float16), "F16")
    assert not np.isfinite(float16_logits(container, tmp_path / "float16 products", monkeypatch)).all()


def test_queries_keys_and_values_beyond_float16(tmp_path, monkeypatch):
    """Granite has no q/k norm. Its scores stay as they were, so that they still mix several values."""
    factors = {"q_proj": 2**15, "k_proj": 2**16, "v_proj": 2**17}
    changes = {"attention_multiplier": 0.2 * 2**-31, "num_experts_per_tok": 8}
    reference, container = amplified(tmp_path, "granite", factors, "int8", **changes)
    _, outputs, expected = peaks_and_logits(reference)
    assert min(outputs[f"model.layers.0.self_attn.{name}"] for name in factors) > LARGEST
    error = tiny.error(float16_logits(container, tmp_path / "x", monkeypatch), expected)
    assert error == pytest.approx(error_of_rounding(reference, expected, monkeypatch), rel=0.5)

    monkeypatch.setattr(float16, "LIMIT", np.inf)
    assert not np.isfinite(float16_logits(container, tmp_path / "undivided", monkeypatch)).all()
