"""Reuse distances, from which the hit rate of an LRU cache of every size follows."""

import numpy as np

from laguna_lab.kernels.jit import inline, kernel


@kernel()  # no signature: only the lab needs it, so it is compiled on first use
def reuse_distances(keys: np.ndarray, bounds: np.ndarray, distinct: int) -> np.ndarray:
    """For each of `keys`, how many others were used since its own last use; -1 for a first use.

    keys[bounds[i] : bounds[i + 1]] are one event: all are looked up before any counts as used. A Fenwick tree over
    time holds a 1 at each key's last use. When the tree is full, times are renumbered, so it stays in the CPU's cache.
    """
    distances = np.empty(len(keys), np.int32)
    last_use = np.zeros(distinct, np.int64)  # 0 is never
    tree = np.zeros(4 * distinct + 2, np.int32)
    now = seen = 0
    for event in range(len(bounds) - 1):
        for i in range(bounds[event], bounds[event + 1]):
            distances[i] = seen - _count_upto(tree, last_use[keys[i]]) if last_use[keys[i]] else -1
        for i in range(bounds[event], bounds[event + 1]):
            if now + 1 == len(tree):
                for key in range(distinct):
                    last_use[key] = _count_upto(tree, last_use[key])
                for time in range(1, len(tree)):
                    tree[time] = max(min(time, seen) - (time - (time & -time)), 0)  # ones at 1..seen
                now = seen
            if last_use[keys[i]]:
                _add(tree, last_use[keys[i]], -1)
            else:
                seen += 1
            now += 1
            last_use[keys[i]] = now
            _add(tree, now, 1)
    return distances


@inline
def _add(tree: np.ndarray, time: int, change: int) -> None:
    while time < len(tree):
        tree[time] += change
        time += time & -time


@inline
def _count_upto(tree: np.ndarray, time: int) -> int:
    count = 0
    while time > 0:
        count += tree[time]
        time -= time & -time
    return count
