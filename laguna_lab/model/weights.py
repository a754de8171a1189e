"""Named access to the weights that stay in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ..kernels.embedding import embed
from ..kernels.matmul import matmul
from ..kernels.pointwise import add
from ..kernels.tiles import Layout, Stack

BLOCK = 256  # tokens that pass the dense weights at once. Only the routed experts gain from taking a whole chunk


class Linear:
    """y = x @ W.T + bias, with W in any precision."""

    def __init__(self, tiles: np.ndarray, layout: Layout | Stack, bias: np.ndarray | None) -> None:
        self.tiles, self.layout, self.bias = tiles, layout, bias
        self._bytes = tiles.reshape(-1)

    def __call__(self, x: np.ndarray) -> np.ndarray:  # [T, columns] -> [T, rows]
        y = matmul(self._bytes, self.layout, x)
        return y if self.bias is None else add(y, self.bias[None])

    def rows(self, indices: np.ndarray, scale: float) -> np.ndarray:  # [T] -> [T, columns]
        assert isinstance(self.layout, Layout)
        return embed(self._bytes, self.layout, indices, scale)


@dataclass(frozen=True)
class Weights:
    """The arrays whose names begin with `prefix`."""

    arrays: Mapping[str, np.ndarray]
    layouts: Mapping[str, Layout | Stack]
    prefix: str = ""

    def under(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def vector(self, name: str) -> np.ndarray:
        return self.arrays[self.prefix + name]

    def linear(self, name: str) -> Linear:
        name = self.prefix + name
        return Linear(self.arrays[name], self.layouts[name], self.arrays.get(f"{name}.bias"))
