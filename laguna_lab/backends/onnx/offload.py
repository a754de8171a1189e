"""The `offload` placement: onnxruntime keeps a cache of experts on the GPU, and a second one in RAM.

It runs a decoded token's other experts on the CPU, and streams them through the GPU for a prompt. All that is its own
work. This file says which models it takes, and how much memory it gets.
"""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from laguna_lab.errors import LagunaError
from laguna_lab.kernels.formats.tiles import round_up
from laguna_lab.kernels.formats.weight_format import GROUP
from laguna_lab.plan.budget import MIN_CONTEXT, make_plan
from laguna_lab.weights.container.manifest import Manifest
from .exportable import GraphForm, graph_form
from .memory import DRIVER_BYTES, Needs, most_context, split_layers
from .targets import TARGETS

STEP = 4096  # tokens. Each step of a prompt streams all uncached experts through the GPU once
AGENT_CONTEXT = 32_768  # coding agents need this much
_INT4 = GraphForm(4, GROUP, minimums=False)
_SPARE_SLOTS = 2  # of each layer's on the GPU. An expert is copied to one before it replaces another
_LEAST_SLOTS = 4 + _SPARE_SLOTS
_WAVE = 16  # experts are streamed in waves of this many, through two buffers
_WAVE_ROWS = 4096  # the most rows that a wave multiplies at once
_HOST_WORKING_BYTES = 400_000_000


@dataclass(frozen=True)
class Budget:
    """What onnxruntime may take for experts, once all else has its share. The dicts are by device."""

    context: int
    split: dict[int, int]  # how many layers each device takes
    device_expert_bytes: dict[int, int]
    host_expert_bytes: dict[int, int]  # of RAM, for the other experts of that device's layers
    device_experts: int  # how many the GPUs hold
    host_experts: int  # and RAM. The rest are read from the disk whenever they are needed


def obstacle(manifest: Manifest) -> str | None:
    """Why onnxruntime cannot offload this model's experts, as a clause; or None if it can."""
    records = manifest.without_mtp().records
    if not records:
        return "it has no routed experts"
    misfits = {
        index: layout.precision
        for index, record in records.items()
        for layout in (record.gate_up, record.down)
        if graph_form(layout) != _INT4
    }
    if not misfits:
        return None
    formats = " or ".join(sorted(set(misfits.values())))
    return f"onnxruntime offloads only int4 experts, and those of {len(misfits)} of {len(records)} layers are {formats}"


def require(manifest: Manifest) -> None:
    """Raise if there is an `obstacle`, and say what works instead."""
    if why := obstacle(manifest):
        layouts = [each for record in manifest.without_mtp().records.values() for each in (record.gate_up, record.down)]
        remedy = "Export with --experts host" if layouts else "Export with --experts device"
        if layouts and not any(graph_form(each).minimums for each in layouts):  # converting would keep minimums
            remedy += ", or first make a container with `laguna-lab convert MODEL DEST --experts int4`, at some loss"
        raise LagunaError(f"{manifest.name} cannot use --experts offload: {why}. {remedy}.")


def budget(
    manifest: Manifest, rooms: dict[int, int], ram: int, context: int | None = None, by_hand: Sequence[int] = ()
) -> Budget | None:
    """For GPUs with `rooms` free bytes; or None if those do not hold the dense weights, the context and a few experts.

    Raises TooLittleMemory for `ram`. `by_hand` is each device's number of layers, if the user chose them.
    """
    needs = Needs(manifest, TARGETS["cuda"], "offload")
    model, moes = needs.model, needs.model.spec.moe_layers
    slot = {index: expert_bytes(model, index) for index in moes}
    reserved = working_bytes(model)
    tight = {number: room - reserved - _LEAST_SLOTS * sum(slot.values()) for number, room in rooms.items()}
    context = context or _default_context(needs, tight, by_hand)
    if (split := split_layers(needs, tight, context, by_hand)) is None:
        return None

    plan = make_plan(model, ram - _HOST_WORKING_BYTES, None, context, onnx=needs, gpu_context=context)
    spare_ram, kv = plan.shares([context], STEP).free, needs.kv(context)
    on_device, in_files, counts = {}, {}, {}
    for number, (first, end) in zip(split, itertools.pairwise([0, *itertools.accumulate(split.values())]), strict=True):
        taken = DRIVER_BYTES + needs.scratch(context) + reserved + sum(needs.weights[first:end]) + sum(kv[first:end])
        own = [index for index in moes if first <= index < end]
        in_files[number], counts[number] = sum(slot[i] * moes[i].experts for i in own), len(own)
        on_device[number] = min(rooms[number] - taken, in_files[number])
    cold = {number: in_files[number] - on_device[number] for number in split}
    share = min(max(spare_ram, 0) / max(sum(cold.values()), 1), 1)
    in_ram = {number: int(share * size) for number, size in cold.items()}
    mean = sum(in_files.values()) / sum(moe.experts for moe in moes.values())
    spares = _SPARE_SLOTS * sum(counts[number] for number in split if cold[number])
    held = int(sum(on_device.values()) / mean) - spares, int(sum(in_ram.values()) / mean)
    return Budget(context, split, on_device, in_ram, *held)


def expert_bytes(model: Manifest, layer: int) -> int:
    """An expert's codes and bfloat16 scales, in the graphs and in both caches."""
    weights = 3 * round_up(model.spec.hidden_size, 64) * round_up(model.spec.moe_layers[layer].width, 64)
    return weights // 2 + weights // GROUP * 2


def working_bytes(model: Manifest) -> int:
    """What a step of a prompt takes of each GPU in the experts' operator: bfloat16 activations, and two waves."""
    hidden, sizes = round_up(model.spec.hidden_size, 64), [0]
    for index, moe in model.spec.moe_layers.items():
        values = STEP * moe.top_k * (hidden + 32) + _WAVE_ROWS * (6 * hidden + 6 * round_up(moe.width, 64))
        sizes.append(2 * values + 2 * _WAVE * expert_bytes(model, index))
    return max(sizes)


def _default_context(needs: Needs, rooms: dict[int, int], by_hand: Sequence[int]) -> int:
    """The KV cache gets a quarter of what the dense weights leave, or up to half to reach AGENT_CONTEXT."""
    least = min(MIN_CONTEXT, needs.model.spec.max_positions)
    spare = sum(rooms.values()) - len(rooms) * DRIVER_BYTES - needs.total(least)
    contexts = range(1, most_context(needs, rooms, by_hand) + 1)
    quarter, half = (bisect.bisect_right(contexts, needs.total(least) + spare // n, key=needs.total) for n in (4, 2))
    return max(quarter, min(half, AGENT_CONTEXT), least)
