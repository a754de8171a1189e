"""The live cache and its reader."""

import gc
import os
import random
import threading
import time
from collections import Counter

import numpy as np
import psutil
import pytest

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.experts import reader
from laguna_lab.experts.cache import WINDOW
from laguna_lab.experts.lookup import POLICIES
from laguna_lab.experts.policies import LRU
from laguna_lab.experts.reader import Read, Reader
from laguna_lab.stats import DEMAND, PREFETCH, WARMING
from laguna_lab.weights.container.expert_files import ExpertFiles
from . import tiny
from .marks import thorough
from .tiny import PROMPT, forced_logits


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """More experts to a layer than the read window holds, in three sizes."""
    folder = tmp_path_factory.mktemp("mixed")
    source = tiny.write_checkpoint(folder / "source", {**tiny.CONFIGS["laguna-s"], "num_experts": 40})
    precision = {"layers.2.experts.gate_up": "f32", "layers.3.experts.gate_up": "int8"}
    return laguna_lab.convert(source, folder / "mixed", precision=precision)


@pytest.mark.parametrize("seed", [*range(6), *thorough(range(6, 30))])
def test_placement_and_timing_never_change_a_bit_or_a_decision(mixed, monkeypatch, seed):
    chance, read, kv = random.Random(seed), ExpertFiles.read, ["f16", "int8"][seed % 2]
    with laguna_lab.load(mixed, kv=kv, profile=False) as model:
        expected = model.logits(PROMPT[:50])[29:].tobytes()
    options = {
        "expert_slots": chance.choice([1, 2, 5, 12, 30, 100]),
        "policy": list(POLICIES)[seed % len(POLICIES)],
        "prefetch": chance.choice([False, True, 0.01]),
        "direct_io": chance.random() < 0.5,
        "threads": chance.randint(1, 3),
    }

    def late(files, key, slot):
        slot[:] = 255  # NaN, for whoever uses the slot too soon
        time.sleep(chance.choice([0, 0, 0.0002, 0.002]))
        read(files, key, slot)

    decisions = []
    for troubled in (False, True):
        if troubled:
            monkeypatch.setattr(ExpertFiles, "read", late)
            monkeypatch.setattr(reader, "THREADS", chance.choice([1, 3, 9]))
        with laguna_lab.load(mixed, kv=kv, profile=False, **options) as model:
            assert forced_logits(model) == expected, options
            decisions.append((model.engine.cache.index.counts, model.engine.cache.index.cached))
    assert decisions[0] == decisions[1]


@pytest.mark.parametrize("slots", [12, 20, 48])
def test_the_counts_of_decode_are_those_of_a_plain_lru(container, slots):
    queue, reported, counts = [], [], Counter()

    def replay(event, data):
        if event == "experts":
            reported.extend(data["misses"])
        for layer, chosen in zip(data["layers"], data["chosen"], strict=True) if event == "route" else ():
            keys = [(layer, expert) for expert in chosen.ravel().tolist()]
            hits, misses = [key for key in keys if key in queue], [key for key in keys if key not in queue]
            assert reported == sorted(expert for _, expert in misses)
            reported.clear()
            queue[:] = ([key for key in queue if key not in hits] + keys)[-slots:]
            counts.update(hits=len(hits), misses=len(misses))

    with (
        laguna_lab.load(container(), expert_slots=slots, policy="lru", prefetch=False) as model,
        tiny.listening(model, replay),
    ):
        list(model.generate([1], max_tokens=60, temperature=2, seed=0, stop_ids=[]))
        stats = model.stats
    assert (stats.hits, stats.misses, stats.bytes_read) == (counts["hits"], counts["misses"], counts["misses"] * 4096)
    assert (stats.prefetch_hits, stats.wasted_guesses) == (0, 0)
    assert 0 < stats.hit_rate < 1


def test_waiting_for_a_read_counts_as_a_stall(container, monkeypatch):
    read = ExpertFiles.read

    def slow(files, key, slot):
        time.sleep(0.05)
        read(files, key, slot)

    monkeypatch.setattr(ExpertFiles, "read", slow)
    with laguna_lab.load(container(), expert_slots=1, prefetch=False, profile=False) as model:
        list(model.generate([1], max_tokens=4, stop_ids=[]))
        stats = model.stats
    assert 0.05 < stats.stall_seconds < stats.prefill_seconds + stats.decode_seconds


def test_a_long_prompt_reads_each_expert_once_in_file_order_through_one_slot(mixed, monkeypatch):
    order, read = [], ExpertFiles.read
    monkeypatch.setattr(reader, "THREADS", 1)
    monkeypatch.setattr(ExpertFiles, "read", lambda files, key, slot: (order.append(key), read(files, key, slot)))
    with laguna_lab.load(mixed, expert_slots=1, ram="2GB", prefetch=False) as model:
        model.logits((PROMPT * 5)[:2048])
    assert len(order) > 140
    assert order == sorted(set(order))


