"""Replays a trace through the engine's own index, policies and predictor."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from laguna_lab.errors import LagunaError, real_number, whole_number
from laguna_lab.experts.index import CacheIndex, Counts
from laguna_lab.experts.lookup import find_policy, find_predictor, normal_name, policy_name
from laguna_lab.experts.policy import Key, NewPolicy
from laguna_lab.experts.prefetch import NewPredictor
from laguna_lab.kernels.ops.reuse import reuse_distances
from .intervals import block_sums, ratio_interval
from .learned import train_predictor
from .oracles import Belady, BeladyIndex, Static
from .table import Table
from .trace import CacheSnapshot, Trace
from .trace_files import TraceLike, read_trace

PolicyLike = str | NewPolicy
Summary = tuple[dict[str, Any], np.ndarray]  # a replay's row, and the misses of each block of its events


@dataclass(frozen=True, eq=False)
class Replay:
    """The result of `simulate`: one policy, with one cache size, on one trace."""

    policy: str
    slots: int
    hits: int
    misses: int
    prefetch_hits: int
    wasted_guesses: int
    bytes_per_token: float | None  # of decode. Every wrong guess counts as read, though the engine cancels some
    tok_s: float | None
    trace: Trace = field(repr=False)
    event_hits: np.ndarray = field(repr=False)
    event_misses: np.ndarray = field(repr=False)

    @property
    def hit_rate(self) -> float:
        return self.hits / (self.hits + self.misses)

    def summary(self) -> dict[str, Any]:
        decode = ~self.trace["prefill"]
        hits, misses = int(self.event_hits[decode].sum()), int(self.event_misses[decode].sum())
        names = "hits", "misses", "prefetch_hits", "wasted_guesses", "bytes_per_token", "tok_s"
        return {
            "policy": self.policy,
            "slots": self.slots,
            "hit_rate": self.hit_rate,
            "hit_rate_interval": ratio_interval(
                block_sums(self.event_hits), block_sums(self.event_hits + self.event_misses), least=0.0, most=1.0
            ),
            "decode_hit_rate": hits / (hits + misses) if hits + misses else None,
            **{name: getattr(self, name) for name in names},
            "synthetic": self.trace.synthetic,
            "route_bias": self.trace.route_bias,
        }


def simulate(
    trace: TraceLike,
    policy: PolicyLike,
    slots: int | None = None,
    *,
    prefetch: Any = False,
    disk_speed: float | None = None,
    compute_seconds: float | None = None,
    expert_bytes: int | None = None,
) -> Replay:
    """With `slots`, the cache starts empty at that size. Without, it starts and is resized as it was when recorded."""
    trace = read_trace(trace)
    trace.require_picks()
    if prefetch is True and not trace.live.get("prefetch_pauses"):  # so that the replay equals the recorded run
        prefetch = "always"
    predictor = lab_predictor(prefetch)
    new_policy = None if _normal(policy) == "belady" else lab_policy(policy)
    if predictor and not len(trace["guesses"]):
        raise LagunaError(f"The trace {trace.name} holds no lookahead, so prefetch cannot be replayed on it.")
    known = trace.sizes  # an expert's bytes, by layer, if the trace says
    if expert_bytes is not None:
        known = dict.fromkeys(trace.layers, whole_number("expert_bytes", expert_bytes, 1))
    if disk_speed is not None and not known:
        raise LagunaError(
            f"The trace {trace.name} does not say how large an expert is. Give expert_bytes (--expert-size)."
        )
    disk = 1e9 * real_number("disk_speed, in GB/s,", 1 if disk_speed is None else disk_speed, 0.001, 1e4)
    compute = trace.live.get("compute_seconds", 0) if compute_seconds is None else compute_seconds
    compute = real_number("compute_seconds", compute, 0) / len(trace.layers)

    sizes = trace.sizes if trace.sizes and not trace.imported else dict.fromkeys(trace.layers, 1)  # room in the cache
    slot_bytes = -(-sum(sizes.values()) // len(sizes))  # the mean, as in a live cache
    if slots is not None:
        capacity = whole_number("slots", slots, 1) * slot_bytes
        starts, capacities = {0: CacheSnapshot(0, capacity, [], [], np.zeros(trace.shape))}, [capacity] * len(trace)
    elif trace.starts:
        starts, capacities = {start.event: start for start in trace.starts}, trace["capacity"].tolist()
    else:
        raise LagunaError(f"The trace {trace.name} does not say how large its cache was. Give slots.")

    counts, outcomes, nbytes, seconds = Counts(), [], 0, 0.0
    queue: list[Key] = []  # prefetches whose read has not begun
    for event, (request, candidates) in enumerate(trace.requests()):
        if start := starts.get(event):
            make = new_policy or functools.partial(Belady, trace=trace, first_event=event)
            index_class = CacheIndex if new_policy else BeladyIndex
            index = index_class(
                sizes, start.capacity, start.routing_ema, make, predictor, start.pinned, trace.on_device
            )
            index.counts = counts
            index.preload(start.cached)
        if capacities[event] != index.capacity:
            index.resize(capacities[event])
        guesses = index.prefetch(request.layer, candidates)[0] if candidates and predictor else []
        hits, prefetched, missing, _ = index.request(request)
        outcomes.append((len(hits), len(prefetched) + len(missing)))
        if known and not request.prefill:
            nbytes += sum(known[layer] for layer, _ in missing + guesses)
            queue += guesses
            seconds += compute + _stall(queue, prefetched, len(missing), known[request.layer] / disk, compute)
            queue = [key for key in queue if key[0] != request.layer]

    tokens = len(np.unique(trace["first_token"][~trace["prefill"]]))
    return Replay(
        policy_name(policy),
        max(capacities) // slot_bytes,
        *(counts.hits, counts.misses, counts.prefetch_hits, counts.wasted_guesses),
        nbytes / tokens if known and tokens else None,
        tokens / seconds if disk_speed is not None and seconds else None,
        trace,
        *np.array(outcomes).T,
    )


def _stall(queue: list[Key], right: list[Key], on_demand: int, read_seconds: float, compute_seconds: float) -> float:
    """A layer's wait for a disk that does one read at a time. Prefetches overlap compute; wrong ones are cancelled."""
    backlog = -compute_seconds
    while queue and backlog < 0:
        backlog += read_seconds
        del queue[0]
    return max(backlog, 0) + (on_demand + sum(key in right for key in queue)) * read_seconds


