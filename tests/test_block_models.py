"""Whole models in block formats: converting, running, planning and exporting them."""

import json
import re
import shutil

import numpy as np
import pytest

import laguna_export
import laguna_lab
from laguna_lab import LagunaError, api
from laguna_lab.plan.budget import make_plan
from laguna_lab.plan.choices import GRANITE_KL
from laguna_lab.weights.container import output
from laguna_lab.weights.container.manifest import Manifest
from laguna_lab.weights.container.precision import Choice
from laguna_lab.weights.container.preview import shape_manifest
from . import exports, tiny
from .editing import write_manifest
from .gguf_files import BLOCK_READERS, WIDE, write_gguf
from .marks import thorough
from .test_convert import manifest_of, weights_of

pytestmark = pytest.mark.thorough

# As in a published file, the types differ by layer, within q, k and v, and between gate, up and down.
MIX = {"attn_q": "Q5_K", "attn_[kv]": "Q6_K", "1.ffn_up_exps": "IQ4_XS", "2.ffn_down_exps": "Q6_K"}
MIX |= {"down_exps": "IQ3_XXS", "_exps": "IQ2_XS"}


def write_mix(path):
    write_gguf(path, WIDE, lambda name: next((kind for key, kind in MIX.items() if re.search(key, name)), "Q4_K"))
    return path


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """The file, its container, and its f32 one."""
    path = write_mix((root := tmp_path_factory.mktemp("mixed")) / "model.gguf")
    return path, laguna_lab.convert(path, root / "kept"), laguna_lab.convert(path, root / "f32", "f32", "f32")


@pytest.mark.parametrize("kind", BLOCK_READERS)
def test_each_type_keeps_its_codes_in_every_matrix(tmp_path, kind):
    tensors = write_gguf(path := tmp_path / "model.gguf", WIDE, lambda name: kind)
    exact = laguna_lab.convert(tiny.write_checkpoint(tmp_path / "hf", WIDE, tensors), tmp_path / "exact", "f32", "f32")
    manifest = manifest_of(folder := laguna_lab.convert(path, tmp_path / "out"))
    ours = BLOCK_READERS[kind][0]
    names = {name for name, precision in manifest["precision"].items() if precision == ours}
    assert {"embedding", "head", "layers.1.attention.qkv", "layers.0.mlp.down"} < names
    assert ("layers.1.experts.down" in names, "rounding" in manifest["source"]) == (kind != "Q4_K", kind == "Q4_K")
    errors = tiny.weight_errors(folder, exact)
    assert max(errors[name] for name in names) <= (
        1e-7 if kind == "NVFP4" else 0
    )  # its factor meets another product first
    assert sum(file["bytes"] for file in manifest["files"].values()) < 1.15 * path.stat().st_size


def test_types_differ_by_layer_and_within_a_matrix(mixed):
    _, kept, exact = mixed
    precision = manifest_of(kept)["precision"]
    assert precision["layers.1.attention.qkv"] == "q5_k,int6,int6"
    experts = [value for name, value in precision.items() if "experts" in name]
    assert experts == ["iq2_xs,iq4_xs", "iq3_xxs", "iq2_xs", "int6"]
    assert max(tiny.weight_errors(kept, exact).values()) == 0
    with laguna_lab.load(kept) as model, laguna_lab.load(exact) as reference:
        ours, theirs = model.logits(tiny.PROMPT[:40]), reference.logits(tiny.PROMPT[:40])
    assert np.median(np.abs(ours - theirs).max(axis=1)) < 0.01 * np.ptp(theirs)


def test_placement_changes_no_bit(mixed):
    runs = []
    for options in ({}, {"expert_slots": 1, "threads": 1}, {"expert_slots": 3, "threads": 3, "policy": "lru"}):
        with laguna_lab.load(mixed[1], profile=False, **options) as model:
            runs += [tiny.forced_logits(model), model.logits(tiny.PROMPT[:50])[29:].tobytes()]
    assert len(set(runs)) == 1


