import functools
import itertools
import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import laguna_lab
from laguna_lab import LagunaError, lab
from laguna_lab.experts.lookup import POLICIES
from laguna_lab.lab.oracles import Static
from laguna_lab.lab.trace import COLUMNS, HIT, CacheSnapshot
from laguna_lab.weights.container.expert_files import ExpertFiles
from . import tiny
from .marks import thorough
from .test_experts import mixed  # noqa: F401
from .tiny import PROMPT, forced_logits

pytestmark = pytest.mark.thorough


def trace_of(events, shape, start=None):
    """Events are (layer, [[expert, ...], ...]). `start` is a number of slots and their contents."""
    counts = [len(chosen) for _, chosen in events]
    columns = {
        "layer": [layer for layer, _ in events],
        "first_token": np.cumsum(counts) - counts,
        "token_count": counts,
        "pick_count": [np.size(chosen) for _, chosen in events],
        "guess_count": [0] * len(events),
        "prefill": np.array(counts) > 1,
        "experts": [expert for _, chosen in events for row in chosen for expert in row],
        "tokens": [-1] * sum(counts),
        "capacity": [start[0]] * len(events) if start else [],
    }
    starts = [CacheSnapshot(0, *start, [], np.zeros(shape))] if start else []
    columns = {name: np.array(values, COLUMNS[name][0]) for name, values in columns.items()}
    return lab.Trace("made", shape, columns, dict.fromkeys(range(shape[0]), 1), starts)


def random_events(chance, count, layers, experts, top_k, prefill=0.0):
    def tokens():
        return [chance.sample(range(experts), top_k) for _ in range(3 if chance.random() < prefill else 1)]

    return [(number % layers, tokens()) for number in range(count)]


@pytest.mark.parametrize("prefetch", [True, *thorough([False])])
@pytest.mark.parametrize("policy", POLICIES)
def test_a_replay_has_the_live_counts(mixed, monkeypatch, policy, prefetch):  # noqa: F811
    """From a warm cache with pinned experts of several sizes, through resizes and a failed read."""
    with laguna_lab.load(mixed) as earlier:
        forced_logits(earlier, 5, 15)
    with laguna_lab.load(mixed, expert_slots=14, policy=policy, prefetch=prefetch, pin=3) as model:
        forced_logits(model, 5, 15)
        tiny.backend_of(model).chunk = 16
        memory, sizes = model.engine.memory, itertools.cycle([14] * 9 + [4, 4, 9])
        monkeypatch.setattr(memory, "reserve_scratch", lambda rows: memory.limit_slots(next(sizes)))
        with lab.record(model) as recording:
            forced_logits(model, 40, 70)
            read, model.engine.cache.reader._read = model.engine.cache.reader._read, ExpertFiles.read
            with pytest.raises(TypeError):
                model.logits(PROMPT[100:200])
            model.engine.cache.reader._read = read
            forced_logits(model, 3, 30)
    trace = recording.trace
    replay = lab.simulate(trace, policy, prefetch=prefetch)
    for name in ("hits", "misses", "prefetch_hits", "wasted_guesses"):
        assert getattr(replay, name) == trace.live[name]
    live_hits = np.add.reduceat(trace["outcomes"] == HIT, trace.bounds[:-1], dtype=int)
    np.testing.assert_array_equal(replay.event_hits[~trace["prefill"]], live_hits[~trace["prefill"]])
    assert (len(trace.starts), replay.hits > 0, replay.prefetch_hits > 0) == (2, True, prefetch)


def test_one_trace_foretells_any_policy_and_size(container, recorded):
    with laguna_lab.load(container(), expert_slots=31, policy="lfu", prefetch=False, profile=False) as model:
        for topic in ("first", "second"):
            list(model.generate(f"The {topic} one", max_tokens=20, temperature=2, seed=0, stop_ids=[]))
        stats, replay = model.stats, lab.simulate(recorded, "lfu", 31)
    assert (replay.hits, replay.misses, replay.bytes_per_token) == (stats.hits, stats.misses, stats.bytes_per_token)


