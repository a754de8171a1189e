"""Named access to the weights that stay in memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from laguna_lab.kernels.formats.tiles import Layout, Stack
from laguna_lab.kernels.ops.embedding import embed
from laguna_lab.kernels.ops.matmul import matmul, matmul_per_head
from laguna_lab.kernels.ops.pointwise import add

BLOCK = 256  # tokens that pass the dense weights at once. Only the routed experts gain from a whole prefill chunk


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

    def per_head(self, name: str, heads: int) -> Callable[[np.ndarray], np.ndarray]:
        """A product [T * heads, columns] -> [T * heads, rows], with a matrix that stacks one for each head."""
        whole = self.layouts[self.prefix + name]
        each = Layout(whole.rows // heads, whole.columns, whole.precision)
        return partial(matmul_per_head, self.arrays[self.prefix + name].reshape(-1), each, heads)
