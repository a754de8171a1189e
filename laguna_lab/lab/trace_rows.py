"""From the rows of a CSV trace, one for each pick, to events.

Neighbouring rows usually differ only in their expert. Such a *group* is kept once, and groups are sorted in place of
rows, which keeps a long trace small.
"""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.system.available import available_memory
from laguna_lab.system.memory import return_scratch_memory
from .trace import MAX_KEYS, Trace

OF_A_GROUP = "turn", "phase", "chunk", "step", "layer"
SORTING_BYTES = 12, 100  # the working memory for each row, and for each group

Columns = dict[str, np.ndarray]


class Picks(NamedTuple):
    """Some of a file's rows, in the file's order."""

    counts: np.ndarray  # of rows, for each group
    expert: np.ndarray  # for each row
    line: np.ndarray

    def of(self, groups: np.ndarray) -> "Picks":
        """The rows of the groups that the mask selects."""
        if groups.all():
            return self
        rows = groups.repeat(self.counts)
        return Picks(self.counts[groups], self.expert[rows], self.line[rows])


def to_events(blocks: Iterable[Columns], path: Path) -> Trace:
    """Rows may be in any order. A decode step is one token, and prefill steps that follow one another are one chunk.

    Each block has the file's columns for some rows, and each row's `line` in the file.
    """
    columns = _grouped(blocks)
    turn, prefill, chunk, step, layer = (columns.pop(name) for name in OF_A_GROUP)
    counts, expert = columns["counts"], columns["expert"]
    shape = int(layer.max()) + 1, int(expert.max()) + 1
    if shape[0] * shape[1] > MAX_KEYS:
        raise LagunaError(f"{path} has {shape[0]} layers of {shape[1]} experts; the limit is {MAX_KEYS:,} in all.")

    decode, picks = prefill == 0, Picks(counts, expert, columns.pop("line"))
    if not _are_distinct(decoded := picks.of(decode), turn[decode], step[decode], layer[decode]):
        # A doubled row, or several runs that each count from 0.
        given, turn = turn, _runs(turn, step, layer, prefill)
        if not _are_distinct(decoded, turn[decode], step[decode], layer[decode]):
            _refuse_repeat(path, decoded, turn[decode], step[decode], layer[decode])
        if not _are_whole(turn[decode], step[decode], layer[decode], decoded.counts):
            _refuse_repeat(path, decoded, given[decode], step[decode], layer[decode])
    del decoded
    if not decode.all():
        _check_prefill(path, picks.of(~decode), *(column[~decode] for column in (turn, chunk, step, layer)))
    del picks

    order, events = _events(turn, prefill, chunk, step, layer, counts)
    rows = _rows_of(order, counts)
    events["experts"] = expert[rows].astype("i2", copy=False)
    if "weight" in columns:
        events["weights"] = columns["weight"][rows]
    return Trace(path.name, shape, events)


def _grouped(blocks: Iterable[Columns]) -> Columns:
    """Whole columns: those in OF_A_GROUP and `counts` with a value for each group, and the others for each row."""
    parts, needed = defaultdict(list), 0
    for block in blocks:
        rows = len(block["line"])
        shared = {name: block.pop(name, np.zeros(rows, "i1")) for name in OF_A_GROUP}
        firsts = np.flatnonzero(_changes(*shared.values()))
        block |= {name: column[firsts] for name, column in shared.items()}
        for name, column in (block | {"counts": np.diff(firsts, append=rows).astype("i4")}).items():
            parts[name].append(column)
        needed += SORTING_BYTES[0] * rows + SORTING_BYTES[1] * len(firsts)
        if needed > available_memory():  # the system may kill a process, rather than refuse it memory
            raise MemoryError
    columns = {name: np.concatenate(parts.pop(name)) for name in list(parts)}
    return_scratch_memory()  # what parsing the blocks took
    return columns


def _events(
    turn: np.ndarray, prefill: np.ndarray, chunk: np.ndarray, step: np.ndarray, layer: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, Columns]:
    """The groups in the order of their events, and a trace's columns for those events and their tokens."""
    order = np.lexsort((prefill, step, turn))
    by_phase = (~_changes(turn[order], step[order]) & _changes(prefill[order])).any()  # each phase counts its own steps
    order = np.lexsort((step, prefill == 0, turn) if by_phase else (step, turn))
    turn, step, prefill, chunk = turn[order], step[order], prefill[order], chunk[order]
    token = np.cumsum(_changes(turn, step, prefill), dtype="i4") - 1
    chunk = np.cumsum(_changes(turn, prefill, np.where(prefill, chunk, step)), dtype="i4")

    by_event = np.lexsort((layer[order], chunk))
    order, token, chunk, prefill = order[by_event], token[by_event], chunk[by_event], prefill[by_event]
    layer, counts = layer[order], counts[order]
    firsts, new_token = np.flatnonzero(_changes(chunk, layer)), _changes(chunk, layer, token)
    picks, tokens = (np.add.reduceat(column, firsts, dtype="i4") for column in (counts, new_token))
    per_token = np.add.reduceat(counts, np.flatnonzero(new_token), dtype="i8")
    even = np.maximum.reduceat(per_token, np.cumsum(tokens) - tokens) * tokens == picks
    return order, {
        "layer": layer[firsts].astype("i2"),
        "first_token": token[firsts],
        "token_count": np.where(even, tokens, 1),
        "pick_count": picks,
        "guess_count": np.zeros(len(firsts), "i2"),
        "prefill": prefill[firsts].astype(bool),
        "tokens": np.full(token.max() + 1, -1, "i4"),
    }


