"""The kernels that a model may need for an answer, by name, each for one set of argument types."""

from typing import Any, NamedTuple

from . import activations, attention, experts, matmul, pointwise, reads, routing, tasks
from .embedding import EMBEDDER, embedder_of
from .formats import FORMATS
from .jit import KERNELS, argument_types
from .products import ARGUMENTS, product_of
from .steps import Step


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


# In the order in which processes take them. The slowest come first, so that all processes end together. Those that
# call other kernels come last, to find them compiled.
VARIANTS = {
    **{f"attend {kv}": _declared(attention._attend, number) for number, kv in enumerate(attention.KV_TYPES)},
    **{f"product {name}": Variant(product_of(name), ARGUMENTS) for name in FORMATS},
    "run_steps": _declared(tasks.run_steps),
    "multiply": _declared(matmul._multiply),
    **{f"store_keys {kv}": _declared(attention._store_keys, number) for number, kv in enumerate(attention.KV_TYPES)},
    "follow_routing": Variant(routing.follow_routing, argument_types("f8[::1], i8[:, ::1], f8")),
    **{f"embed {name}": Variant(embedder_of(name).kernel, argument_types(EMBEDDER)) for name in FORMATS},
    "route_sigmoid": _declared(routing._route_sigmoid),
    "route_softmax": _declared(routing._route_softmax),
    "quantize_rows": _declared(activations._quantize_rows),
    "finish": _declared(attention._finish),
    "swiglu": _declared(pointwise._swiglu),
    "norm_heads": _declared(pointwise._norm_heads),
    "rms_norm": _declared(pointwise._rms_norm),
    "rotate_heads": _declared(pointwise._rotate_heads),
    "times": _declared(pointwise._times),
    "softplus": _declared(pointwise._softplus),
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
