"""Exports on the CPU provider. Their oracle is the f32 engine, which test_decoder.py holds to transformers."""

import itertools
import json
import random
import sys

import numpy as np
import pytest

import laguna_export
import laguna_lab
from laguna_export import cli as export_cli
from laguna_export import experts as graph_experts
from laguna_export import packing
from laguna_lab import LagunaError, lab
from laguna_lab.backends.onnx import device, providers
from laguna_lab.backends.onnx.graph import OnnxGraph
from laguna_lab.backends.onnx.memory import DRIVER_BYTES, Needs
from laguna_lab.backends.onnx.splitting import split_layers
from laguna_lab.backends.onnx.targets import TARGETS
from laguna_lab.model.kv_cache import MARGIN
from laguna_lab.weights.container.manifest import Manifest
from laguna_lab.weights.container.preview import shape_manifest
from . import exports, tiny
from .tiny import PROMPT

pytestmark = pytest.mark.thorough


def f32_logits(exact, *which, prompt=PROMPT):
    with laguna_lab.load(exact(*which).f32) as model:
        return model.logits(prompt)


@pytest.fixture(scope="module")
def plain(container, tmp_path_factory):
    """The default tiny Laguna, exported as a user would."""
    return {p: laguna_export.export(container(), tmp_path_factory.mktemp(p), experts=p) for p in ("device", "host")}


@pytest.mark.parametrize("case", exports.CASES, ids="-".join)
def test_the_graphs_equal_the_f32_engine(exact, tmp_path, monkeypatch, case):
    name, target, place, *precision = case
    with exports.load_exactly(exact(name, *precision).container, tmp_path / "x", target, place, monkeypatch) as model:
        assert tiny.error(exports.forced_logits(model), f32_logits(exact, name, *precision)) < 1e-4


def test_raw_bytes_under_the_sm80_flag_would_fail_that(exact, tmp_path, monkeypatch):
    monkeypatch.setattr(graph_experts, "pack_sm80", packing.pack)
    with exports.load_exactly(exact("laguna-s").container, tmp_path / "x", "cuda", "device", monkeypatch) as model:
        assert tiny.error(model.logits(PROMPT[:20]), f32_logits(exact, "laguna-s")[:20]) > 0.1


def test_int8_experts(exact, tmp_path, monkeypatch):
    """The CPU provider rounds their activations to int8 at any accuracy level, so near ties may flip.

    It cannot read their SM80 layout, which a slow test compares with onnxruntime's own packer.
    """
    with exports.load_exactly(exact("granite", "int8").container, tmp_path / "x", "cpu", "device", monkeypatch) as m:
        expected = f32_logits(exact, "granite", "int8")
        assert np.median(np.abs(m.logits(PROMPT) - expected).max(axis=1)) < 1e-3 * np.ptp(expected)


@pytest.mark.parametrize(
    ("target", "place", "devices"), [("cpu", "device", {1: 2, 0: 3}), ("cpu", "host", None), ("rocm", "host", "0,1")]
)
def test_any_order_of_steps_cuts_and_restores(exact, tmp_path, monkeypatch, target, place, devices):
    which, prompt = ("laguna-s", "int4" if place == "device" else "f32"), (PROMPT * 3)[:1300]
    expected, chance = f32_logits(exact, *which, prompt=prompt), random.Random(0)
    exports.two_devices(monkeypatch, 10**9, 10**9)
    folder = exact(*which).container
    with exports.load_exactly(folder, tmp_path / "x", target, place, monkeypatch, devices=devices) as model:
        backend = tiny.backend_of(model)
        assert len({graph.device for graph in backend.graphs}) == (2 if devices else 1)
        backend.chunk, state = 700, backend.new_state()

        def go(count):
            start = state.length
            logits = tiny.forward(backend, prompt[start : start + count], state)
            assert tiny.error(logits[0], expected[start + count - 1]) < 1e-4

        for count in (200, 1, 520, 40, 300, 1):
            go(count)
            snapshot, length = state.save(), state.length
            tiny.forward(backend, [7] * (wrong := chance.randint(1, MARGIN)), state)
            assert state.cut_back(state.length - wrong)
            go(1)
            tiny.forward(backend, [9] * 500, state)
            assert not state.cut_back(length)
            state.restore(snapshot)
            assert state.cut_back(length - 1)
            go(1)
        assert [cache.rows.slots > 1000 for cache in state.layers] == [True, False, False, False, True]
        assert state.cut_back(0)
        go(9)
        assert state.layers[0].rows.slots <= 1024


def test_a_snapshot_is_taken_in_the_middle_of_a_chunk(exact, tmp_path, monkeypatch):
    which, prompt = ("laguna-s", "f32"), (PROMPT * 3)[:1300]
    expected = f32_logits(exact, *which, prompt=prompt)
    with exports.load_exactly(exact(*which).container, tmp_path / "x", "cpu", "host", monkeypatch) as model:
        tiny.backend_of(model).chunk = 700
        tiny.prompt_logits(model, prompt[:1100] + [7] * 200)
        for length in 1050, 1000:
            before = model.stats
            assert tiny.error(tiny.prompt_logits(model, prompt[:length]), expected[length - 1]) < 1e-4
            assert (model.stats - before).reused_tokens == min(length - 1, 1024)


