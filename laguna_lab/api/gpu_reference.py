"""What the GPU check compares with: the numba engine's logits on a fixed text, and how far rounding moves them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from laguna_lab.backends.onnx.export_folder import AGAIN
from laguna_lab.engine.sequence import Sequence
from laguna_lab.engine.settings import Settings
from laguna_lab.errors import LagunaError
from laguna_lab.probes import Report, Where
from laguna_lab.spec import ModelSpec
from laguna_lab.text.tokenizer import Tokenizer
from laguna_lab.weights.checkpoints.safetensors_file import read_header
from laguna_lab.weights.checkpoints.tensors import read_rows
from laguna_lab.weights.container.container import Container
from laguna_lab.weights.container.manifest import weights_bytes
from laguna_lab.weights.container.progress import progress_bars
from laguna_lab.weights.container.writer import safetensors_header
from .model import Model
from .self_check import small_model
from .text_files import verified_text_folder

TOP = 64  # the likeliest tokens of a position, whose logits are compared
PASSAGE = 32  # positions that are judged together
SHORTEST, LONGEST, PAST_WINDOW = 384, 1024, 256  # the text's tokens; and how many of them follow the first window
NOISE_TOKENS = 256  # of the second prefill, which measures the noise
_TYPES = {"ids": "I32", "top_ids": "I32", "top_logits": "F32", "noise": "F32"}
_NUMPY_TYPES = {"I32": np.int32, "F32": np.float32}

# The text is Python, which nano knows too. The opening is repeated, and its names and numbers can only be copied from
# some 230 tokens before. The ending is new, so the decoded tokens depend on those just before them.
OPENING = '''\
"""Stock of the orchard at Wexcombe. Marta counts the crates on Tuesdays, and Oskar drives them to the harbour."""

PRICES = {"quince": 417, "medlar": 93, "damson": 2608, "greengage": 55, "sloe": 7140}


class Crate:
    def __init__(self, fruit, weight, picker):
        self.fruit = fruit
        self.weight = weight
        self.picker = picker

    def value(self):
        return PRICES[self.fruit] * self.weight


def heaviest_by_picker(crates):
    """A late frost took half of the blossom in April, so every crate is weighed twice before it leaves the barn."""
    best = {}
    for crate in crates:
        if crate.picker not in best or crate.weight > best[crate.picker].weight:
            best[crate.picker] = crate
    return best


'''
ENDING = """
def write_invoice(path, crates, customer):
    total = sum(crate.value() for crate in crates)
    with open(path, "w") as file:
        for number, crate in enumerate(sorted(crates, key=len), start=1):
            print(number, crate.fruit, file=file)
    if total < 0:
        raise ValueError("the ship cannot sail until the bill is paid")
"""


@dataclass(frozen=True)
class Reference:
    """The numba engine's result. An export stores it, so that the check needs no container."""

    ids: np.ndarray  # [T]
    top_ids: np.ndarray  # [T, TOP]: the likeliest tokens after each of `ids`
    top_logits: np.ndarray  # [T, TOP]
    noise: np.ndarray  # [NOISE_TOKENS]: the engine's `errors` against itself, with rounding added to its embeddings

    def errors(self, start: int, logits: np.ndarray) -> np.ndarray:
        """For logits [rows, V] from position `start`: the distance from the engine's, as a share of their spread.

        So flat logits have an error of 1, whatever the model. A row that is not finite has an infinite one.
        """
        rows = slice(start, start + len(logits))
        expected = self.top_logits[rows].astype(np.float64)
        with np.errstate(all="ignore"):
            errors = (np.take_along_axis(logits, self.top_ids[rows], 1) - expected).std(axis=1) / expected.std(axis=1)
        return np.where(np.isfinite(logits).all(axis=1) & np.isfinite(errors), errors, np.inf)

    def file_pieces(self) -> Iterator[Any]:
        """A safetensors file."""
        entries = {name: (kind, getattr(self, name).shape) for name, kind in _TYPES.items()}
        yield safetensors_header(entries, "laguna_lab_export")
        yield from (getattr(self, name).astype(_NUMPY_TYPES[kind]).tobytes() for name, kind in _TYPES.items())

    @classmethod
    def read(cls, path: Path, vocab_size: int) -> "Reference":
        tensors = read_header(path)
        if {name: each.dtype for name, each in tensors.items() if each.shape and each.nbytes} == _TYPES:
            arrays = (read_rows(t := tensors[name]).view(_NUMPY_TYPES[t.dtype]).reshape(t.shape) for name in _TYPES)
            ids, top_ids, top_logits, noise = arrays
            shapes_agree = top_ids.shape == top_logits.shape == (len(ids), top_ids.shape[-1])
            in_range = all(0 <= each.min() <= each.max() < vocab_size for each in (ids, top_ids))
            if ids.ndim == noise.ndim == 1 and shapes_agree and in_range:
                return cls(ids, top_ids, top_logits, noise)
        raise LagunaError(f"{path} is damaged: its tensors do not fit this model. {AGAIN}")


