"""The kernels that a model may need for an answer, by name, each for one set of argument types."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from laguna_lab.kernels.formats import activations
from laguna_lab.kernels.formats.products import ARGUMENTS, product_of
from laguna_lab.kernels.formats.table import FORMATS
from laguna_lab.kernels.jit import KERNELS, argument_types
from laguna_lab.kernels.runtime import tasks
from laguna_lab.kernels.runtime.steps import Step
from . import attention, delta_rule, experts, indexer, latent, matmul, nonlinear, pointwise, reads, routing
from .embedding import EMBEDDER, embedder_of


class Variant(NamedTuple):
    """A kernel with the types of its arguments: what is compiled in one go, and kept in one file."""

    kernel: Any
    arguments: tuple

    def compile(self) -> None:
        """Or load it, if it is on disk."""
        self.kernel.compile(self.arguments)

    def is_compiled(self) -> bool:
        """In this process, or on disk."""
        return self.arguments in self.kernel.overloads or self.kernel.code_cache.has(self.arguments)


def _declared(kernel: Any, number: int = 0) -> Variant:
    kernel = kernel.kernel if isinstance(kernel, Step) else kernel
    return Variant(kernel, argument_types(KERNELS[kernel][number]))


def _by_cache(name: str, kernel: Any, types: Iterable[str] = attention.KV_TYPES) -> dict[str, Variant]:
    """A kernel's variants for each precision of the KV cache."""
    return {f"{name} {kv}": _declared(kernel, number) for number, kv in enumerate(types)}


# In the order in which processes take them. The slowest come first, so that all processes end together. Those that
# call other kernels come last, to find them compiled.
VARIANTS = {
    **_by_cache("attend", attention._attend),
    **{f"product {name}": Variant(product_of(name), ARGUMENTS) for name in FORMATS},
    "run_steps": _declared(tasks.run_steps),
    "multiply": _declared(matmul._multiply),
    **_by_cache("store_keys", attention._store_keys),
    **_by_cache("score_latents", latent._score),
    **_by_cache("mix_latents", latent._mix_latents),
    **_by_cache("store_latents", latent._store_latents),
    **_by_cache("index", indexer._index, indexer.KEY_TYPES),
    **_by_cache("store_index_keys", indexer._store_index_keys, indexer.KEY_TYPES),
    "select": _declared(indexer._select),
    "softmax": _declared(latent._softmax),
    "delta_rule": _declared(delta_rule._delta_rule),
    "convolve": _declared(delta_rule._convolve),
    "gates": _declared(delta_rule._gates),
    "remember": _declared(delta_rule._remember),
    "follow_routing": Variant(routing.follow_routing, argument_types("f8[::1], i8[:, ::1], f8")),
    **{f"embed {name}": Variant(embedder_of(name).kernel, argument_types(EMBEDDER)) for name in FORMATS},
    "route_sigmoid": _declared(routing._route_sigmoid),
    "route_softmax": _declared(routing._route_softmax),
    "quantize_rows": _declared(activations._quantize_rows),
    "finish": _declared(attention._finish),
    "swiglu": _declared(nonlinear._swiglu),
    "norm_heads": _declared(pointwise._norm_heads),
    "rms_norm": _declared(pointwise._rms_norm),
    "rotate_heads": _declared(pointwise._rotate_heads),
    "times": _declared(pointwise._times),
    "softplus": _declared(nonlinear._softplus),
    "geglu": _declared(nonlinear._geglu),
    "logistic": _declared(nonlinear._logistic),
    "cap_softly": _declared(nonlinear._cap_softly),
    "layer_norm": _declared(pointwise._layer_norm),
    "rotate_pairs": _declared(pointwise._rotate_pairs),
    "columns": _declared(pointwise._columns),
    "add": _declared(pointwise._add),
    "divide": _declared(pointwise._divide),
    "mix": _declared(routing._mix),
    "group_picks": _declared(experts._group_picks),
    "find_experts": _declared(experts._find_experts),
    "serve_reads": Variant(reads.serve_reads, argument_types("i8[:, ::1], i8[::1], i8[::1]")),
    "rerank": _declared(reads.rerank),
    "next_finished": _declared(reads.next_finished),
    "follow_layers": Variant(routing.follow_layers, argument_types("f8[:, ::1], i8[::1], i8[:, ::1], f8")),
}
