"""The numbers in a CSV trace's cells, as people and spreadsheets write them."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd

from laguna_lab.errors import LagunaError
from .csv_table import CsvHeader, read_lines
from .trace import MAX_EXPERTS, MAX_LAYERS

# The numbers in each column stay below these.
LIMITS = {"step": 1 << 53, "layer": MAX_LAYERS, "expert": MAX_EXPERTS, "turn": 1 << 53, "chunk": 1 << 53}
IS_PREFILL = {"prefill": 1, "0": 1, "0.0": 1, "decode": 0, "1": 0, "1.0": 0}
BEYOND = "beyond the header"
_GROUPED = re.compile(r"([0-9]+|[0-9]{1,3}(?:[,. '\u2019\xa0\u202f][0-9]{3})+)(?:[.,]0{1,2})?")  # 3.0, 3,00 or 1,234


def read_columns(text: TextIO, path: Path) -> Iterator[dict[str, np.ndarray]]:
    """The known columns and each row's `line`, for a block of rows at a time, in the smallest types that hold them."""
    header, blocks = CsvHeader.find(read_lines(text, path), path)
    rows = 0
    for frame in header.frames(blocks):
        if len(frame):
            rows += len(frame)
            yield _numbers(frame, header)
    if not rows:
        raise LagunaError(f"{path}, line {header.line}: no rows follow the header.")


def _numbers(frame: pd.DataFrame, header: CsvHeader) -> dict[str, np.ndarray]:
    """Most cells repeat, so each distinct one is converted once."""
    columns, mistakes = {"line": frame.index.to_numpy()}, []
    for place in frame.columns:
        name = header.names[place] if place < len(header.names) else BEYOND
        codes, distinct = pd.factorize(frame[place].to_numpy())  # in the order of their first rows
        values: list[float] = []
        try:
            for cell in distinct:
                values.append(_value(name, cell.strip()))
        except ValueError as error:
            line = columns["line"][np.argmax(codes == len(values))]
            mistakes.append((line, name != BEYOND, f"line {line}, column {place + 1} ({name}): {error}."))
            continue
        if name != BEYOND:
            columns[name] = np.array(values, "f2" if name == "weight" else np.min_scalar_type(-max(values) - 1))[codes]
    if mistakes:
        raise LagunaError(f"{header.path}, {min(mistakes)[-1]}")
    return columns


def _value(name: str, cell: str) -> float:
    if name == "weight":
        return _weight(cell)
    if name in LIMITS:
        return _whole_number(name, cell)
    if name == "phase":
        if cell.lower() not in IS_PREFILL:
            raise ValueError(f"{cell[:40]!r} is not prefill (or 0) or decode (or 1)")
        return IS_PREFILL[cell.lower()]
    if cell:
        raise ValueError("the row has more cells than the header has columns")
    return 0


def _weight(cell: str) -> float:
    try:
        weight = float(cell.replace(",", ".").removesuffix("%") or "nan") / (100 if cell.endswith("%") else 1)
    except ValueError:
        weight = math.inf
    if abs(weight) > 65504 or (cell and math.isnan(weight)):  # the largest float16
        raise ValueError(f"{cell[:40]!r} is not a weight")
    return weight


def _whole_number(name: str, cell: str) -> int:
    grouped = _GROUPED.fullmatch(cell)
    # 1.000 may be one or a thousand. Either reading puts steps in the same order, but names another expert.
    unclear = name in ("layer", "expert") and re.fullmatch(r"\d+[.,]000", cell)
    digits = re.sub(r"\D", "", grouped[1]) if grouped and not unclear else ""
    if not digits or len(digits) > 18 or int(digits) >= LIMITS[name]:
        raise ValueError(f"{cell[:40]!r} is not a plain whole number from 0 to {LIMITS[name] - 1}")
    return int(digits)
