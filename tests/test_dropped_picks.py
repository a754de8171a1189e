"""Traces in which a routing hook has dropped picks: events with few or none, and rows of prefill with padding."""

import numpy as np
import pytest

from laguna_lab import LagunaError, lab
from laguna_lab.experts.lookup import POLICIES
from laguna_lab.lab import plots, routing_stats
from laguna_lab.lab.report import trace_report
from laguna_lab.lab.trace import COLUMNS
from .test_traces import events

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # such as a division by zero

PAD = None  # stands for a repeat of the event's first expert


def trace_of(passes):
    """Each pass gives each layer's rows. Several rows are a prefill. Lookahead guesses wherever experts are used."""
    columns = {name: [] for name in COLUMNS if name not in ("capacity", "outcomes", "dropped", "timeline")}
    for layers in passes:
        for layer, rows in enumerate(layers):
            picks, prefill = [expert for row in rows for expert in row], len(rows) > 1
            guesses = [] if prefill or not layer or not picks else [picks[0], (picks[0] + 1) % 6]
            event = {"layer": layer, "first_token": len(columns["tokens"]), "token_count": len(rows)}
            for name, value in (event | {"pick_count": len(picks), "guess_count": len(guesses)}).items():
                columns[name].append(value)
            columns["prefill"].append(prefill)
            columns["guesses"] += guesses
            columns["experts"] += [picks[0] if expert is PAD else expert for expert in picks]
            for name in ("weights", "scores"):
                columns[name] += [0 if expert is PAD else 0.5 for expert in picks]
        columns["tokens"] += [7] * len(rows)
    arrays = {name: np.array(values, COLUMNS[name][0]) for name, values in columns.items()}
    return lab.Trace("dropped", (len(layers), 6), arrays, dict.fromkeys(range(len(layers)), 100), topics={0: "all"})


@pytest.fixture(scope="module")
def trace():
    """Layer 2 never uses an expert, and nor does the first token of decode."""
    random = np.random.default_rng(0)
    prefill = [[[0, 1], [2, PAD], [PAD, PAD]], [[3, PAD], [4, 5], [3, 4]], [[], [], []], [[1], [PAD], [2]]]
    counts = [[0] * 4, *random.integers([4, 4, 1, 4], size=(70, 4))]
    return trace_of([prefill, *([[random.permutation(6)[:count].tolist()] for count in token] for token in counts)])


def test_both_formats_keep_the_picks(trace, tmp_path):
    for name, kept in (("t.trace", events(trace)), ("t.csv", [event for event in events(trace) if event[1][0]])):
        lab.write_trace(trace, tmp_path / name)
        back = lab.read_trace(tmp_path / name)
        assert events(back) == kept
        np.testing.assert_array_equal(back.padding, trace.padding)


def test_padding_in_a_csv_is_no_doubled_row(tmp_path):
    trace = trace_of([[[[0, PAD], [1, PAD]], [[2], [3]], [[4], [5]]]])
    lab.write_trace(trace, tmp_path / "t.csv")
    assert events(lab.read_trace(tmp_path / "t.csv")) == events(trace)


def test_statistics_leave_padding_out(trace):
    prompt = trace.only("prefill")
    assert prompt.uses().tolist() == [[1, 1, 1, 0, 0, 0], [0, 0, 0, 2, 2, 1], [0] * 6, [0, 1, 1, 0, 0, 0]]
    assert routing_stats.repeats_by_layer(prompt) == {0: 0, 1: 0.25, 3: 0}
    assert [(row["routed"], row["seen"]) for row in lab.top_tokens(prompt, 0, 0)] == [(1, 3)]
    assert lab.top_tokens(prompt, 2, 0) == []


def test_a_pick_of_weight_0_that_was_read_is_no_padding():
    trace = trace_of([[[[0, 1], [2, 0]]]])
    trace["weights"][[1, 3]] = trace["scores"][1] = 0  # expert 1 was read for this pick alone; the other has a score
    assert not trace.padding.any()


@pytest.mark.parametrize("policy", [*POLICIES, "belady"])
def test_every_policy_counts_only_what_was_read(trace, policy):
    replay = lab.simulate(trace, policy, 5, prefetch=True, disk_speed=1)
    distinct = [len({expert for row in rows for expert in row}) for _, rows, _ in events(trace)]
    assert (replay.event_hits + replay.event_misses).tolist() == distinct


def test_the_lru_curve_and_a_learned_predictor(trace):
    assert lab.lru_curve(trace)[7] == lab.simulate(trace.only("decode"), "lru", 7).hit_rate
    predictor = lab.train_predictor(trace)
    rows = lab.recall(trace, predictor)
    assert [(row["predictor"], row["layers_ahead"]) for row in rows] == [("lookahead", 1), ("learned", 1)]
    assert all(0.4 < row["recall"] < 1 for row in rows)
    assert lab.simulate(trace, "due", 5, prefetch=predictor).prefetch_hits


def test_a_trace_that_uses_no_expert(tmp_path):
    nothing, only_prefill = trace_of([[[[]]]]), trace_of([[[[0], [1]]], [[[]]]])
    assert lab.sweep(only_prefill, ["lru"], [2], disk_speed=1)[0]["decode_hit_rate"] is None
    lab.write_trace(nothing, tmp_path / "t")
    for call in (
        lambda: lab.simulate(tmp_path / "t", "lru", 2),
        lambda: lab.write_trace(nothing, tmp_path / "t.csv"),
        lambda: lab.lru_curve(only_prefill),
        lambda: plots.hit_rate(lab.simulate(only_prefill, "lru", 2)),
        lambda: plots.experts_by_token(only_prefill, first=2),
        *(lambda plot=plot: plot(nothing) for plot in (plots.load_skew, plots.routing_ema, plots.reuse_distance)),
    ):
        with pytest.raises(LagunaError, match="uses? (no|an) expert"):
            call()


@pytest.mark.thorough
def test_plots_count_the_tokens_that_used_nothing(trace):
    def image(figure):
        return figure.axes[0].images[0].get_array()

    assert image(plots.experts_by_token(trace, 0, count=4)).sum(axis=0).tolist() == [1, 1, 0, 0]
    assert image(plots.routing_ema(trace, 0, rate=1)).sum(axis=0)[:4].tolist() == [2, 1, 0, 0]
    assert image(plots.experts_by_topic(trace, 0)).sum() == pytest.approx(trace.uses()[0].sum() / 74)
    with pytest.raises(LagunaError, match="no expert of layer 2"):
        plots.routing_ema(trace, 2)
    page = trace_report(trace, lab.sweep(trace, ["due"], [5]), [lab.simulate(trace, "due", 5)])
    assert (page.count("<img"), page.count("left out")) == (10, 1)  # the timeline
