"""Look at a model's activations, and change them."""

import fnmatch
import math
import reprlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from ..api import Model
from ..errors import LagunaError, whole_number
from ..model.probing import activation_shapes
from ..plan.available import available_memory
from ..probes import Hook, Where
from ..spec import MoeSpec

Names = str | Sequence[str]
ATTENTION_PARTS = "q", "k", "v", "attention_weights", "gate"
ROUTING_PARTS = "router_logits", "router_scores", "chosen", "routing_weights", "expert_outputs"


def activations(model: Model, prompt: str | Sequence[int], names: Names = "*") -> dict[str, np.ndarray]:
    """Run a prompt, and return the activations that `names` match, each with a row for each token."""
    ids, wanted = model.prompt_ids(prompt), _matching(model, names)
    shapes = activation_shapes(model.engine.plan.manifest.spec, len(ids))
    nbytes = sum(4 * math.prod(shapes[name]) for name in wanted)
    if nbytes > available_memory() / 2:
        raise LagunaError(f"These activations would take {nbytes / 1e9:.1f} GB. Name fewer, or shorten the prompt.")
    found: dict[str, np.ndarray] = {}

    def keep(value: np.ndarray, where: Where) -> None:
        if where.name not in found:
            shape = shapes[where.name] if where.name.endswith("attention_weights") else (len(ids), *value.shape[1:])
            found[where.name] = np.zeros(shape, value.dtype)
        found[where.name][where.start : where.start + len(value), ..., : value.shape[-1]] = value

    with hook(model, wanted, keep):
        model.session.prompt_logits(ids)
    return {name: found[name] for name in wanted}


@contextmanager
def hook(model: Model, names: Names, function: Hook) -> Iterator[None]:
    """Inside the block, `function(value, where)` gets those activations. It may edit one, or return another."""
    if not callable(function):
        raise LagunaError(f"A hook is a function of an activation and where it is, not {reprlib.repr(function)}.")
    entry = frozenset(_matching(model, names)), function
    saved = model.session.prefixes.saved
    try:
        if saved:
            saved.paused += 1
        model.probes.hooks.append(entry)
        model.session.forget()  # keys and values from one side of the block are wrong on the other
        yield
    finally:
        model.probes.hooks.remove(entry)
        model.session.forget()
        if saved:
            saved.paused -= 1


@contextmanager
def after_each_layer(model: Model, call: Callable[[float], None]) -> Iterator[None]:
    """A prefill is one long call, and this is the way into it. `call` gets the position reached, and may raise.

    The position of a chunk that has passed a third of the layers is a third of the way through that chunk.
    """
    layers = len(model.engine.plan.manifest.spec.layers)

    def look(residual: np.ndarray, where: Where) -> None:
        call(where.start + len(residual) * (0 if where.layer is None else where.layer + 1) / layers)

    # Not `hook`, which gives up the remembered prefix in case its hook changes something.
    hook = frozenset(["embedding", *(f"layers.{layer}.residual" for layer in range(layers))]), look
    model.probes.hooks.append(hook)
    try:
        yield
    finally:
        model.probes.hooks.remove(hook)


def switch_off(model: Model, layer: int, expert: int) -> AbstractContextManager[None]:
    """The router passes over this expert, and takes its next best."""
    moe = _moe(model, layer)
    whole_number("expert", expert, 0, moe.experts - 1)
    if moe.top_k == moe.experts:
        raise LagunaError(f"Layer {layer} uses all its experts, so none can stand in. Hook its expert_outputs instead.")
    return hook(model, f"layers.{layer}.router_scores", lambda scores, _: scores[:, expert].fill(-np.inf))


def force_route(model: Model, layer: int, experts: Sequence[int]) -> AbstractContextManager[None]:
    """Every token of this layer goes to these experts, weighted as the router would weigh them."""
    moe = _moe(model, layer)
    route = [whole_number("expert", expert, 0, moe.experts - 1) for expert in np.ravel(experts).tolist()]
    if not route or len(set(route)) < len(route):
        raise LagunaError(f"A route is one or more different experts, not {reprlib.repr(experts)}.")
    return hook(model, f"layers.{layer}.chosen", lambda chosen, _: np.tile(route, (len(chosen), 1)))


def lower_top_k(model: Model, k: int) -> AbstractContextManager[None]:
    """Each token keeps its best `k` experts in every layer. Their weights grow to the usual sum."""
    whole_number("k", k, 1, max((m.top_k for m in model.engine.plan.manifest.spec.moe_layers.values()), default=k))
    return hook(model, "layers.*.chosen", lambda chosen, _: chosen[:, :k])


def _moe(model: Model, layer: int) -> MoeSpec:
    moe = model.engine.plan.manifest.spec.moe_layers.get(whole_number("layer", layer, 0))
    if moe is None:
        raise LagunaError(f"{model.name} has no experts in layer {layer}.")
    return moe


def _matching(model: Model, names: Names) -> list[str]:
    known, matched = list(activation_shapes(model.engine.plan.manifest.spec, 1)), set()
    plan = model.engine.plan
    if plan.onnx:  # what stays inside a graph is out of reach
        inside = ATTENTION_PARTS if plan.records else ATTENTION_PARTS + ROUTING_PARTS
        known = [name for name in known if name.rpartition(".")[2] not in inside]
    for pattern in names if isinstance(names, list | tuple | set) else [names]:
        found = [name for name in known if fnmatch.fnmatchcase(name, pattern)] if isinstance(pattern, str) else []
        if not found:
            parts = ", ".join(dict.fromkeys(name.split(".")[2] for name in known[1:]))
            raise LagunaError(
                f"No activation is named {reprlib.repr(pattern)}. There are embedding and layers.N.PART, where N is a "
                f"layer or *, and PART is one of {parts}."
                + (" The rest stays inside the ONNX graphs." if plan.onnx else "")
            )
        matched.update(found)
    return [name for name in known if name in matched]
