"""convert --calibrate."""

import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import laguna_lab
from laguna_lab import LagunaError, lab
from laguna_lab.calibration import feedback, moments, stream
from laguna_lab.calibration.cost import calibration_seconds
from laguna_lab.calibration.feedback import factor, round_with_feedback
from laguna_lab.calibration.text import FIXED_CLOCK, CalibrationText
from laguna_lab.kernels.formats.quantize import quantize
from laguna_lab.kernels.formats.tiles import Layout, unpack_rows
from laguna_lab.lab.quality import evaluate
from laguna_lab.model.weights import Linear
from laguna_lab.text.template import ChatTemplate
from laguna_lab.text.tokenizer import Tokenizer
from laguna_lab.weights.container import convert, jobs, output
from laguna_lab.weights.container.library import locate
from laguna_lab.weights.container.manifest import Manifest
from laguna_lab.weights.container.precision import Choice
from laguna_lab.weights.container.preview import shape_manifest
from laguna_lab.weights.container.running import calibrates, plan_jobs
from laguna_lab.weights.container.sources import open_source
from . import tiny
from .gguf_files import write_gguf
from .test_convert import manifest_of, weights_of
from .test_hub import NAME, hub  # noqa: F401
from .test_kernels import normal

pytestmark = pytest.mark.thorough

PROSE = (tiny.DATA / "prose.txt").read_text("utf-8")
NARROW = {"experts": "int3", "dense": "int4", "precision": {"head": "int6"}}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "mine.txt").write_text(PROSE[:1500] + " é字", "utf-8")
    return path


@pytest.fixture(scope="module")
def calibrated(checkpoint, text, tmp_path_factory):
    return laguna_lab.convert(checkpoint("laguna-s"), tmp_path_factory.mktemp("c"), calibration_text=text, **NARROW)


def floats(tiles, matrix, precision):
    return unpack_rows(tiles, Layout(*matrix.shape, precision), np.arange(len(matrix)))


@pytest.mark.parametrize("precision", ["int3", "int4", "int6"])
@pytest.mark.parametrize(("rows", "columns"), [(32, 768), (21, 300), (5, 13)])
def test_feedback_lowers_the_error_of_outputs_on_other_inputs(precision, rows, columns):
    mixing = (
        normal(columns, columns, seed=1) / np.arange(1, columns + 1, dtype=np.float32)[:, None]
    )  # few directions count
    w, (seen, unseen) = normal(rows, columns), (normal(2000, columns, seed=seed) @ mixing for seed in (2, 3))
    tiles, _, error, _ = round_with_feedback(w, factor(seen.T @ seen, precision))
    ours, plain = floats(tiles, w, precision) - w, floats(quantize(w, precision), w, precision) - w
    assert np.linalg.norm(unseen @ ours.T) < 0.7 * np.linalg.norm(unseen @ plain.T)
    assert error == pytest.approx(np.square(ours).sum(), rel=1e-3)


@pytest.mark.parametrize("moment", [np.eye(512), np.zeros((512, 512)), np.full((512, 512), np.inf)])
def test_inputs_that_say_nothing_give_plain_rounding(moment):
    w = normal(16, 512)
    rounded = round_with_feedback(w, factor(moment.astype(np.float32), "int3"))
    assert rounded.tiles.tobytes() == quantize(w, "int3").tobytes()


@pytest.mark.parametrize("precision", ["int3", "int4", "int6"])
def test_the_largest_inputs_first_beats_the_stored_order(precision):
    falling = np.geomspace(30, 1, 700, dtype=np.float32)  # the stored order rounds the largest last
    w, x = normal(64, 700), (normal(3000, 700, seed=1) + normal(3000, 200, seed=2) @ normal(200, 700, seed=3)) * falling
    stored, ours = (round_with_feedback(w, factor(x.T @ x, precision, sort=sort)).tiles for sort in (False, True))
    errors = [np.linalg.norm(x @ (floats(tiles, w, precision) - w).T) for tiles in (stored, ours)]
    assert errors[1] < 0.8 * errors[0]


def test_a_moment_is_the_same_however_its_tokens_arrive(monkeypatch):
    monkeypatch.setattr(moments, "BAND", 32)
    monkeypatch.setattr(moments, "BATCH", 100)
    x, moment = normal(330, 75), moments.Moment(75)
    for t in range(0, 330, 40):
        moment.add(x[t : t + 40])
    np.testing.assert_allclose(moment.total(), x.T @ x, atol=1e-3)


