"""A model's layers, and the model as a whole."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Interval

from laguna_lab.errors import LagunaError, whole_number
from .fields import (
    MAX_LAYERS,
    MAX_WIDTH,
    Factor,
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
from .mixers import AttentionSpec, DeltaNetSpec, LatentSpec, MixerSpec, mixer_from_dict


@dataclass(frozen=True)
class MoeSpec:
    """One layer's routed experts, and how its router chooses among them."""

    experts: Annotated[int, Interval(ge=1, le=1 << 14), "The number of experts"]
    top_k: int
    width: Annotated[Width, "The experts' width"]
    router: Annotated[Literal["sigmoid", "softmax"], "The router"]  # only "sigmoid" has a selection bias and a cap
    scale: Annotated[Scale, "moe_routed_scaling_factor"] = 1.0  # the routing weights sum to this
    logit_cap: Annotated[Scale, "moe_router_logit_softcapping"] = 0.0  # 0 is no cap
    normalize: Annotated[bool, "norm_topk_prob"] = True  # if not, the softmax is over all experts, not the top k

    def __post_init__(self) -> None:
        check_fields(self)
        whole_number("The number of experts per token", self.top_k, 1, self.experts)
        if self.router == "sigmoid" and not self.normalize:
            raise LagunaError("A sigmoid router needs norm_topk_prob.")


@dataclass(frozen=True)
class LayerSpec:
    """One transformer block."""

    attention: MixerSpec
    mlp_width: int  # of a dense layer's MLP, or of the shared expert. 0 is none
    moe: MoeSpec | None = None
    mlp_bias: Annotated[bool, "mlp_bias"] = False
    activation: Annotated[Literal["silu", "gelu"], "The activation"] = since_version_2("silu")  # GELU's tanh form
    post_norms: Annotated[bool, "post_norms"] = since_version_2(False)  # on the outputs of the mixer and the MLP
    shared_gate: Annotated[bool, "shared_gate"] = since_version_2(False)  # a sigmoid gate on the shared expert
    __repr__ = stable_repr

    def __post_init__(self) -> None:
        check_fields(self)
        whole_number("The MLP's width", self.mlp_width, 0 if self.moe else 1, MAX_WIDTH)
        if self.moe and (self.activation != "silu" or self.post_norms):
            raise LagunaError("A layer with experts must have the activation silu, and no post_norms.")
        if self.shared_gate and not (self.moe and self.mlp_width):
            raise LagunaError("shared_gate needs a shared expert.")

    def shapes(self, hidden: int) -> Shapes:
        """The layer's tensors, without the routed experts."""
        yield "attention_norm", (hidden,)
        yield from ((f"attention.{name}", shape) for name, shape in self.attention.shapes(hidden))
        yield "mlp_norm", (hidden,)
        if self.mlp_width:
            for name, shape in _mlp_shapes(hidden, self.mlp_width).items():
                yield from linear(f"mlp.{name}", shape, self.mlp_bias)
        if self.shared_gate:
            yield "mlp.shared_gate", (1, hidden)
        if self.post_norms:
            yield "attention_post_norm", (hidden,)
            yield "mlp_post_norm", (hidden,)
        if self.moe:
            yield "router", (self.moe.experts, hidden)
            if self.moe.router == "sigmoid":
                yield "router.selection_bias", (self.moe.experts,)


