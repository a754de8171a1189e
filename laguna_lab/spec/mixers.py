"""Token mixers: attention, the gated delta net and latent attention. Each spec lists its tensors and its costs."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Interval, MultipleOf

from laguna_lab.errors import LagunaError, whole_number
from .fields import (
    MAX_WIDTH,
    HeadDim,
    Heads,
    Positions,
    Scale,
    Shapes,
    SoftCap,
    Width,
    check_fields,
    linear,
    since_version_2,
    stable_repr,
)

RopeFactor = Annotated[float, Interval(ge=1e-6, le=1e9)]


@dataclass(frozen=True)
class RopeSpec:
    """Rotary position embedding: which dimensions of a head rotate, and at what frequencies."""

    theta: Annotated[float, Interval(ge=1.001, le=1e30), "rope_theta"]
    dims: Annotated[int, Interval(ge=0, le=MAX_WIDTH), "The number of rotary dimensions"]  # the first of each head
    kind: Annotated[Literal["default", "linear", "yarn", "llama3"], "The rope type"] = "default"
    factor: Annotated[RopeFactor, "The rope's factor"] = 1.0
    original_length: Annotated[Positions, "original_max_position_embeddings"] = 1
    # yarn and llama3: a pair that rotates more than `fast` times in the original length keeps its frequency, a pair
    # that rotates less than `slow` times is slowed by `factor`, and the pairs in between are interpolated.
    fast: Annotated[RopeFactor, "The rope's fast"] = 32.0
    slow: Annotated[RopeFactor, "The rope's slow"] = 1.0
    truncate: Annotated[bool, "The rope's truncate"] = True  # yarn: the interpolation starts and ends on whole pairs
    attention_factor: Annotated[RopeFactor, "The rope's attention_factor"] = 1.0  # multiplies cos and sin
    # [dims / 2]: each pair's frequency is divided by these. It is how a GGUF file states llama3's scaling.
    divisors: Annotated[tuple[Annotated[Scale, Interval(ge=1e-6)], ...], "The rope's divisors"] = ()

    def __post_init__(self) -> None:
        check_fields(self)
        if self.divisors and len(self.divisors) != math.ceil(self.dims / 2):
            raise LagunaError(f"A rope of {self.dims} dimensions cannot have {len(self.divisors)} divisors.")
        if self.kind == "llama3" and self.fast <= self.slow:
            raise LagunaError("The rope's high_freq_factor must be above its low_freq_factor.")


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's grouped-query attention, with an optional sliding window, q/k norm and output gate."""

    heads: Annotated[Heads, "The number of attention heads"]
    kv_heads: Annotated[Heads, "The number of key-value heads"]
    head_dim: Annotated[HeadDim, "The head size"]
    rope: RopeSpec
    scale: Annotated[Scale, "The attention scale"]  # multiplies q . k
    window: Annotated[Positions | None, "sliding_window"] = None  # how many keys a query sees, its own included
    qk_norm: Annotated[bool, "qk_norm"] = False
    gate: Annotated[Literal["per-head", "per-element"] | None, "The attention gate"] = None
    bias: Annotated[bool, "attention_bias"] = False
    norm_across_heads: Annotated[bool, "norm_across_heads"] = False  # the q/k norm is over all heads together
    gate_function: Annotated[Literal["softplus", "sigmoid"], "The gate function"] = since_version_2("softplus")
    out_bias: Annotated[bool, "out_bias"] = since_version_2(True)  # if not, `bias` is for q, k and v alone
    score_cap: Annotated[SoftCap, "attn_logit_softcapping"] = since_version_2(0.0)  # noqa: RUF009
    __repr__ = stable_repr

    def __post_init__(self) -> None:
        check_fields(self)
        if self.heads % self.kv_heads:
            raise LagunaError(f"{self.heads} attention heads cannot share {self.kv_heads} key-value heads evenly.")
        if 2 * math.ceil(self.rope.dims / 2) > self.head_dim:
            raise LagunaError(f"Rope cannot turn {self.rope.dims} dimensions, in pairs, of a head of {self.head_dim}.")

    def shapes(self, hidden: int) -> Shapes:
        heads, head_dim = self.heads, self.head_dim
        yield from linear("qkv", ((heads + 2 * self.kv_heads) * head_dim, hidden), self.bias)
        if self.qk_norm:
            for name, count in (("q_norm", heads), ("k_norm", self.kv_heads)):
                yield name, (head_dim * (count if self.norm_across_heads else 1),)
        if self.gate:
            yield "gate", (heads if self.gate == "per-head" else heads * head_dim, hidden)
        yield from linear("out", (hidden, heads * head_dim), self.bias and self.out_bias)

    def activations(self, tokens: int) -> dict[str, tuple[int, ...]]:
        """The activations that hooks can see, each with the shape of one row, in a prompt of `tokens`."""
        kv = self.kv_heads, self.head_dim
        seen = {"q": (self.heads, self.head_dim), "k": kv, "v": kv, "attention_weights": (self.heads, tokens)}
        gate = {"gate": (self.heads, 1 if self.gate == "per-head" else self.head_dim)} if self.gate else {}
        return {**seen, **gate}

    @property
    def scratch(self) -> int:
        """An upper estimate of the activations that are alive at once, for each token."""
        return 5 * (self.heads + self.kv_heads) * self.head_dim

    def multiply_adds(self, depth: float) -> float:
        """Multiply-adds for one token at position `depth`, without the products with weights."""
        return 2 * self.heads * self.head_dim * min(depth, self.window or depth)


