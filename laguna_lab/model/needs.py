"""Which kernels a model runs, by their names in kernels/ops/variants.py. Only those are compiled before it answers."""

from laguna_lab.kernels.formats.tiles import Layout, Stack
from laguna_lab.kernels.ops.indexer import key_precision
from laguna_lab.spec import DeltaNetSpec, LatentSpec, MixerSpec
from laguna_lab.system.events import HAS_EVENTS
from laguna_lab.weights.container.manifest import Manifest


def decoder_kernels(manifest: Manifest, kv: str) -> set[str]:
    """Those of the whole numba backend, with a KV cache of this precision."""
    spec = manifest.spec
    names = {"run_steps", "multiply", "rms_norm", "add"}
    if embedding := manifest.matrices.get("embedding"):
        names.add(f"embed {embedding.precision}")
    if spec.logit_divisor != 1:
        names.add("divide")
    if spec.logit_cap:
        names.add("cap_softly")
    for layer in map(spec.stored_layers.__getitem__, manifest.layers):
        names |= _mixer_kernels(layer.attention, kv)
        if layer.mlp_width:
            names.add("swiglu" if layer.activation == "silu" else "geglu")
        if layer.shared_gate:
            names |= {"logistic", "times"}
        if layer.moe:
            names |= {"find_experts", "follow_layers"}
    for name, layout in manifest.matrices.items():
        if name != "embedding" or spec.tied_head:  # or else its rows are only looked up
            names |= _products(layout)
    return names | moe_kernels(manifest)


def _mixer_kernels(spec: MixerSpec, kv: str) -> set[str]:
    if isinstance(spec, DeltaNetSpec):
        return {"convolve", "gates", "remember", "delta_rule", "logistic", "times"}
    if isinstance(spec, LatentSpec):
        cached = {f"{name} {kv}" for name in ("store_latents", "score_latents", "mix_latents")}
        indexer = {"layer_norm", f"store_index_keys {key_precision(kv)}", f"index {key_precision(kv)}", "select"}
        return {"norm_heads", "rotate_pairs", "columns", "softmax", *cached, *indexer}
    names = {"rotate_heads", f"store_keys {kv}", f"attend {kv}", "finish"}
    if spec.qk_norm:
        names.add("norm_heads")
    if spec.gate:
        names |= {"softplus" if spec.gate_function == "softplus" else "logistic", "times"}
    return names


def moe_kernels(manifest: Manifest) -> set[str]:
    """Those of the routers, the routed experts and their cache: all that the host runs of an ONNX export."""
    names = set[str]()
    for layer, moe in manifest.moe_layers.items():
        record = manifest.records[layer]
        names |= {"run_steps", "multiply", f"route_{moe.router}", "follow_routing", "group_picks", "swiglu", "mix"}
        names |= {"times"} if layer < max(manifest.records) else set()  # for lookahead
        names |= {"serve_reads", "rerank", "next_finished"} if HAS_EVENTS else set()
        names |= _products(manifest.matrices[f"layers.{layer}.router"], record.gate_up, record.down)
    return names


def _products(*layouts: Layout | Stack) -> set[str]:
    names = {f"product {section.layout.precision}" for layout in layouts for section in layout.sections}
    return names | {"quantize_rows" for layout in layouts if layout.code_columns}
