"""The names, signatures, flags, routes and keys in the docs of 466a682 are all still there. More may be added."""

import pytest

from .release import surface

LIFTED = {surface.routes: ["POST /v1/chat/completions answers 400 to: an unknown field"]}  # refusals that are gone


@pytest.mark.parametrize("section", surface.QUICK)
def test_nothing_documented_is_gone_or_changed(section, tmp_path):
    assert surface.broken(surface.documented(section), section(tmp_path)) == LIFTED.get(section, [])


def broken(facts_of, released, today):
    return surface.broken({"f": [fact.text for fact in facts_of("f", released)]}, facts_of("f", today))


@pytest.mark.parametrize(
    ("today", "expected"),
    [
        (lambda a, b=1, *, c=2: 0, []),
        (lambda a=0, b=1, c=2, d=3, *, e=4: 0, []),
        (lambda a, b=1: 0, ["f takes c=", "f has the default c=2"]),
        (lambda a, b=1, *, c=3: 0, ["f has the default c=2"]),
        (lambda a, b, *, c=2: 0, ["f can be called with 1 arguments", "f has the default b=1"]),
        (lambda a, b=1, *, c=2, d: 0, ["f can be called with 1 arguments", "f can be called with 2 arguments"]),
        (lambda a, /, b=1, *, c=2: 0, ["f takes a="]),
        (lambda a, *, b=1, c=2: 0, ["f can be called with 2 arguments", "f has b as argument 2"]),
        (lambda a, c=2, b=1: 0, ["f has b as argument 2"]),
    ],
)
def test_a_signature_may_only_grow(today, expected):
    assert broken(surface.signature_facts, lambda a, b=1, *, c=2: 0, today) == expected


@pytest.mark.parametrize(
    ("today", "expected"),
    [
        ({"rows": [{"n": 2.5, "state": "ready", "note": "new", "more": 1}]}, []),
        ({"rows": [{"n": 1, "state": "ready"}]}, ["f has rows.note"]),
        ({"rows": [{"n": "1", "state": "ready", "note": None}]}, ["f has rows.n as a number"]),
        ({"rows": [{"n": 1, "state": "done", "note": None}]}, ["f has rows.state as 'ready'"]),
        ({"rows": {"n": 1, "state": "ready", "note": None}}, ["f has rows as a list"]),
    ],
)
def test_json_may_only_gain_keys(today, expected):
    assert broken(surface.key_facts, {"rows": [{"n": 1, "state": "ready", "note": None}]}, today) == expected