def test_the_blocked_factor_is_numpys():
    x = normal(900, 600)
    expected = np.linalg.cholesky(moment := x.T @ x)
    feedback._cholesky(moment)
    np.testing.assert_allclose(np.tril(moment), expected, atol=1e-3)


def test_an_expert_that_saw_no_token_gets_its_layers_inputs():
    x, gate_up = normal(400, 64) * np.linspace(0.1, 3, 64, dtype=np.float32), normal(48, 64)
    inputs = moments.LayerInputs(x, np.zeros((400, 1), np.int64), np.full((400, 1), 0.3, np.float32))
    np.testing.assert_allclose(inputs.into_gate_up(1), x.T @ x * 16 / 400, atol=1e-3)
    np.testing.assert_allclose(inputs.into_gate_up(0), x.T @ x * 416 / 400, atol=1e-2)
    assert np.diagonal(inputs.into_down(1, gate_up)).min() > 0


def test_experts_are_rounded_for_what_the_finished_model_gives_them(checkpoint, text, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(stream, "LayerInputs", lambda *args: seen.append(args) or moments.LayerInputs(*args))
    folder = laguna_lab.convert(checkpoint("laguna-s"), tmp_path / "out", "int3", calibration_text=text)
    with laguna_lab.load(folder, kv="f32") as model, lab.record(model) as recording:
        model.logits(model.prompt_ids(text.read_text("utf-8"))[:1024])
    for layer, (_, chosen, _) in enumerate(seen, 1):
        routed = [request.chosen for request, _ in recording.trace.requests() if request.layer == layer]
        np.testing.assert_array_equal(chosen[:1024], np.concatenate(routed))
    assert len(seen) == 4


@pytest.mark.parametrize("family", ["laguna-s", "laguna-odd-sizes", "granite", "gemma2", "qwen3.5-moe", "glm"])
def test_dense_matrices_are_rounded_for_what_the_finished_model_gives_them(checkpoint, family, tmp_path, monkeypatch):
    (text := tmp_path / "text").write_text(PROSE[:600], "utf-8")
    used, into_dense = {}, stream.TextStream.into_dense
    monkeypatch.setattr(stream.TextStream, "into_dense", lambda *args: used.setdefault(args[1], into_dense(*args)))
    options = {"precision": {"head": "int4"}, "calibration_text": text}
    folder = laguna_lab.convert(checkpoint(family), tmp_path / "out", "int8", "int4", **options)

    with laguna_lab.load(folder, kv="f32") as model:
        given, call = {}, Linear.__call__
        model.logits([1])
        monkeypatch.setattr(
            Linear,
            "__call__",
            lambda self, x: given.setdefault(self.tiles.tobytes(), []).append(x.copy()) or call(self, x),
        )
        model.logits(model.prompt_ids(PROSE[:600]))
    stored, precision = load_file(folder / "dense.safetensors"), manifest_of(folder)["precision"]
    assert set(used) == {
        name for name in precision if precision[name] == "int4" and not name.endswith(("k_up", "v_up"))
    }
    for name, moment in used.items():
        x = np.concatenate(given[stored[name].tobytes()])
        np.testing.assert_allclose(moment, x.T @ x, atol=1e-4 * moment.max(), err_msg=name)


@pytest.mark.parametrize(("experts", "dense"), [("int3", "f32"), ("int4", "f32"), ("f32", "int4")])
def test_a_trained_model_comes_closer_to_its_unrounded_self(tmp_path, experts, dense):
    sample = (Path(laguna_lab.__file__).parents[1] / "notebooks" / "sample.txt").read_text("utf-8")
    with laguna_lab.load(laguna_lab.convert("nano", tmp_path / "f32", "f32", "f32")) as exact:
        divergences = []
        for calibrate in (False, True):
            folder = laguna_lab.convert("nano", tmp_path / str(calibrate), experts, dense, calibrate=calibrate)
            with laguna_lab.load(folder) as model:
                divergences.append(evaluate(model, sample + PROSE, exact)["kl"])
    assert divergences[1] < 0.8 * divergences[0]


def test_the_manifest_says_how_the_weights_were_made(calibrated, checkpoint, tmp_path):
    about = manifest_of(calibrated)["source"]["calibration"]
    assert (about["method"], about["scope"]) == ("error feedback, largest inputs first", "all")
    assert (about["text"], about["tokens"]) == ("mine.txt", 1508)
    ours, plain = weights_of(calibrated), weights_of(laguna_lab.convert(checkpoint("laguna-s"), tmp_path, **NARROW))
    assert [name for name in ours if ours[name] == plain[name]] == []


def interrupt_at(stop, monkeypatch):
    """Makes write number `stop` raise, with all before it in the journal. Returns each write's (file, offset)."""
    writes, write = [], output.Output.write

    def count(*args):
        writes.append(args[1:3])
        if len(writes) == stop:
            raise KeyboardInterrupt
        write(*args)

    monkeypatch.setattr(output, "SAVE_BYTES", 1)
    monkeypatch.setattr(output.Output, "write", count)
    return writes


@pytest.mark.parametrize("where", ["layers.0.attention.qkv", "layers.2.attention.out", "experts", "head"])
def test_it_goes_on_within_a_layer_to_the_same_bytes(checkpoint, text, calibrated, tmp_path, monkeypatch, where):
    source = open_source(checkpoint("laguna-s"), tmp_path)
    planned = jobs.list_jobs(
        source.checkpoint, Manifest.read(calibrated), source.shards.stage_of, partial(calibrates, "all")
    )
    places = [place for place, job in enumerate(planned, 1) if job.calibrated and where in job.calibrated.name]
    writes = interrupt_at(stop := places[len(places) * 2 // 3], monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        laguna_lab.convert(checkpoint("laguna-s"), tmp_path / "out", calibration_text=text, **NARROW)
    folder = laguna_lab.convert(checkpoint("laguna-s"), tmp_path / "out", calibration_text=text, **NARROW)
    assert manifest_of(folder) == manifest_of(calibrated)
    assert writes[stop] == writes[stop - 1]


def test_a_conversion_that_calibrated_only_experts_is_finished_that_way(
    checkpoint, container, text, tmp_path, monkeypatch
):
    def run(folder):
        return laguna_lab.convert(checkpoint("laguna-s"), tmp_path / folder, "int3", "int6", calibration_text=text)

    with monkeypatch.context() as released:
        released.setattr(convert, "plan_jobs", lambda *args: plan_jobs(*args[:3], "experts"))
        whole, writes = run("whole"), interrupt_at(100, monkeypatch)
        with pytest.raises(KeyboardInterrupt):
            run("out")
    assert manifest_of(run("out")) == manifest_of(whole)
    assert writes[100] == writes[99]
    assert manifest_of(whole)["source"]["calibration"]["method"] == "error feedback"
    assert (
        weights_of(whole)["dense.safetensors"] == weights_of(container("laguna-s", "int3", "int6"))["dense.safetensors"]
    )


def test_a_dense_matrix_may_be_cut_into_any_pieces(checkpoint, text, calibrated, tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "PIECE", 1)
    folder = laguna_lab.convert(checkpoint("laguna-s"), tmp_path / "out", calibration_text=text, **NARROW)
    with laguna_lab.load(calibrated) as whole, laguna_lab.load(folder) as cut:
        assert evaluate(cut, PROSE, whole, max_windows=1)["kl"] < 1e-3


def test_fast_calibrates_dense_matrices_and_leaves_the_experts(checkpoint, container, tmp_path):
    folder = laguna_lab.convert(checkpoint("granite"), tmp_path / "out", fast=True)
    ours, plain, manifest = weights_of(folder), weights_of(container("granite")), Manifest.read(folder)
    assert [name for name in ours if ours[name] != plain[name]] == ["dense.safetensors"]
    assert (manifest.source["calibration"]["scope"], manifest.spec.tied_head) == ("dense", False)
    assert manifest.precision["layers.1.attention.qkv"] == "int4,int8,int8"


def test_shards_in_any_order_give_the_same_bytes(hub, text, calibrated):  # noqa: F811
    assert weights_of(laguna_lab.convert(NAME, calibration_text=text, **NARROW)) == weights_of(calibrated)
    assert len(hub.downloads) == 5


def test_the_estimate_counts_only_what_is_calibrated():
    default, fast = shape_manifest("laguna-s"), shape_manifest("laguna-s", Choice(fast=True))
    assert 0 == calibration_seconds(default) < calibration_seconds(fast, tokens=1000) < calibration_seconds(fast)
    assert calibration_seconds(fast) < calibration_seconds(fast, experts=True)


def test_the_least_memory_is_named_and_changes_no_byte(checkpoint, text, calibrated, tmp_path, cli):
    flags = "convert", checkpoint("laguna-s"), tmp_path / "out", "--experts", "int3", "--calibration-text", text
    flags += "--dense", "int4", "--precision", "head=int6"
    code, _, said = cli(*flags, "--ram", "50MB")
    assert (code, "too little to calibrate on 1,508 tokens" in said) == (1, True)
    code, _, said = cli(*flags, "--ram", re.search(r"ram\s+to\s+(\S+GB)", said)[1])
    assert (code, "Calibrating" in said) == (0, True)
    assert weights_of(tmp_path / "out") == weights_of(calibrated)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_a_text_as_people_save_it_is_the_same_text(text, tmp_path, encoding, newline):
    (saved := tmp_path / text.name).write_text(text.read_text("utf-8"), encoding, newline=newline)
    assert CalibrationText.read(saved) == CalibrationText.read(text)


def test_the_bundled_text_is_in_the_models_markup_and_is_not_what_we_score(checkpoint):
    folder, text = checkpoint("laguna-s"), CalibrationText.read(None)
    tokenizer = Tokenizer(folder / "tokenizer.json")
    sequences = text.sequences(tokenizer, ChatTemplate(folder, {}), 2048)
    assert {ids[0] for ids in sequences} == {tiny.BOS}
    assert sum(tiny.ASSISTANT in ids for ids in sequences) > 5
    whole = json.dumps(text.items)
    assert [PROSE[at : at + 40] for at in range(0, len(PROSE) - 40, 20) if PROSE[at : at + 40] in whole] == []
    dated = ChatTemplate(folder, {}, "{{ strftime_now('%Y') }}{{ messages[0].content }}").at(FIXED_CLOCK)
    assert dated.render([{"role": "user", "content": "!"}]) == "2025!"


def test_a_rounded_source_is_warned_of(text, tmp_path, caplog):
    write_gguf(
        path := tmp_path / "model.gguf", tiny.CONFIGS["granite"], lambda name: "Q4_0" if "exps" in name else "F32"
    )
    with pytest.raises(LagunaError, match="nothing to do.*keep their codes.*--experts int3"):
        laguna_lab.convert(path, tmp_path / "out", calibration_text=text)
    patterns = {"layers.0.experts.gate_up": "int8"}
    laguna_lab.convert(path, tmp_path / "out", "int3", precision=patterns, calibration_text=text)
    assert "are Q4_0 already" in caplog.text


def test_what_cannot_be_calibrated_is_refused(checkpoint, text, tmp_path):
    for name, data in {"empty": b"", "large": b"a " * 1_000_001, "binary": bytes(range(256)) * 9}.items():
        (tmp_path / name).write_bytes(data)
    silent = tiny.write_checkpoint(tmp_path / "silent", tiny.CONFIGS["granite"], text=False)
    for source, options, message in [
        (locate("nano"), {"calibration_text": tmp_path / "empty"}, "has 0 tokens"),
        (locate("nano"), {"calibration_text": tmp_path / "large"}, "may have 2,000,000"),
        (locate("nano"), {"calibration_text": tmp_path / "binary"}, "not text"),
        (locate("nano"), {"calibration_text": tmp_path / "absent"}, "absent"),
        (locate("nano"), {"calibration_text": 3}, "path of a text file"),
        (locate("nano"), {"calibrate": "text.txt"}, "A file is calibration_text"),
        (locate("nano"), {"ram": "2 GBB"}, "ram must be a size"),
        (locate("nano"), {"calibrate": True, "experts": "int8"}, "wider format"),
        (checkpoint("llama"), {"calibrate": True}, "Ask for --dense int4"),
        (silent, {"calibrate": True}, "no tokenizer"),
    ]:
        with pytest.raises(LagunaError, match=message):
            laguna_lab.convert(source, tmp_path / "out", **options)
        assert not (tmp_path / "out").exists()
