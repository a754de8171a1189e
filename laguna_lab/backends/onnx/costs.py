"""What a token costs in each placement: counts that follow from the model, and their time at a machine's rates.

The counts are a model of the runtime, and no GPU's rate has been measured. So every time here is a forecast.
"""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass, fields
from typing import Any

from laguna_lab.model.state import attended_bytes
from laguna_lab.weights.container.manifest import Manifest
from .exportable import uses_qmoe
from .targets import ROUTED_IN_GRAPHS, Target

LAUNCHES_PER_LAYER = 40  # of kernels. A CUDA graph replays a decoded token's, so those are not counted


@dataclass(frozen=True)
class Rates:
    """A machine's speeds. The defaults are assumptions: an RTX 3060 in a desktop with eight cores and an NVMe disk."""

    vram_bytes_s: float = 300e9
    gpu_multiply_adds_s: float = 8e12
    pcie_bytes_s: float = 20e9
    run_seconds: float = 100e-6  # to start a session's run from Python
    wait_seconds: float = 100e-6  # to wait for the GPU, and fetch a result
    launch_seconds: float = 10e-6
    # The host's. `plan` measures them, and has them under the same names.
    memory_bytes_s: float = 40e9
    multiply_adds_s: float = 1e12
    disk_bytes_s: float = 3e9

    @classmethod
    def measured(cls, figures: Mapping[str, Any]) -> "Rates":
        """The defaults, but for the rates that are among the figures of a plan."""
        return cls(**{each.name: figures[each.name] for each in fields(cls) if each.name in figures})


@dataclass(frozen=True)
class Work:
    """What the machine does for one token."""

    vram_bytes: float = 0
    ram_bytes: float = 0
    pcie_bytes: float = 0
    disk_bytes: float = 0
    gpu_multiply_adds: float = 0
    cpu_multiply_adds: float = 0
    runs: float = 0
    waits: float = 0
    launches: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __truediv__(self, tokens: int) -> "Work":
        return Work(*(each / tokens for each in astuple(self)))

    def seconds(self, rates: Rates, reads_ahead: bool) -> float:
        """The GPU and the host take turns. If the disk `reads_ahead`, as for a prompt, it works while the CPU does."""
        gpu = max(self.vram_bytes / rates.vram_bytes_s, self.gpu_multiply_adds / rates.gpu_multiply_adds_s)
        cpu = max(self.ram_bytes / rates.memory_bytes_s, self.cpu_multiply_adds / rates.multiply_adds_s)
        disk, pcie = self.disk_bytes / rates.disk_bytes_s, self.pcie_bytes / rates.pcie_bytes_s
        calls = self.runs * rates.run_seconds + self.waits * rates.wait_seconds
        return (
            max(gpu, self.launches * rates.launch_seconds)
            + pcie
            + calls
            + (max(cpu, disk) if reads_ahead else cpu + disk)
        )


@dataclass(frozen=True)
class Placed:
    """A model, and where its routed experts are. Each layer is taken to be like the average."""

    model: Manifest
    target: Target
    experts: str  # one of PLACEMENTS
    step: int  # the most tokens in a run
    chunk: int  # the tokens for which each expert that is not on the device is read once
    device_share: float  # of all uses
    held_share: float  # of all experts: those on the device
    cached_share: float  # of the other experts: those in RAM
    hit_rate: float  # of the other experts' uses in decode

    def decode(self, depth: int) -> Work:
        """A token that follows `depth` others."""
        return self._chunk(1, depth, self.device_share, self.hit_rate)

    def prefill(self, tokens: int) -> Work:
        """The mean token of a prompt. A long chunk needs nearly every expert, however seldom that is used."""
        counts = [min(self.chunk, tokens - first) for first in range(0, tokens, self.chunk)]
        return sum((self._chunk(n, tokens // 2, self.held_share, self.cached_share) for n in counts), Work()) / tokens

    def _chunk(self, tokens: int, depth: int, on_device: float, in_ram: float) -> Work:
        """Of the experts that these tokens need, the share `on_device` is there; and of the rest, `in_ram`."""
        model, spec, steps = self.model, self.model.spec, math.ceil(tokens / self.step)
        attended = attended_bytes(spec, "f32" if self.target.compute == "f32" else "f16")(depth)
        dense = sum(each.rows * each.columns for name, each in model.matrices.items() if name.startswith("layers."))
        attending = sum(layer.attention.multiply_adds(depth) for layer in spec.layers)
        is_replayed = tokens == 1 and self.target.platform == "cuda" and self.experts != "offload"
        ends_on_host = self.experts not in ROUTED_IN_GRAPHS and len(spec.layers) - 1 in model.records
        runs = 1 if ends_on_host else 1 + steps  # the head's, and those of the layers after the host's last turn
        work = Work(
            vram_bytes=steps * (model.token_bytes + attended),
            pcie_bytes=4 * spec.vocab_size,  # the logits
            gpu_multiply_adds=tokens * (dense + attending),
            runs=runs,
            waits=runs,
            launches=0 if is_replayed else steps * LAUNCHES_PER_LAYER * len(spec.layers),
        )
        return sum((self._experts(layer, tokens, on_device, in_ram) for layer in model.records), work)

    def _experts(self, layer: int, tokens: int, on_device: float, in_ram: float) -> Work:
        spec, record = self.model.spec, self.model.records[layer]
        moe, steps = spec.moe_layers[layer], math.ceil(tokens / self.step)

        def needed_bytes(count: float) -> float:
            return moe.experts * (1 - (1 - moe.top_k / moe.experts) ** count) * record.nbytes

        cold_bytes = (1 - on_device) * needed_bytes(tokens)
        products = tokens * moe.top_k * 3 * spec.hidden_size * moe.width
        work = Work(ram_bytes=cold_bytes, disk_bytes=(1 - in_ram) * cold_bytes)
        if self.experts == "offload" and tokens > 1:  # the other experts are streamed to the GPU
            return work + Work(vram_bytes=needed_bytes(tokens), pcie_bytes=cold_bytes, gpu_multiply_adds=products)

        # WebGPU's QMoE takes one token at a time. Without QMoE, a graph runs all of its experts.
        runs = tokens if self.target.platform == "webgpu" and uses_qmoe(record) else steps
        read = needed_bytes(tokens / runs) if uses_qmoe(record) else moe.experts * record.nbytes
        work += Work(vram_bytes=on_device * runs * read, gpu_multiply_adds=self.device_share * products)
        work += Work(cpu_multiply_adds=(1 - self.device_share) * products)
        if self.experts in ROUTED_IN_GRAPHS:
            return work
        # The layer's run ends with the residual, the experts' input and the router's logits. The residual goes back.
        work += Work(pcie_bytes=4 * tokens * (3 * spec.hidden_size + moe.experts), runs=steps, waits=steps)
        hot_runs = runs * (1 - (1 - self.device_share) ** (moe.top_k * tokens / runs))  # those that pick a hot expert
        return work + Work(pcie_bytes=8 * spec.hidden_size * tokens * hot_runs / runs, runs=hot_runs, waits=hot_runs)
