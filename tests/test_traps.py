"""The comparison with transformers bites: each known way to get a model wrong, put in on purpose, fails it."""

import shutil
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import laguna_lab
from laguna_lab.model import attention, layer, moe, rope
from laguna_lab.model.router import Router
from laguna_lab.model.routes import Route
from . import tiny
from .editing import edit_layers

NAME = "laguna-xs-2.1"  # the one with a cap on its router


def passes(folder):
    rope.frequencies.cache_clear()
    rope.cached_block.cache_clear()
    try:
        with laguna_lab.load(folder) as model:
            return tiny.error(model.logits(tiny.PROMPT)[tiny.KEPT], tiny.reference_logits(NAME)) < 1e-4
    except laguna_lab.LagunaError as error:
        if "NaN or infinite logits" not in str(error):
            raise
        return False
    finally:
        rope.frequencies.cache_clear()
        rope.cached_block.cache_clear()


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def router(score=sigmoid, choose=lambda s, bias: s + bias, weigh=lambda s, bias: s, normalize=True):
    def route(self, logits, inputs):
        scores = score(np.tanh(logits / self.cap) * self.cap)
        chosen = np.argsort(-choose(scores, self.bias))[:, : self.spec.top_k].copy()
        weights = np.take_along_axis(weigh(scores, self.bias), chosen, 1)
        weights = self.scale * weights / (weights.sum(1, keepdims=True) if normalize else 1)
        inputs.routes.add(Route(self.layer, chosen, weights, None))
        return chosen, weights

    return lambda original: route


def through(dtype, x):
    return x.astype(dtype).astype(np.float32)


def interleaved(rotate):
    def rotate_neighbours(heads, count, cos, sin):
        turning = heads[:, :count, : 2 * cos.shape[1]]
        turning[:] = np.concatenate([turning[..., ::2], turning[..., 1::2]], -1)
        rotate(heads, count, cos, sin)

    return rotate_neighbours


def norm_over_all_heads(_):
    def norm(qkv, kv_heads, q_weight, k_weight, eps):
        for part, weight in (qkv[:, : -2 * kv_heads], q_weight), (qkv[:, -2 * kv_heads : -kv_heads], k_weight):
            part *= weight / np.sqrt(np.mean(part**2, axis=(1, 2), keepdims=True) + eps)

    return norm


def gate_from_the_residual(call):
    def layer_call(layer, x, batch):
        gate = layer.mixer.gate
        blocks = (x[t : t + layer.mixer.block_rows] for t in range(0, len(x), layer.mixer.block_rows))
        layer.mixer.gate = lambda normed: gate(next(blocks))
        try:
            return call(layer, x, batch)
        finally:
            layer.mixer.gate = gate

    return layer_call