@pytest.mark.parametrize("place", ["device", "host"])
def test_an_interruption_at_any_graph_leaves_the_model_usable(plain, monkeypatch, place):
    with laguna_lab.load(plain[place]) as model:
        expected, call = tiny.prompt_logits(model, PROMPT * 2), OnnxGraph.__call__
        for stop in (0, 3, 7, 9, 12, 14):
            model.forget()
            tiny.prompt_logits(model, PROMPT[:400])
            calls = itertools.count()

            def stopping(*arguments, calls=calls, stop=stop, **sizes):
                result = call(*arguments, **sizes)
                if next(calls) == stop:
                    raise KeyboardInterrupt
                return result

            monkeypatch.setattr(OnnxGraph, "__call__", stopping)
            with pytest.raises(KeyboardInterrupt):
                tiny.prompt_logits(model, PROMPT * 2)
            assert tiny.error(tiny.prompt_logits(model, PROMPT * 2), expected) < 0.05


def test_rocm_compiles_a_few_shapes_for_all_layers(container, tmp_path, monkeypatch):
    with exports.load_exactly(container(), tmp_path / "x", "rocm", "host", monkeypatch) as model:
        for length in (3, 70, 131):
            list(model.generate(PROMPT[:length], max_tokens=3, stop_ids=[]))
        programs = tiny.backend_of(model).head.device.programs
    assert len(programs) == 2 * (1 + 3) + 2  # the embedding and three kinds of layer, twice; the head; a snapshot
    assert all(isinstance(n, int) for p in programs.values() for each in p.get_inputs() for n in each.shape)


def test_host_keeps_the_cache_prefetch_and_probes(plain):
    runs = []
    for options in ({"expert_slots": 9}, {"expert_slots": 1, "prefetch": False}, {}):
        with laguna_lab.load(plain["host"], profile=False, **options) as model, lab.record(model) as recording:
            runs.append((tiny.forced_logits(model), model.stats, recording))
    assert runs[0][0] == runs[1][0] == runs[2][0]
    _, stats, recording = runs[0]
    assert stats.prefetch_hits > 0
    assert lab.simulate(recording.trace, "due", 9, prefetch=True).hits == stats.hits > 0

    with laguna_lab.load(plain["host"], expert_slots=2) as model:
        model.logits(PROMPT)
        assert model.stats.misses <= 48  # two steps of the graphs, but one visit to each expert
        with lab.force_route(model, 2, [5, 6]):
            assert lab.activations(model, PROMPT[:4], "*.2.chosen")["layers.2.chosen"].tolist() == [[5, 6]] * 4
        with pytest.raises(LagunaError, match="stays inside the ONNX graphs"):
            lab.activations(model, PROMPT[:4], "*.q")


def test_settings_that_would_be_ignored_are_refused(plain, container):
    laguna_lab.load(plain["device"]).close()
    for folder, options, message in [
        (plain["device"], {"expert_slots": 4}, "expert_slots has no meaning.*--experts host"),
        (plain["device"], {"policy": "lru"}, "policy has no meaning"),
        (plain["host"], {"kv": "int8"}, "kv has no meaning"),
        (plain["host"], {"vram": "1GB"}, "vram has no meaning"),
        (plain["host"], {"threads": device._pool_threads % 3 + 1}, "start a new one"),
        (plain["host"], {"devices": [1]}, "no cpu device 1"),
        (plain["host"], {"devices": "0:4"}, "4 layers, but the model has 5"),
        (plain["host"], {"devices": "0,0"}, "twice"),
        *((plain["host"], {"devices": bad}, "device|count") for bad in ("", "0:2,1", "a", [], [-1], {0: 0}, 1.5)),
        (container(), {"devices": [0]}, "only an ONNX export"),
    ]:
        with pytest.raises(LagunaError, match=message):
            laguna_lab.load(folder, **options)
    with laguna_lab.load(plain["device"]) as model, pytest.raises(LagunaError, match="--experts host"):
        lab.record(model).__enter__()


@pytest.mark.parametrize(("target", "install"), [("cuda", r"\[cuda\]"), ("rocm", "onnxruntime-migraphx")])
def test_a_missing_provider_says_what_to_install(container, tmp_path, monkeypatch, target, install):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    providers.runtime.cache_clear()
    with pytest.raises(LagunaError, match=f"for the {target} target.*{install}.*another target"):
        laguna_lab.load(laguna_export.export(container(), tmp_path / "x", target))


