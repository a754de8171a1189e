"""Rotary position embeddings: pair i of a head's dimensions turns by position * frequency[i]."""

import functools
import math

import numpy as np

from laguna_lab.kernels.runtime.graph import by_position
from laguna_lab.spec import RopeSpec
from .batch import Batch


@functools.lru_cache(maxsize=16)
def frequencies(rope: RopeSpec) -> np.ndarray:
    """Radians per position, for each pair. Scaling slows the slow pairs, to stretch them over a longer context."""
    plain = rope.theta ** -(np.arange(0, rope.dims, 2) / max(rope.dims, 1))
    if rope.divisors:
        plain /= rope.divisors
    slowed: np.ndarray | float  # how much of the slowing each pair gets, from 0 to 1
    if rope.kind == "yarn":
        slowed = _yarn_ramp(rope)
    elif rope.kind == "llama3":
        turns = plain * rope.original_length / (2 * math.pi)
        slowed = np.clip((rope.fast - turns) / (rope.fast - rope.slow), 0, 1)
    else:
        slowed = float(rope.kind == "linear")
    return plain * (1 - slowed) + plain / rope.factor * slowed


def _yarn_ramp(rope: RopeSpec) -> np.ndarray:
    """The ramp runs over the dimensions that turn, not over the whole head."""

    def pair_that_turns(times: float) -> float:
        return rope.dims / 2 * math.log(rope.original_length / (2 * math.pi * times), rope.theta)

    low, high = pair_that_turns(rope.fast), pair_that_turns(rope.slow)
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.dims - 1)
    return np.clip((np.arange(math.ceil(rope.dims / 2)) - low) / (high - low or 0.001), 0, 1)


def batch_tables(rope: RopeSpec, batch: Batch) -> tuple[np.ndarray, ...]:
    """cos and sin for each row's position, both [T, pairs]. Layers with equal ropes share them."""
    if not (tables := batch.shared.get(rope)):
        first, *others = batch.spans
        tables = by_position(functools.partial(tables_at, rope, len(first.ids)), first.start)
        if others:
            more = [tables_at(rope, len(span.ids), span.start) for span in others]
            tables = tuple(map(np.concatenate, zip(tables, *more, strict=True)))
        batch.shared[rope] = tables
    return tables


def tables_at(rope: RopeSpec, count: int, start: int) -> tuple[np.ndarray, np.ndarray]:
    """cos_sin. A single position's come from a table of 64, which serves the next tokens too."""
    if count > 1:
        return cos_sin(rope, start, count)
    cos, sin = cos_sin(rope, start - (row := start % 64), 64)
    return cos[row : row + 1], sin[row : row + 1]


@functools.lru_cache(maxsize=8)  # layers of a kind share one table
def cos_sin(rope: RopeSpec, start: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Two [count, pairs] tables. Angles are float64: in float32 they are off by 0.03 rad at position 500,000."""
    angles = np.arange(start, start + count)[:, None] * frequencies(rope)
    cos, sin = np.cos(angles) * rope.attention_factor, np.sin(angles) * rope.attention_factor
    return cos.astype(np.float32), sin.astype(np.float32)
