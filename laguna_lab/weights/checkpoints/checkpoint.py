"""What every checkpoint reader yields: a spec and, for each of our tensors, the source tensors that make it up."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.kernels.formats.block_types import BlockCodes
from laguna_lab.kernels.formats.repack import Codes
from laguna_lab.spec import ModelSpec
from .tensors import TensorInfo

UNROUNDED = ("F32", "F16", "BF16")

TensorRows = np.ndarray | Codes | BlockCodes
# The text files of a checkpoint. A container has unchanged copies of them.
SIDE_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)


class TensorReader(Protocol):
    """Reads a tensor's rows as uint8 [rows, row bytes], like tensors.read_rows, from a local or a downloaded shard."""

    def __call__(self, tensor: TensorInfo, start: int = 0, stop: int | None = None) -> np.ndarray: ...


@dataclass(frozen=True)
class SourceWeight:
    """A checkpoint's matrix or vector, in whatever encoding it has. One or more of these make up a tensor of ours."""

    name: str  # in the checkpoint
    kind: str  # such as BF16, INT4 or Q4_K
    rows: int
    tensors: tuple[TensorInfo, ...]  # all that `read` touches: the weights, then any scales
    read: Callable[[TensorReader, int, int], TensorRows]  # rows start..stop: codes if `holds` is set, else float32
    holds: str | None = None  # the narrowest of our formats that stores it without requantization
    to_int4: bool = False  # if an expert of this type must be requantized, int4 is enough
    precision: str | None = None  # if the source is a container: its format there, which it keeps by default


@dataclass(frozen=True)
class Checkpoint:
    """A model as any reader yields it: its spec, and the parts that make up each of our tensors.

    `parts` has the names of spec.dense_shapes(), and layers.L.experts.E.{gate_up,down}. A tensor's rows are those of
    its parts, one after another.
    """

    spec: ModelSpec
    parts: dict[str, list[SourceWeight]]
    name: str


@dataclass(frozen=True)
class WantedTensor:
    """One of our tensors, by layer, name and shape, for a reader to find in a checkpoint."""

    layer: int | None
    name: str  # within the layer
    shape: tuple[int, ...]
    expert: int | None = None


def wanted_tensors(spec: ModelSpec) -> Iterator[tuple[str, WantedTensor]]:
    for name, shape in spec.dense_shapes():
        _, layer, short = name.split(".", 2) if name.startswith("layers.") else ("", "", name)
        yield name, WantedTensor(int(layer) if layer else None, short, shape)
    for index, moe in spec.moe_layers.items():
        for expert in range(moe.experts):
            for name, shape in spec.expert_shapes(index).items():
                yield f"layers.{index}.experts.{expert}.{name}", WantedTensor(index, name, shape, expert)


def floats(data: np.ndarray, dtype: str) -> np.ndarray:
    """Rows of bytes as float32. `dtype` is as safetensors names it."""
    if dtype == "BF16":  # the upper half of a float32
        return np.left_shift(data.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    if dtype.startswith("F8"):
        import ml_dtypes  # too slow to import for a run that converts nothing

        kind = ml_dtypes.float8_e4m3fn if dtype == "F8_E4M3" else ml_dtypes.float8_e5m2
        return np.arange(256, dtype=np.uint8).view(kind).astype(np.float32).take(data)
    return data.view(np.float16 if dtype == "F16" else np.float32).astype(np.float32, copy=False)


class Inventory:
    """The list of a checkpoint's tensors, which checks each one's shape as it is taken, and that none is left over.

    `described_by` names what gives their shapes, for error messages.
    """

    def __init__(self, tensors: Mapping[str, TensorInfo], where: Path, described_by: str) -> None:
        self.tensors, self._where, self._described_by = tensors, where, described_by
        self._unused = dict(tensors)

    def take(self, name: str, *shapes: tuple[int, ...]) -> TensorInfo:
        """Look up a tensor, and mark it as used. If `shapes` are given, it must have one of them."""
        tensor = self.tensors.get(name)
        if tensor is None:
            raise LagunaError(f"Tensor {name} is missing from {self._where}.")
        if shapes and tensor.shape not in shapes:
            wanted = " or ".join(str(list(shape)) for shape in shapes)
            raise self.misfit(name, f"has shape {list(tensor.shape)}, but {self._described_by} calls for {wanted}")
        self._unused.pop(name, None)
        return tensor

    def misfit(self, name: str, why: str) -> LagunaError:
        return LagunaError(f"Tensor {name} in {self.tensors[name].path} {why}.")

    def check_all_used(self, harmless: tuple[str, ...] = ()) -> None:
        for name, tensor in self._unused.items():
            if tensor.nbytes and not name.endswith(harmless):
                raise LagunaError(f"{tensor.path} holds tensor {name}, for which {self._described_by} has no place.")


def is_usable_template(template: object) -> bool:
    """Some of Laguna's chat templates only include a file that did not come with them."""
    return isinstance(template, str) and not re.fullmatch(r"(\{%-?\s*include\b[^%]*%\})?", template.strip())
