"""How the kernels of a forward pass are declared and called. As on a GPU, a step is written for a single task.

    @step
    def double(task, tasks, x):
        for t in share(len(x), task, tasks):
            ...

    double(8, x)    # as eight tasks, on all threads

A task writes only outputs of its own, so no bit depends on how many tasks there are, or on which thread runs which.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from laguna_lab.kernels.compiler import Helper
from laguna_lab.kernels.jit import LAUNCH_LOCK, Launch, inline, kernel
from .arguments import row_writer
from .placeholders import RECORDING
from .tasks import DONE, TAKEN, TASKS, WORDS, raise_if_failed, run_task
from .workers import run_steps

TASKS_PER_THREAD = 4  # so that a faster core can take more of them
# The fewest values that are worth a task: in a graph, where the threads are waiting, and where they have to be woken.
LEAST_IN_GRAPH, LEAST_ALONE = 1 << 11, 1 << 15


class Step:
    """A function of (task, tasks, *arguments), which Python calls with (tasks, *arguments).

    The call runs all the tasks or, while a graph is recorded, adds the step to that graph.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        write_row = row_writer(Helper(function, allocates=True))

        def bind(row: np.ndarray, tasks: int, run: bool, arguments: tuple) -> None:
            write_row(row, arguments)
            row[0, TASKS], row[0, TAKEN], row[0, DONE] = tasks, 0, 0
            if run:
                raise_if_failed(run_task(row, 0, 0))

        bind.__module__, bind.__qualname__ = function.__module__, function.__qualname__  # its file's name on disk
        self.kernel: Any = kernel(announce=True)(bind)

    def __call__(self, tasks: int, *arguments: Any) -> None:
        if graph := RECORDING.get():
            graph.add(self, tasks, arguments)
            return
        row = np.empty((1, WORDS), np.int64)
        self.kernel(row, tasks, tasks == 1, arguments)
        if tasks > 1:
            with LAUNCH_LOCK:
                run_steps(row, 0, 1, Launch.workers)


step = Step  # as a decorator


def tasks_for(parts: int, values: int) -> int:
    """How many tasks to make of work that has so many separate parts, and so many values in all."""
    worthwhile = values // (LEAST_IN_GRAPH if RECORDING.get() else LEAST_ALONE)
    return min(parts, worthwhile, TASKS_PER_THREAD * Launch.workers) if worthwhile and Launch.workers > 1 else 1


@inline
def share(count: int, task: int, tasks: int) -> range:
    """A task's part of range(count)."""
    return range(count * task // tasks, count * (task + 1) // tasks)
