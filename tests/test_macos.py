"""The branches for macOS, run on any POSIX system with stand-ins for what only macOS has."""

import errno
import mmap
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from laguna_lab.system.cores import cpu_name, fast_cores
from laguna_lab.system.direct_io import ALIGNMENT, DiskFile
from laguna_lab.system.files import atomic_write
from laguna_lab.system.memory import give_back, map_memory, mapped_zeros
from laguna_lab.weights.container.writer import write_file

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-ins for macOS need POSIX beneath them")


@pytest.fixture
def macos(monkeypatch):
    """Its `calls` are those of fcntl, each with the size of its file then. They fail once it `refuses`."""

    def fcntl(file, command, *argument):
        system.calls.append((command, *argument, os.fstat(file if isinstance(file, int) else file.fileno()).st_size))
        if system.refuses:
            raise OSError(errno.ENOTSUP, "Operation not supported")

    system = SimpleNamespace(fcntl=fcntl, F_NOCACHE="nocache", F_FULLFSYNC="fullfsync", calls=[], refuses=False)
    monkeypatch.setitem(sys.modules, "fcntl", system)
    monkeypatch.setattr(sys, "platform", "darwin")
    for name in ("O_DIRECT", "posix_fadvise", "posix_fallocate"):
        monkeypatch.delattr(os, name, raising=False)
    return system


@pytest.mark.parametrize("refuses", [False, True])
def test_writes_and_reads_pass_the_page_cache_by(macos, tmp_path, refuses):
    macos.refuses, data = refuses, np.random.default_rng(0).bytes(ALIGNMENT)
    write_file(tmp_path / "a", [data])
    file, buffer = DiskFile(tmp_path / "a"), mapped_zeros((ALIGNMENT,))
    file.read(0, buffer)
    file.close()
    assert (file.direct, buffer.tobytes()) == (not refuses, data)
    assert macos.calls == [("nocache", 1, 0), ("fullfsync", ALIGNMENT), ("nocache", 1, ALIGNMENT)]


def test_the_drive_is_flushed_for_a_file_and_for_its_name(macos, tmp_path):
    with atomic_write(tmp_path / "a") as file:
        file.write(b"new")
    assert macos.calls == [("fullfsync", 3), ("fullfsync", tmp_path.stat().st_size)]


def test_pages_that_are_given_back_are_replaced(macos):
    array = np.frombuffer(memory := map_memory(4 * mmap.PAGESIZE), np.uint8)
    array[:] = 7
    give_back(memory, 1, 3 * mmap.PAGESIZE)
    assert [set(page) for page in array.reshape(4, -1)] == [{7}, {0}, {0}, {7}]
    array[:] = 9
    assert set(array) == {9}


@pytest.mark.parametrize(
    ("levels", "cores"),
    [
        pytest.param([("Performance", 8), ("Efficiency", 4)], 8, id="M2 Pro"),
        pytest.param([("Super", 4), ("Efficiency", 6)], 4, id="M5"),
        pytest.param([("Super", 6), ("Performance", 12)], 18, id="M5 Max"),
        pytest.param([("Super", 2), ("Performance", 4), ("Efficiency", 8)], 6, id="three levels"),
        pytest.param([("", 8), ("", 2)], 8, id="no names"),
        pytest.param([], 12, id="no levels"),
    ],
)
def test_the_processor_is_asked_of_sysctl(macos, monkeypatch, levels, cores):
    values = {"machdep.cpu.brand_string": "Apple M2 Pro\n", "hw.nperflevels": f"{len(levels) or ''}\n"}
    for level, (name, count) in enumerate(levels):
        values |= {f"hw.perflevel{level}.name": f"{name}\n", f"hw.perflevel{level}.physicalcpu": f"{count}\n"}
    monkeypatch.setattr(subprocess, "run", lambda command, **_: SimpleNamespace(stdout=values.get(command[-1], "")))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 24 if logical else 12)
    assert (fast_cores(), cpu_name()) == (cores, "Apple M2 Pro")
