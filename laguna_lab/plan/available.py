"""How much memory this process may take, and has taken."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# By the controller that /proc/self/cgroup names (none in version 2): its limits, its use, and the page cache in that.
_CGROUP_FILES = {
    "": (("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def available_memory(root: Path = Path("/")) -> int:
    """psutil sees only the host, not the limit of a container or of a systemd unit."""
    return min(psutil.virtual_memory().available, sys.maxsize, *_left_in_cgroups(root))


def _left_in_cgroups(root: Path) -> Iterator[int]:
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limits, usage, page_cache = _CGROUP_FILES[controller]
        own = Path(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controller / each for each in (own, *own.parents)):
            words = _text(folder / "memory.stat").split()
            stat = dict(zip(words[::2], words[1::2], strict=False))
            for limit in limits:
                with suppress(ValueError):  # absent, or "max"
                    used = int(_text(folder / usage) or 0) - sum(int(stat.get(name, 0)) for name in page_cache)
                    yield max(int(_text(folder / limit)) - max(used, 0), 0)


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def peak_rss_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # getrusage would count the peak of the process that started this one
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM:"))
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes, on macOS
