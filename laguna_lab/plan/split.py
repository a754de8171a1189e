"""The plan for a cluster: which layers each stage takes, and the stages' memory plans seen as one."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from laguna_lab.errors import LagunaError
from laguna_lab.model.weights import BLOCK
from laguna_lab.spec import LatentSpec
from laguna_lab.weights.container.manifest import Manifest, StageManifest, weights_bytes
from .budget import CHUNKS, PIECE_ROWS, Plan, Shares, make_plan

MIN_PIECE_ROWS = 1024  # rows. Each piece of a prefill reads most of the uncached experts again
PIECES = 4  # pieces of a long batch, for each stage. The pipeline fills and drains once for each batch


def split_layers(manifest: Manifest, shares: Sequence[float]) -> list[range]:
    """A range of stored layers for each stage, with about its share of the model's bytes.

    A layer that reuses an indexer's choice stays on that indexer's stage, so only residuals pass between stages.
    """
    layers = manifest.spec.layers
    mixers = enumerate(layer.attention for layer in layers)
    places = [index for index, mixer in mixers if index and (not isinstance(mixer, LatentSpec) or mixer.indexer)]
    if len(shares) > len(places) + 1:
        raise LagunaError(f"{manifest.name} can be split into at most {len(places) + 1} stages, not {len(shares)}.")
    sizes = [weights_bytes(StageManifest.of(manifest, range(index, index + 1))) for index in manifest.layers]
    before, cuts = [0, *itertools.accumulate(sizes)], [0]
    for number, share in enumerate(itertools.accumulate(shares[:-1])):
        free = [place for place in places[: len(places) - (len(shares) - 2 - number)] if place > cuts[-1]]
        cuts.append(min(free, key=lambda place: abs(before[place] / before[-1] - share / sum(shares))))
    return [range(first, end) for first, end in itertools.pairwise([*cuts, len(sizes)])]


def share_out(count: int, sizes: Sequence[int]) -> list[int]:
    """Whole numbers in proportion to `sizes`, that add up to `count`; but at least 1 each."""
    ends = [count * end // max(sum(sizes), 1) for end in itertools.accumulate(sizes, initial=0)]
    return [max(end - first, 1) for first, end in itertools.pairwise(ends)]


@dataclass(frozen=True)
class SplitPlan(Plan):
    """The stages' plans as one. Memory adds up, but a state is counted by its share of the fullest stage's KV budget.

    So states that fit this plan's `kv_budget` fit every stage's.
    """

    stages: tuple[Plan, ...] = ()
    piece: int = BLOCK  # the most rows in one micro-batch

    def state_bytes(self, tokens: int) -> int:
        return self._scaled_to_fullest_stage([stage.state_bytes(tokens) for stage in self.stages])

    @property
    def snapshot_bytes(self) -> int:
        return self._scaled_to_fullest_stage([stage.snapshot_bytes for stage in self.stages])

    def piece_rows(self, rows: int) -> int:
        """The size of the micro-batches that a batch is cut into. More keep more stages busy; longer ones read less."""
        return min(self.piece, max(-(-rows // (2 * len(self.stages))), MIN_PIECE_ROWS), rows)

    def shares_by_stage(
        self, kv_capacities: Sequence[int], chunk: int = 1, idle_kv_bytes: int = 0, slot_limit: int | None = None
    ) -> list[Shares]:
        limits = share_out(slot_limit or self.most_slots, [stage.most_slots for stage in self.stages])
        rows = self.piece_rows(chunk)
        return [
            stage.shares(kv_capacities, rows, idle_kv_bytes * stage.kv_budget // self.kv_budget, limit)
            for stage, limit in zip(self.stages, limits, strict=True)
        ]

    def shares(
        self, kv_capacities: Sequence[int], chunk: int = 1, idle_kv_bytes: int = 0, slot_limit: int | None = None
    ) -> Shares:
        by_stage = self.shares_by_stage(kv_capacities, chunk, idle_kv_bytes, slot_limit)
        return Shares(*map(sum, zip(*by_stage, strict=True)))

    def slots(self, kv_capacity: int, chunk: int = 1) -> int:
        return sum(stage.slots(kv_capacity, self.piece_rows(chunk)) for stage in self.stages)

    def _scaled_to_fullest_stage(self, sizes: list[int]) -> int:
        pairs = zip(sizes, self.stages, strict=True)
        return max(size * self.kv_budget // stage.kv_budget for size, stage in pairs)


def plan_split(
    manifest: Manifest,
    ranges: Sequence[range],
    rams: Sequence[int],
    expert_slots: int | None = None,
    context: int | None = None,
    kv: str | None = None,
) -> SplitPlan:
    parts, plans = [StageManifest.of(manifest, layers) for layers in ranges], []
    experts = [sum(moe.experts for moe in part.moe_layers.values()) for part in parts]
    slots = share_out(expert_slots, experts) if expert_slots else [None] * len(parts)
    for number, (part, ram, own_slots) in enumerate(zip(parts, rams, slots, strict=True), 1):
        try:
            plans.append(make_plan(part, ram, own_slots, context, kv))
        except LagunaError as error:
            raise LagunaError(f"Stage {number} of {len(parts)}: {error}") from None
    context = min(plan.context for plan in plans)

    def can_take(plan: Plan, rows: int) -> bool:
        """A stage that caches all its experts planned short chunks. It can evict experts for longer ones."""
        rest = plan.shares([], 1, plan.kv_budget)
        return rows <= plan.chunk or 2 * plan.chunk_bytes(rows) <= rest.expert_cache + rest.free

    wanted = min(max(plan.chunk for plan in plans), PIECE_ROWS)
    piece = next((n for n in CHUNKS if n <= wanted and all(can_take(plan, n) for plan in plans)), BLOCK)
    return SplitPlan(
        manifest,
        sum(rams),
        plans[0].kv,
        context,
        chunk=PIECES * len(plans) * piece,
        most_slots=sum(plan.most_slots for plan in plans),
        kv_budget=sum(plan.kv_budget for plan in plans),
        stages=tuple(replace(plan, context=context, chunk=piece) for plan in plans),
        piece=piece,
    )
