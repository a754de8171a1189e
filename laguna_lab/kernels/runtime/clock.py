"""A step that notes the time, so that a graph can be timed without pausing it.

It calls the C function behind `time.perf_counter_ns`, which needs no GIL. So it has Python's clock on every system.
"""

import ctypes
import sys
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from laguna_lab.kernels import isa
from laguna_lab.kernels.isa import I32, I64, Value
from .steps import step

IS_PUBLIC = sys.version_info >= (3, 13)  # the public function writes through a pointer, and the older one returns

_function = ctypes.pythonapi["PyTime_PerfCounterRaw" if IS_PUBLIC else "_PyTime_GetPerfCounter"]
llvmlite.binding.add_symbol("laguna_lab_clock", ctypes.cast(_function, ctypes.c_void_p).value)


@step
def note_time(task: int, tasks: int, log: np.ndarray, part: int, layer: int) -> None:
    """Append a row of part, layer and nanoseconds to log [N, 3], if it has room. log[0, 0] is its last row in use."""
    row = log[0, 0] + 1
    if row < len(log):
        log[row, 0], log[row, 1], log[row, 2] = part, layer, _nanoseconds()
        log[0, 0] = row


@intrinsic
def _nanoseconds(_: Any) -> Any:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
        if not IS_PUBLIC:
            return isa.call(builder, "laguna_lab_clock", I64)
        isa.call(builder, "laguna_lab_clock", I32, result := cgutils.alloca_once(builder, I64))
        return builder.load(result)

    return types.int64(), codegen
