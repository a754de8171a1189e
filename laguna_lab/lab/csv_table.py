"""The table in a CSV trace: its header, and its rows with their line numbers. pandas splits the rows into cells."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Self, TextIO

import numpy as np
import pandas as pd

from laguna_lab.errors import LagunaError

MAX_LINES, MAX_LINE, HEADER_WITHIN = 30_000_000, 100_000, 10_000
BLOCK_CHARACTERS = 1 << 20  # that are parsed at a time
SPARE_COLUMNS = 2  # beyond the header, which are read to find a row with too many cells
REQUIRED = "step", "layer", "expert"
KNOWN = *REQUIRED, "turn", "chunk", "weight", "phase"
# The no-break space and the apostrophe of Windows' code pages, which spreadsheets put in numbers, as read in UTF-8;
# and NUL, at which pandas would end a cell.
REPLACED = ("\udca0", "\xa0"), ("\udc92", "\u2019"), ("\0", "\ufffd")
SPREADSHEET_ERROR = re.compile(r"#[^\s\d]\S*[!?]|#N/?[ABDV]")  # #REF!, #NAME?, #N/A, #BEZUG!, #NV

Lines = list[tuple[int, str]]  # each with its number


def read_lines(text: TextIO, path: Path) -> Iterator[Lines]:
    """A text's lines, a block at a time."""
    count = 0
    while block := text.read(BLOCK_CHARACTERS) + text.readline(MAX_LINE):
        for old, new in REPLACED:
            block = block.replace(old, new)
        lines = block.removesuffix("\n").split("\n")
        if count + len(lines) > MAX_LINES or max(map(len, lines)) >= MAX_LINE:
            number = next(n for n, line in enumerate(lines, count + 1) if n > MAX_LINES or len(line) >= MAX_LINE)
            limit = f"{MAX_LINES:,} lines of {MAX_LINE:,} characters"
            raise LagunaError(f"{path}, line {number}: over the limit of {limit}.")
        yield list(enumerate(lines, count + 1))
        count += len(lines)


