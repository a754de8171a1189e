"""`lab.route_hook`, and the rule that an expert with no weight is not read."""

import numpy as np
import pytest

import laguna_lab
from laguna_lab import LagunaError, lab
from laguna_lab.experts.lookup import POLICIES
from laguna_lab.model import graphs
from laguna_lab.model.layer import Layer
from laguna_lab.weights.container.expert_files import ExpertFiles
from . import tiny
from .tiny import PROMPT

SHORT = PROMPT[:20]
SMALL = {"expert_slots": 9, "profile": False}


def decoded(model):
    """The logits of a prefill of 12 tokens, and of 8 more by decode."""
    model.forget()
    return np.array(list(model.forced_logits(SHORT[:12], SHORT[12:])))


def drop_the_odd(route):
    route.weights[route.chosen % 2 == 1] = 0


def drop_weak_misses(route):
    return route.chosen, np.where(route.cached[route.chosen] | (route.weights > 0.85), route.weights, 0)


@pytest.fixture
def reads(monkeypatch):
    keys, read = [], ExpertFiles.read
    monkeypatch.setattr(ExpertFiles, "read", lambda *args: keys.append(args[1]) or read(*args))
    return keys


def test_it_sees_each_token_once_with_its_weights_phase_and_cache_and_changes_no_bit(container):
    seen = []

    def look(route):
        assert (route.cached == model.cache.cached_mask()[route.layer]).all()
        seen.append(route)

    with laguna_lab.load(container(), prefetch=False, **SMALL) as model:
        expected, found = decoded(model), lab.activations(model, SHORT, "layers.2.*")
        with lab.route_hook(model, look, layers=2):
            np.testing.assert_array_equal(decoded(model), expected)
    passes = [(2, 0, "prefill"), *((2, start, "decode") for start in range(12, 20))]
    assert [(route.layer, route.start, route.phase) for route in seen] == passes
    assert any(route.cached.any() for route in seen)
    for field, part in {"chosen": "chosen", "weights": "routing_weights", "scores": "router_scores"}.items():
        np.testing.assert_array_equal(
            np.concatenate([getattr(each, field) for each in seen]), found[f"layers.2.{part}"]
        )


@pytest.mark.parametrize("name", ["laguna-s", "granite"])
def test_an_expert_with_no_weight_is_not_read_and_adds_nothing(container, reads, name):
    chosen = {}

    def remember(value, where):
        chosen[where.layer] = value

    def zero_the_odd(value, where):
        value[chosen[where.layer] % 2 == 1] = 0

    with laguna_lab.load(container(name), prefetch=False, **SMALL) as model:
        with lab.route_hook(model, drop_the_odd):
            dropped = decoded(model)
        with lab.hook(model, "*.chosen", remember), lab.hook(model, "*.routing_weights", zero_the_odd):
            np.testing.assert_array_equal(decoded(model), dropped)
        assert {expert % 2 for _, expert in reads} == {0}
        assert (len(reads), model.cache.uses[:, 1::2].any()) == (model.stats.misses, False)
        with lab.hook(model, "*.chosen", remember), lab.hook(model, "*.expert_outputs", zero_the_odd):
            np.testing.assert_array_equal(decoded(model), dropped)  # here every expert is read and computed
        assert {expert % 2 for _, expert in reads} == {0, 1}
        assert not np.array_equal(decoded(model), dropped)


def test_a_graph_is_replayed_under_it_and_agrees_with_python(container, monkeypatch):
    def run():
        with laguna_lab.load(container(), hook=drop_weak_misses, **SMALL) as model:
            return decoded(model).tobytes(), model.stats.misses, model.stats.prefetch_hits, len(model.spec.layers)

    calls, call = [], Layer.__call__
    monkeypatch.setattr("laguna_lab.model.patches.Definitions.are_patched", lambda self: False)
    monkeypatch.setattr(Layer, "__call__", lambda *args: calls.append(1) or call(*args))
    replayed = run()
    assert len(calls) == 3 * replayed[-1]  # the prefill, and a recording for a KV cache of 16 and of 32
    monkeypatch.setattr(graphs, "MOST_ROWS", 0)
    assert run() == replayed


@pytest.mark.parametrize(
    "policy", [each for each in POLICIES if each != "knn"] + [pytest.param("knn", marks=pytest.mark.thorough)]
)
def test_a_trace_of_dropped_picks_replays_exactly(container, tmp_path, policy):
    def drop_some_or_all(route):
        route.weights[(route.chosen + route.start) % 3 == 0] = 0
        route.weights[(route.layer + route.start) % 4 == 0 :: 2] *= route.start % 5 != 0

    with laguna_lab.load(container(), policy=policy, hook=drop_some_or_all, **SMALL) as model:
        with lab.record(model) as recording:
            assert np.isfinite(decoded(model)).all()
        stats = model.stats
    lab.write_trace(recording.trace, tmp_path / "t")
    trace = lab.read_trace(tmp_path / "t")
    assert {0, 1, 2, 3} <= set(trace["pick_count"].tolist())
    replay = lab.simulate(trace, policy, prefetch=True)
    assert (replay.hits, replay.misses, replay.prefetch_hits) == (stats.hits, stats.misses, stats.prefetch_hits)


