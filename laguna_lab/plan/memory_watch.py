"""Notices when other programs take the memory that a default `ram` counted on."""

import time

from laguna_lab.system.available import available_memory, rss_bytes

LOOK_SECONDS = 0.25  # between two checks of the free memory
MAX_RESERVE = 500_000_000


class MemoryWatch:
    """Tracks how much of `ram` this process can use while it leaves a reserve free, in the machine and its cgroup."""

    def __init__(self, ram: int) -> None:
        self.affordable = self._ram = ram
        self._reserve = min(ram // 8, MAX_RESERVE)  # the default ram leaves ram // 4 free; this is half of that
        self._looked_at = -LOOK_SECONDS

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._looked_at >= LOOK_SECONDS

    def look(self, held_bytes: int) -> None:
        """Update `affordable`. `held_bytes` is the model's memory according to its plan."""
        self._looked_at = time.monotonic()
        # Both overestimate: the plan counts pages that are still untouched, and the RSS counts the host program.
        now = min(self._ram, min(held_bytes, rss_bytes()) + available_memory() - self._reserve)
        # Hysteresis: free memory always fluctuates a little, and the cache should not follow that.
        if now == self._ram or abs(now - self.affordable) > self._reserve // 4:
            self.affordable = now