@dataclass(frozen=True)
class CsvHeader:
    """The line that names a table's columns."""

    path: Path
    line: int
    delimiter: str
    names: list[str]

    @classmethod
    def find(cls, blocks: Iterator[Lines], path: Path) -> tuple[Self, Iterator[Lines]]:
        """The header, and the lines below it. Titles may stand above it."""
        nearest, least_missing = 1, list(REQUIRED)
        for block in itertools.takewhile(lambda block: block[0][0] <= HEADER_WITHIN, blocks):
            for (at, (number, line)), delimiter in itertools.product(enumerate(block[:HEADER_WITHIN]), ",;\t|"):
                names = [] if line.lstrip().startswith("#") else [cell.lower() for cell in _cells(line, delimiter)]
                if not (missing := [name for name in REQUIRED if name not in names]):
                    if doubled := [name for name in KNOWN if names.count(name) > 1]:
                        raise LagunaError(f"{path}, line {number}: there are two columns named {doubled[0]}.")
                    return cls(path, number, delimiter, names), itertools.chain([block[at + 1 :]], blocks)
                if len(missing) < len(least_missing):
                    nearest, least_missing = number, missing
        raise LagunaError(
            f"{path}, line {nearest}: no column is named {' or '.join(least_missing)}. "
            "A CSV trace needs a header with step, layer and expert."
        )

    def frames(self, blocks: Iterator[Lines]) -> Iterator[pd.DataFrame]:
        """The rows of each block as text, by line number. The columns are the known and the spare ones, by place."""
        unfinished: Lines = []  # the lines of a row whose quoted cell goes on in the next block
        for block in blocks:
            lines = unfinished + [each for each in block if each[1][:1].isdigit() or not self._is_filler(each[1])]
            frame = self._parsed(lines)
            starts = frame.index.to_numpy()  # places in `lines`; the last is its length, unless a quote is open
            for row in np.flatnonzero(np.diff(starts) > 1):
                self._check_quotes(lines[starts[row] : starts[row + 1]])
            unfinished = lines[starts[-1] :]
            if sum(len(line) for _, line in unfinished) > MAX_LINE:
                break
            yield frame.iloc[:-1].set_axis(np.array([number for number, _ in lines], np.int32)[starts[:-1]])
        if unfinished:
            self._refuse_quote(unfinished[0][0])

    def _parsed(self, lines: Lines) -> pd.DataFrame:
        """pandas tells no row's line, and a quoted cell may hold line breaks. So each line gets its place as a cell.

        One more line is added. Its quote closes a cell that is still open, and is otherwise a row of its own.
        """
        delimiter, places = self.delimiter, range(len(self.names) + SPARE_COLUMNS)
        numbered = [f"{at}{delimiter}{line}" for at, (_, line) in enumerate(lines)]
        text = "\n".join([delimiter.join(["at", *map(str, places)]), *numbered, f'{len(lines)}{delimiter}end"'])
        wanted = [place for place in places if place >= len(self.names) or self.names[place] in KNOWN]
        frame = _read_csv(
            io.BytesIO(text.encode(errors="replace")),
            sep=delimiter,
            usecols=["at", *map(str, wanted)],
            dtype={"at": np.int64} | dict.fromkeys(map(str, wanted), object),
            index_col=False,
            na_filter=False,
            skipinitialspace=True,
            low_memory=False,
        )
        return frame.set_index("at").set_axis(wanted, axis="columns")

    def _is_filler(self, line: str) -> bool:
        """An empty row, a comment, or the header again. These go before the parser, since one may hold a lone quote."""
        if line.count('"') % 2 and not line.lstrip().startswith("#"):  # part of a quoted cell
            return False
        if not self._may_be_filler.match(line):
            return False
        cells = _cells(line, self.delimiter)
        return not any(cells) or [cell.lower() for cell in cells] == self.names or self._is_comment(cells)

    @cached_property
    def _may_be_filler(self) -> re.Pattern[str]:
        first_name = next(filter(None, self.names))
        return re.compile(rf'[\s"{re.escape(self.delimiter)}]*+(#|$|{re.escape(first_name)})', re.IGNORECASE)

    def _is_comment(self, cells: list[str]) -> bool:
        """A row that starts with # may also be data, with a spreadsheet's error or a token's text."""
        place, first = next((place, cell) for place, cell in enumerate(cells) if cell)
        if not first.startswith("#") or (first.isupper() and SPREADSHEET_ERROR.fullmatch(first)):
            return False
        if not all(re.match(r"[\d#]", cell) for at, cell in self._required(cells).items() if at != place):
            return True
        is_text = place < len(self.names) and self.names[place] not in KNOWN
        return bool(re.match(r"#\s" if is_text else r"#+[\s\d]", first))  # a row that was commented out; ##### is not

    def _check_quotes(self, lines: Lines) -> None:
        """Refuse a row over several lines if two of those are rows themselves: a stray quote has joined them."""
        unquoted = (line.replace('"', "").split(self.delimiter) for _, line in lines)
        if sum(all(cell.strip()[:1].isdigit() for cell in self._required(cells).values()) for cells in unquoted) > 1:
            self._refuse_quote(lines[0][0])

    def _required(self, cells: list[str]) -> dict[int, str]:
        return {at: cells[at] if at < len(cells) else "" for at in map(self.names.index, REQUIRED)}

    def _refuse_quote(self, line: int) -> NoReturn:
        remedy = 'A quote within a cell is written twice, in a quoted cell: "a ""b""".'
        raise LagunaError(f"{self.path}, line {line}: a quote is not closed. {remedy}")


def _read_csv(file: io.BytesIO, **options: Any) -> pd.DataFrame:
    try:
        return pd.read_csv(file, **options)
    except pd.errors.ParserError as error:
        if "out of memory" in str(error):
            raise MemoryError from error
        raise


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
