"""Traces as CSV: a row for each expert that a token chose."""

import csv
import gzip
import io
import itertools
import math
import re
import zlib
from array import array
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoints.files import marked_encoding
from ..errors import LagunaError
from .trace import MAX_EXPERTS, MAX_KEYS, MAX_LAYERS, Trace

MAX_LINES, MAX_LINE, HEADER_WITHIN = 30_000_000, 100_000, 10_000
REQUIRED = "step", "layer", "expert"
# The numbers in each column stay below these.
LIMITS = {"step": 1 << 53, "layer": MAX_LAYERS, "expert": MAX_EXPERTS, "turn": 1 << 53, "chunk": 1 << 53}
KNOWN = *LIMITS, "weight", "phase"
IS_PREFILL = {"prefill": 1, "0": 1, "0.0": 1, "decode": 0, "1": 0, "1.0": 0}


def write_csv(trace: Trace, file: Any, compress: bool) -> None:
    """Only numbers and two fixed words, so that a spreadsheet finds no formula in it."""
    new_chunk = np.diff(trace["layer"], prepend=MAX_LAYERS) <= 0
    columns = {
        "step": trace.pick_tokens,
        "layer": trace.of_picks("layer"),
        "expert": trace["experts"],
        "weight": trace["weights"],
        "phase": np.where(trace.of_picks("prefill"), "prefill", "decode"),
        "chunk": (np.cumsum(new_chunk) - 1).repeat(trace["pick_count"]),
    }
    if trace["tokens"].max() >= 0:
        columns["token"] = trace["tokens"][trace.pick_tokens]
    columns = {name: column for name, column in columns.items() if len(column)}
    with gzip.open(file, "wb", 6) if compress else nullcontext(file) as out:
        if trace.route_bias:
            out.write(f"# Recorded with a route bias of {trace.route_bias:g}\n".encode())
        out.write(",".join(columns).encode() + b"\n")
        for first in range(0, len(trace["experts"]), 100_000):
            rows = zip(
                *(column[first : first + 100_000].astype(str).tolist() for column in columns.values()), strict=True
            )
            out.write("".join(",".join(row) + "\n" for row in rows).encode())


def read_csv(file: Any, path: Path) -> Trace:
    try:
        binary = gzip.open(file) if file.peek(2)[:2] == b"\x1f\x8b" else file  # noqa: SIM115  (closed with the wrapper)
        # Only digits and column names matter, so bytes of another encoding in the other columns do no harm.
        with io.TextIOWrapper(binary, marked_encoding(binary.peek(4)) or "utf-8", errors="replace") as text:
            columns = _parse(_lines(text, path), path)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise LagunaError(f"{path} is a damaged gzip file: {error}.") from error
    return _to_events(columns, path)


def _lines(text: io.TextIOBase, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE), ""), 1):
        if number > MAX_LINES or len(line) == MAX_LINE:
            raise LagunaError(
                f"{path}, line {number}: over the limit of {MAX_LINES:,} lines of {MAX_LINE:,} characters."
            )
        yield "\n" if line.lstrip().startswith("#") else line


