"""The live expert cache: slots of memory, and reads into them, that follow the ledger's decisions."""

import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..probes import Probes
from .ledger import Ledger
from .policy import Key, NewPolicy, Request
from .prefetch import NewPredictor
from .reader import DEMAND, DONE, FAILED, GUESS, HISTORY, RUNNING, WARMING, Read, Reader
from .slots import Slots

WINDOW = 16  # a request's misses that are being read or await their turn. So many slots lie beside the cache
BATCH_PICKS = 1024  # a batch of several experts serves at most so many tokens, which bounds its scratch memory


class Batch(NamedTuple):
    """Experts that are ready to be multiplied. They stay in place until the next batch is asked for."""

    experts: np.ndarray
    memory: np.ndarray
    starts: np.ndarray  # where each one's record begins in `memory`


class ExpertCache:
    def __init__(
        self,
        reader: Reader,
        sizes: Mapping[int, int],
        shape: tuple[int, int],
        capacity: int,
        new_policy: NewPolicy,
        new_predictor: NewPredictor | None,
        probes: Probes,
    ) -> None:
        """`sizes` is the bytes of one expert, by layer, and `shape` is [layers, E]. `capacity` is the most bytes."""
        self.reader, self.probes = reader, probes
        self.new_policy, self.new_predictor = new_policy, new_predictor
        self.ledger = Ledger(sizes, capacity, np.zeros(shape), new_policy, new_predictor)
        self.uses = np.zeros(shape, np.int64)  # tokens that chose each expert
        self.stall_seconds = 0.0
        self.stalls: deque[tuple[float, float]] = deque(maxlen=HISTORY)  # when the latest began and ended
        self._spare = WINDOW * max(sizes.values(), default=0)
        counts = {size: min(capacity // size, layers * shape[1]) for size, layers in Counter(sizes.values()).items()}
        slots = {size: count + WINDOW + reader.threads for size, count in counts.items()}
        self._slots = Slots(slots, capacity + self._spare)
        # Each cached or guessed expert's read. One is removed before its slot is reused, so a DONE one is always good.
        self._reads: dict[Key, Read] = {}
        self._abandoned: list[Read] = []  # no longer wanted, but still writing to their slots
        self._interrupted = False  # set while the books are changing, so it stays set after an error or Ctrl-C

    def fetch(self, layer: int, chosen: np.ndarray) -> Iterator[Batch]:
        """Start reading what the tokens of chosen [T, K] need. Each distinct expert then comes in one batch."""
        self._begin()
        request = Request.of(layer, chosen)
        hits, foreseen, missing, dropped = self.ledger.request(request)
        self._drop(dropped)
        picks = np.bincount(chosen.ravel(), minlength=self.uses.shape[1])
        self.uses[layer] += picks
        self.probes.memory_bytes += len(request.experts) * self.ledger.sizes[layer]
        if self.probes.listeners:
            outcome = {"misses": [e for _, e in missing], "foreseen": [e for _, e in foreseen], "dropped": dropped}
            self.probes.emit("experts", layer=layer, experts=request.experts, capacity=self.ledger.capacity, **outcome)

        ready, reading, waiting = [], [], deque(missing)
        for key in hits + foreseen:
            read = self._reads[key]
            if read.state == DONE:
                ready.append(read)
            else:
                self.reader.hurry(read)
                reading.append(read)
        self._read_on(waiting, reading)
        return self._batches(self.ledger.sizes[layer], picks, ready, reading, waiting)

    def wants_guesses(self) -> bool:
        """A listener always does, so that a trace can be replayed with any cache."""
        some_missing = len(self.ledger.cached) < len(self.ledger.sizes) * self.uses.shape[1]
        return bool(self.probes.listeners or (self.ledger.predictor and some_missing))

    def guess(self, layer: int, candidates: list[int]) -> None:
        """After `fetch`, and before its batches: `layer` comes next, and may choose these, best first."""
        guesses, evicted = self.ledger.guess(layer, candidates)
        self._drop(evicted)
        for key in guesses:
            self._reads[key] = self._start(key, GUESS)
        if self.probes.listeners:
            self.probes.emit("guess", layer=layer, candidates=candidates, guesses=guesses, dropped=evicted)

    def resize(self, capacity: int) -> None:
        """Give way to the KV cache, or take back what it has left."""
        if capacity != self.ledger.capacity:
            self._begin()
            self._drop(dropped := self.ledger.resize(capacity))
            for read in self._abandoned:
                read.wait()
            self._drop([])
            self._slots.trim(capacity + self._spare)
            self._interrupted = False
            self.probes.emit("resize", capacity=capacity, dropped=dropped)

    def restart(self, hottest_first: Sequence[Key], routing_ema: np.ndarray, pinned: Sequence[Key] = ()) -> None:
        """Start over with a new policy and as many of these experts as fit. Missing ones are read in the background."""
        self._interrupted = True
        self.reader.settle()
        old = self.ledger
        ledger = Ledger(old.sizes, old.capacity, routing_ema, self.new_policy, self.new_predictor, pinned)
        ledger.counts, keys = old.counts, ledger.preload(hottest_first)
        self._reads = {key: read for key in keys if (read := self._reads.get(key)) and read.state == DONE}
        self.ledger, self._abandoned = ledger, []
        self._slots.limit = ledger.capacity + self._spare
        self._slots.release_all_but((len(read.slot), read.start) for read in self._reads.values())
        for key in keys:
            if key not in self._reads:
                self._reads[key] = self._start(key, WARMING)
        self._interrupted = False
        self.probes.emit("restart", cached=keys, pinned=pinned, routing_ema=routing_ema, capacity=ledger.capacity)

    def renew(self, keys: Iterable[Key] | None = None) -> None:
        """Keep the contents, and start the policy anew from them: all its state is then known to a listener."""
        ema, keys = self.ledger.routing_ema, self.ledger.cached if keys is None else keys
        self.restart(sorted(sorted(keys), key=ema.item, reverse=True), ema, sorted(self.ledger.pinned))

    def finish_warming(self) -> None:
        for read in list(self._reads.values()):
            read.wait()

    def close(self) -> None:
        self.reader.settle()
        self._reads, self._abandoned, self._slots = {}, [], Slots({}, 0)

    def _begin(self) -> None:
        if self._interrupted:  # keep the experts that arrived whole, and trust nothing else
            self.renew([key for key, read in self._reads.items() if read.state == DONE])
        self._interrupted = True

    def _batches(
        self, size: int, picks: np.ndarray, ready: list[Read], reading: list[Read], waiting: deque[Key]
    ) -> Iterator[Batch]:
        """Experts that have just arrived go first, which frees the window for more. Hits fill the gaps."""
        pool = self._slots.pools[size]
        while ready or reading:
            arrived = [read for read in reading if read.state == DONE]
            if not arrived and not ready:
                self._wait(reading)
                continue
            if waiting:
                batch = _first_few(arrived[: WINDOW // 2] or ready[: WINDOW // 2], picks)
            else:
                batch = _first_few(arrived + ready, picks)
            yield Batch(np.array([r.key[1] for r in batch]), pool.memory, np.array([r.start for r in batch]))
            if not reading and len(batch) == len(ready):  # the usual case, when all were hits
                break

            done = set(batch)
            for read in arrived:
                if read in done and read.key not in self._reads:  # it only passed through
                    self._slots.release(size, read.start)
            ready = [read for read in ready if read not in done]
            reading = [read for read in reading if read not in done]
            self._read_on(waiting, reading)
        self._interrupted = False

    def _wait(self, reading: list[Read]) -> None:
        read, began = reading[0], time.perf_counter()
        read.wait()
        self.stalls.append((began, ended := time.perf_counter()))
        self.stall_seconds += ended - began
        if read.state == FAILED:
            if read.error and read.priority == DEMAND:
                raise read.error
            reading[0] = self._reads[read.key] = Read(read.key, read.start, read.slot, DEMAND)  # it was only a guess
            self.reader.submit(reading[0])

    def _read_on(self, waiting: deque[Key], reading: list[Read]) -> None:
        while waiting and len(reading) < WINDOW:
            reading.append(read := self._start(waiting.popleft(), DEMAND))
            if read.key in self.ledger.cached:
                self._reads[read.key] = read

    def _start(self, key: Key, priority: int) -> Read:
        size = self.ledger.sizes[key[0]]
        start = self._slots.take(size)
        read = Read(key, start, self._slots.pools[size].memory[start : start + size], priority)
        self.reader.submit(read)
        return read

    def _drop(self, keys: list[Key]) -> None:
        """Free these experts' slots, and those of abandoned reads that have ended."""
        if keys or self._abandoned:
            reads, self._abandoned = [*self._abandoned, *map(self._reads.pop, keys)], []
            for read in reads:
                if read.state != RUNNING and self.reader.cancel(read):
                    self._slots.release(len(read.slot), read.start)
                else:
                    self._abandoned.append(read)


def _first_few(reads: list[Read], picks: np.ndarray) -> list[Read]:
    """As many as BATCH_PICKS allows, and at least one."""
    total = 0
    for count, read in enumerate(reads):
        total += picks.item(read.key[1])
        if count and total > BATCH_PICKS:
            return reads[:count]
    return reads