def test_smaller_experts_take_only_their_own_bytes(mixed):
    manifest = Manifest.read(mixed[1])
    sizes = [record.nbytes for record in manifest.records.values()]
    assert sizes[0] < 0.95 * sizes[1]
    plan = make_plan(manifest, 10**10, context=512)
    ram = plan.fixed_bytes + plan.kv_bytes(512) + 4 * sum(sizes)  # all eight, and not a byte more
    with laguna_lab.load(mixed[1], ram=ram, context=512, profile=False) as model:
        model.cache.read_all_if_they_fit()
        model.logits(tiny.PROMPT[:60])
        assert (model.expert_slots, model.stats.misses) == (8, 0)


@pytest.mark.parametrize("precision", ["int4,int4", "int3,int3,int3,int3", "int3,", "int9", 7])
def test_a_precision_that_does_not_fit_its_matrix_is_refused(mixed, tmp_path, precision):
    fields = manifest_of(folder := shutil.copytree(mixed[1], tmp_path / "copy"))
    fields["precision"]["layers.1.attention.qkv"] = precision
    write_manifest(folder / "manifest.json", fields)
    with pytest.raises(LagunaError, match="precision of layers.1.attention.qkv must be"):
        laguna_lab.load(folder)


def test_a_unit_that_is_not_finite_is_refused(tmp_path):
    write_gguf(path := tmp_path / "model.gguf", WIDE, lambda name: "Q6_K")
    data = path.read_bytes()
    at = data.rindex(np.float16(1.37e-4).tobytes())
    path.write_bytes(data[:at] + np.float16("nan").tobytes() + data[at + 2 :])
    with pytest.raises(LagunaError, match="NaN or infinity"):
        laguna_lab.convert(path, tmp_path / "out")


@pytest.mark.parametrize("name", ["laguna-odd-sizes", *thorough(["granite"])])
def test_int3_and_int6_at_sizes_that_fill_no_block(container, name):
    small, exact = container(name, "int3", "int6"), container(name, "f32", "f32")
    for matrix, error in tiny.weight_errors(small, exact).items():
        assert error <= (0.17 if "experts" in matrix else 0 if "router" in matrix else 0.025)
    with laguna_lab.load(small) as model:
        assert tiny.forced_logits(model) == model.logits(tiny.PROMPT[:50])[29:].tobytes()


def test_rounding_a_block_type_again_is_reported(mixed, tmp_path, caplog):
    laguna_lab.convert(mixed[0], tmp_path / "out", "int3")
    assert "Rounded again: IQ2_XS to int3" in caplog.text


def test_rows_without_offsets_join_rows_with_them(tmp_path):
    write_gguf(path := tmp_path / "model.gguf", WIDE, lambda name: "Q3_K" if "ffn_up" in name else "Q4_K")
    folder, exact = (laguna_lab.convert(path, tmp_path / each, each) for each in ("int4", "f32"))
    assert manifest_of(folder)["precision"]["layers.1.experts.gate_up"] == "int4+offset"
    assert tiny.weight_errors(folder, exact)["layers.1.experts.gate_up"] < 0.05


def test_a_conversion_that_began_by_rounding_goes_on_so(mixed, tmp_path, monkeypatch, caplog):
    whole = api.convert_and_report(mixed[0], tmp_path / "whole", Choice(keep_blocks=False))
    write, writes = output.Output.write, iter(range(40))
    with monkeypatch.context() as patched:
        patched.setattr(output, "SAVE_BYTES", 1)
        patched.setattr(output.Output, "write", lambda *args: (1 / (39 - next(writes)), write(*args)))
        with pytest.raises(ZeroDivisionError):
            api.convert_and_report(mixed[0], tmp_path / "out", Choice(keep_blocks=False))
    assert weights_of(laguna_lab.convert(mixed[0], tmp_path / "out")) == weights_of(whole)
    assert "Going on from" in caplog.text
    assert {each.partition("+")[0] for each in manifest_of(whole)["precision"].values()} == {"int4", "int8", "f32"}


