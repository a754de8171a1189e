"""Downloading one large file over several connections, where that is faster, with its bytes still arriving in order.

A single connection to a distant server rarely fills a fast line. So blocks are fetched side by side, and those that
come early wait in memory. The file on disk only ever grows at its end: its size says where to go on after a kill, and
its checksum can be computed on the way.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing

from .repository import Repository

CONNECTIONS, BLOCK_BYTES = 8, 8 << 20  # their product is the most that memory holds, and that a kill loses
TRIAL_SECONDS = 2

Block = queue.SimpleQueue[bytes | BaseException]  # its pieces as they arrive, and then b"" or an error


def download(repository: Repository, file: str, start: int) -> Generator[bytes, None, None]:
    """A file's bytes from `start` to its end. One connection has a trial, then several; the faster does the rest."""
    end = repository.files[file].nbytes
    if end - start <= BLOCK_BYTES or not repository.takes_ranges(file):
        yield from repository.stream(file, start, end)
        return

    began, by_one = time.monotonic(), 0
    with closing(repository.stream(file, start, end)) as pieces:
        while time.monotonic() - began < TRIAL_SECONDS and (piece := next(pieces, b"")):
            by_one += len(piece)
            yield piece
    start, switched = start + by_one, time.monotonic()
    by_several = min(max(by_one, CONNECTIONS * BLOCK_BYTES), end - start)
    yield from in_parallel(repository, file, start, start + by_several)

    if by_one * (time.monotonic() - switched) > by_several * (switched - began):  # a mirror nearby, or a slow CPU
        yield from repository.stream(file, start + by_several, end)
    else:
        yield from in_parallel(repository, file, start + by_several, end)


def in_parallel(repository: Repository, file: str, start: int, stop: int) -> Iterator[bytes]:
    def fetch(first: int, block: Block) -> None:
        try:
            for piece in repository.stream(file, first, min(first + BLOCK_BYTES, stop)):
                block.put(piece)
            block.put(b"")
        except BaseException as error:
            block.put(error)

    under_way: deque[Block] = deque()
    for first in range(start, stop, BLOCK_BYTES):
        under_way.append(Block())
        # A daemon, since a connection that has stalled must not hold up Ctrl-C.
        threading.Thread(target=fetch, args=[first, under_way[-1]], daemon=True).start()
        if len(under_way) == CONNECTIONS:
            yield from _pieces(under_way.popleft())
    for block in under_way:
        yield from _pieces(block)


def _pieces(block: Block) -> Iterator[bytes]:
    while piece := block.get():
        if isinstance(piece, BaseException):
            raise piece
        yield piece
