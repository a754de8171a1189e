"""A cluster's stages together, in the place of one Worker."""

import functools

from laguna_lab.backends.worker import WorkerOptions
from laguna_lab.stats import StageInfo
from .actors import Actors
from .caches import Caches, SplitBudget
from .machines import StageAssignment
from .pipeline import Pipeline
from .prefixes import StagePrefixes


class Cluster:
    """What the engine needs of a worker: a backend, its experts, its memory and its saved prefixes."""

    def __init__(self, assignment: StageAssignment, options: WorkerOptions) -> None:
        self.plan, self._assignment, self._actors = assignment.plan, assignment, Actors(assignment, options)
        self.threads, self.direct_io, self.close = min(assignment.threads), self._actors.direct_io, self._actors.close
        self.cache = Caches(self.plan, self._actors, options.policy, options.predictor)
        self.memory = SplitBudget(self.plan, self.cache.resize)
        self.saved_prefixes = StagePrefixes(self._actors, options.disk) if any(options.disk) else None
        self.speeds = functools.cache(self._actors.speeds)

    def start(self) -> Pipeline:
        pipeline = Pipeline(self.plan, self._actors, self.cache)
        self._actors.ask(("ping",))  # so that the caches begin to warm, and their warnings from loading are shown
        return pipeline

    def peak_rss_bytes(self) -> int:
        return sum(self.cache.peak_rss_bytes)

    def stages(self) -> list[StageInfo]:
        assignment, cache = self._assignment, self.cache
        return [
            StageInfo(
                assignment.machines[n].address,
                self._actors.pids[n],
                plan.manifest.layers,
                plan.ram,
                assignment.threads[n],
                cache.slots[n],
                cache.peak_rss_bytes[n],
                cache.busy_seconds[n],
            )
            for n, plan in enumerate(self.plan.stages)
        ]
