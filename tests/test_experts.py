import os
import random
import threading
import time

import numpy as np
import pytest

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.checkpoints.checkpoint import Checkpoint
from laguna_lab.experts.ledger import Ledger
from laguna_lab.experts.policy import LRU, POLICIES
from laguna_lab.experts.reader import ExpertReader
from laguna_lab.store.convert import choose_precision, write_container

from .tiny import PROMPT


def request(ledger, layer, *experts):
    keys = [(layer, expert) for expert in experts]
    ledger.policy.requested(keys)
    return ledger.admit(keys)


def test_lru_looks_all_up_before_it_admits():
    ledger = Ledger(LRU(), 3, {0: 1})
    request(ledger, 0, 1, 2, 3)
    assert request(ledger, 0, 0, 1).evicted == [(0, 2)]  # 1 is the oldest, but this event needs it
    assert request(ledger, 0, 4).evicted == [(0, 3)]


def test_capacity_is_in_bytes_and_an_event_may_take_rounds():
    ledger = Ledger(LRU(), 4, {0: 1, 1: 2})
    request(ledger, 0, 0, 1, 2, 3)
    assert request(ledger, 1, 0).evicted == [(0, 0), (0, 1)]
    assert request(ledger, 1, 5, 6, 0) == ([(1, 0), (1, 5)], [(0, 2), (0, 3)], [(1, 6)])
    assert ledger.used == 4


@pytest.mark.parametrize("slots", [12, 20, 48])
def test_the_counts_are_those_of_a_plain_lru(container, slots):
    queue, counts = [], {"hits": 0, "misses": 0}

    def replay(event, data):
        if event == "experts":
            keys = [(data["layer"], expert) for expert in data["experts"]]
            hits, misses = [key for key in keys if key in queue], [key for key in keys if key not in queue]
            assert data["misses"] == [expert for _, expert in misses]
            queue[:] = ([key for key in queue if key not in hits] + hits + misses)[-slots:]
            counts["hits"] += len(hits)
            counts["misses"] += len(misses)

    with laguna_lab.load(container(), expert_slots=slots) as model, model.probes.listening(replay):
        list(model.generate(PROMPT[:5], max_tokens=60, temperature=2, seed=0, stop_ids=[]))
        assert sum(pool.memory.nbytes for pool in model._experts._pools.values()) == slots * 4096
        stats = model.stats
    assert (stats.hits, stats.misses, stats.bytes_read) == (counts["hits"], counts["misses"], counts["misses"] * 4096)
    assert 0 < stats.hit_rate < 1
    assert stats.stall_seconds > 0


def test_experts_may_differ_in_size_by_layer(checkpoint, tmp_path):
    source = Checkpoint(checkpoint("laguna-s"))
    mixed = {"layers.2.experts.gate_up": "f32", "layers.3.experts.down": "int8"}
    write_container(source, tmp_path, choose_precision(source.spec, "int4", "int8") | mixed, {})
    runs = []
    for slots in (None, 1, 4):
        with laguna_lab.load(tmp_path, expert_slots=slots) as model:
            runs.append(b"".join(model.logits(PROMPT[:length]).tobytes() for length in (1, 50, 2, 3)))
    assert runs[0] == runs[1] == runs[2]


def test_a_policy_that_evicts_what_is_in_use_gets_an_error(container, monkeypatch):
    class Reckless(LRU):
        def evict(self, in_use):
            return next(iter(in_use))

    monkeypatch.setitem(POLICIES, "reckless", Reckless)
    with laguna_lab.load(container(), expert_slots=4, policy="reckless") as model:
        for _ in range(2):
            with pytest.raises(LagunaError, match="policy evicted"):
                model.logits(PROMPT)


def test_a_file_cut_short_under_a_running_model(own_container, model):
    path = own_container / "experts-002.safetensors"
    data = path.read_bytes()
    with laguna_lab.load(own_container) as running:
        os.truncate(path, len(data) - 6000)
        with pytest.raises(LagunaError, match="experts-002.safetensors is truncated"):
            running.logits(PROMPT)
        path.write_bytes(data)
        np.testing.assert_array_equal(running.logits(PROMPT), model.logits(PROMPT))


def test_no_half_filled_slot_is_used_after_ctrl_c(container, model, monkeypatch):
    expected, read, chance = model.logits(PROMPT[:20]), ExpertReader._read, random.Random(0)
    interrupting = True

    def troubled_read(reader, key, slot):
        slot[:] = 255
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.002)  # still busy when the interrupt comes
        elif interrupting and chance.random() < 0.3:
            raise KeyboardInterrupt
        read(reader, key, slot)

    monkeypatch.setattr(ExpertReader, "_read", troubled_read)
    with laguna_lab.load(container(), expert_slots=14) as troubled:
        for _ in range(15):
            interrupting = True
            with pytest.raises(KeyboardInterrupt):
                troubled.logits(PROMPT[:20])
            interrupting = False
            np.testing.assert_array_equal(troubled.logits(PROMPT[:20]), expected)


def test_reading_without_preadv(container, model, monkeypatch):
    expected = model.logits(PROMPT)
    monkeypatch.delattr(os, "preadv", raising=False)  # as on Windows
    with laguna_lab.load(container(), expert_slots=6) as other:
        np.testing.assert_array_equal(other.logits(PROMPT), expected)
