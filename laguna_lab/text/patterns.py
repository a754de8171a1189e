"""Rewrites a schema's regular expression that has lookaround or backreferences, which llguidance lacks."""

import re
from collections.abc import Iterator
from itertools import pairwise, takewhile

_PIECE = re.compile(r"\\k<\w+>|\\[1-9][0-9]*|\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_LOOKAROUND = ("(?=", "(?!", "(?<=", "(?<!")
_QUANTIFIERS = ("?", "*", "+", "{")


def split_lookaheads(pattern: str) -> list[str]:
    """Patterns that together match exactly what `pattern` does: `^(?=A)(?=B)C` is all of `^C`, `^A` and `^B`."""
    items = list(_items(pattern))
    if items[0] != "^" or "|" in items:
        return [pattern]
    leading = list(takewhile(lambda item: item.startswith(_LOOKAROUND), items[1:]))
    rest = "".join(items[1 + len(leading) :])
    if rest.startswith(_QUANTIFIERS):
        return [pattern]
    lookaheads = [item[3:-1] for item in leading if item.startswith("(?=")]
    others = "".join(item for item in leading if not item.startswith("(?="))
    return [f"^{others}{rest}", *(f"^(?:{each})" if "|" in _items(each) else f"^{each}" for each in lookaheads)]


def loosened(pattern: str) -> str:
    """A pattern that matches at least as much: no lookaround or word boundary, and any text for a backreference."""
    kept, depth, pieces = [], 0, _PIECE.findall(pattern)  # `depth` is that within a lookaround
    for piece, following in pairwise([*pieces, ""]):
        if depth or piece in (*_LOOKAROUND, r"\b", r"\B"):
            depth += (piece[0] == "(") - (piece == ")")
            if not depth and following in _QUANTIFIERS:
                kept.append("(?:)")
        else:
            kept.append("(?s:.*)" if re.match(r"\\(k<|[1-9])", piece) else piece)
    return "".join(kept)


def _items(pattern: str) -> Iterator[str]:
    """The top level of a pattern: each group, class, escape or character."""
    item, depth = [], 0
    for piece in _PIECE.findall(pattern):
        item.append(piece)
        if not (depth := depth + (piece[0] == "(") - (piece == ")")):
            yield "".join(item)
            item = []
    yield "".join(item)  # an unclosed group
