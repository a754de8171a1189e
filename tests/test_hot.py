"""Exports with `--experts hot`, on the CPU provider. test_onnx.py holds their f32 graphs to the engine."""

import base64
import json
import shutil
import threading
from contextlib import closing

import numpy as np
import pytest

import laguna_export
import laguna_lab
from laguna_export import cli as export_cli
from laguna_export import experts as graph_experts
from laguna_lab import LagunaError, lab
from laguna_lab.apps.ui import live
from laguna_lab.apps.ui.host import Host
from laguna_lab.backends.onnx.export_folder import Export
from laguna_lab.backends.onnx.hot import HotExperts
from laguna_lab.backends.onnx.memory import DRIVER_BYTES, Needs
from laguna_lab.backends.onnx.targets import TARGETS
from laguna_lab.lab.trace import ON_DEVICE
from laguna_lab.model.moe import Moe
from laguna_lab.weights.container.manifest import Manifest
from . import exports, tiny
from .editing import write_manifest
from .exports import HOT
from .tiny import PROMPT

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def hot(container, tmp_path_factory):
    return exports.export(container(), tmp_path_factory.mktemp("hot"))


@pytest.mark.parametrize(("name", "target"), [("laguna-s", "cpu"), ("laguna-odd-sizes", "cuda"), ("olmoe", "webgpu")])
def test_qmoe_and_the_host_add_up_to_the_f32_engine(exact, tmp_path, monkeypatch, name, target):
    with laguna_lab.load(exact(name).f32) as model:
        expected = model.logits(PROMPT)
    monkeypatch.setattr(Moe, "outputs", exports.unrounded_outputs)
    with exports.load_exactly(
        exact(name).container, tmp_path / "x", target, "hot", monkeypatch, expert_slots=5
    ) as model:
        assert tiny.error(exports.forced_logits(model), expected) < 1e-4
        assert 0 < model.stats.device_hits < model.stats.hits + model.stats.misses


def test_hooks_reach_the_experts_on_the_device(exact, tmp_path, monkeypatch):
    def run(model):
        with (
            lab.hook(model, "layers.4.routing_weights", lambda weights, _: weights - 0.6),
            lab.hook(model, "layers.2.chosen", lambda chosen, _: np.tile(chosen, 2)),
        ):
            return model.logits(PROMPT[:20]), lab.activations(model, PROMPT[:20], "layers.3.expert_outputs")

    made = exact("laguna-s", "f32")
    with laguna_lab.load(made.f32) as model:
        logits, seen = run(model)
    with exports.load_exactly(made.container, tmp_path / "x", "cpu", "hot", monkeypatch) as model:
        our_logits, our_seen = run(model)
    assert tiny.error(our_logits, logits) < 1e-4
    assert tiny.error(*(each["layers.3.expert_outputs"] for each in (our_seen, seen))) < 1e-4


def test_a_routing_hook_drops_experts_on_the_device_too(exact, tmp_path, monkeypatch):
    def drop_the_odd(route):
        route.weights[route.chosen % 2 == 1] = 0

    made = exact("laguna-s", "f32")
    with laguna_lab.load(made.f32, hook=drop_the_odd) as model:
        expected = exports.forced_logits(model)
    with exports.load_exactly(made.container, tmp_path / "x", "cpu", "hot", monkeypatch, hook=drop_the_odd) as model:
        assert tiny.error(exports.forced_logits(model), expected) < 1e-4
        assert model.stats.device_hits > 0
        assert not model.cache.uses[:, 1::2].any()


def test_the_cpu_computes_while_the_device_does(hot, monkeypatch):
    meeting, on_device, on_host = threading.Barrier(2, timeout=20), HotExperts.__call__, Moe.outputs

    def meet_on_device(*arguments):
        meeting.wait()
        return on_device(*arguments)

    def meet_on_host(moe, x, chosen, *others):
        if any((moe.layer, expert) in HOT for expert in chosen.ravel().tolist()):
            meeting.wait()
        return on_host(moe, x, chosen, *others)

    with laguna_lab.load(hot) as model:
        expected = model.logits(PROMPT[:9])
        monkeypatch.setattr(HotExperts, "__call__", meet_on_device)
        monkeypatch.setattr(Moe, "outputs", meet_on_host)
        assert (model.logits(PROMPT[:9]) == expected).all()


