"""The processor: how many threads are worth running, and how busy other programs keep it.

A second thread on a core adds no memory bandwidth, a slow core holds up the others at the end of each kernel, and
threads beyond a container's quota get the whole process paused.
"""

import ctypes
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from .cgroups import cgroup_folders, setting

if sys.platform == "win32":
    from . import windows


def fast_cores() -> int:
    """The physical performance cores that this process may use."""
    if sys.platform == "linux":
        return linux_cores(os.sched_getaffinity(0))
    if sys.platform == "win32":
        return windows_cores(psutil.Process().cpu_affinity(), windows.processors())
    if sys.platform == "darwin" and (cores := _apple_cores()):
        return cores
    return psutil.cpu_count(logical=False) or 1


def yield_address() -> int:
    """The address of sched_yield, or its Windows equivalent, for kernels to call."""
    if sys.platform == "win32":
        function = ctypes.WinDLL("kernel32").SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def cpu_name() -> str:
    if sys.platform == "darwin":  # where `platform` says only "arm" or "i386"
        return _sysctl("machdep.cpu.brand_string") or platform.machine()
    with suppress(OSError, IndexError):
        return re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[0]
    return platform.processor() or platform.machine()


def _apple_cores() -> int:
    """The cores of every performance level but "Efficiency". An M5 Pro has two such: "Super" and "Performance"."""
    levels = range(int(_sysctl("hw.nperflevels") or 0))  # the fastest first; older systems do not name them
    fast = [n for n in levels if n == 0 or _sysctl(f"hw.perflevel{n}.name") not in ("Efficiency", "")]
    return sum(int(_sysctl(f"hw.perflevel{n}.physicalcpu")) for n in fast)


def _sysctl(name: str) -> str:
    """A macOS sysctl value, or "" if there is none. The path is absolute, since a service's PATH may lack /usr/sbin."""
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True).stdout.strip()


def windows_cores(allowed: Collection[int], processors: Iterable[tuple[int, int, int, int]]) -> int:
    """Count the cores of the highest efficiency class, which are the fastest."""
    classes = {(group, core): rank for group, number, core, rank in processors if number in allowed}
    return max(list(classes.values()).count(max(classes.values(), default=0)), 1)


def linux_cores(allowed: Iterable[int], root: Path = Path("/")) -> int:
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in allowed}
    power = {cpu: int(setting(folder / "cpu_capacity") or 0) for cpu, folder in folders.items()}  # only Arm has this
    fast = {cpu for cpu in folders if 2 * power[cpu] >= max(power.values())}
    fast = fast - _numbers(setting(root / "sys/devices/cpu_atom/cpus")) or fast  # Intel's efficiency cores
    cores = {setting(folders[cpu] / "topology/thread_siblings_list") or cpu for cpu in fast}
    return max(min([len(cores), *_quotas(root)]), 1)


def _quotas(root: Path) -> Iterator[int]:
    for _, folder in cgroup_folders(root):
        older = [setting(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = setting(folder / "cpu.max").split() or older
        if quota.isdigit() and period.isdigit():  # or else it is "max", -1 or absent
            yield round(int(quota) / int(period))


def _numbers(ranges: str) -> set[int]:
    """Parse a CPU list such as 0-3,8."""
    ends = [part.split("-") for part in ranges.split(",") if part]
    return {number for each in ends for number in range(int(each[0]), int(each[-1]) + 1)}


class SpareCores:
    """Measures how many logical cores other programs leave free."""

    def __init__(self) -> None:
        self._began, self._spare_seconds = time.perf_counter(), _spare_seconds()

    def since_start(self) -> float:
        return (_spare_seconds() - self._spare_seconds) / (time.perf_counter() - self._began)


def _spare_seconds() -> float:
    """The time that all cores have spent idle, waiting for a disk, or on this process."""
    times = psutil.cpu_times()
    return times.idle + getattr(times, "iowait", 0) + time.process_time()
