"""Predictors: users' own, the learned one, and the pause."""

import pickle
import random

import numpy as np
import pytest

import laguna_lab
from laguna_lab import LagunaError, lab
from laguna_lab.experts.index import CacheIndex
from laguna_lab.experts.policies import LRU
from laguna_lab.experts.policy import Request
from laguna_lab.experts.prefetch import PausingLookahead, Payoff
from laguna_lab.lab.routing_stats import recall_by_layer
from laguna_lab.lab.trace import COLUMNS
from .tiny import PROMPT, forced_logits

COUNTS = "hits", "misses", "prefetch_hits", "wasted_guesses"


def run(folder, prefetch, total=50):
    """The logits and the trace, once the replay has been seen to count as the run did."""
    with laguna_lab.load(folder, expert_slots=20, profile=False, prefetch=prefetch) as model:
        with lab.record(model) as recording:
            logits = forced_logits(model, total=total)
        replay = lab.simulate(recording.trace, "due", prefetch=prefetch)
        assert [getattr(replay, name) for name in COUNTS] == [getattr(model.stats, name) for name in COUNTS]
    return logits, recording.trace


def guessing(function):
    return type("Mine", (lab.Lookahead,), {"guess": lambda self, *arguments: function(*arguments)})


def test_a_guess_for_a_later_layer_is_held_until_that_layer_runs(container, expected):
    logits, trace = run(container(), guessing(lambda layer, *_: [((4, e), 1) for e in range(6) if layer == 2]))
    assert logits == expected
    assert set(trace.of_picks("layer")[trace["outcomes"] == 1]) == {4}


def test_any_guesses_change_no_bit_and_lose_no_slot(container, expected):
    def anything(layer, candidates, cached):  # cached, doubled, and for layers that have passed or are running
        chance = random.Random(repr((layer, candidates)))
        return (((chance.randint(1, 4), np.int64(chance.randrange(12))), 1) for _ in range(9))

    assert run(container(), guessing(anything))[0] == expected
    with laguna_lab.load(container(), expert_slots=2, profile=False, prefetch=guessing(anything)) as model:
        forced_logits(model, 5, 200)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda *_: 1 / 0, "The predictor Mine failed at .*ZeroDivisionError"),
        (lambda *_: None, "Mine guessed None"),
        (lambda *_: [(1, 2)], r"A guess is \(\(layer, expert\), chance\)"),
        (lambda *_: [((0, 1), 1)], "an expert that the model has"),  # a dense layer
        (lambda *_: [((2, -1), 1)], "an expert that the model has"),
    ],
)
def test_a_predictors_mistake_is_named(container, function, message):
    with pytest.raises(LagunaError, match=message):
        run(container(), guessing(function))


@pytest.mark.parametrize(
    "hook",
    [
        lambda model: lab.force_route(model, 3, [7, 1]),
        lambda model: lab.hook(
            model, "layers.3.router_logits", lambda x, _: x + np.where(np.isin(range(12), [7, 1, 4]), 50, -50)
        ),
        lambda model: lab.hook(model, "layers.3.router_scores", lambda x, _: x + np.arange(12, dtype="f4") * 5),
    ],
)
def test_lookahead_follows_a_hook(model, hook):
    with hook(model), lab.record(model) as recording:
        forced_logits(model)
    assert recall_by_layer(recording.trace)[3] == 1


def test_lookahead_names_no_expert_that_hooks_rule_out_and_calls_none_again(model):
    seen = []
    with (
        lab.lower_top_k(model, 2),
        lab.switch_off(model, 3, 5),
        lab.hook(model, "layers.3.router_logits", lambda _, where: seen.append(where.start)),
        lab.record(model) as recording,
    ):
        forced_logits(model)
    guesses = [each for request, each in recording.trace.requests() if request.layer == 3 and each]
    assert (np.shape(guesses), 5 in np.ravel(guesses), seen) == ((20, 2), False, [0, *range(30, 50)])