def test_the_published_lru_figures(cli, qwen_trace):
    expected, slots = [0, 45.18, 67.33, 78.23], [200, 500, 1000, 1400]
    flags = "--policy", "lru", "--slots", "200,500,1000", "--slots", 1400, "--phase", "decode", "--json"
    rows = json.loads(cli("simulate", qwen_trace, *flags)[1])
    assert [(row["slots"], round(100 * row["hit_rate"], 2)) for row in rows] == list(zip(slots, expected, strict=True))
    assert (100 * lab.lru_curve(qwen_trace)[slots]).round(2).tolist() == expected


def test_the_lru_curve_equals_a_replay_at_every_size():
    trace = trace_of(random_events(random.Random(0), 400, 3, 7, 2), (3, 7))
    assert lab.lru_curve(trace)[2:].tolist() == [lab.simulate(trace, "lru", n).hit_rate for n in range(2, 22)]


def fewest_misses(events, slots, cached):
    """Every choice of contents after every event. Decode must keep its experts, and prefill may."""

    @functools.cache
    def best(number, cached):
        if number == len(events):
            return 0
        layer, chosen = events[number]
        wanted = frozenset((layer, expert) for row in chosen for expert in row)
        kept = wanted if len(chosen) == 1 else frozenset()
        optional = (cached | wanted) - kept
        choices = itertools.combinations(optional, min(slots - len(kept), len(optional)))
        return len(wanted - cached) + min(best(number + 1, kept.union(others)) for others in choices)

    return best(0, frozenset(cached))


def test_belady_equals_brute_force():
    chance = random.Random(0)
    for _ in range(150):
        events, slots = random_events(chance, 12, 2, 4, chance.randint(1, 2), prefill=0.2), chance.randint(2, 5)
        cached = chance.sample(list(itertools.product(range(2), range(4))), chance.randint(0, slots))
        assert lab.simulate(trace_of(events, (2, 4), (slots, cached)), "belady").misses == fewest_misses(
            events, slots, cached
        )


def test_no_policy_beats_belady():
    chance, beaten = random.Random(0), 0
    for _ in range(60):
        top_k = chance.randint(1, 3)
        slots = chance.randint(top_k, 20)
        cached = chance.sample(list(itertools.product(range(3), range(8))), chance.randint(0, slots))
        trace = trace_of(random_events(chance, 90, 3, 8, top_k, prefill=0.1), (3, 8), (slots, cached))
        floor = lab.simulate(trace, "belady").misses
        misses = [lab.simulate(trace, p).misses for p in (*POLICIES, functools.partial(Static, uses=trace.uses()))]
        assert floor <= min(misses)
        beaten += floor < min(misses)
    assert beaten > 40


def test_static_keeps_what_its_training_trace_used_most(tmp_path):
    lab.write_trace(trace_of([(0, [[3]])] * 5, (1, 4)), tmp_path / "train.csv")
    trace = trace_of([(0, [[expert]]) for expert in [3, 0, 1, 2] * 5], (1, 9))
    assert [lab.simulate(trace, policy, 2).hits for policy in (f"static:{tmp_path / 'train.csv'}", "lru")] == [4, 0]


def test_a_sweep_on_an_executor(recorded):
    rows = lab.sweep(recorded, ["lru", "ema", "belady"], [10, 30], disk_speed=0.004096, compute_seconds=0.01)
    with ThreadPoolExecutor(3) as executor:
        alone = lab.sweep(recorded, ["ema"], [10, 30], executor=executor, disk_speed=0.004096, compute_seconds=0.01)
    assert alone == rows[1::3]
    lru, ema, belady = rows[3:]
    assert (lru["gap_closed"], belady["gap_closed"], ema["belady_hit_rate"]) == (
        0,
        1,
        pytest.approx(belady["hit_rate"]),
    )
    assert ema["gap_closed"] == pytest.approx(
        (ema["hit_rate"] - lru["hit_rate"]) / (belady["hit_rate"] - lru["hit_rate"])
    )
    assert ema["tok_s"] == pytest.approx(1 / (0.01 + ema["bytes_per_token"] / 4.096e6))


