"""Records a timeline of whatever a model does, for Perfetto.

During the run, events are only pickled to a temporary file. So the run is hardly slowed, and memory stays bounded.
They become JSON when the block ends.
"""

import gzip
import os
import pickle
import tempfile
import time
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from laguna_lab.api import Model, machine
from laguna_lab.errors import user_path
from laguna_lab.timing import Timed, Used, Work
from .chrome_trace import ChromeTrace, Event, Label
from .saving import check_writable, replacing

BATCH = 256  # events that are pickled at once


class Timeline:
    """A timer that keeps a model's events until they are written."""

    def __init__(self, folder: Path) -> None:
        """The temporary file is in `folder`, since the system's own may be in RAM."""
        self._file, self._size = tempfile.TemporaryFile(dir=folder), 0  # noqa: SIM115
        self._recent: list[Event] = []  # not yet in the file. Any thread appends to it
        self._used = array("q")  # the numbers of the prefetches and read-aheads that were used
        self._error: OSError | None = None
        self._began = time.perf_counter_ns()

    def label(self, name: str) -> None:
        """Mark this moment."""
        self._recent.append(Label(str(name), time.perf_counter_ns()))

    def _keep(self, event: Timed) -> None:
        if isinstance(event, Used):
            return self._used.extend(event.numbers)
        self._recent.append(event)
        if len(self._recent) >= BATCH and isinstance(event, Work):  # so only between passes, and by one thread
            self._move_to_file()

    def _move_to_file(self) -> None:
        batch, size = self._recent.copy(), self._size
        try:
            self._file.seek(size)
            size += self._file.write(pickle.dumps(batch))
        except OSError as error:  # the run goes on, and the block's end reports this
            self._error = error
        self._size, self._recent[: len(batch)] = size, []  # at once, so that Ctrl-C neither loses nor repeats a batch

    def _events(self) -> Iterator[Event]:
        self._file.seek(0)
        while self._file.tell() < self._size:
            yield from pickle.load(self._file)
        yield from self._recent.copy()

    def _write(self, path: Path, about: dict[str, Any]) -> None:
        np.frombuffer(self._used, np.int64).sort()
        with replacing(path) as file:
            if self._error:
                raise self._error
            compress = path.suffix.lower() == ".gz"
            with gzip.GzipFile("", "wb", 1, file) if compress else nullcontext(file) as out:
                out.writelines(map(str.encode, ChromeTrace(self._began, self._used).text(self._events(), about)))

    def _close(self) -> None:
        with suppress(OSError):  # a full disk refuses the buffer's last bytes
            self._file.close()


@contextmanager
def timeline(model: Model, path: str | os.PathLike[str]) -> Iterator[Timeline]:
    """Time all that the model does inside the block. The file is written at its end, after an error too."""
    check_writable(path := user_path(path).absolute())
    about = {"model": model.name, "synthetic": model.plan.manifest.synthetic, "backend": model.backend}
    about |= {"machine": machine(), "threads": model.threads, "lossy": model.lossy_settings}
    events = Timeline(path.resolve().parent)
    with ExitStack() as at_the_end:
        at_the_end.callback(events._close)
        with model.probes.timed(events._keep):
            at_the_end.callback(events._write, path, about)  # only now, so that a refused model replaces no file
            yield events
