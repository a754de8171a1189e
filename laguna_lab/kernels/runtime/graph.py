"""A graph: the steps that some Python code asks for, recorded once and then run many times without it.

It is what a CUDA graph is to a GPU. A decoded token is hundreds of small steps, and between two of them Python would
find its own code gone from the CPU's cache, while every other core stood idle.

Nothing is computed during a recording, and `empty` gives placeholders. numpy refuses those, so code that computes
with anything but steps cannot be recorded by mistake: it raises, and its caller runs it the plain way.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any, NoReturn

import numpy as np

from laguna_lab.kernels.jit import Launch
from laguna_lab.system.memory import mapped_zeros
from .tasks import TASKS, WORDS, run_steps

ByPosition = Callable[[int], tuple[np.ndarray, ...]]
RECORDING: ContextVar["Graph | None"] = ContextVar("recording", default=None)  # the graph that is being recorded


def empty(shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    """An array for a step's output."""
    graph = RECORDING.get()
    return graph.placeholder(shape, dtype) if graph else np.empty(shape, dtype)


def by_position(function: ByPosition, position: int) -> tuple[np.ndarray, ...]:
    """function(position). A graph calls it again before each run, with the position of that run's token."""
    graph = RECORDING.get()
    return graph.add_input(function, position) if graph else function(position)


def position_array(position: int) -> np.ndarray:
    """A position, as int64 [1]: the form in which a step can follow it from one run of a graph to the next."""
    return by_position(_as_array, position)[0]


def _as_array(position: int) -> tuple[np.ndarray]:
    return (np.array([position]),)


class Placeholder:
    """An array of a graph that is being recorded. It has a shape and views, and no values yet."""

    def __init__(self, array: np.ndarray, base: "Placeholder | None" = None) -> None:
        self.array, self._base = array, base  # a view keeps alive what it is a view of
        self.shape, self.size, self.dtype = array.shape, array.size, array.dtype

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, rows: slice) -> "Placeholder":
        return Placeholder(self.array[rows], self) if isinstance(rows, slice) else self.__array__()

    def reshape(self, *shape: int) -> "Placeholder":
        return Placeholder(self.array.reshape(*shape, copy=False), self)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("Only steps can use an array while a graph is recorded.")


class Graph:
    """A table of steps, and all the arrays whose addresses it holds."""

    def __init__(self) -> None:
        self.pauses: dict[int, Any] = {}  # by step: what its owner does when that one asks for a pause
        self._rows: list[np.ndarray] = []
        self._arrays: dict[int, np.ndarray] = {}  # by id
        self._blocks: defaultdict[int, list[list]] = defaultdict(list)  # by size: [memory, its user, weakly]
        self._inputs: dict[ByPosition, list[np.ndarray]] = {}

    def record(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """function(*arguments), whose steps are noted and not run."""
        context = copy_context()  # Ctrl-C can skip a `finally`, but not the return from a context
        context.run(RECORDING.set, self)
        result = context.run(function, *arguments)
        self._table = mapped_zeros((self.steps, WORDS), "i8")  # so that a row begins on a cache line
        np.concatenate(self._rows, out=self._table)
        self._workers = Launch.workers if self._table[:, TASKS].max() > 1 else 1
        return result

    @property
    def steps(self) -> int:
        return len(self._rows)

    def add(self, row: np.ndarray, arguments: tuple) -> tuple:
        """Append a step. Returns its arguments, with arrays for placeholders."""
        self._rows.append(row)
        arguments = tuple([each.array if isinstance(each, Placeholder) else each for each in arguments])
        self._arrays.update(zip(map(id, arguments), arguments, strict=True))
        return arguments

    def placeholder(self, shape: tuple[int, ...], dtype: Any = np.float32) -> Any:
        """It gets the memory of one that Python has dropped, if there is one: steps run in the order of their calls."""
        blocks = self._blocks[nbytes := math.prod(shape) * np.dtype(dtype).itemsize]
        block = next((each for each in reversed(blocks) if each[1]() is None), None)
        if block is None:
            memory = np.zeros(nbytes + 128, np.uint8)
            blocks.append(block := [memory[-memory.ctypes.data % 64 :][:nbytes], None])  # no two share a cache line
        block[1] = weakref.ref(placeholder := Placeholder(block[0].view(dtype).reshape(shape)))
        return placeholder

    def add_input(self, function: ByPosition, position: int) -> tuple[Any, ...]:
        arrays = self._inputs.setdefault(function, [array.copy() for array in function(position)])
        return tuple(map(Placeholder, arrays))

    def set_position(self, position: int) -> None:
        for function, arrays in self._inputs.items():
            for array, values in zip(arrays, function(position), strict=True):
                array[...] = values

    def run(self, first: int, end: int) -> int:
        """Run these steps. Returns the first that asked for a pause, or `end`."""
        return int(run_steps(self._table, first, end, self._workers))
