"""How busy other programs keep the processors."""

import time

import psutil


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
