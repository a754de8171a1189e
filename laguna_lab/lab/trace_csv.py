"""Traces as CSV: a row for each expert that a token chose. docs/traces.md says which files are accepted.

`pandas.read_csv` splits the rows, a block of lines at a time. This file finds the header, leaves out comments, and
names the line and column of a mistake. trace_rows.py then sorts the rows into events.
"""

import csv
import gzip
import io
import itertools
import json
import logging
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

import numpy as np
import pandas as pd

from laguna_lab.errors import LagunaError
from .trace import MAX_EXPERT_BYTES, MAX_EXPERTS, MAX_LAYERS, MAX_WEIGHT, Trace
from .trace_lookalikes import FROM_ARRAYS, NEEDS_HEADER, kind_of_file
from .trace_rows import Columns, rows_to_trace

log = logging.getLogger(__name__)

MAX_LINES, MAX_LINE_LENGTH = 30_000_000, 100_000
BLOCK_CHARACTERS = 1 << 20  # parsed at a time. The header must be in the first block

REQUIRED = "step", "layer", "expert"
LIMITS = {"step": 1 << 53, "layer": MAX_LAYERS, "expert": MAX_EXPERTS, "turn": 1 << 53, "chunk": 1 << 53}
IS_PREFILL = {"prefill": 1, "0": 1, "0.0": 1, "decode": 0, "1": 0, "1.0": 0}
EXTRA = "beyond the header"  # stands for the name of a column that has none
EXPECTED = {name: f"a plain whole number from 0 to {limit - 1}" for name, limit in LIMITS.items()}  # by column
EXPECTED |= {"weight": "a weight", "phase": "prefill (or 0) or decode (or 1)", EXTRA: "under any column's name"}
EXPECTED |= {"expert_bytes": "a size"}

_WHOLE_NUMBER = re.compile(r"([0-9]+|[0-9]{1,3}(?:[,. '\u2019\xa0\u202f][0-9]{3})+)(?:[.,]0{1,2})?")  # 3.0 or 1,234
_SPREADSHEET_ERROR = re.compile(r"#[^\s\d]\S*[!?]|#N/?[ABDV]")  # #REF!, #NAME?, #N/A, #BEZUG!, #NV

Lines = list[tuple[int, str]]  # each with its line number


class NoTable(LagunaError):
    """A file has no header, or no row below it. So it may be no CSV file at all."""


class CsvHeader(NamedTuple):
    """The line that names the columns."""

    line: int
    delimiter: str
    names: list[str]  # in lower case, with _ between words

    def required_cells(self, cells: list[str]) -> dict[int, str]:
        """A row's step, layer and expert, by column index."""
        return {at: cells[at].strip() if at < len(cells) else "" for at in map(self.names.index, REQUIRED)}


def write_csv(trace: Trace, file: BinaryIO, compress: bool) -> None:
    """Writes only numbers and two fixed words, so that a spreadsheet finds no formula in the file."""
    trace.require_picks(", so as CSV it would have no row")
    if len(trace["experts"]) + 2 > MAX_LINES:  # with the header and a comment
        log.warning("laguna-lab cannot read a CSV file of over %s lines. Write a trace file too.", f"{MAX_LINES:,}")
    sizes = np.array([trace.sizes.get(layer, 0) for layer in range(trace.shape[0])])
    new_chunk = np.diff(trace["layer"], prepend=MAX_LAYERS) <= 0
    columns = {
        "step": trace.pick_tokens,
        "layer": trace.of_picks("layer"),
        "expert": trace["experts"],
        "weight": trace["weights"],
        "phase": pd.Categorical.from_codes(trace.of_picks("prefill").view("i1"), ["decode", "prefill"]),
        "chunk": (np.cumsum(new_chunk) - 1).repeat(trace["pick_count"]),
        "token": trace["tokens"][trace.pick_tokens] if trace["tokens"].max() >= 0 else (),
        "expert_bytes": sizes.astype(np.min_scalar_type(sizes.max()))[trace.of_picks("layer")] if trace.sizes else (),
    }
    if trace.route_bias:
        note = f"# Recorded with a route bias of {trace.route_bias:g}\n".encode()
        file.write(gzip.compress(note) if compress else note)  # a gzip file may consist of several parts
    frame = pd.DataFrame({name: column for name, column in columns.items() if len(column)}, copy=False)
    compression = {"method": "gzip", "compresslevel": 6} if compress else None
    frame.to_csv(file, index=False, lineterminator="\n", compression=compression)


