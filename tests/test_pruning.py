"""Conversions that drop experts: `--prune` and `keep_experts`."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

import laguna_lab
from laguna_lab import LagunaError, api, lab
from laguna_lab.api import pruning
from laguna_lab.calibration.ranking import tally_layerwise
from laguna_lab.calibration.text import CalibrationText
from laguna_lab.errors import DamagedFile
from laguna_lab.plan.usage import Usage
from laguna_lab.weights.container import footprint, output
from laguna_lab.weights.container.container import Container
from laguna_lab.weights.container.library import folder_for, profile_path
from laguna_lab.weights.container.manifest import Manifest, Score, experts_file, weights_bytes, with_checksum
from . import exports, tiny
from .editing import flip
from .marks import thorough
from .served import serving
from .test_block_models import write_mix
from .test_convert import manifest_of, weights_of
from .test_derived import contents, shared
from .test_hub import NAME, SHARDS, hub  # noqa: F401

TEXT, IDS = (tiny.DATA / "prose.txt").read_text("utf-8")[:600], tiny.PROMPT[:40]
UNEVEN = {1: [11, 0, 7], 2: range(1, 12), 4: np.array([2, 3, 5, 8, 9])}  # as few as top-k; and layer 3 keeps all


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "mine.txt").write_text(TEXT, "utf-8")
    return path


@pytest.fixture(scope="module")
def pruned(container, text, tmp_path_factory):
    return laguna_lab.convert(container(), tmp_path_factory.mktemp("pruned"), prune=0.25, calibration_text=text)


@pytest.fixture(scope="module")
def uneven(container, tmp_path_factory):
    return laguna_lab.convert(container(), tmp_path_factory.mktemp("uneven"), keep_experts=UNEVEN)


@pytest.fixture
def no_ranking(monkeypatch):
    monkeypatch.setattr(pruning, "tally_layerwise", lambda *_: pytest.fail("The experts were ranked."))


def kept_of(folder):
    return Manifest.read(folder).pruning.kept


def assert_as_if_switched_off(whole, folder, **loading):
    """The pruned model gives the bits of the whole one, whose routers pass over the dropped experts."""
    kept = kept_of(folder)
    with laguna_lab.load(whole) as model:
        plain = tiny.forced_logits(model)
        normalizes = all(moe.normalize for moe in model.spec.moe_layers.values())

        def switch_off(values, where):  # a softmax over all experts must lose the dropped ones from its sum too
            values[:, np.delete(np.arange(values.shape[1]), kept[where.layer])] = -np.inf if normalizes else -1e30

        with lab.hook(model, "*.router_scores" if normalizes else "*.router_logits", switch_off):
            expected = tiny.forced_logits(model)
    with laguna_lab.load(folder, **loading) as model:
        assert tiny.forced_logits(model) == expected != plain


def assert_same_records(whole, folder):
    for layer in Manifest.read(folder).records:
        old, new = (load_file(each / experts_file(layer))["experts"] for each in (whole, folder))
        assert np.array_equal(new, old[kept_of(folder)[layer]])


def test_it_is_the_whole_model_with_the_dropped_experts_switched_off(container, pruned, uneven):
    assert kept_of(uneven) == [[], [0, 7, 11], [*range(1, 12)], [*range(12)], [2, 3, 5, 8, 9]]
    assert list(map(len, kept_of(pruned))) == [0, 9, 9, 9, 9]
    for folder in pruned, uneven:
        assert_same_records(container(), folder)
        assert_as_if_switched_off(container(), folder, expert_slots=4, prefetch="always")
    assert shared(uneven, container()) == {experts_file(3)}


@pytest.mark.parametrize("name", ["olmoe", *thorough(["granite", "qwen3-moe", "qwen3.5-moe", "glm"])])
def test_every_kind_of_router_and_mixer_is_ranked_as_the_lab_ranks_it(container, text, tmp_path, name):
    folder = laguna_lab.convert(whole := container(name), tmp_path / "out", prune=0.4, calibration_text=text)
    assert_as_if_switched_off(whole, folder)
    with laguna_lab.load(whole, kv="f32") as model:
        wanted, spec = lab.saliency(model, TEXT).kept(0.4), model.spec
    assert {layer: kept_of(folder)[layer] for layer in wanted} == wanted
    assert Manifest.read(folder).spec.mtp == spec.mtp


def test_a_layer_at_a_time_gives_the_scores_of_the_loaded_model(container, monkeypatch):
    monkeypatch.setattr("laguna_lab.calibration.stream.CHUNK", 97)
    with laguna_lab.load(container(), kv="f32") as model:
        rows = lab.saliency(model, TEXT, window=256)
        windows = list(CalibrationText("", [{"text": TEXT}]).windows(model.tokenizer, model.template, 256))
    tally = tally_layerwise(Container(container()), windows)
    assert [row["uses"] for row in rows] == np.concatenate(list(tally.uses.values())).tolist()
    assert [row["reap"] for row in rows] == pytest.approx(np.concatenate(list(map(tally.reap, tally.uses))), rel=1e-9)


@pytest.mark.thorough
def test_an_mtp_layer_stays_whole_unless_it_is_named_and_still_drafts(tmp_path):
    whole = laguna_lab.convert("nano-mtp", tmp_path / "whole")
    keep = dict.fromkeys(range(1, 5), range(4, 32))
    for name, more, experts in ("a", {}, 32), ("b", {5: range(1, 32, 2)}, 16):
        with laguna_lab.load(laguna_lab.convert(whole, tmp_path / name, keep_experts=keep | more)) as model:
            assert (model.spec.mtp.moe.experts, api.describe(str(model.folder))["experts"]) == (experts, 28)
            plain = [token.id for token in model.generate("def ", max_tokens=20, temperature=0)]
            assert [token.id for token in model.generate("def ", max_tokens=20, temperature=0, mtp_tokens=2)] == plain
        assert Usage.of_profile(model.plan.manifest).uses.shape == (5, 28)


@pytest.mark.thorough
def test_block_formats_keep_their_codes_from_a_gguf_file_and_from_its_container(tmp_path):
    whole = laguna_lab.convert(path := write_mix(tmp_path / "model.gguf"), tmp_path / "whole")
    keep = {layer: range(1, moe.experts) for layer, moe in Manifest.read(whole).moe_layers.items()}
    direct, derived = (laguna_lab.convert(each, tmp_path / each.stem[0], keep_experts=keep) for each in (path, whole))
    assert_same_records(whole, derived)
    assert weights_of(direct) == weights_of(derived)
    assert (Manifest.read(direct).pruning.checksum, "rounding" in manifest_of(derived)["source"]) == (None, False)


def test_it_says_what_it_was_made_from_and_how(container, pruned, cli):
    whole, about = Manifest.read(container()), json.loads(cli("show", pruned, "--json")[1])
    record = about["pruning"]
    assert (about["source"], about["experts"]) == ("laguna-s+pruned", 9)
    assert record.items() >= {"source": "laguna-s", "checksum": whole.identity, "share": 0.25, "method": "REAP"}.items()
    assert (record["text"], record["tokens"], record["kept"]) == ("mine.txt", 601, kept_of(pruned))
    said = "keeps 36 of 48 experts, by dropping the 25% with the lowest REAP scores on 601 tokens (mine.txt)"
    assert f"Pruned      {said}; from laguna-s ({whole.identity})\n" in cli("show", pruned)[1]
    assert json.loads(cli("show", container(), "--json")[1])["pruning"] is None
    with laguna_lab.load(pruned, expert_slots=4) as model, serving(model) as served:
        props = served.ask("/props")[1]
        assert (props["pruning"], props["model"], props["checksum"] != whole.identity) == (record, model.name, True)
        assert served.chat(max_tokens=3).usage.completion_tokens


@pytest.mark.thorough
@pytest.mark.parametrize("place", ["device", "host", "hot"])
def test_it_exports(exact, tmp_path, monkeypatch, place):
    made = exact("laguna-s")
    rounded, f32 = (laguna_lab.convert(c, tmp_path / c.name, keep_experts=UNEVEN) for c in (made.container, made.f32))
    with laguna_lab.load(f32) as model:
        expected = model.logits(IDS)
    monkeypatch.setattr("laguna_lab.model.moe.Moe.outputs", exports.unrounded_outputs)
    with exports.load_exactly(rounded, tmp_path / "export", "cpu", place, monkeypatch) as model:
        assert tiny.error(model.logits(IDS), expected) < 1e-4
    assert api.describe(str(tmp_path / "export"))["pruning"]["kept"] == kept_of(rounded)


def test_the_command_keeps_the_whole_model_under_its_name(checkpoint, pruned, text, models_folder, cli):
    source = checkpoint("laguna-s")
    code, _, errors = cli("convert", source, "--prune", 0.25, "--calibration-text", text)
    assert (code, "keeps 36 of 48 experts" in errors) == (0, True)
    whole, smaller = json.loads(cli("list", "--json")[1])
    assert (whole["folder"], whole["pruned"], smaller["pruned"]) == (str(folder_for(source)), False, True)
    assert (smaller["name"], "ready, pruned" in cli("list")[1]) == (whole["name"] + "+pruned25", True)
    assert weights_of(folder_for(smaller["name"])) == weights_of(pruned)
    assert cli("remove", whole["name"])[0] == cli("verify", smaller["name"])[0] == 0
    for dest in folder_for(source), folder_for(source, fast=True):
        with pytest.raises(LagunaError, match="itself is looked for"):
            laguna_lab.convert(source, dest, prune=0.25)


@pytest.mark.thorough
def test_a_hub_model_is_downloaded_once(hub, pruned, uneven, text, tmp_path, models_folder):  # noqa: F811
    assert weights_of(laguna_lab.convert(NAME, tmp_path / "direct", keep_experts=UNEVEN)) == weights_of(uneven)
    assert not models_folder.exists()
    hub.downloads.clear()
    with pytest.raises(LagunaError, match="would leave 2"):
        laguna_lab.convert(NAME, prune=0.9)
    assert hub.downloads == []
    assert weights_of(laguna_lab.convert(NAME, prune=0.25, calibration_text=text)) == weights_of(pruned)
    laguna_lab.convert(NAME, tmp_path / "again", keep_experts=UNEVEN)
    assert hub.downloads == [(name, 0) for name in SHARDS]


@pytest.mark.thorough
def test_other_precisions_are_rounded_once_from_the_checkpoint(checkpoint, container, pruned, text, tmp_path):
    source, asked = checkpoint("laguna-s"), {"prune": 0.25, "calibration_text": text}
    wide = laguna_lab.convert(source, tmp_path / "wide", "int8", **asked)
    assert kept_of(wide) == kept_of(pruned)
    assert_same_records(container("laguna-s", "int8"), wide)
    calibrated = Manifest.read(laguna_lab.convert(source, tmp_path / "calibrated", calibrate=True, **asked))
    assert (calibrated.fully_calibrated, calibrated.pruning.kept) == (True, kept_of(pruned))
    assert not Manifest.read(pruned).fully_calibrated


@pytest.mark.thorough
def test_fast_and_pruned_combine_in_either_order(container, pruned, text, tmp_path, models_folder, monkeypatch):
    short = CalibrationText.read(text)
    monkeypatch.setattr(CalibrationText, "read", lambda _: short)
    shutil.copytree(pruned, models_folder / "mine")
    with laguna_lab.load("mine", fast=True, expert_slots=4) as model:
        assert (model.name, model.plan.manifest.pruning) == ("laguna-s+pruned", Manifest.read(pruned).pruning)
        assert len(list(model.generate(IDS, max_tokens=3, stop_ids=[]))) == 3
    both = laguna_lab.convert(container(), tmp_path / "both", prune=0.25, fast=True)
    assert weights_of(both) == weights_of(models_folder / "mine+fast")
    assert Manifest.read(laguna_lab.convert(both, tmp_path / "again", keep_experts={1: range(5)})).fast


def test_pruning_twice_records_the_first_numbers(container, uneven, tmp_path):
    twice = laguna_lab.convert(uneven, tmp_path / "twice", keep_experts={4: [0, 2, 4]})
    record = (manifest := Manifest.read(twice)).pruning
    assert (record.kept[4], record.kept[1], record.original_experts) == ([2, 5, 9], [0, 7, 11], 48)
    assert (manifest.name, record.checksum) == ("laguna-s+pruned", Manifest.read(uneven).identity)
    assert_same_records(container(), twice)


def test_no_profile_or_saved_prefix_carries_over(container, tmp_path):
    def run(folder):
        with laguna_lab.load(folder, prefix_cache="100MB") as model:
            list(model.generate(tiny.PROMPT[:300], max_tokens=2))
            return model.stats.prefill_tokens

    assert run(container()) == 300 > run(container())
    folder = laguna_lab.convert(container(), tmp_path / "out", keep_experts={1: range(1, 12)})
    assert [profile_path(Manifest.read(each)).exists() for each in (container(), folder)] == [True, False]
    assert run(folder) == 300


def test_it_spreads_over_drives_from_drives(container, pruned, text, tmp_path):
    spread = laguna_lab.convert(container(), tmp_path / "a", drives=[tmp_path / "b"])
    folder = laguna_lab.convert(spread, tmp_path / "c", drives=[tmp_path / "d"], prune=0.25, calibration_text=text)
    assert Container(folder).manifest.identity == Manifest.read(pruned).identity
    assert len(list((tmp_path / "d").glob("experts-*"))) == 2


@pytest.fixture
def interrupted(container, text, tmp_path, monkeypatch):
    write, count = output.Output.write, iter(range(10))
    with monkeypatch.context() as patch:
        patch.setattr(output, "SAVE_BYTES", 1)
        patch.setattr(output.Output, "write", lambda *args: write(*args) if next(count) < 9 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            laguna_lab.convert(container(), tmp_path / "out", prune=0.25, calibration_text=text)
    return tmp_path / "out"


def test_it_resumes_without_ranking_again(container, pruned, text, interrupted, no_ranking, caplog):
    laguna_lab.convert(container(), interrupted, prune=0.25, calibration_text=text)
    assert ("Going on from" in caplog.text, contents(interrupted) == contents(pruned)) == (True, True)


def test_with_another_text_it_ranks_and_starts_again(container, pruned, text, interrupted, tmp_path, caplog):
    (other := tmp_path / text.name).write_text("a" * 600)
    laguna_lab.convert(container(), interrupted, prune=0.25, calibration_text=other)
    assert ("starts again" in caplog.text, "more experts unused than are dropped" in caplog.text) == (True, True)
    assert kept_of(interrupted) != kept_of(pruned)
    assert_same_records(container(), interrupted)


BAD = [
    ({"prune": 0}, "above 0 and below 1"),
    ({"prune": 25}, "from 0 to 1, not 25"),
    ({"prune": float("nan")}, "not nan"),
    ({"prune": True}, "not True"),
    ({"prune": 0.05}, "drops no expert"),
    ({"prune": 0.9}, "leave 2 of layer 1's 12 experts, and each token takes 3"),
    ({"prune": 0.5, "keep_experts": UNEVEN}, "Not both"),
    ({"prune": 0.5, "ram": "100MB"}, "too little to rank experts on 601 tokens. Set ram to"),
    ({"prune": 0.5, "precision": {"nothing": "int8"}}, "No matrix matches"),
    ({"keep_experts": [1, 2, 3]}, "must be a dict"),
    ({"keep_experts": {1: 5}}, "must be a dict"),
    ({"keep_experts": {}}, "drops no expert"),
    ({"keep_experts": {1: range(12)}}, "drops no expert"),
    ({"keep_experts": {0: [1, 2, 3]}}, r"layers with experts are \[1, 2, 3, 4\]"),
    ({"keep_experts": {"1": [1, 2, 3]}}, "A layer of keep_experts must be a whole number"),
    ({"keep_experts": {1: [1, 2]}}, "would keep 2 experts, and each token takes 3"),
    ({"keep_experts": {1: [1, 2, 2]}}, "expert 2 of layer 1 twice"),
    ({"keep_experts": {1: range(10**12)}}, "from 0 to 11, not 12"),
    ({"keep_experts": {1: np.ones(12, bool)}}, "An expert of layer 1 must be a whole number"),
]


@pytest.mark.parametrize(("options", "said"), BAD)
def test_a_bad_choice_is_refused_before_any_work(checkpoint, text, tmp_path, no_ranking, options, said):
    ranking = {"calibration_text": text} if "prune" in options else {}
    with pytest.raises(LagunaError, match=said):
        laguna_lab.convert(checkpoint("laguna-s"), tmp_path / "out", **options, **ranking)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_so_is_a_model_or_a_folder_that_cannot_be_used(checkpoint, container, pruned, text, tmp_path, no_ranking):
    mute = tiny.write_checkpoint(tmp_path / "mute", tiny.CONFIGS["granite"], text=False)
    for source, dest, said in (
        (checkpoint("llama"), None, "no routed experts to prune"),
        (mute, None, "has no tokenizer"),
        (container(), pruned, "already holds a model"),
        (container(), container(), "itself is looked for"),
    ):
        with pytest.raises(LagunaError, match=said):
            laguna_lab.convert(source, dest, prune=0.25, calibration_text=text)
    with pytest.raises(LagunaError, match="give a folder"):
        laguna_lab.convert(container(), keep_experts=UNEVEN)


def test_the_disk_must_hold_the_pruned_model_and_any_whole_one_that_is_made(
    checkpoint, container, pruned, text, tmp_path, monkeypatch
):
    def convert(source, free):
        for module in footprint, pruning:
            monkeypatch.setattr(module, "free_disk_bytes", lambda _: free)
        return laguna_lab.convert(source, tmp_path / "a" / "b", prune=0.25, calibration_text=text)

    whole, smaller = (weights_bytes(Manifest.read(each)) for each in (container(), pruned))
    with monkeypatch.context() as patch:
        patch.setattr(pruning, "tally_layerwise", None)
        with pytest.raises(footprint.NoRoom):
            convert(container(), smaller - 1)
        with pytest.raises(LagunaError, match="it and the pruned one need"):
            convert(checkpoint("laguna-s"), whole + smaller - 1)
    convert(container(), smaller)


def test_damaged_weights_are_not_ranked(own_container, text, tmp_path):
    flip(own_container / experts_file(2), -100)
    with pytest.raises(DamagedFile, match="expert 11"):
        laguna_lab.convert(own_container, tmp_path / "out", prune=0.25, calibration_text=text)


@pytest.mark.parametrize("change", [{"kept": [[0]]}, {"share": "most"}, {"unknown": 1}])
def test_a_wrong_record_is_damage(uneven, tmp_path, change):
    fields = manifest_of(uneven)
    fields["source"]["pruning"] |= change
    tiny.write_json(tmp_path / "manifest.json", with_checksum(fields))
    with pytest.raises(LagunaError, match="is damaged"):
        Manifest.read(tmp_path)


@pytest.mark.thorough
def test_the_self_check_blames_pruning_only_if_the_source_was_sound(self_check, tmp_path, caplog, cli):
    whole = laguna_lab.convert("nano", tmp_path / "whole")
    folder = laguna_lab.convert(whole, tmp_path / "out", keep_experts=dict.fromkeys(range(1, 5), range(4)))
    manifest, before = Manifest.read(folder), Manifest.read(whole).self_check
    assert manifest.pruning.source_loss == before.loss < manifest.self_check.loss
    assert f"whose self-check had a loss of {before.loss:.2f}" in cli("show", folder)[1]
    failed = Score(9.0, before.guessing, before.tokens, "")
    assert api.failure_report(folder, manifest, failed).startswith("Pruning has probably ruined nano: the self-check f")
    unsound = replace(manifest, source=manifest.source | {"pruning": manifest.source["pruning"] | {"source_loss": 8.0}})
    for each, score in (unsound, failed), (manifest, replace(failed, loss=None)):
        assert "bug report" in api.failure_report(folder, each, score)
