"""Which experts a `hot` export holds."""

import logging

from laguna_lab.backends.onnx.cards import usable_cards
from laguna_lab.backends.onnx.finding import free_rooms
from laguna_lab.backends.onnx.placement import hot_count
from laguna_lab.backends.onnx.targets import Target
from laguna_lab.errors import LagunaError, whole_number
from laguna_lab.experts.policy import Key
from laguna_lab.lab.trace_files import TraceLike, read_trace
from laguna_lab.plan.sizes import parse_vram
from laguna_lab.plan.usage import Usage
from laguna_lab.weights.container.manifest import Manifest

log = logging.getLogger("laguna_lab.export")


class HotChoice:
    """The options that choose the hot experts. What can be checked without the model is, before a long download."""

    def __init__(
        self, target: Target, count: int | None, vram: str | int | None, context: int | None, trace: TraceLike | None
    ) -> None:
        self._target, self._trace = target, None if trace is None else read_trace(trace)
        self._context = None if context is None else whole_number("context", context, 1)
        self._count = None if count is None else whole_number("device_experts", count, 0)
        if count is not None and (vram, context) != (None, None):
            raise LagunaError("Give --device-experts, or --vram and --context for the number to follow from. Not both.")
        if count is None and target.name == "cpu":
            raise LagunaError("The cpu target has no memory of its own to fill. Give --device-experts.")
        self._vram = [] if count is not None else _free_vram(target) if vram is None else parse_vram(vram)

    def experts(self, model: Manifest, source: Manifest) -> tuple[Key, ...]:
        """`source` is the container that the user has run, if `model` is one that was made for the export."""
        if self._trace:
            usage = Usage(model, self._trace.uses_of(model.spec), f"the trace {self._trace.name}")
        else:
            usage = Usage.of_profile(model, source)
        if not (total := len(usage.ranking)):
            raise LagunaError(f"{model.name} has no routed experts, so none can be hot. Export with --experts device.")
        if self._count is not None:
            count = whole_number("device_experts", self._count, 0, total)
        elif not (count := hot_count(usage, self._target, self._vram, self._context)):
            sizes = " + ".join(f"{size / 1e9:.1f} GB" for size in self._vram)
            raise LagunaError(
                f"{sizes} leaves no room for an expert beside the dense weights and the KV cache. Lower --context, or "
                "export with --experts host."
            )
        hot = usage.hottest(count)
        if usage.source:
            how = f"By {usage.source}, they serve {usage.share(hot):.0%} of all uses."
        else:
            how = "This model has no usage profile yet, so they are taken evenly from the layers. "
            how += "To get the most used, run it on your own work first, or give --trace."
        log.warning("%s of %s experts go on the device. %s", f"{count:,}", f"{total:,}", how)
        return hot


def _free_vram(target: Target) -> list[int]:
    """The free bytes of each of this machine's GPUs."""
    try:
        rooms = free_rooms(usable_cards(target), None)
    except LagunaError as error:
        raise LagunaError(f"{error} For another machine, give --vram, such as 12GB, or --device-experts.") from error
    if not rooms:
        raise LagunaError(
            f"No {target.name} GPU here tells its free memory. Give --vram, such as 12GB, or --device-experts."
        )
    return list(rooms.values())