def read_csv(file: Any, path: Path) -> Trace:
    try:
        binary = gzip.open(file) if file.peek(2)[:2] == b"\x1f\x8b" else file  # noqa: SIM115  (closed with the wrapper)
        # Only digits and column names matter, so the bytes of a legacy code page can pass undecoded.
        encoding = json.detect_encoding(start := binary.peek(4))  # as much as is buffered
        with io.TextIOWrapper(binary, encoding, "surrogateescape" if encoding == "utf-8" else "replace") as text:
            return rows_to_trace(_column_blocks(text, path), path)
    except NoTable as error:
        raise LagunaError(f"{path} is not a trace: {kind}" if (kind := kind_of_file(start)) else str(error)) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise LagunaError(f"{path} is a damaged gzip file: {error}.") from error
    except pd.errors.ParserError as error:
        raise MemoryError if "out of memory" in str(error) else LagunaError(f"{path}: {error}") from error


def _line_blocks(text: TextIO) -> Iterator[Lines]:
    count = 0
    while block := text.read(BLOCK_CHARACTERS) + text.readline(MAX_LINE_LENGTH):
        # Windows' code pages group digits with these two bytes. And pandas would end a cell at a NUL.
        block = block.replace("\udca0", "\xa0").replace("\udc92", "\u2019").replace("\0", "\ufffd")
        lines = list(enumerate(block.removesuffix("\n").split("\n"), count + 1))
        yield lines
        count += len(lines)


def _check_limits(lines: Lines, path: Path) -> None:
    if over := [number for number, line in lines if number > MAX_LINES or len(line) >= MAX_LINE_LENGTH]:
        limit = f"{MAX_LINES:,} lines" if over[0] > MAX_LINES else f"{MAX_LINE_LENGTH:,} characters in a line"
        raise LagunaError(f"{path}, line {over[0]}: over the limit of {limit}.")


def _find_header(lines: Lines, path: Path) -> CsvHeader:
    """The first line that has the required names, with any of the delimiters. Titles may stand above it."""
    closest_line, fewest_missing = 1, list(REQUIRED)
    for (number, line), delimiter in itertools.product(lines[:10_000], ",;\t|"):
        names = [] if line.lstrip().startswith("#") or len(line) >= MAX_LINE_LENGTH else _names(line, delimiter)
        if not (missing := [name for name in REQUIRED if name not in names]):
            if doubled := [name for name in EXPECTED if names.count(name) > 1]:
                raise LagunaError(f"{path}, line {number}: there are two columns named {doubled[0]}.")
            return CsvHeader(number, delimiter, names)
        if len(missing) < len(fewest_missing):
            closest_line, fewest_missing = number, missing
    if len(fewest_missing) == len(REQUIRED):
        raise NoTable(f"{path} is not a trace: no column is named step, layer or expert. {NEEDS_HEADER} {FROM_ARRAYS}")
    raise NoTable(f"{path}, line {closest_line}: no column is named {' or '.join(fewest_missing)}. {NEEDS_HEADER}")


def _column_blocks(text: TextIO, path: Path) -> Iterator[Columns]:
    """For a block of rows at a time: the known columns, and each row's `line`."""
    blocks = _line_blocks(text)
    first_block = next(blocks, [])
    header, has_rows = _find_header(first_block, path), False
    unfinished: Lines = []  # of a row whose quoted cell goes on in the next block
    for block in itertools.chain([first_block[header.line :]], blocks):
        _check_limits(block, path)
        lines = unfinished + [each for each in block if each[1][:1].isdigit() or not _is_skipped(each[1], header)]
        frame = _parse(lines, header)
        starts = frame.index.to_numpy()  # of the rows, in `lines`. The last is len(lines), unless a quote is open
        for row in np.flatnonzero(np.diff(starts) > 1):
            if _holds_several_rows(joined := lines[starts[row] : starts[row + 1]], header):
                raise _unclosed_quote(path, joined)
        if len(frame) > 1:
            has_rows, line_numbers = True, np.array([number for number, _ in lines], np.int32)[starts[:-1]]
            yield _to_numbers(frame.iloc[:-1], line_numbers, header, path)
        unfinished = lines[starts[-1] :]
        if sum(len(line) for _, line in unfinished) > MAX_LINE_LENGTH:
            break
    if unfinished:
        raise _unclosed_quote(path, unfinished)
    if not has_rows:
        raise NoTable(f"{path}, line {header.line}: no rows follow the header.")


