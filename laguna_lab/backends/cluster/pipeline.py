"""The forward pass over a cluster. A batch is cut into pieces, and each piece goes from stage to stage.

While one piece is in a later stage, the next one, or another batch's, is in an earlier one.
"""

import logging
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import ray

from laguna_lab.errors import LagunaError, StageLost
from laguna_lab.model.batch import Batch, Span
from laguna_lab.model.weights import BLOCK
from laguna_lab.plan.split import SplitPlan
from .actors import Actors
from .caches import Caches
from .stage import Progress, Reply
from .states import RemoteState, number_for

log = logging.getLogger(__name__)

MOST_QUEUED = 2  # of a batch's pieces at one stage. More would only fill Ray's shared memory


@dataclass(eq=False)
class MicroBatch:
    """Some rows of a batch, on their way."""

    spans: list[Span]  # with numbers for their states
    first_output: int  # the row of the batch's logits at which its own go on
    number: int = 0
    stage: int = 0
    share: float | None = None  # of that stage, once it has begun there
    residual: Any = None  # Ray's reference to what the stage before has made of it
    routes: list[tuple[Any, np.ndarray]] = field(default_factory=list)


@dataclass(eq=False)
class Pass:
    """A batch, on its way. It goes no further once nobody waits for it."""

    batch: Batch
    pieces: list[MicroBatch]
    error: LagunaError | None = None

    @property
    def is_long(self) -> bool:
        return len(self.batch.ids) > BLOCK


