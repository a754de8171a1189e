"""How far a request has come. Nothing here holds any of its text."""

from collections import deque
from dataclasses import dataclass
from typing import Literal

SPEED_SECONDS = 60.0  # the time left goes by the speed over this long: a chunk or more, since its layers differ


@dataclass(frozen=True)
class RequestStatus:
    """A request at one moment, as /profile lists it."""

    id: int
    route: str
    state: Literal["queued", "reading", "writing"]
    seconds: float  # since its arrival
    prompt_tokens: int
    reused_tokens: int
    read_tokens: int  # of the prompt, with the reused ones
    seconds_left: float | None  # until the prompt is read. None while that is not known
    written_tokens: int
    reasoning_tokens: int  # among the written ones


class PrefillProgress:
    """How much of a prompt has been read, and how long the rest will take. One thread reports, and any may look."""

    def __init__(self, total: int) -> None:
        self.total, self.reused, self.read = total, 0, 0
        self.began_at: float | None = None
        self.seconds_left: float | None = None
        self._reports = deque[tuple[float, float]]()  # the time, and the tokens read by then

    def report(self, read: float, reused: int, now: float) -> None:
        """The speed is measured between reports of computed tokens, so neither reuse nor a first wait counts in it."""
        reports = self._reports
        if reports and read <= reports[-1][1]:  # it was preempted, and reads a part again
            reports.clear()
        if read > reused:
            reports.append((now, read))
        while len(reports) > 2 and now - reports[1][0] >= SPEED_SECONDS:
            reports.popleft()
        then, read_then = reports[0] if reports else (now, read)
        self.seconds_left = (self.total - read) * (now - then) / (read - read_then) if read > read_then else None
        self.reused, self.read = reused, int(read)
        self.began_at = now if self.began_at is None else self.began_at

    def as_llama_cpp(self, now: float) -> dict[str, int]:
        """The `prompt_progress` of llama.cpp's server."""
        seconds = 0.0 if self.began_at is None else now - self.began_at
        return {"total": self.total, "cache": self.reused, "processed": self.read, "time_ms": round(1000 * seconds)}
