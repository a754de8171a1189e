"""A step's arguments as 64-bit words, so that any thread can call the step later, without Python.

A number takes one word. An array takes its address and then its shape. A tuple takes the words of its members.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from laguna_lab.kernels.compiler import Helper
from laguna_lab.kernels.isa import I64, Value
from .tasks import ARGUMENTS, FUNCTION, TASK, TASKS, WORDS


def row_writer(body: Helper) -> Any:
    """write_row(row, arguments): puts them into a row of a table, with the address of a function that reads them."""

    def typer(typing: Any, row: Any, arguments: Any) -> Any:
        signature = types.Dispatcher(body).get_call_type(typing, (types.int64, types.int64, *arguments), {})

        def codegen(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
            words = context.make_array(row)(context, builder, args[0]).data
            function = _task_function(context, builder.module, body.overloads[signature.args], signature)
            builder.store(builder.ptrtoint(function, I64), builder.gep(words, [I64(FUNCTION)]))
            fields = _fields(context, builder, arguments, args[1])
            if ARGUMENTS + len(fields) > WORDS:
                raise TypeError("A step's arguments do not fit in a row.")
            for field, place in zip(fields, _places(builder, words, ARGUMENTS), strict=False):
                builder.store(field, builder.bitcast(place, field.type.as_pointer()))

        return types.void(row, arguments), codegen

    return intrinsic(typer)


@intrinsic
def read_words(_: Any, address: Any, like: Any) -> Any:
    """The value whose words lie at `address`. It has the same type as `like`."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
        return _load(context, builder, like, _places(builder, builder.inttoptr(args[0], I64.as_pointer()), 0))

    return like(types.int64, like), codegen


def _task_function(context: Any, module: ir.Module, body: Any, signature: Any) -> ir.Function:
    """outcome = function(row, task): calls the compiled `body` with the arguments in that row."""
    function = ir.Function(module, TASK, module.get_unique_name("task"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    builder, (words, task) = ir.IRBuilder(function.append_basic_block()), function.args
    places = _places(builder, words, ARGUMENTS)
    arguments = [task, builder.load(builder.gep(words, [I64(TASKS)]))]
    arguments += [_load(context, builder, kind, places) for kind in signature.args[2:]]
    context.add_linking_libs([body.library])
    status, result = context.call_internal_no_propagate(builder, body.fndesc, signature, arguments)
    outcome = builder.zext(result, I64) if signature.return_type == types.boolean else I64(0)
    builder.ret(builder.select(status.is_error, builder.ptrtoint(status.excinfoptr, I64), outcome))
    return function


def _places(builder: ir.IRBuilder, words: Value, first: int) -> Iterator[Value]:
    return (builder.gep(words, [I64(word)]) for word in itertools.count(first))


def _fields(context: Any, builder: ir.IRBuilder, kind: Any, value: Value) -> list[Value]:
    """The words of a value."""
    if isinstance(kind, types.BaseTuple):
        members = zip(kind, cgutils.unpack_tuple(builder, value), strict=True)
        return [field for member in members for field in _fields(context, builder, *member)]
    if not isinstance(kind, types.Array):
        return [value]
    if kind.layout != "C":
        raise TypeError("A step takes only contiguous arrays. Pass np.ascontiguousarray(x).")
    array = context.make_array(kind)(context, builder, value)
    return [array.data, *cgutils.unpack_tuple(builder, array.shape)]


def _load(context: Any, builder: ir.IRBuilder, kind: Any, places: Iterator[Value]) -> Value:
    """The inverse. An array comes without an owner, so threads count no references to it."""

    def word(of: ir.Type = I64) -> Value:
        return builder.load(builder.bitcast(next(places), of.as_pointer()))

    if isinstance(kind, types.BaseTuple):
        return context.make_tuple(builder, kind, [_load(context, builder, member, places) for member in kind])
    if not isinstance(kind, types.Array):
        return word(context.get_value_type(kind))
    array = context.make_array(kind)(context, builder)
    data, shape = word(array.data.type), [word() for _ in range(kind.ndim)]
    itemsize = I64(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    strides = list(itertools.accumulate(shape[:0:-1], builder.mul, initial=itemsize))[::-1]
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=itemsize, meminfo=None)
    return array._getvalue()
