"""Checks the arguments of `Trace.from_arrays`, and hands its picks to trace_rows.py, as the CSV reader does.

T is the number of tokens, L of layers with experts, and K of picks for one token in one layer.
"""

import itertools
import reprlib
from collections.abc import KeysView, Mapping
from typing import Any

import numpy as np

from laguna_lab.errors import LagunaError, whole_number
from laguna_lab.system.available import available_memory
from .trace import COLUMNS, MAX_BYTES, MAX_EXPERT_BYTES, MAX_EXPERTS, MAX_KEYS, MAX_LAYERS, MAX_WEIGHT, Trace
from .trace_rows import BYTES_PER_GROUP, BYTES_PER_ROW, Columns, sort_into_events

AXES = "[tokens, layers, top-k]"
SWAP = "If the layers come first, pass chosen.swapaxes(0, 1), and the weights likewise."
PLAUSIBLE_LAYERS = 128  # a longer second axis, if it is also longer than the first, is taken for the tokens
BLOCK_PICKS = 1 << 18  # of decode, sorted into events at a time
EVENT_COLUMNS = "layer", "first_token", "token_count", "pick_count", "guess_count", "prefill"


def arrays_to_trace(
    chosen: Any,
    weights: Any,
    sizes: Any,
    num_experts: int | None,
    layers: Any,
    token_ids: Any,
    prompt_tokens: int,
    texts: Mapping[int, str] | None,
    topics: Mapping[int, str] | None,
    name: str,
) -> Trace:
    chosen = _to_numpy("chosen", chosen)
    if chosen.ndim != 3 or not chosen.size:
        raise LagunaError(f"chosen must have the shape {AXES}, with at least one of each, not {list(chosen.shape)}.")
    layers, tokens = _layer_numbers(layers, chosen), len(chosen)
    if token_ids is not None:
        token_ids = _along_axis("token_ids", token_ids, chosen, 0, 0, np.iinfo("i4").max)
    prompt_tokens = whole_number(f"prompt_tokens, of the {tokens:,} in chosen {AXES},", prompt_tokens, 0, tokens)
    _check_size(chosen, weights is not None, prompt_tokens)

    most_experts = min(MAX_EXPERTS, MAX_KEYS // (layers[-1] + 1))
    if num_experts is not None:
        num_experts = whole_number("num_experts", num_experts, 1, most_experts)
    _check_whole_numbers("chosen", chosen, 0, (num_experts or most_experts) - 1)
    shape = layers[-1] + 1, num_experts or int(chosen.max()) + 1
    weights = None if weights is None else _checked_weights(weights, chosen)
    sizes = {} if sizes is None else _sizes_by_layer(sizes, layers, chosen)
    topics, texts = _labels("topics", topics, "token's index", tokens - 1), _labels("texts", texts, "token id", None)

    # The prompt is one chunk, so it is one block.
    edges = sorted({0, *range(prompt_tokens, tokens, max(BLOCK_PICKS // chosen[0].size, 1)), tokens})
    blocks = [_events(chosen, weights, layers, *span, span[0] < prompt_tokens) for span in itertools.pairwise(edges)]
    columns = {column: np.concatenate([block.pop(column) for block in blocks]) for column in list(blocks[0])}
    if token_ids is not None:
        columns["tokens"][:] = token_ids
    return Trace(str(name), shape, columns, sizes, topics=topics, texts=texts, live={"imported": True})


def _events(
    chosen: np.ndarray, weights: np.ndarray | None, layers: list[int], first: int, end: int, prefill: bool
) -> Columns:
    """A trace's columns for the tokens from `first` to `end`. The K picks of one token and layer are a group."""
    experts, groups = chosen[first:end].astype("i2", order="C"), (end - first) * len(layers)
    ordered = np.sort(experts)
    if (repeats := ordered[..., 1:] == ordered[..., :-1]).any():
        token, layer, rank = np.unravel_index(repeats.argmax(), repeats.shape)
        raise LagunaError(
            f"chosen[{first + token}, {layer}] has expert {ordered[token, layer, rank]} twice, but a router picks an "
            f"expert once. The axes must be {AXES}; these are {list(chosen.shape)}."
        )
    rows = {
        "turn": np.zeros(groups, "i1"),
        "phase": np.full(groups, prefill, "i1"),
        "chunk": np.zeros(groups, "i1"),
        "step": np.arange(end - first, dtype="i4").repeat(len(layers)),
        "layer": np.tile(np.array(layers, "i2"), end - first),
        "counts": np.full(groups, chosen.shape[2], "i4"),
        "expert": experts.ravel(),
    }
    if weights is not None:
        rows["weight"] = weights[first:end].astype("f2").ravel()
    events = sort_into_events(rows)
    events["first_token"] += first
    return events


def _to_numpy(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(_without_tensors(value))
    except ValueError as error:
        raise LagunaError(f"{name} is ragged: its lists or arrays differ in length.") from error
    if array.dtype.name == "bfloat16":
        return array.astype("f4")
    if array.dtype.kind not in "iuf":
        raise LagunaError(f"{name} must be an array of numbers, not {reprlib.repr(value)}.")
    return array


def _without_tensors(value: Any) -> Any:
    """numpy cannot read a torch tensor that is bfloat16, needs a gradient or is on a GPU, even from within a list."""
    if hasattr(value, "detach"):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    first = value = list(value) if isinstance(value, KeysView) else value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return [_without_tensors(each) for each in value] if hasattr(first, "detach") else value


def _check_whole_numbers(name: str, array: np.ndarray, low: int, high: int) -> None:
    if array.dtype.kind == "f":
        raise LagunaError(f"{name} must hold integers, not {array.dtype}.")
    _check_range(name, array, low, high)


def _check_range(name: str, array: np.ndarray, low: int, high: int) -> None:
    for extreme, find in ((array.min(), array.argmin), (array.max(), array.argmax)):
        if not low <= extreme.item() <= high:  # a NaN is both extremes, and is in no range
            place = ", ".join(map(str, np.unravel_index(find(), array.shape)))
            raise LagunaError(f"{name}[{place}] is {extreme}, but must be from {low:,} to {high:,}.")


def _along_axis(name: str, value: Any, chosen: np.ndarray, axis: int, low: int, high: int) -> np.ndarray:
    """A whole number for each token (axis 0), or for each layer (axis 1)."""
    array = _to_numpy(name, value)
    if array.shape != (chosen.shape[axis],):
        raise LagunaError(
            f"{name} has the shape {list(array.shape)}, but needs [{chosen.shape[axis]}], since chosen is {AXES} = "
            f"{list(chosen.shape)}." + (f" {SWAP}" if array.shape == (chosen.shape[1 - axis],) else "")
        )
    _check_whole_numbers(name, array, low, high)
    return array


def _layer_numbers(layers: Any, chosen: np.ndarray) -> list[int]:
    tokens, count, _ = chosen.shape
    if layers is not None:
        numbers = _along_axis("layers", layers, chosen, 1, 0, MAX_LAYERS - 1).tolist()
        if numbers != sorted(set(numbers)):
            raise LagunaError(f"layers must be in increasing order, with no repeat, not {reprlib.repr(numbers)}.")
        return numbers
    fault = f"chosen is read as {AXES}, so it has {tokens:,} tokens of {count:,} layers"
    if count > MAX_LAYERS:
        raise LagunaError(f"{fault}; the limit is {MAX_LAYERS:,} layers. {SWAP}")
    if count > max(tokens, PLAUSIBLE_LAYERS):
        raise LagunaError(f"{fault}. {SWAP} If the model is that deep, pass layers=range({count}).")
    return list(range(count))


def _check_size(chosen: np.ndarray, has_weights: bool, prompt_tokens: int) -> None:
    """Refuse a trace that could not be read from its file, or that does not fit in memory."""

    def row_bytes(*columns: str) -> int:
        return sum(np.dtype(COLUMNS[column][0]).itemsize for column in columns)

    tokens, layers, top_k = chosen.shape
    events = layers * (tokens - prompt_tokens + (prompt_tokens > 0))
    nbytes = events * row_bytes(*EVENT_COLUMNS) + tokens * row_bytes("tokens")
    nbytes += chosen.size * row_bytes("experts", *["weights"] * has_weights)
    about = f"A trace of {tokens:,} tokens and {layers} layers"
    if nbytes > MAX_BYTES:
        raise LagunaError(f"{about} takes {nbytes:,} bytes, over the limit of {MAX_BYTES >> 30} GiB. Split the tokens.")
    if 2 * nbytes + prompt_tokens * layers * (BYTES_PER_GROUP + top_k * BYTES_PER_ROW) > available_memory():
        raise LagunaError(f"{about} needs more memory than is available. Free some memory, or split the tokens.")


def _checked_weights(weights: Any, chosen: np.ndarray) -> np.ndarray:
    weights = _to_numpy("weights", weights)
    if weights.shape != chosen.shape:
        raise LagunaError(
            f"weights has the shape {list(weights.shape)}, and chosen {list(chosen.shape)}. Both must be {AXES}."
        )
    _check_range("weights", weights, -MAX_WEIGHT, MAX_WEIGHT)
    return weights


def _sizes_by_layer(sizes: Any, layers: list[int], chosen: np.ndarray) -> dict[int, int]:
    if isinstance(sizes, Mapping):
        if missing := [layer for layer in layers if layer not in sizes]:
            raise LagunaError(f"sizes has no entry for layer {missing[0]}.")
        sizes = [sizes[layer] for layer in layers]
    elif isinstance(sizes, str) or not _to_numpy("sizes", sizes).ndim:
        return dict.fromkeys(layers, whole_number("sizes, in bytes,", sizes, 1, MAX_EXPERT_BYTES))
    return dict(zip(layers, _along_axis("sizes", sizes, chosen, 1, 1, MAX_EXPERT_BYTES).tolist(), strict=True))


def _labels(name: str, labels: Mapping[int, str] | None, key_name: str, highest: int | None) -> dict[int, str]:
    if labels is not None and not isinstance(labels, Mapping):
        raise LagunaError(f"{name} must be a dict from a {key_name} to text, not {reprlib.repr(labels)}.")
    return {whole_number(f"A {key_name} in {name}", key, 0, highest): str(text) for key, text in (labels or {}).items()}
