"""The loop of a thread that reads experts without Python's lock, on Linux. experts/native_reader.py gives it work.

A read is a number: a row of `jobs`, and an entry of `ranks`. Of the reads that wait, the lowest rank goes first.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from laguna_lab.kernels.isa import I32, I64, Value, call
from laguna_lab.kernels.jit import kernel
from laguna_lab.kernels.simd.atomics import add_to, load_shared, swap_if

# The columns of a job. HASHER is the address of a hash function, or 0 for none. Times are nanoseconds.
DESCRIPTOR, OFFSET, ADDRESS, SIZE, HASHER, GOT, BEGAN, ENDED, HASH = JOB_COLUMNS = range(9)
USED, RUNNING, IDLE_DEPTH, WAKE, DONE, CLOSED = range(6)  # of `shared`. WAKE and DONE are event descriptors
PRIORITY = 1 << 48  # a waiting read's rank is its priority times this, plus its place in time
FREE, TAKEN, FINISHED = range(1 << 60, (1 << 60) + 3)  # the ranks of the others
CLOCK_MONOTONIC = 1  # that of time.perf_counter


def _libc(name: str, result: ir.Type, *kinds: ir.Type) -> Any:
    """A function of the C library. All of its arguments come in one tuple of integers, addresses too."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
        values = [builder.extract_value(args[0], i) for i in range(len(kinds))]
        return builder.sext(call(builder, name, result, *map(builder.trunc, values, kinds)), I64)

    return intrinsic(lambda _, arguments: (types.int64(types.UniTuple(types.int64, len(kinds))), codegen))


_pread, _clock_gettime = _libc("pread", I64, I32, I64, I64, I64), _libc("clock_gettime", I32, I32, I64)
_eventfd_read, _eventfd_write = _libc("eventfd_read", I32, I32, I64), _libc("eventfd_write", I32, I32, I64)


@intrinsic
def _hash(typing_context: Any, function: Any, address: Any, size: Any) -> Any:
    """Call the C function `uint64_t hash(const void *address, size_t size)` by its address."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
        return builder.call(builder.inttoptr(args[0], ir.FunctionType(I64, [I64, I64]).as_pointer()), args[1:])

    return types.int64(types.int64, types.int64, types.int64), codegen


@kernel("i8[:, ::1], i8[::1], i8[::1]")
def serve_reads(jobs: np.ndarray, ranks: np.ndarray, shared: np.ndarray) -> None:
    """Until shared[CLOSED]: do the first read that waits, or sleep until one is added."""
    answer = np.zeros(2, np.int64)  # from the system
    at = np.int64(answer.ctypes.data)
    while not load_shared(shared, CLOSED):
        number, rank = 0, FREE
        for each in range(load_shared(shared, USED)):
            its_rank = load_shared(ranks, each)
            if its_rank < rank:
                number, rank = each, its_rank
        if rank == FREE or (rank >= PRIORITY and load_shared(shared, RUNNING) >= shared[IDLE_DEPTH]):
            _eventfd_read((shared[WAKE], at))
        elif swap_if(ranks, number, rank, TAKEN):
            add_to(shared, RUNNING, 1)
            job = jobs[number]
            _clock_gettime((CLOCK_MONOTONIC, at))
            job[BEGAN] = answer[0] * 10**9 + answer[1]
            job[GOT] = _pread((job[DESCRIPTOR], job[ADDRESS], job[SIZE], job[OFFSET]))
            _clock_gettime((CLOCK_MONOTONIC, at))
            job[ENDED] = answer[0] * 10**9 + answer[1]
            add_to(shared, RUNNING, -1)
            if job[HASHER]:
                job[HASH] = _hash(job[HASHER], job[ADDRESS], job[SIZE])
            swap_if(ranks, number, TAKEN, FINISHED)
            _eventfd_write((shared[DONE], 1))


@kernel("i8[::1], i8, i8")
def rerank(ranks: np.ndarray, number: int, new: int) -> bool:
    """Change a read's rank, unless a thread has taken it."""
    old = load_shared(ranks, number)
    return old <= FREE and swap_if(ranks, number, old, new)


@kernel("i8[::1], i8")
def next_finished(ranks: np.ndarray, used: int) -> int:
    """The number of a read that has ended, or -1. All that its thread wrote is then in sight."""
    for number in range(used):
        if load_shared(ranks, number) == FINISHED:
            return number
    return -1
