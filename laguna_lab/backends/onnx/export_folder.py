"""An export: its manifest, its files, and the container that it came from. The exporter and the backend share this."""

import hashlib
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import xxhash

from laguna_lab.errors import DamagedFile, LagunaError, reading, whole_number
from laguna_lab.experts.policy import Key
from laguna_lab.probes import Report
from laguna_lab.spec import ModelSpec
from laguna_lab.weights.container.checksums import THREADS, WeightsFile, block_checksums
from laguna_lab.weights.container.container import Container
from laguna_lab.weights.container.library import EXPORT_MANIFEST
from laguna_lab.weights.container.manifest import DENSE_FILE, Manifest, is_container, read_manifest, with_checksum
from .exportable import exportable
from .targets import ROUTED_IN_GRAPHS, Target, check_placement, find_target

FORMAT, VERSION = "laguna-lab export", 3
MODEL_FILE = "container.json"  # a copy of the container's manifest
MOVE = "move-rows"  # the graph that grows, compacts and copies KV caches
REFERENCE = "reference.safetensors"  # the numba engine's logits, for the GPU check
WHOLE_FILE = (0,)  # where the blocks of a graph's files begin: each file has one checksum
AGAIN = "Delete the export, and run laguna-export again."  # ends an error about damage


def layer_name(index: int) -> str:
    return f"layer-{index:03}"


def hot_name(index: int) -> str:
    return f"hot-{index:03}"


@dataclass(frozen=True)
class Export:
    """A folder of ONNX graphs, as its manifest describes it."""

    folder: Path
    model: Manifest  # as `exportable` gives it
    target: Target
    experts: str  # one of PLACEMENTS
    accuracy_level: int
    container_paths: list[str]  # relative to the export, so that the two can move together; and absolute
    files: dict[str, Any]  # name -> bytes, sha256 and, for graphs and their weights, the xxh3 of the whole file
    hot: tuple[Key, ...] = ()  # the experts that a `hot` export holds, sorted

    @property
    def hot_by_layer(self) -> dict[int, list[int]]:
        """The hot experts of each layer that has any."""
        return {layer: [expert for _, expert in keys] for layer, keys in groupby(self.hot, itemgetter(0))}

    @property
    def graph_names(self) -> list[str]:
        """Each has NAME.onnx, and its weights in NAME.safetensors."""
        layers = map(layer_name, range(len(self.model.spec.layers)))
        return ["embedding", *layers, *map(hot_name, self.hot_by_layer), "head"]

    @property
    def checked_files(self) -> list[str]:
        """The files that `check_graphs` verifies: the graphs, their weights, and any reference."""
        names = [f"{MOVE}.onnx", *(name + suffix for name in self.graph_names for suffix in (".onnx", ".safetensors"))]
        return names + [REFERENCE] * (REFERENCE in self.files)

    @property
    def streams(self) -> bool:
        """Do experts come from the container, through the engine's cache?"""
        return self.experts not in ROUTED_IN_GRAPHS and bool(self.model.records)

    @property
    def settings(self) -> dict[str, Any]:
        """Two exports that agree on these have the same files."""
        chosen = {"target": self.target.name, "experts": self.experts, "accuracy_level": self.accuracy_level}
        settings = {"format": FORMAT, **chosen, "identity": self.model.identity}
        if self.experts == "hot":
            by_layer = self.hot_by_layer
            settings |= {"hot": [by_layer.get(index, []) for index in range(len(self.model.spec.layers))]}
        return settings

    def to_json(self) -> str:
        files = dict(sorted(self.files.items()))
        fields = {"format": FORMAT, "version": VERSION, **self.settings, "container": self.container_paths}
        return json.dumps(with_checksum(fields | {"files": files}), indent=1) + "\n"

    @classmethod
    def read(cls, folder: Path) -> "Export":
        path = folder / EXPORT_MANIFEST
        fields = read_manifest(path, FORMAT, VERSION, AGAIN, lambda each: each["version"] >= 3)
        model = Manifest.read(folder, MODEL_FILE, AGAIN)
        try:
            target = find_target(fields["target"])
            model = exportable(model, target)
            experts, paths = check_placement(target, fields["experts"]), fields["container"]
            if not isinstance(paths, list) or not all(isinstance(p, str) and "\0" not in p for p in paths):
                raise LagunaError("container is not a list of folders")
            if fields["identity"] != model.identity:
                raise LagunaError(f"{MODEL_FILE} is that of another model")
            files = {name: {**each, "sha256": each["sha256"]} for name, each in fields["files"].items()}
            hot = _read_hot(fields["hot"], model.spec) if experts == "hot" else ()
            return cls(folder, model, target, experts, fields["accuracy_level"], paths, files, hot)
        except (LagunaError, KeyError, TypeError, AttributeError, ValueError) as error:
            raise LagunaError(f"{path} is damaged ({error}). {AGAIN}") from error

    def graph_checksums(self, report: Report | None = None) -> dict[str, list[str]]:
        """Each file's XXH3. Before version 3, they are computed once, by reading all of the files."""
        for name in (names := self.checked_files):
            if name not in self.files or not os.path.isfile(self.folder / name):
                raise LagunaError(f"{self.folder / name} is missing: the export is not whole. {AGAIN}")
        files = {name: WeightsFile([self.folder / name], self.files[name], WHOLE_FILE) for name in names}
        with reading(self.folder):
            return block_checksums(files, AGAIN, report)

    def check_graphs(self) -> int:
        """Verify all graphs and weights up front, since onnxruntime reads them itself. Returns the number of files."""
        checksums = self.graph_checksums()

        def check(name: str) -> None:
            with (path := self.folder / name).open("rb") as file:  # the page cache then serves onnxruntime
                if [hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()] != checksums[name]:
                    raise DamagedFile(path, AGAIN)

        with reading(self.folder), ThreadPoolExecutor(THREADS) as pool:
            return len(list(pool.map(check, checksums)))

    def container(self, drives: Sequence[Path] = ()) -> Container:
        """The container that was exported: where it was, or among `drives`."""
        places = [*drives, *(Path(os.path.normpath(self.folder.resolve() / path)) for path in self.container_paths)]
        found = [place for place in places if is_container(place) and (place / DENSE_FILE).exists()]
        for place in found:
            ours, theirs = self.model, Manifest.read(place).without_mtp()
            if (theirs.identity, theirs.spec, theirs.precision) == (ours.identity, ours.spec, ours.precision):
                return Container(place, drives)
        if found:
            raise LagunaError(f"{self.folder} is stale: {found[0]} is not the model that was exported. {AGAIN}")
        last = f"It is no longer in {places[-1]}. " if self.container_paths else ""
        raise LagunaError(f"{self.folder} needs the container of {self.model.name}. {last}Give its folder as --drive.")


def _read_hot(by_layer: Any, spec: ModelSpec) -> tuple[Key, ...]:
    keys = []
    for index, (layer, experts) in enumerate(zip(spec.layers, by_layer, strict=True)):
        last = layer.moe.experts - 1 if layer.moe else -1
        keys += [(index, whole_number("a hot expert", expert, 0, last)) for expert in experts]
    if keys != sorted(set(keys)):
        raise LagunaError("the hot experts are not in order")
    return tuple(keys)
