"""Decode by a recorded graph is decode by Python: the same bits, the same books, and work for every thread."""

import contextlib
import itertools
import logging
import sys
import weakref

import numpy as np
import pytest

import laguna_lab
from laguna_lab.experts.policies import Due
from laguna_lab.experts.prefetch import Payoff
from laguna_lab.kernels.jit import Launch, using_threads
from laguna_lab.kernels.ops import pointwise
from laguna_lab.kernels.runtime import graph, steps
from laguna_lab.model import attention, decoder, moe, replay
from laguna_lab.weights.checkpoints.shapes import shape_spec
from laguna_lab.weights.container.precision import AS_FOUND
from laguna_lab.weights.container.synth import synthesize
from .marks import thorough
from .tiny import PROMPT, forced_logits


@pytest.fixture
def calls(monkeypatch):
    """How often Python has run a layer, and how often a graph has paused."""
    counts = {"layers": 0, "detours": 0}

    def counting(owner, method, name):
        def counted(*arguments, original=getattr(owner, method)):  # noqa: B008
            counts[name] += 1
            return original(*arguments)

        monkeypatch.setattr(owner, method, counted)

    counting(decoder.Layer, "__call__", "layers")
    counting(replay.Detour, "take", "detours")
    return counts


@pytest.mark.parametrize(
    "which",
    [
        ("laguna-odd-sizes", "f32", "f32"),
        *zip(["laguna-s", "granite", "olmoe", "llama", "gemma2", "qwen3.5-moe", "glm"]),
    ],
)
@pytest.mark.parametrize("least", [1, 1 << 30], ids=["many tasks", "one task"])
def test_decode_runs_without_python_and_gives_the_bits_of_prefill(container, calls, monkeypatch, which, least):
    monkeypatch.setattr(steps, "LEAST_IN_GRAPH", least)
    with laguna_lab.load(container(*which), profile=False) as model:
        model.cache.read_all_if_they_fit()
        decoded = forced_logits(model, 3, 300)  # the state grows on the way, and attention passes a segment's end
        assert calls == {"layers": 3 * len(model.spec.layers), "detours": 0}  # the prompt, and two recordings
        assert decoded == model.logits(PROMPT[:300])[2:].tobytes()


class Listening(Due):
    """Its `requested` is its own, so it must be told of every request."""

    def requested(self, request):
        super().requested(request)
        self.slow[request.layer, request.experts[0]] += 0.1


@pytest.mark.parametrize("policy", ["due", *thorough(["lru", Listening])])
@pytest.mark.parametrize(
    ("slots", "prefetch", "bias"), [(40, True, 0), (40, False, 0), (14, "always", 0), (None, True, 0), (30, True, 0.3)]
)
def test_the_books_are_those_of_python(container, calls, monkeypatch, policy, slots, prefetch, bias):
    monkeypatch.setattr(Payoff, "TRIAL", 3)  # so that lookahead pauses and resumes several times
    monkeypatch.setattr(Payoff, "PAUSE", 9)

    def books():
        with laguna_lab.load(
            container(), expert_slots=slots, policy=policy, prefetch=prefetch, route_bias=bias, profile=False
        ) as model:
            logits, index = forced_logits(model, 3, 90), model.engine.cache.index
            arrays = index.routing_ema, index.policy.scores(), model.engine.profile.uses
            return logits, index.counts, index.cached, model.stats.decode_memory_bytes, [a.tobytes() for a in arrays]

    replayed = books()
    assert 0 < calls["detours"] <= 4 * 87 - (prefetch != "always")
    monkeypatch.setattr(replay.Replays, "of", lambda *_: None)
    assert replayed == books()


def doubled_in_place(heads, gate):
    heads *= 2
    return pointwise.times(heads, gate)


