"""A container of random weights in a real shape, written at the speed of the disk.

Purely random weights would route each token independently, which no cache can exploit and no real model does. So all
matrices are faint noise, and a small circuit is planted in them. It uses these parts of the residual stream:

    CONSTANT  ones. Queries and keys come from these alone, so rope makes attention fade with distance
    TOKEN     random for each token
    SOURCE    random for each token too. Attention averages it over the recent tokens, into:
    TOPIC     written by layer 0, so it drifts slowly
    OWN       the same, written by each later layer for its own router. Lookahead cannot see it yet

A router's logit is a random mix of these, in the shares below, which were fitted to the statistics reported for Laguna.
"""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from ..spec import AttentionSpec, ModelSpec
from .folder_lock import lock_destinations
from .manifest import DENSE_FILE, Manifest, experts_file
from .precision import Choice, choose_precision
from .random_tiles import flips, noise, plant
from .writer import write_weights

CONSTANT, TOKEN, SOURCE, TOPIC = slice(0, 32), slice(32, 160), slice(160, 288), slice(288, 416)
SHARES = {"constant": 0.17, "token": 0.30, "topic": 0.43, "own": 0.10}  # of the variance of a router's logits
FADE = 2.0  # attention falls with about this power of the distance,
SPAN = 7.0  # beyond so many tokens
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


def _own(layer: int) -> slice:
    return slice(TOPIC.stop + 32 * (layer - 1), TOPIC.stop + 32 * layer) if layer else TOPIC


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
            for row, column, block in _circuit(spec, layer, part, random):
                section = next(each for each in reversed(sections) if each.first_row <= row)
                plant(drawn[section], section.layout, row - section.first_row, column, block.astype(np.float32))
            yield from drawn.values()
        else:
            yield np.broadcast_to(_vector(spec, layer, part), shape).astype(np.float32)


def _circuit(
    spec: ModelSpec, layer: int, part: str, random: np.random.Generator
) -> Iterator[tuple[int, int, np.ndarray]]:
    """The blocks to plant in one matrix, each with its first row and column. They are made of whole tiles."""
    attention, own = spec.layers[layer].attention, _own(layer)
    width, head_dim = own.stop - own.start, attention.head_dim
    if part == "embedding":
        yield 0, CONSTANT.start, np.ones((spec.vocab_size, CONSTANT.stop))
        yield 0, TOKEN.start, random.standard_normal((spec.vocab_size, SOURCE.stop - TOKEN.start), np.float32)
    elif part == "attention.qkv":  # the first head's query, key and value
        for row in (0, attention.heads * head_dim):
            yield row, CONSTANT.start, np.full((head_dim, CONSTANT.stop), 1 / CONSTANT.stop)
        mixing = np.linalg.qr(random.standard_normal((128, 128)))[0]
        yield (attention.heads + attention.kv_heads) * head_dim, SOURCE.start, mixing
    elif part == "attention.out":  # makes up for the averaging, and for the gate, which is softplus(0)
        yield own.start, 0, np.eye(width) / np.linalg.norm(_attention_weights(attention)) / math.log(2)
    elif part == "router":
        for share, columns in zip(SHARES.values(), (CONSTANT, TOKEN, TOPIC, own), strict=True):
            count = columns.stop - columns.start
            rows = random.standard_normal((spec.moe_layers[layer].experts, count))
            yield 0, columns.start, rows * math.sqrt(share) / np.linalg.norm(rows, axis=1, keepdims=True)


def _vector(spec: ModelSpec, layer: int, part: str) -> np.ndarray | float:
    if part in ("attention_norm", "mlp_norm"):  # undo the norm: all that has been written so far has a variance of 1
        written = _own(layer).stop if part == "mlp_norm" else _own(layer).start
        return math.sqrt(written / spec.hidden_size)
    if part in ("attention.q_norm", "attention.k_norm"):
        attention = spec.layers[layer].attention
        each = np.sqrt(_pair_strengths(attention)[1] / 2 / attention.scale) / attention.rope.attention_factor
        return np.pad(np.tile(each, 2), (0, attention.head_dim - 2 * len(each)))
    return 0.0 if part == "router.selection_bias" else 1.0


def _pair_strengths(attention: AttentionSpec) -> tuple[np.ndarray, np.ndarray]:
    """Each rope pair's frequency, and its weight in a score. Evenly spread, they add up to -FADE * log(distance)."""
    pairs, theta = attention.rope.dims // 2, attention.rope.theta
    frequencies = theta ** -(np.arange(pairs) / pairs)
    return frequencies, np.where(frequencies * SPAN <= 1, FADE * math.log(theta) / pairs, 0)


def _attention_weights(attention: AttentionSpec) -> np.ndarray:
    frequencies, strengths = _pair_strengths(attention)
    weights = np.exp((np.cos(np.arange(512)[:, None] * frequencies) * strengths).sum(axis=1))
    return weights / weights.sum()
