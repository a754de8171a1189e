"""A graph: the steps that some Python code calls, recorded once and then run many times without that code.

It is what a CUDA graph is to a GPU. A decoded token is some forty small steps in each layer. Between two steps, Python
would find its own code gone from the CPU's cache, while every other core stood idle.

    graph = Graph(arena=[])
    graph.record(forward)   # computes nothing: arrays are placeholders, and each step is noted with its arguments
    graph.compile()         # a table, with a row for each step
    graph.run()             # one launch of the threads, unless `host` pauses it
"""

import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

import numpy as np

from laguna_lab.kernels.jit import Launch
from laguna_lab.system.memory import mapped_zeros
from .placeholders import RECORDING, Placeholder
from .steps import Step, step
from .tasks import TASKS, WORDS
from .workers import finish_steps, run_steps, start_steps

ALWAYS = np.ones(1, np.int64)
CACHE_LINE, ARENA_CHUNK = 64, 1 << 20  # bytes


def host(function: Callable[..., object], *arguments: Any, when: np.ndarray = ALWAYS, overlap: bool = False) -> None:
    """Call function(*arguments) in Python, between two steps, if when[0] is not 0. A graph pauses for the call.

    The function gets real arrays, and gives its results by writing into them. With `overlap`, a graph's steps up to
    the next `host` do not wait for it: the other threads run them meanwhile.
    """
    if graph := RECORDING.get():
        graph.pauses[len(graph.steps)] = partial(function, *_without_placeholders(arguments))
        if overlap:
            graph.overlapped.add(len(graph.steps))
        _pause(1, when)
    elif when[0]:
        function(*arguments)


@step
def _pause(task: int, tasks: int, when: np.ndarray) -> bool:
    return when[0] != 0


def repeatable(function: Callable[[], object]) -> Callable[[], object]:
    """Call `function`, and return a callable that runs its steps again.

    Only the very next `host` may call that, as later steps reuse the scratch memory.
    """
    graph = RECORDING.get()
    first = len(graph.steps) if graph else 0
    function()
    if not graph:
        return function
    owner, end = weakref.proxy(graph), len(graph.steps)  # weakly, as the graph will hold the callable
    return lambda: owner.launch(first, end)


Arena = list[np.ndarray]  # chunks of memory for activations. Graphs that never run at the same time can share one


class Graph:
    """A list of steps, the Python calls between them, and the memory of their arrays."""

    def __init__(self, arena: Arena, dry: bool = False) -> None:
        """A `dry` graph is never run. It only tells which kernels, and which formats' products, some code needs."""
        self.dry, self.formats = dry, set[str]()
        self.steps: list[tuple[Step, int, tuple]] = []  # each with its number of tasks and its arguments
        self.pauses: dict[int, Callable[[], object]] = {}  # by the number of the step that pauses
        self.overlapped: set[int] = set()  # the pauses during which the next steps run
        self.outputs: list[Placeholder] = []
        self._arena, self._used = arena, defaultdict[int, int](int)  # the bytes taken of each chunk
        self._blocks: defaultdict[int, list[list]] = defaultdict(list)  # by size: [memory, its placeholder, weakly]

    def record(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns function(*arguments), whose steps are noted and not run."""
        context = copy_context()  # a context of its own, so that not even Ctrl-C can leave RECORDING set
        context.run(RECORDING.set, self)
        return context.run(function, *arguments)

    def add(self, step: Step, tasks: int, arguments: tuple) -> None:
        self.steps.append((step, tasks, _without_placeholders(arguments)))

    def compile(self) -> None:
        """Write the table: each step's function, and the addresses of its arguments."""
        self._table = mapped_zeros((len(self.steps), WORDS), "i8")  # mapped, so that a row begins on a cache line
        for number, (each, tasks, arguments) in enumerate(self.steps):
            each.kernel(self._table[number : number + 1], tasks, False, arguments)  # False: bind it, and do not run it
        self._workers = Launch.workers if self._table[:, TASKS].max() > 1 else 1
        self._next_pause = dict(itertools.pairwise([*self.pauses, len(self.steps)]))

    def run(self) -> None:
        first, end = 0, len(self.steps)
        while first < end and (paused_at := self.launch(first, end)) < end:
            if paused_at not in self.overlapped:
                self.pauses[paused_at]()
                first = paused_at + 1
                continue
            try:
                start_steps(self._table, paused_at + 1, first := self._next_pause[paused_at], self._workers, self)
                self.pauses[paused_at]()
            finally:
                finish_steps(self._table, first)

    def launch(self, first: int, end: int) -> int:
        """Run these steps. Returns the number of the first that paused, or `end`."""
        return run_steps(self._table, first, end, self._workers)

    def placeholder(self, shape: tuple[int, ...], dtype: Any = np.float32) -> Any:
        """It reuses the memory of a placeholder that Python has dropped, since no later step can read that one."""
        blocks = self._blocks[nbytes := math.prod(shape) * np.dtype(dtype).itemsize]
        block = next((each for each in reversed(blocks) if each[1]() is None), None)
        if block is None:
            blocks.append(block := [self._allocate(nbytes), None])
        block[1] = weakref.ref(placeholder := Placeholder(block[0].view(dtype).reshape(shape)))
        return placeholder

    def _allocate(self, nbytes: int) -> np.ndarray:
        """Whole cache lines, from the first of the arena's chunks that has room."""
        size, used, arena = nbytes + -nbytes % CACHE_LINE, self._used, self._arena
        number = next((n for n, chunk in enumerate(arena) if used[n] + size <= len(chunk)), len(arena))
        if number == len(arena):
            chunk = np.empty(max(size, ARENA_CHUNK) + CACHE_LINE, np.uint8)
            arena.append(chunk[-chunk.ctypes.data % CACHE_LINE :])
        used[number] += size
        return arena[number][used[number] - size :][:nbytes]


def _without_placeholders(value: Any) -> Any:
    if type(value) is tuple:
        return tuple([_without_placeholders(each) for each in value])
    return value.array if type(value) is Placeholder else value
