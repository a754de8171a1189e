"""Copies of a container, and containers that are spread over folders."""

import os
import shutil

import pytest

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.weights.container.expert_files import Copy
from . import tiny
from .editing import flip
from .test_faults import FILE
from .tiny import forced_logits


@pytest.fixture
def mirror(own_container, tmp_path):
    return shutil.copytree(own_container, tmp_path / "mirror")


def test_copies_share_the_reads(own_container, mirror, expected, monkeypatch):
    drives, read = [], Copy.read

    def counted(copy, *args):
        drives.append(copy.drive)
        read(copy, *args)

    monkeypatch.setattr(Copy, "read", counted)
    with laguna_lab.load(own_container, expert_slots=2, drives=[mirror, own_container]) as model:
        assert forced_logits(model) == expected
    assert set(drives) == {own_container, mirror}


@pytest.mark.parametrize("when", ["before", "while running"])
@pytest.mark.parametrize("which", [0, 1])
def test_a_failed_copy_falls_back_to_the_other(own_container, mirror, expected, caplog, when, which):
    failing = (own_container, mirror)[which] / FILE
    if when == "before":
        os.truncate(failing, 5000)
    with laguna_lab.load(own_container, expert_slots=2, drives=[mirror]) as model:
        os.truncate(failing, 5000)
        assert forced_logits(model) == expected
    assert caplog.text.count(f"{failing} is truncated") == 1


def test_an_absent_drive_is_a_warning(own_container, tmp_path, caplog):
    laguna_lab.load(own_container, drives=tmp_path / "unplugged").close()
    assert "unplugged holds no usable experts" in caplog.text


def test_another_model_is_not_a_copy(own_container, tmp_path, expected, caplog):
    config = tiny.CONFIGS["laguna-s"]
    tensors = {name: -tensor for name, tensor in tiny.random_tensors(config).items()}
    other = laguna_lab.convert(tiny.write_checkpoint(tmp_path / "source", config, tensors), tmp_path / "other")
    with pytest.raises(LagunaError, match="that of another model"):
        laguna_lab.load(own_container, drives=[other])
    (other / "manifest.json").unlink()
    with laguna_lab.load(own_container, drives=[other]) as model:
        assert forced_logits(model) == expected
    assert f"instead. {other}" in caplog.text


def test_convert_spreads_layers_and_load_finds_them(cli, checkpoint, tmp_path, expected):
    main, second, moved = tmp_path / "main", tmp_path / "second", tmp_path / "moved"
    assert cli("convert", checkpoint("laguna-s"), main, "--drive", second)[0] == 0
    assert [len(list(folder.glob("experts-*"))) for folder in (main, second)] == [2, 2]
    with laguna_lab.load(main) as model:
        assert forced_logits(model) == expected

    second.rename(moved)
    with pytest.raises(LagunaError, match="experts-001.safetensors is missing.*--drive"):
        laguna_lab.load(main)
    with laguna_lab.load(main, drives=[moved]) as model:
        assert forced_logits(model) == expected
    assert cli("verify", main, "--drive", moved)[0] == 0
    flip(moved / "experts-003.safetensors", 9999)
    assert f"{moved / 'experts-003.safetensors'} is damaged" in cli("verify", main, "--drive", moved)[2]


def test_files_may_be_moved_by_hand(cli, own_container, tmp_path):
    before = cli("run", own_container, "--ids", "1,2", "--max-tokens", 9)[:2]
    (tmp_path / "second").mkdir()
    shutil.move(own_container / FILE, tmp_path / "second")
    assert cli("run", own_container, "--ids", "1,2", "--max-tokens", 9, "--drive", tmp_path / "second")[:2] == before


def test_a_spread_that_cannot_be_written_leaves_nothing(checkpoint, own_container, tmp_path):
    for drive, message in ((own_container, "already holds"), (tmp_path / "main", "given twice")):
        with pytest.raises(LagunaError, match=message):
            laguna_lab.convert(checkpoint("laguna-s"), tmp_path / "main", drives=[drive])
        assert not (tmp_path / "main").exists()
    assert (own_container / FILE).exists()