def test_a_fault_of_the_device_leaves_the_model_usable(hot, monkeypatch):
    def fail(*_):
        raise LagunaError("cpu:0 ran out of memory")

    with laguna_lab.load(hot, expert_slots=3) as model:
        expected = model.logits(PROMPT[:9])
        with monkeypatch.context() as patch:
            patch.setattr(HotExperts, "__call__", fail)
            with pytest.raises(LagunaError, match="out of memory"):
                model.logits(PROMPT[:9])
        assert (model.logits(PROMPT[:9]) == expected).all()


def test_a_hot_expert_is_never_read_and_takes_no_slot(hot):
    for _ in range(2):  # the second time, the usage profile warms the cache
        with laguna_lab.load(hot) as model:
            model.cache.read_all_if_they_fit()
            tiny.forced_logits(model)
            assert model.expert_slots == len(model.cache.cached()) == 48 - len(HOT)
            assert not model.cache.cached() & set(HOT)
            assert model.stats.bytes_read == (48 - len(HOT)) * model.cache.expert_bytes[1]
            assert model.stats.misses == 0
    with laguna_lab.load(hot, pin=6) as model:
        model.cache.retune(6, model.cache.policy)
        assert model.engine.cache.index.pinned == model.cache.cached()
        model.engine.cache.resize(0)
        assert model.cache.cached_mask().sum() == len(HOT)


@pytest.mark.parametrize("count", [0, 48])
def test_none_and_all(container, tmp_path, count):
    folder = laguna_export.export(container(), tmp_path / "x", experts="hot", device_experts=count)
    with laguna_lab.load(folder) as model, lab.record(model) as recording:
        tiny.forced_logits(model)
        assert (model.expert_slots, model.stats.bytes_read > 0) == (48 - count, not count)
    assert (recording.trace["outcomes"] == ON_DEVICE).mean() == count / 48
    assert lab.simulate(recording.trace, "due", prefetch=True).hits == model.stats.hits
    with closing(Host(str(folder), {"expert_slots": 10})) as app:
        app.switch(app.first).join()
        assert app.model.expert_slots == min(10, 48 - count)


def test_a_trace_knows_the_device_and_replays_to_the_same_counts(hot, tmp_path):
    with laguna_lab.load(hot, expert_slots=9, profile=False) as model, lab.record(model) as recording:
        tiny.forced_logits(model)
    lab.write_trace(recording.trace, tmp_path / "t")
    trace, stats = lab.read_trace(tmp_path / "t"), model.stats
    picks = zip(trace.of_picks("layer").tolist(), trace["experts"].tolist(), strict=True)
    assert (trace["outcomes"] == ON_DEVICE).tolist() == [key in HOT for key in picks]
    replay = lab.simulate(trace, "due", prefetch=True)
    assert (replay.hits, replay.misses, replay.prefetch_hits) == (stats.hits, stats.misses, stats.prefetch_hits)
    assert lab.simulate(trace, "belady", 9).hits >= lab.simulate(trace, "lru", 9).hits > stats.device_hits


def test_the_map_shows_the_device(hot):
    with laguna_lab.load(hot, profile=False) as model:
        (view := live.LiveView()).start(model)
    frame = json.loads(view.look()[1])
    states = np.frombuffer(base64.b64decode(frame["cells"]), np.uint8).reshape(4, 12) // live.LEVELS
    assert [(row + 1, expert) for row, expert in np.argwhere(states == live.ON_DEVICE).tolist()] == list(HOT)
    assert (frame["onDevice"], frame["cached"], frame["experts"]) == (len(HOT), 0, 48 - len(HOT))


