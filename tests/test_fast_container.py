"""The fast container that `pull` and `load` keep beside a model's default one."""

import shutil

import pytest

import laguna_lab
from laguna_export.writer import export
from laguna_lab import LagunaError
from laguna_lab.api import open_container, pull
from laguna_lab.weights.container import catalog
from laguna_lab.weights.container.library import folder_for
from laguna_lab.weights.container.manifest import Manifest, weights_bytes
from laguna_lab.weights.container.precision import Choice
from laguna_lab.weights.container.preview import preview
from laguna_lab.weights.container.synth import synthesize
from laguna_lab.weights.container.verify import verify
from . import tiny
from .gguf_files import WIDE, write_gguf
from .test_convert import weights_of
from .test_derived import experts_of, few_experts, shared
from .test_hub import NAME, hub  # noqa: F401

pytestmark = pytest.mark.thorough

FAST = Choice(fast=True)


@pytest.fixture(autouse=True)
def short_text(monkeypatch):
    """The bundled text, with one token for each byte, would take long."""
    from laguna_lab.calibration.text import CalibrationText

    text = CalibrationText("short", [{"text": "The quick brown fox jumps over 13 lazy dogs. " * 50}])
    monkeypatch.setattr(CalibrationText, "read", lambda file: text)


def names():
    return [entry.name for entry in catalog.list_models()]


def test_a_name_is_downloaded_once_for_both_containers(hub, caplog):  # noqa: F811
    with preview(NAME, FAST) as planned:
        judged = []
    fast, is_new = pull(NAME, FAST, check=lambda manifest: judged.append((manifest.precision, len(hub.downloads))))
    manifest, default = Manifest.read(fast), folder_for(NAME)
    assert (is_new, fast, names()) == (True, folder_for(NAME, fast=True), [NAME, f"{NAME}+fast"])
    assert (manifest.fast, manifest.name, manifest.source["calibration"]["scope"]) == (True, NAME, "dense")
    assert not Manifest.read(default).fast
    assert judged[0] == (manifest.precision, 0)
    assert (planned.manifest.precision, planned.folder) == (manifest.precision, fast)
    assert manifest.token_bytes < Manifest.read(default).token_bytes
    assert shared(fast, default) == experts_of(default)
    assert caplog.text.index(f"Making the fast container of {NAME} takes") < caplog.text.index("Rounded again")
    assert len(hub.downloads) == 5
    hub.requests.clear()
    for name in (NAME, NAME.upper(), f"{NAME}+fast", default.name, fast.name, fast):
        assert pull(name, FAST) == (fast, False)
    assert not hub.requests


@pytest.mark.parametrize("first", [0, 1])
def test_remove_frees_what_is_not_shared_and_the_other_still_opens(hub, first):  # noqa: F811
    pull(NAME, FAST)
    entries, hub.unreachable = catalog.list_models(), {"owner"}
    experts = sum(path.stat().st_size for path in entries[0].folder.glob("experts-*"))
    assert [(entry.fast, entry.shared_bytes) for entry in entries] == [(False, experts), (True, experts)]
    removed, kept = entries[first], entries[1 - first]
    assert catalog.remove_model(catalog.find_entry(removed.name)) == removed.nbytes - experts
    assert (names(), verify(kept.folder) > 0) == ([kept.name], True)
    for name in (NAME, NAME.upper(), entries[0].folder.name):
        assert open_container(name, [], fast=kept.fast).folder == kept.folder
    with laguna_lab.load(kept.name) as model:
        assert model.logits([1, 2]).shape == (2, tiny.VOCAB)
    assert catalog.remove_model(kept) == kept.nbytes


def test_converting_a_name_again_points_to_its_container(hub, tmp_path, caplog):  # noqa: F811
    default = laguna_lab.convert(NAME)
    assert "To download nothing" not in caplog.text
    laguna_lab.convert(NAME, tmp_path / "again", dense="int6")
    assert f"is on disk as {default}. To download nothing" in caplog.text
    hub.requests.clear()
    assert shared(laguna_lab.convert(default.name, tmp_path / "derived", dense="int6"), default) == experts_of(default)
    assert not hub.requests


