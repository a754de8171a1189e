"""Each kernel against a numpy twin. .ci/run also runs this file for AVX2, Arm and the portable form."""

import hashlib
import os

import numpy as np
import pytest

from laguna_lab.kernels import isa
from laguna_lab.kernels.formats.activations import quantize_rows
from laguna_lab.kernels.formats.quantize import quantize
from laguna_lab.kernels.formats.repack import Codes
from laguna_lab.kernels.formats.table import FORMATS
from laguna_lab.kernels.formats.tiles import Layout, unpack_rows
from laguna_lab.kernels.jit import Launch, max_threads, using_threads
from laguna_lab.kernels.ops import attention, nonlinear, pointwise, routing
from laguna_lab.kernels.ops.embedding import embed
from laguna_lab.kernels.ops.experts import group_picks, run_experts
from laguna_lab.kernels.ops.matmul import Groups, matmul, multiply_groups
from laguna_lab.kernels.runtime import steps
from laguna_lab.kernels.runtime.spans import one_span

F32 = np.float32


@pytest.fixture(autouse=True)
def threads():
    with using_threads(min(3, max_threads())):
        yield


def normal(*shape, seed=0):
    return np.random.RandomState(seed).standard_normal(shape).astype(F32)


def test_the_instructions_are_the_ones_asked_for():
    assert os.environ.get("EXPECTED_ISA", isa.ISA) == isa.ISA
    assert isa.choose("arm64-apple-darwin23", "apple-m2", "") == "sdot"
    assert isa.choose("aarch64-unknown-linux-gnu", "cortex-a72", "+neon,-dotprod") == "portable"
    assert isa.choose("x86_64-pc-windows-msvc", "znver3", "+avx2,+fma,+f16c,-avx512f,-avx512vnni") == "avx2"
    assert isa.choose("x86_64-pc-windows-msvc", "alderlake", "+avx2,+fma,+f16c,+avxvnni,-avx512f") == "avxvnni"
    assert isa.choose("aarch64-unknown-linux-gnu", "neoverse-v2", "+neon,+dotprod,+i8mm") == "i8mm"
    assert isa.choose("x86_64-unknown-linux-gnu", "sandybridge", "+avx,-avx2,-f16c") == "portable"


def pack(codes, scales, precision):
    """The layout as integer.py words it, written out byte by byte. codes: [16 b, 32 g], scales: [16 b, g]."""
    tiles = np.zeros(Layout(*codes.shape, precision).shape, np.uint8)
    for block, group in np.ndindex(tiles.shape[:2]):
        tile = codes[16 * block :, 32 * group :]
        tiles[block, group, :32] = scales[16 * block : 16 * block + 16, group].copy().view(np.uint8)
        for at, (i, r, j) in enumerate(np.ndindex(int(precision[3]), 16, 4), 32):
            nibbles = precision == "int4"
            byte = tile[r, 8 * i + j] + 8 + 16 * (tile[r, 8 * i + 4 + j] + 8) if nibbles else tile[r, 4 * i + j]
            tiles[block, group, at] = byte % 256
    return tiles


def quantized_product(codes, scales, x):
    x = x.reshape(len(x), -1, 32)
    x_scales = np.maximum(np.abs(x).max(-1), F32(1e-30)) / F32(127)
    x_codes = np.rint(x * (F32(1) / x_scales)[..., None]).astype(np.int64)
    total = np.zeros((len(x), len(codes)), F32)
    for g in range(x.shape[1]):
        dots = np.einsum("tc,rc->tr", x_codes[:, g], codes[:, 32 * g : 32 * g + 32]).astype(F32)
        total += dots * (scales[:, g].astype(F32) * x_scales[:, g, None])
    return total


