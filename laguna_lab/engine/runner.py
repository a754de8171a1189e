"""Which thread steps the scheduler, and how each sequence's tokens get to the thread that reads them."""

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
from laguna_lab.kernels.jit import LAUNCH_LOCK, release_workers
from laguna_lab.plan.memory_watch import LOOK_SECONDS
from .engine import Engine
from .sequence import Cancelled, Sequence, Status, Token

RUN_AHEAD = 4  # unread tokens at which a sequence leaves the batch. With none, it would miss passes while it is read
IDLE_SECONDS = 1.0  # after which a sequence counts as unread, and a background thread with no work ends
POLL_SECONDS = 0.2  # Windows delivers Ctrl-C only between waits

R = TypeVar("R")
OnPrefill = Callable[[float], None]  # is told how many of the prompt's tokens are done, in fractions of a chunk too

_wanting_the_lock: set[int] = set()  # threads
_with_workers: set[int] = set()  # threads that have stepped since they last released their workers


@dataclass
class Subscriber:
    """The thread that is reading a sequence's tokens."""

    in_background: bool  # it never steps the scheduler itself
    follows_prefill: bool
    thread: int = 0
    idle_at: float = float("inf")  # when its sequence will count as unread. Never, while it waits for a token
    wake: SimpleQueue[None] = field(default_factory=SimpleQueue)


class Runner:
    """Steps the scheduler on the caller's thread while only one thread reads, and else on a background thread.

    So one thread does all the computing, with one pool of workers. And Ctrl-C, which strikes the main thread, does
    not interrupt the work for other threads.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._scheduler = engine, engine.scheduler  # the background thread keeps the engine open
        self._subscribers: dict[Sequence, Subscriber] = {}  # in the order of their arrival
        self._inside, self._starting = threading.Lock(), threading.Lock()
        self._background: threading.Thread | None = None
        self._work: SimpleQueue[bool] = SimpleQueue()  # calls for the background thread. False ends it
        if engine.memory.watch:
            threading.Thread(target=_watch_memory, args=[weakref.ref(self)], name="memory", daemon=True).start()

    def read(self, sequence: Sequence, on_prefill: OnPrefill | None, in_background: bool) -> Iterator[Token]:
        """The sequence's tokens. However this generator ends, the sequence is cancelled."""
        subscriber, told = Subscriber(in_background, bool(on_prefill)), None
        try:
            self._subscribers[sequence] = subscriber
            while not sequence.ending or sequence.outbox:
                subscriber.thread, subscriber.idle_at = threading.get_ident(), float("inf")
                if not sequence.outbox:
                    self._wait_for(sequence, subscriber)
                    if on_prefill and sequence.started and sequence.prefilled != told:
                        on_prefill(told := sequence.prefilled)
                elif isinstance(sequence.outbox[0], Token):
                    subscriber.idle_at = time.monotonic() + IDLE_SECONDS
                    yield sequence.outbox.popleft()  # type: ignore[misc]
                else:
                    raise sequence.outbox.popleft()  # type: ignore[misc]
            if sequence.ending is Status.CANCELLED:
                raise Cancelled("This generation was cancelled.")
        finally:
            sequence.cancel()
            self._subscribers.pop(sequence, None)

    def between_steps(self, work: Callable[..., R], *arguments: Any) -> R:
        """Call `work` while no model computes.

        The lock is the whole process's. With one for each model, a hook that calls another model could deadlock.
        """
        if _wanting_the_lock:
            time.sleep(0.001)  # locks are not fair, and a thread that steps in a loop would never let another in
        me = threading.get_ident()
        try:
            _wanting_the_lock.add(me)
            with LAUNCH_LOCK:
                _wanting_the_lock.discard(me)
                if self._inside.locked():
                    raise LagunaError("A hook or a listener cannot use the model that called it.")
                with self._inside:
                    return work(*arguments)
        finally:
            _wanting_the_lock.discard(me)

    def adapt_to_memory(self) -> bool:
        """Let an idle model give memory back too. Returns False once the model is closed."""

        def adapt() -> None:
            if self._scheduler.backend:
                self._engine.memory.adapt()

        if self._scheduler.backend and self._engine.memory.must_adapt():
            self.between_steps(adapt)
        return self._scheduler.backend is not None

    def require_open(self) -> Backend:
        if self._scheduler.backend is None:
            raise LagunaError("This model is closed. Load it again.")
        return self._scheduler.backend

    def close(self) -> None:
        self.between_steps(self._engine.close)
        self._work.put(False)

    def _wait_for(self, sequence: Sequence, subscriber: Subscriber) -> None:
        """Return once something may have happened to the sequence."""
        alone = len(self._subscribers) == 1 and not subscriber.in_background
        if alone or not self._is_shared() or LAUNCH_LOCK._is_owned():  # type: ignore[attr-defined]  # as in a hook
            others = self._subscribers.copy()
            del others[sequence]
            self.between_steps(self._step, [sequence], list(others))
            return
        self.require_open()
        self._stop_stepping()
        with self._starting:
            if not (self._background and self._background.is_alive()):
                self._background = threading.Thread(target=self._step_in_background, name="model", daemon=True)
                self._background.start()
        if self._work.empty():
            self._work.put(True)
        with suppress(Empty):
            subscriber.wake.get(timeout=POLL_SECONDS)

    def _step(self, ready: list[Sequence], unread: list[Sequence]) -> bool:
        self.require_open()
        _with_workers.add(threading.get_ident())
        return self._scheduler.step(ready, unread)

    def _stop_stepping(self) -> None:
        if threading.get_ident() in _with_workers:
            _with_workers.discard(threading.get_ident())
            self.between_steps(release_workers)

    def _is_shared(self) -> bool:
        now = time.monotonic()
        active = [each for each in self._subscribers.copy().values() if each.idle_at > now]
        return any(each.in_background or each.thread != active[0].thread for each in active)

    def _step_in_background(self) -> None:
        with suppress(Empty):
            while self._work.get(timeout=IDLE_SECONDS):
                while self._is_shared() and self._step_for_all():
                    pass
                if self._subscribers and not self._is_shared():  # the one that is left steps for itself
                    self._stop_stepping()
                    for subscriber in self._subscribers.copy().values():
                        subscriber.wake.put(None)
        self._stop_stepping()

    def _step_for_all(self) -> bool:
        now, subscribers = time.monotonic(), self._subscribers.copy()
        unread = [sequence for sequence, each in subscribers.items() if each.idle_at <= now]
        ready = [each for each in subscribers if len(each.outbox) < RUN_AHEAD and each not in unread]
        try:
            ran = self.between_steps(self._step, ready, unread)
        except BaseException as error:  # it is no single sequence's, and their readers must not wait for ever
            ran = False
            for sequence in ready:
                sequence.fail(error)
        for sequence, subscriber in subscribers.items():
            if (sequence.outbox or sequence.ending or (ran and subscriber.follows_prefill)) and subscriber.wake.empty():
                subscriber.wake.put(None)
        return ran


def _watch_memory(reference: "weakref.ref[Runner]") -> None:
    """The memory thread's loop. The reference is weak, so that a model that is dropped can still be freed."""
    while True:
        time.sleep(LOOK_SECONDS)
        if not (runner := reference()) or not runner.adapt_to_memory():
            return
        del runner
