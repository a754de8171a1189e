"""What to expect of a plan on a machine: tokens per second, and the wait for an answer."""

from dataclasses import dataclass, field

from ..kernels.tiles import Layout, Stack
from ..model.kv_cache import attended_bytes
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

    def decode_tok_s(self, hit_rate: float, depth: int) -> tuple[float, float]:
        """With no overlap of reading and computing, and with full overlap, which is the limit."""
        manifest = self.plan.manifest
        moe_layers = manifest.spec.moe_layers.items()
        experts = sum(moe.top_k * manifest.records[layer].nbytes for layer, moe in moe_layers)
        moved = manifest.token_bytes + experts + attended_bytes(manifest.spec, self.plan.kv)(depth)
        disk, memory = (1 - hit_rate) * experts / self.disk, moved / self.memory
        unused = () if manifest.spec.tied_head else ("embedding",)
        memory += sum(self._decoding(layout) for name, layout in manifest.matrices.items() if name not in unused)
        for layer, moe in moe_layers:
            memory += moe.top_k * sum(
                map(self._decoding, (manifest.records[layer].gate_up, manifest.records[layer].down))
            )
        return 1 / (disk + memory), 1 / max(disk, memory)

    def prefill_seconds(self, start: int, tokens: int, warm: bool) -> float:
        """Routing is taken to be even, which overstates how many experts a short chunk needs."""
        plan, manifest = self.plan, self.plan.manifest
        spec, seconds = manifest.spec, 0.0
        dense = [layout for name, layout in manifest.matrices.items() if name.startswith("layers.")]
        per_token = sum(map(self._multiplying, dense))
        all_experts = sum(moe.experts for moe in spec.moe_layers.values())
        for first in range(start, start + tokens, plan.chunk):
            count = min(plan.chunk, start + tokens - first)
            seconds += max(count * per_token, manifest.token_bytes / self.memory)
            for attention in (layer.attention for layer in spec.layers):
                keys = min(first + count / 2, attention.window or plan.context)
                seconds += count * keys * 2 * attention.heads * attention.head_dim / self.attention
            slots = plan.slots(first + count, count) if warm or first > start else 0
            for layer, moe in spec.moe_layers.items():
                record = manifest.records[layer]
                needed = moe.experts * (1 - (1 - moe.top_k / moe.experts) ** count)
                disk = needed * (1 - slots / all_experts) * record.nbytes / self.disk
                one = self._multiplying(record.gate_up) + self._multiplying(record.down)
                seconds += max(disk, count * moe.top_k * one)
        return seconds

    def _multiplying(self, matrix: Layout | Stack) -> float:
        """Seconds for each token of a batch."""
        return sum(each.rows * each.columns / self.products[each.precision] for each, _, _ in matrix.sections)

    def _decoding(self, matrix: Layout | Stack) -> float:
        """The seconds by which one token's arithmetic outlasts the reading of the weights, as with grid types."""
        known = (each for each, _, _ in matrix.sections if each.precision in self.one_token)
        return sum(max(m.rows * m.columns / self.one_token[m.precision] - m.nbytes / self.memory, 0) for m in known)
