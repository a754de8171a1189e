"""The one owner of `ram` while a model runs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..model.weights import BLOCK
from ..system.memory import return_scratch_memory
from .budget import Plan, Shares


class MemoryBudget:
    """Keeps account of what states and batches hold, and sizes the expert cache to the rest of `ram`.

    It is told of memory before that is taken, so the cache has given way by then.
    """

    def __init__(self, plan: Plan, resize_cache: Callable[[Any], None]) -> None:
        self.plan, self._give = plan, resize_cache
        self.slot_limit = plan.most_slots  # a user may keep the cache smaller than it could be
        self.state_bytes = functools.lru_cache(256)(plan.state_bytes)  # by capacity, with one snapshot
        self.snapshot_bytes = plan.snapshot_bytes
        self._plan_shares = functools.lru_cache(64)(plan.shares)
        self._plan_spare = functools.lru_cache(64)(plan.spare_kv_bytes)
        self._kv_capacities: tuple[int, ...] = (0,)
        self._idle_kv_bytes, self._chunk, self._stale = 0, BLOCK, False

    @property
    def shares(self) -> Shares:
        return self._plan_shares(self._kv_capacities, self._chunk, self._idle_kv_bytes, self.slot_limit)

    def spare_kv_bytes(self, kv_capacities: Sequence[int]) -> int:
        """As in the plan, but remembered: a waiting sequence asks at every step."""
        return self._plan_spare(tuple(kv_capacities))

    def hold_states(self, kv_capacities: Sequence[int], idle_kv_bytes: int) -> None:
        self._kv_capacities, self._idle_kv_bytes = tuple(kv_capacities), idle_kv_bytes
        self._resize_cache()

    def hold_batch(self, rows: int) -> None:
        """`rows` is of the longest batch that is on its way. A paused one holds only its residual stream."""
        if (chunk := max(rows, BLOCK)) != self._chunk or self._stale:
            if chunk < self._chunk:
                return_scratch_memory()
            self._chunk = chunk
            self._resize_cache()

    def limit_slots(self, slots: int) -> None:
        self.slot_limit = slots
        self._resize_cache()

    def _resize_cache(self) -> None:
        self._stale = True  # stays so after Ctrl-C, and the next batch tries again
        self._give(self._cache_bytes())
        self._stale = False

    def _cache_bytes(self) -> int | list[int]:
        """A cluster has a size for each stage."""
        return self.shares.expert_cache
