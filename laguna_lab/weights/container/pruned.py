"""A checkpoint without some of its experts. It is a view: kept experts are renumbered, and no weight changes."""

from dataclasses import asdict, replace

from laguna_lab.spec import LayerSpec
from laguna_lab.weights.checkpoints.checkpoint import Checkpoint
from laguna_lab.weights.checkpoints.views import listed_rows
from .manifest import Manifest, Pruning

PRUNED = "+pruned"  # after a pruned model's name, so that no report or server passes it off as the whole model


def without_dropped(checkpoint: Checkpoint, kept: list[list[int]]) -> Checkpoint:
    """`kept` has each stored layer's experts, in rising order. Their rows of the router and its bias stay too."""
    whole = checkpoint.spec

    def smaller(layer: LayerSpec, experts: list[int]) -> LayerSpec:
        return replace(layer, moe=layer.moe and replace(layer.moe, experts=len(experts)))

    layers = tuple(map(smaller, whole.stored_layers, kept))
    spec = replace(whole, layers=layers[: len(whole.layers)], mtp=whole.mtp and layers[-1])
    parts = {name: checkpoint.parts[name] for name, _ in spec.dense_shapes()}
    for layer in spec.moe_layers:
        for name in parts.keys() & {f"layers.{layer}.router", f"layers.{layer}.router.selection_bias"}:
            (router,) = parts[name]
            parts[name] = [listed_rows(kept[layer], router)]
        experts = f"layers.{layer}.experts"
        for new, old in enumerate(kept[layer]):
            for matrix in spec.expert_shapes(layer):
                parts[f"{experts}.{new}.{matrix}"] = checkpoint.parts[f"{experts}.{old}.{matrix}"]
    return Checkpoint(spec, parts, checkpoint.name.removesuffix(PRUNED) + PRUNED)


def with_pruning(manifest: Manifest, pruning: Pruning, parent: Manifest | None) -> Manifest:
    """Record a pruning. A model that is pruned twice still lists the numbers that its experts had at first."""
    if earlier := parent and parent.pruning:
        kept = [[first[expert] for expert in now] for first, now in zip(earlier.kept, pruning.kept, strict=True)]
        pruning = replace(pruning, kept=kept, original_experts=earlier.original_experts)
    return replace(manifest, source=manifest.source | {"pruning": asdict(pruning)})
