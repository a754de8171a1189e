"""Disks that fail, files that change, and Ctrl-C."""

import errno
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.system import direct_io as reads
from laguna_lab.system.direct_io import DiskFile
from laguna_lab.weights.container.expert_files import ExpertFiles
from .editing import flip
from .tiny import forced_logits

FILE = "experts-002.safetensors"


def flip_every_expert(path):
    for position in range(4096, path.stat().st_size, 4096):
        flip(path, position)


@pytest.mark.parametrize("direct_io", [True, False])
@pytest.mark.parametrize("by_rename", [True, False])
@pytest.mark.parametrize(
    ("damage", "message"), [(lambda p: os.truncate(p, 9000), "is truncated"), (flip_every_expert, "is damaged")]
)
def test_a_file_that_changes_under_a_running_model(own_container, expected, damage, message, by_rename, direct_io):
    path = own_container / FILE
    data = path.read_bytes()
    with laguna_lab.load(own_container, expert_slots=5, direct_io=direct_io) as model:
        assert forced_logits(model) == expected
        damage(path)
        for _ in range(2):
            with pytest.raises(LagunaError, match=f"{FILE} {message}"):
                forced_logits(model)
        if by_rename:
            path.unlink()
        path.write_bytes(data)
        assert forced_logits(model) == expected


@pytest.mark.parametrize("harmless", [lambda path: os.utime(path, (1, 1)), os.unlink])
def test_a_file_that_is_only_touched_or_unlinked_goes_on_working(own_container, expected, harmless):
    with laguna_lab.load(own_container, expert_slots=5) as model:
        harmless(own_container / FILE)
        assert forced_logits(model) == expected


def io_error(read, file, offset, buffer):
    buffer[:] = 255
    raise OSError(errno.EIO, "Input/output error")


def nothing_more(read, file, offset, buffer):
    buffer[:] = 255
    return 0


@pytest.mark.parametrize(
    ("fault", "message"), [(io_error, f"{FILE}: Input/output"), (nothing_more, f"{FILE} is trunc")]
)
def test_a_failing_disk_gives_an_error_and_then_recovers(container, expected, monkeypatch, fault, message):
    read, failing = DiskFile._read_some, False

    def troubled(file, *args):
        return fault(read, file, *args) if failing and file.path.name == FILE else read(file, *args)

    monkeypatch.setattr(DiskFile, "_read_some", troubled)
    with laguna_lab.load(container(), expert_slots=9, prefetch=0.01) as model:
        for prompt in (30, 1):  # in prefill, and in decode, where guesses fail first
            failing = True
            with pytest.raises(LagunaError, match=message):
                forced_logits(model, prompt)
            failing = False
            assert forced_logits(model) == expected


def test_a_guess_that_fails_is_read_again_when_it_is_needed(container, expected, monkeypatch):
    with laguna_lab.load(container(), expert_slots=14, prefetch=0.01) as model:
        cache, read = model.engine.cache, model.engine.cache.reader._read
        list(cache.fetch(1, np.array([[0, 1, 2]]), False))
        cache.reader._read = lambda key, slot: io_error(None, None, 0, slot)
        cache.prefetch(2, [3, 4, 5])
        for expert in (3, 4, 5):
            cache.reader.wait(cache._reads[2, expert])
        cache.reader._read = read
        assert sorted(e for batch in cache.fetch(2, np.array([[3, 4, 6]]), False) for e in batch[0]) == [3, 4, 6]
        assert forced_logits(model) == expected


@pytest.mark.parametrize(("direct_io", "most"), [(True, 4096 + 100), (False, 1000)])
def test_short_reads_are_continued(container, expected, monkeypatch, direct_io, most):
    read = DiskFile._read_some
    monkeypatch.setattr(DiskFile, "_read_some", lambda *args: min(read(*args), most))
    with laguna_lab.load(container(), expert_slots=5, direct_io=direct_io) as model:
        assert forced_logits(model) == expected


@pytest.mark.parametrize("refuses", ["to open", "to read"])
def test_where_there_is_no_direct_io(container, expected, monkeypatch, refuses):
    real_open, read_at, direct_files = reads._open, reads._read_at, []

    def open_or_refuse(path, direct):
        if direct and refuses == "to open":
            raise OSError(errno.EINVAL, "Invalid argument")
        direct_files.extend([file := real_open(path, direct)] * direct)
        return file

    def read_or_refuse(file, *args):
        if file in direct_files:
            raise OSError(errno.EINVAL, "Invalid argument")
        return read_at(file, *args)

    monkeypatch.setattr(reads, "_open", open_or_refuse)
    monkeypatch.setattr(reads, "_read_at", read_or_refuse)
    with laguna_lab.load(container(), expert_slots=6) as model:
        assert (model.direct_io, forced_logits(model)) == (False, expected)
    assert all(file.closed for file in direct_files)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="Windows has no such timer")