def test_prefetch_pays_only_where_there_is_compute_to_hide_behind(recorded):
    def gain(compute):
        off, on = (
            lab.simulate(recorded, "ema", 20, prefetch=p, disk_speed=0.004, compute_seconds=compute)
            for p in (False, "always")
        )
        return on.tok_s / off.tok_s

    assert gain(0.005) > 1.05 > gain(0)


MINE = """
from laguna_lab.lab import ScoredPolicy

class Mine(ScoredPolicy):
    def scores(self):
        return self.routing_ema

class Broken(ScoredPolicy):
    def scores(self):
        return 1 / 0

class Vandal(Mine):
    def requested(self, request):
        self.routing_ema[:] = 0

class Lazy(ScoredPolicy):
    pass

class Plain:
    pass

class Flat(ScoredPolicy):
    def scores(self):
        return self.routing_ema[0]
"""


@pytest.mark.parametrize(("policy", "intervals"), [("lru", 1), ("ema", 2)])
def test_an_interval_is_shown_only_beside_its_figure(cli, policy, intervals):
    table = cli("simulate", "granite-test", "--policy", policy, "--slots", 384)[1]
    assert table.count("(95%)") == 1 + ("Gap closed" in table) == intervals


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "my policy.py").write_text(MINE, "utf-8-sig")
    return tmp_path / "my policy.py"


def test_a_users_policy_runs_in_other_processes_and_live(cli, container, mine, tmp_path):
    flags = "--expert-slots", 20, "--new-tokens", 9, "--prompt", "Hello", "--prompt", "Again"
    assert cli("trace", container(), tmp_path / "t", *flags, "--policy", f"{mine}:Mine")[0] == 0
    flags = "--policy", f"{mine}:Mine", "--policy", "ema", "--slots", "recorded", "--jobs", 2, "--prefetch", "--json"
    rows = json.loads(cli("simulate", tmp_path / "t", *flags)[1])
    assert rows[0]["hits"] == rows[1]["hits"] == lab.read_trace(tmp_path / "t").live["hits"] > 0


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Broken", "policy.py, line 10: ZeroDivisionError"),
        ("Vandal", "line 14.*read-only"),
        ("Lazy", "must define scores"),
        ("Plain", "subclass of laguna_lab.lab.Policy"),
        ("Flat", "must have the shape"),
        ("Absent", "defines no Absent"),
    ],
)
def test_a_users_mistake_is_named(recorded, mine, name, message):
    with pytest.raises(LagunaError, match=message):
        lab.simulate(recorded, f"{mine}:{name}", 5)


@pytest.mark.parametrize("source", ["x = 1\nx = (\n", "x = 1\nimport absent_module\n"])
def test_a_policy_file_that_does_not_load(recorded, mine, source):
    mine.write_text(source)
    with pytest.raises(LagunaError, match="policy.py, line 2"):
        lab.simulate(recorded, f"{mine}:Mine", 5)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent", "No such file"),
        ("CSV --policy lur", "Unknown cache policy"),
        ("CSV --policy static", "static:granite-train"),
        ("CSV --slots 0", "--slots"),
        ("CSV --slots recorded", "how large its cache was"),
        ("CSV --prefetch", "no lookahead"),
        ("CSV --disk-speed 2", "--expert-size"),
        ("CSV --phase prefill", "has no prefill"),
        ("CSV --html CSV/report.html", "Cannot write"),
    ],
)
def test_a_mistake_is_one_line(cli, tmp_path, line, message):
    (tmp_path / "t").write_text("step,layer,expert\n0,0,1\n")
    code, out, err = cli("simulate", *(word.replace("CSV", str(tmp_path / "t")) for word in line.split()))
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_the_long_traces_are_long_and_share_no_topic():
    train, test = map(lab.read_trace, ["granite-long-train", "granite-long-test"])
    assert min(len(each.only("decode")) // 24 for each in (train, test)) > 8000
    assert len({*train.topics.values(), *test.topics.values()}) == 48


@pytest.mark.parametrize("name", ["granite-train", "granite-test"])
def test_the_bundled_traces_replay_as_they_ran(name):
    trace = lab.read_trace(name)
    assert (trace.shape, len(trace.topics), trace.synthetic) == ((24, 32), 6, False)
    assert lab.simulate(trace, trace.live["policy"], prefetch=True).hits == trace.live["hits"]
