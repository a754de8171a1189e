"""The decoder against transformers' stored logits, and the promise that placement never changes output."""

import decimal
import math

import numpy as np
import pytest

import laguna_lab
from laguna_lab import LagunaError, lab
from laguna_lab.api import log_softmax
from laguna_lab.kernels.jit import max_threads
from laguna_lab.model import rope
from laguna_lab.model.kv_cache import MARGIN
from laguna_lab.model.state import kv_bytes
from laguna_lab.spec import RopeSpec
from . import tiny
from .marks import thorough
from .tiny import PROMPT


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_f32_equals_transformers(container, name):
    with laguna_lab.load(container(name, "f32", "f32")) as model:
        logits = model.logits(PROMPT)
    assert (logits.dtype, logits.shape) == (np.float32, (len(PROMPT), tiny.VOCAB))
    assert tiny.error(logits[tiny.KEPT], tiny.reference_logits(name)) < 1e-4


@pytest.mark.parametrize("name", [name for name in tiny.CONFIGS if name.startswith("laguna")])
def test_rounded_models_survive_a_residual_of_a_million(container, name):
    peaks = []
    with (
        laguna_lab.load(container(name, "int8", "int8")) as model,
        lab.hook(model, "*.residual", lambda x, _: peaks.append(np.abs(x).max())),
    ):
        logits = model.logits(PROMPT)[tiny.KEPT]
    assert max(peaks) > 1e6
    pairs = zip(map(log_softmax, tiny.reference_logits(name)), map(log_softmax, logits), strict=True)
    assert np.median([(np.exp(exact) * (exact - ours)).sum() for exact, ours in pairs]) < 0.01


@pytest.mark.parametrize(
    "which",
    [
        ("laguna-s",),
        ("qwen3.5-moe",),
        ("glm",),
        *thorough([("laguna-m.1", "f32", "f32"), ("laguna-odd-sizes", "int8", "int4"), ("granite",), ("llama-yarn",)]),
        *thorough([("gemma2",), ("qwen3.5", "f32", "f32")]),
    ],
)
def test_placement_never_changes_a_bit(container, which):
    with laguna_lab.load(container(*which), threads=1) as model:
        expected = model.logits(PROMPT)
    random = np.random.default_rng(0)
    for slots, chunk in [(1, 450), (2, 1), (5, 129), (13, 3), (None, 1), (30, 64), (None, 33)]:
        options = {"threads": int(random.integers(max_threads())) + 1, "prefetch": bool(random.integers(2))}
        with laguna_lab.load(container(*which), expert_slots=slots, context=450 + chunk, **options) as model:
            decoder = tiny.backend_of(model)
            decoder.chunk, state = chunk, decoder.new_state()
            prefill = tiny.forward(decoder, PROMPT[:400], state, all_logits=True)
            decode = [tiny.forward(decoder, [token], state) for token in PROMPT[400:]]
        assert np.concatenate([prefill, *decode]).tobytes() == expected.tobytes(), (slots, chunk, options)


def test_sliding_layers_keep_a_bounded_ring(model):
    decoder = tiny.backend_of(model)
    state = decoder.new_state()
    tiny.forward(decoder, PROMPT * 4, state)
    assert [cache.arrays[1].shape[1] >= 1800 for cache in state.layers] == [True, False, False, False, True]
    assert state.layers[1].arrays[1].shape[1] == 192  # the window and the margin, in whole tiles
    assert sum(a.nbytes for cache in state.layers for a in cache.arrays) < kv_bytes(decoder.spec, model.context, "f16")


def test_a_state_is_cut_back_saved_and_restored(model):
    decoder, expected = tiny.backend_of(model), model.logits(PROMPT)
    state = decoder.new_state()
    tiny.forward(decoder, PROMPT[:250] + [7] * MARGIN, state)
    assert state.cut_back(250)
    assert not state.cut_back(150)  # each cut is within the margin, but the two together are not
    assert not state.cut_back(251)
    snapshot = state.save()
    tiny.forward(decoder, [9] * 400, state)
    assert not state.cut_back(250)
    for _ in range(2):
        state.restore(snapshot)
        np.testing.assert_array_equal(tiny.forward(decoder, PROMPT[250:], state, all_logits=True), expected[250:])
    assert state.cut_back(0)
    np.testing.assert_array_equal(tiny.forward(decoder, PROMPT[:9], state), expected[8:9])


def test_the_decoder_checks_ids_itself(model):
    decoder = tiny.backend_of(model)
    for ids in ([], [-1], [tiny.VOCAB], [0] * (model.context + 1)):
        with pytest.raises(LagunaError):
            tiny.forward(decoder, ids, decoder.new_state())


def test_rope_is_exact_at_a_million_positions():
    spec = RopeSpec(500_000.0, 64, "yarn", 128.0, 8192, attention_factor=1.25)
    cos, sin = rope.cos_sin(spec, 1_000_000, 1)
    for pair, slowed in ((1, 1), (5, 1), (31, 128)):  # before the ramp and after it
        angle = decimal.Decimal(1_000_000) / decimal.Decimal(500_000) ** (decimal.Decimal(pair) / 32) / slowed
        assert cos[0, pair] == pytest.approx(1.25 * math.cos(angle), abs=2e-7)
        assert sin[0, pair] == pytest.approx(1.25 * math.sin(angle), abs=2e-7)
