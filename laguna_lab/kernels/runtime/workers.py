"""The worker threads, which help the calling thread with a *launch*: some rows of a table of steps.

The caller posts a launch on a board, with a number of seats. Each worker that takes a seat runs the loop of tasks.py,
and so does the caller. Unlike in an OpenMP loop, the caller may first go back to Python, while the workers compute.

Workers never return to Python, so they need no GIL. An idle worker polls the board for a while, and then sleeps.
"""

import ctypes
import threading
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from laguna_lab.kernels import isa
from laguna_lab.kernels.isa import I32
from laguna_lab.kernels.jit import LAUNCH_LOCK, Variant, inline, kernel, max_threads
from laguna_lab.kernels.simd.atomics import add_to, exchange, load_shared
from laguna_lab.system.memory import mapped_zeros
from .arguments import read_words
from .tasks import DONE, TAKEN, WORDS, idle, raise_if_failed, work

# The board's words. Each line here is a cache line.
TABLE, FIRST, END, OFFERED = 0, 3, 4, 5  # the table's address and shape; the launch's rows; its seats
SEATS, LEFT = 8, 9  # the seats that are still free, and how many workers have left theirs
STOP = 16  # the row after which no thread goes on, and then its outcome
SLEEPERS = 24  # for each worker: whether it is asleep, and then the lock that it sleeps on
POLLS = 5000  # before a worker sleeps: a few milliseconds

_board = mapped_zeros((SLEEPERS + 2 * max_threads(),), "i8")
_workers: list[threading.Thread] = []
_in_use: list[object] = [None]  # the owner of the arrays that the workers may be using

# Python's own locks, whose C functions are the same on every system, and need no GIL.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
for _name in ("acquire_lock", "release_lock"):
    _address = ctypes.cast(ctypes.pythonapi[f"PyThread_{_name}"], ctypes.c_void_p).value
    llvmlite.binding.add_symbol(f"laguna_lab_{_name}", _address)


def run_steps(table: np.ndarray, first: int, end: int, threads: int) -> int:
    """Run these rows in order. Returns the first that asked for a pause, or `end`. The caller holds LAUNCH_LOCK."""
    if len(_workers) < threads - 1:
        _start_workers(threads - 1)
    return _launch(_board, table, first, end, min(threads - 1, len(_workers)), True)


def start_steps(table: np.ndarray, first: int, end: int, threads: int, owner: object) -> None:
    """Leave these rows, none of which may pause, to the workers. The next launch helps to finish them first.

    `owner` keeps the steps' arrays alive until `finish_steps`, which Ctrl-C may put off.
    """
    finish_steps(table, first)
    _in_use[0] = owner
    _launch(_board, table, first, end, min(threads - 1, len(_workers)), False)


def finish_steps(table: np.ndarray, row: int) -> None:
    _launch(_board, table, row, row, 0, True)
    _in_use[0] = None


def _start_workers(count: int) -> None:
    with LAUNCH_LOCK:
        Variant.declared(_serve).compile()
        while (number := len(_workers)) < min(count, max_threads()):
            _board[SLEEPERS + 2 * number + 1] = _new_lock()
            _workers.append(threading.Thread(target=_serve, args=(_board, number), name="worker", daemon=True))
            _workers[-1].start()


@kernel("i8[::1], i8[:, ::1], i8, i8, i8, b1")
def _launch(board: np.ndarray, table: np.ndarray, first: int, end: int, seats: int, wait: bool) -> int:
    if board[TABLE]:
        _join(board, table)
    board[TABLE], board[TABLE + 1], board[TABLE + 2] = table.ctypes.data, len(table), WORDS
    board[FIRST], board[END], board[OFFERED], board[LEFT], board[STOP], board[STOP + 1] = first, end, seats, 0, end, 0
    exchange(board, SEATS, seats)
    for asleep in range(SLEEPERS, SLEEPERS + 2 * seats, 2):
        if load_shared(board, asleep) and exchange(board, asleep, 0):
            _release(board[asleep + 1])
    return _join(board, table) if wait else end


@inline
def _join(board: np.ndarray, any_table: np.ndarray) -> int:
    """Work on the posted launch until it is done, and take it off the board. A late worker is not waited for."""
    (table,) = read_words(board.ctypes.data + 8 * TABLE, (any_table,))
    work(table, board[FIRST], board[END], board[STOP : STOP + 2])
    seated, polls = board[OFFERED] - max(exchange(board, SEATS, 0), 0), 0
    while load_shared(board, LEFT) < seated:
        idle(polls := polls + 1)
    for step in range(board[FIRST], min(board[STOP] + 1, board[END])):
        table[step, TAKEN] = table[step, DONE] = 0
    board[TABLE] = 0
    raise_if_failed(board[STOP + 1])
    return board[STOP]


@kernel("i8[::1], i8")
def _serve(board: np.ndarray, number: int) -> None:
    """A worker's whole life."""
    asleep, any_table = SLEEPERS + 2 * number, np.empty((0, 0), np.int64)
    _acquire(board[asleep + 1])  # from here on, acquiring it sleeps until a launch releases it
    while board[asleep + 1]:
        polls = 0
        while polls < POLLS:
            idle(polls := polls + 1)
            if load_shared(board, SEATS) > 0 and add_to(board, SEATS, -1) > 0:
                (table,) = read_words(board.ctypes.data + 8 * TABLE, (any_table,))
                work(table, board[FIRST], board[END], board[STOP : STOP + 2])
                add_to(board, LEFT, 1)
                polls = 0
        exchange(board, asleep, 1)
        _acquire(board[asleep + 1])


@intrinsic
def _acquire(_: Any, lock: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return isa.call(builder, "laguna_lab_acquire_lock", I32, args[0], I32(1))  # 1: wait for it

    return types.int32(types.int64), codegen


@intrinsic
def _release(_: Any, lock: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        isa.call(builder, "laguna_lab_release_lock", ir.VoidType(), args[0])

    return types.void(types.int64), codegen


WORKER_KERNELS = _launch, _serve
