"""The manifest, and the files and tensors that follow from it. The writer and the reader both go by this."""

import json
import reprlib
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..checkpoints.files import read_json
from ..errors import LagunaError
from ..kernels.tiles import BITS, Layout, round_up
from ..spec import ModelSpec

FORMAT, VERSION = "laguna-lab container", 1
MANIFEST, DENSE_FILE = "manifest.json", "dense.safetensors"
UNFINISHED = ".converting"  # marks a folder whose files a conversion has begun to write
PAGE = 4096  # expert records start and end on a page, as direct I/O needs

Entries = dict[str, tuple[str, tuple[int, ...]]]  # a file's tensors, in order: name -> safetensors dtype, shape


def experts_file(layer: int) -> str:
    return f"experts-{layer:03}.safetensors"


def check_precision(name: str, precision: object) -> str:
    if not isinstance(precision, str) or precision not in BITS:
        raise LagunaError(f"The precision of {name} must be one of {', '.join(BITS)}, not {reprlib.repr(precision)}.")
    return precision


@dataclass(frozen=True)
class Record:
    """One routed expert: the tiles of gate_up, then those of down, then zeros up to a whole page."""

    gate_up: Layout
    down: Layout

    @cached_property
    def nbytes(self) -> int:
        return round_up(self.gate_up.nbytes + self.down.nbytes, PAGE)


@dataclass(frozen=True)
class Manifest:
    spec: ModelSpec
    precision: dict[str, str]  # of each matrix; a layer's experts share layers.L.experts.{gate_up,down}
    source: dict[str, Any]  # name and revision
    files: dict[str, Any]  # name -> bytes and sha256

    @cached_property
    def matrices(self) -> dict[str, Layout]:
        return {name: self._layout(name, shape) for name, shape in self.spec.dense_shapes() if len(shape) == 2}

    @cached_property
    def records(self) -> dict[int, Record]:
        records = {}
        for layer in self.spec.moe_layers:
            shapes = self.spec.expert_shapes(layer).items()
            records[layer] = Record(*(self._layout(f"layers.{layer}.experts.{name}", shape) for name, shape in shapes))
        return records

    def _layout(self, name: str, shape: tuple[int, ...]) -> Layout:
        return Layout(shape[0], shape[1], check_precision(name, self.precision.get(name)))

    @property
    def exact(self) -> bool:
        """With no weight rounded, the KV cache is not rounded either."""
        return all(precision == "f32" for precision in self.precision.values())

    def entries(self) -> dict[str, Entries]:
        """Each weights file's tensors."""
        # Matrices first: their sizes are multiples of 32 bytes, so they stay aligned.
        dense: Entries = {name: ("U8", layout.shape) for name, layout in self.matrices.items()}
        dense |= {name: ("F32", shape) for name, shape in self.spec.dense_shapes() if len(shape) == 1}
        files = {DENSE_FILE: dense}
        for layer, moe in self.spec.moe_layers.items():
            files[experts_file(layer)] = {"experts": ("U8", (moe.experts, self.records[layer].nbytes))}
        return files

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1) + "\n"

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        fields = read_json(path)
        if fields.get("format") != FORMAT:
            raise LagunaError(f"{path} is not the manifest of a laguna-lab container.")
        if fields.get("version") != VERSION:
            found = reprlib.repr(fields.get("version"))
            raise LagunaError(f"{path} has format version {found}; this release reads {VERSION}. Upgrade laguna-lab.")
        try:
            spec = ModelSpec.from_dict(fields["spec"])
            manifest = cls(spec, {**fields["precision"]}, {**fields["source"]}, {**fields["files"]})
            manifest.entries()  # checks every precision
        except (LagunaError, KeyError, TypeError) as error:
            raise LagunaError(f"{path} is damaged ({error}). Convert the model again.") from error
        return manifest


def is_container(folder: Path) -> bool:
    """Other tools write a manifest.json too; ours never stands without the dense weights or beside a checkpoint."""
    return (folder / MANIFEST).is_file() and ((folder / DENSE_FILE).exists() or not any(folder.glob("model*")))
