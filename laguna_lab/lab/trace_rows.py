"""Sorts picks into events, whether they are the rows of a CSV trace or come from arrays. Refuses repeated rows.

Neighbouring rows usually differ only in their expert. Such a *group* of rows keeps its shared columns once, and groups
are sorted in place of rows, which keeps a long trace's memory small.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.system.available import available_memory
from laguna_lab.system.memory import return_scratch_memory
from .trace import MAX_KEYS, MAX_LAYERS, Trace

log = logging.getLogger(__name__)

GROUP_COLUMNS = "turn", "phase", "chunk", "step", "layer"  # the same in all rows of a group
BYTES_PER_ROW, BYTES_PER_GROUP = 12, 100  # of working memory

Columns = dict[str, np.ndarray]


class ExpertSizes:
    """Gathers an expert's bytes, by layer, from the column `expert_bytes`. 0 is unknown, and -1 not a number."""

    def __init__(self) -> None:
        self.least, self.most = np.full(MAX_LAYERS, np.iinfo("i8").max), np.zeros(MAX_LAYERS, "i8")

    def take_from(self, blocks: Iterable[Columns]) -> Iterator[Columns]:
        """The blocks without that column, which is not kept for each row."""
        for block in blocks:
            if (sizes := block.pop("expert_bytes", None)) is not None:
                layers, sizes = block["layer"][sizes != 0], sizes[sizes != 0].astype("i8")
                np.minimum.at(self.least, layers, sizes)
                np.maximum.at(self.most, layers, sizes)
            yield block

    def by_layer(self, layers: list[int], path: Path) -> dict[int, int]:
        """Empty unless each layer has one size. That is no error, since most replays need no sizes."""
        if not self.most.any() and self.least.min() > 0:  # the file has none
            return {}
        for layer in layers:
            least, most = self.least[layer], self.most[layer]
            if least != most:
                fault = f"sizes from {least:,} to {most:,}" if most else "no size"
                fault = "a cell that is not a whole number" if least < 0 else fault
                log.warning("%s: the column expert_bytes is ignored, since layer %d has %s.", path, layer, fault)
                return {}
        return {layer: int(self.most[layer]) for layer in layers}


def rows_to_trace(blocks: Iterable[Columns], path: Path) -> Trace:
    """Rows may be in any order. A decode step is one token, and consecutive prefill steps are one chunk.

    Each block has the file's columns for some rows, and each row's `line` in the file.
    """
    sizes = ExpertSizes()
    columns = _grouped(sizes.take_from(blocks))
    turn, prefill, chunk, step, layer = (columns[name] for name in GROUP_COLUMNS)  # [groups]
    counts, expert, decode = columns["counts"], columns["expert"], prefill == 0
    shape = int(layer.max()) + 1, int(expert.max()) + 1
    if shape[0] * shape[1] > MAX_KEYS:
        raise LagunaError(f"{path} has {shape[0]} layers of {shape[1]} experts; the limit is {MAX_KEYS:,} in all.")

    if _has_repeats(_row_keys(columns, decode, turn)):  # a doubled row, or several runs that each count from 0
        runs = _runs(turn, step, layer, prefill)
        if _has_repeats(_row_keys(columns, decode, runs)):
            _refuse_repeat(path, columns, decode, runs)
        if not _are_whole(runs[decode], step[decode], layer[decode], counts[decode]):
            _refuse_repeat(path, columns, decode, turn)
        columns["turn"] = turn = runs
    checked = ~decode
    if "weight" in columns:  # a pick of weight 0 may be padding, which repeats an expert on purpose
        checked &= np.logical_and.reduceat(columns["weight"] != 0, np.cumsum(counts) - counts)
    if _has_doubled_prefill_row(_row_keys(columns, checked, turn, chunk), shape[1]):
        _refuse_repeat(path, columns, checked, turn, chunk)
    del columns["line"]
    known_sizes = sizes.by_layer(np.unique(layer).tolist(), path)
    return Trace(path.name, shape, sort_into_events(columns), known_sizes, live={"imported": True})


