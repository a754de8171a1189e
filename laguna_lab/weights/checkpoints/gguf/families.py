"""The architectures that are read from GGUF, and checked access to a file's metadata."""

import reprlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from laguna_lab.errors import LagunaError, real_number, whole_number
from laguna_lab.spec import MAX_WIDTH
from laguna_lab.weights.checkpoints.checkpoint import UNROUNDED, floats
from laguna_lab.weights.checkpoints.families import refuse_drafter
from laguna_lab.weights.checkpoints.tensors import TensorInfo
from .header import GgufHeader

ROPE_DIVISORS = "rope_freqs.weight"


@dataclass(frozen=True)
class GgufFamily:
    """What llama.cpp hard-codes for an architecture, and a GGUF file therefore leaves out."""

    interleaved: bool = False  # the rows of q and k are reordered, so that rope pairs neighbours
    qk_norm: bool = False
    norm_across_heads: bool = False
    router: Literal["sigmoid", "softmax"] = "softmax"
    normalize: bool = True
    gated: bool = False
    gemma: bool = False  # GELU, norms after each block, caps, a scaled embedding, and a window in every other layer
    hybrid: bool = False  # delta nets, attention with a sigmoid gate, and a gate on any shared expert
    latent: bool = False  # latent attention with a sparse indexer


FAMILIES = {
    "laguna": GgufFamily(qk_norm=True, router="sigmoid", gated=True),
    "gemma2": GgufFamily(gemma=True),
    "glm-dsa": GgufFamily(router="sigmoid", normalize=False, latent=True),
    "granitemoe": GgufFamily(interleaved=True),
    "llama": GgufFamily(interleaved=True),
    "olmoe": GgufFamily(qk_norm=True, norm_across_heads=True, normalize=False),
    "qwen2": GgufFamily(),
    "qwen3": GgufFamily(qk_norm=True),
    "qwen3moe": GgufFamily(qk_norm=True),
    "qwen35": GgufFamily(qk_norm=True, hybrid=True),
    "qwen35moe": GgufFamily(qk_norm=True, hybrid=True),
}


class Metadata:
    """A GGUF file's metadata, with checked access to the keys under its architecture's name."""

    def __init__(self, header: GgufHeader) -> None:
        self.all, self.tensors, self.fetch = header.metadata, header.tensors, header.fetch
        name = self.all.get("general.architecture")
        refuse_drafter(name, *self.all)
        if not isinstance(name, str) or name not in FAMILIES:
            raise LagunaError(f"Unknown architecture {reprlib.repr(name)}; supported: {', '.join(FAMILIES)}.")
        self.architecture, self.family = name, FAMILIES[name]

    def get(self, *spellings: str, default: Any = None) -> Any:
        keys = (f"{self.architecture}.{each}" for each in spellings)
        return next((self.all[key] for key in keys if key in self.all), default)

    def size(self, *spellings: str, default: int | None = None, layer: int = 0, limit: int = MAX_WIDTH) -> int:
        """A size, or its entry for `layer` if the file has a list. 0 stands for the default."""
        value, key = self.get(*spellings), f"{self.architecture}.{spellings[0]}"
        if isinstance(value, list) and layer < len(value):
            value = value[layer]
        if value in (None, 0) and default is not None:
            return default
        if value is None:
            raise LagunaError(f"{key} is missing.")
        return whole_number(key, value, 1, limit)

    def number(self, *spellings: str, default: float) -> float:
        return real_number(f"{self.architecture}.{spellings[0]}", self.get(*spellings, default=0), 0) or default

    def flag(self, name: str, layer: int) -> bool | None:
        """A layer's entry in a list of 0 and 1. None if the file has no such list."""
        if not isinstance(flags := self.get(name), list):
            return None
        if layer >= len(flags) or flags[layer] not in (0, 1):
            raise LagunaError(f"{self.architecture}.{name}, {reprlib.repr(flags)}, has no 0 or 1 for layer {layer}.")
        return bool(flags[layer])

    def cap(self, key: str, usual: float) -> float:
        """A soft cap, which only Gemma has. 0 is no cap."""
        if not self.family.gemma:
            self.only(key, 0)
            return 0.0
        return real_number(f"{self.architecture}.{key}", self.get(key, default=usual), 0)

    def only(self, key: str, *supported: Any) -> None:
        if (value := self.get(key)) is not None and value not in supported:
            raise LagunaError(f"{self.architecture}.{key} = {reprlib.repr(value)} is not supported.")

    @cached_property
    def rope_divisors(self) -> tuple[float, ...]:
        """The one part of the spec that is stored as a tensor."""
        if not (tensor := self.tensors.get(ROPE_DIVISORS)):
            return ()
        if tensor.dtype not in UNROUNDED or len(tensor.shape) != 1 or not 0 < tensor.shape[0] <= 2048:
            raise LagunaError(f"Tensor {ROPE_DIVISORS} must be a vector of floats, one for each pair of dimensions.")
        return tuple(floats(self.fetch(tensor), tensor.dtype).ravel().tolist())

    def tensor(self, layer: int, *spellings: str) -> TensorInfo | None:
        return next(filter(None, (self.tensors.get(f"blk.{layer}.{each}") for each in spellings)), None)
