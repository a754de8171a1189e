"""How a layer gets its experts from the cache, and which of the next layer's it starts to read early."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from laguna_lab.experts.cache import ExpertCache, ExpertGroup
from laguna_lab.kernels.ops.experts import find_experts
from laguna_lab.kernels.ops.pointwise import times
from laguna_lab.kernels.runtime.graph import host, repeatable
from laguna_lab.kernels.runtime.placeholders import as_output
from .inputs import Inputs
from .router import Router
from .routes import tell_listeners

SAMPLE_ROWS = 64  # of a prefill, whose guesses decide what is read ahead


class NextRouter:
    """Lookahead. The residual stream changes little in one layer, so the next router can run on this one's input."""

    def __init__(self, router: Router, this_norm: np.ndarray, next_norm: np.ndarray) -> None:
        self.router, self.layer = router, router.layer
        with np.errstate(all="ignore"):
            self._renorm = np.nan_to_num(next_norm / this_norm, posinf=0, neginf=0)[None, None]  # [1, 1, D]

    def guess(self, x: np.ndarray, follow_up: bool = False) -> np.ndarray:  # [T, D] -> [T, K]
        logits = self.router.logits(times(x.reshape(len(x), 1, -1), self._renorm).reshape(*x.shape))
        repeat = self.router.hooks.repeat
        return repeat("chosen", self.router.choose(logits, 0 if follow_up else len(x), follow_up, repeat)[2])


class Fetch:
    """The experts of the route that was logged last, a group at a time: first the cached ones, then each arrival.

    Making a Fetch starts it. A step looks the experts up, and Python is called only if one is missing, or if prefetch
    is on. The workers go on meanwhile, with the shared expert and the first group.

    A group is three arrays: `experts` [N], the cache's `memory`, and each expert's offset in that, `starts` [N].
    """

    def __init__(
        self, x: np.ndarray, chosen: np.ndarray, inputs: Inputs, cache: ExpertCache, following: NextRouter | None
    ) -> None:
        self._cache, self._following, self._log = cache, following, inputs.routes
        self._number, self._route = len(self._log.routes) - 1, self._log.routes[-1]
        self._decode_rows, self._follow_up = min(inputs.decode_rows, len(x)), inputs.batch.is_follow_up
        self._groups: Iterable[ExpertGroup] = []
        if following and self._decode_rows and cache.wants_lookahead and not cache.guesses_after_fetch:
            self._route.guess = as_output(following.guess(x[: self._decode_rows]))
        places = cache.places[self._route.layer]
        # `_pending` is a flag that says whether Python has work left: at first to fetch, and then to run later groups.
        self._experts, self._starts, self._pending = find_experts(chosen, places, self._log.must_fetch)
        host(self._start_reads, x, self._experts, self._pending, when=self._pending, overlap=True)

    def for_each_group(self, run: Callable[[np.ndarray, np.ndarray, np.ndarray], None]) -> None:
        """Call run(experts [N], memory, starts [N]) until every expert has been in a group. -1 stands for no expert."""
        run_again = repeatable(partial(run, self._experts, self._cache.memory(self._route.layer), self._starts))
        host(self._run_arrivals, run_again, self._experts, self._starts, when=self._pending)

    def _start_reads(self, x: np.ndarray, first_group: np.ndarray, pending: np.ndarray) -> None:
        cache, route, prefill = self._cache, self._route, self._decode_rows < len(x)
        if prefill:  # which has no graph. It leaves its hits to the cache, to fill the waits for the disk
            first_group[:] = -1
        self._log.before_fetch(self._number, cache)
        self._groups = cache.fetch(route.layer, route.chosen, prefill, first_group.tolist())
        pending[0] = self._groups != []
        tell_listeners([route], prefill, cache)
        if self._following:
            self._read_ahead(x, self._following)

    def _read_ahead(self, x: np.ndarray, following: NextRouter) -> None:
        """Prefetch for the decode rows. For the prefill rows, read ahead without admitting to the cache."""
        cache, guess = self._cache, self._route.guess
        if self._decode_rows and cache.wants_lookahead:
            for candidates in (following.guess(x[: self._decode_rows]) if guess is None else guess).tolist():
                cache.prefetch(following.layer, candidates)
        if self._decode_rows < len(x) and cache.wants_read_ahead:
            # A prefill needs many experts. An expert that two of its rows point to is nearly sure to be among them.
            votes = np.bincount(following.guess(x[-SAMPLE_ROWS:], self._follow_up).ravel())
            cache.read_ahead(following.layer, np.argsort(-votes, kind="stable")[: np.sum(votes > 1)].tolist())

    def _run_arrivals(self, run_again: Callable[[], object], experts: np.ndarray, starts: np.ndarray) -> None:
        """Put each later group into the arrays that the steps read. The cache may wait for the disk."""
        for arrived, _, their_starts in self._groups:
            experts[: len(arrived)], starts[: len(arrived)], experts[len(arrived) :] = arrived, their_starts, -1
            run_again()