def worst_median(errors: np.ndarray) -> float:
    """The highest of the passages' median errors.

    A median, since a near tie in a router sends a few tokens far off on any device. By passage, since a wrong mask
    spoils only some positions. But no position may be infinite.
    """
    passages = np.array_split(errors, max(len(errors) // PASSAGE, 1))
    return float(max(map(np.median, passages))) if np.isfinite(errors).all() else np.inf


def text_length(spec: ModelSpec) -> int:
    """Long enough to pass every sliding window, but for one that would make the check slow."""
    lengths = ((each.window or 0) + PAST_WINDOW for each in spec.attentions)
    return min(max([SHORTEST, *(length for length in lengths if length <= LONGEST)]), spec.max_positions)


def compute_reference(
    container: Container, ram: str | int | None, threads: int | None, report: Report | None = None
) -> Reference:
    """Two prefills on the numba engine, each of which reads an expert at most once, if `ram` holds its chunk."""
    manifest, ids = container.manifest, _text_ids(container)
    shape, size = (len(ids), min(TOP, manifest.spec.vocab_size)), weights_bytes(manifest)
    top_ids, top_logits, noise = np.empty(shape, np.int32), np.empty(shape, np.float32), np.empty_like(ids, np.float32)
    reference, random = Reference(ids, top_ids, top_logits, noise[:NOISE_TOKENS]), np.random.default_rng(0)

    def keep(position: int, logits: np.ndarray) -> None:
        top_ids[position] = np.sort(np.argpartition(logits, -shape[1])[-shape[1] :])
        top_logits[position] = logits[top_ids[position]]

    def compare(position: int, logits: np.ndarray) -> None:
        noise[position] = reference.errors(position, logits[None])[0]

    def like_bfloat16(value: np.ndarray, where: Where) -> np.ndarray:
        # This much is enough to change the engine's own rounding of activations, and near ties, in every layer.
        return value * (1 + 2**-9 * random.standard_normal(value.shape, np.float32))

    with small_model(container, len(ids), ram, threads) as model, progress_bars(report) as show:
        _prefill(model, ids, keep, lambda share: show("Running on the CPU", int(size * share), 2 * size))
        with model.probes.hooked(["embedding"], like_bfloat16):
            again = ids[:NOISE_TOKENS]
            _prefill(model, again, compare, lambda share: show("Running on the CPU", int(size * (1 + share)), 2 * size))
    return reference


def _prefill(
    model: Model, ids: np.ndarray, on_logits: Callable[[int, np.ndarray], None], show: Callable[[float], None]
) -> None:
    sequence = Sequence(ids.tolist(), Settings(max_tokens=1), model.context, on_logits=on_logits)
    list(model.read(sequence, lambda done: show(done / len(ids))))
    show(1)


def _text_ids(container: Container) -> np.ndarray:
    """A model with no tokenizer gets the text's bytes."""
    manifest, length = container.manifest, text_length(container.manifest.spec)
    start, opening, ending = list[int](), list(OPENING.encode()), list(ENDING.encode())
    if "tokenizer.json" in manifest.files:
        folder = verified_text_folder(container.folder, manifest, container.folders[1:], template_given=True)
        tokenizer = Tokenizer(folder / "tokenizer.json")
        start, opening, ending = tokenizer.with_start([]), tokenizer.encode(OPENING), tokenizer.encode(ENDING)
    ending = ending[-min(3 * PASSAGE, length // 4) :]
    ids = [*start, *np.resize(opening, length)][: length - len(ending)] + ending
    return np.array(ids, np.int32) % manifest.spec.vocab_size
