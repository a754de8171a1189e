"""The self-check after a conversion: its record, its warning, and what it catches in nano's real weights."""

import json
import logging
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import laguna_lab
from laguna_lab import api
from laguna_lab.api import self_check as checking
from laguna_lab.model import attention
from laguna_lab.weights.container.library import locate
from laguna_lab.weights.container.manifest import Manifest
from laguna_lab.weights.container.precision import AS_FOUND
from . import tiny
from .editing import as_version_2, edit_layers, write_manifest
from .marks import thorough
from .test_traps import CODE_TRAPS, SPEC_TRAPS, each_tensor, swapped

pytestmark = pytest.mark.usefixtures("self_check")

NANO = Path(locate("nano"))


@pytest.fixture
def nano(self_check, tmp_path):
    return laguna_lab.convert("nano", tmp_path / "nano")


def fields_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def change_record(folder, **changes):
    fields = fields_of(folder)
    write_manifest(folder / "manifest.json", fields | {"self_check": fields["self_check"] | changes})


def warnings_of(caplog):
    return "\n".join(record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)


def test_nano_passes_and_the_record_is_its_loss_on_the_worse_passage(caplog, cli, tmp_path, models_folder):
    code, _, said = cli("convert", "nano", folder := tmp_path / "nano")
    assert (code, warnings_of(caplog), models_folder.exists()) == (0, "", False)  # so there is no usage profile

    with laguna_lab.load(folder, profile=False) as model:
        known, function = model.prompt_ids(checking.CLASS), model.tokenizer.encode(checking.FUNCTION)
        ids = known + function + function
        chances = np.exp(model.logits(ids).astype(np.float64))
    chances /= chances.sum(1, keepdims=True)
    recall, copy = range(1, len(known)), range(len(known + function), len(ids))
    loss = max(-np.mean([math.log(chances[t - 1, ids[t]]) for t in each]) for each in (recall, copy))
    guessing = min(-np.mean([math.log(each.count(i) / len(each)) for i in each]) for each in (known[1:], function))
    expected = {"passed": True, "loss": loss, "limit": guessing - math.log(2), "guessing": guessing}
    shown = json.loads(cli("show", folder, "--json")[1])["self_check"]
    assert shown == pytest.approx(expected | {"tokens": len(recall) + len(copy)}, abs=0.01)
    for text in said, cli("show", folder)[1], cli("verify", folder)[1]:
        assert f"passed, with a loss of {shown['loss']:.2f}" in text


def test_the_check_adds_one_field_to_each_manifest_and_changes_nothing_else(tmp_path, monkeypatch):
    folders = [tmp_path / "first", tmp_path / "second"]

    def converted():
        laguna_lab.convert("nano", folders[0], drives=folders[1:])
        found = [files_of(folder) for folder in folders], repr(Manifest.read(folders[0]))  # a journal hashes the repr
        for folder in folders:
            shutil.rmtree(folder)
        return found

    checked, checked_repr = converted()
    assert checked[0]["manifest.json"] == checked[1]["manifest.json"]
    assert converted() == (checked, checked_repr)
    monkeypatch.setenv(checking.SWITCH, "0")
    plain, plain_repr = converted()
    assert checked_repr == plain_repr
    for ours, theirs in zip(checked, plain, strict=True):
        new, old = (json.loads(files.pop("manifest.json")) for files in (ours, theirs))
        assert {key for key in new if new[key] != old.get(key)} == {"self_check", "sha256"}
        assert ours == theirs


@pytest.mark.parametrize("command", ["load", *thorough(["convert", "pull"])])
def test_random_weights_are_reported_and_kept(command, checkpoint, caplog, cli, tmp_path, models_folder):
    source = shutil.copytree(checkpoint("laguna-s"), tmp_path / "private" / "mine")
    tiny.write_json(source / "config.json", tiny.config_of("laguna-s") | {"_name_or_path": str(source)})
    if command == "load":
        laguna_lab.load(source).close()
    else:
        assert cli(command, source)[0] == 0
    warning = warnings_of(caplog)
    assert warning.count("The conversion of mine is probably wrong") == 1
    [folder] = models_folder.glob("mine-*")
    loss = Manifest.read(folder).self_check.loss
    for fact in f"failed, with a loss of {loss:.2f}", "model_type laguna", " x int4", "sigmoid top-", "numba 0.":
        assert fact in warning.split("```")[1]
    assert str(tmp_path) not in warning

    caplog.clear()
    laguna_lab.load(source).close()
    assert not warnings_of(caplog)  # it is checked once
    code, out, said = cli("verify", source)
    assert (code, "are sound" in out, warning in said) == (0, True, True)


