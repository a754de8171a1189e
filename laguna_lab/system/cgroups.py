"""Linux's control groups, through which a container or a systemd unit limits a process's cores and memory."""

from collections.abc import Iterator
from pathlib import Path


def cgroup_folders(root: Path) -> Iterator[tuple[str, Path]]:
    """This process's groups and those above them, each with its controller's name, which is empty in version 2."""
    for line in setting(root / "proc/self/cgroup").splitlines():
        _, controller, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        yield from ((controller, root / "sys/fs/cgroup" / controller / each) for each in (own, *own.parents))


def setting(path: Path) -> str:
    """The text of a file under /proc or /sys, or "" if this machine lacks it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
