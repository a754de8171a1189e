"""What to expect of a plan on a machine: tokens per second, and the wait for an answer."""

from dataclasses import dataclass, field

from laguna_lab.kernels.formats.tiles import Layout, Stack
from laguna_lab.model.state import attended_bytes
from .budget import Plan


@dataclass(frozen=True)
class Forecast:
    """The speeds and waits to expect, from a memory plan and what was measured on this machine."""

    plan: Plan
    disk: float  # bytes per second
    memory: float
    products: dict[str, float]  # multiply-adds per second, by precision
    attention: float
    one_token: dict[str, float] = field(default_factory=dict)  # like `products`, for a single row

    def memory_bytes(self, depth: int) -> int:
        """What decoding a token reads from memory: the dense weights, its experts, and `depth` keys and values."""
        manifest = self.plan.manifest.without_mtp()  # the forecast is of decoding without drafts
        return manifest.token_bytes + self._chosen_bytes() + attended_bytes(manifest.spec, self.plan.kv)(depth)

    def disk_bytes(self, hit_rate: float) -> float:
        """What decoding a token reads from the disk: its misses. Wrong prefetches are not counted."""
        return (1 - hit_rate) * self._chosen_bytes()

    def decode_tok_s(self, hit_rate: float, depth: int) -> tuple[float, float]:
        """Tokens per second: with no overlap of disk reads and compute, and with full overlap, which is the limit."""
        manifest = self.plan.manifest.without_mtp()
        disk, memory = self.disk_bytes(hit_rate) / self.disk, self.memory_bytes(depth) / self.memory
        unused = () if manifest.spec.tied_head else ("embedding",)
        memory += sum(self._decoding(layout) for name, layout in manifest.matrices.items() if name not in unused)
        for layer, moe in manifest.moe_layers.items():
            record = manifest.records[layer]
            memory += moe.top_k * (self._decoding(record.gate_up) + self._decoding(record.down))
        return 1 / (disk + memory), 1 / max(disk, memory)

    def prefill_seconds(self, start: int, tokens: int, warm: bool) -> float:
        """Routing is taken to be even, which overstates how many experts a short chunk needs."""
        plan, manifest = self.plan, self.plan.manifest.without_mtp()
        spec, seconds = manifest.spec, 0.0
        per_token = sum(self._multiplying(m) for name, m in manifest.matrices.items() if name.startswith("layers."))
        all_experts = sum(moe.experts for moe in plan.manifest.moe_layers.values())
        for first in range(start, start + tokens, plan.chunk):
            count = min(plan.chunk, start + tokens - first)
            seconds += max(count * per_token, manifest.token_bytes / self.memory)
            attending = sum(layer.attention.multiply_adds(first + count / 2) for layer in spec.layers)
            seconds += count * attending / self.attention
            slots = plan.slots(first + count, count) if warm or first > start else 0
            for layer, moe in manifest.moe_layers.items():
                record = manifest.records[layer]
                needed = moe.experts * (1 - (1 - moe.top_k / moe.experts) ** count)
                disk = needed * (1 - slots / all_experts) * record.nbytes / self.disk
                one = self._multiplying(record.gate_up) + self._multiplying(record.down)
                seconds += max(disk, count * moe.top_k * one)
        return seconds

    def _chosen_bytes(self) -> int:
        """The size of the experts that one token chooses, over all layers."""
        manifest = self.plan.manifest.without_mtp()
        return sum(moe.top_k * manifest.records[layer].nbytes for layer, moe in manifest.moe_layers.items())

    def _multiplying(self, matrix: Layout | Stack) -> float:
        """Seconds for each token of a batch."""
        return sum(each.rows * each.columns / self.products[each.precision] for each, _, _ in matrix.sections)

    def _decoding(self, matrix: Layout | Stack) -> float:
        """The seconds by which one token's arithmetic exceeds the time to read the weights, as with IQ types."""
        known = (each for each, _, _ in matrix.sections if each.precision in self.one_token)
        return sum(max(m.rows * m.columns / self.one_token[m.precision] - m.nbytes / self.memory, 0) for m in known)
