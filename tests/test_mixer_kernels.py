"""The kernels of the delta net and of latent attention, each against a numpy twin."""

import numpy as np
import pytest

from laguna_lab.kernels.formats.quantize import quantize
from laguna_lab.kernels.formats.tiles import Layout
from laguna_lab.kernels.jit import max_threads, using_threads
from laguna_lab.kernels.ops import delta_rule, indexer, latent, pointwise
from laguna_lab.kernels.ops.matmul import matmul, matmul_per_head
from laguna_lab.kernels.runtime import steps
from laguna_lab.kernels.runtime.spans import one_span
from .test_kernels import kv_twin, normal


@pytest.fixture(autouse=True)
def many_tasks(monkeypatch):
    monkeypatch.setattr(steps, "LEAST_ALONE", 1)
    with using_threads(min(3, max_threads())):
        yield


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize(("key_heads", "heads", "key_dim", "value_dim", "tiled"), [(2, 6, 7, 21, 0), (2, 4, 32, 16, 1)])
def test_the_delta_rule_equals_the_twin_however_far_its_memory_is_behind(key_heads, heads, key_dim, value_dim, tiled):
    tokens, first_value = 90, 2 * key_heads * key_dim
    x, rates = normal(tokens, first_value + heads * value_dim), normal(tokens, 2 * heads, seed=1)
    taps, log_decay, bias = normal(4, x.shape[1], seed=2), -np.exp(2 * normal(heads, seed=3) - 2), normal(heads, seed=4)

    mixed = sum(np.pad(x.astype(np.float64), ((3, 0), (0, 0)))[tap:][:tokens] * taps[tap] for tap in range(4))
    qk, v = np.split(mixed * sigmoid(mixed), [first_value], axis=1)
    qk, v = qk.reshape(tokens, 2, key_heads, -1), v.reshape(tokens, heads, -1)
    qk = qk / np.sqrt((qk**2).sum(-1, keepdims=True) + 1e-6)
    qk = np.tile(qk, (heads // key_heads, 1)) if tiled else qk.repeat(heads // key_heads, 2)
    memory, expected = np.zeros((heads, key_dim, value_dim)), []
    for (q, k), value, (forget, write) in zip(qk, v, rates.reshape(tokens, 2, heads), strict=True):
        memory *= np.exp(log_decay * np.logaddexp(0, forget + bias))[:, None, None]
        memory += np.einsum("hk,hv->hkv", k, sigmoid(write)[:, None] * (value - np.einsum("hk,hkv->hv", k, memory)))
        expected.append(np.einsum("hk,hkv->hv", q, memory) / 2)

    def run(chunk, behind):
        memory = np.full(delta_rule.memory_shape(heads, key_dim, value_dim), np.nan, np.float32)
        rings = [np.full((delta_rule.MARGIN + 3, each.shape[1]), np.nan, np.float32) for each in (x, rates)]
        outputs, marks = [], np.zeros(2, np.int64)
        for t in range(0, tokens, chunk):
            new = x[t : t + chunk], rates[t : t + chunk]
            spans = one_span([memory, *rings, marks], t, len(new[0]))
            marks[1] = max(marks[0], t + len(new[0]) - behind)
            qk = delta_rule.convolve(new[0], spans, taps, 0, 2 * key_heads, key_dim, True)
            v = delta_rule.convolve(new[0], spans, taps, first_value, heads, value_dim, False)
            gates = delta_rule.gates(new[1], spans, log_decay, bias)
            outputs.append(delta_rule.delta_rule(qk, v, gates, spans, value_dim, 0.5, tiled))
            delta_rule.remember(*new, spans)
        return np.concatenate(outputs)

    whole = run(tokens, 0)
    np.testing.assert_allclose(whole, expected, atol=3e-6)
    for chunk, behind in (1, 0), (1, 32), (7, 5), (50, 32):
        np.testing.assert_array_equal(run(chunk, behind), whole)
    with pytest.raises(ValueError, match="do not continue"):
        run(40, 33)


@pytest.mark.parametrize("kv", ["f16", "f32", "int8"])
@pytest.mark.parametrize(("heads", "rank", "turned"), [(11, 80, 6), (2, 16, 32)])
def test_latent_attention_equals_the_twin_in_any_chunks(kv, heads, rank, turned):
    tokens, top_k = 100, 70
    q, new = normal(tokens, heads, rank + turned), normal(tokens, rank + turned, seed=1)
    chosen = np.zeros((tokens, top_k), np.int32)
    stored, expected = np.hstack([kv_twin(each, kv) for each in np.split(new, [rank], 1)]).astype(np.float64), []
    for t in range(tokens):
        positions = np.sort(np.random.RandomState(t).permutation(t + 1)[:top_k])
        chosen[t, : len(positions)], weights = positions, np.exp(q[t] @ stored[positions].T / 4)
        expected.append(weights / weights.sum(1, keepdims=True) @ stored[positions, :rank])

    def run(chunk):
        cache = [np.zeros(*each) for each in latent.cache_shapes(rank + turned, tokens, kv)]
        cache, outputs = [*cache, np.zeros((0, 0, 16), "f4" if kv == "f32" else "u2")], []  # as a LatentCache has it
        for t in range(0, tokens, chunk):
            rows, spans = slice(t, t + chunk), one_span(cache, t, min(chunk, tokens - t))
            parts = (pointwise.columns(q[rows].reshape(-1, rank + turned), *at) for at in ((0, rank), (rank, turned)))
            latent.store_latents(new[rows], spans, rank)
            weights = latent.weigh(*parts, spans, chosen[rows], 0.25)
            outputs.append(np.empty((len(weights), rank), np.float32))
            latent.mix_latents(weights, spans, chosen[rows], outputs[-1])
        return np.concatenate(outputs).reshape(tokens, heads, rank)

    np.testing.assert_allclose(whole := run(tokens), expected, atol=1e-5)
    for chunk in 1, 7:
        np.testing.assert_array_equal(run(chunk), whole)
    chosen[-1, -1] = tokens
    with pytest.raises(IndexError, match="outside the cache"):
        run(tokens)


@pytest.mark.parametrize("kv", indexer.KEY_TYPES)
@pytest.mark.parametrize("chunk", [1, 9, 100])
def test_the_indexer_keeps_the_best_and_of_equals_the_earliest(kv, chunk):
    q, key, head_weights = np.rint(normal(100, 5, 3)), np.rint(normal(100, 3, seed=1)), np.rint(normal(100, 5, seed=2))
    scores = np.einsum("th,thp->tp", head_weights, np.maximum(q @ key.T, 0))  # whole numbers, with many ties
    cache = [np.zeros(*each) for each in latent.cache_shapes(16, 0, kv)] + [np.zeros((7, 3, 16), indexer.KEY_TYPES[kv])]
    for first in range(0, 100, chunk):
        rows = slice(first, first + chunk)
        chosen = indexer.choose(q[rows], key[rows], head_weights[rows], one_span(cache, first, len(q[rows])), 20)
        for t, positions in enumerate(chosen, first):
            assert positions[: t + 1].tolist() == sorted(np.argsort(-scores[t, : t + 1], kind="stable")[:20])


def test_the_small_steps_of_latent_attention():
    x, weight, bias = normal(3, 21) + 5, normal(21, seed=1), normal(21, seed=2)
    normed = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.1)
    np.testing.assert_allclose(pointwise.layer_norm(x, weight, bias, 0.1), normed * weight + bias, atol=3e-6)

    pointwise.norm_leading(changed := x.copy(), weight[:17], 0.1)
    np.testing.assert_array_equal(
        changed, np.hstack([pointwise.rms_norm(x[:, :17].copy(), weight[:17], 0.1), x[:, 17:]])
    )

    np.testing.assert_array_equal(pointwise.side_by_side(x, changed), np.hstack([x, changed]))

    heads, angles = normal(3, 2, 9), normal(3, 3, seed=1)
    expected = heads.copy()
    expected[..., 2:8] = (heads[..., 2:8].copy().view(np.complex64) * np.exp(1j * angles)[:, None]).view(np.float32)
    pointwise.rotate_pairs(heads, 2, np.cos(angles), np.sin(angles))
    np.testing.assert_allclose(heads, expected, atol=1e-6)


def test_each_head_meets_its_own_matrix():
    matrices, x, layout = normal(3, 32, 20), normal(5, 3, 20, seed=1), Layout(32, 20, "int8")
    found = matmul_per_head(quantize(matrices.reshape(-1, 20), "int8").ravel(), layout, 3, x.reshape(15, 20))
    for head, matrix in enumerate(matrices):
        np.testing.assert_array_equal(
            found[head::3], matmul(quantize(matrix, "int8").ravel(), layout, x[:, head].copy())
        )
