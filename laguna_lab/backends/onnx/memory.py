"""What an export takes of its devices' memory."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from laguna_lab.experts.policy import Key
from laguna_lab.kernels.formats.tiles import Layout, Stack, round_up
from laguna_lab.spec import AttentionSpec, DeltaNetSpec
from laguna_lab.weights.container.manifest import Manifest
from .delta_state import FLOAT, state_shapes
from .exportable import exportable, graph_form
from .kv_cache import head_size, slots_for
from .targets import ROUTED_IN_GRAPHS, Target

DRIVER_BYTES = 600_000_000  # an allowance for a GPU's context and kernels
# On CUDA. onnxruntime gives each session a cuBLAS handle of its own. A layer's CUDA graphs serve 8 sequences.
HANDLE_BYTES, LAYER_GRAPHS_BYTES = 8 << 20, 2 << 20
PAGE_BYTES = 2 << 20  # cudaMalloc rounds an allocation of more than half of this up to whole ones
LOGIT_ROWS = 64  # tokens that pass the head at once, as logits are wide
# On CUDA, a step reads nearly all of a layer's experts, whether from its own memory or over PCIe. So steps are long.
LONG_STEPS = {"device": 1024, "offload": 2048}
MOST_EXPANDED_SLOTS = 65_535  # the kernel that expands a KV cache has a row of blocks for each, and CUDA allows no more


@dataclass(frozen=True)
class Needs:
    """Estimates of the device memory that an export needs, in bytes.

    They follow from the container's manifest alone, so `plan` can give them before there is an export.
    """

    model: Manifest
    target: Target
    experts: str
    hot: tuple[Key, ...] = ()
    longer_step: int = 0  # offload.py chooses one where there is room

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", exportable(self.model, self.target))

    @property
    def streams(self) -> bool:
        """Do routed experts come through the engine's cache?"""
        return self.experts not in ROUTED_IN_GRAPHS

    @property
    def step(self) -> int:
        """The most tokens in one run of a graph."""
        is_long = self.target.sm80 and self.model.records and not self.streams
        return (self.longer_step or LONG_STEPS[self.experts]) if is_long else self.target.step

    @property
    def max_context(self) -> int:
        """The longest context that the model and the target allow, with any amount of memory."""
        positions = self.model.spec.max_positions
        return min(positions, MOST_EXPANDED_SLOTS) if self.target.expands_kv else positions

    @functools.cached_property
    def in_graphs(self) -> Counter[int]:
        """How many of each layer's experts the devices hold."""
        if self.experts == "device":
            return Counter({index: moe.experts for index, moe in self.model.spec.moe_layers.items()})
        return Counter(layer for layer, _ in self.hot)

    @functools.cached_property
    def weights(self) -> list[int]:
        """The weights' bytes by layer. The embedding counts with the first layer, and the head with the last."""
        model, sizes = self.model, [0] * len(self.model.spec.layers)
        for name, layout in model.matrices.items():
            if name.startswith("layers."):
                sizes[int(name.split(".")[1])] += self._matrix(layout)
        for index in self.in_graphs:
            sizes[index] += self._experts(index)
        sizes[0] += self._matrix(model.matrices["embedding"], scale_bytes=4)
        sizes[-1] += self._matrix(model.matrices.get("head", model.matrices["embedding"]))
        return sizes

    @functools.cached_property
    def handles(self) -> list[int]:
        """By layer, the bytes of its sessions' cuBLAS handles and CUDA graphs. Hooks give every layer a session."""
        layers, is_cuda = range(len(self.model.spec.layers)), self.target.platform == "cuda"
        sessions = [1 + (self.experts == "hot" and self.in_graphs[index] > 0) for index in layers]
        return [(count * HANDLE_BYTES + LAYER_GRAPHS_BYTES) * is_cuda for count in sessions]

    def kv(self, tokens: int) -> list[int]:
        """A sequence's state by layer, including one snapshot: a KV cache, or a delta net's two buffers."""
        return [sum(self._state(layer.attention, tokens)) for layer in self.model.spec.layers]

    def snapshot(self, tokens: int) -> int:
        return sum(self._state(layer.attention, tokens)[1] for layer in self.model.spec.layers)

    def rows(self, tokens: int) -> int:
        """The keys and values of this many tokens, in the layers that keep every position."""
        return sum(self._keys_and_values(each, tokens) for each in self.model.spec.attentions if not each.window)

    def by_layer(self, tokens: int) -> list[int]:
        """All that a layer takes of its device."""
        return [sum(sizes) for sizes in zip(self.weights, self.handles, self.kv(tokens), strict=True)]

    def arena(self, tokens: int) -> int:
        """What a run takes of onnxruntime's arena: a step's activations, and a dequantized matrix or expanded cache."""
        spec, matrices = self.model.spec, self.model.matrices
        # CUDA's arena is one block, which a layer's parts take in turn. Elsewhere it grows, and seldom reuses as well.
        together: Callable[[Iterable[int]], int] = max if self.target.platform == "cuda" else sum
        width = 0  # floats for each token
        for index, layer in enumerate(spec.layers):
            moe = layer.moe if self.in_graphs[index] or not self.streams else None
            experts = moe.top_k * (2 * spec.hidden_size + 4 * moe.width) if moe else 0
            parts = self._mixer_floats(layer.attention, tokens), 8 * layer.mlp_width, experts
            width = max(width, 8 * spec.hidden_size + together(parts))
        expanded = max(self._dequantized(each) for name, each in matrices.items() if name.startswith("layers."))
        for attention in spec.attentions if self.target.expands_kv else ():
            expanded = max(expanded, self._cache(attention, tokens) * attention.heads // attention.kv_heads)
        head = 12 * LOGIT_ROWS * spec.vocab_size + self._dequantized(matrices.get("head", matrices["embedding"]))
        return max(4 * self.step * width + expanded, head)

    def scratch(self, tokens: int) -> int:
        """What each device needs besides its layers."""
        spec, step = self.model.spec, self.step
        staging = 4 * max(LOGIT_ROWS * (spec.vocab_size + spec.hidden_size), 4 * step * spec.hidden_size)
        copies = max(self.kv(tokens)) * (1 + self.target.compiled)  # of a cache that grows or slides
        if step > self.target.step:  # the sliding caches of a long step
            copies += sum(self._cache(each, tokens, step) for each in spec.attentions if each.window)
        handles = 3 * HANDLE_BYTES * (self.target.platform == "cuda")  # of the embedding, the head and `move-rows`
        return self.arena(tokens) + self._allocated(staging) + copies + handles

    def total(self, tokens: int) -> int:
        """The bytes needed on a single device, without DRIVER_BYTES."""
        return sum(self.by_layer(tokens)) + self.scratch(tokens)

    def _cache(self, spec: AttentionSpec, tokens: int, step: int = 0) -> int:
        return self._keys_and_values(spec, slots_for(self.target, spec, tokens, step))

    def _keys_and_values(self, spec: AttentionSpec, rows: int) -> int:
        return 2 * self._allocated(spec.kv_heads * rows * head_size(spec) * self.target.dtype.itemsize)

    def _state(self, mixer: Any, tokens: int) -> tuple[int, int]:
        """The bytes of a layer's state, and of its part of a snapshot."""
        if isinstance(mixer, DeltaNetSpec):
            one = sum(self._allocated(math.prod(shape) * FLOAT.itemsize) for shape in state_shapes(mixer).values())
            return 2 * one, one
        cache = self._cache(mixer, tokens)
        return cache, cache if mixer.window else 0

    def _mixer_floats(self, mixer: Any, tokens: int) -> int:
        """A mixer's activations for each token of a step."""
        if isinstance(mixer, DeltaNetSpec):
            return 8 * mixer.channels
        scores = slots_for(self.target, mixer, tokens) * (1 + self.target.compiled)  # only CUDA never holds them all
        return mixer.heads * (12 * mixer.head_dim + scores * (self.target.platform != "cuda"))

    def _dequantized(self, layout: Layout | Stack) -> int:
        """The scratch for a product of several tokens. CUDA does a tall and large matrix 32,768 rows at a time."""
        size = layout.rows * layout.columns * self.target.product_dtype.itemsize
        if self.target.platform != "cuda":
            return size * self.target.compiled
        return size * 32_768 // layout.rows if layout.rows > 65_536 and size > 256 << 20 else size

    def _experts(self, layer: int) -> int:
        record, count = self.model.records[layer], self.in_graphs[layer]
        return self._matrix(record.gate_up, count) + self._matrix(record.down, count)

    def _matrix(self, layout: Layout | Stack, count: int = 1, scale_bytes: int | None = None) -> int:
        """`count` such matrices, which share a tensor of codes, one of scales, and any of minimums."""
        bits, group, minimums = graph_form(layout)
        weights = count * layout.rows * round_up(layout.columns, group)
        per_group = () if bits == 32 else (scale_bytes or self.target.product_dtype.itemsize, 4 * minimums)
        return sum(map(self._allocated, (weights * bits // 8, *(weights // group * size for size in per_group))))

    def _allocated(self, nbytes: int) -> int:
        is_paged = self.target.platform == "cuda" and nbytes > PAGE_BYTES // 2
        return round_up(nbytes, PAGE_BYTES) if is_paged else nbytes
