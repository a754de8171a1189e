import json
from functools import partial

import numpy as np
import pytest

from laguna_lab import LagunaError, lab
from laguna_lab.experts.policies import LRU
from laguna_lab.lab import live

WORK = {"prompts": {"a": "Hello", "b": "Goodbye"}, "new_tokens": 8, "expert_slots": 20}


def test_settings_take_turns_from_one_starting_cache(container, models_folder):
    starts = []

    class Watched(LRU):
        def requested(self, request):
            if self.clock == 2:
                starts.append(tuple(self._admitted_indices))
            super().requested(request)

    result = lab.ab(container(), ["lru", Watched, {"policy": Watched, "prefetch": False}], rounds=3, **WORK)
    assert (result["order"], result["logits_identical"]) == ([0, 1, 2, 2, 1, 0, 0, 1, 2], True)
    assert (len(starts), len(set(starts)), len(starts[0])) == (6, 1, 20)
    first, same, plain = result["settings"]
    assert [row["name"] for row in result["settings"]] == ["lru", "Watched", "Watched, prefetch=False"]
    assert len({run["hit_rate"] for run in first["runs"] + same["runs"]}) == 1
    assert plain["prefetch_hits"] == 0 < same["prefetch_hits"]
    assert same["ratio"] == pytest.approx(same["decode_tok_s"] / first["decode_tok_s"])
    assert same["ratio_interval"][0] < same["ratio"] < same["ratio_interval"][1]
    assert not models_folder.exists()  # no usage profile


def test_prompts_may_be_a_list_and_every_setting_has_a_name_of_its_own(container):
    def keep(model, k):
        return lab.lower_top_k(model, k)

    lambdas = [{"hook": lambda model, k=k: keep(model, k)} for k in (1, 2)]
    settings = [{"name": "as it is"}, *lambdas, partial(keep, k=2)]
    result = lab.ab(container(), settings, rounds=2, prompts=["Hello", "Goodbye"], new_tokens=3)
    place = f"lambda at test_live.py:{lambdas[0]['hook'].__code__.co_firstlineno}"
    names = ["as it is", f"hook={place}", f"hook={place} (2)", "hook=keep(k=2)"]
    assert [row["name"] for row in result["settings"]] == names
    assert [row["hooks"] for row in result["settings"]] == [[], [place], [place], ["keep(k=2)"]]
    assert (result["topics"], "<lambda>" in result["command"]) == (["prompt 1", "prompt 2"], False)


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (3, 4.303), (5, 2.776), (31, 2.042)])
def test_intervals_are_students(count, t):
    samples = np.arange(count, dtype=float)
    mean, low, high = live.confidence_interval(samples)
    assert [mean - low, high - mean] == pytest.approx([t * samples.std(ddof=1) / count**0.5] * 2, rel=1e-3)


@pytest.mark.parametrize("differ", [False, True])
def test_the_command_writes_both_reports_and_checks_the_logits(cli, container, tmp_path, monkeypatch, differ):
    if differ:
        real, runs = live.forced_logits, iter(range(99))
        monkeypatch.setattr(live, "forced_logits", lambda *args: (row + next(runs) for row in real(*args)))
    (tmp_path / "p.json").write_text(json.dumps({"<script>$x^$": "Hello"}))
    flags = "--rounds", 2, "--new-tokens", 4, "--prompts", tmp_path / "p.json", "--out", tmp_path / "out"
    code, out, _ = cli("ab", container(), "lru,slots=9", "ema,prefetch=off,slots=30", *flags)
    result, page = json.loads((tmp_path / "out.json").read_text()), (tmp_path / "out.html").read_text()
    assert (code, result["logits_identical"], "DIFFERED" in out, "DIFFERED" in page) == (
        differ,
        not differ,
        differ,
        differ,
    )
    assert [row["expert_slots"] for row in result["settings"]] == [9, 30]
    assert ("<script" in page, "&lt;script&gt;" in page, page.count("src="), page.count('src="data:')) == (
        False,
        True,
        1,
        1,
    )


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        (["lru"], {}, "two or more"),
        (["lru", "belady"], {}, "only be simulated"),
        (["lru", {"context": 9}], {}, "Unknown setting"),
        (["lru", {"route_bias": 2}], {}, "route_bias"),
        (["lru", {"hook": "mine"}], {}, "a function of the model"),
        (["lru", {"hook": lambda value, where: None}], {}, "lambda at test_live.py:.* is neither"),
        (["lru", {"name": 3}], {}, "name is some text"),
        (["lru", "ema"], {"prompts": []}, "no prompts"),
        (["lru", "ema"], {"prompts": ["Hello", ""]}, "'prompt 2' is empty"),
        (["lru", "ema"], {"prompts": "Write a poem."}, "prompts themselves in a list"),
        (["lru", "ema"], {"prompts": {"a": 3}}, "must map topics to prompts"),
        (["lru", "ema"], {"prompts": 3}, "a list of texts"),
        (["lru", {"prefetch": "maybe"}], {}, "prefetch"),
        (["lru", "ema"], {"rounds": 1}, "rounds"),
        (["lru", "ema"], {"profile": True}, "without the usage profile"),
    ],
)
def test_a_mistake_is_found_before_any_loading(settings, options, message):
    with pytest.raises(LagunaError, match=message):
        lab.ab("no such model", settings, **options)
