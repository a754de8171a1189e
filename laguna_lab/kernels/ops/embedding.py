"""Looking up rows of a matrix in any weight format: a token's embedding."""

import functools

import numpy as np

from laguna_lab.kernels.formats.table import FORMATS
from laguna_lab.kernels.formats.tiles import Layout
from laguna_lab.kernels.formats.weight_format import GROUP
from laguna_lab.kernels.isa import LANES
from laguna_lab.kernels.runtime.placeholders import empty
from laguna_lab.kernels.runtime.steps import Step, share, tasks_for
from laguna_lab.kernels.simd.vectors import store_upto


def embed(memory: np.ndarray, layout: Layout, ids: np.ndarray, scale: float) -> np.ndarray:
    """W[ids] * scale, as float32 [T, columns], where `memory` holds W's tiles as flat bytes."""
    out = empty((len(ids), layout.columns))
    embedder_of(layout.precision)(tasks_for(len(ids), out.size), memory, layout.shape[0], ids, float(scale), out)
    return out


@functools.cache
def embedder_of(name: str) -> Step:
    unpack_group = FORMATS[name].product.unpack_group

    def look_up(
        task: int, tasks: int, memory: np.ndarray, blocks: int, ids: np.ndarray, scale: float, out: np.ndarray
    ) -> None:
        for t in share(len(ids), task, tasks):
            block, lane = divmod(ids[t], LANES)
            if not 0 <= block < blocks:
                raise IndexError("There is no such token.")
            for column in range(0, out.shape[1], GROUP):
                a, b = unpack_group(memory, len(memory) // blocks * block, lane, column // GROUP)
                store_upto(out, (t, column), a * scale, out.shape[1] - column)
                store_upto(out, (t, column + LANES), b * scale, out.shape[1] - column - LANES)

    look_up.__qualname__ = f"embed_{name.replace('+', '_')}"  # the name of its file on disk
    return Step(look_up)
