"""How much memory this process may take, and has taken."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from .cgroups import cgroup_folders, setting

# By cgroup controller ("" in version 2): the files of its limits and its usage, and its page cache counters.
_CGROUP_FILES = {
    "": (("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that are free within any limit of a container or a systemd unit. psutil sees only the host."""
    return min(psutil.virtual_memory().available, sys.maxsize, *_left_in_cgroups(root))


def _left_in_cgroups(root: Path) -> Iterator[int]:
    for controller, folder in cgroup_folders(root):
        if controller in _CGROUP_FILES:
            limits, usage, page_cache = _CGROUP_FILES[controller]
            words = setting(folder / "memory.stat").split()
            stat = dict(zip(words[::2], words[1::2], strict=False))
            for limit in limits:
                with suppress(ValueError):  # absent, or "max"
                    used = int(setting(folder / usage) or 0) - sum(int(stat.get(name, 0)) for name in page_cache)
                    yield max(int(setting(folder / limit)) - max(used, 0), 0)


def rss_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_rss_bytes() -> int:
    """The most memory that this process has had resident."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # getrusage would count the peak of the process that started this one
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM:"))
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes, on macOS
