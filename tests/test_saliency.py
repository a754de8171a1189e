"""Each expert's use and REAP score, and the pruning recipe of docs/lab.md."""

import re
from pathlib import Path

import numpy as np
import pytest

import laguna_export
import laguna_lab
from laguna_lab import LagunaError, lab
from laguna_lab.calibration.saliency import best_experts, counts_left
from laguna_lab.spec import MoeSpec
from . import tiny

IDS, PROSE = tiny.PROMPT[:40], (tiny.DATA / "prose.txt").read_text("utf-8")


def by_definition(model, windows):
    """For each layer and expert: weight times norm, for each token that it got."""
    effects = {}
    for ids in windows:
        found = lab.activations(model, ids, ["*.chosen", "*.routing_weights", "*.expert_outputs"])
        for layer in model.spec.moe_layers:
            chosen, weights, outputs = (value for name, value in found.items() if name.startswith(f"layers.{layer}."))
            for at in zip(*np.nonzero(weights), strict=True):
                effects.setdefault((layer, chosen[at]), []).append(weights[at] * np.linalg.norm(outputs[at]))
    return effects


def assert_as_defined(rows, effects):
    own = [effects.get((row["layer"], row["expert"]), []) for row in rows]
    assert [row["uses"] for row in rows] == list(map(len, own))
    assert [row["reap"] for row in rows] == pytest.approx([np.mean(each or 0) for each in own], rel=1e-5)


@pytest.mark.parametrize("decode", [False, True])
def test_the_score_is_the_mean_of_weight_times_norm_over_an_experts_tokens(model, decode):
    ids = IDS + IDS + IDS[:1]  # the second window could reuse the first, and the third is a lone token
    rows = lab.saliency(model, ids, window=len(IDS), decode=decode)
    assert (len(rows), sum(row["uses"] for row in rows)) == (4 * 12, 4 * 3 * len(ids))
    assert_as_defined(rows, by_definition(model, [IDS, IDS, IDS[:1]]))
    assert not model.probes.any_hooked


def test_other_hooks_count_and_a_pick_with_no_weight_does_not(model):
    def only_the_best(weights, where):
        weights[:, 1:] = 0

    with lab.switch_off(model, 2, 5), lab.hook(model, "layers.3.routing_weights", only_the_best):
        rows = lab.saliency(model, IDS)
        assert_as_defined(rows, by_definition(model, [IDS]))
    assert {"layer": 2, "expert": 5, "uses": 0, "reap": 0} in rows
    assert sum(row["uses"] for row in rows if row["layer"] == 3) == len(IDS)


@pytest.mark.parametrize("decode", [False, True])
def test_a_dropped_pick_shifts_no_other_picks_score(model, decode):
    def drop_the_best(route):
        route.weights[:, 0] = 0

    with lab.hook(model, "layers.2.routing_weights", lambda weights, _: weights * (weights < 0.85)):
        assert_as_defined(lab.saliency(model, IDS, decode=decode), by_definition(model, [IDS]))
    with lab.route_hook(model, drop_the_best, layers=3):
        assert_as_defined(lab.saliency(model, IDS), by_definition(model, [IDS]))


def test_the_cache_knows_a_layer_that_has_fewer_experts(container, tmp_path):
    class Absent(lab.Lookahead):
        def guess(self, layer, candidates, cached):
            return [((2, 11), 1.0)]

    folder = laguna_lab.convert(container(), tmp_path / "uneven", keep_experts={2: range(5)})
    with laguna_lab.load(folder) as model:
        model.cache.read_all_if_they_fit()
        assert not model.engine.cache.wants_lookahead
    with (
        laguna_lab.load(folder, prefetch=Absent, profile=False) as model,
        pytest.raises(LagunaError, match="model has"),
    ):
        list(model.generate(IDS, max_tokens=3))


def test_any_column_chooses_the_experts_to_keep(model):
    rows = lab.saliency(model, IDS)
    for row in rows:
        row["mine"] = -abs(row["expert"] - 6)
    rows.reverse()
    assert rows.kept(0.6, by="mine") == {layer: [4, 5, 6, 7, 8] for layer in (1, 2, 3, 4)}
    for by in "reap", "uses":
        kept, own = rows.kept(0.25, by)[2], {row["expert"]: row[by] for row in rows if row["layer"] == 2}
        assert len(kept) == 9
        assert min(own[expert] for expert in kept) >= max(own[expert] for expert in own.keys() - kept)
    with pytest.raises(LagunaError, match="must be a column"):
        rows.kept(0.25, "norm")
    rows[0]["mine"] = float("nan")
    with pytest.raises(LagunaError, match="mine must be a number"):
        rows.kept(0.25, "mine")
    rows.pop()
    with pytest.raises(LagunaError, match="now has 47"):
        rows.kept(0.25)


def test_ties_go_to_more_uses_and_then_to_lower_numbers():
    assert best_experts(np.array([0, 0, 0, 0, 1.0]), np.array([0, 0, 0, 2, 1]), 3) == [0, 3, 4]


def test_the_dropped_count_is_rounded_down_but_not_by_a_floats_last_bit():
    moes = {0: MoeSpec(100, 2, 8, "softmax"), 1: MoeSpec(10, 2, 8, "softmax")}
    assert counts_left(moes, 0.29) == {0: 71, 1: 8}


@pytest.mark.parametrize(
    ("text", "said"), [("", "empty"), ([], "empty"), (Path("a.txt"), "Read a file first"), ([1, 999], "token id")]
)
def test_a_bad_text_is_refused(model, text, said):
    with pytest.raises(LagunaError, match=said):
        lab.saliency(model, text)


@pytest.mark.thorough
def test_it_needs_experts_that_a_hook_can_see(container, tmp_path):
    with laguna_lab.load(container("llama")) as model, pytest.raises(LagunaError, match="no routed experts"):
        lab.saliency(model, IDS)
    with laguna_lab.load(laguna_export.export(container("granite"), tmp_path / "device")) as model:  # noqa: SIM117
        with pytest.raises(LagunaError, match="inside its graphs"):
            lab.saliency(model, IDS)
    with laguna_lab.load(laguna_export.export(container("granite"), tmp_path / "host", experts="host")) as model:
        assert_as_defined(lab.saliency(model, IDS), by_definition(model, [IDS]))


def test_the_manuals_recipe_prunes_saves_and_scores(container, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[1] / "docs" / "lab.md").read_text("utf-8")
    code = re.search(r"### Prune, save and score a model\n.*?```python\n(.*?)```", page, re.S)[1]
    assert len(code.splitlines()) < 15
    monkeypatch.chdir(tmp_path)
    Path("my-work.txt").write_text(PROSE[:200], "utf-8")
    Path("text.txt").write_text(PROSE[200:300], "utf-8")
    exec(code.replace('"granite"', repr(str(container()))), made := {})
    assert float(capsys.readouterr().out) > 1e-6
    assert made["pruned"].spec.moe_layers[1].experts == 9
    assert (tmp_path / "pruned" / "manifest.json").exists()
