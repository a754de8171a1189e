"""How the kernels of a forward pass are declared and called. As on a GPU, one is written for a single task.

    @step("f4[:, ::1]")
    def double(task, tasks, x):
        for t in share(len(x), task, tasks):
            ...

    double(8, x)    # as eight tasks, on all threads

A task writes only outputs of its own, so no bit depends on how many there are, or on which thread runs which.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from laguna_lab.kernels.compiler import Helper
from laguna_lab.kernels.isa import I64, Value
from laguna_lab.kernels.jit import LAUNCH_LOCK, Launch, inline, kernel
from .graph import RECORDING
from .tasks import ARGUMENTS, DONE, FUNCTION, TAKEN, TASK, TASKS, WORDS, raise_if_failed, run_steps, run_task

TASKS_PER_THREAD = 4  # so that a faster core can take more of them
# The fewest values that are worth a task: in a graph, where the threads are waiting, and where they have to be woken.
LEAST_IN_GRAPH, LEAST_ALONE = 1 << 11, 1 << 15


class Step:
    """A function of (task, tasks, *arguments), which Python calls with (tasks, *arguments).

    While a graph is recorded, the call only adds a row to that. A task that returns True makes the graph pause.
    """

    def __init__(self, function: Callable[..., Any], signatures: tuple[str, ...]) -> None:
        write_row = _row_writer(Helper(function, allocates=True))

        def bind(row: np.ndarray, tasks: int, run: bool, arguments: tuple) -> None:
            write_row(row, arguments)
            row[0, TASKS], row[0, TAKEN], row[0, DONE] = tasks, 0, 0
            if run:
                raise_if_failed(run_task(row, 0, 0))

        bind.__module__, bind.__qualname__ = function.__module__, function.__qualname__  # its file's name on disk
        self.kernel: Any = kernel(*map(bound, signatures))(bind)

    def __call__(self, tasks: int, *arguments: Any) -> None:
        row = np.empty((1, WORDS), np.int64)
        if graph := RECORDING.get():
            self.kernel(row, tasks, False, graph.add(row, arguments))
            return
        self.kernel(row, tasks, tasks == 1, arguments)
        if tasks > 1:
            with LAUNCH_LOCK:
                run_steps(row, 0, 1, Launch.workers)


def bound(signature: str) -> str:
    """The types of a Step's `kernel`, from those of its own arguments."""
    return f"i8[:, ::1], i8, b1, Tuple(({signature},))"


def step(*signatures: str) -> Callable[[Callable[..., Any]], Step]:
    """Declares a Step. As for a `kernel`, it is compiled for `signatures` before a model answers."""
    return lambda function: Step(function, signatures)


def tasks_for(parts: int, values: int) -> int:
    """How many tasks to make of work that has so many separate parts, and so many values in all."""
    worthwhile = values // (LEAST_IN_GRAPH if RECORDING.get() else LEAST_ALONE)
    return min(parts, worthwhile, TASKS_PER_THREAD * Launch.workers) if worthwhile and Launch.workers > 1 else 1


@inline
def share(count: int, task: int, tasks: int) -> range:
    """A task's part of range(count)."""
    return range(count * task // tasks, count * (task + 1) // tasks)


def _row_writer(body: Helper) -> Any:
    """write_row(row, arguments): puts them into a row of a table, with the address of a function that reads them."""

    def typer(typing: Any, row: Any, arguments: Any) -> Any:
        signature = types.Dispatcher(body).get_call_type(typing, (types.int64, types.int64, *arguments), {})

        def codegen(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
            words = context.make_array(row)(context, builder, args[0]).data
            function = _task_function(context, builder.module, body.overloads[signature.args], signature)
            builder.store(builder.ptrtoint(function, I64), builder.gep(words, [I64(FUNCTION)]))
            places = _places(builder, words)
            for kind, value in zip(arguments, cgutils.unpack_tuple(builder, args[1]), strict=True):
                for field in _fields(context, builder, kind, value):
                    builder.store(field, builder.bitcast(next(places), field.type.as_pointer()))

        return types.void(row, arguments), codegen

    return intrinsic(typer)


def _task_function(context: Any, module: ir.Module, body: Any, signature: Any) -> ir.Function:
    """outcome = function(row, task): calls the compiled `body` with the arguments in that row."""
    function = ir.Function(module, TASK, module.get_unique_name("task"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    builder, (words, task) = ir.IRBuilder(function.append_basic_block()), function.args
    places = _places(builder, words)
    arguments = [task, builder.load(builder.gep(words, [I64(TASKS)]))]
    arguments += [_load(context, builder, kind, places) for kind in signature.args[2:]]
    context.add_linking_libs([body.library])
    status, result = context.call_internal_no_propagate(builder, body.fndesc, signature, arguments)
    outcome = builder.zext(result, I64) if signature.return_type == types.boolean else I64(0)
    builder.ret(builder.select(status.is_error, builder.ptrtoint(status.excinfoptr, I64), outcome))
    return function


def _places(builder: ir.IRBuilder, words: Value) -> Iterator[Value]:
    yield from (builder.gep(words, [I64(word)]) for word in range(ARGUMENTS, WORDS))
    raise TypeError("A step's arguments do not fit in a row.")


def _fields(context: Any, builder: ir.IRBuilder, kind: Any, value: Value) -> list[Value]:
    """The words of one argument: a number, or an array's address, shape and strides."""
    if not isinstance(kind, types.Array):
        return [value]
    array = context.make_array(kind)(context, builder, value)
    return [array.data, *cgutils.unpack_tuple(builder, array.shape), *cgutils.unpack_tuple(builder, array.strides)]


def _load(context: Any, builder: ir.IRBuilder, kind: Any, places: Iterator[Value]) -> Value:
    """The inverse. An array comes without an owner, so threads count no references to it."""

    def word(of: ir.Type = I64) -> Value:
        return builder.load(builder.bitcast(next(places), of.as_pointer()))

    if not isinstance(kind, types.Array):
        return word(context.get_value_type(kind))
    array = context.make_array(kind)(context, builder)
    data, sizes = word(array.data.type), [word() for _ in range(2 * kind.ndim)]
    itemsize = I64(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    shape, strides = sizes[: kind.ndim], sizes[kind.ndim :]
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=itemsize, meminfo=None)
    return array._getvalue()
