"""A group of experts, each on the tokens that chose it. A *pick* is one token's choice, numbered t * K + k."""

import numpy as np

from laguna_lab.kernels.formats.activations import Activations, quantize_rows
from laguna_lab.kernels.formats.tiles import Layout, Stack
from laguna_lab.kernels.runtime.graph import empty
from laguna_lab.kernels.runtime.steps import step
from .matmul import Groups, multiply_groups
from .nonlinear import swiglu


def run_experts(
    x: Activations,  # [T, D]
    chosen: np.ndarray,  # [T, K]
    experts: np.ndarray,
    memory: np.ndarray,
    starts: np.ndarray,  # where each expert's gate_up lies in `memory`. Its down follows
    gate_up: Layout | Stack,
    down: Layout,
    outputs: np.ndarray,  # [T * K, D]
) -> None:
    """outputs[pick] = down(swiglu(gate_up(x[token]))), for every pick of one of `experts`."""
    picks, tokens, bounds = group_picks(chosen, experts)
    rows, hidden = np.arange(len(picks)), empty((len(picks), gate_up.rows))  # [picks, 2F]
    multiply_groups(memory, 0, gate_up, Groups(starts, bounds, tokens, rows), x, hidden)
    active = quantize_rows(swiglu(hidden), down.code_columns)  # [picks, F]
    multiply_groups(memory, gate_up.nbytes, down, Groups(starts, bounds, rows, picks), active, outputs)


def group_picks(chosen: np.ndarray, experts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort out the picks of `experts`: picks[bounds[m] : bounds[m + 1]] chose experts[m]. Also gives their tokens."""
    picks, tokens, bounds = (empty((count,), np.int64) for count in (chosen.size, chosen.size, len(experts) + 1))
    _group_picks(1, chosen, experts, picks, tokens, bounds)
    count = bounds[-1] if isinstance(bounds, np.ndarray) else chosen.size  # a graph needs room for any group
    return picks[:count], tokens[:count], bounds


@step("i8[:, ::1], i8[::1], i8[::1], i8[::1], i8[::1]")
def _group_picks(
    task: int,
    tasks: int,
    chosen: np.ndarray,
    experts: np.ndarray,
    picks: np.ndarray,
    tokens: np.ndarray,
    bounds: np.ndarray,
) -> None:
    count = bounds[0] = 0
    for m in range(len(experts)):
        for t in range(chosen.shape[0]):
            for k in range(chosen.shape[1]):
                if chosen[t, k] == experts[m] and count < len(picks):
                    picks[count], tokens[count] = t * chosen.shape[1] + k, t
                    count += 1
        bounds[m + 1] = count


def find_experts(chosen: np.ndarray, places: np.ndarray, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One token's experts [K] and their starts [K], from a layer's `places` [E]. It is for a graph.

    That pauses here if a place is negative, or allowed[0] is 0.
    """
    experts, starts = empty((chosen.size,), np.int64), empty((chosen.size,), np.int64)
    _find_experts(1, chosen, places, allowed, experts, starts)
    return experts, starts


@step("i8[:, ::1], i8[::1], i8[::1], i8[::1], i8[::1]")
def _find_experts(
    task: int,
    tasks: int,
    chosen: np.ndarray,
    places: np.ndarray,
    allowed: np.ndarray,
    experts: np.ndarray,
    starts: np.ndarray,
) -> bool:
    pause = allowed[0] == 0
    for k in range(len(experts)):
        experts[k], starts[k] = chosen[0, k], places[chosen[0, k]]
        pause |= starts[k] < 0
    return pause
