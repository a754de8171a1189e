"""The reader whose threads run no Python."""

import ctypes
import time
from contextlib import closing

import numpy as np
import pytest

import laguna_lab
from laguna_lab.experts import reader
from laguna_lab.experts.native_reader import NativeReader
from laguna_lab.experts.reader import DONE, FAILED, QUEUED, Read
from laguna_lab.kernels.ops.reads import FINISHED, IDLE_DEPTH
from laguna_lab.stats import DEMAND, PREFETCH, WARMING
from laguna_lab.system.events import HAS_EVENTS
from laguna_lab.system.memory import mapped_zeros
from laguna_lab.weights.container.container import Container
from laguna_lab.weights.container.expert_files import ExpertFiles
from .tiny import forced_logits

pytestmark = pytest.mark.skipif(not HAS_EVENTS, reason="only Linux has this reader")


@pytest.fixture
def files(container):
    with closing(ExpertFiles(Container(container()))) as files:
        yield files


RECORD_BYTES = 4096  # of the tiny Laguna


def new_read(expert, priority):
    return Read((1, expert), 0, mapped_zeros((RECORD_BYTES,)), priority)


def test_demand_goes_before_guesses_and_guesses_before_warming(files, monkeypatch):
    monkeypatch.setattr(reader, "THREADS", 1)
    with closing(NativeReader(files, 8)) as pool:
        pool._shared[IDLE_DEPTH] = 0  # as if the disk were busy
        warm, guess, wrong, right = reads = [new_read(0, WARMING), *(new_read(n, PREFETCH) for n in (1, 2, 3))]
        for read in reads:
            pool.submit(read)
        pool.hurry(right)
        pool.wait(right)
        assert pool.cancel(wrong)
        assert [read.state for read in reads] == [QUEUED, QUEUED, FAILED, DONE]
        pool._shared[IDLE_DEPTH] = 1
        pool.submit(new_read(4, DEMAND))
        pool.wait(warm)
        in_time = sorted(pool.history(), key=lambda each: each[1])
        assert [priority for priority, _, _ in in_time if priority != DEMAND] == [PREFETCH, WARMING]
        assert time.perf_counter() - 60 < in_time[0][1] <= in_time[-1][2] <= time.perf_counter()
    files.read(guess.key, expected := mapped_zeros((4096,)))
    assert expected.any()
    assert (guess.slot == expected).all()
    assert not wrong.slot.any()


def test_reads_go_on_while_python_holds_its_lock(files):
    with closing(NativeReader(files, 8)) as pool:
        pool.submit(first := new_read(0, DEMAND))
        pool.wait(first)
        time.sleep(0.2)  # until all threads have left Python
        pool._shared[IDLE_DEPTH] = 0
        for expert in range(6):
            pool.submit(new_read(expert, PREFETCH))
        holding_the_lock, one = ctypes.PyDLL(None), ctypes.c_uint64(1)
        pool._shared[IDLE_DEPTH] = 2
        holding_the_lock.eventfd_write(pool._wake.descriptor, one)
        holding_the_lock.usleep(1_500_000)
        assert pool._ranks.tolist().count(FINISHED) == 6


def test_the_readers_own_threads_hash_each_expert(files, monkeypatch):
    monkeypatch.setattr("xxhash.xxh3_64_hexdigest", None)  # which Python would call
    with closing(NativeReader(files, 8)) as pool:
        for expert in range(12):
            pool.submit(read := new_read(expert, DEMAND))
            pool.wait(read)
            assert (read.state, files.file(1).is_checked(expert)) == (DONE, True)


def test_a_read_that_fails_is_done_again_in_python(container, monkeypatch):
    with laguna_lab.load(container(), expert_slots=5, profile=False) as model:
        assert isinstance(model.engine.cache.reader, NativeReader)
        expected = forced_logits(model)
        for layer in model.cache.expert_bytes:
            monkeypatch.setattr(model.engine.cache.reader._files.file(layer).disk, "descriptor", -1)
        assert forced_logits(model) == expected


def test_settling_frees_every_slot(files):
    with closing(NativeReader(files, 8)) as pool:
        for _ in range(20):
            reads = [new_read(expert, WARMING) for expert in range(8)]
            for read in reads:
                pool.submit(read)
            pool.settle()
            assert all((read.state, bool(np.any(read.slot))) in ((DONE, True), (FAILED, False)) for read in reads)