@pytest.mark.parametrize("prompt", [1, 2, 17])
def test_stats_and_a_trace_agree_on_what_is_prefill(model, prompt):
    model.engine.scheduler.backend.chunk = 16
    with lab.record(model) as recording:
        forced_logits(model, prompt, 20)
        next(model.forced_logits(PROMPT[:21]))  # all but one token is reused
    trace = recording.trace
    first = trace["layer"] == 1
    counts = [trace["token_count"][first & (trace["prefill"] == phase)].sum() for phase in (True, False)]
    assert counts == [model.stats.prefill_tokens, model.stats.decode_tokens]


@pytest.mark.parametrize(
    ("size", "right", "pauses"), [(5_000_000, True, False), (5_000_000, False, True), (100_000, True, True)]
)
def test_prefetch_pauses_where_it_cannot_pay_and_tries_again(size, right, pauses):
    index, on = CacheIndex({0: size}, 2 * size, np.zeros((1, 64)), LRU, PausingLookahead), []
    for token in range(Payoff.TRIAL + Payoff.PAUSE + 1):
        on.append(index.prefetches)
        index.prefetch(0, [token % 32])
        index.request(Request.of(0, np.array([[token % 32 + (0 if right else 32)]])))
    assert on == [True] * Payoff.TRIAL + [not pauses] * Payoff.PAUSE + [True]


def test_a_replay_pauses_as_the_run_did(container):
    paused, always = (run(container(), prefetch, 30 + 3 * Payoff.TRIAL)[1].live for prefetch in (True, "always"))
    assert 0 < 2 * paused["prefetch_hits"] < always["prefetch_hits"]


def chained(seed, tokens=400):
    """Each layer's two experts follow from those of the layer before, and lookahead is no better than chance."""
    chance = np.random.default_rng(seed)
    firsts = chance.random((tokens, 16)).argsort()[:, :2]
    columns = {
        "layer": np.tile(range(4), tokens),
        "first_token": np.arange(tokens).repeat(4),
        "token_count": [1] * 4 * tokens,
        "pick_count": [2] * 4 * tokens,
        "guess_count": [0, 2, 2, 2] * tokens,
        "prefill": [False] * 4 * tokens,
        "experts": ((firsts[:, None] + 3 * np.arange(4)[:, None]) % 16).ravel(),
        "guesses": chance.random((3 * tokens, 16)).argsort()[:, :2].ravel(),
        "tokens": [-1] * tokens,
    }
    return lab.Trace("chained", (4, 16), {name: np.array(each, COLUMNS[name][0]) for name, each in columns.items()})


def test_a_predictor_learns_what_lookahead_cannot_see():
    predictor, test = pickle.loads(pickle.dumps(lab.train_predictor(chained(0, 2000), ahead=3))), chained(1)
    found = {(row["predictor"], row["layers_ahead"]): row["recall"] for row in lab.recall(test, predictor)}
    assert found.pop(("lookahead", 1)) == pytest.approx(1 / 8, abs=0.03)
    assert found == {("learned", far): 1 for far in (1, 2, 3)}
    replay = lab.simulate(test, "lru", 12, prefetch=predictor)
    assert (replay.wasted_guesses, replay.prefetch_hits > 0.7 * replay.misses) == (0, True)


def test_a_learned_predictor_runs_live_as_it_replays(container, recorded, expected, cli, tmp_path):
    logits, trace = run(container(), lab.train_predictor(recorded, confidence=0.3))
    assert (logits, trace.live["prefetch_hits"] > 0) == (expected, True)
    lab.write_trace(recorded, path := tmp_path / "run.trace")
    assert "Right guesses" in cli("simulate", path, "--policy", "due", "--slots", 20, "--learn-from", path)[1]
    assert lab.sweep(path, ["due"], [20], prefetch=f"learned:{path}")[0]["prefetch_hits"] > 0


def test_what_cannot_be_learned_is_refused(recorded):
    for attempt, message in [
        (lambda: lab.train_predictor(recorded.only("prefill")), "holds no lookahead"),
        (lambda: lab.train_predictor(chained(0, 9)), "has 9 decoded tokens"),
        (lambda: lab.train_predictor(recorded, ahead=0), "ahead must be"),
        (lambda: lab.simulate(recorded, "lru", prefetch=lab.train_predictor(chained(0))), r"learned \(4, 16\)"),
        (lambda: lab.recall(recorded, lab.Lookahead), "a result of train_predictor"),
    ]:
        with pytest.raises(LagunaError, match=message):
            attempt()
