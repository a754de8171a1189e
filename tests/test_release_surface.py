"""The signatures, flags, routes and keys of 41dbc83 are all still there. More may be added."""

import pytest

from .release import surface


@pytest.mark.parametrize("section", surface.QUICK)
def test_nothing_released_is_gone_or_changed(section, tmp_path):
    assert list(surface.breaks(surface.released(section), section(tmp_path))) == []


@pytest.mark.parametrize(
    ("today", "expected"),
    [
        (lambda a, b=1, *, c=2: 0, []),
        (lambda a=0, b=1, c=2, d=3, *, e=4: 0, []),
        (lambda a, b=1: 0, ["/parameters/c is gone"]),
        (lambda a, b=1, *, c=3: 0, ["/parameters/c/default was 2, and is 3"]),
        (lambda a, b, *, c=2: 0, ["/parameters/b/default was 1, and is (required)"]),
        (lambda a, b=1, *, c=2, d: 0, ["/parameters/d is new, and required"]),
        (lambda a, /, b=1, *, c=2: 0, ["/parameters/a/named is gone"]),
        (lambda a, *, b=1, c=2: 0, ["/positional was ['a', 'b'], and is ['a']"]),
        (lambda a, c=2, b=1: 0, ["/positional was ['a', 'b'], and is ['a', 'c', 'b']"]),
    ],
)
def test_a_signature_may_only_grow(today, expected):
    released = surface.signature(lambda a, b=1, *, c=2: 0)
    assert list(surface.breaks(released, surface.signature(today))) == expected


@pytest.mark.parametrize(
    ("today", "expected"),
    [
        ({"rows": [{"n": 2.5, "state": "ready", "note": "new", "more": 1}]}, []),
        ({"rows": [{"n": 1, "state": "ready"}]}, ["/rows[].note is gone"]),
        ({"rows": [{"n": "1", "state": "ready", "note": None}]}, ["/rows[].n/number is gone"]),
        ({"rows": [{"n": 1, "state": "done", "note": None}]}, ["/rows[].state/'ready' is gone"]),
    ],
)
def test_json_may_only_gain_keys(today, expected):
    released = surface.keys({"rows": [{"n": 1, "state": "ready", "note": None}]})
    assert list(surface.breaks(released, surface.keys(today))) == expected
