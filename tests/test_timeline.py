"""A timeline keeps to Chrome's Trace Event Format, agrees with the model's own counters, and changes nothing."""

import errno
import gzip
import json
import os
import time
import tracemalloc
from bisect import bisect_left
from collections import Counter, defaultdict
from functools import partial

import numpy as np
import pytest

import laguna_lab
from laguna_lab import LagunaError, lab
from laguna_lab.kernels.runtime.clock import note_time
from laguna_lab.kernels.runtime.graph import Graph
from laguna_lab.lab import timelines
from laguna_lab.lab.trace import LAYER, STALL
from laguna_lab.model import layer
from laguna_lab.model.fetch import Fetch
from laguna_lab.weights.container.expert_files import ExpertFiles
from . import exports
from .tiny import PROMPT, forced_logits

# The fields of each type of event, beside name, ph, pid and tid.
FIELDS = {
    "X": {"cat": str, "ts": int, "dur": int, "args": dict},
    "s": {"cat": str, "ts": int, "id": int},
    "f": {"cat": str, "ts": int, "id": int, "bp": str},
    "i": {"cat": str, "ts": int, "s": str},
    "M": {"args": dict},
}
PASSES = "prefill", "decode", "mixed", "draft"


class Opened:
    """A timeline, read as a viewer reads it. Opening fails if it breaks a rule of the format."""

    def __init__(self, path):
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            whole = json.load(file)
        self.about, self.events = whole["otherData"], whole["traceEvents"]
        for event in self.events:
            wanted = {"name": str, "ph": str, "pid": int, "tid": int} | FIELDS[event["ph"]]
            assert {name: type(value) for name, value in event.items()} == wanted
            assert min(event.get("ts", 0), event.get("dur", 0)) >= 0
        self.tracks = {each["tid"]: each["args"]["name"] for each in self.events if each["name"] == "thread_name"}
        self.slices, self.arrows, stacks, tails = [], [], defaultdict(list), {}
        for event in sorted((each for each in self.events if "ts" in each), key=lambda each: each["ts"]):  # stable
            assert event["tid"] in self.tracks
            stack = stacks[event["tid"]]
            while stack and stack[-1]["end"] <= event["ts"]:
                stack.pop()
            if event["ph"] == "X":
                event |= event["args"] | {"end": event["ts"] + event["dur"], "parent": stack[-1] if stack else None}
                assert not stack or event["end"] <= stack[-1]["end"], "slices must nest"
                stack.append(event)
                self.slices.append(event)
            elif event["ph"] == "s":
                assert event["id"] not in tails
                tails[event["id"]] = stack[-1]
            elif event["ph"] == "f":
                assert event["bp"] == "e"  # or it would point at the next slice
                self.arrows.append((tails.pop(event["id"]), stack[-1]))
        assert not tails

    def of(self, *kinds):
        return [each for each in self.slices if each["cat"] in kinds]

    def parts(self, work):
        return [each["name"] for each in self.slices if each["parent"] is work]

    @property
    def reads(self):
        return [each for each in self.slices if self.tracks[each["tid"]].startswith("reader")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.json"


@pytest.fixture
def streaming(container):
    with laguna_lab.load(container(), expert_slots=20, prefetch="always", profile=False) as model:
        yield model


def delay_reads(monkeypatch, seconds):
    """Before `load`. seconds(key) may raise."""
    read = ExpertFiles.read
    monkeypatch.setattr(ExpertFiles, "read", lambda self, key, slot: (time.sleep(seconds(key)), read(self, key, slot)))


def test_a_step_reads_pythons_clock_and_stays_within_its_log():
    memory, graph = np.zeros((4, 3), np.int64), Graph([])
    graph.record(note_time, 1, memory[:3], 5, 6)
    graph.compile()
    times = []
    for _ in range(3):
        times.append(time.perf_counter_ns())
        graph.run()
    assert times[0] <= memory[1, 2] <= times[1] <= memory[2, 2] <= times[2]
    assert memory[:, :2].tolist() == [[2, 0], [5, 6], [5, 6], [0, 0]]


def test_a_whole_run_agrees_with_the_models_counters(streaming, path):
    with lab.timeline(streaming, path):
        forced_logits(streaming, 30, 400)
        streaming.engine.cache.reader.settle()  # a wasted prefetch may still be running
    opened, stats = Opened(path), streaming.stats
    assert (opened.about["model"], opened.about["version"]) == (streaming.name, 1)
    assert [each["position"] for each in opened.of("decode")] == list(range(30, 400))
    layers = [[f"mixer L{n}", f"experts L{n}" if n else "mlp L0"] for n in range(5)]
    assert [opened.parts(each) for each in opened.of("prefill")] == [*layers[:4], [*layers[4], "head"]]
    assert {each["positions"] for each in opened.of("prefill")} == {"0-29"}
    for each in opened.of("decode")[::37]:
        assert opened.parts(each) == [*(name for names in layers for name in names), "head"]

    kinds = Counter(each["cat"] for each in opened.reads)
    assert len(opened.reads) > 2048
    assert sum(each["bytes"] for each in opened.reads) == stats.bytes_read
    assert kinds["prefetch"] == stats.prefetch_hits > 0
    assert kinds["miss"] + kinds["read-ahead"] + kinds["prefetch"] == stats.misses
    assert kinds["read-ahead"] > 0
    assert kinds["wasted prefetch"] <= stats.wasted_guesses  # the others were cancelled before they began
    stalls = opened.of("stall")
    assert sum(each["dur"] for each in stalls) == pytest.approx(stats.stall_seconds * 1e6, abs=len(stalls))
    assert 0.5 < sum(each["dur"] for each in opened.of("decode")) / 1e6 / stats.decode_seconds < 1.01

    passes = opened.of(*PASSES)
    starts = [each["ts"] for each in passes]
    for miss in opened.of("miss"):  # its token is that of the pass that it lies in
        around = passes[bisect_left(starts, miss["ts"]) - 1]
        assert around["args"].items() <= miss["args"].items()


def test_it_says_which_layer_waited_for_which_expert(container, monkeypatch, path):
    with laguna_lab.load(container(), profile=False) as model:
        chosen = lab.activations(model, PROMPT[:12], "layers.3.chosen")["layers.3.chosen"].tolist()
    position, expert = next((t, e) for t in range(2, 12) for e in chosen[t] if e not in np.ravel(chosen[:t]))
    delay_reads(monkeypatch, lambda key: 0.2 * (key == (3, expert)))
    with laguna_lab.load(container(), prefetch=False, profile=False) as model, lab.timeline(model, path):
        forced_logits(model, 2, 12)
    opened = Opened(path)
    read, stall = max(opened.arrows, key=lambda ends: ends[1]["dur"])
    assert stall["dur"] > 100_000
    assert (stall["name"], stall["position"], stall["for"]) == (f"stall L3 E{expert}", position, "miss")
    assert (stall["parent"]["name"], stall["parent"]["parent"]["position"]) == ("experts L3", position)
    assert (read["name"], read["position"]) == (f"miss L3 E{expert}", position)
    assert all(read["read"] == stall["read"] and stall["cat"] == "stall" for read, stall in opened.arrows)


def test_wasted_failed_and_warming_reads(container, monkeypatch, path):
    class Wrong(lab.Lookahead):
        def guess(self, layer, candidates, cached):
            return [((layer, expert), 1.0) for expert in (0, 1, 2)]

    def seconds(key):
        if key == (2, 1) and not failed:
            failed.append(key)
            raise LagunaError("The disk failed once.")
        return 0.001

    failed = []
    delay_reads(monkeypatch, seconds)
    with laguna_lab.load(container(), expert_slots=20, prefetch=Wrong, profile=False) as model:
        with lab.timeline(model, path):
            model.cache.restart([(1, 7), (2, 1)], np.zeros(model.cache.shape))
            model.cache.restart([(1, 7)], np.zeros(model.cache.shape))
            forced_logits(model, 1, 12)
        opened = Opened(path)
    assert [each["name"] for each in opened.of("warming")] == ["warming L1 E7"]
    assert [(each["name"], each["bytes"]) for each in opened.of("failed warming")] == [("failed warming L2 E1", 0)]
    assert "position" not in opened.of("warming")[0]
    assert opened.of("wasted prefetch")
    assert {each["expert"] for each in opened.of("prefetch", "wasted prefetch")} <= {0, 1, 2}


def test_it_changes_no_bit_and_no_count(container, path):
    def run(block):
        with laguna_lab.load(container(), expert_slots=20, profile=False) as model, block(model):
            logits, stats = forced_logits(model), model.stats
        return logits, stats.hits, stats.misses, stats.prefetch_hits, stats.wasted_guesses

    assert run(lambda model: lab.timeline(model, path)) == run(lambda model: model)


def test_decode_is_timed_without_python_and_has_no_such_step_otherwise(model, monkeypatch, path):
    def counted(original):
        return lambda *arguments: (calls.append(original.__name__), original(*arguments))[1]

    def timed_steps():
        graph = list(model.engine.scheduler.backend.graphs._recorded.values())[-1][1]  # the one that ran last
        return sum(step is note_time for step, _, _ in graph.steps)

    calls = []
    model.cache.read_all_if_they_fit()
    with lab.timeline(model, path):
        steps = model.forced_logits(PROMPT[:3], PROMPT[3:20])
        next(steps), next(steps)
        monkeypatch.setattr(layer.Layer, "__call__", counted(layer.Layer.__call__))
        monkeypatch.setattr(Fetch, "_start_reads", counted(Fetch._start_reads))
        list(steps)
        assert (calls, timed_steps()) == ([], 12)
    monkeypatch.undo()
    forced_logits(model, 3, 20)
    assert timed_steps() == 0
    assert len(Opened(path).of("mixer")) == 5 * 18


def test_batches_and_a_prefill_between_decodes(streaming, path):
    prompts, scheduler = (PROMPT[:5], PROMPT[9:400], PROMPT[7:20]), streaming.engine.scheduler
    sequences = [streaming.sequence(prompt, {"max_tokens": 20, "stop_ids": []}) for prompt in prompts]
    with lab.timeline(streaming, path):
        while not sequences[0].outbox:
            streaming.probes.while_quiet(partial(scheduler.step, sequences[:1], []))
        for step in range(12):
            scheduler._long_lead = (-1) ** step  # the lanes take turns, however long each takes
            streaming.probes.while_quiet(partial(scheduler.step, sequences, []))
    passes = Opened(path).of(*PASSES)
    assert all(each["parent"] is None for each in passes)
    turns = [("mixed", "5, 0-12"), ("prefill", "0-390")] * 5
    assert [(each["cat"], each["positions"]) for each in passes[5:16]] == [*turns, ("decode", "6, 13")]


def test_drafts_go_on_and_have_the_mtp_layer(path):
    with laguna_lab.load("nano-mtp", profile=False) as model, lab.timeline(model, path):
        list(model.generate("def f(", max_tokens=12, mtp_tokens=2, speculate="mtp", temperature=0, stop_ids=[]))
        stats, number = model.stats, len(model.spec.layers)
    opened = Opened(path)
    assert opened.parts(opened.of("draft")[0]) == [f"mixer L{number}", f"experts L{number}", "head"] * 2
    assert len(opened.of("decode")) == stats.decode_tokens - stats.accepted_tokens
    assert opened.of("decode")[0]["positions"] == f"{stats.prefill_tokens}-{stats.prefill_tokens + 2}"


def test_a_dense_model_compressed(container, tmp_path):
    with laguna_lab.load(container("llama")) as model, lab.timeline(model, tmp_path / "run.json.gz") as timeline:
        timeline.label('"quoted"')
        forced_logits(model, 3, 5)
    opened = Opened(tmp_path / "run.json.gz")
    assert {each["cat"] for each in opened.slices} == {"prefill", "decode", "mixer", "mlp", "head"}
    assert [each["name"] for each in opened.events if each["ph"] == "i"] == ['"quoted"']


@pytest.mark.thorough
@pytest.mark.parametrize("place", ["device", "host"])
def test_an_export(exact, tmp_path, monkeypatch, path, place):
    with exports.load_exactly(exact("laguna-s").container, tmp_path / "x", "cpu", place, monkeypatch) as model:
        with lab.timeline(model, path):
            forced_logits(model, 3, 5)
        opened = Opened(path)
    parts = [f"{part} L{n}" for n in range(1, 5) for part in ("onnx", "experts")]
    parts = ["onnx L0", *parts[1:]] if place == "host" else ["onnx L0"]  # joined graphs are named by their first layer
    assert opened.parts(opened.of("decode")[0]) == [*parts, "head"]
    assert bool(opened.reads) == (place == "host")


def test_a_trace_has_the_same_times(streaming, path):
    with lab.timeline(streaming, path), lab.record(streaming) as recording:
        forced_logits(streaming, 3, 20)
    opened, (kind, began, ended) = Opened(path), recording.trace["timeline"].T
    stalls, layers = [each["dur"] for each in opened.of("stall")], [each["ts"] for each in opened.of("experts")]
    np.testing.assert_allclose((ended - began)[kind == STALL] * 1e6, stalls, atol=1)
    np.testing.assert_allclose(np.diff(began[kind == LAYER]) * 1e6, np.diff(layers), atol=1)


def test_ctrl_c_leaves_a_valid_file(streaming, path):
    def interrupt(value, where):
        if where.start == 7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), lab.timeline(streaming, path), lab.hook(streaming, "layers.2.q", interrupt):
        forced_logits(streaming, 3, 20)
    opened = Opened(path)
    last = opened.of("decode")[-1]
    assert (last["position"], opened.parts(last)[-1]) == (7, "mixer L2")
    assert not streaming.engine.probes.timing.timers


