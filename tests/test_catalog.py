"""`list` and `remove`."""

import json
import shutil
import subprocess

import pytest

import laguna_lab
from laguna_export.writer import export
from laguna_lab.weights.container.folder_lock import lock_folder
from laguna_lab.weights.container.journal import Journal
from .marks import WINDOWS, WINE


def listed(cli):
    return {each["name"]: each["state"] for each in json.loads(cli("list", "--json")[1])}


def test_what_is_listed_loads_and_is_removed_by_that_name(cli, checkpoint, models_folder):
    assert "no models" in cli("list")[2]
    source = checkpoint("granite")
    before, name = sorted(source.iterdir()), laguna_lab.convert(source).name
    (unfinished := models_folder / "poolside--Laguna-S-2.1-INT4").mkdir()
    Journal("poolside/Laguna-S-2.1-INT4", "a" * 40, "", {}).save([unfinished])
    (shutil.copytree(models_folder / name, models_folder / "broken") / "manifest.json").write_text("{")
    (models_folder / "notes").mkdir()
    assert listed(cli) == {name: "ready", "laguna-s": "unfinished", "broken": "damaged"}
    assert name in cli("list")[1]
    assert cli("run", name, "Hi", "--max-tokens", 1)[0] == 0
    assert list(models_folder.glob(".profiles/*.json"))

    with lock_folder(unfinished):
        assert "Another process is writing" in cli("remove", "laguna-s")[2]
    assert cli("remove", source, "laguna-s", "broken")[0] == 0
    assert (listed(cli), list(models_folder.glob(".profiles/*.json")), sorted(source.iterdir())) == ({}, [], before)


def test_nothing_else_is_ever_removed(cli, own_container, models_folder):
    (models_folder / "notes").mkdir(parents=True)
    for name in (own_container, "..", ".", "notes", "granite", "nano", models_folder):
        assert "nothing else is removed" in cli("remove", name)[2]
    assert [path.name for path in models_folder.iterdir()] == ["notes"]
    assert cli("verify", own_container)[0] == 0


@pytest.mark.skipif(WINE, reason="Wine 8 can make neither junctions nor symbolic links")
def test_a_link_is_removed_and_not_what_it_points_to(cli, own_container, models_folder):
    models_folder.mkdir()
    if WINDOWS:  # where a symbolic link needs a privilege
        subprocess.run(["cmd", "/c", "mklink", "/j", models_folder / "link", own_container], check=True)
    else:
        (models_folder / "link").symlink_to(own_container)
    assert cli("remove", "link")[0] == 0
    assert not list(models_folder.iterdir())
    assert cli("verify", own_container)[0] == 0


def test_remove_names_the_exports_that_need_a_container(cli, checkpoint, models_folder, tmp_path, monkeypatch):
    container = laguna_lab.convert(checkpoint("granite"))
    outside = export(container, tmp_path / "outside", "cpu", "host").resolve()
    export(container, tmp_path / "whole", "cpu", "device")
    inside = shutil.copytree(outside, models_folder / "inside").resolve()  # with no record, as an earlier release's

    code, _, error = cli("remove", container.name)
    assert (code, error.count("\n")) == (1, 1)
    assert f"without it: {inside}, {outside}. To remove it anyway, add --yes." in error
    assert f"without it: {outside}. To" in cli("remove", "inside", container.name)[2]
    assert listed(cli) == {container.name: "ready", "inside": "export"}

    moved = outside.rename(outside.with_name("moved"))
    assert f"without it: {inside}. To" in cli("remove", container.name)[2]
    laguna_lab.load(moved, profile=False).close()
    assert f"without it: {inside}, {moved}. To" in cli("remove", container.name)[2]

    with monkeypatch.context() as patch:
        patch.setattr("laguna_lab.apps.cli.containers.can_ask", lambda: True)
        assert "Go ahead? [y/N] Error: Nothing was removed." in cli("remove", container.name, typed="\n")[2]
        assert cli("remove", container.name, typed="y\n")[0] == 0
    laguna_lab.convert(checkpoint("granite"), container)
    code, _, said = cli("remove", container.name, "--yes")
    assert (code, str(moved) in said, container.exists()) == (0, True, False)

    laguna_lab.convert(checkpoint("granite"), container, experts="int8")  # the exports are of other weights
    assert cli("remove", container.name)[0] == 0
