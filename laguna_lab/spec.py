"""ModelSpec: one frozen, per-layer description of any supported model, and the tensors that follow from it.

A spec that exists is a valid one. Kernels trust its sizes, so every field is checked here, wherever it came from.
"""

import dataclasses
import hashlib
import json
import math
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .errors import LagunaError, real_number, whole_number

MAX_LAYERS = 1024
MAX_WIDTH = 1 << 18
MAX_POSITIONS = 1 << 30
ROPE_KINDS = ("default", "linear", "yarn", "llama3")


def _one_of(name: str, value: object, choices: tuple) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise LagunaError(f"Unknown {name} {reprlib.repr(value)}; supported: {', '.join(map(str, choices))}.")


@dataclass(frozen=True)
class RopeSpec:
    """Rotary position embedding: which dimensions of a head turn, and how fast."""

    theta: float
    dims: int  # how many of a head's leading dimensions turn
    kind: str = "default"
    factor: float = 1.0
    original_length: int = 1
    # yarn and llama3: a pair that turns more than `fast` times in the original length is kept as it is, one that
    # turns less than `slow` times is slowed by `factor`, and those between are blended.
    fast: float = 32.0
    slow: float = 1.0
    truncate: bool = True  # yarn: the blend starts and ends on whole pairs
    attention_factor: float = 1.0  # multiplies cos and sin
    divisors: tuple[float, ...] = ()  # of each pair's frequency: how a GGUF file states llama3's scaling

    def __post_init__(self) -> None:
        _one_of("rope type", self.kind, ROPE_KINDS)
        _one_of("rope truncate", self.truncate, (True, False))
        real_number("rope_theta", self.theta, 1.001)
        whole_number("The number of rotary dimensions", self.dims, 0, MAX_WIDTH)
        whole_number("original_max_position_embeddings", self.original_length, 1, MAX_POSITIONS)
        for name in ("factor", "fast", "slow", "attention_factor"):
            real_number(f"The rope's {name}", getattr(self, name), 1e-6, 1e9)
        for divisor in self.divisors:
            real_number("A divisor of the rope's frequencies", divisor, 1e-6, 1e30)
        if self.divisors and len(self.divisors) != math.ceil(self.dims / 2):
            raise LagunaError(f"A rope of {self.dims} dimensions cannot have {len(self.divisors)} divisors.")
        if self.kind == "llama3" and self.fast <= self.slow:
            raise LagunaError("The rope's high_freq_factor must be above its low_freq_factor.")


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's attention: its heads, how far back they see, and what is done to them."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec
    scale: float  # multiplies q . k
    window: int | None = None  # how many keys a query sees, its own included; None is all of them
    qk_norm: bool = False
    gate: str | None = None
    bias: bool = False
    norm_across_heads: bool = False  # the q/k norm takes all heads together, not one by one

    def __post_init__(self) -> None:
        whole_number("The number of attention heads", self.heads, 1, 1024)
        whole_number("The number of key-value heads", self.kv_heads, 1, 1024)
        whole_number("The head size", self.head_dim, 1, 4096)
        real_number("The attention scale", self.scale, 0)
        _one_of("attention gate", self.gate, (None, "per-head", "per-element"))
        _one_of("attention_bias", self.bias, (True, False))
        _one_of("qk_norm", self.qk_norm, (True, False))
        _one_of("norm_across_heads", self.norm_across_heads, (True, False))
        if self.window is not None:
            whole_number("sliding_window", self.window, 1, MAX_POSITIONS)
        if self.heads % self.kv_heads:
            raise LagunaError(f"{self.heads} attention heads cannot share {self.kv_heads} key-value heads evenly.")
        if 2 * math.ceil(self.rope.dims / 2) > self.head_dim:
            raise LagunaError(f"Rope cannot turn {self.rope.dims} dimensions, in pairs, of a head of {self.head_dim}.")


@dataclass(frozen=True)
class MoeSpec:
    """One layer's routed experts, and how its router chooses among them."""

    experts: int
    top_k: int
    width: int
    router: str  # "sigmoid" has a selection bias and may have a cap; "softmax" has neither
    scale: float = 1.0  # the routing weights sum to this
    logit_cap: float = 0.0  # 0 is no cap
    normalize: bool = True  # if not, the weights are those of a softmax over all experts, and sum to less than `scale`

    def __post_init__(self) -> None:
        whole_number("The number of experts", self.experts, 1, 1 << 14)
        whole_number("The number of experts per token", self.top_k, 1, self.experts)
        whole_number("The experts' width", self.width, 1, MAX_WIDTH)
        _one_of("router", self.router, ("sigmoid", "softmax"))
        _one_of("norm_topk_prob", self.normalize, (True, False) if self.router == "softmax" else (True,))
        real_number("moe_routed_scaling_factor", self.scale, 0)
        real_number("moe_router_logit_softcapping", self.logit_cap, 0)


