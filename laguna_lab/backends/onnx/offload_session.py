"""The session settings that turn onnxruntime's expert offload on, within the budget of offload.py.

None of them alters routing: `min_expert_weight` and the `tail_*` keys, which would, are never set.
"""

import os
import struct
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from laguna_lab.errors import LagunaError, writing
from laguna_lab.plan.usage import Usage
from .offload import DEFAULT_PINNED_BYTES, WAVE, Budget, ExpertSizes, layers_by_device


@dataclass(frozen=True)
class Offload:
    """How a loaded model's sessions offload their experts. The most used in `usage` are the first in the caches."""

    budget: Budget
    threads: int
    usage: Usage | None


@contextmanager
def session_settings(offload: Offload | None, device: int, layers: range) -> Iterator[dict[str, str]]:
    """Open the session of these layers inside this block, which keeps a file for it."""
    routed = [index for index in offload.budget.needs.model.spec.moe_layers if index in layers] if offload else []
    if not offload or not routed:
        yield {}
        return
    # No session setting has these two. Without the first, the experts are streamed again for every 2,048 tokens.
    os.environ["ORT_QMOE_SHARED_STREAM_ROWS"] = str(offload.budget.needs.step)
    # The second would follow ORT_FORCE_DETERMINISTIC_MOE, which device.py sets, and freeze the GPU's cache.
    os.environ.setdefault("ORT_QMOE_DETERMINISTIC_REPLAY", "0")
    settings: dict[str, object] = {"mode": "required", "cpu_threads": offload.threads}
    settings |= _memory(offload.budget, device, layers)
    with tempfile.TemporaryDirectory() as folder:
        if offload.usage and offload.usage.source:
            settings["popularity_file"] = path = Path(folder, "expert-profile.bin")
            with writing(path):
                path.write_bytes(popularity_file(offload.usage, routed))
        yield {f"session.moe.offload.{key}": str(value) for key, value in settings.items()}


def _memory(budget: Budget, device: int, layers: range) -> dict[str, int]:
    """A session gets its layers' share of the device's budget. That is all of it, unless hooks part the layers."""
    model, (vram, ram) = budget.needs.model, budget.spare[device]
    own, whole = ExpertSizes.of(model, layers), ExpertSizes.of(model, layers_by_device(budget.split)[device])
    limits = {"device_working_bytes": own.working(budget.needs.step), "prefill_wave_experts": WAVE}
    if own.pinned() != DEFAULT_PINNED_BYTES:
        limits["pinned_bytes"] = own.pinned()
    if own.slots() < whole.slots():
        # Sessions share no buffers, so each pays for its own, and streams one expert at a time to keep them small.
        limits |= {"prefill_wave_experts": 1, "pinned_bytes": DEFAULT_PINNED_BYTES}
        vram, ram = (size * own.slots() // whole.slots() for size in (vram, ram))
        if vram < own.slots():
            vram, ram = vram - own.slots(2), ram - DEFAULT_PINNED_BYTES
            if ram < own.least_ram():
                more = (own.least_ram() - ram) * whole.slots() / own.slots()
                raise LagunaError(
                    "With --experts offload, hooks need buffers for each layer. "
                    f"Raise ram by {more / 1e9 + 0.05:.1f}GB, or export with --experts host."
                )
    limits["device_expert_bytes"], limits["host_expert_bytes"] = own.caches(vram, ram)
    return limits


def popularity_file(usage: Usage, routed: Sequence[int]) -> bytes:
    """The experts of a session's `routed` layers, the most used first, in onnxruntime's format "STRP", version 1.

    onnxruntime numbers a session's QMoE nodes from 0, in order, unless their names hold a number as in "layers.3".
    """
    numbers = {layer: number for number, layer in enumerate(routed)}
    pairs = np.array([(numbers[layer], expert) for layer, expert in usage.ranking if layer in numbers], "<u2")
    shape = len(routed), int(pairs[:, 1].max()) + 1
    return b"STRP" + struct.pack("<5I", 1, *shape, len(pairs), len(pairs)) + pairs.tobytes()