def assert_exports_exactly(container, exact, tmp_path, monkeypatch, target, place):
    with laguna_lab.load(exact) as reference:
        expected = reference.logits(tiny.PROMPT[:12])
    with exports.load_exactly(container, tmp_path / "x", target, place, monkeypatch) as model:
        assert tiny.error(model.logits(tiny.PROMPT[:12]), expected) < 1e-4


@pytest.mark.parametrize("target", ["cpu", "rocm"])
def test_dense_block_types_are_widened_without_loss(mixed, tmp_path, monkeypatch, target):
    container = laguna_lab.convert(mixed[0], tmp_path / "c", "f32")
    assert_exports_exactly(container, mixed[2], tmp_path, monkeypatch, target, "host")


@pytest.mark.parametrize("kind", ["mix", "Q3_K", *thorough(["Q4_1", *sorted(BLOCK_READERS.keys() - {"Q3_K"})])])
def test_experts_are_widened_or_refused_by_name(tmp_path, monkeypatch, kind):
    path = tmp_path / "model.gguf"
    write_mix(path) if kind == "mix" else write_gguf(path, WIDE, lambda name: kind)
    exact = laguna_lab.convert(path, tmp_path / "f32", "f32", "f32")
    container = laguna_lab.convert(path, tmp_path / "c")
    if kind in ("Q2_K", "Q4_1", "Q4_K", "Q5_K"):
        with pytest.raises(LagunaError, match=r"are (q[25]_k|int4\+offset), with an offset.*--experts host"):
            laguna_export.export(container, tmp_path / "x")
        container = laguna_lab.convert(path, tmp_path / "dense", "f32")
    assert_exports_exactly(container, exact, tmp_path, monkeypatch, "cpu", "device")


def test_a_file_whose_experts_cuda_cannot_hold_is_rounded_again(mixed, tmp_path, caplog):
    with pytest.raises(LagunaError, match="iq2_xs,iq4_xs, with groups of 16 weights on cuda"):
        laguna_export.export(mixed[1], tmp_path / "x", "cuda")
    folder = laguna_export.export(mixed[0], tmp_path / "x", "cuda")
    assert set(json.loads((folder / "container.json").read_text())["precision"].values()) == {"int4", "int8", "f32"}
    assert "Rounded again: IQ2_XS to int4" in caplog.text


def test_a_plan_compares_the_choices(cli, offline):
    flags = "--experts", "int4", "--ram", "20GB", "--disk-speed", 1, "--json"  # without them, some layers are int8
    figures = json.loads(cli("plan", "laguna-s", *flags)[1])
    rows = {(row["experts"], row["dense"]): row for row in figures["choices"]}
    default, small = rows["int4", "int8"], rows["int3", "int6"]
    assert default["disk_bytes"] == figures["disk_bytes"]
    assert small["disk_bytes"] / default["disk_bytes"] == pytest.approx(3.4375 / 4.5, abs=0.01)
    assert small["cached_share"] > 1.3 * default["cached_share"]
    assert shape_manifest("laguna-s", Choice("int3", "int6")).formats == {"int3", "int6", "f32"}
    assert "--calibrate" in cli("plan", "laguna-xs", "--experts", "int3", "--ram", "8GB", "--disk-speed", 1)[1]


def test_the_plan_quotes_the_manuals_figures():
    manual = (tiny.DATA.parents[1] / "docs" / "models.md").read_text("utf-8")
    for (experts, dense), (plain, calibrated) in GRANITE_KL.items():
        (line,) = (each for each in manual.splitlines() if each.startswith(f"| `{experts}` | `{dense}` |"))
        assert f"| {plain:.3f} | {calibrated:.3f} |" in line
