"""Writes timed events in Chrome's Trace Event Format, which Perfetto opens. docs/lab.md lists the slices.

The file is a JSON object with a list of events. An event's "ph" is its type: "X" is a slice of a thread's track, "s"
and "f" are the ends of an arrow, "i" is an instant, and "M" names a track. A track's slices must nest.

Times are whole microseconds. With fractions, a viewer's rounding could make a slice overlap the next one.
"""

import functools
import json
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from laguna_lab.timing import ExpertRead, Positions, Stall, Work

VERSION = 1  # of the slices' names and arguments
MODEL, FIRST_READER = 1, 2  # the tracks' thread ids


class Label(NamedTuple):
    """A moment that the user has named."""

    name: str
    time: int


Event = Work | ExpertRead | Stall | Label


class ChromeTrace:
    """Turns events into JSON text, one at a time. Slices are formatted directly, as a long run has millions."""

    def __init__(self, began: int, used: Sequence[int]) -> None:
        """`used` has the sorted numbers of the prefetches and read-aheads that a layer then asked for."""
        self._began, self._used = began, used
        self._readers: set[int] = set()  # the tracks that have been named

    def text(self, events: Iterable[Event], about: dict[str, Any]) -> Iterator[str]:
        yield f'{{"traceEvents":[\n{_name("process", MODEL, about["model"])},\n{_name("thread", MODEL, "model")}'
        stalls: list[Stall] = []  # held back, since a slice must follow the slices that it lies in
        for event in events:
            if isinstance(event, Work):
                yield ",\n".join(["", *self._work(event, stalls)])
                stalls = []
            elif isinstance(event, ExpertRead):
                yield ",\n".join(["", *self._read(event)])
            elif isinstance(event, Stall):
                stalls.append(event)
            else:
                label = {"name": event.name, "cat": "label", "ph": "i", "s": "t", "ts": self._time(event.time)}
                yield ",\n" + json.dumps(label | {"pid": MODEL, "tid": MODEL})
        yield f'\n],\n"otherData":{json.dumps(about | {"format": "laguna-lab timeline", "version": VERSION})}}}\n'

    def _work(self, work: Work, stalls: list[Stall]) -> Iterator[str]:
        tokens = _tokens(work.positions)
        yield self._slice(MODEL, work.kind, "", work.began, work.ended, tokens)
        for part, layer, began, ended in work.parts():
            if layer < 0:
                yield self._slice(MODEL, part, "", began, ended, tokens)
            else:
                yield self._slice(MODEL, part, f" L{layer}", began, ended, f'{tokens},"layer":{layer}')
        for stall in stalls:
            yield from self._stall(stall, tokens)

    def _stall(self, stall: Stall, tokens: str) -> Iterator[str]:
        read = stall.read
        which, arguments = _expert(read)
        yield self._slice(MODEL, "stall", which, stall.began, stall.ended, f'{tokens},{arguments},"for":"{read.cause}"')
        # Each end of an arrow belongs to the slice around it. So it lies just before that slice's end.
        tail, head = self._time(read.ended) - 1, self._time(stall.ended) - 1
        if tail > self._time(read.began) and head > self._time(stall.began):
            arrow = f'"name":"wait","cat":"wait","id":{read.number},"pid":{MODEL}'
            yield f'{{{arrow},"ph":"s","tid":{FIRST_READER + read.thread},"ts":{tail}}}'
            yield f'{{{arrow},"ph":"f","bp":"e","tid":{MODEL},"ts":{head}}}'

    def _read(self, read: ExpertRead) -> Iterator[str]:
        if (track := FIRST_READER + read.thread) not in self._readers:
            self._readers.add(track)
            yield _name("thread", track, "reader")  # a viewer adds the thread id
        kind, (which, arguments) = read.cause, _expert(read)
        if not read.nbytes:
            kind = f"failed {kind}"
        elif kind in ("prefetch", "read-ahead") and not self._was_used(read):
            kind = f"wasted {kind}"
        arguments += f',"bytes":{read.nbytes}' + (f",{_tokens(read.positions)}" if read.positions else "")
        yield self._slice(track, kind, which, read.began, read.ended, arguments)

    def _was_used(self, read: ExpertRead) -> bool:
        place = bisect_left(self._used, read.number)
        return place < len(self._used) and self._used[place] == read.number

    def _slice(self, track: int, kind: str, which: str, began: int, ended: int, arguments: str) -> str:
        start = self._time(began)
        place = f'"pid":{MODEL},"tid":{track},"ts":{start},"dur":{self._time(ended) - start}'
        return f'{{"name":"{kind}{which}","cat":"{kind}","ph":"X",{place},"args":{{{arguments}}}}}'

    def _time(self, nanoseconds: int) -> int:
        """A read that was running when the timeline began is cut off at 0."""
        return (nanoseconds - self._began) // 1000 if nanoseconds > self._began else 0


def _name(of: str, track: int, name: str) -> str:
    return json.dumps({"name": f"{of}_name", "ph": "M", "pid": MODEL, "tid": track, "args": {"name": name}})


def _expert(read: ExpertRead) -> tuple[str, str]:
    """The end of a slice's name, and its arguments."""
    layer, expert = read.key
    return f" L{layer} E{expert}", f'"layer":{layer},"expert":{expert},"read":{read.number}'


@functools.lru_cache(8)
def _tokens(positions: Positions) -> str:
    """A lone token's `position`, or else the `positions` of each sequence as text, such as "7, 0-511"."""
    if len(positions) == 1 and positions[0][1] == 1:
        return f'"position":{positions[0][0]}'
    spans = (f"{first}-{first + count - 1}" if count > 1 else str(first) for first, count in positions)
    return f'"positions":"{", ".join(spans)}"'
