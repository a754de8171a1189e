"""The block formats against the gguf package and a numpy twin. .ci/run also runs this for AVX2, Arm and portable."""

import hashlib
import pickle

import gguf
import numpy as np
import pytest

from laguna_lab.kernels.formats.activations import quantize_rows
from laguna_lab.kernels.formats.block import BLOCK_TYPES
from laguna_lab.kernels.formats.block_types import BlockCodes, to_tiles
from laguna_lab.kernels.formats.quantize import quantize, round_matrix
from laguna_lab.kernels.formats.tiles import Layout, Stack, unpack_rows
from laguna_lab.kernels.ops import nonlinear
from laguna_lab.kernels.ops.embedding import embed
from laguna_lab.kernels.ops.experts import run_experts
from laguna_lab.kernels.ops.matmul import matmul
from .gguf_files import BLOCK_READERS
from .marks import thorough
from .test_kernels import F32, normal, threads  # noqa: F401


def random_blocks(theirs, rows, columns):
    """Random bytes with finite units: as the package dequantizes them, and as we take them apart."""
    (name, unpack), kind = BLOCK_READERS[theirs], gguf.GGMLQuantizationType[theirs]
    block, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.RandomState(0).randint(256, size=(rows, columns // block, size)).astype(np.uint8)
    top_bytes = {"Q2_K": (81, 83), "Q3_K": (109,), "Q6_K": (209,), "IQ1_M": (55,), "NVFP4": (), "MXFP4": ()}
    for at in top_bytes.get(theirs, (1, 3) if BLOCK_TYPES[name].has_minimums else (1,)):
        data[:, :, at] &= 0xBF  # the top bit of a float16's exponent
    if theirs == "MXFP4":
        data[:, :, 0] = data[:, :, 0] % 128 + 40  # scales whose products neither overflow nor vanish
    fields = {"units": np.ones((rows, -(-columns // 256)), F32)} | unpack(data)
    return gguf.dequantize(data.reshape(rows, -1), kind), BlockCodes.of(BLOCK_TYPES[name], columns, fields), data.size


def twin(codes, x):
    """The product, step for step."""
    values, scales, minimums, n = (
        codes.values().astype(np.int64),
        codes.scales(),
        codes.minimums(),
        codes.type.sub_block,
    )
    x = np.pad(x, ((0, 0), (0, values.shape[1] - x.shape[1]))).reshape(len(x), -1, 32)
    x_scales = np.maximum(np.abs(x).max(-1), F32(1e-30)) / F32(127)
    x_codes = np.rint(x * (F32(1) / x_scales)[..., None]).astype(np.int64).reshape(len(x), -1, n)
    parts = np.einsum("tsc,rsc->trs", x_codes, values.reshape(len(values), -1, n)).astype(F32) * scales
    if minimums is not None:
        parts -= x_codes.sum(-1).astype(F32)[:, None] * minimums
    total = np.zeros(parts.shape[:2], F32)
    for g, group in enumerate(np.split(parts, x.shape[1], axis=2)):
        total += group.sum(-1) * x_scales[:, g, None]
    return total


@pytest.mark.parametrize("theirs", BLOCK_READERS)
def test_unpacking_equals_the_packages_dequantization(theirs):
    expected, codes, source_bytes = random_blocks(theirs, 48, 512)
    tiles, layout = to_tiles([codes]).tiles, Layout(48, 512, BLOCK_READERS[theirs][0])
    order = np.random.RandomState(0).permutation(48)
    np.testing.assert_array_equal(unpack_rows(tiles, layout, order), expected[order])
    assert tiles.shape == layout.shape
    assert layout.nbytes <= (1.05 if theirs == "Q4_K" else 1.07) * source_bytes


@pytest.mark.parametrize("theirs", ["Q2_K", "Q6_K", *thorough(sorted(set(BLOCK_READERS) - {"Q2_K", "Q6_K"}))])
def test_an_embedding_equals_the_packages_dequantization(theirs):
    expected, codes, _ = random_blocks(theirs, 48, 512)
    layout, ids = Layout(48, 512, BLOCK_READERS[theirs][0]), np.random.RandomState(0).permutation(48)
    np.testing.assert_array_equal(embed(to_tiles([codes]).tiles.ravel(), layout, ids, 1), expected[ids])


ONE_OF_EACH_SHAPE = "Q2_K", "IQ4_XS", "IQ2_XS"


@pytest.mark.parametrize("theirs", [*ONE_OF_EACH_SHAPE, *thorough(sorted(BLOCK_READERS.keys() - ONE_OF_EACH_SHAPE))])
def test_products_equal_the_twin_bit_for_bit(theirs):
    columns = {"IQ4_NL": 480, "Q5_1": 480, "MXFP4": 480, "NVFP4": 448}.get(theirs, 512)
    rows = 1027 if theirs.startswith("IQ1") else 131  # enough to meet every entry of a grid
    _, codes, _ = random_blocks(theirs, rows, columns)
    x = normal(71, columns)
    x[0, :256], x[1, :256], x[2, 64:] = 3e6, -3e6, 0
    if not codes.type.grid:  # with those, the largest sums there are
        codes.fields["codes"][:2] = [[np.argmax(codes.type.values)], [np.argmin(codes.type.values)]]
    else:
        codes.fields["indices"][:2] = codes.type.codebook.sum(1).argmax()
        if codes.type.code_bits:
            codes.fields["codes"][:2] = [[0], [1]]
        assert len(np.unique(codes.fields["indices"])) == 1 << codes.type.index_bits
    tiles, layout = to_tiles([codes]).tiles.ravel(), Layout(rows, columns, BLOCK_READERS[theirs][0])
    expected = twin(codes, x)
    for tokens in (1, 2, 3, 4, 5, 6, 12, 17, 71):
        np.testing.assert_array_equal(matmul(tiles, layout, x[:tokens]), expected[:tokens])
    exact = np.einsum("tc,rc->tr", x[3:], codes.floats(), dtype=np.float64)
    assert np.linalg.norm(expected[3:] - exact) < 0.01 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("types", "expected"),
    [
        ("Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS NVFP4 IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS", "692d03b115a3b828"),
        ("Q5_0 Q5_1 MXFP4 IQ1_S IQ1_M", "515755952ba9ed44"),
    ],
)
def test_the_layouts_and_codebooks_never_change(types, expected):
    """Containers hold these bytes, and their meaning."""
    digest = hashlib.sha256()
    for theirs in types.split():
        _, codes, _ = random_blocks(theirs, 1024, 512)
        digest.update(to_tiles([codes]).tiles.tobytes() + codes.floats().tobytes())
    assert digest.hexdigest()[:16] == expected


def test_the_error_of_units_that_float16_cannot_hold_is_measured():
    expected, codes, _ = random_blocks("Q5_1", 16, 64)
    for name in ("units", "minimum_units"):
        codes.fields[name] = codes.fields[name].astype(F32) * F32(1.0002)
    tiles, weights, error, _ = to_tiles([codes])
    np.testing.assert_array_equal(unpack_rows(tiles, Layout(16, 64, "q5_1"), np.arange(16)), expected)
    assert weights > 1000
    assert error == pytest.approx(np.square(0.0002 * expected).sum(), rel=0.01)


def test_the_smallest_and_the_invalid_scale_of_mxfp4():
    def codes_under(scale):
        block = np.array([[[scale, *range(0, 256, 17)]]], np.uint8)
        return BlockCodes.of(BLOCK_TYPES["mxfp4"], 32, BLOCK_READERS["MXFP4"][1](block))

    assert not codes_under(0).floats().any()  # for 2 ** -127, which llama.cpp gives to a block of zeros
    assert np.isnan(to_tiles([codes_under(255)]).error)


@pytest.mark.parametrize(("precision", "most_error"), [("int3", 0.15), ("int6", 0.018)])
@pytest.mark.parametrize(("rows", "columns"), [(32, 512), (35, 277), (9, 17)])
def test_any_shape_is_rounded_and_multiplied(precision, most_error, rows, columns):
    w, x, layout = normal(rows, columns), normal(6, columns, seed=1), Layout(rows, columns, precision)
    w[3] = 0
    tiles, count, error, size = round_matrix(w, precision)
    rounded = unpack_rows(tiles, layout, np.arange(rows))
    assert (count, error, size) == pytest.approx((w.size, np.square(rounded - w).sum(), np.square(w).sum()), rel=1e-4)
    assert error < most_error**2 * size
    assert not rounded[3].any()
    exact = np.einsum("tc,rc->tr", x, rounded)
    assert np.linalg.norm(matmul(tiles.ravel(), layout, x) - exact) < 0.01 * np.linalg.norm(exact)


def test_rounding_gives_the_same_bytes_on_every_cpu_and_at_any_size():
    w = normal(32, 256) * (2.0 ** np.arange(-18, 14)[:, None]).astype(F32)
    tiles = {precision: quantize(w, precision) for precision in ("int3", "int6")}
    assert hashlib.sha256(b"".join(each.tobytes() for each in tiles.values())).hexdigest()[:16] == "9cc9ac77dece2694"
    for precision, each in tiles.items():
        change = unpack_rows(each, Layout(32, 256, precision), np.arange(32)) - w
        assert (np.linalg.norm(change, axis=1) < 0.2 * np.linalg.norm(w, axis=1)).all()


@pytest.mark.parametrize("chosen", [[[0, 1]], [[0, 1], [1, 0], [1, 0]]])
def test_gate_and_up_may_differ_in_format(chosen):
    gate_up, down = Stack((Layout(37, 40, "int3"), Layout(37, 40, "int8"))), Layout(40, 37, "int6")
    layouts, x, chosen = (*gate_up.layouts, down), normal(len(chosen), 40), np.array(chosen)
    experts = [[quantize(normal(m.rows, m.columns, seed=e), m.precision).ravel() for m in layouts] for e in range(2)]
    memory, outputs = np.concatenate(experts[0] + experts[1]), np.zeros((chosen.size, 40), F32)
    inputs = quantize_rows(x, gate_up.code_columns)
    run_experts(inputs, chosen, np.arange(2), memory, np.arange(2) * len(memory) // 2, gate_up, down, outputs)
    for pick, expert in enumerate(chosen.ravel()):
        hidden = np.hstack(
            [matmul(tiles, layout, x) for tiles, layout in zip(experts[expert], layouts[:2], strict=False)]
        )
        np.testing.assert_array_equal(
            outputs[pick], matmul(experts[expert][2], down, nonlinear.swiglu(hidden))[pick // 2]
        )


def test_a_pickled_layout_carries_no_address_of_this_process():
    layout = Layout(16, 32, "int4")
    assert layout.handle[0]
    assert pickle.dumps(layout) == pickle.dumps(Layout(16, 32, "int4"))
