"""Steps that tell sequences apart. The sequences come as data, so one graph serves any sequences.

A batch's rows are *spans*, one from each sequence, laid end to end. A table has a line for each span:

    first row, end row, position of the first row, address of the sequence's state table

A state table has a line for each layer, with the address and the shape of each array that the layer keeps. A step that
is declared with `span_step` is written for one span, and runs for each.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from laguna_lab.kernels.compiler import Helper
from .arguments import read_words
from .steps import Step

FIRST, END, START, STATE = range(4)
STATE_WORDS = 16  # in a line of a state table


class Spans(NamedTuple):
    """What one layer's steps know of a batch, or of some of its rows."""

    table: np.ndarray  # int64 [at least the number of spans, 4]
    first: int  # the rows that these steps get
    end: int
    layer: int
    capacity: int  # no position reaches this. Scratch arrays are sized by it
    state_types: tuple[np.ndarray, ...]  # empty arrays that have the types of the layer's state

    def part(self, first: int, end: int) -> "Spans":
        return self._replace(first=self.first + first, end=min(self.first + end, self.end))


class SpanRows(NamedTuple):
    """One span, inside a step: rows `first` to `end` of the step's arrays are the positions from `start` on."""

    first: int
    end: int
    start: int
    number: int  # of the span in its batch


def span_step(function: Callable[..., None]) -> Callable[..., None]:
    """Declares a function of (task, tasks, span, state, *arguments). Python calls it with (tasks, spans, *arguments).

    `span` is a SpanRows, and `state` is a tuple of the arrays that this layer keeps for the span's sequence.
    """
    body = Helper(function, allocates=True)

    def for_each_span(task: int, tasks: int, spans: Spans, arguments: tuple) -> None:
        for number in range(len(spans.table)):
            line = spans.table[number]
            first, end = max(line[FIRST], spans.first), min(line[END], spans.end)
            if first < end:
                span = SpanRows(first - spans.first, end - spans.first, line[START] + first - line[FIRST], number)
                if not 0 <= span.start <= spans.capacity - (end - first):
                    raise ValueError("These tokens do not fit their state.")
                state = read_words(line[STATE] + 8 * STATE_WORDS * spans.layer, spans.state_types)
                body((task + number) % tasks, tasks, span, state, *arguments)  # small spans go to different tasks
            if end == spans.end:
                break

    for_each_span.__module__, for_each_span.__qualname__ = function.__module__, function.__qualname__
    looping = Step(for_each_span)
    return lambda tasks, spans, *arguments: looping(tasks, spans, arguments)


def state_line(arrays: Sequence[np.ndarray]) -> list[int]:
    """A line of a state table. Whoever holds the table must keep the arrays alive."""
    words = [word for array in arrays for word in (array.ctypes.data, *array.shape)]
    return words + [0] * (STATE_WORDS - len(words))


def types_of(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    return tuple(np.empty((0,) * array.ndim, array.dtype) for array in arrays)


def one_span(arrays: Sequence[np.ndarray], start: int, count: int) -> Spans:
    """Spans for one layer of one sequence, to call a kernel on its own. The caller keeps `arrays` alive."""
    words = np.array([0, count, start, 0, *state_line(arrays)])  # both tables, so that neither outlives the other
    words[STATE] = words[4:].ctypes.data
    return Spans(words[None, :4], 0, count, 0, start + count, types_of(arrays))
