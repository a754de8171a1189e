"""Kernels that do nothing are as wrong as a GPU can be, so the GPU check must refuse them."""

import ctypes

import pytest

import laguna_export
import laguna_lab
from laguna_lab.api.gpu_check import RECORDS
from laguna_lab.errors import GpuCheckFailed

RUNTIME = ctypes.CDLL("libcudart.so.13")
REPLAYS, BAD_CAPTURES = (ctypes.c_size_t.in_dll(RUNTIME, f"dry_{name}") for name in ("replays", "bad_captures"))


def test_the_check_replays_a_graph_and_fails_with_a_report(gpu_check, tmp_path, models_folder):
    folder, replays, bad = laguna_export.export("nano", tmp_path / "x", "cuda"), REPLAYS.value, BAD_CAPTURES.value
    with pytest.raises(GpuCheckFailed, match="does not give the numba engine's results") as failure:
        laguna_lab.load(folder, devices="0:2,1:3")
    block = str(failure.value).split("```")[1]
    print(block)
    for words in "384 tokens, with a CUDA graph", "target cuda, experts device", "capability 8.", "CUDA 13", "3 layers":
        assert words in block
    assert tmp_path.name not in block
    assert not (models_folder / RECORDS).exists()
    # Two devices and the head replay for most of the 32 decoded tokens, as the median of their errors needs.
    assert REPLAYS.value - replays >= 3 * 24
    assert BAD_CAPTURES.value == bad
