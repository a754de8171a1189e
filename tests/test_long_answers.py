"""How benchmarks/long_answers.py judges an answer."""

import importlib
import json
from pathlib import Path

import pytest

from laguna_lab.text.events import ToolCall

ROOT = Path(__file__).parents[1]


@pytest.fixture
def judge(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("long_answers")


@pytest.fixture
def prompts(judge):
    return importlib.import_module("long_answer_prompts")


def distinct(count, prefix="w"):
    return [prefix + "x" * number for number in range(count)]


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([], False),
        (distinct(200), False),
        (["!"] * 47, False),
        (["!"] * 48, True),
        (distinct(16) * 3, True),
        (distinct(15) * 3, False),  # too short
        ((distinct(40) * 3)[:-1], False),  # not three whole times
        ([*distinct(30, "a"), *distinct(40) * 3, *distinct(30, "b")], True),
        ([piece for verse in "abcd" for piece in (*distinct(20), verse)], False),  # a refrain
        ([piece for number in "1234" for piece in (number, *distinct(12))], True),
    ],
)
def test_what_a_loop_is(judge, pieces, expected):
    assert judge.loops(pieces) is expected


@pytest.mark.parametrize(
    ("text", "parses", "fits"),
    [
        ('{"town": "Faro", "nights": 2}', True, True),
        ('Here:\n```json\n{"town": "Faro", "nights": 2}\n```\nEnjoy.', True, True),
        ('{"town": "Faro", "nights": "2"}', True, False),
        ('{"town": "Faro", "nights": 2, "more": 1}', True, False),
        ('{"town": "Faro", "nights": 2', False, False),
    ],
)
def test_json_must_parse_and_fit(judge, prompts, text, parses, fits):
    assert list(judge.check_json(text, prompts.Stop).values()) == [parses, fits]


def test_a_call_must_name_the_tool_and_fit_its_schema(judge, prompts):
    def checked(*calls):
        return list(judge.check_calls([ToolCall("", *call) for call in calls], prompts.SearchFiles).values())

    right = "SearchFiles", {"folder": "src", "pattern": "x"}
    assert (checked(), checked(right)) == ([False, False], [True, True])
    assert checked(("BookTable", right[1])) == checked(right, ("SearchFiles", {"folder": "src"})) == [True, False]


def test_the_table_pairs_the_answers(judge):
    exact, fast = ([judge.Answer("", 0, [], {"Valid": n < valid}) for n in range(10)] for valid in (10, 4))
    assert list(judge.table(exact, fast))[1] == "| Valid | 10 of 10 (72%-100%) | 4 of 10 (17%-69%) | 6 | 0 | 0.03 |"
    assert (judge.mcnemar_p(0, 0), judge.mcnemar_p(1, 4)) == (1, 0.375)


def test_no_prompt_is_in_the_calibration_text(prompts):
    calibrated_on = json.dumps(json.loads((ROOT / "data/calibration.json").read_bytes()))
    asked = [*prompts.ESSAYS, *(prompt for prompt, _ in prompts.DOCUMENTS + prompts.REQUESTS)]
    assert [prompt for prompt in asked if json.dumps(prompt)[1:-1] in calibrated_on] == []
