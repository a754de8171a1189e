"""The threads' loop: they take the tasks of one step after another. workers.py has the threads.

A *step* is a function and its arguments, cut into *tasks* that can run at the same time. Steps are the rows of a table
of int64. A thread takes a step's tasks from a counter until none is left, and goes on once all are done. So it waits
only for work, and never for another thread: a slow core takes fewer tasks, and a sleeping thread takes none.
"""

from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.callconv import RETCODE_USEREXC, excinfo_ptr_t
from numba.extending import intrinsic

from laguna_lab.kernels import isa
from laguna_lab.kernels.isa import I32, I64, Value
from laguna_lab.kernels.jit import inline
from laguna_lab.kernels.simd.atomics import add_to, load_shared
from laguna_lab.kernels.simd.vectors import prefetch
from laguna_lab.system.cores import yield_address

WORDS = 48  # of a row
FUNCTION, TASKS, TAKEN, DONE = range(4)  # a row's first words: the function's address, and three counts of tasks
ARGUMENTS = 8  # the word at which a step's arguments begin: on another cache line than the counts
PAUSE = 1  # a task's outcome is 0; or this, if its step returned True; or the address of an exception
TASK = ir.FunctionType(I64, [I64.as_pointer(), I64])  # outcome = function(row, task)
SPINS = 200  # polls of a counter, after which a waiting thread yields its core, for example to a reader thread

llvmlite.binding.add_symbol("laguna_lab_yield", yield_address())


@inline
def work(table: np.ndarray, first: int, end: int, stop: np.ndarray) -> None:
    """Help with these rows. A task that pauses or fails writes its row and outcome into `stop`, for all threads."""
    step = first
    while step < end:
        tasks, last = table[step, TASKS], step
        while tasks == 1 and last + 1 < end and table[last + 1, TASKS] == 1:
            last += 1  # one thread runs a whole chain of small steps, so their data stays in its core's cache
        for word in range(ARGUMENTS, WORDS, 8):
            prefetch(table, (last + 1, word))
        while load_shared(table, (step, TAKEN)) < tasks:
            task = add_to(table, (step, TAKEN), 1)
            if task >= tasks:
                break
            for link in range(step, last + 1):
                outcome = run_task(table, link, task)
                if outcome:
                    stop[0], stop[1] = link, outcome
                    break
            add_to(table, (step, DONE), 1)
        polls = 0
        while load_shared(table, (step, DONE)) < tasks:
            idle(polls := polls + 1)
        if load_shared(stop, 0) <= last:
            break
        step = last + 1


@inline
def idle(polls: int) -> None:
    """Pass a moment, for a thread that has polled a counter so many times in vain."""
    if polls < SPINS:
        _relax()
    else:
        _yield_core()


@intrinsic
def run_task(_: Any, table: Any, step: Any, task: Any) -> Any:
    """Call the function of a row. Returns its outcome."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
        words = context.make_array(table)(context, builder, args[0]).data
        row = builder.gep(words, [builder.mul(args[1], I64(WORDS))])
        return builder.call(builder.inttoptr(builder.load(row), TASK.as_pointer()), [row, args[2]])

    return types.int64(table, types.int64, types.int64), codegen


@intrinsic
def raise_if_failed(_: Any, outcome: Any) -> Any:
    """An exception cannot leave the thread that raised it, so it travels as an address, and is raised again here."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        with builder.if_then(builder.icmp_unsigned(">", args[0], I64(PAUSE)), likely=False):
            status = context.call_conv._get_return_status(
                builder, RETCODE_USEREXC, builder.inttoptr(args[0], excinfo_ptr_t)
            )
            context.call_conv.return_status_propagate(builder, status)

    return types.void(types.int64), codegen


@intrinsic
def _relax(_: Any) -> Any:
    return types.none(), lambda context, builder, signature, args: isa.relax(builder)


@intrinsic
def _yield_core(_: Any) -> Any:
    return types.int32(), lambda context, builder, signature, args: isa.call(builder, "laguna_lab_yield", I32)
