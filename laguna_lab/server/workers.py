"""The threads that turn sequences into answers, and the queue in front of them."""

import asyncio
import logging
import threading
from collections import Counter, deque
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from ..errors import LagunaError
from ..loaded import Cancelled, Model
from .answers import Answer
from .errors import Refusal

log = logging.getLogger(__name__)


class Job:
    """A client's request. The pieces of its answer come out of `results`, and then None or a Refusal."""

    def __init__(self, client: str, answer: Answer) -> None:
        self.client, self.answer = client, answer
        self.results: asyncio.Queue[Any] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def send(self, result: Any) -> None:
        with suppress(RuntimeError):  # the server has shut down
            self._loop.call_soon_threadsafe(self.results.put_nowait, result)


class Workers:
    """A thread for each of the requests that may run at once. The model's scheduler batches their sequences.

    Clients take turns for a free thread, so one that sends many requests delays another by at most one.
    """

    def __init__(self, model: Model, parallel: int, most_waiting: int) -> None:
        self.running: list[Job] = []
        self._model, self._most_waiting = model, most_waiting
        self._threads = [threading.Thread(target=self._work, name="answer", daemon=True) for _ in range(parallel)]
        self._waiting: dict[str, deque[Job]] = {}  # by client, in the order of their turns
        self._handed_out: SimpleQueue[Job | None] = SimpleQueue()  # running, and not yet taken by a thread
        self._lock = threading.RLock()

    @property
    def waiting(self) -> int:
        with self._lock:
            return sum(map(len, self._waiting.values()))

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def submit(self, job: Job) -> None:
        with self._lock:
            if len(self.running) < len(self._threads):  # then none is waiting
                self.running.append(job)
                self._handed_out.put(job)
                return
            # A client with nothing in the queue may still get in when another has filled half of it.
            limit = self._most_waiting if job.client not in self._waiting else max(self._most_waiting // 2, 1)
            if self.waiting >= self._most_waiting or len(self._waiting.get(job.client, ())) >= limit:
                raise Refusal(429, "The queue is full. Try again shortly.", "queue_full")
            self._waiting.setdefault(job.client, deque()).append(job)

    def cancel(self, job: Job) -> None:
        job.answer.sequence.cancel()
        with self._lock:
            if job in (jobs := self._waiting.get(job.client, deque())):
                jobs.remove(job)
                if not jobs:
                    del self._waiting[job.client]

    def close(self) -> None:
        with self._lock:
            self._waiting.clear()
            for job in self.running:
                job.answer.sequence.cancel()
        for _ in self._threads:
            self._handed_out.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while job := self._handed_out.get():
            self._run(job)
            self._hand_on(job)

    def _run(self, job: Job) -> None:
        sequence = job.answer.sequence
        try:
            for choice in job.answer.choices(self._model.read(sequence, in_background=len(self._threads) > 1)):
                job.send(choice)
            job.send(None)
        except Cancelled:
            pass
        except Exception as error:
            if not isinstance(error, LagunaError):
                log.exception("A request failed.")
            job.send(Refusal(500, str(error) if isinstance(error, LagunaError) else "The server's log has the cause."))
        finally:
            sequence.cancel()  # an answer may end before its sequence does, as at a tool call

    def _hand_on(self, done: Job) -> None:
        """Give the place of a job that has ended to the client with the fewest running, and of those to the first."""
        with self._lock:
            self.running.remove(done)
            if done.client in self._waiting:
                self._waiting[done.client] = self._waiting.pop(done.client)  # behind those who came while it ran
            if self._waiting:
                client = min(self._waiting, key=Counter(job.client for job in self.running).__getitem__)
                self.running.append(job := self._waiting[client].popleft())
                self._handed_out.put(job)
                if not self._waiting[client]:
                    del self._waiting[client]