def _parse(lines: Lines, header: CsvHeader) -> pd.DataFrame:
    """The text of the known columns, and of two more beyond the header. A row's index is its start in `lines`.

    pandas does not say on which line a row begins, so each line gets its index as a first cell. The quote in an added
    last line closes a cell that is still open, and is otherwise a row of its own.
    """
    names, delimiter = [*header.names, EXTRA, EXTRA], header.delimiter
    indexed = [f"{at}{delimiter}{line}" for at, (_, line) in enumerate([*lines, (0, 'end"')])]
    text = "\n".join([delimiter.join(["at", *map(str, range(len(names)))]), *indexed])
    types = {"at": "int64"} | {str(at): "object" for at, name in enumerate(names) if name in EXPECTED}
    options = {"index_col": False, "na_filter": False, "skipinitialspace": True, "low_memory": False}
    file = io.BytesIO(text.encode(errors="replace"))
    return pd.read_csv(file, sep=delimiter, usecols=list(types), dtype=types, **options).set_index("at")


def _to_numbers(frame: pd.DataFrame, line_numbers: np.ndarray, header: CsvHeader, path: Path) -> Columns:
    """Each column in the smallest type that holds it. Most cells repeat, so each distinct text is converted once."""
    columns, mistakes = {"line": line_numbers}, []
    for label, cells in frame.items():
        name, (codes, texts) = [*header.names, EXTRA, EXTRA][int(label)], pd.factorize(cells.to_numpy())
        values = np.array([_number(name, cell.strip()) for cell in texts])[codes]
        if np.isinf(values).any():
            row = np.isinf(values).argmax()
            fault = f"column {int(label) + 1} ({name}): {cells.iloc[row].strip()[:40]!r} is not {EXPECTED[name]}"
            mistakes.append((line_numbers[row], name != EXTRA, fault))
        elif name != EXTRA:
            columns[name] = values.astype("f2" if name == "weight" else np.min_scalar_type(-int(abs(values).max()) - 1))
    if mistakes:
        line, _, fault = min(mistakes)
        raise LagunaError(f"{path}, line {line}, {fault}.")
    return columns


def _number(column: str, cell: str) -> float:
    """A cell's value, with a decimal point or comma and any digit groups. Infinity marks a mistake."""
    if column == "phase":
        return IS_PREFILL.get(cell.lower(), math.inf)
    if column in LIMITS:
        # 1.000 may be one or a thousand. Either reading puts steps in the same order, but names another expert.
        ambiguous = column in ("layer", "expert") and re.fullmatch(r"\d+[.,]000", cell)
        return value if not ambiguous and (value := _whole_number(cell)) < LIMITS[column] else math.inf
    if column == "expert_bytes":  # in the terms of ExpertSizes
        return value if (value := _whole_number(cell or "0")) <= MAX_EXPERT_BYTES else -1
    if column == "weight" and cell:
        with suppress(ValueError):
            weight = float(cell.replace(",", ".").removesuffix("%")) / (100 if cell.endswith("%") else 1)
            return weight if abs(weight) <= MAX_WEIGHT else math.inf
    return math.inf if cell else math.nan


def _whole_number(cell: str) -> float:
    return float(re.sub(r"\D", "", found[1])) if (found := _WHOLE_NUMBER.fullmatch(cell)) else math.inf


def _is_skipped(line: str, header: CsvHeader) -> bool:
    """An empty row, the header again, or a comment. pandas must not see a comment, which may hold a lone quote."""
    if line.count('"') % 2 and not line.lstrip().startswith("#"):  # part of a quoted cell
        return False
    if "#" not in line and "step" not in line.lower():
        return not line.replace(header.delimiter, "").replace('"', "").strip()
    cells = _cells(line, header.delimiter)
    at, first = next((at, cell) for at, cell in enumerate(cells) if cell)
    if not first.startswith("#"):
        return _names(line, header.delimiter) == header.names
    # A row that starts with # may also be data, with a spreadsheet's error or a token's text.
    if first.isupper() and _SPREADSHEET_ERROR.fullmatch(first):
        return False
    if not all(re.match(r"[\d#]", cell) for other, cell in header.required_cells(cells).items() if other != at):
        return True
    is_text = at < len(header.names) and header.names[at] not in EXPECTED
    return bool(re.match(r"#\s" if is_text else r"#+[\s\d]", first))  # a row that was commented out, unlike #####


def _holds_several_rows(lines: Lines, header: CsvHeader) -> bool:
    """Whether two lines of one quoted row are rows themselves. Then a stray quote has joined them."""
    rows = (header.required_cells(line.replace('"', "").split(header.delimiter)) for _, line in lines)
    return sum(all(cell[:1].isdigit() for cell in row.values()) for row in rows) > 1


def _unclosed_quote(path: Path, lines: Lines) -> LagunaError:
    remedy = 'A quote within a cell is written twice, in a quoted cell: "a ""b""".'
    return LagunaError(f"{path}, line {lines[0][0]}: a quote is not closed. {remedy}")


def _names(line: str, delimiter: str) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell) for cell in _cells(line.lower(), delimiter)]


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