def sort_into_events(columns: Columns) -> Columns:
    """A trace's columns, from each group's GROUP_COLUMNS and `counts`, and each row's `expert` and any `weight`."""
    turn, prefill, chunk, step, layer = (columns[name] for name in GROUP_COLUMNS)
    order, events = _events(turn, prefill, chunk, step, layer, columns["counts"])
    rows = _rows_of(order, columns["counts"])
    events["experts"] = columns["expert"][rows].astype("i2", copy=False)
    if "weight" in columns:
        events["weights"] = columns["weight"][rows]
    return events


def _grouped(blocks: Iterable[Columns]) -> Columns:
    """Whole columns: GROUP_COLUMNS and the `counts` of rows have a value per group, and the others one per row."""
    parts, needed = defaultdict(list), 0
    for block in blocks:
        rows = len(block["line"])
        shared = {name: block.pop(name, np.zeros(rows, "i1")) for name in GROUP_COLUMNS}
        firsts = np.flatnonzero(_changes(*shared.values()))
        block |= {name: column[firsts] for name, column in shared.items()}
        for name, column in (block | {"counts": np.diff(firsts, append=rows).astype("i4")}).items():
            parts[name].append(column)
        needed += BYTES_PER_ROW * rows + BYTES_PER_GROUP * len(firsts)
        if needed > available_memory():  # the system may kill a process, rather than refuse it memory
            raise MemoryError
    columns = {name: np.concatenate(parts.pop(name)) for name in list(parts)}
    return_scratch_memory()  # left over from parsing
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
    """A mask of the rows in which any column differs from the row before."""
    changes = np.zeros(len(columns[0]), bool)
    changes[:1] = True
    for column in columns:
        changes[1:] |= column[1:] != column[:-1]
    return changes


def _runs(turn: np.ndarray, step: np.ndarray, layer: np.ndarray, prefill: np.ndarray) -> np.ndarray:
    """Each group's run number, for a file of several runs in a row. A new run begins where the step falls."""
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


def _row_keys(columns: Columns, groups: np.ndarray, *more: np.ndarray) -> np.ndarray:
    """A number for each row of the `groups` in this mask. Rows with the same step, layer, `more` and expert share one.

    It is the rank of the row's (step, layer, *more), times the number of experts, plus the row's expert.
    """
    position = [column[groups] for column in (columns["step"], columns["layer"], *more)]
    order, experts = np.lexsort(position), int(columns["expert"].max()) + 1
    ranks = np.empty(len(order), np.min_scalar_type(-experts * (len(order) + 1) - 1))
    ranks[order] = np.cumsum(_changes(*(column[order] for column in position))) - 1
    keys = (ranks * experts).repeat(columns["counts"][groups])
    keys += columns["expert"][groups.repeat(columns["counts"])]
    return keys


def _has_repeats(keys: np.ndarray) -> bool:
    """This sorts `keys` in place."""
    keys.sort()
    return not _changes(keys).all()


def _has_doubled_prefill_row(keys: np.ndarray, experts: int) -> bool:
    """Where a step is a batch of tokens, repeats are no mistake, and most steps have some."""
    if not _has_repeats(keys):
        return False
    firsts = np.flatnonzero(_changes(keys // experts))
    distinct = np.add.reduceat(_changes(keys), firsts, dtype="i4")
    return bool((distinct < np.diff(firsts, append=len(keys))).mean() < 0.5 and (distinct == distinct[0]).all())


def _refuse_repeat(path: Path, columns: Columns, groups: np.ndarray, *more: np.ndarray) -> NoReturn:
    """Name the first line that repeats an earlier line, and that earlier line."""
    keys, lines = _row_keys(columns, groups, *more), columns["line"][groups.repeat(columns["counts"])]
    order = np.argsort(keys, kind="stable")
    again = order[~_changes(keys[order])].min()
    raise LagunaError(
        f"{path}, line {lines[again]}: it repeats the step, layer and expert of line "
        f"{lines[np.argmax(keys == keys[again])]}. Delete one of the two; "
        "or, if they belong to different runs, number those in a column named turn."
    )