@dataclass(frozen=True)
class DeltaNetSpec:
    """One layer's gated delta net: linear attention, whose memory is one matrix for each value head."""

    key_heads: Annotated[Heads, "linear_num_key_heads"]
    value_heads: Annotated[Heads, "linear_num_value_heads"]
    key_dim: Annotated[HeadDim, "linear_key_head_dim"]
    value_dim: Annotated[HeadDim, "linear_value_head_dim"]
    taps: Annotated[int, Interval(ge=1, le=64), "linear_conv_kernel_dim"]  # of the causal convolution of q, k and v
    # Value head h uses key head h % key_heads, as in GGUF. If not, neighbouring value heads share a key head.
    tiled: Annotated[bool, "tiled"] = False
    mixer: str = field(default="delta net", init=False)

    def __post_init__(self) -> None:
        check_fields(self)
        if self.value_heads % self.key_heads:
            raise LagunaError(f"{self.value_heads} value heads cannot share {self.key_heads} key heads evenly.")

    @property
    def channels(self) -> int:
        """The width of q, k and v together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def shapes(self, hidden: int) -> Shapes:
        heads = self.value_heads
        yield "qkv", (self.channels, hidden)
        yield "conv", (self.taps * self.channels,)  # [taps, channels], the oldest input's tap first
        yield "rates", (2 * heads, hidden)  # each head's decay logit, then each head's write logit (beta)
        yield "log_decay", (heads,)  # negative: the decay's logarithm is this times softplus(logit + decay_bias)
        yield "decay_bias", (heads,)
        yield "gate", (heads * self.value_dim, hidden)
        yield "norm", (self.value_dim,)
        yield "out", (hidden, heads * self.value_dim)

    def activations(self, tokens: int) -> dict[str, tuple[int, ...]]:
        heads = self.value_heads, self.value_dim
        return {"qkv": (self.channels,), "rates": (2 * self.value_heads,), "heads": heads, "gate": heads}

    @property
    def scratch(self) -> int:
        return 6 * self.channels

    def multiply_adds(self, depth: float) -> float:
        return 4 * self.value_heads * self.key_dim * self.value_dim


@dataclass(frozen=True)
class IndexerSpec:
    """Sparse attention's indexer: small heads that score every earlier token, to choose the ones that are attended."""

    heads: Annotated[Heads, "index_n_heads"]
    head_dim: Annotated[HeadDim, "index_head_dim"]

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True)
class LatentSpec:
    """One layer's latent attention (MLA), in which all heads' keys and values are projections of one cached latent."""

    heads: Annotated[Heads, "The number of attention heads"]
    q_rank: Annotated[Width, "q_lora_rank"]
    kv_rank: Annotated[HeadDim, MultipleOf(16), "kv_lora_rank"]  # the latent's size
    plain_dim: Annotated[HeadDim, "qk_nope_head_dim"]  # the part of a query or key without rope, which comes first
    value_dim: Annotated[HeadDim, MultipleOf(16), "v_head_dim"]  # 16, so that each head's matrix is whole tiles
    rope: RopeSpec  # rotates adjacent pairs
    scale: Annotated[Scale, "The attention scale"]  # multiplies q . k
    top_k: Annotated[Width, "index_topk"]  # the most tokens that a query attends to
    indexer: IndexerSpec | None  # None reuses the tokens chosen by the last layer that has an indexer
    mixer: str = field(default="latent attention", init=False)

    def __post_init__(self) -> None:
        check_fields(self)
        if whole_number("qk_rope_head_dim", self.rope.dims, 2, self.indexer.head_dim if self.indexer else 4096) % 2:
            raise LagunaError(f"qk_rope_head_dim must be even, not {self.rope.dims}.")

    def shapes(self, hidden: int) -> Shapes:
        heads = self.heads
        yield "q_down", (self.q_rank, hidden)
        yield "q_norm", (self.q_rank,)
        yield "q_up", (heads * (self.plain_dim + self.rope.dims), self.q_rank)
        yield "kv_down", (self.kv_rank + self.rope.dims, hidden)
        yield "kv_norm", (self.kv_rank,)
        yield "k_up", (heads * self.kv_rank, self.plain_dim)  # transposed for each head, so as to multiply the query
        yield "v_up", (heads * self.value_dim, self.kv_rank)
        yield "out", (hidden, heads * self.value_dim)
        if indexer := self.indexer:
            yield "indexer.q", (indexer.heads * indexer.head_dim, self.q_rank)
            yield "indexer.k", (indexer.head_dim, hidden)
            yield "indexer.k_norm", (indexer.head_dim,)
            yield "indexer.k_norm.bias", (indexer.head_dim,)
            yield "indexer.head_weights", (indexer.heads, hidden)

    def activations(self, tokens: int) -> dict[str, tuple[int, ...]]:
        q, latent = (self.heads, self.plain_dim + self.rope.dims), (self.kv_rank + self.rope.dims,)
        return {"q": q, "latent": latent, "attention_weights": (self.heads, tokens)}

    @property
    def scratch(self) -> int:
        return self.heads * (5 * (self.kv_rank + self.rope.dims) + 3 * self.plain_dim + 2 * self.value_dim)

    def multiply_adds(self, depth: float) -> float:
        indexing = self.indexer.heads * self.indexer.head_dim * depth if self.indexer and depth > self.top_k else 0
        return indexing + self.heads * (2 * self.kv_rank + self.rope.dims) * min(depth, self.top_k)


MixerSpec = AttentionSpec | DeltaNetSpec | LatentSpec


def mixer_from_dict(mixer: str = "attention", **fields: Any) -> MixerSpec:
    if "rope" in fields:
        fields["rope"] = RopeSpec(**{**fields["rope"], "divisors": tuple({**fields["rope"]}.get("divisors", ()))})
    if fields.get("indexer") is not None:
        fields["indexer"] = IndexerSpec(**fields["indexer"])
    kinds: dict[str, Any] = {"attention": AttentionSpec, DeltaNetSpec.mixer: DeltaNetSpec, LatentSpec.mixer: LatentSpec}
    return kinds[mixer](**fields)
