"""What the layers know of a batch, in arrays whose addresses stay the same. So a graph can run on another batch."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from laguna_lab.kernels.runtime.clock import note_time
from laguna_lab.kernels.runtime.graph import host
from laguna_lab.kernels.runtime.placeholders import as_input, empty
from laguna_lab.kernels.runtime.spans import Spans
from laguna_lab.probes import Probes, Where, hook_name
from laguna_lab.spec import RopeSpec
from laguna_lab.timing import PARTS
from .batch import Batch
from .rope import fill_tables
from .routes import RouteLog


class Inputs:
    """The fixed arrays of a forward pass over T rows. `prepare` fills them from a batch of that many rows."""

    residual: np.ndarray  # [T, D]: what the last layer leaves

    def __init__(self, batch: Batch, probes: Probes, capacity: int = 0) -> None:
        """With a `capacity`, they serve any sequences whose states have at most that capacity. A graph needs that."""
        self._current = [batch]  # the batch that was prepared last. In a list, so that a `part` sees the same
        self.first, self.end = 0, len(batch.ids)  # the batch's rows that these inputs stand for
        self.decode_rows, self.probes, self.routes = batch.decode_rows, probes, RouteLog()
        self.attended: dict[int, np.ndarray] = {}  # by `first`: each row's positions, as the latest indexer chose them
        self._capacity, self._ids = capacity, np.empty(self.end, np.int64)
        self._table = np.empty((self.end if capacity else len(batch.spans), 4), np.int64)  # see runtime/spans.py
        self._ropes: dict[RopeSpec, np.ndarray] = {}  # cos and sin: [2, T, pairs]
        self._scratch = np.empty((0, 0), np.float32)
        self._hidden = None if batch.hidden is None else np.empty(batch.hidden.shape, np.float32)

    def prepare(self, batch: Batch, layers: Iterable[int]) -> "Inputs":
        """Fill the arrays, and tell these layers' states which positions are about to be written."""
        self._current[:], self._ids[:] = [batch], batch.ids
        for number, (span, rows) in enumerate(zip(batch.spans, batch.rows, strict=True)):
            self._table[number] = rows.start, rows.stop, span.start, span.state.table_address
            span.state.begin(span, layers)
        for rope, tables in self._ropes.items():
            fill_tables(tables, rope, batch)
        if self._hidden is not None:
            self._hidden[:] = batch.hidden
        return self

    def release(self) -> None:
        """Forget the batch, so that these inputs keep no sequence's state alive."""
        self._current.clear()

    def part(self, first: int, end: int) -> "Inputs":
        """The inputs of some of the rows. They share all arrays with these."""
        part = copy.copy(self)
        part.first, part.end = self.first + first, min(self.first + end, self.end)
        return part

    @property
    def batch(self) -> Batch:
        return self._current[0]

    @property
    def ids(self) -> np.ndarray:  # [T]
        return as_input(self._ids)

    @property
    def hidden(self) -> np.ndarray:
        """[T, D]: the batch's own hidden states, for layers that do not begin with the embedding."""
        assert self._hidden is not None
        return as_input(self._hidden)

    def spans(self, layer: int) -> Spans:
        """For a mixer's steps: each sequence's rows, positions and state."""
        spans = self.batch.spans
        capacity = self._capacity or max(span.state.kv_capacity for span in spans)
        return Spans(self._table, self.first, self.end, layer, capacity, spans[0].state.layers[layer].array_types)

    def rope(self, rope: RopeSpec) -> list[np.ndarray]:
        """cos and sin for each row's position, both [T, pairs]. Layers with equal ropes share them."""
        if rope not in self._ropes:
            self._ropes[rope] = np.empty((2, len(self._ids), -(-rope.dims // 2)), np.float32)
            fill_tables(self._ropes[rope], rope, self.batch)
        return [as_input(table[self.first : self.end]) for table in self._ropes[rope]]

    def scratch(self, *shape: int) -> np.ndarray:
        """Memory that each layer overwrites. The system would have to map and clear a new array's pages for each."""
        if self._scratch.shape != shape:
            self._scratch = empty(shape)
        return self._scratch

    def store_logits(self, first: int, logits: np.ndarray) -> None:
        self.batch.store_logits(first, logits)

    def mark(self, part: str, layer: int = -1) -> None:
        """While the model is timed, note when this part begins. A step does that, so a graph need not pause."""
        if self.probes.timing.timers:
            note_time(1, self.probes.timing.marks, PARTS.index(part), layer)

    # For hooks. While a model has hooks, each batch holds one sequence.

    @property
    def start(self) -> int:
        """The position of the first row."""
        return self.batch.spans[0].start + self.first

    def state(self, layer: int) -> Any:
        return self.batch.spans[0].state.layers[layer]

    def tap(self, layer: int | None, part: str, value: np.ndarray) -> np.ndarray:
        """Show an activation to its hooks, which may change it in place. Returns `value`."""
        if self.probes.wants(layer, part):
            host(lambda array: np.copyto(array, self.through_hooks(layer, part, array)), value)
        return value

    def through_hooks(self, layer: int | None, part: str, value: np.ndarray) -> np.ndarray:
        """The activation as its hooks leave it, for Python that a graph has paused for."""
        return self.probes.tap(value, self.where(layer, part))

    def where(self, layer: int | None, part: str) -> Where:
        return Where(hook_name(layer, part), layer, self.start, self.batch.spans[0].phase.value)


Block = Callable[[Any, np.ndarray, Inputs], np.ndarray]  # the `__call__` of a mixer or an MLP


def in_blocks(call: Block) -> Block:
    """A prefill passes the mixer or the MLP `block_rows` at a time, to bound its scratch."""

    @functools.wraps(call)
    def blockwise(self: Any, x: np.ndarray, inputs: Inputs) -> np.ndarray:
        if len(x) <= (rows := self.block_rows):
            return call(self, x, inputs)
        return np.concatenate([call(self, x[t : t + rows], inputs.part(t, t + rows)) for t in range(0, len(x), rows)])

    return blockwise


def with_snapshots(call: Block) -> Block:
    """A prefill stops the mixer wherever a span has a snapshot due, and copies this layer's state into it.

    The experts still take the chunk whole. Ending the chunk at each snapshot would read all of them again.
    """

    @functools.wraps(call)
    def stopping(self: Any, x: np.ndarray, inputs: Inputs) -> np.ndarray:
        outputs, first = [], 0
        for span, rows in zip(inputs.batch.spans, inputs.batch.rows, strict=True):
            for snapshot in span.snapshots:
                end = rows.start + snapshot.length - span.start
                outputs.append(call(self, x[first:end], inputs.part(first, end)))
                span.state.fill(snapshot, self.layer, span)
                first = end
        if not outputs:
            return call(self, x, inputs)
        if first < len(x):
            outputs.append(call(self, x[first:], inputs.part(first, len(x))))
        return np.concatenate(outputs)

    return stopping
