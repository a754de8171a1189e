"""Atomic writes, locks, reads and memory, as the operating system gives them."""

import errno
import mmap
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from laguna_lab import LagunaError
from laguna_lab.system.direct_io import ALIGNMENT, DiskFile
from laguna_lab.system.files import atomic_write, preallocate
from laguna_lab.system.gpu_runtimes import GPU_RUNTIMES, call_gpu_runtime
from laguna_lab.system.locks import file_lock
from laguna_lab.system.memory import give_back, map_memory, mapped_zeros
from laguna_lab.system.text_files import read_text


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("sole_writer", [False, True])
@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "Disk full")])
def test_a_file_is_the_old_one_or_the_whole_new_one(tmp_path, sole_writer, fault):
    (path := tmp_path / "a").write_bytes(b"old")

    def write(fails):
        with atomic_write(path, sole_writer=sole_writer) as file:
            file.write(b"new")
            file.flush()
            assert path.read_bytes() == b"old"
            if fails:
                raise fault

    with pytest.raises(type(fault)):
        write(fails=True)
    assert contents(tmp_path) == {"a": b"old"}
    write(fails=False)
    assert contents(tmp_path) == {"a": b"new"}


def test_two_writers_of_one_path_do_not_mix(tmp_path):
    path = tmp_path / ("a" * 255)  # the longest name, so a draft's cannot be made from it
    path = Path(f"\\\\?\\{path}") if sys.platform == "win32" else path  # which lifts the limit of 260 characters
    with atomic_write(path) as first, atomic_write(path) as second:
        first.write(b"first")
        second.write(b"the second")
    assert contents(path.parent) == {path.name: b"first"}


def test_a_file_is_replaced_though_a_reader_has_it_open_for_a_moment(tmp_path, monkeypatch):
    (path := tmp_path / "a").write_bytes(b"old")
    with path.open("rb") as reader:
        monkeypatch.setattr(time, "sleep", lambda seconds: reader.close())
        with atomic_write(path) as file:
            file.write(b"new")
    assert contents(tmp_path) == {"a": b"new"}


@pytest.mark.parametrize(("platform", "tries"), [("win32", 8), ("linux", 1)])
def test_a_rename_that_is_always_refused_loses_nothing(tmp_path, monkeypatch, platform, tries):
    (path := tmp_path / "a").write_bytes(b"old")
    refused = []

    def refuse(old, new):
        refused.append(new)
        raise PermissionError(errno.EACCES, "Access is denied")

    with monkeypatch.context() as patched:
        patched.setattr(os, "replace", refuse)
        patched.setattr(time, "sleep", lambda seconds: None)
        patched.setattr(sys, "platform", platform)
        with pytest.raises(PermissionError), atomic_write(path) as file:
            file.write(b"new")
    assert (refused, contents(tmp_path)) == ([path] * tries, {"a": b"old"})


def test_a_sole_writer_clears_the_draft_that_a_kill_left(tmp_path):
    (tmp_path / "a.new").write_bytes(b"half of a longer one")
    with atomic_write(tmp_path / "a", sole_writer=True) as file:
        file.write(b"new")
    assert contents(tmp_path) == {"a": b"new"}


@pytest.mark.parametrize("durable", [True, False])
def test_the_bytes_reach_the_disk_before_the_name(tmp_path, monkeypatch, durable):
    path, synced = tmp_path / "a", []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor), path.exists())))
    with atomic_write(path, durable=durable) as file:
        file.write(b"new")
    assert [(status.st_size, named) for status, named in synced[:1]] == [(3, False)] * durable
    if os.name == "posix":
        assert [(status.st_ino, named) for status, named in synced[1:]] == [(tmp_path.stat().st_ino, True)] * durable


@pytest.mark.parametrize("private", [True, False])
def test_who_may_read_what_is_written(tmp_path, private):
    (tmp_path / "plain").touch()
    with atomic_write(tmp_path / "a", private=private):
        pass
    usual = (tmp_path / "plain").stat().st_mode
    assert (tmp_path / "a").stat().st_mode == (usual & ~0o077 if private and os.name == "posix" else usual)


@pytest.mark.skipif(os.name != "posix", reason="Windows has no modes")
@pytest.mark.parametrize("private", [True, False])
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_a_replaced_file_keeps_its_mode_and_group(tmp_path, private, mode):
    (path := tmp_path / "a").touch()
    group = 4321 if os.geteuid() == 0 else max([os.getegid(), *os.getgroups()])
    os.chown(path, -1, group)
    path.chmod(mode)
    with atomic_write(path, private=private) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == mode  # before any byte is written
    assert (path.stat().st_mode & 0o777, path.stat().st_gid) == (mode, group)


def test_an_error_names_the_file_and_not_its_draft(tmp_path):
    with pytest.raises(FileNotFoundError) as raised, atomic_write(path := tmp_path / "absent" / "a"):
        pass
    assert raised.value.filename == str(path)
    assert str(raised.value).endswith(repr(str(path)))


