"""Which kernels a model runs, by their names in kernels/variants.py. Only those are compiled before it answers."""

from ..kernels.tiles import Layout, Stack
from ..store.manifest import Manifest
from ..system.events import HAS_EVENTS


def decoder_kernels(manifest: Manifest, kv: str) -> set[str]:
    """Those of the whole numba backend, with a KV cache of this precision."""
    spec = manifest.spec
    names = {"run_steps", "multiply", "rms_norm", "rotate_heads", f"store_keys {kv}", f"attend {kv}", "finish", "add"}
    names.add(f"embed {manifest.matrices['embedding'].precision}")
    if spec.logit_divisor != 1:
        names.add("divide")
    for layer in spec.layers:
        if layer.attention.qk_norm:
            names.add("norm_heads")
        if layer.attention.gate:
            names |= {"softplus", "times"}
        if layer.mlp_width:
            names.add("swiglu")
        if layer.moe:
            names |= {"find_experts", "follow_layers"}
    for name, layout in manifest.matrices.items():
        if name != "embedding" or spec.tied_head:  # or else its rows are only looked up
            names |= _products(layout)
    return names | moe_kernels(manifest)


def moe_kernels(manifest: Manifest) -> set[str]:
    """Those of the routers, the routed experts and their cache: all that the host runs of an ONNX export."""
    names = set[str]()
    for layer, moe in manifest.spec.moe_layers.items():
        record = manifest.records[layer]
        names |= {"run_steps", "multiply", f"route_{moe.router}", "follow_routing", "group_picks", "swiglu", "mix"}
        names |= {"times"} if layer < max(manifest.records) else set()  # for lookahead
        names |= {"serve_reads", "rerank", "next_finished"} if HAS_EVENTS else set()
        names |= _products(manifest.matrices[f"layers.{layer}.router"], record.gate_up, record.down)
    return names


def _products(*layouts: Layout | Stack) -> set[str]:
    names = {f"product {section.layout.precision}" for layout in layouts for section in layout.sections}
    return names | {"quantize_rows" for layout in layouts if layout.code_columns}
