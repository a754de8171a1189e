"""`gpu=True` up to the export that it would load. tests/cuda_dry_run goes on from there."""

import json
import shutil

import pytest

import laguna_export
import laguna_lab
from laguna_export import writer
from laguna_lab import LagunaError
from laguna_lab.api import GpuRequest, gpu_export, on_gpu
from laguna_lab.apps.cli.settings_fit import fitting
from laguna_lab.backends.onnx.export_folder import Export
from laguna_lab.backends.onnx.memory import DRIVER_BYTES, Needs
from laguna_lab.backends.onnx.targets import TARGETS
from laguna_lab.weights.container.manifest import Manifest
from . import fake_cards
from .fake_cards import GB
from .test_hub import NAME, hub  # noqa: F401

pytestmark = pytest.mark.thorough


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """One GPU. The host has such slow memory that hot experts pay, whatever the machine that runs the test."""
    monkeypatch.setattr(on_gpu, "host_rates", lambda *_: {"memory_bytes_s": 1e3})
    return fake_cards.install(monkeypatch, (8, 6))


def export(model, **options):
    return gpu_export(model, GpuRequest.of({"ram": "4GB", **options}))


def written(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("*.onnx")}


def room_for_half(container):
    half = tuple((1 + n % 4, n // 4) for n in range(24))
    return DRIVER_BYTES + Needs(Manifest.read(container), TARGETS["cuda"], "hot", half).total(2048)


def test_it_exports_once_and_needs_no_container_then(hub, cli, models_folder, machine):  # noqa: F811
    folder = export(NAME)
    assert (folder, Export.read(folder).experts) == (models_folder / "owner--tiny+cuda-device", "device")
    before, machine.free = written(folder), 11 * GB
    cached = export(NAME, pin=2)
    assert Export.read(cached).streams
    assert (export(NAME), export(NAME, hook="a.py:b"), written(folder)) == (folder, cached, before)
    assert cli("list")[1].count("export, by --gpu") == 2
    assert cli("remove", NAME)[0] == 0  # with no question, and with the export that needs it
    hub.requests.clear()
    assert (export(NAME), cached.exists(), hub.requests) == (folder, False, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv": "int8"}, "kv has no meaning with gpu"),
        ({"cluster": "auto"}, "cluster has no meaning with gpu"),
        ({"devices": "1"}, "no cuda.* device 1"),
        ({"devices": "0:3"}, "shares out 3 layers"),
        ({"vram": "0.5GB"}, r"cannot run on GPU 0 \(Fake 0\), with 0.5 GB.*needs about 0.\d GB of GPU memory"),
        ({"ram": "1GB"}, "needs ram of 1.5"),
        ({"context": 10**6}, "context must be"),
        ({"gpu": "yes"}, "gpu must be True or False"),
    ],
)
def test_what_cannot_work_is_refused_before_the_download(hub, options, message):  # noqa: F811
    with pytest.raises(LagunaError, match=message):
        laguna_lab.load(NAME, **{"gpu": True, **options})
    assert not hub.downloads


def test_the_disk_must_hold_the_container_and_the_export(hub, container, monkeypatch):  # noqa: F811
    alone = sum(Needs(Manifest.read(container()), TARGETS["cuda"], "host").weights) + on_gpu.SMALL_FILES_BYTES
    monkeypatch.setattr(on_gpu, "free_disk_bytes", lambda folder: alone)
    with pytest.raises(LagunaError, match="the disk is .* short"):
        export(NAME)
    assert not hub.downloads
    assert Export.read(export(container())).experts == "host"


def test_other_models_and_cards(container, checkpoint, monkeypatch, models_folder, tmp_path):
    with pytest.raises(LagunaError, match="no graph for the latent attention"):
        export(checkpoint("glm"))
    with pytest.raises(LagunaError, match="pin has no meaning here"):
        export(checkpoint("llama"), pin=1)
    assert not list(models_folder.glob("[!.]*"))
    assert export(container("llama"), hook="a.py:b").name.endswith("+cuda-device")
    with pytest.raises(LagunaError, match="this export is for the CPU"):
        laguna_lab.load(laguna_export.export(container("llama"), tmp_path / "x"), gpu=True)
    fake_cards.install(monkeypatch, (7, 5))
    assert export(container()).name.endswith("+cuda75-host")


def test_hot_experts_survive_an_interruption_and_a_change_of_free_memory(
    container, machine, monkeypatch, caplog, models_folder
):
    machine.free, write_file = room_for_half(container()), writer.write_file

    def interrupt(path, *arguments):
        if path.name == "layer-003.onnx":
            raise KeyboardInterrupt
        return write_file(path, *arguments)

    monkeypatch.setattr(writer, "write_file", interrupt)
    with pytest.raises(KeyboardInterrupt):
        export(container(), pin=1)
    monkeypatch.setattr(writer, "write_file", write_file)
    [folder] = models_folder.glob("*+cuda-hot")
    before, machine.free = written(folder), machine.free + 20_000
    assert (export(container(), pin=1), len(Export.read(folder).hot)) == (folder, 24)
    assert "layer-002.onnx" in before
    assert before.items() < (whole := written(folder)).items()
    for free in (machine.free - 100_000, 12 * GB):
        machine.free = free
        assert (export(container()), written(folder)) == (folder, whole)
    assert "--experts device is forecast to be" in caplog.text


def test_a_stale_export_is_made_again(container, own_container):
    folder = export(own_container)
    shutil.rmtree(own_container)
    shutil.copytree(container("laguna-s", "int8"), own_container)
    assert export(own_container) == folder
    assert Export.read(folder).model.identity == Manifest.read(own_container).identity


def test_the_exporter_says_what_this_card_cannot_run(hub, monkeypatch, cli, tmp_path, caplog):  # noqa: F811
    from laguna_export.cli import main

    fake_cards.install(monkeypatch, (7, 5))
    for flags in (["--check"], ["--experts", "hot"]):
        code, _, error = cli(NAME, tmp_path / "x", "--target", "cuda", *flags, main=main)
        assert (code, "--target cuda75" in error, hub.downloads) == (1, True, [])
    hub.trouble = lambda request: "cuda75" not in caplog.text and (400, b"asked before the warning")
    assert Export.read(laguna_export.export(NAME, tmp_path / "x", "cuda")).target.name == "cuda"


def test_plan_shows_the_choice_of_gpu(container, cli, monkeypatch):
    monkeypatch.setattr("laguna_lab.apps.cli.plan.plan_report", lambda *_, **__: {"disk_bytes_s": 7e9})

    def plan():
        return json.loads(cli("plan", container(), "--gpu", "--ram", "4GB", "--json")[1])["onnx"]

    before = plan()
    assert (before["cards"][0]["name"], before["vram_bytes"], before["export"]) == ("Fake 0", [12 * GB], None)
    assert before["rates"]["disk_bytes_s"] == 7e9
    folder = export(container())
    assert (before["recommended"], plan()["export"]) == (Export.read(folder).experts, str(folder))
    assert "finds the target itself" in cli("plan", container(), "--gpu", "--target", "cuda")[2]


def test_saved_settings_give_way_to_flags(container):
    given = {"model": str(container())}
    assert fitting({"kv": "int8", "vram": "8GB"}, given | {"gpu": True}) == {"vram": "8GB"}
    assert fitting({"gpu": True, "vram": "8GB"}, given | {"kv": "int8"}) == {}
