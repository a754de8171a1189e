"""A batch of experts in one call. Between two products, Python finds its own code gone from the CPU's cache."""

import numpy as np

from .jit import kernel, workers
from .matmul import multiply_groups
from .pointwise import swiglu
from .routing import group_picks
from .tiles import Layout


def run_experts(
    x: np.ndarray,  # [T, D]
    chosen: np.ndarray,  # [T, K]
    experts: np.ndarray,
    memory: np.ndarray,
    starts: np.ndarray,  # where each expert's gate_up lies in `memory`. Its down follows
    gate_up: Layout,
    down: Layout,
    outputs: np.ndarray,  # [T * K, D]
) -> None:
    """outputs[pick] = down(swiglu(gate_up(x[token]))), for every pick of one of `experts`."""
    if x.shape[1] != gate_up.columns or outputs.shape[1] != down.rows or gate_up.rows != 2 * down.columns:
        raise ValueError(f"Shapes {x.shape} -> {outputs.shape} do not fit {gate_up} and {down}.")
    sizes = gate_up.rows, gate_up.shape[2], gate_up.nbytes, down.shape[2]
    _run_experts(x, chosen, experts, memory, starts, *sizes, outputs, workers())


@kernel("f4[:, ::1], i8[:, ::1], i8[::1], u1[::1], i8[::1], i8, i8, i8, i8, f4[:, ::1], i8")
def _run_experts(
    x: np.ndarray,
    chosen: np.ndarray,
    experts: np.ndarray,
    memory: np.ndarray,
    starts: np.ndarray,
    width: int,
    gate_up_tile: int,
    gate_up_bytes: int,
    down_tile: int,
    outputs: np.ndarray,
    workers: int,
) -> None:
    picks, tokens, bounds = group_picks(chosen, experts)
    rows, hidden = np.arange(len(picks)), np.empty((len(picks), width), np.float32)  # [picks, 2F]
    multiply_groups(memory, starts, gate_up_tile, bounds, x, tokens, hidden, rows, workers)
    multiply_groups(memory, starts + gate_up_bytes, down_tile, bounds, swiglu(hidden), rows, outputs, picks, workers)
