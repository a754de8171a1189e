"""Takes snapshots of a running sequence's state: between its passes, or by blank ones that a pass fills."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .pieces import Piece, Prefix
from .points import INTERVAL
from .store import Store


class Snapshots:
    """A model with neither sliding windows nor delta nets has snapshots of 0 bytes, and takes none."""

    def __init__(self, store: Store, nbytes: int) -> None:
        self._store, self._nbytes = store, nbytes

    def take(self, prefix: Prefix) -> None:
        """Take a snapshot of the state as it is, if the store finds room for one."""
        if self._nbytes:
            self._fill_now(prefix, self._piece(prefix, prefix.state.length, is_likely=False))

    def take_latest(self, prefix: Prefix, is_likely: bool, is_temporary: bool) -> None:
        """Take a snapshot as `prefix.snapshot`, for which the memory plan always has room."""
        if not self._nbytes:
            return
        piece = self._piece(prefix, prefix.state.length, is_likely)
        piece.is_temporary = is_temporary and (piece.is_temporary or not piece.is_ready)
        replaced, prefix.snapshot = prefix.snapshot, piece
        if replaced and replaced.is_temporary and replaced not in self._store.latest_snapshots:
            self._store.remove(replaced)
        self._fill_now(prefix, piece)

    def blanks(self, prefix: Prefix, points: Mapping[int, bool], end: int) -> tuple[Any, ...]:
        """Blank snapshots for a pass to fill before `end`: at `points` and at intervals, as far as memory allows."""
        lengths = sorted({*points, *range(0, end, INTERVAL)}) if self._nbytes else ()
        due = [self._piece(prefix, at, points.get(at, False)) for at in lengths if prefix.state.length < at < end]
        if new := [each for each in due if not each.is_ready]:
            prefix.pending = self._store.reserve(prefix, new)
        for piece in prefix.pending:
            piece.content = prefix.state.blank_snapshot(piece.length)
        return tuple(piece.content for piece in prefix.pending)

    def pass_has_ended(self, prefix: Prefix) -> None:
        for piece in prefix.pending:
            piece.is_ready = True
        prefix.pending = []

    def _piece(self, prefix: Prefix, length: int, is_likely: bool) -> Piece:
        """The store's piece for this many of a prefix's tokens: one that it has, or a new one with no content."""
        tokens = np.array(prefix.tokens[:length], np.int32)
        within = self._store.snapshots_within(tokens)
        piece = next((each for each in within if each.length == length and each.is_ready), None)
        if piece is None:
            previous = next((each for each in reversed(within) if each.length < length), None)
            self._store.pieces.append(piece := Piece(tokens, self._nbytes, 0, previous=previous))
        piece.last_used, piece.is_likely = self._store.clock, piece.is_likely or is_likely
        return piece

    def _fill_now(self, prefix: Prefix, piece: Piece) -> None:
        if not piece.is_ready and self._store.reserve(prefix, [piece]):
            piece.content, piece.is_ready = prefix.state.save(), True