@dataclass(frozen=True)
class ModelSpec:
    """The shape of a model, layer by layer, whatever its family. It holds no weights."""

    vocab_size: Annotated[int, Interval(ge=1, le=1 << 22), "vocab_size"]
    hidden_size: Annotated[Width, "hidden_size"]
    layers: tuple[LayerSpec, ...]
    max_positions: Annotated[Positions, "max_position_embeddings"]
    norm_eps: Annotated[float, Interval(ge=0, le=1), "rms_norm_eps"]
    tied_head: Annotated[bool, "tie_word_embeddings"] = False
    embedding_scale: Annotated[Factor, "embedding_multiplier"] = 1.0
    residual_scale: Annotated[Factor, "residual_multiplier"] = 1.0  # multiplies what each block adds to the stream
    logit_divisor: Annotated[Factor, "logits_scaling"] = 1.0
    logit_cap: Annotated[SoftCap, "final_logit_softcapping"] = since_version_2(0.0)  # noqa: RUF009
    # The multi-token prediction (MTP) layer, used only for drafting. It is stored after the last layer.
    mtp: LayerSpec | None = since_version_2(None)  # noqa: RUF009

    __repr__ = stable_repr

    def __post_init__(self) -> None:
        check_fields(self)
        whole_number("The number of layers", len(self.layers), 1, MAX_LAYERS)
        for layers in self.layers, self.stored_layers[len(self.layers) :]:
            _check_indexers([layer.attention for layer in layers if isinstance(layer.attention, LatentSpec)])
        mixer = self.mtp and self.mtp.attention
        if isinstance(mixer, DeltaNetSpec) or (isinstance(mixer, AttentionSpec) and mixer.window):
            raise LagunaError("An MTP layer must attend, and have no sliding window.")

    @property
    def fingerprint(self) -> str:
        """A hash of the spec. It leaves out fields at their defaults, so adding a field does not change it."""

        def changed(part: Any) -> dict[str, Any]:
            values = ((field, getattr(part, field.name)) for field in dataclasses.fields(part))
            return {field.name: value for field, value in values if value != field.default}

        return hashlib.sha256(json.dumps(self, default=changed, sort_keys=True).encode()).hexdigest()

    def to_dict(self) -> dict[str, Any]:
        """As a manifest stores it."""
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "ModelSpec":
        """The inverse of `to_dict`."""

        def layer(attention: dict[str, Any], moe: dict[str, Any] | None, **rest: Any) -> LayerSpec:
            return LayerSpec(mixer_from_dict(**attention), moe=None if moe is None else MoeSpec(**moe), **rest)

        layers, mtp = tuple(layer(**each) for each in fields["layers"]), fields.get("mtp")
        return cls(**{**fields, "layers": layers, "mtp": None if mtp is None else layer(**mtp)})

    @property
    def stored_layers(self) -> tuple[LayerSpec, ...]:
        """`layers`, and then any MTP layer."""
        return (*self.layers, self.mtp) if self.mtp else self.layers

    @property
    def attentions(self) -> list[AttentionSpec]:
        """The specs of the ordinary attention layers: no delta nets, latent attention or MTP."""
        return [layer.attention for layer in self.layers if isinstance(layer.attention, AttentionSpec)]

    @property
    def moe_layers(self) -> dict[int, MoeSpec]:
        """By index in `stored_layers`, the layers that have experts."""
        return {index: layer.moe for index, layer in enumerate(self.stored_layers) if layer.moe}

    @property
    def experts_shape(self) -> tuple[int, int]:
        """(layers, experts): the shape of a table with a cell for each expert."""
        return len(self.stored_layers), max((moe.experts for moe in self.moe_layers.values()), default=0)

    def drafts_only(self, name: str) -> bool:
        """Does this tensor belong to the MTP layer?"""
        return name.startswith(f"layers.{len(self.layers)}.")

    def expert_shapes(self, index: int) -> dict[str, tuple[int, int]]:
        """The matrices of one routed expert of layer `index`."""
        return _mlp_shapes(self.hidden_size, self.moe_layers[index].width)

    def dense_shapes(self) -> Shapes:
        """Every tensor but the routed experts, under our own names. A matrix is [outputs, inputs]."""
        hidden = self.hidden_size
        yield "embedding", (self.vocab_size, hidden)
        for index, layer in enumerate(self.stored_layers):
            for name, shape in layer.shapes(hidden):
                yield f"layers.{index}.{name}", shape
        if self.mtp:
            prefix = f"layers.{len(self.layers)}.mtp"
            yield f"{prefix}.join", (hidden, 2 * hidden)  # input: the normed embedding, then the normed hidden state
            yield from ((f"{prefix}.{name}", (hidden,)) for name in ("embedding_norm", "hidden_norm", "norm"))
        yield "norm", (hidden,)
        if not self.tied_head:
            yield "head", (self.vocab_size, hidden)


def _mlp_shapes(hidden: int, width: int) -> dict[str, tuple[int, int]]:
    return {"gate_up": (2 * width, hidden), "down": (hidden, width)}


def _check_indexers(mixers: list[LatentSpec]) -> None:
    if mixers and not mixers[0].indexer:
        raise LagunaError("The first layer of sparse attention needs an indexer of its own, and so does an MTP layer.")
    if len({mixer.top_k for mixer in mixers}) > 1:
        raise LagunaError("All layers must have the same index_topk, as they share their indexers' choices.")