class Pipeline:
    """The whole model, on a cluster's stages. It is a backend.Backend, and its own backend.DraftModel."""

    batch_invariant, threads = True, 1  # this process only waits

    def __init__(self, plan: SplitPlan, actors: Actors, caches: Caches) -> None:
        self.plan, self.actors, self._caches, self.stages = plan, actors, caches, actors.count
        self.vocab_size, self.context, self.chunk = plan.manifest.spec.vocab_size, plan.context, plan.chunk
        self.states: weakref.WeakValueDictionary[int, RemoteState] = weakref.WeakValueDictionary()
        self.resets = 0
        self._passes: weakref.WeakKeyDictionary[Pass, None] = weakref.WeakKeyDictionary()  # the oldest first
        actors.on_reply.append(self._note_earliest)
        actors.on_reset.append(self._lose_all)

    @property
    def mtp(self) -> "Pipeline | None":
        return self if self.plan.manifest.spec.mtp else None

    def check(self) -> None:
        """A stage that died while nothing ran has cost no answer, so that is only a warning."""
        self.actors.mend()
        self.actors.revive()
        for _ in range(0 if self._passes else self.stages):  # each may have died
            try:
                self.actors.ask(("ping",))
                return
            except StageLost as error:
                log.warning("%s", error)
                self.actors.revive()

    def new_state(self) -> RemoteState:
        return RemoteState(self)

    def forward(self, batch: Batch) -> Iterator[float]:
        """A short batch is on its way from now on, and moves while any batch is waited for.

        A long one moves only while it is the one, so the scheduler still shares the time between the two kinds.
        """
        self.actors.mend()
        this = Pass(
            batch, self._pieces(batch), next((span.state.lost for span in batch.spans if span.state.lost), None)
        )
        self._passes[this] = None
        return self._follow(this)

    def draft(self, state: RemoteState, token: int, count: int) -> list[int]:
        self.actors.mend()
        with suppress(StageLost):  # the pass that follows fails with it
            if not state.lost:
                (draft,) = self.actors.ask(("draft", state.number, token, count), range(self.stages)[-1:])
                if isinstance(draft, LagunaError):
                    raise draft
                return list(draft)
        return []

    def unembed(self, x: np.ndarray) -> np.ndarray:
        raise LagunaError("The logit lens needs the whole model in one process. Load it without a cluster.")

    def settle(self, state: RemoteState, end_passes: bool) -> None:
        """Wait until no stage works on this state, so that its books are true."""
        self.actors.mend()
        for each in list(self._passes) if end_passes else ():
            if any(span.state is state for span in each.batch.spans):
                each.error = LagunaError("This pass was dropped, and its state has been used again.")
        with suppress(StageLost):  # the state is then empty
            while any(state.number in call.about for call in self.actors.calls.values()):
                self.actors.wait()

    def _pieces(self, batch: Batch) -> list[MicroBatch]:
        pieces, size = [], self.plan.piece_rows(len(batch.ids))
        for first in range(0, len(batch.ids), size):
            spans = []
            for span, rows in zip(batch.spans, batch.rows, strict=True):
                begin, end = max(first, rows.start), min(first + size, rows.stop)
                if begin < end:
                    ids, outputs = batch.ids[begin:end], max(end - max(begin, rows.stop - span.outputs), 0)
                    spans.append(Span(span.state.number, span.start + begin - rows.start, ids, span.phase, outputs))
            pieces.append(piece := MicroBatch(spans, sum(row < first for row in batch.outputs)))
            piece.number = number_for(piece, self.actors)
        return pieces

    def _follow(self, this: Pass) -> Iterator[float]:
        try:
            while not this.error and this.pieces[-1].stage < self.stages:
                self._caches.pass_on_settings()
                self._give_work(this)
                self.actors.wait()
                done = sum(piece.stage + (piece.share or 0) for piece in this.pieces) / (len(this.pieces) * self.stages)
                if this.batch.has_prefill and done < 1:
                    yield done
                    self.actors.mend()
            if this.error:
                raise this.error
            self._give_work(None)  # the other batches go on while this one's tokens are sampled
        finally:
            self._passes.pop(this, None)
        for span in this.batch.spans:
            span.state.length += len(span.ids)
        this.batch.routes += _joined([piece.routes for piece in this.pieces])
        self._caches.follow(this.batch.routes)

    def _give_work(self, waited_for: Pass | None) -> None:
        """Each idle stage gets its next piece: a short pass's, or else the long one's, if it is that one's turn."""
        for each in sorted(self._passes, key=lambda each: each.is_long):
            if each.error or (each.is_long and each is not waited_for):
                continue
            queued = Counter(piece.stage for piece in each.pieces if piece.stage < self.stages)
            for stage in queued.keys() - self.actors.calls.keys():
                piece = next(piece for piece in each.pieces if piece.stage == stage)
                if piece.share is not None or queued[stage + 1] < MOST_QUEUED:
                    request = "advance", piece.number, piece.spans, piece.share is None
                    on_reply, states = partial(self._moved, weakref.ref(each), piece), [s.state for s in piece.spans]
                    self.actors.send(stage, request, on_reply, piece.residual, states)
                    piece.residual = None

    def _moved(self, owner: "weakref.ref[Pass]", piece: MicroBatch, reply: Reply, rows: Any) -> None:
        progress: Progress = reply.result
        if (this := owner()) is None or this.error:
            return
        this.error, piece.share = progress.error, progress.share
        if progress.has_rows and piece.stage == self.stages - 1:
            logits = ray.get(rows)
            this.batch.logits[piece.first_output : piece.first_output + len(logits)] = logits
            piece.first_output += len(logits)
        if progress.share == 1:
            piece.routes += progress.routes
            piece.stage, piece.share, piece.residual = (
                piece.stage + 1,
                None,
                rows if piece.stage < self.stages - 1 else None,
            )

    def _note_earliest(self, stage: int, reply: Reply) -> None:
        for number, earliest in reply.earliest.items():
            if state := self.states.get(number):
                state.earliest[stage] = earliest

    def _lose_all(self, error: StageLost) -> None:
        self.resets += 1
        for each in list(self._passes):
            each.error = error
        for state in list(self.states.values()):
            state.lose(error)


def _joined(by_piece: list[list[tuple[Any, np.ndarray]]]) -> list[tuple[Any, np.ndarray]]:
    """The routes of a batch, from those of its pieces."""
    return [
        (same[0][0], np.concatenate([chosen for _, chosen in same], axis=1, dtype=np.int64))
        for same in zip(*by_piece, strict=True)
    ]