@pytest.mark.parametrize("direct_io", [True, False])
def test_a_host_programs_signal_handler_has_no_effect(container, expected, direct_io):
    signals, before = [], signal.signal(signal.SIGALRM, lambda *_: signals.append(1))
    try:
        with laguna_lab.load(container(), expert_slots=2, direct_io=direct_io) as model:
            signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
            assert forced_logits(model) == expected
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert signals


@pytest.mark.thorough
def test_ctrl_c_at_any_line_leaves_a_model_that_works(container, monkeypatch):
    chance, read = random.Random(0), ExpertFiles.read
    with laguna_lab.load(container(), profile=False) as model:
        expected = forced_logits(model, 4, 7)

    def slow(files, key, slot):
        slot[:] = 255
        time.sleep(0.0003)  # still busy when the interrupt comes
        read(files, key, slot)

    def interrupt(frame, event, _):
        nonlocal lines
        if f"{os.sep}experts{os.sep}" not in frame.f_code.co_filename:
            return None
        # A trace function also runs just before a `with` block lets go of its lock, where a signal's handler cannot.
        lines -= event == "line" and not model.engine.cache.reader._lock.locked()
        if lines == 0:
            raise KeyboardInterrupt
        return interrupt

    monkeypatch.setattr(ExpertFiles, "read", slow)
    with laguna_lab.load(container(), expert_slots=14, prefetch=0.01) as model:
        for _ in range(120):
            for _ in range(chance.randint(1, 2)):  # the second may strike while the first is being cleared up
                lines = chance.randint(1, chance.choice([300, 2000]))
                sys.settrace(interrupt)
                try:
                    with pytest.raises(KeyboardInterrupt):
                        forced_logits(model, 4, 7)
                finally:
                    sys.settrace(None)
            assert forced_logits(model, 4, 7) == expected
        cache = model.engine.cache
        (pool,) = cache._slots.pools.values()
        held = *cache._reads.values(), *cache._ahead.values(), *cache._abandoned
        starts = [*pool.free, *pool.untouched, *(read.start for read in held)]
        assert sorted(starts) == list(range(0, len(pool.memory), pool.size))  # no slot is lost, or held twice


@pytest.mark.parametrize(
    ("name", "position"),
    [(FILE, -1), (FILE, 20), ("dense.safetensors", 50_000), ("tokenizer.json", 99), ("manifest.json", None)],
)
def test_verify_finds_a_flipped_byte(cli, own_container, name, position):
    assert cli("verify", own_container)[:2] == (0, f"All 11 files of {own_container} are sound.\n")
    flip(own_container / name, position or (own_container / name).read_bytes().index(b"500000"))
    code, _, err = cli("verify", own_container)
    assert (code, err.count("is damaged")) == (1, 1)
    assert f"{own_container / name} is damaged" in err


def test_verify_names_every_fault(cli, own_container):
    (own_container / FILE).unlink()
    os.truncate(own_container / "experts-001.safetensors", 0)
    err = cli("verify", own_container)[2]
    assert f"{FILE} is missing" in err
    assert "experts-001.safetensors is damaged" in err


SHARE = """
import hashlib, sys, laguna_lab
def watch(event, args):
    if event in ("open", "os.mkdir", "os.rename", "os.remove") and str(args[0]).startswith(sys.argv[1]):
        assert event == "open" and args[2] & 3 == 0, args  # root may write anywhere, so permissions would prove nothing
sys.addaudithook(watch)
with laguna_lab.load(sys.argv[1], expert_slots=5, threads=1) as model:
    print(hashlib.sha256(b"".join(model.logits(range(n, 200)).tobytes() for n in range(5))).hexdigest())
"""


def test_two_processes_share_a_container_and_never_write_to_it(container, model, models_folder):
    def run(_):
        return subprocess.run([sys.executable, "-c", SHARE, container()], capture_output=True, text=True, check=True)

    first, second = ThreadPoolExecutor(2).map(run, range(2))
    assert (first.stdout, first.stderr, second.stderr) == (second.stdout, "", "")
    assert model.engine.profile.read().sum() == 2 * sum(range(196, 201)) * 12  # neither lost the other's uses