@dataclass(frozen=True)
class LayerSpec:
    """One transformer block."""

    attention: AttentionSpec
    mlp_width: int  # of the MLP that every token passes: a dense layer's only one, or the shared expert. 0 is none
    moe: MoeSpec | None = None
    mlp_bias: bool = False

    def __post_init__(self) -> None:
        whole_number("The MLP's width", self.mlp_width, 0 if self.moe else 1, MAX_WIDTH)
        _one_of("mlp_bias", self.mlp_bias, (True, False))


@dataclass(frozen=True)
class ModelSpec:
    """The shape of a model, layer by layer, whatever its family. It holds no weights."""

    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    max_positions: int
    norm_eps: float
    tied_head: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies what each block adds to the residual stream
    logit_divisor: float = 1.0

    def __post_init__(self) -> None:
        whole_number("vocab_size", self.vocab_size, 1, 1 << 22)
        whole_number("hidden_size", self.hidden_size, 1, MAX_WIDTH)
        whole_number("The number of layers", len(self.layers), 1, MAX_LAYERS)
        whole_number("max_position_embeddings", self.max_positions, 1, MAX_POSITIONS)
        real_number("rms_norm_eps", self.norm_eps, 0, 1)
        _one_of("tie_word_embeddings", self.tied_head, (True, False))
        real_number("embedding_multiplier", self.embedding_scale, 1e-9, 1e9)
        real_number("residual_multiplier", self.residual_scale, 1e-9, 1e9)
        real_number("logits_scaling", self.logit_divisor, 1e-9, 1e9)

    @property
    def fingerprint(self) -> str:
        """Fields at their defaults are left out, so it stays the same when a later release adds one."""

        def changed(part: Any) -> dict[str, Any]:
            values = ((field, getattr(part, field.name)) for field in dataclasses.fields(part))
            return {field.name: value for field, value in values if value != field.default}

        return hashlib.sha256(json.dumps(self, default=changed, sort_keys=True).encode()).hexdigest()

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "ModelSpec":
        """The inverse of dataclasses.asdict."""

        def layer(attention: dict[str, Any], moe: dict[str, Any] | None, **rest: Any) -> LayerSpec:
            rope = {"divisors": (), **attention["rope"]}
            attention = {**attention, "rope": RopeSpec(**{**rope, "divisors": tuple(rope["divisors"])})}
            return LayerSpec(AttentionSpec(**attention), moe=None if moe is None else MoeSpec(**moe), **rest)

        return cls(**{**fields, "layers": tuple(layer(**each) for each in fields["layers"])})

    @property
    def moe_layers(self) -> dict[int, MoeSpec]:
        return {index: layer.moe for index, layer in enumerate(self.layers) if layer.moe}

    def expert_shapes(self, index: int) -> dict[str, tuple[int, int]]:
        """The matrices of one routed expert of layer `index`."""
        return _mlp_shapes(self.hidden_size, self.moe_layers[index].width)

    def dense_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Every tensor but the routed experts, under our own names. A matrix is [outputs, inputs]."""
        hidden = self.hidden_size
        yield "embedding", (self.vocab_size, hidden)
        for index, layer in enumerate(self.layers):
            for name, shape in _layer_shapes(layer, hidden):
                yield f"layers.{index}.{name}", shape
        yield "norm", (hidden,)
        if not self.tied_head:
            yield "head", (self.vocab_size, hidden)


def _mlp_shapes(hidden: int, width: int) -> dict[str, tuple[int, int]]:
    return {"gate_up": (2 * width, hidden), "down": (hidden, width)}


def _layer_shapes(layer: LayerSpec, hidden: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    def linear(name: str, shape: tuple[int, int], bias: bool) -> list[tuple[str, tuple[int, ...]]]:
        return [(name, shape), (f"{name}.bias", shape[:1])] if bias else [(name, shape)]

    attention = layer.attention
    heads, head_dim = attention.heads, attention.head_dim
    yield "attention_norm", (hidden,)
    yield from linear("attention.qkv", ((heads + 2 * attention.kv_heads) * head_dim, hidden), attention.bias)
    if attention.qk_norm:
        for name, count in (("q_norm", heads), ("k_norm", attention.kv_heads)):
            yield f"attention.{name}", (head_dim * (count if attention.norm_across_heads else 1),)
    if attention.gate:
        yield "attention.gate", (heads if attention.gate == "per-head" else heads * head_dim, hidden)
    yield from linear("attention.out", (hidden, heads * head_dim), attention.bias)
    yield "mlp_norm", (hidden,)
    if layer.mlp_width:
        for name, shape in _mlp_shapes(hidden, layer.mlp_width).items():
            yield from linear(f"mlp.{name}", shape, layer.mlp_bias)
    if layer.moe:
        yield "router", (layer.moe.experts, hidden)
        if layer.moe.router == "sigmoid":
            yield "router.selection_bias", (layer.moe.experts,)