def test_logits_that_are_not_finite_fail(caplog, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "softplus", lambda x: x * np.float32("nan"))
    folder = laguna_lab.convert("nano", tmp_path / "nano", "f32", "f32")
    assert "failed, with NaN or infinite logits" in warnings_of(caplog)
    assert fields_of(folder)["self_check"]["loss"] is None  # JSON has no NaN
    assert json.loads(cli("show", folder, "--json")[1])["self_check"]["passed"] is False
    assert cli("verify", folder)[0] == 0
    monkeypatch.setattr(attention, "softplus", np.ones_like)
    assert "The loss has changed" in cli("verify", folder)[2]


def test_a_model_with_no_tokenizer_or_synthetic_weights_is_not_checked(nano, caplog, tmp_path):
    silent = tiny.write_checkpoint(tmp_path / "silent", tiny.CONFIGS["laguna-s"], text=False)
    fields = fields_of(nano)
    write_manifest(nano / "manifest.json", fields | {"source": fields["source"] | {"synthetic": True}})
    for source in silent, nano:
        assert Manifest.read(laguna_lab.convert(source, tmp_path / f"from-{source.name}")).self_check is None
    assert "self-check" not in warnings_of(caplog).lower()


@pytest.mark.parametrize(("context", "added_tokens"), [(300, []), (1000, checking.FUNCTION.split())])
def test_a_text_beyond_the_context_or_the_vocabulary_is_left_out(context, added_tokens, caplog, tmp_path):
    source = tiny.write_checkpoint(tmp_path / "source", tiny.config_of("llama") | {"max_position_embeddings": context})
    (tokenizer := tiny.byte_tokenizer()).add_tokens(added_tokens)
    tokenizer.save(str(source / "tokenizer.json"))
    assert Manifest.read(laguna_lab.convert(source, tmp_path / "out")).self_check is None
    assert re.search("left out.*do not fit the context or the vocabulary", warnings_of(caplog))


def test_too_little_memory_leaves_the_check_out(caplog, cli, tmp_path, monkeypatch):
    folder = laguna_lab.convert("nano", tmp_path / "given", ram="100MB")
    needed = re.search(r"left out. It needs (\S+GB) of memory, and has 0.10GB", warnings_of(caplog))[1]
    assert json.loads(cli("show", folder, "--json")[1])["self_check"] is None
    code, _, said = cli("verify", folder, "--ram", "100MB")
    assert (code, "left out" in said) == (0, True)
    assert "passed" in cli("verify", folder, "--ram", needed)[1]

    monkeypatch.setattr(checking, "available_memory", lambda: 2 * 10**8)
    assert Manifest.read(laguna_lab.convert("nano", tmp_path / "machine", ram="20GB")).self_check is None
    assert "and has 0.20GB" in warnings_of(caplog)


@pytest.mark.thorough
def test_load_checks_within_its_ram_and_threads(monkeypatch):
    seen, worker = [], checking.Worker
    monkeypatch.setattr(checking, "Worker", lambda *args: seen.append(args) or worker(*args))
    with laguna_lab.load("nano", ram="600MB", threads=1) as model:
        assert api.passes(model.plan.manifest.self_check)
    [(_, plan, options)] = seen
    assert (plan.ram < 600e6, options.threads) == (True, 1)


def test_an_interrupted_check_leaves_the_conversion(caplog, cli, tmp_path):
    def report(verb, done, total):
        if verb == "Checking" and 0 < done < total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        api.convert_and_report("nano", folder := tmp_path / "nano", AS_FOUND, report=report)
    assert "interrupted. The conversion is complete" in warnings_of(caplog)
    assert "self_check" not in fields_of(folder)
    assert files_of(folder).keys() == {"manifest.json", *fields_of(folder)["files"]}
    assert "passed" in cli("verify", folder)[1]


