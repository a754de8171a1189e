"""Runs the scheduler on behalf of the threads that consume tokens, and hands each thread its sequence's tokens.

The usual way is short: `read` finds its sequence's `outbox` empty, so `_wait_for` calls `Scheduler.step`, which puts
a token there. The rest of this file is for several threads at once.
"""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from laguna_lab.backends.protocol import Backend
from laguna_lab.errors import LagunaError
from laguna_lab.kernels.jit import LAUNCH_LOCK
from laguna_lab.plan.memory_watch import LOOK_SECONDS
from .engine import Engine
from .sequence import Cancelled, Ending, Sequence, Token

RUN_AHEAD = 4  # unread tokens at which a sequence pauses. With 1, it would miss passes while its consumer is busy
IDLE_SECONDS = 1.0  # after this, a consumer that takes no token counts as idle, and an unused background thread ends
POLL_SECONDS = 0.2  # Windows delivers Ctrl-C only between waits

R = TypeVar("R")
OnPrefill = Callable[[float], None]  # gets the number of prompt tokens done so far; a running chunk counts in part

_threads_awaiting_lock: set[int] = set()


@dataclass
class Consumer:
    """The caller that iterates over one sequence's tokens."""

    in_background: bool  # it never steps the scheduler itself
    wants_progress: bool  # of the prefill
    thread: int = 0
    idle_at: float = float("inf")  # the time from which it counts as idle. Never, while it is waiting for a token
    wake: SimpleQueue[None] = field(default_factory=SimpleQueue)


class Runner:
    """Steps the scheduler: on the caller's thread while only one thread consumes tokens, else on a background thread.

    A lone caller thus pays for no hand-off between threads. With several callers, one thread still does all the
    computing, and Ctrl-C, which goes to the main thread, does not interrupt that work.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._scheduler = engine, engine.scheduler
        self._consumers: dict[Sequence, Consumer] = {}  # in order of arrival
        self._busy = threading.Lock()  # held inside `between_steps`
        self._background: threading.Thread | None = None
        self._background_lock = threading.Lock()
        self._wake_background: SimpleQueue[bool] = SimpleQueue()  # False ends the thread
        if engine.memory.watch:
            threading.Thread(target=_watch_memory, args=[weakref.ref(self)], name="memory", daemon=True).start()

    def read(self, sequence: Sequence, on_prefill: OnPrefill | None, in_background: bool) -> Iterator[Token]:
        """Yield the sequence's tokens. If this generator is closed or dropped early, the sequence is cancelled."""
        consumer, reported = Consumer(in_background, bool(on_prefill)), None
        try:
            self._consumers[sequence] = consumer
            while not sequence.ending or sequence.outbox:
                consumer.thread, consumer.idle_at = threading.get_ident(), float("inf")
                if not sequence.outbox:
                    self._wait_for(sequence, consumer)
                    if on_prefill and sequence.started and sequence.prefilled != reported:
                        on_prefill(reported := sequence.prefilled)
                elif isinstance(sequence.outbox[0], Token):
                    consumer.idle_at = time.monotonic() + IDLE_SECONDS
                    yield sequence.outbox.popleft()  # type: ignore[misc]
                else:
                    raise sequence.outbox.popleft()  # type: ignore[misc]
            if sequence.ending is Ending.CANCELLED:
                raise Cancelled("This generation was cancelled.")
        finally:
            sequence.cancel()
            self._consumers.pop(sequence, None)

    def _wait_for(self, sequence: Sequence, consumer: Consumer) -> None:
        """Run one step for the sequence, or wait until the background thread has news of it."""
        alone = len(self._consumers) == 1 and not consumer.in_background
        # Inside another model's hook, this thread already holds LAUNCH_LOCK, so no other thread could step.
        if alone or not self._needs_background() or LAUNCH_LOCK._is_owned():  # type: ignore[attr-defined]
            idle = [] if alone else [other for other in self._consumers.copy() if other is not sequence]
            self.between_steps(self._step, [sequence], idle)
            return
        self.require_open()
        with self._background_lock:
            if not (self._background and self._background.is_alive()):
                self._background = threading.Thread(target=self._run_background, name="model", daemon=True)
                self._background.start()
        if self._wake_background.empty():
            self._wake_background.put(True)
        with suppress(Empty):
            consumer.wake.get(timeout=POLL_SECONDS)

    def _step(self, ready: list[Sequence], idle: list[Sequence]) -> bool:
        self.require_open()
        return self._scheduler.step(ready, idle)

    def between_steps(self, work: Callable[..., R], *arguments: Any) -> R:
        """Call `work` while no other thread runs any model.

        There is one lock for the whole process. With one for each model, a hook that calls another could deadlock.
        """
        if _threads_awaiting_lock:
            time.sleep(0.001)  # locks are not fair: a thread that steps in a loop would never let another in
        me = threading.get_ident()
        try:
            _threads_awaiting_lock.add(me)
            with LAUNCH_LOCK:
                _threads_awaiting_lock.discard(me)
                if self._busy.locked():
                    raise LagunaError("A hook or a listener cannot use the model that called it.")
                with self._busy:
                    return work(*arguments)
        finally:
            _threads_awaiting_lock.discard(me)

    def require_open(self) -> Backend:
        if self._scheduler.backend is None:
            raise LagunaError("This model is closed. Load it again.")
        return self._scheduler.backend

    def close(self) -> None:
        self.between_steps(self._engine.close)
        self._wake_background.put(False)

    def adapt_to_memory(self) -> bool:
        """Resize the caches to the free memory, even while no step runs. Returns False once the model is closed."""

        def adapt() -> None:
            if self._scheduler.backend:  # it may have been closed during the wait for the lock
                self._engine.memory.adapt()

        if self._scheduler.backend and self._engine.memory.must_adapt():
            self.between_steps(adapt)
        return self._scheduler.backend is not None

    # The background thread.

    def _needs_background(self) -> bool:
        """Are consumers active on more than one thread, or has one asked for the background thread?"""
        now = time.monotonic()
        active = [each for each in self._consumers.copy().values() if each.idle_at > now]
        return any(each.in_background or each.thread != active[0].thread for each in active)

    def _run_background(self) -> None:
        with suppress(Empty):
            while self._wake_background.get(timeout=IDLE_SECONDS):
                while self._needs_background() and self._step_for_all():
                    pass
                if self._consumers and not self._needs_background():  # the last consumer steps for itself again
                    for consumer in self._consumers.copy().values():
                        consumer.wake.put(None)

    def _step_for_all(self) -> bool:
        now, consumers = time.monotonic(), self._consumers.copy()
        idle = [sequence for sequence, consumer in consumers.items() if consumer.idle_at <= now]
        ready = [sequence for sequence in consumers if len(sequence.outbox) < RUN_AHEAD and sequence not in idle]
        try:
            ran = self.between_steps(self._step, ready, idle)
        except BaseException as error:  # no single sequence caused it, and no consumer may be left waiting
            ran = False
            for sequence in ready:
                sequence.fail(error)
        for sequence, consumer in consumers.items():
            if (sequence.outbox or sequence.ending or (ran and consumer.wants_progress)) and consumer.wake.empty():
                consumer.wake.put(None)
        return ran


def _watch_memory(reference: "weakref.ref[Runner]") -> None:
    """The memory thread's loop. The reference is weak, so that a model that is dropped can still be freed."""
    while True:
        time.sleep(LOOK_SECONDS)
        if not (runner := reference()) or not runner.adapt_to_memory():
            return
        del runner
