"""The cache's decisions, with no model and no I/O."""

import numpy as np
import pytest

from laguna_lab import LagunaError
from laguna_lab.experts.index import EMA_RATE, CacheIndex
from laguna_lab.experts.lookup import POLICIES
from laguna_lab.experts.policies import FIFO, LFRU, LFU, LRU, S3FIFO, Due, LayerLRU, RoutingEMA
from laguna_lab.experts.policy import Request
from laguna_lab.experts.prefetch import Lookahead
from laguna_lab.kernels.ops.routing import follow_routing


def ledger_of(policy, capacity, sizes=None, **options):
    return CacheIndex(sizes or {0: 1, 1: 1}, capacity, np.zeros((2, 16)), policy, **options)


def ask(index, layer, *experts, times=1):
    for _ in range(times):
        decision = index.request(Request.of(layer, np.array([experts])))
    return decision


def test_lru_looks_all_up_before_it_admits():
    index = ledger_of(LRU, 3)
    ask(index, 0, 1, 2, 3)
    assert ask(index, 0, 0, 1).dropped == [(0, 2)]  # 1 is the oldest, but this event needs it
    assert ask(index, 0, 4).dropped == [(0, 3)]


def test_capacity_is_in_bytes_and_what_does_not_fit_passes_through():
    index = ledger_of(LRU, 4, {0: 1, 1: 2})
    ask(index, 0, 0, 1, 2, 3)
    assert ask(index, 1, 0).dropped == [(0, 0), (0, 1)]
    assert ask(index, 1, 5, 6, 0) == ([(1, 0)], [], [(1, 5), (1, 6)], [(0, 2), (0, 3)])
    assert (index.used, index.cached) == (4, {(1, 0), (1, 5)})


def test_each_layer_keeps_its_share_under_lru_per_layer():
    index = ledger_of(LayerLRU, 4)
    ask(index, 1, 0, 1, 2, 3)
    for expert in range(9):
        ask(index, 0, expert)
    assert index.cached == {(1, 2), (1, 3), (0, 7), (0, 8)}


@pytest.mark.parametrize(("policy", "leaves"), [(LRU, 0), (LFU, 1), (LFRU, 2), (RoutingEMA, 0), (FIFO, 0)])
def test_what_each_policy_values(policy, leaves):
    """0 was used often, long ago. 1 and 2 were used once each, 2 before 1."""
    index = ledger_of(policy, 4)
    ask(index, 0, 0, times=5)
    ask(index, 0, 3, times=60)
    ask(index, 0, 2)
    ask(index, 0, 1)
    assert ask(index, 0, 4).dropped == [(0, leaves)]


@pytest.mark.parametrize(("policy", "leaves"), [(LFU, 1), (LFRU, 0), (RoutingEMA, 0)])
def test_an_old_topic_fades(policy, leaves):
    index = ledger_of(policy, 2)
    ask(index, 0, 0, times=300)
    ask(index, 0, 1, times=200)
    assert ask(index, 0, 2).dropped == [(0, leaves)]


def test_of_two_equals_due_keeps_the_one_whose_layer_runs_sooner():
    index = CacheIndex(dict.fromkeys(range(3), 1), 3, np.zeros((3, 4)), Due)
    for layer in (0, 1, 2):
        ask(index, layer, 0)
    assert index.resize(2) == [(2, 0)]  # where LRU would evict layer 0's, just before it is needed


def test_s3_fifo_lets_a_scan_pass_and_remembers_what_it_evicted():
    index = ledger_of(S3FIFO, 4)
    ask(index, 0, 0, 1, times=2)
    for expert in range(2, 10):
        ask(index, 0, expert)
    ask(index, 0, 7)  # a ghost, so it joins the main queue
    for expert in range(10, 16):
        ask(index, 0, expert)
    assert index.cached == {(0, 0), (0, 1), (0, 7), (0, 15)}


