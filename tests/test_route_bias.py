"""route_bias, and scoring by decode."""

import json
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest

import laguna_export
import laguna_lab
from laguna_lab import LagunaError, lab
from laguna_lab.api import log_softmax
from laguna_lab.experts.route_bias import FAST_BIAS, FOLLOW_UP_TOKENS, RouteBias
from laguna_lab.lab.report import ab_report
from laguna_lab.model.batch import Batch, Phase, Span
from laguna_lab.model.inputs import Inputs
from laguna_lab.model.router import Router
from laguna_lab.probes import Probes
from laguna_lab.weights.container.expert_files import ExpertFiles
from . import tiny
from .tiny import PROMPT, forced_logits

TEXT = (tiny.DATA / "prose.txt").read_text("utf-8")[:200]
SMALL = {"expert_slots": 20, "profile": False}


def router_of(kind, bias=None, normalize=True, cap=0):
    spec = SimpleNamespace(router=kind, experts=32, top_k=6, scale=2.5, normalize=normalize, logit_cap=cap)
    weights = SimpleNamespace(linear=lambda name: None, vector=lambda name: bias)

    def route(logits, preference=(None, 0, 0), follow_up=False):
        cached, strength, rows = preference
        index = SimpleNamespace(cached_or_prefetched=lambda layer: cached)
        cache = SimpleNamespace(probes=Probes(), route_bias=RouteBias(strength, strength), index=index)
        batch = Batch([Span(None, 0, [0] * rows, Phase.DECODE, 0), Span(None, 1, [0], Phase.PREFILL, 0, follow_up)])
        return Router(0, spec, weights, cache)(logits, Inputs(batch, cache.probes))

    return SimpleNamespace(route=route)


def inputs(seed=0):
    chance = np.random.default_rng(seed)
    return chance.standard_normal((200, 32), np.float32), chance.random(32) < 0.4


@pytest.mark.parametrize("normalize", [True, False])
def test_a_softmax_router_ranks_with_the_bonus_and_weighs_without(normalize):
    logits, cached = inputs()
    router = router_of("softmax", normalize=normalize)
    chosen, weights = router.route(logits, (cached, 0.15, 150))
    ranked = logits + 0.15 * np.ptp(logits, axis=1, keepdims=True) * cached
    np.put_along_axis(ranked, np.argsort(-logits)[:, :2], np.inf, axis=1)
    ranked[150:] = logits[150:]
    np.testing.assert_array_equal(np.sort(chosen), np.sort(np.argsort(-ranked)[:, :6]))
    picked = np.exp(np.take_along_axis(logits, chosen, axis=1))
    total = (picked if normalize else np.exp(logits)).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(weights, 2.5 * picked / total, rtol=1e-5)
    assert (np.diff(weights) <= 0).all()
    assert cached[chosen].mean() > cached[router.route(logits)[0]].mean() + 0.05


def test_the_scale_means_the_same_for_a_sigmoid_and_for_any_spread_of_logits():
    logits, cached = inputs()
    expected = router_of("softmax").route(logits, (cached, 0.1, 200))[0]
    for each in (logits, logits / 4 - 3):
        chosen = router_of("sigmoid", np.zeros(32, np.float32)).route(each, (cached, 0.1, 200))[0]
        np.testing.assert_array_equal(chosen, expected)