@pytest.mark.parametrize(("precision", "limit"), [("int4", 8), ("int8", 128)])
@pytest.mark.parametrize("tokens", [1, 2, 3, 5, 71])
def test_integer_products_equal_the_twin_bit_for_bit(precision, limit, tokens):
    codes = np.random.RandomState(1).randint(-limit, limit, (48, 96))
    codes[0], codes[1] = limit - 1, -limit  # with the next line, the largest sums there are
    x = normal(tokens, 96) * F32(1e6)
    x[0, :32], x[0, 32:64], x[-1, 64:] = 3e6, -3e6, 0
    scales = (normal(48, 3) * 10.0 ** np.linspace(-7, 4, 48)[:, None]).astype(np.float16)  # subnormal ones too
    tiles, layout = pack(codes, scales, precision), Layout(48, 96, precision)
    np.testing.assert_array_equal(matmul(tiles.ravel(), layout, x), quantized_product(codes, scales, x))
    np.testing.assert_array_equal(unpack_rows(tiles, layout, np.arange(48)), codes * scales.astype(F32).repeat(32, 1))


@pytest.mark.parametrize(("precision", "limit"), [("int4", 8), ("int8", 128)])
def test_codes_move_into_tiles_unchanged(precision, limit):
    codes, scales = np.random.RandomState(1).randint(-limit, limit, (32, 64)), normal(32, 2).astype(np.float16)
    pieces = [Codes(codes[rows].astype(np.int8), scales[rows].astype(F32)) for rows in (slice(5), slice(5, None))]
    tiles, _, error, _ = FORMATS[precision].repack(pieces)
    assert (tiles.tobytes(), error) == (pack(codes, scales, precision).tobytes(), 0)


def test_products_with_offsets():
    values, x = np.random.RandomState(1).randint(16, size=(35, 77)).astype(np.int8), np.rint(normal(7, 77) * 30)
    x[:, ::32] = 127  # so that the activations are their own codes
    codes = Codes(values, *(normal(35, 3, seed=seed).astype(np.float16).astype(F32) for seed in (2, 3)))
    tiles, layout = FORMATS["int4+offset"].repack([codes]).tiles, Layout(35, 77, "int4+offset")
    np.testing.assert_array_equal(unpack_rows(tiles, layout, np.arange(35)), codes.floats())
    batch, exact = matmul(tiles.ravel(), layout, x), np.einsum("tc,rc->tr", x, codes.floats(), dtype=np.float64)
    assert np.abs(batch - exact).max() < 1e-6 * np.abs(exact).max()
    np.testing.assert_array_equal(batch, np.concatenate([matmul(tiles.ravel(), layout, row[None]) for row in x]))


@pytest.mark.parametrize(("precision", "tolerance"), [("int4", 0.1), ("int8", 0.01), ("f32", 1e-6)])
@pytest.mark.parametrize(("rows", "columns"), [(32, 64), (35, 77), (9, 17)])
def test_any_shape_is_multiplied(precision, tolerance, rows, columns):
    w, x = normal(rows, columns), normal(38, columns, seed=1)
    tiles, layout = quantize(w, precision).ravel(), Layout(rows, columns, precision)
    batch, exact = matmul(tiles, layout, x), np.einsum("tc,rc->tr", x, w, dtype=np.float64)
    assert np.linalg.norm(batch - exact) < tolerance * np.linalg.norm(exact)
    np.testing.assert_array_equal(batch, np.concatenate([matmul(tiles, layout, row[None]) for row in x]))


@pytest.mark.parametrize("precision", ["int4", "int8", "f32"])
def test_grouped_products_equal_separate_ones(precision):
    layout, x = Layout(40, 64, precision), normal(9, 64)
    matrices = [quantize(normal(40, 64, seed=m), precision).ravel() for m in range(4)]
    order, bounds = np.array([2, 0, 3, 1]), np.array([0, 1, 1, 71, 74])  # one matrix has no rows
    sources, targets = np.arange(74) % 9, np.random.RandomState(0).permutation(np.arange(74))
    out = np.full((74, 40), np.nan, F32)
    memory, starts = np.concatenate(matrices), order * layout.nbytes
    groups = Groups(starts, bounds, sources, targets)
    multiply_groups(memory, 0, layout, groups, quantize_rows(x, layout.code_columns), out)
    for m, low, high in zip(order, bounds, bounds[1:], strict=False):
        np.testing.assert_array_equal(out[targets[low:high]], matmul(matrices[m], layout, x)[sources[low:high]])