def test_the_check_finds_one_wrong_expert(container, hot, tmp_path, monkeypatch):
    assert {row["graph"]: row["passed"] for row in laguna_export.check(hot, tokens=9)[-3:]} == dict.fromkeys(
        ("hot-002", "hot-003", "hot-004"), True
    )
    mixture = graph_experts.mixture

    def wrong(graph, tensors, spec, experts, *rest):
        return mixture(graph, tensors, spec, [0 if tensors.layer == 2 and e == 7 else e for e in experts], *rest)

    monkeypatch.setattr("laguna_export.graphs.mixture", wrong)
    rows = {row["graph"]: row for row in laguna_export.check(exports.export(container(), tmp_path / "x"), tokens=9)}
    assert [rows[f"hot-00{layer}"]["passed"] for layer in (2, 3, 4)] == [False, True, True]


def test_the_ranking_is_even_then_by_the_profile_or_a_trace(container, recorded, tmp_path, caplog):
    def chosen(name, **options):
        caplog.clear()
        return Export.read(
            laguna_export.export(container(), tmp_path / name, "cpu", "hot", device_experts=8, **options)
        ).hot

    def assert_most_used(keys, uses):
        rest = uses.copy()
        rest[tuple(np.transpose(keys))] = 0
        assert min(uses[key] for key in keys) >= rest.max()
        assert f"they serve {1 - rest.sum() / uses.sum():.0%} of all uses" in caplog.text

    assert chosen("even") == tuple((layer, expert) for layer in (1, 2, 3, 4) for expert in (0, 1))
    assert "no usage profile yet, so they are taken evenly" in caplog.text
    with laguna_lab.load(container()) as model:
        tiny.forced_logits(model)
    assert_most_used(chosen("profile"), model.cache.uses)
    assert_most_used(chosen("trace", trace=recorded), recorded.uses())
    lab.write_trace(recorded, tmp_path / "t.csv")
    assert chosen("csv", trace=tmp_path / "t.csv") == chosen("trace", trace=recorded)


def test_by_default_it_holds_what_the_vram_does(container, tmp_path, monkeypatch, cli):
    ten = Needs(Manifest.read(container()), TARGETS["cuda"], "hot", tuple((1 + n % 4, n // 4) for n in range(10)))
    vram = DRIVER_BYTES + ten.total(512) + 100  # bytes
    flags = "--target", "cuda", "--vram", vram, "--context", 512
    assert cli(container(), tmp_path / "a", "--experts", "hot", *flags, main=export_cli.main)[0] == 0
    exports.two_devices(monkeypatch, vram)
    laguna_export.export(container(), tmp_path / "b", "cuda", "hot", context=512)
    assert len(Export.read(tmp_path / "a").hot) == len(Export.read(tmp_path / "b").hot) == 10
    monkeypatch.setattr("laguna_lab.apps.cli.plan.plan_report", lambda *_, **__: {})
    planned = json.loads(cli("plan", container(), *flags, "--json")[1])["onnx"]
    assert planned["placements"][2]["device_experts"] == 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no memory of its own to fill"),
        ({"target": "cuda"}, "Install the cuda extra.*For another machine, give --vram"),
        ({"target": "rocm", "device_experts": 1}, "needs --experts host"),
        ({"target": "webgpu", "vram": "0.5GB"}, "leaves no room for an expert"),
        ({"device_experts": 49}, "device_experts must be .* 0 to 48"),
        ({"device_experts": 1, "vram": "8GB"}, "Not both"),
        ({"device_experts": 1, "trace": "granite-test"}, "of another model: it has 24 layers of 32 experts"),
        ({"device_experts": 1, "experts": "host"}, "choose the experts of --experts hot"),
    ],
)
def test_mistakes_are_named_and_write_nothing(container, tmp_path, options, message):
    with pytest.raises(LagunaError, match=message):
        laguna_export.export(container(), tmp_path / "x", **{"experts": "hot", **options})
    assert not (tmp_path / "x").exists()


def test_the_list_of_hot_experts_is_checked(hot, tmp_path):
    fields = json.loads((hot / "export.json").read_text())
    copy = shutil.copytree(hot, tmp_path / "x")
    for wrong in (
        [[], [], [12], [], []],
        [[0], [], [], [], []],
        [[], [3, 3], [], [], []],
        [[]],
        None,
        [[], "a", [], [], []],
    ):
        write_manifest(copy / "export.json", fields | {"hot": wrong})
        with pytest.raises(LagunaError, match=r"export.json is damaged \("):
            laguna_lab.load(copy)