def test_a_model_may_use_no_expert_at_all(container, reads):
    with laguna_lab.load(container("granite"), prefetch=False, **SMALL) as model:
        with lab.route_hook(model, lambda route: route.weights.fill(0)):
            without = decoded(model)
            assert not any(each.any() for each in lab.activations(model, SHORT, "*.expert_outputs").values())
        assert not reads
        with lab.hook(model, "*.expert_outputs", lambda outputs, _: outputs * 0):
            np.testing.assert_array_equal(decoded(model), without)


def test_a_route_may_be_narrower_or_wider_and_the_router_may_weigh_it(model):
    def best(count):
        return lambda route: (np.argsort(-route.scores, stable=True)[:, :count], None)

    with lab.lower_top_k(model, 2):
        expected = decoded(model)
    with lab.route_hook(model, best(2)):
        np.testing.assert_array_equal(decoded(model), expected)
    with lab.route_hook(model, best(5), wider=True):
        wide = lab.activations(model, SHORT, ["layers.1.chosen", "layers.1.routing_weights"])
        assert not np.array_equal(decoded(model), expected)
    assert wide["layers.1.chosen"].shape == (20, 5)
    np.testing.assert_allclose(wide["layers.1.routing_weights"].sum(axis=1), 2.5, rtol=1e-6)


def test_hooks_run_in_the_documented_order_and_one_on_chosen_sees_weights_and_phase(model):
    seen = []

    def note(value, where):
        seen.append((where.name.rpartition(".")[2], where.phase, value if where.weights is None else where.weights))

    with (
        lab.hook(model, "layers.1.routing_weights", note),
        lab.hook(model, "layers.1.chosen", note),
        lab.lower_top_k(model, 2),
        lab.route_hook(model, lambda route: (route.chosen, route.weights * [1, 0])),
        lab.hook(model, "layers.1.chosen", note),
    ):
        list(model.forced_logits(SHORT[:3], SHORT[3:4]))
    order = ["chosen", "chosen", "routing_weights"]
    assert [each[:2] for each in seen] == [(part, phase) for phase in ("prefill", "decode") for part in order]
    of_router, rerouted, final = (each[2] for each in seen[:3])
    np.testing.assert_allclose(rerouted, 2.5 * of_router[:, :2] / of_router[:, :2].sum(1)[:, None] * [1, 0], rtol=1e-5)
    np.testing.assert_array_equal(final, rerouted)


def test_the_labs_measures_do_not_bypass_it(container):
    def in_decode(route):
        route.weights[:, 1:] *= route.phase == "prefill"

    text = (tiny.DATA / "prose.txt").read_text("utf-8")[:24]
    with laguna_lab.load(container(), hook=in_decode) as model, laguna_lab.load(container()) as exact:
        result = lab.evaluate(model, text, exact)
        assert (result["kl"] > 1e-4, result["hooks"]) == (True, ["in_decode"])
        assert lab.token_losses(model, text) != lab.token_losses(exact, text)
        assert lab.logit_lens(model, text) != lab.logit_lens(exact, text)
        with pytest.raises(LagunaError, match="cannot be its own reference"):
            lab.evaluate(model, text, model)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("print", "is a function of a route"),
        (lambda route: route.chosen, "must return None, or the arrays"),
        (lambda route: (route.weights, route.chosen), "must return None, or the arrays"),
        (lambda route: (route.chosen[0], None), r"shape \[3\]"),
        (lambda route: (route.chosen[:, :0], None), r"shape \[20, 0\]"),
        (lambda route: (np.tile(route.chosen, 2), None), "wider=True"),
        (lambda route: (route.chosen - 12, None), "give it a weight of 0"),
        (lambda route: (route.chosen + 12, None), "from 0 to 11"),
        (lambda route: (route.chosen, route.weights[:, :2]), r"weights of float32 \[20, 2\]"),
        (lambda route: route.weights.fill(np.nan), "NaN or infinite"),
        (lambda route: route.weight, r"lambda at test_routing_hook.py:\d+ failed at .*, line \d+: AttributeError"),
    ],
)
def test_a_bad_routing_hook_is_named_and_does_no_harm(model, function, message):
    expected = model.logits(SHORT)
    with pytest.raises(LagunaError, match=message), lab.route_hook(model, function):
        model.logits(SHORT)
    np.testing.assert_array_equal(model.logits(SHORT), expected)


def test_it_needs_layers_with_experts(model, container):
    for layers in (0, [1, 9], []):
        with pytest.raises(LagunaError, match="has experts in layers 1 to 4"):
            lab.route_hook(model, drop_the_odd, layers)
    with pytest.raises(LagunaError, match="has no experts"):
        laguna_lab.load(container("llama"), hook=drop_the_odd)