def test_with_a_selection_bias_only_missing_experts_give_way():
    logits, cached = inputs(1)
    router = router_of("sigmoid", logits[0] / 5, cap=3)
    usual, (chosen, weights) = router.route(logits)[0], router.route(logits, (cached, 0.3, 200))
    np.testing.assert_array_equal(chosen[:, :2], usual[:, :2])
    left, came = (np.concatenate([*map(np.setdiff1d, a, b)]) for a, b in ((usual, chosen), (chosen, usual)))
    assert (len(left) > 50, cached[left].any(), cached[came].all()) == (True, False, True)
    sigmoid = 1 / (1 + np.exp(-3 * np.tanh(np.take_along_axis(logits, chosen, axis=1) / 3)))
    np.testing.assert_allclose(weights, 2.5 * sigmoid / sigmoid.sum(axis=1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize("kind", ["softmax", "sigmoid"])
@pytest.mark.parametrize("decoded", [0, 2])
def test_a_follow_up_gives_up_only_experts_that_no_row_reads(kind, decoded):
    router, (logits, cached) = router_of(kind, np.zeros(32, np.float32)), inputs()
    logits = logits[:8]
    exact, biased = (router.route(logits, (cached, 0.3, decoded), follow_up)[0] for follow_up in (False, True))
    np.testing.assert_array_equal(biased[:decoded], exact[:decoded])
    np.testing.assert_array_equal(biased[:, :2], exact[:, :2])
    reads = set(biased[~cached[biased]])
    assert reads < set(exact[~cached[exact]])
    given_up = {expert for before, after in zip(exact, biased, strict=True) for expert in set(before) - set(after)}
    assert not given_up & (reads | set(np.flatnonzero(cached)))


def test_fast_routing_biases_a_follow_up_and_no_other_prompt(container):
    def after(model, known, new):
        model.forget()
        model.cache.restart([], np.zeros(model.cache.shape))
        if known:
            next(model.forced_logits(PROMPT[:known]))
        before, logits = model.stats, next(model.forced_logits(PROMPT[: known + new]))
        return logits.tobytes(), (model.stats - before).misses

    cases = (40, 4), (40, FOLLOW_UP_TOKENS + 1), (0, 4), (0, 260)
    with laguna_lab.load(container(), **SMALL) as model:
        exact = [after(model, *case) for case in cases]
        model.cache.set_route_bias(0.3)
        assert (after(model, *cases[0]), model.cache.fast) == (exact[0], False)
        model.cache.set_fast(True)
        assert (model.cache.route_bias, model.cache.fast) == (FAST_BIAS.decode, True)
        fast = [after(model, *case) for case in cases]
    assert fast[0][0] != exact[0][0]
    assert fast[0][1] < exact[0][1]
    assert fast[1:] == exact[1:]


def test_a_prefix_that_fast_routing_saved_serves_no_plain_bias(container):
    def reused(**options):
        with laguna_lab.load(container(), prefix_cache="50MB", **SMALL, **options) as model:
            next(model.forced_logits(PROMPT[1:301]))
            return model.stats.reused_tokens

    assert [reused(fast=True), reused(fast=True), reused(route_bias=FAST_BIAS.decode)] == [0, 299, 0]


def test_it_saves_misses_in_decode_alone_and_says_so(container, expected, caplog):
    with laguna_lab.load(container(), route_bias=0, **SMALL) as exact:
        assert (forced_logits(exact), "bias" in caplog.text) == (expected, False)
        with laguna_lab.load(container(), route_bias=0.3, **SMALL) as biased:
            assert "Route bias 0.3: the output depends on" in caplog.text
            assert forced_logits(biased) != expected
            assert biased.stats.misses < 0.9 * exact.stats.misses
            np.testing.assert_array_equal(biased.logits(PROMPT[:30]), exact.logits(PROMPT[:30]))


def test_neither_timing_nor_a_listener_nor_speculation_changes_it(container, monkeypatch):
    def answer(recorded=False, **options):
        with laguna_lab.load(container(), route_bias=0.3, **SMALL, **options) as model:
            if recorded:
                model.probes.listen(lambda *event: None)
            sequence = model.sequence(PROMPT[:10] * 3, {"max_tokens": 30, "stop_ids": [], "speculate": True}, True)
            return [token.logits.tobytes() for token in model.read(sequence)], model.stats.drafted_tokens

    first, read = answer(threads=1), ExpertFiles.read
    assert (first[1], answer(recorded=True)) == (0, first)
    monkeypatch.setattr(ExpertFiles, "read", lambda *args: time.sleep(random.random() / 500) or read(*args))
    assert answer(threads=3) == first


def test_an_exact_run_reuses_no_biased_state(container):
    def again(model):
        before, logits = model.stats, next(model.forced_logits(PROMPT[:300]))
        return (model.stats - before).reused_tokens, logits.tobytes()

    def load(route_bias):
        return laguna_lab.load(container(), route_bias=route_bias, prefix_cache="50MB", **SMALL)

    with laguna_lab.load(container(), **SMALL) as model:
        cold = again(model)
        model.cache.set_route_bias(0.3)
        list(model.forced_logits(PROMPT[:250], PROMPT[250:290]))
        model.cache.set_route_bias(0)
        assert again(model) == cold
    with load(0.3) as model:
        list(model.forced_logits(PROMPT[:250], PROMPT[250:290]))
    with load(0.3) as model:
        assert again(model)[0] == 290
    with load(0) as model:
        assert again(model) == cold


def test_an_expert_that_is_switched_off_gets_no_bonus(container):
    with laguna_lab.load(container(), route_bias=1, **SMALL) as model:
        forced_logits(model)
        expert = int(np.flatnonzero(model.cache.cached_mask()[2])[0])
        with lab.switch_off(model, 2, expert), lab.record(model) as recording:
            forced_logits(model)
    assert recording.trace.uses()[2, expert] == 0


def test_a_trace_and_its_reports_say_so(container, cli, tmp_path):
    with laguna_lab.load(container(), **SMALL) as model, lab.record(model) as recording:
        model.cache.set_route_bias(0.25)
        forced_logits(model)
        model.cache.set_route_bias(0)
    for name in ("run.trace", "run.csv"):
        lab.write_trace(recording.trace, tmp_path / name)
    assert "route bias of 0.25" in (tmp_path / "run.csv").read_text()
    assert lab.read_trace(tmp_path / "run.csv").uses().sum() == recording.trace.uses().sum()
    assert lab.simulate(tmp_path / "run.trace", "due", prefetch=True).hits == recording.trace.live["hits"]
    _, out, said = cli("simulate", tmp_path / "run.trace", "--policy", "lru", "--phase", "decode", "--json")
    assert (json.loads(out)[0]["route_bias"], "route bias of 0.25" in said) == (0.25, True)


def test_an_export_with_experts_on_the_host_takes_it(container, tmp_path):
    folder, misses = laguna_export.export(container(), tmp_path / "x", "cpu", "host"), []
    for route_bias in (0, 0.3):
        with laguna_lab.load(folder, route_bias=route_bias, **SMALL) as model:
            forced_logits(model)
            misses.append(model.stats.misses)
    assert misses[1] < 0.9 * misses[0]


@pytest.mark.parametrize("value", [-0.1, 10, float("nan"), "0.1", True, None])
def test_a_bad_value_is_refused_before_any_loading(value):
    with pytest.raises(LagunaError, match="route_bias must be a number from 0 to 1"):
        laguna_lab.load("no such model", route_bias=value)


def test_it_is_refused_where_it_would_do_nothing(container, cli, tmp_path):
    with pytest.raises(LagunaError, match="route_bias has no meaning"):
        laguna_lab.load(container("llama"), route_bias=0.1)
    (tmp_path / "text").write_text(TEXT)
    code, _, said = cli("eval", container(), tmp_path / "text", "--route-bias", 0.1)
    assert (code, "--decode" in said) == (1, True)


def test_eval_by_decode(container, cli, tmp_path):
    def scored(*flags):
        both = container(), tmp_path / "text", "--reference", container(), "--window", 64, "--expert-slots", 20
        return json.loads(cli("eval", *both, "--json", *flags)[1])

    (tmp_path / "text").write_text(TEXT)
    plain, exact, biased = scored(), scored("--decode", "--route-bias", 0), scored("--decode", "--route-bias", 0.3)
    assert exact == plain | {"hit_rate": exact["hit_rate"], "expert_slots": 20, "route_bias": 0}
    assert exact["kl"] == 0 < biased["kl"]
    assert 0 < exact["hit_rate"] < biased["hit_rate"] < 1


def test_no_lab_call_bypasses_the_bias(container):
    ids = PROMPT[:24]

    def from_a_cold_cache(call, bias=0.9):
        with laguna_lab.load(container(), route_bias=bias, **SMALL) as model:
            return call(model)

    def losses(model):
        return [row["loss"] for row in lab.token_losses(model, ids)]

    logits = from_a_cold_cache(lambda model: list(model.forced_logits(ids[:1], ids[1:])))
    expected = [-log_softmax(row)[token] for row, token in zip(logits, ids[1:], strict=False)]
    assert from_a_cold_cache(losses) == expected != from_a_cold_cache(losses, 0)
    lens = from_a_cold_cache(lambda model: lab.logit_lens(model, ids))[-len(ids) :]
    assert [row["probability"] for row in lens] == [np.exp(log_softmax(row).max()) for row in logits]
    with laguna_lab.load(container(), profile=False) as exact:
        assert from_a_cold_cache(lambda model: lab.evaluate(exact, TEXT, model, 24, 1))["kl"] > 0


def test_decode_shows_a_hook_each_token_and_changes_no_activation(model):
    ids, rows = PROMPT[:12], []
    prefilled = lab.activations(model, ids)
    for name, decoded in lab.activations(model, ids, decode=True).items():
        by_numpy = name.endswith("attention_weights")  # whose sums depend on the number of rows
        np.testing.assert_allclose(decoded, prefilled[name], rtol=1e-5 if by_numpy else 0)
    with lab.hook(model, "embedding", lambda value, where: rows.append(len(value))):
        assert lab.token_losses(model, ids, decode=True) == lab.token_losses(model, ids)
    assert rows == [1] * 11 + [11]


def test_ab_gives_the_kl_of_lossy_settings(container):
    settings = [{"route_bias": 0.3}, "lru", {"kv": "int8"}, {"hook": lambda model: lab.lower_top_k(model, 2)}]
    result = lab.ab(container(), settings, rounds=2, prompts={"a": "Hello"}, new_tokens=12, expert_slots=20)
    assert result["logits_identical"]
    assert [(row["lossy"], row["kl"] > 0) for row in result["settings"]] == [(x, x) for x in (True, False, True, True)]
    page = ab_report(result)
    for said in ("KL (95%)", "depends on what the cache holds", "Speed against KL", "expert_slots=20)", "cores;"):
        assert said in page
