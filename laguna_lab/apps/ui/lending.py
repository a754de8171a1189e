"""Who may use the model when: answers share it, and some jobs need it to themselves. A visitor can stop any of them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Check = Callable[[], None]  # called often during a wait, which it ends by raising
CHECK_SECONDS = 0.05


class Stopped(Exception):
    """The visitor no longer wants this work."""


class StopFlag(threading.Event):
    """A flag by which a visitor ends a job, and which the job checks as it goes."""

    def __init__(self) -> None:
        super().__init__()
        self.on_set: Callable[[], None] | None = None  # for a job that is in a wait where it cannot check

    def set(self) -> None:
        super().set()
        if on_set := self.on_set:
            on_set()

    def check(self) -> None:
        if self.is_set():
            raise Stopped


class ModelLock:
    """A readers-writer lock, whose waits can be stopped."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._sharers, self._is_exclusive = 0, False
        self._urgent = 0  # the urgent jobs that are waiting

    @property
    def is_held(self) -> bool:
        return self._is_exclusive or bool(self._sharers)

    @contextmanager
    def shared(self, check: Check) -> Iterator[None]:
        with self._changed:
            self._wait_while(lambda: self._is_exclusive or bool(self._urgent), check)
            self._sharers += 1
        try:
            yield
        finally:
            with self._changed:
                self._sharers -= 1
                self._changed.notify_all()

    @contextmanager
    def exclusive(self, check: Check, urgent: bool) -> Iterator[None]:
        """Only an `urgent` job holds back new sharers as it waits. They might wait minutes, behind a long prefill."""
        with self._changed:
            self._urgent += urgent
            try:
                self._wait_while(lambda: self.is_held, check)
            finally:
                self._urgent -= urgent
            self._is_exclusive = True
        try:
            yield
        finally:
            with self._changed:
                self._is_exclusive = False
                self._changed.notify_all()

    def _wait_while(self, is_taken: Callable[[], bool], check: Check) -> None:
        while is_taken():
            check()
            self._changed.wait(CHECK_SECONDS)
