"""A group of experts, each on the tokens that chose it.

A *pick* is one token's choice, numbered t * K + k. In `chosen`, -1 stands for a pick that a hook has dropped.
"""

import numpy as np

from laguna_lab.kernels.formats.activations import Activations, quantize_rows
from laguna_lab.kernels.formats.tiles import Layout, Stack
from laguna_lab.kernels.runtime.placeholders import empty
from laguna_lab.kernels.runtime.steps import step
from .matmul import Groups, multiply_groups
from .nonlinear import swiglu


def run_experts(
    x: Activations,  # [T, D]
    chosen: np.ndarray,  # [T, K]
    experts: np.ndarray,  # [N]. An entry of -1 is skipped
    memory: np.ndarray,
    starts: np.ndarray,  # [N]: where each expert's gate_up lies in `memory`. Its down follows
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


@step
def clear_dropped(task: int, tasks: int, chosen: np.ndarray, outputs: np.ndarray) -> None:
    """No expert writes a dropped pick's row of outputs [T * K, D], so it is set to zero."""
    for pick, expert in enumerate(chosen.flat):
        if expert < 0:
            outputs[pick] = 0


def group_picks(chosen: np.ndarray, experts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort out the picks of `experts`: picks[bounds[m] : bounds[m + 1]] chose experts[m]. Also gives their tokens."""
    picks, tokens, bounds = (empty((count,), np.int64) for count in (chosen.size, chosen.size, len(experts) + 1))
    _group_picks(1, chosen, experts, picks, tokens, bounds)
    count = bounds[-1] if isinstance(bounds, np.ndarray) else chosen.size  # a graph needs room for any group
    return picks[:count], tokens[:count], bounds


@step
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
        for t in range(len(chosen) if experts[m] >= 0 else 0):
            for k in range(chosen.shape[1]):
                if chosen[t, k] == experts[m] and count < len(picks):
                    picks[count], tokens[count] = t * chosen.shape[1] + k, t
                    count += 1
        bounds[m + 1] = count


def find_experts(chosen: np.ndarray, places: np.ndarray, must_fetch: np.ndarray) -> tuple[np.ndarray, ...]:
    """Look up chosen [T, K] in a layer's `places` [E], which has each cached expert's start in memory, or -1.

    Returns a group: the distinct cached experts [N], padded with -1, and their starts [N]. Then a flag [1], which is
    set if an expert is missing or must_fetch[0] is set.
    """
    count = min(chosen.size, len(places))
    experts, starts, fetch = (empty((size,), np.int64) for size in (count, count, 1))
    _find_experts(1, chosen, places, must_fetch, experts, starts, fetch)
    return experts, starts, fetch


@step
def _find_experts(
    task: int,
    tasks: int,
    chosen: np.ndarray,
    places: np.ndarray,
    must_fetch: np.ndarray,
    experts: np.ndarray,
    starts: np.ndarray,
    fetch: np.ndarray,
) -> None:
    count, fetch[0] = 0, must_fetch[0]
    for m in range(len(experts)):
        experts[m] = starts[m] = -1
    for expert in chosen.flat:
        if expert < 0:
            continue
        m = 0
        while m < count and experts[m] != expert:
            m += 1
        if places[expert] < 0:
            fetch[0] = 1
        elif m == count:
            experts[m], starts[m], count = expert, places[expert], count + 1
