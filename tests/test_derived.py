"""A container as the source of a conversion."""

import errno
import os
import shutil
from dataclasses import replace

import pytest
from safetensors.numpy import load_file

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.errors import DamagedFile
from laguna_lab.kernels.formats.table import FORMATS
from laguna_lab.weights.container import footprint, output
from laguna_lab.weights.container.as_checkpoint import ContainerShards
from laguna_lab.weights.container.library import profile_path
from laguna_lab.weights.container.manifest import Manifest, weights_bytes
from laguna_lab.weights.container.precision import Choice
from laguna_lab.weights.container.synth import synthesize
from laguna_lab.weights.container.verify import verify
from . import tiny
from .editing import as_version_2, flip
from .marks import thorough
from .release import stored
from .test_block_models import write_mix
from .test_convert import manifest_of, weights_of
from .test_synth import lean

DENSE, EXPERTS = "dense.safetensors", "experts-002.safetensors"
NARROWER = {"precision": {"layers.*.attention.out": "int4"}}


def shared(one, other):
    return {path.name for path in one.iterdir() if (other / path.name).exists() and path.samefile(other / path.name)}


def experts_of(folder):
    return {path.name for path in folder.glob("experts-*")}


def few_experts(layers):
    """A small shape that `synthesize` takes."""
    spec = lean("laguna-xs", layers)
    fewer = tuple(replace(layer, moe=layer.moe and replace(layer.moe, experts=16)) for layer in spec.layers)
    return replace(spec, layers=fewer, vocab_size=320)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def no_links(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr("pathlib.Path.hardlink_to", refuse)


@pytest.fixture
def no_sharing(monkeypatch):
    """Every matrix goes through the reader."""
    monkeypatch.setattr(Manifest, "unchanged_files", lambda *_: [])


@pytest.mark.parametrize("name", ["laguna-odd-sizes", *thorough(["granite", "qwen3.5-moe", "glm", "gemma2"])])
@pytest.mark.parametrize("precisions", [("int4", "int8"), *thorough([("f32", "f32")])])
def test_with_no_flags_every_byte_is_kept(container, tmp_path, no_sharing, name, precisions):
    source = container(name, *precisions)
    assert weights_of(laguna_lab.convert(source, tmp_path / "out")) == weights_of(source)
    assert "rounding" not in manifest_of(tmp_path / "out")["source"]


def test_int3_and_int6_keep_their_weights(container, tmp_path, no_sharing):
    """Only the bytes of the rows that pad a tile may differ."""
    source = container("laguna-odd-sizes", "int3", "int6")
    assert set(tiny.weight_errors(laguna_lab.convert(source, tmp_path / "out"), source).values()) == {0}


@pytest.mark.thorough
def test_stacks_of_block_types_are_kept_or_requantized_as_from_their_file(tmp_path, no_sharing):
    source = laguna_lab.convert(path := write_mix(tmp_path / "model.gguf"), tmp_path / "source")
    assert manifest_of(source)["precision"]["layers.1.attention.qkv"] == "q5_k,int6,int6"
    assert weights_of(laguna_lab.convert(source, tmp_path / "same")) == weights_of(source)
    direct = laguna_lab.convert(path, tmp_path / "direct", "int3", "int8")
    ours = weights_of(laguna_lab.convert(source, tmp_path / "derived", "int3", "int8"))
    assert ours == weights_of(direct)


@pytest.mark.thorough
@pytest.mark.parametrize("formats", [[*FORMATS][::2], [*FORMATS][1::2]])
def test_every_format_is_read_as_it_is_stored(tmp_path, no_sharing, formats):
    spec = few_experts(7)
    names = [f"layers.{n}.{name}" for n in range(1, 7) for name in ("experts.gate_up", "experts.down", "mlp.down")]
    assert len(names) >= len(formats)
    types = dict(zip(names, formats, strict=False))
    synthesize(spec, "all", [source := tmp_path / "source"], Choice(), 0, types)
    exact = laguna_lab.convert(source, tmp_path / "f32", "f32", "f32")
    assert set(tiny.weight_errors(source, exact).values()) == {0}
    kept = laguna_lab.convert(source, tmp_path / "kept", precision={"embedding": "f32"})
    assert manifest_of(kept)["precision"] == manifest_of(source)["precision"] | {"embedding": "f32"}
    assert set(tiny.weight_errors(kept, exact).values()) == {0}
    assert Manifest.read(kept).synthetic


def test_an_f32_container_converts_as_its_checkpoint_does(container, tmp_path):
    derived = laguna_lab.convert(container("laguna-s", "f32", "f32"), tmp_path / "out", "int4", "int8")
    assert weights_of(derived) == weights_of(container())


@pytest.mark.thorough
def test_an_mtp_layer_is_kept(tmp_path, no_sharing):
    source = laguna_lab.convert("nano-mtp", tmp_path / "source")
    assert weights_of(laguna_lab.convert(source, tmp_path / "out")) == weights_of(source)


def test_only_what_is_asked_for_changes_and_it_is_reported(own_container, tmp_path, caplog):
    before = contents(own_container)
    derived = laguna_lab.convert(own_container, tmp_path / "out", **NARROWER)
    old, new = load_file(own_container / DENSE), load_file(derived / DENSE)
    changed = {name for name in old if old[name].tobytes() != new[name].tobytes()}
    assert changed == {f"layers.{layer}.attention.out" for layer in range(5)}
    assert shared(derived, own_container) == experts_of(own_container)
    assert contents(own_container) == before
    assert contents(derived)["chat_template.jinja"] == before["chat_template.jinja"]
    assert "Rounded again: int8 to int4" in caplog.text
    assert "shared with the source" in caplog.text
    origin, parent = manifest_of(derived)["source"], Manifest.read(own_container)
    assert 0.05 < origin.pop("rounding")["int8 to int4"]["error"] < 0.12
    assert origin == parent.source | {"derived_from": parent.source | {"identity": parent.identity}}


def test_a_layer_whose_experts_change_gets_its_own_file(own_container, tmp_path):
    derived = laguna_lab.convert(own_container, tmp_path / "out", precision={"layers.2.experts.down": "int8"})
    assert shared(derived, own_container) == {DENSE, *experts_of(own_container)} - {EXPERTS}
    assert set(tiny.weight_errors(derived, own_container).values()) == {0}  # int8 holds int4's codes


@pytest.mark.parametrize("removed", [0, 1])
def test_either_is_whole_without_the_other(own_container, tmp_path, removed):
    folders = [own_container, laguna_lab.convert(own_container, tmp_path / "out", **NARROWER)]
    with laguna_lab.load(folders[1 - removed], profile=False) as model:
        expected = tiny.forced_logits(model)
    shutil.rmtree(folders.pop(removed))
    assert verify(folders[0])
    with laguna_lab.load(folders[0], profile=False) as model:
        assert tiny.forced_logits(model) == expected


def test_the_disk_check_knows_links_from_copies(own_container, tmp_path, monkeypatch, request, caplog):
    manifest = Manifest.read(own_container)
    monkeypatch.setattr(footprint, "free_disk_bytes", lambda _: manifest.dense_bytes)
    linked = laguna_lab.convert(own_container, tmp_path / "linked", **NARROWER)
    assert "are copied" not in caplog.text
    request.getfixturevalue("no_links")
    with pytest.raises(LagunaError, match="The container needs"):
        laguna_lab.convert(own_container, tmp_path / "copied", **NARROWER)
    assert not (tmp_path / "copied").exists()
    monkeypatch.setattr(footprint, "free_disk_bytes", lambda _: weights_bytes(manifest))
    copied = laguna_lab.convert(own_container, tmp_path / "copied", **NARROWER)
    assert (contents(copied), shared(copied, own_container)) == (contents(linked), set())
    assert "are copied" in caplog.text


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("file", [DENSE, EXPERTS, "tokenizer.json"])
def test_damage_is_not_carried_into_a_new_container(own_container, tmp_path, file, old):
    flip((as_version_2(own_container) if old else own_container) / file, -3)
    with pytest.raises(DamagedFile, match=file):
        laguna_lab.convert(own_container, tmp_path / "out", **NARROWER)
    assert not (tmp_path / "out").exists()


def test_a_source_that_changes_after_its_check_is_refused(own_container, tmp_path, monkeypatch):
    check = ContainerShards.verify
    monkeypatch.setattr(ContainerShards, "verify", lambda *args: (check(*args), flip(own_container / EXPERTS, -3)))
    with pytest.raises(LagunaError, match="changed during the conversion"):
        laguna_lab.convert(own_container, tmp_path / "out", **NARROWER)
    assert not (tmp_path / "out").exists()


def test_an_intact_copy_on_another_drive_is_taken(checkpoint, tmp_path):
    source = laguna_lab.convert(checkpoint("laguna-s"), tmp_path / "a", drives=[drive := tmp_path / "b"])
    expected = weights_of(laguna_lab.convert(source, tmp_path / "expected", **NARROWER))
    assert shared(tmp_path / "expected", drive) == experts_of(drive) != set()
    for name in (DENSE, EXPERTS):
        shutil.copy(source / name, drive / name)
        flip(source / name, -3)
    assert weights_of(laguna_lab.convert(source, tmp_path / "out", **NARROWER)) == expected
    assert manifest_of(tmp_path / "out")["drives"] == []


def test_each_file_goes_to_the_drive_that_can_link_it(checkpoint, tmp_path, monkeypatch):
    one, two = tmp_path / "one", tmp_path / "two"
    source = laguna_lab.convert(checkpoint("laguna-s"), one / "old", drives=[two / "old"])

    def within_a_drive(link, original):
        if link.parent.parent != original.parent.parent:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        os.link(original, link)

    monkeypatch.setattr("pathlib.Path.hardlink_to", within_a_drive)
    laguna_lab.convert(source, two / "new", drives=[one / "new"], **NARROWER)
    for drive in (one, two):
        assert shared(drive / "new", drive / "old") == experts_of(drive / "old")
    assert verify(two / "new")


def test_a_copy_of_the_source_serves_as_a_drive(own_container, tmp_path, caplog):
    derived = laguna_lab.convert(own_container, tmp_path / "out", **NARROWER)
    (derived / EXPERTS).unlink()
    caplog.clear()
    with laguna_lab.load(derived, drives=[own_container]) as model:
        tiny.forced_logits(model)
    assert (verify(derived, [own_container]) > 0, caplog.text) == (True, "")


@pytest.mark.thorough
def test_a_container_of_the_first_release_is_a_source(tmp_path):
    source = stored.unpack("containers.zip", tmp_path) / "spread"
    derived = laguna_lab.convert(source, tmp_path / "out", precision={"embedding": "f32"})
    assert (manifest_of(source)["version"], manifest_of(derived)["version"]) == (1, 3)
    assert shared(derived, source) == experts_of(source)
    assert verify(derived)
    with laguna_lab.load(source, kv="f32") as old, laguna_lab.load(derived, kv="f32") as new:
        assert tiny.error(new.logits([1, 2, 3]), old.logits([1, 2, 3])) < 0.02  # its head may be the embedding
    assert all("xxh3" in manifest_of(derived)["files"][name] for name in experts_of(derived))


@pytest.fixture
def interrupted(own_container, tmp_path, monkeypatch):
    """A conversion that has shared the experts, and written some of the dense weights."""
    write, count = output.Output.write, iter(range(100))

    def write_some(*args):
        if next(count) == 10:
            raise KeyboardInterrupt
        write(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(output, "SAVE_BYTES", 1)
        patch.setattr(output.Output, "write", write_some)
        laguna_lab.convert(own_container, tmp_path / "out", **NARROWER)
    assert shared(tmp_path / "out", own_container) == experts_of(own_container)
    return tmp_path / "out"


def test_it_resumes(own_container, interrupted, tmp_path, caplog):
    (interrupted / EXPERTS).unlink()
    laguna_lab.convert(own_container, interrupted, **NARROWER)
    assert "Going on from" in caplog.text
    assert contents(interrupted) == contents(laguna_lab.convert(own_container, tmp_path / "whole", **NARROWER))


def test_starting_again_with_other_experts_writes_nothing_through_a_link(own_container, interrupted, caplog):
    before = contents(own_container)
    laguna_lab.convert(own_container, interrupted, "int8")
    assert "starts again" in caplog.text
    assert (contents(own_container), shared(interrupted, own_container)) == (before, {DENSE})


def test_the_source_is_never_the_destination(own_container, tmp_path):
    before = contents(own_container)
    for dest, drives in ((own_container / ".." / own_container.name, []), (tmp_path / "out", [own_container])):
        with pytest.raises(LagunaError, match="cannot be the destination"):
            laguna_lab.convert(own_container, dest, drives=drives, **NARROWER)
    assert contents(own_container) == before


def test_the_usage_profile_is_inherited(own_container, tmp_path):
    with laguna_lab.load(own_container) as model:
        tiny.forced_logits(model)
    derived = laguna_lab.convert(own_container, tmp_path / "out", **NARROWER)
    old, new = (profile_path(Manifest.read(folder)) for folder in (own_container, derived))
    assert (old != new, old.read_bytes()) == (True, new.read_bytes())


@pytest.mark.thorough
def test_a_calibration_is_claimed_only_while_its_matrices_are_unchanged(checkpoint, tmp_path):
    (text := tmp_path / "text.txt").write_text("The quick brown fox jumps over 13 lazy dogs. " * 20)
    source = laguna_lab.convert(checkpoint("granite"), tmp_path / "source", calibration_text=text)
    about = manifest_of(source)["source"]["calibration"]
    assert manifest_of(laguna_lab.convert(source, tmp_path / "dense", **NARROWER))["source"]["calibration"] == about
    origin = manifest_of(laguna_lab.convert(source, tmp_path / "experts", "int3"))["source"]
    assert ("calibration" in origin, origin["derived_from"]["calibration"]) == (False, about)