def test_nothing_falls_to_the_cpu(plain, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(device, "node_providers", lambda session: [("experts", "QMoE", "another")])
        with pytest.raises(LagunaError, match=r"experts \(QMoE\) in .* would run on the CPU. Install"):
            laguna_lab.load(plain["device"])
    providers.runtime.cache_clear()
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(LagunaError, match=r"cannot be imported.*\[cpu\]"):
        laguna_lab.load(plain["device"])


def test_a_split_is_the_most_even_one_that_fits():
    chance, manifest, fitted = random.Random(0), shape_manifest("laguna-s"), 0
    needs = Needs(manifest, TARGETS["cuda"], "device")
    for _ in range(20):
        rooms, tokens = {n: chance.randrange(4 * 10**9, 48 * 10**9) for n in (2, 0, 1)}, chance.randrange(1, 10**5)
        ends = np.cumsum([0, *needs.by_layer(tokens)])
        free = np.array([*rooms.values()]) - DRIVER_BYTES - needs.scratch(tokens)
        cuts = itertools.combinations_with_replacement(range(49), 2)
        best = min((np.diff(ends[[0, a, b, 48]]) / free).max() for a, b in cuts)
        split = split_layers(needs, rooms, tokens)
        assert (split is not None) == (best <= 1)
        if split:
            fitted += 1
            assert (np.diff(ends[np.cumsum([0, *(split.get(n, 0) for n in rooms)])]) / free).max() < best + 0.002
    assert 3 < fitted < 17


def test_devices_are_chosen_by_their_memory(plain, container, monkeypatch):
    needs = Needs(Manifest.read(container()), TARGETS["cpu"], "device")
    whole = DRIVER_BYTES + needs.total(2048)
    for free, used in (((whole, whole), 1), ((whole - 10**6, whole), 2)):
        exports.two_devices(monkeypatch, *free)
        with laguna_lab.load(plain["device"]) as model:
            assert (len({graph.device for graph in tiny.backend_of(model).graphs}), model.context) == (used, 2048)
    exports.two_devices(monkeypatch, DRIVER_BYTES + needs.total(700))
    with laguna_lab.load(plain["device"]) as model:
        assert model.context == 700
    with pytest.raises(
        LagunaError, match="cpu:0 has 0.6 GB. Set context to at most 700, or export with --experts host"
    ):
        laguna_lab.load(plain["device"], context=701)


def test_plan_recommends_a_placement(cli, offline, monkeypatch):
    monkeypatch.setattr("laguna_lab.apps.cli.plan.plan_report", lambda plan, *_, **__: {"slots": plan.slots(0)})

    def plan(vram, *flags):
        return json.loads(cli("plan", "laguna-s", "--ram", "20GB", "--vram", vram, "--json", *flags)[1])

    small = plan("12GB")
    device, host, hot, _ = small["onnx"]["placements"]
    assert host["expert_slots"] > small["slots"] + 500  # what the dense weights left
    assert (device["fits"], host["device_share"], hot["expert_slots"]) == (
        False,
        0,
        pytest.approx(host["expert_slots"], 0.02),
    )
    assert hot["device_share"] == pytest.approx(hot["device_experts"] / (47 * 256))
    assert 32768 <= hot["context"] < 32768 + 512  # the experts fill the rest
    recommended = [plan(v)["onnx"]["recommended"] for v in ("4GB", "12GB", "80GB", "48GB,48GB")]
    assert recommended == [None, "hot", "hot", "device"]  # in 20 GB of RAM, hot experts save reads of the disk
    assert plan("80GB", "--experts", "int4")["onnx"]["recommended"] == "device"  # its int8 layers make the difference
    assert plan("192GB", "--target", "rocm")["onnx"]["recommended"] == "host"


def test_the_commands(container, tmp_path, cli, monkeypatch):
    code, out, _ = cli(container(), tmp_path / "x", "--check", main=export_cli.main)
    assert (code, out.count(" ok\n")) == (0, 7)
    assert ["CPUExecutionProvider", "QMoE", "experts"] in [line.split() for line in out.splitlines()]
    assert cli("chat", tmp_path / "x", "--max-tokens", 3, typed="Hello\n")[0] == 0
    bench = json.loads(cli("bench", tmp_path / "x", "--prompt-tokens", 4, "--new-tokens", 2, "--json")[1])
    assert bench["backend"] == "onnx cpu, device experts"
    for arguments in ([container()], ["--check", container()], [container(), tmp_path / "y", "--tokens", 5]):
        code, _, err = cli(*arguments, main=export_cli.main)
        assert (code, err.count("\n")) == (1, 1)

    stacked = graph_experts._stacked

    def one_layer_wrong(graph, name, matrices, *sizes):
        return stacked(graph, name, matrices[::-1] if "003" in matrices[0].block().path.name else matrices, *sizes)

    monkeypatch.setattr(graph_experts, "_stacked", one_layer_wrong)
    code, out, err = cli("--check", laguna_export.export(container(), tmp_path / "y"), "--json", main=export_cli.main)
    assert [row["graph"] for row in json.loads(out) if not row["passed"]] == ["layer-003"]
    assert (code, "layer-003: more than 10%" in err) == (1, True)
