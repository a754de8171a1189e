"""What a decoded token of Laguna S's 48 layers costs the CUDA runtime, at small widths."""

import ctypes
import gc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import laguna_export
import laguna_lab
from laguna_lab import lab
from laguna_lab.backends.onnx.binding import FixedBinding
from laguna_lab.backends.onnx.graph import MOST_BINDINGS
from laguna_lab.weights.checkpoints.shapes import shape_config
from .. import tiny

RUNTIME = ctypes.CDLL("libcudart.so.13")
COUNTERS = "waits", "copies", "launches", "replays", "captures", "bad_captures", "handles", "graphs", "used", "peak"
NARROW = {"vocab_size": tiny.VOCAB, "hidden_size": 64, "intermediate_size": 128, "num_experts": 16, "head_dim": 128}
NARROW |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64, "num_key_value_heads": 1}
NARROW |= {"num_attention_heads_per_layer": [2] * 48, "sliding_window": 512}
NARROW |= {"mlp_layer_types": ["dense"] + ["sparse"] * 47, "gating_types": ["per_head"] * 48}


def counts():
    return Counter({name: ctypes.c_size_t.in_dll(RUNTIME, f"dry_{name}").value for name in COUNTERS})


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    work = tmp_path_factory.mktemp("narrow")
    config = tiny.config_of("laguna-s") | shape_config("laguna-s") | NARROW
    laguna_lab.convert(tiny.write_checkpoint(work / "source", config), work / "s", "int4", "int8")

    def export(place):
        more = {"device_experts": 47 * 15} if place == "hot" else {}  # so that every layer picks some
        return laguna_export.export(work / "s", work / place, "cuda", place, **more)

    return export


def decode(backend, state, tokens=1):
    for _ in range(tokens):
        tiny.forward(backend, [5], state)


def warm_state(backend):
    tiny.forward(backend, [5] * 20, state := backend.new_state())
    decode(backend, state, 6)
    return state


@pytest.mark.parametrize(("place", "most", "handles"), [("device", 2, 3), ("host", 48, 49), ("hot", 95, 96)])
def test_a_token_is_few_runs_with_one_wait_each(exported, monkeypatch, place, most, handles):
    gc.collect()
    start, runs, call = counts(), [], FixedBinding.__call__
    with laguna_lab.load(exported(place)) as model:
        state = ThreadPoolExecutor().submit(warm_state, backend := tiny.backend_of(model)).result()  # as a server's
        monkeypatch.setattr(FixedBinding, "__call__", lambda *arguments: runs.append(call(*arguments)))
        before = counts()
        decode(backend, state)
        replayed, held = counts() - before, counts() - start
        assert replayed == {"waits": most, "replays": most}  # and no launch, copy or allocation outside the graphs
        assert (len(runs), held["handles"], held["bad_captures"]) == (most, handles, 0)

        backend.set_cuda_graphs(False)
        before = counts()
        decode(backend, state)
        direct = counts() - before
        assert (direct["waits"], direct["copies"], direct["replays"]) == (most, 2 * most, 0)
        print(f"\n{place}: {most} runs and waits, {direct['launches']} launches without graphs, {handles} handles")


@pytest.mark.parametrize("place", ["device", "host"])
def test_graphs_outlive_a_sliding_cache_and_a_restore_and_serve_any_thread(exported, place):
    with laguna_lab.load(exported(place), context=2048) as model:
        backend = tiny.backend_of(model)
        tiny.forward(backend, [5] * 890, state := backend.new_state())
        state.resize(2048)
        snapshot = state.save()
        decode(backend, state, 4)
        before, first = counts(), state.layers[1].rows.first
        ThreadPoolExecutor().submit(decode, backend, state, 400 if place == "device" else 8).result()
        assert place == "host" or state.layers[1].rows.first > first
        state.restore(snapshot)
        decode(backend, state, 4)
        assert not (counts() - before).keys() & {"captures", "handles"}
        assert (counts() - before)["replays"]


@pytest.mark.parametrize("place", ["device", "host", "hot"])
def test_sequences_and_hooks_stay_within_the_plan_and_closing_frees_all(exported, place):
    folder = exported(place)
    gc.collect()
    start = counts()
    ctypes.c_size_t.in_dll(RUNTIME, "dry_peak").value = start["used"]
    with laguna_lab.load(folder, context=4096) as model:
        backend, needs = tiny.backend_of(model), model.engine.plan.onnx
        states = [warm_state(backend) for _ in range(MOST_BINDINGS + 2)]
        assert (counts() - start)["graphs"] <= MOST_BINDINGS * len(backend.graphs)
        del states
        with lab.hook(model, "*.residual", lambda value, where: None):
            tiny.forward(backend, [5] * 4000, state := backend.new_state())
            decode(backend, state, 4)
        assert counts()["peak"] - start["used"] <= needs.total(4096)
        assert (counts() - start)["handles"] >= 48
    del backend, state
    gc.collect()
    left = counts() - start
    assert not left.keys() & {"handles", "graphs", "bad_captures"}
    assert left["used"] <= needs.arena(4096) + (2 << 20)