@pytest.mark.parametrize("tokens", [2, 4000])  # as one task, and as several
def test_a_product_never_leaves_its_arrays(tokens):
    layout, rows, x = Layout(32, 32, "int4"), np.arange(tokens), quantize_rows(normal(tokens, 32), 32)
    memory, out = np.zeros(layout.nbytes, np.uint8), np.empty((tokens, 32), F32)
    good = Groups(np.array([0]), np.array([0, tokens]), rows, rows)
    multiply_groups(memory, 0, layout, good, x, out)
    for name, value in good._asdict().items():
        for shift in (-1, 1):
            with pytest.raises(ValueError, match="outside"):
                multiply_groups(memory, 0, layout, good._replace(**{name: value + shift}), x, out)
    with pytest.raises(ValueError, match="does not fit"):
        matmul(memory, layout, normal(2, 64))


@pytest.mark.parametrize("precisions", [("int4", "int8"), ("int8", "int4"), ("int4", "f32"), ("f32", "f32")])
@pytest.mark.parametrize(
    ("chosen", "experts"),
    [([[0, 2], [1, 0], [2, 1]], [2, 0]), ([[2, 1, 0]], [0, 2]), ([[2, 1, 0]], [1, 0, 2]), ([[1, 0, 1]], [1, 0])],
)
def test_a_batch_of_experts_equals_its_steps(precisions, chosen, experts):
    gate_up, down, x = Layout(74, 40, precisions[0]), Layout(40, 37, precisions[1]), normal(len(chosen), 40)
    pairs = [
        [quantize(normal(m.rows, m.columns, seed=e), m.precision).ravel() for m in (gate_up, down)] for e in range(3)
    ]
    chosen, experts = np.array(chosen), np.array(experts)
    memory, outputs = np.concatenate([tiles for pair in pairs for tiles in pair]), np.zeros((chosen.size, 40), F32)
    starts, inputs = experts * (gate_up.nbytes + down.nbytes), quantize_rows(x, gate_up.code_columns)
    run_experts(inputs, chosen, experts, memory, starts, gate_up, down, outputs)
    for pick, expert in enumerate(chosen.ravel()):
        expected = matmul(pairs[expert][1], down, nonlinear.swiglu(matmul(pairs[expert][0], gate_up, x)))
        np.testing.assert_array_equal(outputs[pick], expected[pick // chosen.shape[1]] * (expert in experts))
    with pytest.raises(ValueError, match="outside its memory"):
        run_experts(inputs, chosen, experts, memory[: starts.max() + gate_up.nbytes], starts, gate_up, down, outputs)
    with pytest.raises(ValueError, match="outside its array"):
        run_experts(inputs, chosen, experts, memory, starts, gate_up, down, outputs[:1])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("column", [0, 17, 63])
def test_rounding_the_activations_hides_no_nan(bad, column):
    x = normal(2, 64)
    x[0, column] = bad
    y = matmul(quantize(normal(16, 64), "int4").ravel(), Layout(16, 64, "int4"), x)
    assert not np.isfinite(y[0]).any()
    assert np.isfinite(y[1]).all()


def rounded(w, precision):
    return unpack_rows(quantize(w, precision), Layout(*w.shape, precision), np.arange(len(w)))


@pytest.mark.parametrize("precision", ["int4", "int4+offset", "int8", "f32"])
def test_an_embedding_is_the_unpacked_row(precision):
    layout, ids = Layout(35, 77, precision), np.array([34, 0, 17, 15, 17])
    tiles = quantize(normal(35, 77), precision).ravel()
    np.testing.assert_array_equal(embed(tiles, layout, ids, 12.3), unpack_rows(tiles, layout, ids) * F32(12.3))
    for bad in (-1, 48):
        with pytest.raises(IndexError, match="no such token"):
            embed(tiles, layout, np.array([bad]), 1)


def test_int4_beats_rounding_by_the_peak():
    w = normal(64, 32)
    scale = np.take_along_axis(w, np.abs(w).argmax(1)[:, None], 1) / -8
    plain = np.clip(np.rint(w / scale), -8, 7) * scale
    assert np.linalg.norm(rounded(w, "int4") - w) < 0.97 * np.linalg.norm(plain - w)


@pytest.mark.parametrize(("precision", "low", "high"), [("int4", -8, 7), ("int4", -7, 7), ("int8", -127, 127)])
def test_weights_that_a_precision_can_hold_are_kept(precision, low, high):
    codes = np.random.RandomState(0).randint(low, high + 1, (16, 32))
    codes[:, 5], codes[3] = low, 0
    w = (codes * 2.0 ** np.arange(-12, 4)[:, None]).astype(F32)
    np.testing.assert_array_equal(rounded(w, precision), w)


def test_int8_does_not_clip_tiny_weights():
    w = normal(16, 32) * F32(4e-6)
    assert np.abs(rounded(w, "int8") - w).max() <= 2.0**-24


def test_rounding_gives_the_same_bytes_on_every_cpu():
    w = normal(32, 64) * (2.0 ** np.arange(-22, 10)[:, None]).astype(F32)
    digest = hashlib.sha256(b"".join(quantize(w, p).tobytes() for p in ("int4", "int8", "f32"))).hexdigest()
    assert digest[:16] == "2cac0538ce47eb80"


def kv_twin(x, kv):
    if kv == "int8":
        scale = np.abs(x).max(-1, keepdims=True) / F32(127)
        return np.rint(x / scale) * scale
    return x.astype({"f16": np.float16, "f32": F32}[kv])


def attention_twin(qkv, kv_heads, window, scale, kv):
    q, k, v = np.split(qkv, [-2 * kv_heads, -kv_heads], axis=1)
    k, v = (kv_twin(a, kv).astype(np.float64).repeat(q.shape[1] // kv_heads, 1) for a in (k, v))
    age = np.arange(len(q))[:, None] - np.arange(len(q))
    scores = np.where((age >= 0) & (age < window), np.einsum("thd,shd->hts", q, k) * scale, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hts,shd->thd", weights / weights.sum(-1, keepdims=True), v)


@pytest.mark.parametrize("kv", attention.KV_TYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window"), [(4, 2, 32, 999), (9, 1, 20, 70), (2, 2, 6, 1), (6, 1, 144, 99)]
)
def test_attention_equals_the_twin_in_any_chunks_and_any_ring(kv, heads, kv_heads, head_dim, window):
    qkv = normal(200, heads + 2 * kv_heads, head_dim) * F32(2 if head_dim <= 32 else 1)  # scores of a like size

    def run(chunk, slots):
        cache = attention.empty_cache(kv_heads, head_dim, slots, kv)
        steps = [attend(qkv[t : t + chunk], cache, t, window, 0.5) for t in range(0, 200, chunk)]
        return np.concatenate(steps)

    whole = run(200, 200)
    np.testing.assert_allclose(whole, attention_twin(qkv, kv_heads, window, 0.5, kv), atol=3e-5)
    for chunk in (1, 7, 50):
        np.testing.assert_array_equal(run(chunk, min(200, window + chunk)), whole)


@pytest.mark.parametrize(("heads", "kv_heads", "window"), [(4, 2, 9999), (9, 1, 300)])
def test_attention_gives_the_same_bits_however_threads_share_a_long_context(monkeypatch, heads, kv_heads, window):
    qkv = normal(800, heads + 2 * kv_heads, 32)
    cache = attention.empty_cache(kv_heads, 32, 800, "f16")
    whole = attend(qkv, cache, 0, window, 0.5)
    np.testing.assert_allclose(whole, attention_twin(qkv, kv_heads, window, 0.5, "f16"), atol=3e-5)
    monkeypatch.setattr(steps, "LEAST_ALONE", 1)
    for workers in (1, 2, 16):
        monkeypatch.setattr(Launch, "workers", workers)
        for first, count in (0, 1), (255, 1), (256, 1), (254, 3), (553, 3), (555, 1), (799, 1):
            rows = slice(first, first + count)
            np.testing.assert_array_equal(attend(qkv[rows], cache, first, window, 0.5), whole[rows])


def test_an_int8_cache_holds_zeros_and_passes_on_nan():
    qkv = np.zeros((3, 3, 20), F32)
    qkv[1, 2, 0], qkv[2, 1, 17] = 1e6, np.nan
    cache = attention.empty_cache(1, 20, 3, "int8")
    out = [attend(qkv[t : t + 1], cache, t, 9, 1.0)[0, 0, 0] for t in range(3)]
    np.testing.assert_allclose(out, [0, 5e5, np.nan], rtol=1e-6)


def test_attention_refuses_a_chunk_that_its_ring_cannot_hold():
    with pytest.raises(ValueError, match="do not fit"):
        attend(normal(40, 3, 16), attention.empty_cache(1, 16, 64, "f16"), 100, 30, 1.0)


def test_the_cache_rounds_to_float16_as_numpy_does():
    halves = np.arange(0, 0x7C00, 7, dtype=np.uint16)
    low, high = (h.view(np.float16).astype(F32) for h in (halves, halves + 1))
    ties = (low + high) / 2
    v = np.concatenate(
        [low, ties, -np.nextafter(ties, 0), np.nextafter(ties, F32(1e9)), F32([65519, 65520, 1e9, np.nan])]
    )
    qkv = np.zeros((1, 3, len(v)), F32)
    qkv[0, 2] = v
    out = attend(qkv, attention.empty_cache(1, len(v), 1, "f16"), 0, 1, 1.0)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(out[0, 0], v.astype(np.float16).astype(F32))


def attend(qkv, cache, start, window, scale):
    return attention.attend(qkv, one_span(cache, start, len(qkv)), len(cache[0]), window, scale)


def rms_twin(x, weight):
    return x / np.sqrt(np.mean(np.square(x, dtype=np.float64), -1, keepdims=True) + 1e-6) * weight


@pytest.mark.parametrize("width", [6, 32, 38])
def test_norms_and_rope(width):
    x, weight = normal(3, 5, width) * F32(1e6), normal(width)
    np.testing.assert_allclose(pointwise.rms_norm(x[0], weight, 1e-6), rms_twin(x[0], weight), rtol=1e-5)
    heads = x.copy()
    pointwise.norm_heads(heads, 1, weight, 2 * weight, 1e-6)
    twin = np.hstack([rms_twin(x[:, :3], weight), rms_twin(x[:, 3:4], 2 * weight), x[:, 4:]])
    np.testing.assert_allclose(heads, twin, rtol=1e-5)

    pairs = width // 2 - 1
    cos, sin, turned, twin = normal(3, pairs, seed=1), normal(3, pairs, seed=2), x.copy(), x.copy()
    pointwise.rotate_heads(turned, 4, cos, sin)
    a, b, c, s = x[:, :4, :pairs], x[:, :4, pairs : 2 * pairs], cos[:, None], sin[:, None]
    twin[:, :4, : 2 * pairs] = np.concatenate([a * c - b * s, b * c + a * s], -1)
    np.testing.assert_array_equal(turned, twin)


@pytest.mark.parametrize("width", [6, 38])
def test_sums_and_gates(width):
    x, y = normal(3, width), normal(3, width, seed=1)
    np.testing.assert_array_equal(pointwise.add(x, y, 0.22), x + F32(0.22) * y)
    np.testing.assert_array_equal(pointwise.add(x, y[:1]), x + y[:1])
    pointwise.divide(divided := x.copy(), 6)
    np.testing.assert_array_equal(divided, x / F32(6))
    for gate in normal(3, 5, 1), normal(3, 5, width), normal(1, 5, width):
        np.testing.assert_array_equal(pointwise.times(heads := normal(3, 5, width, seed=2), gate), heads * gate)
    with pytest.raises(ValueError, match="Cannot add"):
        pointwise.add(x, y[:2])


def test_a_norm_that_overflows_gives_nan_not_zeros():
    assert np.isnan(pointwise.rms_norm(np.full((1, 4), 1e30, F32), np.ones(4, F32), 1e-6)).all()


@pytest.mark.parametrize("tokens", [2, 40])
def test_activation_functions(tokens):
    x = normal(tokens, 74) * F32(10)
    x[0, :6] = 0, 89, -89, 1e6, -1e6, -86
    gate, up = x[:, :37].astype(np.float64), x[:, 37:]
    np.testing.assert_allclose(nonlinear.swiglu(x), gate * np.exp(-np.logaddexp(0, -gate)) * up, rtol=1e-6, atol=1e-30)
    np.testing.assert_allclose(nonlinear.softplus(x), np.logaddexp(0, x), rtol=1e-6, atol=1e-30)
    sigmoid = np.exp(-np.logaddexp(0, -x.astype(np.float64)))
    np.testing.assert_allclose(nonlinear.logistic(x), sigmoid, rtol=1e-6, atol=1e-30)
    np.testing.assert_allclose(nonlinear.silu(x), x * sigmoid, rtol=1e-6, atol=1e-30)
    gelu = gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)))
    np.testing.assert_allclose(nonlinear.geglu(x), gelu * up, rtol=1e-6, atol=1e-6)
    x[1, 0] = np.inf
    nonlinear.cap_softly(capped := x.copy(), 30)
    np.testing.assert_allclose(capped, np.where(x < np.inf, 30 * np.tanh(x / 30), np.nan), atol=1e-5)


def route_sigmoid(logits, bias, cap, k, scale):
    chosen = routing.top_k(scores := routing.sigmoid_scores(logits, bias, cap), scores, k)
    return chosen, routing.sigmoid_weights(logits, chosen, cap, scale)


def route_softmax(logits, k, scale, normalize):
    chosen = routing.top_k(routing.softmax_scores(logits), logits, k)
    return chosen, routing.softmax_weights(logits, chosen, scale, normalize)


def test_experts_whose_softmax_rounds_to_zero_are_still_ranked():
    assert route_softmax(F32([[-300, 0, -400, -200]]), 3, 1.0, True)[0].tolist() == [[1, 3, 0]]


def test_a_step_refuses_an_array_with_gaps():
    with pytest.raises(TypeError, match="only contiguous arrays"):
        nonlinear.softplus(normal(4, 8)[:, ::2])


@pytest.mark.parametrize("cap", [0.0, 1.5])
def test_routers(cap):
    logits, bias = normal(20, 11), normal(11, seed=1) / 4
    scores = 1 / (1 + np.exp(-(np.tanh(logits / cap) * cap if cap else logits)))
    chosen, weights = route_sigmoid(logits, bias, cap, 4, 2.5)
    np.testing.assert_array_equal(chosen, np.argsort(-(scores + bias))[:, :4])
    picked = np.take_along_axis(scores, chosen, 1)
    np.testing.assert_allclose(weights, 2.5 * picked / picked.sum(1, keepdims=True), rtol=1e-6)

    chosen, weights = route_softmax(logits, 4, 1.0, True)
    np.testing.assert_array_equal(chosen, np.argsort(-logits)[:, :4])
    picked = np.exp(np.take_along_axis(logits, chosen, 1))
    np.testing.assert_allclose(weights, picked / picked.sum(1, keepdims=True), rtol=1e-6)
    weights = route_softmax(logits, 4, 1.0, False)[1]
    np.testing.assert_allclose(weights, picked / np.exp(logits).sum(1, keepdims=True), rtol=1e-6)


def test_a_nan_in_the_router_picks_real_experts_and_shows_in_the_weights():
    logits = F32([[np.nan] * 5, [1, 2, 3, 4, np.nan]])
    for chosen, weights in (
        route_softmax(logits, 3, 1.0, True),
        route_sigmoid(logits, normal(5), 0.0, 3, 1.0),
    ):
        assert all(len(set(row) & set(range(5))) == 3 for row in chosen.tolist())
        assert np.isnan(weights).all()


@pytest.mark.parametrize("tokens", [3, 40])
def test_picks_are_grouped_and_mixed(tokens):
    chosen = np.argsort(normal(tokens, 6))[:, :2].copy()
    picks, owners, bounds = group_picks(chosen, np.array([4, 1]))
    assert [part.tolist() for part in np.split(picks, bounds[1:-1])] == [
        np.flatnonzero(chosen == e).tolist() for e in (4, 1)
    ]
    np.testing.assert_array_equal(owners, picks // 2)

    outputs, weights = normal(tokens, 2, 21), normal(tokens, 2, seed=1)
    np.testing.assert_array_equal(routing.mix(outputs, weights), (outputs * weights[..., None]).sum(1))