@pytest.mark.parametrize("can_reserve", [True, False])
def test_preallocating_keeps_what_was_written(tmp_path, monkeypatch, can_reserve):
    if not can_reserve:
        monkeypatch.delattr(os, "posix_fallocate", raising=False)
    with (tmp_path / "a").open("wb") as file:
        file.write(b"head")
        preallocate(file, 10)
    assert contents(tmp_path) == {"a": b"head" + bytes(6)}


def test_a_lock_is_waited_for_and_then_removed(tmp_path):
    path, waiting, order = tmp_path / "lock", threading.Event(), []

    def second():
        with file_lock(path, on_wait=waiting.set, remove=True):
            order.append("second")

    with file_lock(path, on_wait=lambda: order.append("waited"), remove=True):
        with pytest.raises(TimeoutError), file_lock(path, 0.01):
            pass
        (thread := threading.Thread(target=second)).start()
        assert waiting.wait(10)
        order.append("first")
    thread.join()
    assert (order, path.exists()) == (["first", "second"], False)


def test_a_lock_ends_with_its_process(tmp_path):
    hold = "import filelock, sys; (lock := filelock.FileLock(sys.argv[1])).acquire(); print(flush=True); input()"
    command, pipe = [sys.executable, "-c", hold, tmp_path / "lock"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as holder:
        holder.stdout.readline()
        with pytest.raises(TimeoutError), file_lock(tmp_path / "lock", 0):
            pass
        holder.kill()
    with file_lock(tmp_path / "lock", 10):
        pass


def has_direct_io(folder):
    """Asks the file system itself. On Linux, some refuse O_DIRECT, at the open or at the first read."""
    if sys.platform != "linux":
        return True
    (path := folder / "probe").write_bytes(bytes(ALIGNMENT))
    try:
        with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
            return file.readinto(mmap.mmap(-1, ALIGNMENT)) == ALIGNMENT
    except OSError:
        return False


@pytest.mark.parametrize("direct", [True, False])
def test_reading_to_the_end_of_a_file_and_beyond(tmp_path, direct):
    (tmp_path / "a").write_bytes(data := np.random.default_rng(0).bytes(2 * ALIGNMENT + 5))
    file, buffer = DiskFile(tmp_path / "a", direct), mapped_zeros((2 * ALIGNMENT,))
    file.read(ALIGNMENT, buffer, ALIGNMENT + 5)
    assert buffer[: ALIGNMENT + 5].tobytes() == data[ALIGNMENT:]
    with pytest.raises(LagunaError, match="truncated"):
        file.read(ALIGNMENT, buffer)
    file.close()


@pytest.mark.parametrize("direct", [True, False])
def test_threads_read_one_file_at_once_even_after_it_is_deleted(tmp_path, direct):
    pages = np.random.default_rng(0).integers(256, size=(256, ALIGNMENT), dtype=np.uint8)
    (path := tmp_path / "湖 é").write_bytes(pages.tobytes())
    buffers = mapped_zeros(pages.shape)
    with closing(DiskFile(path, direct)) as file, ThreadPoolExecutor(8) as pool:
        path.unlink()
        list(pool.map(lambda page: file.read(page * ALIGNMENT, buffers[page]), reversed(range(256))))
    assert (buffers == pages).all()
    assert file.direct == (direct and has_direct_io(tmp_path))


def test_an_offset_is_not_cut_to_32_bits(tmp_path):
    (tmp_path / "a").write_bytes(bytes(ALIGNMENT))
    with closing(DiskFile(tmp_path / "a")) as file, pytest.raises(LagunaError, match="truncated"):
        file.read(2**32, mapped_zeros((ALIGNMENT,)))


@pytest.mark.parametrize("name", ["absent", "."])
def test_what_cannot_be_opened_is_named(tmp_path, name):
    with pytest.raises(LagunaError, match=rf"^Cannot read {re.escape(str(tmp_path / name))}: [^.]+\.$"):
        DiskFile(tmp_path / name)


def test_giving_memory_back_spares_its_neighbours():
    pages = np.frombuffer(memory := map_memory(4 * mmap.PAGESIZE), np.uint8).reshape(4, -1)
    pages[:] = 7
    give_back(memory, 1, 3 * mmap.PAGESIZE)
    pages[1:3] = 9
    assert [set(page) for page in pages] == [{7}, {9}, {9}, {7}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["€", "café", "“±” Ça\nva\n" * 500], ids=len)
def test_text_reads_the_same_in_every_encoding(tmp_path, caplog, encoding, text):
    (tmp_path / "a").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_text(tmp_path / "a") == text
    assert ("Windows-1252" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize("data", [b"\x81\x8d", "café".encode("utf-16-le"), "café".encode("utf-16")[:-1]])
def test_bytes_that_are_no_text_are_refused(tmp_path, data):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(LagunaError, match="not text in a known encoding"):
        read_text(tmp_path / "a")


def test_a_gpu_runtime_that_is_not_installed(monkeypatch):
    monkeypatch.setitem(GPU_RUNTIMES, "cuda", ("cuda", "libabsent.so.1", "libabsent.so"))
    with pytest.raises(OSError, match="libabsent.so.1 cannot be loaded"):
        call_gpu_runtime("cuda", "GetDeviceCount")
