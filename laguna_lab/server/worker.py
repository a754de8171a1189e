"""The one thread that runs the model, and the queue in front of it."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from ..errors import LagunaError
from .errors import Refusal

log = logging.getLogger(__name__)


class Cancelled(Exception):
    """The client has gone."""


class Job:
    """`work` runs on the model's thread. What it yields comes out of `results`, and then None or a Refusal."""

    def __init__(self, client: str, work: Callable[["Job"], Iterator[Any]]) -> None:
        self.client, self.work, self.cancelled = client, work, False
        self.results: asyncio.Queue[Any] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled

    def send(self, result: Any) -> None:
        with suppress(RuntimeError):  # the server has shut down
            self._loop.call_soon_threadsafe(self.results.put_nowait, result)


class Worker(threading.Thread):
    """Clients take turns, so one that sends many requests delays another by at most one."""

    def __init__(self, most_waiting: int) -> None:
        super().__init__(name="model", daemon=True)
        self.running: Job | None = None
        self._most_waiting, self._closed = most_waiting, False
        self._waiting: dict[str, deque[Job]] = {}  # in the order of their turns
        self._changed = threading.Condition()

    @property
    def waiting(self) -> int:
        with self._changed:
            return sum(map(len, self._waiting.values()))

    def submit(self, job: Job) -> None:
        with self._changed:
            # A client with nothing in the queue may still get in when another has filled half of it.
            limit = self._most_waiting if job.client not in self._waiting else max(self._most_waiting // 2, 1)
            if self.waiting >= self._most_waiting or len(self._waiting.get(job.client, ())) >= limit:
                raise Refusal(429, "The queue is full. Try again shortly.", "queue_full")
            self._waiting.setdefault(job.client, deque()).append(job)
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        with self._changed:
            job.cancelled = True
            if job in (jobs := self._waiting.get(job.client, deque())):
                jobs.remove(job)
                if not jobs:
                    del self._waiting[job.client]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            if self.running:
                self.running.cancelled = True
            self._changed.notify()
        self.join()

    def run(self) -> None:
        while job := self._next():
            try:
                for result in job.work(job):
                    job.check()
                    job.send(result)
                job.send(None)
            except Cancelled:
                pass
            except Exception as error:
                if not isinstance(error, LagunaError):
                    log.exception("A request failed.")
                job.send(
                    Refusal(500, str(error) if isinstance(error, LagunaError) else "The server's log has the cause.")
                )

    def _next(self) -> Job | None:
        with self._changed:
            if self.running and (client := self.running.client) in self._waiting:
                self._waiting[client] = self._waiting.pop(client)  # behind those who came while it ran
            self.running = None
            self._changed.wait_for(lambda: self._waiting or self._closed)
            if not self._closed:
                client, jobs = next(iter(self._waiting.items()))
                self.running = jobs.popleft()
                if not jobs:
                    del self._waiting[client]
            return self.running
