"""The worker threads: they share a launch, overlap a graph's steps with Python, and survive errors and Ctrl-C."""

import contextlib
import itertools
import sys
import time

import numpy as np
import pytest

from laguna_lab.kernels.jit import using_threads
from laguna_lab.kernels.runtime import graph, workers
from laguna_lab.kernels.runtime.steps import step


@step
def count_up(task, tasks, counts):
    if counts[task] < 0:
        raise ValueError("A count is negative.")
    counts[task] += 1


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def overlapping(counts, function):
    """A graph that counts up before `function`, twice beside it, and once after the next pause."""

    def forward():
        count_up(len(counts), counts)
        graph.host(function, overlap=True)
        count_up(len(counts), counts)
        count_up(len(counts), counts)
        graph.host(lambda: None)
        count_up(len(counts), counts)

    recorded = graph.Graph([])
    recorded.record(forward)
    recorded.compile()
    return recorded


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_each_task_of_many_launches_runs_once(threads):
    counts = np.zeros(7, np.int64)
    with using_threads(threads):
        recorded = overlapping(counts, lambda: None)
        for _ in range(3000):
            count_up(7, counts)
            recorded.run()
    assert counts.tolist() == [15000] * 7


def test_a_sleeping_worker_is_woken_and_computes_up_to_the_next_pause_while_python_waits():
    counts, seen = np.zeros(4, np.int64), []

    def waits():
        wait_until(lambda: counts.min() >= 3)
        wait_until(lambda: workers._board[workers.SLEEPERS])
        seen.append(counts.tolist())

    with using_threads(2):
        count_up(4, np.zeros(4, np.int64))
        wait_until(lambda: workers._board[workers.SLEEPERS])
        overlapping(counts, waits).run()
    assert (seen, counts.tolist()) == ([[3] * 4], [4] * 4)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_launch_from_the_overlapped_call_follows_the_overlapped_steps(threads):
    counts, seen = np.zeros(4, np.int64), []
    with using_threads(threads):
        overlapping(counts, lambda: (count_up(4, counts), seen.append(counts.tolist()))).run()
    assert (seen, counts.tolist()) == ([[4] * 4], [5] * 4)


def test_an_error_in_an_overlapped_step_is_raised_and_the_graph_runs_again():
    counts, spoil = np.zeros(4, np.int64), [True]
    with using_threads(1):  # so the steps run after the call
        recorded = overlapping(counts, lambda: spoil and counts.fill(-spoil.pop()))
        with pytest.raises(ValueError, match="negative"):
            recorded.run()
        counts[:] = 0
        recorded.run()
    assert counts.tolist() == [4] * 4


def test_after_ctrl_c_at_any_line_the_graph_runs_whole():
    def trace(frame, event, arg):
        if event == "line" and frame.f_code.co_filename in (graph.__file__, workers.__file__) and next(lines) == fatal:
            raise KeyboardInterrupt
        return trace

    counts = np.zeros(4, np.int64)
    with using_threads(2):
        (recorded := overlapping(counts, lambda: None)).run()
        for fatal in itertools.count():
            lines = itertools.count()
            sys.settrace(trace)
            with contextlib.suppress(KeyboardInterrupt):
                recorded.run()
            sys.settrace(None)
            count_up(4, np.zeros(4, np.int64))  # this finishes any steps that were left to the workers
            before = counts.copy()
            recorded.run()
            assert (counts - before).tolist() == [4] * 4
            if next(lines) <= fatal:
                break
    assert fatal > 10