def test_verify_reports_a_loss_that_has_changed(nano, cli):
    loss = Manifest.read(nano).self_check.loss
    for changes, expected in (
        ({"loss": loss + 0.03}, 0),
        ({"loss": loss + 0.3}, 1),
        ({"loss": loss - 0.3}, 1),
        ({"tokens_sha256": "of another text"}, 0),
    ):
        change_record(nano, **changes)
        code, _, said = cli("verify", nano)
        assert (code, "The loss has changed" in said) == (expected, bool(expected))


@pytest.mark.thorough
def test_verify_scores_an_older_container_and_leaves_it_as_it_is(nano, cli):
    fields = fields_of(nano)
    loss = fields.pop("self_check")["loss"]
    write_manifest(nano / "manifest.json", fields)
    before = files_of(as_version_2(nano))
    assert f"passed, with a loss of {loss:.2f}" in cli("verify", nano)[1]
    assert files_of(nano) == before


def test_a_malformed_record_is_damage(nano):
    fields = fields_of(nano)
    wrong = {"loss": "low"}, {"loss": math.nan}, {"loss": 10**400}, {"guessing": None}, {"tokens": 0}, {"more": 1}
    for record in [], {}, *(fields["self_check"] | each for each in wrong):
        write_manifest(nano / "manifest.json", fields | {"self_check": record})
        with pytest.raises(laguna_lab.LagunaError, match="is damaged"):
            Manifest.read(nano)


@pytest.mark.thorough
def test_a_derived_container_gets_a_score_of_its_own(nano, tmp_path):
    score = Manifest.read(nano).self_check
    change_record(nano, loss=9.0)
    assert Manifest.read(laguna_lab.convert(nano, tmp_path / "same")).self_check == score
    assert Manifest.read(laguna_lab.convert(nano, tmp_path / "unchecked", ram="100MB")).self_check is None


@pytest.mark.thorough
def test_fast_checks_both_containers(models_folder):
    laguna_lab.load("nano", fast=True).close()
    scores = [Manifest.read(folder).self_check for folder in models_folder.glob("nano-*")]
    assert list(map(api.passes, scores)) == [True, True]


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["nano", "nano-mtp"])
@pytest.mark.parametrize("precision", ["f32", "int8", "int6", "int4", "int3"])
def test_nano_passes_in_every_precision(name, precision, tmp_path):
    assert api.passes(Manifest.read(laguna_lab.convert(name, tmp_path / "out", precision, precision)).self_check)


# docs/container.md says how much each of these mistakes raises nano's perplexity.
@pytest.mark.parametrize("trap", ["interleaved rope", "gate from the residual", *thorough(["sigmoid gate"])])
def test_wrong_code_that_ruins_nano_is_caught(trap, caplog, tmp_path, monkeypatch):
    owner, name, break_it = CODE_TRAPS[trap]
    monkeypatch.setattr(owner, name, break_it(getattr(owner, name)))
    laguna_lab.convert("nano", tmp_path / "nano")
    assert "probably wrong" in warnings_of(caplog)


@pytest.mark.parametrize("trap", ["partial rotary reaches sliding layers", "one theta for all layers"])
def test_a_wrong_spec_that_ruins_nano_is_caught(nano, trap):
    edit_layers(nano, *SPEC_TRAPS[trap])
    assert not api.passes(api.score_container(nano))


def swap_neighbours(matrix):
    return matrix.reshape(len(matrix), -1, 2)[..., ::-1].reshape(matrix.shape).copy()


MISREADINGS = {  # the first two are those of test_traps.py that nano's tensors allow
    "norms without their 1": each_tensor("norm.weight", lambda weight: weight - 1),
    "norms in each other's place": swapped("input_layernorm", "post_attention_layernorm"),
    "gate for up": swapped("gate_proj", "up_proj"),
    "keys for values": swapped("k_proj", "v_proj"),
    "nibbles in the wrong order": each_tensor("down_proj.weight", swap_neighbours),
}


@pytest.mark.thorough
@pytest.mark.parametrize("mistake", MISREADINGS)
def test_a_wrong_reading_of_nano_is_caught(mistake, caplog, tmp_path):
    source, tensors = shutil.copytree(NANO, tmp_path / "source"), load_file(NANO / "model.safetensors")
    save_file(tensors | MISREADINGS[mistake](tensors), source / "model.safetensors")
    laguna_lab.convert(source, tmp_path / "out")
    assert "probably wrong" in warnings_of(caplog)
