"""Qwen3.6's delta net, and saved prefixes, on the stand-in runtime. Its copies are real, so bytes can be compared."""

import ctypes
import gc
from functools import partial

import numpy as np
import pytest

import laguna_export
import laguna_lab
from laguna_lab.backends.onnx.copying import copy_whole
from laguna_lab.backends.onnx.delta_state import DeviceDeltaState
from laguna_lab.backends.onnx.device import node_providers
from laguna_lab.weights.checkpoints.shapes import shape_config
from .. import tiny
from .test_costs import RUNTIME, counts, decode, warm_state

CAPABILITY = [ctypes.c_int.in_dll(RUNTIME, name) for name in ("dry_major", "dry_minor")]
# The mixers keep their real sizes.
NARROW = {"vocab_size": tiny.VOCAB, "hidden_size": 256, "num_experts": 16, "moe_intermediate_size": 64}
NARROW |= {"intermediate_size": 64}


def downloaded(device, tensor):
    copy_whole(device, tensor, array := np.empty(tensor.shape, tensor.dtype))
    return array


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    work, config = tmp_path_factory.mktemp("qwen"), shape_config("qwen3.6", 4) | NARROW
    return laguna_lab.convert(tiny.write_checkpoint(work / "source", config), work / "qwen", "int4", "int8")


@pytest.fixture(params=["cuda", "cuda75"])
def target(request):
    before = [each.value for each in CAPABILITY]
    if request.param == "cuda75":
        CAPABILITY[0].value, CAPABILITY[1].value = 7, 5
    yield request.param
    CAPABILITY[0].value, CAPABILITY[1].value = before
    gc.collect()


def used_from_now():
    gc.collect()
    ctypes.c_size_t.in_dll(RUNTIME, "dry_peak").value = used = counts()["used"]
    return used


def test_real_heads_run_within_the_plan_and_a_restore_keeps_the_cuda_graphs(qwen, tmp_path, target):
    folder, start = laguna_export.export(qwen, tmp_path / "x", target), used_from_now()
    with laguna_lab.load(folder, context=2048) as model:
        backend = tiny.backend_of(model)
        nodes = {(op, where) for graph in backend.graphs for _, op, where in node_providers(graph.session)}
        assert ("LinearAttention", "CUDAExecutionProvider") in nodes
        tiny.forward(backend, [5] * 2000, state := backend.new_state())
        snapshot = state.save()
        decode(backend, state, 7)
        before = counts()
        state.restore(snapshot)  # which starts again from the first buffer
        decode(backend, state, 6)
        assert not (counts() - before).keys() & {"captures", "launches", "bad_captures"}
        assert counts()["peak"] - start <= model.engine.plan.onnx.total(2048)


def test_two_cuda_graphs_serve_a_sequence(qwen, tmp_path):
    with laguna_lab.load(laguna_export.export(qwen, tmp_path / "x", "cuda"), context=256) as model:
        before = counts()
        decode(backend := tiny.backend_of(model), warm_state(backend), 20)
        assert (counts() - before)["graphs"] == 2 + 1  # and the head's


def tensors(layer):
    return layer.current.tensors if isinstance(layer, DeviceDeltaState) else (layer.rows.keys, layer.rows.values)


@pytest.mark.parametrize("name", ["laguna-s", "qwen3.5-moe"])
def test_a_saved_prefix_comes_back_bit_for_bit_and_takes_no_device_memory(container, tmp_path, target, name):
    folder, tokens = laguna_export.export(container(name), tmp_path / "x", target), np.arange(200, dtype=np.int32)
    with laguna_lab.load(folder, prefix_cache="50MB") as model:
        backend, files = tiny.backend_of(model), model.engine.scheduler.prefixes.saved
        device, random = backend.devices[0], np.random.default_rng(0)
        tiny.forward(backend, tokens.tolist(), state := backend.new_state())
        for tensor in (each for layer in state.layers for each in tensors(layer)):
            device.overwrite(tensor, random.standard_normal(tensor.shape).astype(tensor.dtype))
        (twin := backend.new_state()).resize(512)

        before = used_from_now()
        parts = (tokens[:150], 0), (tokens, 128), (tokens, None)  # rows, more rows, and the snapshot
        assert all(files.read(files.write(*part, state, None, False, []), twin) for part in parts)
        assert (counts()["peak"], twin.length, twin.cut_back(200)) == (before, 200, True)
        for ours, theirs in zip(state.layers, twin.layers, strict=True):
            for a, b in zip(*(map(partial(downloaded, device), tensors(each)) for each in (ours, theirs)), strict=True):
                if not isinstance(ours, DeviceDeltaState):
                    a, b = a[:, :, theirs.rows.first : 200], b[:, :, : 200 - theirs.rows.first]
                assert a.tobytes() == b.tobytes() != b""