def lab_predictor(prefetch: Any) -> NewPredictor | None:
    """As `find_predictor`, but also accepts `learned:TRACE`."""
    if isinstance(prefetch, str) and normal_name(prefetch).startswith("learned:"):
        return train_predictor(prefetch.partition(":")[2])
    return find_predictor(prefetch)


def lab_policy(policy: PolicyLike) -> NewPolicy:
    """As `find_policy`, but also accepts `static:TRACE`."""
    policy = _normal(policy)
    if isinstance(policy, str) and policy.partition(":")[0] == "static":
        if not policy.removeprefix("static").removeprefix(":"):
            raise LagunaError("The policy static needs a trace to learn from, as in static:granite-train.")
        return functools.partial(Static, uses=read_trace(policy.removeprefix("static:")).uses())
    if policy == "belady":
        raise LagunaError("The policy belady needs to know the future, so it can only be simulated.")
    return find_policy(policy)


def _normal(policy: PolicyLike) -> PolicyLike:
    return normal_name(policy) if isinstance(policy, str) else policy


def sweep(
    trace: TraceLike,
    policies: Sequence[PolicyLike],
    slots: Sequence[int | None] = (None,),
    *,
    executor: Executor | None = None,
    **options: Any,
) -> Table:
    """A summary for each size and policy, with the share of the gap from LRU to Belady that the policy closes."""
    trace = read_trace(trace)
    policies = list(map(_normal, policies if isinstance(policies, list | tuple) else [policies]))  # type: ignore[arg-type]
    sizes = [None if n is None else whole_number("slots", n, 1) for n in np.ravel(np.array(slots, object))]
    for policy in policies:
        if policy != "belady":
            lab_policy(policy)  # report a bad name before any replay runs
    prefetch = options.pop("prefetch", False)
    prefetch = prefetch is True or lab_predictor(prefetch)  # a learned predictor is trained only once
    # LRU and Belady, the two ends of the gap, are replayed without prefetch.
    replays = [*((policy, bool(prefetch)) for policy in policies), ("lru", False), ("belady", False)]
    jobs = {
        (size, policy, prefetches): functools.partial(_summary, trace, policy, size, prefetches and prefetch, options)
        for size, (policy, prefetches) in itertools.product(sizes, replays)
    }
    done, rows = dict(zip(jobs, _results(jobs.values(), executor), strict=True)), Table()
    for size, policy in itertools.product(sizes, policies):
        row, misses = done[size, policy, bool(prefetch)]
        lru, belady = (done[size, end, False][1] for end in ("lru", "belady"))
        gap = (lru - belady).sum()
        row["gap_closed"] = float((lru - misses).sum() / gap) if gap > 0 else None
        row["gap_closed_interval"] = ratio_interval(lru - misses, lru - belady, most=1.0)
        row["belady_hit_rate"] = 1 - float(belady.sum()) / (row["hits"] + row["misses"])
        rows.append(row)
    return rows


def _results(jobs: Iterable[Callable[[], Summary]], executor: Executor | None) -> list[Summary]:
    """Run the jobs. This uses `submit`, because Dask's `map` differs from the standard one."""
    if executor is None:
        return [job() for job in jobs]
    futures = [executor.submit(job) for job in jobs]
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


def _summary(trace: Trace, policy: PolicyLike, slots: int | None, prefetch: Any, options: dict[str, Any]) -> Summary:
    replay = simulate(trace, policy, slots, prefetch=prefetch, **options)
    return replay.summary(), block_sums(replay.event_misses)


def decode_distances(trace: Trace) -> np.ndarray:
    """The reuse distance of each access in decode: how many other experts were used since. -1 for a first use."""
    decode = trace.only("decode")
    decode.require_picks(" in decode")
    return reuse_distances(decode.pick_keys(), decode.bounds, trace.shape[0] * trace.shape[1])


def lru_curve(trace: TraceLike) -> np.ndarray:
    """In one pass: curve[n] is the hit rate of decode alone in a cold LRU of n equal slots, for n from top-k up."""
    trace = read_trace(trace)
    distances = decode_distances(trace)
    counts = np.bincount(distances + 1, minlength=len(trace.layers) * trace.shape[1] + 1)
    counts[0] = 0  # first uses miss at any size
    return np.cumsum(counts) / len(distances)