def test_it_is_made_again_from_other_weights(checkpoint, tmp_path, caplog):
    fast, default = pull(source := checkpoint("granite"), FAST)[0], folder_for(source)
    shutil.rmtree(default)
    pull(source, Choice())
    assert pull(source, FAST) == (fast, False)  # the same weights
    export(fast, tmp_path / "export", experts="host")
    shutil.rmtree(default)
    pull(source, Choice("int8"))
    with preview(str(source), FAST) as planned:
        assert (planned.container, planned.footprint.peak_bytes(planned.manifest)) == (
            None,
            planned.manifest.dense_bytes,
        )
    with pytest.raises(LagunaError, match="other weights.*will not load without it"):
        pull(source, FAST)
    shutil.rmtree(tmp_path / "export")
    assert pull(source, FAST) == (fast, True)
    assert (shared(fast, default), "so it is made again" in caplog.text) == (experts_of(default), True)


def test_a_containers_path_is_opened_as_it_is(own_container, models_folder):
    assert open_container(own_container, [], fast=True).folder == own_container
    assert open_container(str(own_container), [], fast=True).folder == own_container
    assert names() == []
    shutil.copytree(own_container, models_folder / "mine")
    assert open_container(models_folder / "mine", [], fast=True).folder == models_folder / "mine"
    with pytest.raises(LagunaError, match="There is no mine.fast"):
        laguna_lab.load("mine+fast")
    assert open_container("mine", [], fast=True).folder == models_folder / "mine+fast"


def test_narrow_weights_get_no_second_container(tmp_path):
    write_gguf(path := tmp_path / "model.gguf", WIDE, lambda name: "Q3_K")
    assert [pull(path, FAST), pull(path, FAST)] == [(folder_for(path), True), (folder_for(path), False)]
    assert len(names()) == 1


def test_other_precisions_come_straight_from_the_checkpoint(checkpoint, container):
    fast = laguna_lab.convert(source := checkpoint("laguna-s"), experts="int8", fast=True)
    assert (names(), "derived_from" in Manifest.read(fast).source) == ([fast.name], False)
    assert (
        weights_of(fast)["experts-001.safetensors"] == weights_of(container(experts="int8"))["experts-001.safetensors"]
    )
    pull(source, Choice())
    assert pull(source, FAST) == (fast, False)
    with pytest.raises(LagunaError, match="with other settings"):
        pull(source, Choice("int3", fast=True))


def test_ram_bounds_the_calibration(checkpoint):
    assert not open_container(checkpoint("granite"), [], ram="1MB").manifest.fast
    with pytest.raises(LagunaError, match="too little to calibrate"):
        open_container(checkpoint("granite"), [], fast=True, ram="1MB")
    assert len(names()) == 1


def test_experts_on_a_given_drive_are_found(checkpoint, tmp_path):
    default = laguna_lab.convert(checkpoint("granite"))
    (tmp_path / "drive").mkdir()
    shutil.move(default / "experts-001.safetensors", tmp_path / "drive")
    fast = open_container(checkpoint("granite"), [tmp_path / "drive"], fast=True)
    assert (fast.manifest.fast, verify(fast.folder) > 0) == (True, True)


@pytest.mark.parametrize("calibrate", [False, True])
def test_a_synthetic_model_is_calibrated_only_on_request(tmp_path, caplog, monkeypatch, calibrate):
    monkeypatch.setattr("laguna_lab.api.calibrating.RANDOM_TOKENS", (4, 128))
    synthesize(few_experts(2), "tiny", [source := tmp_path / "source"], Choice(), 0)
    manifest = Manifest.read(laguna_lab.convert(source, tmp_path / "out", fast=True, calibrate=calibrate))
    assert (manifest.fast, manifest.synthetic) == (True, True)
    assert weights_bytes(manifest) < weights_bytes(Manifest.read(source))
    assert manifest.source.get("calibration", {}).get("text") == ("random tokens" if calibrate else None)
    assert ("without calibration" in caplog.text) != calibrate


def test_fast_must_be_true_or_false():
    with pytest.raises(LagunaError, match="fast must be True or False"):
        laguna_lab.convert("nano", fast="no")