def test_a_bad_path_is_refused_before_the_run(model, tmp_path, cli):
    for path in tmp_path, tmp_path / "absent" / "run.json", tmp_path / ("long" * 100), os.devnull:
        with pytest.raises(LagunaError, match=r"folder|Cannot write|ordinary"), lab.timeline(model, path):
            pytest.fail("The block ran.")
    assert "is a folder" in cli("bench", "no-such-model", "--timeline", tmp_path)[2]


def test_a_full_disk_does_not_stop_the_run_and_keeps_the_old_file(streaming, expected, monkeypatch, path):
    def refuse(data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def run():
        with lab.timeline(streaming, path) as timeline:
            timeline._file.write = refuse
            assert forced_logits(streaming) == expected
            assert timeline._error  # the disk was full during the run

    monkeypatch.setattr(timelines, "BATCH", 8)
    path.write_text("old")
    with pytest.raises(LagunaError, match=r"Cannot write .*No space"):
        run()
    assert path.read_text() == "old"


def test_memory_does_not_grow_with_the_run(model, monkeypatch, path):
    monkeypatch.setattr(timelines, "BATCH", 8)
    model.cache.read_all_if_they_fit()
    with lab.timeline(model, path):
        steps = model.forced_logits(PROMPT[:3], PROMPT[3:250])
        next(steps), next(steps)
        tracemalloc.start()
        try:
            for _ in steps:
                pass
            kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*tim[ei]*.py")])
        finally:
            tracemalloc.stop()
    assert sum(each.size for each in kept.traces) < 30_000  # all events would take 100 kB
    assert len(Opened(path).of("decode")) == 247


def test_bench(cli, container, path):
    sizes = "--prompt-tokens", 8, "--new-tokens", 4, "--follow-up-tokens", 2, "--expert-slots", 20
    code, out, _ = cli("bench", container(), *sizes, "--timeline", path, "--json")
    opened = Opened(path)
    labels = {each["name"]: each["ts"] for each in opened.events if each["ph"] == "i"}
    assert (code, list(labels)) == (0, ["warm-up", "measured", "follow-up"])
    measured = [each for each in opened.slices if labels["measured"] <= each["ts"] < labels["follow-up"]]
    assert [each["position"] for each in measured if each["cat"] == "decode"] == [8, 9, 10, 11]
    assert sum(each["cat"] in ("miss", "prefetch", "read-ahead") for each in measured) == json.loads(out)["misses"]
