"""`--gpu` from end to end, on the stand-in runtime."""

import ctypes
import gc
import json

import pytest

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.apps.cli import launch
from laguna_lab.apps.cli.agents import AGENTS
from laguna_lab.apps.ui.host import Host
from laguna_lab.apps.ui.planning import plan_table
from laguna_lab.errors import GpuCheckFailed
from .test_dry_run import CAPACITY, MAJOR, RUNTIME, as_it_was  # noqa: F401

MINOR, DRIVER = (ctypes.c_int.in_dll(RUNTIME, f"dry_{name}") for name in ("minor", "driver"))


@pytest.fixture(autouse=True)
def the_usual_card():
    yield
    MINOR.value, DRIVER.value = 9, 13000


def test_the_commands_share_one_export(container, cli, models_folder):
    bench = json.loads(cli("bench", container(), "--gpu", "--prompt-tokens", 4, "--new-tokens", 2, "--json")[1])
    assert bench["backend"] == "onnx cuda, device experts"
    code, _, errors = cli("chat", container(), "--gpu", "--max-tokens", 2, typed="Hello\n")
    assert (code, "Exporting" in errors, len(list(models_folder.glob("[!.]*")))) == (0, False, 1)
    launch._prepare(str(container("granite")), {"gpu": True}, AGENTS["codex"], lean=False)
    assert len(list(models_folder.glob("*+cuda-device"))) == 2


@pytest.mark.parametrize("options", [{"fast": True}, {"pin": 2, "policy": "fifo", "expert_slots": 6}])
def test_an_option_of_the_cache_gets_one(container, options):
    with laguna_lab.load(container(), gpu=True, **options) as model:
        assert model.backend == "onnx cuda, host experts"
        assert len(list(model.generate([1, 2], max_tokens=2, temperature=1, stop_ids=[]))) == 2


@pytest.mark.parametrize(
    ("capability", "driver", "message"),
    [
        ((8, 9), 12040, "CUDA 12.4"),
        ((6, 1), 13000, "needs 7.5"),
        ((10, 0), 13000, "kernels only for 7.5, 8.0, 8.6, 8.9, 9.0, 12.0"),
    ],
)
def test_refusals(checkpoint, models_folder, capability, driver, message):
    (MAJOR.value, MINOR.value), DRIVER.value = capability, driver
    with pytest.raises(LagunaError, match=message):
        laguna_lab.load(checkpoint("granite"), gpu=True)
    assert not models_folder.exists()


def test_a_failed_check_offers_another_placement(container, gpu_check):
    """Kernels that do nothing cannot pass."""
    with pytest.raises(GpuCheckFailed, match="laguna-export .* DEST --target cuda --experts host"):
        laguna_lab.load(container(), gpu=True)


def test_the_app_moves_a_model_to_the_gpu_and_back(container):
    host = Host(name := str(container()), {"gpu": True, "vram": "8GB", "threads": 1})
    host.switch(name).join()
    assert (host.status.text, host.model.backend) == ("", "onnx cuda, device experts")
    CAPACITY.value = 0  # the loaded model fills the GPU, but it would make way
    table = plan_table(name, host.loader.plan_options(name), gpu=host.loader.gpu_request(name, False, host.model))
    assert dict(table.rows)["Export"].endswith("and it is there")
    host.switch(name, gpu=False).join()
    assert (host.status.text, host.model.backend) == ("", "numba")
    host.close()
    gc.collect()


def test_bench_names_the_card(container, cli):
    code, out, _ = cli("bench", container(), "--gpu", "--prompt-tokens", 8, "--new-tokens", 4)
    assert (code, "onnx cuda, device experts on dry run, compute capability 8.9; driver" in out) == (0, True)
