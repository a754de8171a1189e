"""The threads that turn sequences into answers, and the queue in front of them."""

import asyncio
import logging
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from laguna_lab.api import Cancelled, Model
from laguna_lab.errors import LagunaError
from laguna_lab.stats import Stats
from laguna_lab.text.grammar import SchemaError
from .answer import Answer
from .errors import Refusal, shutting_down

log = logging.getLogger(__name__)

WAITING_BYTES = 64 << 20  # the memory of all the requests in the queue
TOKEN_BYTES, BODY_COPIES = 60, 3  # what a request holds while it waits


class QueuedRequest:
    """A client's request. If it streams, its events come out of `results`. Then comes None, or an error."""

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

    Clients take turns for a free thread, so one that sends many requests delays another by at most one.
    """

    def __init__(self, model: Model, parallel: int, most_waiting: int) -> None:
        self.running: list[QueuedRequest] = []
        self._model, self._most_waiting = model, most_waiting
        self._threads = [threading.Thread(target=self._work, name="answer", daemon=True) for _ in range(parallel)]
        self._waiting: dict[str, deque[QueuedRequest]] = {}  # by client, in the order of their turns
        self._handed_out: SimpleQueue[QueuedRequest | None] = SimpleQueue()  # running, and not yet taken by a thread
        self._lock, self._closing = threading.RLock(), False

    @property
    def waiting(self) -> int:
        with self._lock:
            return sum(map(len, self._waiting.values()))

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def submit(self, job: QueuedRequest) -> None:
        with self._lock:
            if self._closing:
                raise shutting_down()
            if len(self.running) < len(self._threads):  # then none is waiting
                self.running.append(job)
                self._handed_out.put(job)
                return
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
        """Let only the running jobs go on."""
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
        for _ in self._threads:
            self._handed_out.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while job := self._handed_out.get():
            self._run(job)
            self._hand_on(job)
            del job  # or it would keep its prompt until the next one comes

    def _run(self, job: QueuedRequest) -> None:
        answer, job.started_at, job.stats_at_start = job.answer, time.monotonic(), self._model.stats
        try:
            for event in answer.run(in_background=len(self._threads) > 1):
                if answer.request.stream:
                    job.send(event)
            job.outcome = answer.choices[-1].finish_reason
            job.send(None)
        except Cancelled:
            pass
        except SchemaError as error:  # the client's, though it may show only halfway through an answer
            job.fail(error)
        except Exception as error:
            if not isinstance(error, LagunaError):
                log.exception("A request failed.")
            job.fail(Refusal(500, str(error) if isinstance(error, LagunaError) else "The server's log has the cause."))
        finally:
            answer.cancel()

    def _hand_on(self, done: QueuedRequest) -> None:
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
