"""GGUF metadata -> ModelSpec. What the metadata leaves out, the tensors that are present tell."""

from laguna_lab.errors import LagunaError
from laguna_lab.spec import MAX_LAYERS, MAX_POSITIONS, LayerSpec, MixerSpec, ModelSpec, MoeSpec
from laguna_lab.weights.checkpoints.checkpoint import UNROUNDED, Fetch, floats
from laguna_lab.weights.checkpoints.tensors import TensorInfo
from .families import Metadata
from .mixers import ROPE_DIVISORS, mixer_of


def spec_from_metadata(meta: Metadata) -> ModelSpec:
    for key in ("attention.clamp_kqv", "attention.max_alibi_bias"):
        meta.only(key, 0)
    meta.only("attention.causal", True)
    if rotated := next((key for key in meta.all if ".hadamard." in key), None):
        raise LagunaError(f"A rotation of activations, as {rotated!r:.60} declares, is not supported.")
    tokens, embedding = meta.all.get("tokenizer.ggml.tokens"), meta.tensors.get("token_embd.weight")
    listed = len(tokens) if isinstance(tokens, list) and tokens else embedding.shape[0] if embedding else None
    divisors = _rope_divisors(meta.tensors.get(ROPE_DIVISORS), meta.fetch)
    count = meta.size("block_count", limit=MAX_LAYERS) - meta.size("nextn_predict_layers", default=0)
    has_mtp = meta.get("nextn_predict_layers") and any(name.startswith(f"blk.{count}.") for name in meta.tensors)
    hidden = meta.size("embedding_length")
    return ModelSpec(
        vocab_size=meta.size("vocab_size", default=listed, limit=1 << 22),
        hidden_size=hidden,
        layers=tuple(_layer(meta, index, mixer_of(meta, index, divisors, is_mtp=False)) for index in range(count)),
        max_positions=meta.size("context_length", limit=MAX_POSITIONS),
        norm_eps=meta.number("attention.layer_norm_rms_epsilon", default=1e-5),
        tied_head="output.weight" not in meta.tensors,
        embedding_scale=meta.number("embedding_scale", default=hidden**0.5 if meta.family.gemma else 1.0),
        residual_scale=meta.number("residual_scale", default=1.0),
        logit_divisor=meta.number("logit_scale", default=1.0),
        logit_cap=meta.cap("final_logit_softcapping", 30.0),
        mtp=_layer(meta, count, mixer_of(meta, count, divisors, is_mtp=True)) if has_mtp else None,
    )


def _layer(meta: Metadata, index: int, attention: MixerSpec) -> LayerSpec:
    family = meta.family
    if meta.tensor(index, "ffn_gate.weight") or not meta.size("expert_count", default=0):
        width, bias = meta.size("feed_forward_length", layer=index), bool(meta.tensor(index, "ffn_gate.bias"))
        return LayerSpec(attention, width, None, bias, "gelu" if family.gemma else "silu", post_norms=family.gemma)

    meta.only("expert_gating_func", 0, 2 if family.router == "sigmoid" else 1)
    meta.only("expert_group_count", 0, 1)
    stack = meta.tensor(index, "ffn_down_exps.weight")
    moe = MoeSpec(
        experts=meta.size("expert_count"),
        top_k=meta.size("expert_used_count", layer=index),
        width=meta.size("expert_feed_forward_length", default=stack.shape[-1] if stack else None, layer=index),
        router=family.router,
        scale=meta.number("expert_weights_scale", default=1.0),
        logit_cap=meta.number("router_logit_softcapping", default=0.0) if family.router == "sigmoid" else 0.0,
        normalize=meta.get("expert_weights_norm", default=family.normalize),
    )
    shared = meta.tensor(index, "ffn_down_shexp.weight")
    width = meta.size("expert_shared_feed_forward_length", default=shared.shape[-1] if shared else 0, layer=index)
    return LayerSpec(attention, width, moe, shared_gate=family.hybrid and width > 0)


def _rope_divisors(tensor: TensorInfo | None, fetch: Fetch) -> tuple[float, ...]:
    if tensor is None:
        return ()
    if tensor.dtype not in UNROUNDED or len(tensor.shape) != 1 or not 0 < tensor.shape[0] <= 2048:
        raise LagunaError(f"Tensor {ROPE_DIVISORS} must be a vector of floats, one for each pair of dimensions.")
    return tuple(floats(fetch(tensor), tensor.dtype).ravel().tolist())
