"""The ways in which a layer can see earlier tokens. Each spec names its tensors, and knows what a token costs it."""

import math
from dataclasses import dataclass, field
from typing import Any

from laguna_lab.errors import LagunaError, real_number, whole_number
from .fields import MAX_POSITIONS, MAX_WIDTH, Shapes, check_choice, linear, since_version_2, stored_repr

ROPE_KINDS = ("default", "linear", "yarn", "llama3")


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
        check_choice("rope type", self.kind, ROPE_KINDS)
        check_choice("rope truncate", self.truncate, (True, False))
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
    gate_function: str = since_version_2("softplus")
    out_bias: bool = since_version_2(True)  # if not, `bias` is for q, k and v alone
    score_cap: float = since_version_2(0.0)  # scores become cap * tanh(score / cap). 0 is no cap

    __repr__ = stored_repr

    def __post_init__(self) -> None:
        whole_number("The number of attention heads", self.heads, 1, 1024)
        whole_number("The number of key-value heads", self.kv_heads, 1, 1024)
        whole_number("The head size", self.head_dim, 1, 4096)
        real_number("The attention scale", self.scale, 0)
        check_choice("attention gate", self.gate, (None, "per-head", "per-element"))
        check_choice("attention_bias", self.bias, (True, False))
        check_choice("qk_norm", self.qk_norm, (True, False))
        check_choice("norm_across_heads", self.norm_across_heads, (True, False))
        check_choice("gate function", self.gate_function, ("softplus", "sigmoid"))
        check_choice("out_bias", self.out_bias, (True, False))
        real_number("attn_logit_softcapping", self.score_cap, 0, 1e9)
        if self.window is not None:
            whole_number("sliding_window", self.window, 1, MAX_POSITIONS)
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
        """What hooks can see of it, and the shape of one row of a prompt of so many tokens."""
        kv = self.kv_heads, self.head_dim
        seen = {"q": (self.heads, self.head_dim), "k": kv, "v": kv, "attention_weights": (self.heads, tokens)}
        gate = {"gate": (self.heads, 1 if self.gate == "per-head" else self.head_dim)} if self.gate else {}
        return {**seen, **gate}

    @property
    def scratch(self) -> int:
        """An upper estimate of the activations that are alive at once, for each token."""
        return 5 * (self.heads + self.kv_heads) * self.head_dim

    def multiply_adds(self, depth: float) -> float:
        """Those of a token at this depth, apart from the products with weights."""
        return 2 * self.heads * self.head_dim * min(depth, self.window or depth)


@dataclass(frozen=True)
class DeltaNetSpec:
    """One layer's gated delta net: linear attention, whose memory is one matrix for each value head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the causal convolution that q, k and v pass
    tiled: bool = False  # value head h uses key head h % key_heads, as in GGUF. If not, neighbours share one
    mixer: str = field(default="delta net", init=False)

    def __post_init__(self) -> None:
        whole_number("linear_num_key_heads", self.key_heads, 1, 1024)
        whole_number("linear_num_value_heads", self.value_heads, 1, 1024)
        whole_number("linear_key_head_dim", self.key_dim, 1, 4096)
        whole_number("linear_value_head_dim", self.value_dim, 1, 4096)
        whole_number("linear_conv_kernel_dim", self.taps, 1, 64)
        check_choice("order of heads", self.tiled, (True, False))
        if self.value_heads % self.key_heads:
            raise LagunaError(f"{self.value_heads} value heads cannot share {self.key_heads} key heads evenly.")

    @property
    def channels(self) -> int:
        """Of q, k and v together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def shapes(self, hidden: int) -> Shapes:
        heads = self.value_heads
        yield "qkv", (self.channels, hidden)
        yield "conv", (self.taps * self.channels,)  # [taps, channels], the oldest input's tap first
        yield "rates", (2 * heads, hidden)  # each head's logit of forgetting, then each one's of writing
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

    heads: int
    head_dim: int

    def __post_init__(self) -> None:
        whole_number("index_n_heads", self.heads, 1, 1024)
        whole_number("index_head_dim", self.head_dim, 1, 4096)


@dataclass(frozen=True)
class LatentSpec:
    """One layer's latent attention (MLA), in which all heads' keys and values are projections of one cached latent."""

    heads: int
    q_rank: int
    kv_rank: int  # the latent's size
    plain_dim: int  # of a query or key: the part that rope leaves alone. The part that it turns follows
    value_dim: int
    rope: RopeSpec  # it turns adjacent pairs
    scale: float  # multiplies q . k
    top_k: int  # the most tokens that a query attends
    indexer: IndexerSpec | None  # None takes the choice of the last layer that has one
    mixer: str = field(default="latent attention", init=False)

    def __post_init__(self) -> None:
        whole_number("The number of attention heads", self.heads, 1, 1024)
        whole_number("q_lora_rank", self.q_rank, 1, MAX_WIDTH)
        whole_number("qk_nope_head_dim", self.plain_dim, 1, 4096)
        whole_number("index_topk", self.top_k, 1, MAX_WIDTH)
        real_number("The attention scale", self.scale, 0)
        for name, size in (("kv_lora_rank", self.kv_rank), ("v_head_dim", self.value_dim)):
            if whole_number(name, size, 1, 4096) % 16:  # each head's matrix has to be whole tiles
                raise LagunaError(f"{name} must be a multiple of 16, not {size}.")
        if whole_number("qk_rope_head_dim", self.rope.dims, 2, self.indexer.head_dim if self.indexer else 4096) % 2:
            raise LagunaError(f"qk_rope_head_dim must be even, not {self.rope.dims}.")

    def shapes(self, hidden: int) -> Shapes:
        heads = self.heads
        yield "q_down", (self.q_rank, hidden)
        yield "q_norm", (self.q_rank,)
        yield "q_up", (heads * (self.plain_dim + self.rope.dims), self.q_rank)
        yield "kv_down", (self.kv_rank + self.rope.dims, hidden)
        yield "kv_norm", (self.kv_rank,)
        yield "k_up", (heads * self.kv_rank, self.plain_dim)  # each head's, transposed: it is applied to the query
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