def test_prefill_reads_for_the_next_layer_before_that_asks_and_reads_nothing_twice(mixed, monkeypatch):
    events, start = [], Reader.submit
    monkeypatch.setattr(Reader, "submit", lambda pool, read: (events.append(read), start(pool, read)))

    def note(event, data):
        if event == "experts":
            events.append(data["layer"])

    with laguna_lab.load(mixed, expert_slots=1, ram="2GB") as model, tiny.listening(model, note):
        model.logits(PROMPT[:200])
        stats = model.stats
    for layer in (2, 3, 4):
        early = [each for each in events[: events.index(layer)] if isinstance(each, Read) and each.key[0] == layer]
        assert len(early) == WINDOW
    reads = {each for each in events if isinstance(each, Read)}
    assert len(reads) == len({read.key for read in reads}) == stats.misses


def test_lookahead_foresees_misses_and_the_limit_follows_from_the_bytes(container):
    with laguna_lab.load(container("granite"), expert_slots=8) as model:
        forced_logits(model, 1, 100)
        stats, manifest = model.stats, model.engine.plan.manifest
    assert stats.misses > stats.prefetch_hits > 2 * stats.wasted_guesses > 0
    assert stats.misses <= stats.bytes_read / 4096 <= stats.misses + stats.wasted_guesses
    keys_and_values = 2 * 2 * 2 * 16 * 2 * sum(range(2, 101))  # layers, k and v, heads, size, bytes, positions
    assert stats.decode_memory_bytes == 99 * (manifest.dense_bytes + 6 * 4096) + keys_and_values
    disk, memory = stats.speeds()
    assert stats.limit_tok_s == pytest.approx(
        99 / max(stats.decode_bytes_read / disk, stats.decode_memory_bytes / memory)
    )


def test_demand_goes_before_guesses_and_guesses_before_warming(monkeypatch):
    monkeypatch.setattr(reader, "THREADS", 1)
    order, gate = [], threading.Event()
    pool = Reader(lambda key, slot: (gate.wait(), order.append(key)))
    priorities = {
        "first": DEMAND,
        "warm": WARMING,
        "guess": PREFETCH,
        "wrong": PREFETCH,
        "right": PREFETCH,
        "miss": DEMAND,
    }
    reads = {name: Read(name, 0, np.zeros(1), priority) for name, priority in priorities.items()}
    for read in reads.values():
        pool.submit(read)
    pool.hurry(reads["right"])
    assert pool.cancel(reads["wrong"])
    gate.set()
    pool.wait(reads["warm"])
    pool.close()
    assert order == ["first", "miss", "right", "guess", "warm"]


def test_after_settle_no_read_is_running_or_will_start():
    def fill(key, slot):
        time.sleep(0.002)
        slot[:] = 1

    pool, reads = Reader(fill), [Read((0, expert), 0, np.zeros(1), WARMING) for expert in range(200)]
    for read in reads:
        pool.submit(read)
    pool.wait(reads[0])
    pool.settle()
    done = [read.state == reader.DONE for read in reads]
    time.sleep(0.05)
    assert [bool(read.slot[0]) for read in reads] == done
    assert not all(done)
    pool.close()


def test_hits_are_multiplied_while_a_miss_is_being_read(container, monkeypatch):
    gate, read = threading.Event(), ExpertFiles.read
    monkeypatch.setattr(
        ExpertFiles, "read", lambda files, key, slot: (key[1] < 5 or gate.wait(), read(files, key, slot))
    )
    with laguna_lab.load(container()) as model:
        cache = model.engine.cache
        list(cache.fetch(1, np.array([[0, 1, 2]]), False))
        batches = cache.fetch(1, np.array([[9, 1, 2]]), False)
        first = next(batches)[0].tolist()
        gate.set()
        assert (first, [batch[0].tolist() for batch in batches]) == ([1, 2], [[9]])


def test_a_policy_that_evicts_what_is_in_use_gets_an_error(container):
    class Reckless(LRU):
        def victim(self, in_use):
            return next(iter(in_use), (0, 0))

    with laguna_lab.load(container(), expert_slots=4, policy=Reckless) as model:
        for _ in range(2):
            with pytest.raises(LagunaError, match="Reckless chose to evict"):
                model.logits(PROMPT)


def test_a_closed_or_dropped_model_leaves_no_thread_or_file(container):
    def held():
        readers = [thread for thread in threading.enumerate() if thread.name == "expert-reader"]
        return len(readers), len({file.path for file in psutil.Process().open_files() if "experts-" in file.path})

    gc.collect()
    gc.disable()
    try:
        closed, dropped = laguna_lab.load(container()), laguna_lab.load(container())
        forced_logits(closed), forced_logits(dropped)
        assert held()[1] == 4
        closed.close()
        del dropped
        deadline = time.monotonic() + 10
        while held() != (0, 0) and time.monotonic() < deadline:
            time.sleep(0.01)
        assert held() == (0, 0)
    finally:
        gc.enable()


def test_a_forked_process_gets_an_error_and_not_a_hang(model, monkeypatch):
    monkeypatch.setattr(os, "getpid", os.getppid)
    with pytest.raises(LagunaError, match="forked"):
        model.logits(PROMPT)