def _header(lines: Iterator[str], path: Path) -> tuple[int, str, list[str]]:
    """The line that names the columns, its delimiter and its cells. Titles may stand above it."""
    nearest = (0, 1, REQUIRED)
    for number, line in enumerate(itertools.islice(lines, HEADER_WITHIN), 1):
        for delimiter in ",;\t|":
            cells = [
                cell.strip().lower()
                for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            missing = tuple(name for name in REQUIRED if name not in cells)
            if not missing:
                for name in KNOWN:
                    if cells.count(name) > 1:
                        raise LagunaError(f"{path}, line {number}: there are two columns named {name}.")
                return number, delimiter, cells
            if len(REQUIRED) - len(missing) > nearest[0]:
                nearest = len(REQUIRED) - len(missing), number, missing  # type: ignore[assignment]
    raise LagunaError(
        f"{path}, line {nearest[1]}: no column is named {' or '.join(nearest[2])}. "
        "A CSV trace needs a header with step, layer and expert."
    )


def _parse(lines: Iterator[str], path: Path) -> dict[str, np.ndarray]:
    first, delimiter, header = _header(lines, path)
    found = [(name, header.index(name), array("d")) for name in KNOWN if name in header]
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in rows:
            lead = "".join(row).strip()
            if not lead or lead[0] == "#" or (lead[0].isalpha() and [cell.strip().lower() for cell in row] == header):
                continue
            if len(row) > len(header) and "".join(row[len(header) :]).strip():
                name, place = "beyond the header", len(header)
                raise ValueError(f"there are {len(row)} cells, but {len(header)} columns")
            for name, place, values in found:
                values.append(_value(name, row[place].strip() if place < len(row) else ""))
    except ValueError as error:
        raise LagunaError(f"{path}, line {first + rows.line_num}, column {place + 1} ({name}): {error}.") from None
    except csv.Error as error:
        raise LagunaError(f"{path}, line {first + rows.line_num}: {error}.") from None
    if not found[0][2]:
        raise LagunaError(f"{path}, line {first}: no rows follow the header.")
    return {name: np.frombuffer(values) for name, _, values in found}


def _value(name: str, cell: str) -> float:
    if name == "phase":
        if cell.lower() not in IS_PREFILL:
            raise ValueError(f"{cell[:40]!r} is not prefill (or 0) or decode (or 1)")
        return IS_PREFILL[cell.lower()]
    if name == "weight":
        try:
            weight = float(cell.replace(",", ".").removesuffix("%") or "nan") / (100 if cell.endswith("%") else 1)
        except ValueError:
            weight = math.inf
        if abs(weight) > 65504 or (cell and math.isnan(weight)):
            raise ValueError(f"{cell[:40]!r} is not a weight")
        return weight
    digits = cell
    if not (cell.isascii() and cell.isdigit()):  # as spreadsheets write whole numbers: 3.0, 3,00 or 1,234
        grouped = re.fullmatch(r"([0-9]+|[0-9]{1,3}(?:[,. '\xa0\u202f][0-9]{3})+)(?:[.,]0{1,2})?", cell)
        # 1.000 may be one or a thousand. Either reading puts steps in the same order, but names another expert.
        unclear = name in ("layer", "expert") and re.fullmatch(r"\d+[.,]000", cell)
        digits = re.sub(r"\D", "", grouped[1]) if grouped and not unclear else ""
    if not digits or len(digits) > 18 or int(digits) >= LIMITS[name]:
        raise ValueError(f"{cell[:40]!r} is not a plain whole number from 0 to {LIMITS[name] - 1}")
    return int(digits)


def _to_events(columns: dict[str, np.ndarray], path: Path) -> Trace:
    """Rows may be in any order. A decode step is one token, and prefill steps that follow one another are one chunk."""
    step, layer, expert = (columns[name].astype(np.int64) for name in REQUIRED)
    zeros = np.zeros(len(step), np.int64)
    turn, prefill, chunk = (columns.get(name, zeros).astype(np.int64) for name in ("turn", "phase", "chunk"))
    shape = int(layer.max()) + 1, int(expert.max()) + 1
    if shape[0] * shape[1] > MAX_KEYS:
        raise LagunaError(f"{path} has {shape[0]} layers of {shape[1]} experts; the limit is {MAX_KEYS:,} in all.")

    decode = prefill == 0
    if _repeats(turn[decode], step[decode], (layer * shape[1] + expert)[decode]):  # several runs, each counted from 0
        falls = (np.diff(step, prepend=0) < 0) & (np.diff(layer, prepend=0) <= 0) & (np.diff(prefill, prepend=0) >= 0)
        turn = np.cumsum(falls | (np.diff(turn, prepend=0) != 0))
    order = np.lexsort((prefill, step, turn))
    by_phase = (~_changes(turn[order], step[order]) & _changes(prefill[order])).any()  # each phase counts its own steps
    order = np.lexsort((step, decode if by_phase else zeros, turn))
    turn, step, prefill, chunk = turn[order], step[order], prefill[order], chunk[order]
    token = np.cumsum(_changes(turn, step, prefill)) - 1
    chunk = np.cumsum(_changes(turn, prefill, np.where(prefill, chunk, step)))

    by_event = np.lexsort((layer[order], chunk))
    order, token, chunk, prefill = order[by_event], token[by_event], chunk[by_event], prefill[by_event]
    firsts = np.flatnonzero(_changes(chunk, layer[order]))
    picks = np.diff(firsts, append=len(order))
    new_token = _changes(chunk, layer[order], token)
    tokens = np.add.reduceat(new_token, firsts, dtype=np.int64)
    per_token = np.diff(np.flatnonzero(new_token), append=len(order))
    even = np.maximum.reduceat(per_token, np.cumsum(tokens) - tokens) * tokens == picks
    events = {
        "layer": layer[order][firsts].astype("i2"),
        "first_token": token[firsts].astype("i4"),
        "token_count": np.where(even, tokens, 1).astype("i4"),
        "pick_count": picks.astype("i4"),
        "guess_count": np.zeros(len(firsts), "i2"),
        "prefill": prefill[firsts].astype(bool),
        "experts": expert[order].astype("i2"),
        "tokens": np.full(token.max() + 1, -1, "i4"),
    }
    if "weight" in columns:
        events["weights"] = columns["weight"][order].astype("f2")
    return Trace(path.name, shape, events)


def _changes(*columns: np.ndarray) -> np.ndarray:
    """Where any of the columns differs from the row before."""
    return np.logical_or.reduce([np.diff(column, prepend=-1) != 0 for column in columns])


def _repeats(*columns: np.ndarray) -> bool:
    order = np.lexsort(columns)
    return not _changes(*(column[order] for column in columns)).all()
