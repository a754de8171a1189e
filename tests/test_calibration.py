"""convert --calibrate."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import laguna_lab
from laguna_lab import LagunaError, lab
from laguna_lab.calibration import feedback, moments, stream
from laguna_lab.calibration.cost import calibration_seconds
from laguna_lab.calibration.feedback import factor, round_with_feedback
from laguna_lab.calibration.text import FIXED_CLOCK, CalibrationText
from laguna_lab.kernels.formats.quantize import quantize
from laguna_lab.kernels.formats.tiles import Layout, unpack_rows
from laguna_lab.lab.quality import evaluate
from laguna_lab.model.weights import Linear, Weights
from laguna_lab.text.template import ChatTemplate
from laguna_lab.text.tokenizer import Tokenizer
from laguna_lab.weights.container import output
from laguna_lab.weights.container.library import locate
from laguna_lab.weights.container.manifest import Manifest
from laguna_lab.weights.container.precision import Choice, choose_precision, fast_manifest, follows, new_manifest
from laguna_lab.weights.container.preview import shape_manifest
from . import tiny
from .gguf_files import write_gguf
from .test_convert import manifest_of, weights_of
from .test_hub import NAME, hub  # noqa: F401
from .test_kernels import normal

pytestmark = pytest.mark.thorough

PROSE = (tiny.DATA / "prose.txt").read_text("utf-8")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "mine.txt").write_text(PROSE[:1500] + " é字", "utf-8")
    return path


@pytest.fixture(scope="module")
def calibrated(checkpoint, text, tmp_path_factory):
    return laguna_lab.convert(checkpoint("laguna-s"), tmp_path_factory.mktemp("c"), "int3", calibration_text=text)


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


@pytest.mark.thorough
@pytest.mark.parametrize("experts", ["int3", "int4"])
def test_a_trained_model_comes_closer_to_its_unrounded_self(tmp_path, experts):
    sample = (Path(laguna_lab.__file__).parents[1] / "notebooks" / "sample.txt").read_text("utf-8")
    with laguna_lab.load(laguna_lab.convert("nano", tmp_path / "f32", "f32", "f32")) as exact:
        divergences = []
        for calibrate in (False, True):
            folder = laguna_lab.convert("nano", tmp_path / str(calibrate), experts, "f32", calibrate=calibrate)
            with laguna_lab.load(folder) as model:
                divergences.append(evaluate(model, sample + PROSE, exact)["kl"])
    assert divergences[1] < 0.8 * divergences[0]


def test_the_manifest_says_how_the_weights_were_made(calibrated, container):
    about = manifest_of(calibrated)["source"]["calibration"]
    assert (about["method"], about["text"], about["tokens"]) == ("error feedback", "mine.txt", 1508)
    ours, plain = weights_of(calibrated), weights_of(container("laguna-s", "int3"))
    assert [name for name in ours if ours[name] == plain[name]] == ["dense.safetensors"]


@pytest.mark.parametrize("stop", [90, 131])
def test_it_goes_on_within_a_layer_to_the_same_bytes(checkpoint, text, calibrated, tmp_path, monkeypatch, stop):
    writes, write = [], output.Output.write

    def count(*args):
        writes.append(args[1])
        if len(writes) == stop:
            raise KeyboardInterrupt
        write(*args)

    monkeypatch.setattr(output, "SAVE_BYTES", 1)
    monkeypatch.setattr(output.Output, "write", count)
    with pytest.raises(KeyboardInterrupt):
        laguna_lab.convert(checkpoint("laguna-s"), tmp_path / "out", "int3", calibration_text=text)
    folder = laguna_lab.convert(checkpoint("laguna-s"), tmp_path / "out", "int3", calibration_text=text)
    assert manifest_of(folder) == manifest_of(calibrated)
    assert writes[stop] == writes[stop - 1] != "dense.safetensors"


def test_shards_in_any_order_give_the_same_bytes(hub, text, calibrated):  # noqa: F811
    assert weights_of(laguna_lab.convert(NAME, None, "int3", calibration_text=text)) == weights_of(calibrated)
    assert len(hub.downloads) == 5


def test_the_least_memory_is_named_and_changes_no_byte(checkpoint, text, calibrated, tmp_path, cli):
    flags = "convert", checkpoint("laguna-s"), tmp_path / "out", "--experts", "int3", "--calibration-text", text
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
    sequences = text.sequences(tokenizer, ChatTemplate(folder, {}, now=FIXED_CLOCK), 2048)
    assert {ids[0] for ids in sequences} == {tiny.BOS}
    assert sum(tiny.ASSISTANT in ids for ids in sequences) > 5
    whole = json.dumps(text.items)
    assert [PROSE[at : at + 40] for at in range(0, len(PROSE) - 40, 20) if PROSE[at : at + 40] in whole] == []
    dated = ChatTemplate(folder, {}, "{{ strftime_now('%Y') }}{{ messages[0].content }}", FIXED_CLOCK)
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
        (locate("nano"), {"ram": "2GB"}, "ram has no meaning"),
        (locate("nano"), {"calibrate": True, "experts": "int8"}, "wider format"),
        (checkpoint("llama"), {"calibrate": True}, "has no experts"),
        (silent, {"calibrate": True}, "no tokenizer"),
    ]:
        with pytest.raises(LagunaError, match=message):
            laguna_lab.convert(source, tmp_path / "out", **options)
        assert not (tmp_path / "out").exists()
