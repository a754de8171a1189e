"""What of a model the graphs can hold. The exporter, the runner and `plan --vram` all ask here."""

from collections.abc import Iterator

from laguna_lab.errors import LagunaError
from laguna_lab.spec import AttentionSpec, ModelSpec
from laguna_lab.weights.container.manifest import Manifest
from .targets import TARGETS, Target


def exportable(model: Manifest, target: Target) -> Manifest:
    """The model as an export runs it, which is without its MTP layer. Anything else that has no graph is refused."""
    if obstacle := next(_obstacles(model.spec, target), None):
        raise LagunaError(f"{model.name} cannot be exported for {target.name}: {obstacle}.")
    return model.without_mtp()


def _obstacles(spec: ModelSpec, target: Target) -> Iterator[str]:
    for index, layer in enumerate(spec.layers):
        if not isinstance(layer.attention, AttentionSpec):
            yield f"there is no graph for the {layer.attention.mixer} of layer {index}. It runs without an export"
        elif layer.attention.score_cap and not target.caps_scores:
            others = ", ".join(name for name, each in TARGETS.items() if each.caps_scores)
            yield f"that provider ignores the cap on attention scores. These targets keep it: {others}"