def test_the_routing_ema_is_the_same_in_any_chunks():
    chosen = np.random.default_rng(0).permuted(np.tile(np.arange(16), (50, 1)), axis=1)[:, :3]
    expected, whole, singly = np.zeros((3, 16))
    for row in chosen:
        expected += EMA_RATE * (np.isin(np.arange(16), row) - expected)
        follow_routing(singly, row[None], EMA_RATE)
    follow_routing(whole, chosen[:20], EMA_RATE)
    follow_routing(whole, chosen[20:], EMA_RATE)
    np.testing.assert_allclose([whole, singly], [expected, expected])


@pytest.mark.parametrize("policy", [LRU, LFU, LFRU, RoutingEMA, FIFO, Due])
def test_a_prompt_displaces_only_colder_experts(policy):
    index = ledger_of(policy, 3)
    ask(index, 1, 7)
    ask(index, 1, 0, 1, times=30)
    decision = index.request(Request.of(0, np.array([[9, expert] for expert in range(9)])))
    assert decision.missing == [(0, expert) for expert in range(10)]
    assert index.cached == {(1, 0), (1, 1), (0, 9)}


def test_a_guess_takes_the_room_of_a_cold_expert_and_never_of_a_warm_one():
    index = ledger_of(LRU, 3, new_predictor=Lookahead)
    ask(index, 1, 0)
    ask(index, 1, 1, times=90)
    ask(index, 0, 0)
    assert index.prefetch(1, [5, 6]) == ([(1, 5)], [(1, 0)])
    assert ask(index, 1, 5) == ([], [(1, 5)], [], [])
    assert (index.counts.prefetch_hits, index.counts.wasted_guesses) == (1, 0)


def test_a_rank_that_is_often_wrong_is_not_read_until_it_is_right_again():
    index = ledger_of(LRU, 2, new_predictor=Lookahead)

    def turn(asked):
        index.resize(0)
        index.resize(2)
        guessed = index.prefetch(1, [5])[0]
        ask(index, 1, asked)
        return bool(guessed)

    wrong, right = [turn(6) for _ in range(40)], [turn(5) for _ in range(40)]
    assert (wrong[0], wrong[-1], right[0], right[-1]) == (True, False, False, True)
    assert (index.counts.wasted_guesses, index.counts.prefetch_hits) == (sum(wrong), sum(right))


def test_pinned_experts_leave_last():
    index = ledger_of(LRU, 3, pinned=[(0, 0), (0, 1)])
    assert index.preload([(0, 0), (0, 1), (0, 2), (0, 3)]) == [(0, 0), (0, 1), (0, 2)]
    for expert in range(9):
        ask(index, 1, expert, expert + 1)
    ask(index, 0, 0)
    assert index.resize(1) == [(1, 8), (0, 1)]


@pytest.mark.parametrize("policy", POLICIES.values())
def test_the_books_balance_whatever_happens(policy):
    random, sizes = np.random.default_rng(0), {0: 2, 1: 3}
    index, held = ledger_of(policy, 20, sizes, new_predictor=Lookahead, pinned=[(0, 0)]), set()
    for _ in range(1500):
        layer, action = int(random.integers(2)), random.random()
        chosen = np.array([random.permutation(16)[:4] for _ in range(random.choice([1, 1, 5]))])
        if action < 0.05:
            came, left = [], index.resize(int(random.integers(40)))
        elif action < 0.4:
            came, left = index.prefetch(layer, chosen[0].tolist())
        else:
            hits, prefetched, missing, left = index.request(Request.of(layer, chosen))
            present = hits + prefetched
            assert sorted(present + missing) == [(layer, expert) for expert in np.unique(chosen)]
            assert set(present) <= held - set(left)
            came = index.cached.intersection(missing)
        assert set(left) <= held
        held = (held - set(left)) | set(came)
        assert index.used == sum(sizes[layer] for layer, _ in held) <= index.capacity


@pytest.mark.parametrize("choice", [(0, 1), (1, 9), None, [0, 0], (0, [0])])
def test_a_policy_may_evict_only_what_is_there_and_idle(choice):
    class Reckless(LRU):
        def victim(self, in_use):
            return choice

    index = ledger_of(Reckless, 2)
    ask(index, 0, 0, 1)
    with pytest.raises(LagunaError, match="Reckless chose to evict"):
        ask(index, 0, 1, 2)