def _rows_of(order: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The rows of the groups in `order`."""
    old_ends, new_ends = np.cumsum(counts, dtype="i4")[order], np.cumsum(counts[order], dtype="i4")
    rows = (old_ends - new_ends).repeat(counts[order])
    rows += np.arange(len(rows), dtype="i4")
    return rows


def _changes(*columns: np.ndarray) -> np.ndarray:
    """Where any of the columns differs from the row before."""
    changes = np.zeros(len(columns[0]), bool)
    changes[:1] = True
    for column in columns:
        changes[1:] |= column[1:] != column[:-1]
    return changes


def _runs(turn: np.ndarray, step: np.ndarray, layer: np.ndarray, prefill: np.ndarray) -> np.ndarray:
    """Each group's run, if the file holds several, one after another: a new one begins where the step falls."""
    begins = _changes(turn)
    begins[1:] |= (step[1:] < step[:-1]) & (layer[1:] <= layer[:-1]) & (prefill[1:] >= prefill[:-1])
    return np.cumsum(begins, dtype="i4")


def _are_whole(run: np.ndarray, step: np.ndarray, layer: np.ndarray, counts: np.ndarray) -> bool:
    """Whether these groups of decode make runs of whole tokens. A stray row, or rows out of order, make fragments."""
    order = np.lexsort((layer, step, run))
    run, step, layer, counts = run[order], step[order], layer[order], counts[order]
    tokens = np.flatnonzero(_changes(run, step))
    layers = np.add.reduceat(_changes(run, step, layer), tokens, dtype=np.int64)
    rows_of_run = np.add.reduceat(counts, np.flatnonzero(_changes(run)))
    whole = layers == len(np.unique(layer))
    whole[-1] |= order[tokens[-1] :].max() == len(order) - 1  # a recording may end within the file's last token
    return bool(whole.all() and rows_of_run.min() >= np.median(np.add.reduceat(counts, tokens)))


def _keys(picks: Picks, *place: np.ndarray) -> tuple[np.ndarray, int]:
    """For each row, the rank of its group's `place` times a width, plus its expert. Also that width."""
    order, width = np.lexsort(place), int(picks.expert.max(initial=0)) + 1
    ranks = np.empty(len(order), np.min_scalar_type(-width * (len(order) + 1) - 1))
    ranks[order] = np.cumsum(_changes(*(column[order] for column in place))) - 1
    keys = (ranks * width).repeat(picks.counts)
    keys += picks.expert
    return keys, width


def _are_distinct(picks: Picks, *place: np.ndarray) -> bool:
    """Whether no two rows have the same place and expert."""
    keys, _ = _keys(picks, *place)
    keys.sort()
    return not (keys[1:] == keys[:-1]).any()


def _check_prefill(path: Path, picks: Picks, *place: np.ndarray) -> None:
    """Refuse a doubled row. Where a step is a batch of tokens, repeats are no fault, and most places have some."""
    if _are_distinct(picks, *place):
        return
    keys, width = _keys(picks, *place)
    keys.sort()
    firsts = np.flatnonzero(_changes(keys // width))
    distinct = np.add.reduceat(_changes(keys), firsts, dtype="i4")
    has_repeats = distinct < np.diff(firsts, append=len(keys))
    if has_repeats.mean() < 0.5 and (distinct == distinct[0]).all():
        _refuse_repeat(path, picks, *place)


def _refuse_repeat(path: Path, picks: Picks, *place: np.ndarray) -> NoReturn:
    """Name the first line with the place and the expert of an earlier one, and that earlier one."""
    keys, _ = _keys(picks, *place)
    order = np.argsort(keys, kind="stable")
    again = order[~_changes(keys[order])].min()
    raise LagunaError(
        f"{path}, line {picks.line[again]}: it repeats the step, layer and expert of line "
        f"{picks.line[np.argmax(keys == keys[again])]}. Delete one of the two; "
        "or, if they belong to different runs, number those in a column named turn."
    )
