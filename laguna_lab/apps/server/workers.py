"""The threads that turn sequences into answers, and the queue in front of them."""

import asyncio
import logging
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from laguna_lab.api import Cancelled, Model
from laguna_lab.errors import LagunaError
from laguna_lab.stats import Stats
from laguna_lab.text.grammar import SchemaError
from .answer import Answer
from .errors import Refusal, shutting_down

log = logging.getLogger(__name__)

WAITING_BYTES = 64 << 20  # the memory of all the requests in the queue
TOKEN_BYTES, BODY_COPIES = 60, 3  # to estimate the memory of a waiting request


class QueuedRequest:
    """A client's request. `results` gets its events, if it streams, and then None or an error."""

    def __init__(self, client: str, answer: Answer, body_bytes: int) -> None:
        self.client, self.answer = client, answer
        self.held_bytes = TOKEN_BYTES * answer.prompt_tokens + BODY_COPIES * body_bytes
        self.results: asyncio.Queue[Any] = asyncio.Queue()
        self.submitted_at, self.started_at = time.monotonic(), 0.0
        self.stats_at_start: Stats | None = None
        self.outcome = "disconnected"  # for the log
        self._loop = asyncio.get_running_loop()

    def fail(self, error: LagunaError) -> None:
        self.outcome = "failed"
        self.send(error)

    def send(self, result: Any) -> None:
        with suppress(RuntimeError):  # the server has shut down
            self._loop.call_soon_threadsafe(self.results.put_nowait, result)


class Workers:
    """A thread for each of the requests that may run at once. The model's scheduler batches their sequences.

    Clients are served round-robin, so a client with many requests delays another client by at most one request.
    """

    def __init__(self, model: Model, parallel: int, most_waiting: int) -> None:
        self.running: list[QueuedRequest] = []
        self._model, self._most_waiting = model, most_waiting
        self._parallel, self._threads = parallel, ThreadPoolExecutor(parallel, "answer")
        self._waiting: dict[str, deque[QueuedRequest]] = {}  # by client, in round-robin order
        self._lock, self._closing = threading.RLock(), False

    @property
    def waiting(self) -> int:
        with self._lock:
            return sum(map(len, self._waiting.values()))

    def submit(self, job: QueuedRequest) -> None:
        with self._lock:
            if self._closing:
                raise shutting_down()
            if len(self.running) < self._parallel:  # then nothing is waiting
                return self._start(job)
            # A client with nothing in the queue may still get in when another has filled half of it.
            limit = self._most_waiting if job.client not in self._waiting else max(self._most_waiting // 2, 1)
            held = sum(each.held_bytes for jobs in self._waiting.values() for each in jobs)
            is_full = self.waiting >= self._most_waiting or (held and held + job.held_bytes > WAITING_BYTES)
            if is_full or len(self._waiting.get(job.client, ())) >= limit:
                raise Refusal(429, "The queue is full. Try again shortly.", "queue_full")
            self._waiting.setdefault(job.client, deque()).append(job)

    def cancel(self, job: QueuedRequest) -> None:
        job.answer.cancel()
        with self._lock:
            if job in (jobs := self._waiting.get(job.client, deque())):
                jobs.remove(job)
                if not jobs:
                    del self._waiting[job.client]

    def refuse_more(self) -> None:
        """Refuse the waiting jobs and all new ones. Running jobs go on."""
        with self._lock:
            self._closing = True
            for job in (job for jobs in self._waiting.values() for job in jobs):
                job.fail(shutting_down())
            self._waiting.clear()

    def end_running(self) -> None:
        with self._lock:
            for job in self.running:
                job.fail(shutting_down())
                job.answer.cancel()

    def close(self) -> None:
        self.refuse_more()
        self.end_running()
        self._threads.shutdown()

    def _start(self, job: QueuedRequest) -> None:
        self.running.append(job)
        self._threads.submit(self._run, job)

    def _run(self, job: QueuedRequest) -> None:
        answer, job.started_at, job.stats_at_start = job.answer, time.monotonic(), self._model.stats
        try:
            for event in answer.run(in_background=self._parallel > 1):
                if answer.request.stream:
                    job.send(event)
            job.outcome = answer.choices[-1].finish_reason
            job.send(None)
        except Cancelled:
            pass
        except SchemaError as error:  # the client's mistake, though it may show only halfway through an answer
            job.fail(error)
        except Exception as error:
            if not isinstance(error, LagunaError):
                log.exception("A request failed.")
            job.fail(Refusal(500, str(error) if isinstance(error, LagunaError) else "The server's log has the cause."))
        finally:
            answer.cancel()
            self._start_next(job)

    def _start_next(self, done: QueuedRequest) -> None:
        """A job has ended. Start one of the client with the fewest running jobs; in a tie, of the first in line."""
        with self._lock:
            self.running.remove(done)
            if done.client in self._waiting:
                self._waiting[done.client] = self._waiting.pop(done.client)  # to the back of the line
            if self._waiting:
                client = min(self._waiting, key=Counter(job.client for job in self.running).__getitem__)
                self._start(self._waiting[client].popleft())
                if not self._waiting[client]:
                    del self._waiting[client]