CODE_TRAPS = {  # where, and what becomes of the original
    "softplus router": (Router, "__call__", router(score=lambda x: np.logaddexp(0, x))),
    "softmax router": (Router, "__call__", router(score=lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True))),
    "bias in the weights": (Router, "__call__", router(weigh=lambda s, bias: s + bias)),
    "bias as a scalar": (Router, "__call__", router(choose=lambda s, bias: s + bias[0])),
    "weights not normalized": (Router, "__call__", router(normalize=False)),
    "router in bfloat16": (Router, "__call__", lambda f: lambda r, x, y: f(r, through(ml_dtypes.bfloat16, x), y)),
    "no shared expert": (moe.Moe, "__init__", lambda init: lambda *parts: init(*parts[:-1], None)),
    "sigmoid gate": (attention, "softplus", lambda _: sigmoid),
    "softplus overflows": (attention, "softplus", lambda _: lambda x: np.log1p(np.exp(x))),
    "gate from the residual": (layer.Layer, "__call__", gate_from_the_residual),
    "no q/k norm": (attention, "norm_heads", lambda _: lambda *args: None),
    "q/k norm over all heads": (attention, "norm_heads", norm_over_all_heads),
    "interleaved rope": (attention, "rotate_heads", interleaved),
    "ramp over the whole head": (rope, "_yarn_ramp", lambda f: lambda r: f(replace(r, dims=2 * r.dims))[: r.dims // 2]),
    "float16 residual": (layer, "rms_norm", lambda f: lambda x, *rest: f(through(np.float16, x), *rest)),
    "float16 into down_proj": (moe, "swiglu", lambda f: lambda x: through(np.float16, f(x))),
}

GLOBAL, SLIDING = [0, 4], [1, 2, 3]
FACTOR = 0.1 * np.log(32) + 1
SPEC_TRAPS = {  # layers, field, wrong value
    "no routed scale": ([1, 2, 3, 4], "moe.scale", 1.0),
    "no cap": ([1, 2, 3, 4], "moe.logit_cap", 0.0),
    "no YaRN": (GLOBAL, "attention.rope.kind", "default"),
    "global layers turn every dimension": (GLOBAL, "attention.rope.dims", 32),
    "partial rotary reaches sliding layers": (SLIDING, "attention.rope.dims", 16),
    "one theta for all layers": (SLIDING, "attention.rope.theta", 500000.0),
    "attention factor twice": (GLOBAL, "attention.rope.attention_factor", FACTOR**2),
    "attention factor of 1": (GLOBAL, "attention.rope.attention_factor", 1.0),
    "window of one more": (SLIDING, "attention.window", 17),
    "no window": (SLIDING, "attention.window", None),
}


def test_with_no_trap_the_same_harness_passes(container, monkeypatch):
    monkeypatch.setattr(Router, "__call__", router()(None))
    assert passes(container(NAME, "f32", "f32"))


@pytest.mark.parametrize("trap", CODE_TRAPS)
def test_wrong_code_is_caught(container, monkeypatch, trap):
    owner, name, break_it = CODE_TRAPS[trap]
    monkeypatch.setattr(owner, name, break_it(getattr(owner, name)))
    assert not passes(container(NAME, "f32", "f32"))


@pytest.mark.parametrize("trap", SPEC_TRAPS)
def test_a_wrong_spec_is_caught(container, tmp_path, trap):
    folder = shutil.copytree(container(NAME, "f32", "f32"), tmp_path / "trap")
    edit_layers(folder, *SPEC_TRAPS[trap])
    assert not passes(folder)


def each_tensor(ending, change):
    return lambda tensors: {name: change(each) for name, each in tensors.items() if name.endswith(ending)}


def swapped(one, other):
    def change(tensors):
        pairs = [(name, name.replace(one, other)) for name in tensors if one in name]
        return {name: tensors[partner] for pair in pairs for name, partner in (pair, pair[::-1])}

    return change


def _halves_as_heads(heads):
    return lambda rows: rows.reshape(2, heads, -1, rows.shape[1]).swapaxes(0, 1).reshape(rows.shape)


# A reader's mistake has the effect of a changed checkpoint. These give the changes to its config, or to its tensors.
READING_TRAPS = {
    "every Qwen2 layer slides": ("qwen2", {"max_window_layers": 0}),
    "a window that is not used": ("qwen2.5", {"use_sliding_window": True, "max_window_layers": 0}),
    "Gemma's norms without their 1": ("gemma2", each_tensor("norm.weight", lambda weight: weight - 1)),
    "post_attention_layernorm before the MLP": ("gemma2", swapped("post_attention", "pre_feedforward")),
    "scores scaled by the head size": ("gemma2", {"query_pre_attn_scalar": 22}),
    "no cap on scores": ("gemma2", {"attn_logit_softcapping": None}),
    "no cap on logits": ("gemma2", {"final_logit_softcapping": None}),
    "odd layers slide": ("gemma2", {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}),
    "1 added to a delta net's norm": ("qwen3.5", each_tensor("linear_attn.norm.weight", lambda weight: weight + 1)),
    "all queries, then all gates": ("qwen3.5", each_tensor("q_proj.weight", _halves_as_heads(6))),
    "a for b": ("qwen3.5", swapped("in_proj_a", "in_proj_b")),
    "the newest tap first": ("qwen3.5", each_tensor("conv1d.weight", lambda taps: taps[..., ::-1].copy())),
    "slow heads forget a little faster": ("qwen3.5", each_tensor("A_log", lambda a_log: np.maximum(a_log, -5))),
    "one token more is attended": ("glm", {"index_topk": 28}),
    "all tokens are attended": ("glm", {"index_topk": 450}),
    "no bias in the indexer's norm": ("glm", each_tensor("k_norm.bias", np.zeros_like)),
    "the latent norms' epsilon is the others'": ("glm", each_tensor("q_a_proj.weight", lambda rows: rows * 0.1**0.5)),
}


@pytest.mark.parametrize("trap", READING_TRAPS)
def test_a_wrong_reading_of_another_family_is_caught(tmp_path, trap):
    name, change = READING_TRAPS[trap]
    config, tensors = tiny.config_of(name), tiny.random_tensors(tiny.CONFIGS[name])
    if callable(change):
        tensors |= change(tensors)
    else:
        config |= change
    source = tiny.write_checkpoint(tmp_path / "source", config, tensors)
    with laguna_lab.load(laguna_lab.convert(source, tmp_path / "out", "f32", "f32")) as model:
        assert tiny.error(model.logits(tiny.PROMPT)[tiny.KEPT], tiny.reference_logits(name)) > 1e-4