@pytest.mark.parametrize(
    ("owner", "name", "edit"),
    [
        (attention, "softplus", lambda x: np.logaddexp(0, 2 * x)),
        (attention, "times", doubled_in_place),
        (moe, "swiglu", lambda x: x[:, ::2].copy()),
        (decoder, "add", lambda x, y, scale: x + 2 * y),
    ],
)
def test_numpy_in_a_layer_is_run_for_every_token_even_if_it_comes_later(
    container, monkeypatch, caplog, owner, name, edit
):
    with laguna_lab.load(container(), profile=False) as model, caplog.at_level(logging.INFO, replay.__name__):
        before = forced_logits(model, 3, 12)
        monkeypatch.setattr(owner, name, edit)
        model.forget()
        assert before != forced_logits(model, 3, 12) == model.logits(PROMPT[:12])[2:].tobytes()
    assert caplog.text.count("cannot be recorded") == 1


def test_a_graph_keeps_no_state_alive_and_only_one_is_kept(container):
    with laguna_lab.load(container(), profile=False) as model:
        for prompt in PROMPT[:100], PROMPT[200:300]:
            list(model.generate(prompt, max_tokens=3, stop_ids=[]))
        states = [prefix.state for prefix in model.engine.scheduler.prefixes.kept]
        (state,) = [each for each in states if each.replay]
        keys = weakref.ref(state.layers[0].arrays[0])
        state.resize(2 * state.kv_capacity)
        assert (len(states), keys()) == (2, None)


def test_a_graph_uses_its_memory_again_and_can_be_run_again():
    recorded, ones = graph.Graph(), np.ones((1, 64), np.float32)
    x, addresses = recorded.placeholder((1, 64)), set()

    def add_fifty(y):
        for _ in range(50):
            addresses.add((y := pointwise.add(y, ones)).array.ctypes.data)
        return y

    with using_threads(1):
        y = recorded.record(add_fifty, x)
    for start in (0, 7):
        x.array[:] = start
        assert recorded.run(0, recorded.steps) == 50
        assert (y.array == start + 50).all()
    assert len(addresses) == 2


def test_ctrl_c_at_any_line_of_a_recording_ends_it():
    ones = np.ones((1, 64), np.float32)

    def trace(frame, event, arg):
        if event == "line" and frame.f_code.co_filename == graph.__file__ and next(lines) == fatal:
            raise KeyboardInterrupt
        return trace

    with using_threads(1):
        pointwise.add(ones, ones)  # so that compiling is not traced
        for fatal in itertools.count():
            recorded, lines = graph.Graph(), itertools.count()
            sys.settrace(trace)
            with contextlib.suppress(KeyboardInterrupt):
                recorded.record(pointwise.add, ones, ones)
            sys.settrace(None)
            assert (pointwise.add(ones, ones) == 2).all()
            if next(lines) <= fatal:
                break
    assert fatal > 10


@pytest.mark.thorough
def test_every_large_step_of_a_laguna_token_has_work_for_sixteen_threads(tmp_path, monkeypatch):
    synthesize(shape_spec("laguna-xs", 2), "laguna-xs", [tmp_path / "xs"], AS_FOUND, 0)
    call, record, recorded = steps.Step.__call__, replay.Replay.__init__, []

    def noting(step, tasks, *arguments):
        if graph.RECORDING.get():
            rows = arguments[-1] if step.kernel.__qualname__ == "_multiply" else None
            recorded.append((step.kernel.__qualname__, rows, tasks))
        call(step, tasks, *arguments)

    def for_sixteen(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(Launch, "workers", 16)
            record(*arguments)

    monkeypatch.setattr(steps.Step, "__call__", noting)
    monkeypatch.setattr(replay.Replay, "__init__", for_sixteen)
    with laguna_lab.load(tmp_path / "xs", profile=False) as model:
        assert forced_logits(model, 298, 300) == model.logits(PROMPT[:300])[297:].tobytes()
    large = [tasks for name, rows, tasks in recorded if name == "_attend" or (rows or 0) >= 256]
    assert len(large) == 5 + 8 + 1  # the dense layer, the one with experts, and the head
    assert min(large) >= 16
