"""A container of random weights in a real shape, written at the speed of the disk.

Purely random weights would route each token independently, which no cache can exploit and no real model does. So all
matrices are faint noise, and the small circuit of circuit.py is planted in them. It gives every shape the routing
statistics that are reported for Laguna: they were not measured on any other model.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from laguna_lab.spec import ModelSpec
from .circuit import planted_blocks, planted_vector
from .folder_lock import lock_destinations
from .manifest import DENSE_FILE, Manifest, experts_file
from .precision import Choice, choose_precision
from .random_tiles import flips, noise, plant
from .writer import write_weights

NOISE = 0.05  # the gain of a matrix of noise


def synthesize(
    spec: ModelSpec, name: str, folders: list[Path], choice: Choice, seed: int, types: Mapping[str, str] | None = None
) -> None:
    """`types` overrides the precision of some matrices, with any format: a benchmark can so imitate a GGUF file."""
    source = {"name": f"{name} (synthetic)", "revision": None, "synthetic": True}
    manifest = Manifest(spec, {**choose_precision(spec, choice), **(types or {})}, source, files={})
    contents = {DENSE_FILE: _dense(manifest, _generator(seed, 0))}
    contents |= {experts_file(i): _experts(manifest, i, _generator(seed, 1 + i)) for i in manifest.records}
    with lock_destinations(folders):
        write_weights(folders, manifest, contents)


def _generator(*seed: int) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(seed))  # numpy's fastest


def _experts(manifest: Manifest, layer: int, random: np.random.Generator) -> Iterator[np.ndarray]:
    """Drawing every expert would be slower than the disk. Each is one shared draw, with its own bits flipped."""
    record = manifest.records[layer]
    gains = [*((each.layout, 1.0) for each in record.gate_up.sections), (record.down, NOISE)]
    shared = [(layout, noise(layout, random, gain)) for layout, gain in gains]
    for _ in range(manifest.spec.moe_layers[layer].experts):
        yield from (tiles ^ flips(layout, random) for layout, tiles in shared)
        yield np.zeros(record.nbytes - record.gate_up.nbytes - record.down.nbytes, np.uint8)


def _dense(manifest: Manifest, random: np.random.Generator) -> Iterator[np.ndarray]:
    spec = manifest.spec
    for name, (_, shape) in manifest.entries()[DENSE_FILE].items():
        layer, part = (int(name.split(".")[1]), name.split(".", 2)[2]) if "." in name else (0, name)
        if name in manifest.matrices:
            gain, sections = 1 if part in ("head", "mlp.gate_up") else NOISE, manifest.matrices[name].sections
            drawn = {section: noise(section.layout, random, gain) for section in sections}
            for row, column, block in planted_blocks(spec, layer, part, random):
                section = next(each for each in reversed(sections) if each.first_row <= row)
                plant(drawn[section], section.layout, row - section.first_row, column, block.astype(np.float32))
            yield from drawn.values()
        else:
            yield np.broadcast_to(planted_vector(spec, layer, part), shape).astype(np.float32)
