"""Checkpoints of random weights in real shapes: a GGUF file that llama.cpp runs too, and Laguna's safetensors."""

import json
import math
import os
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from gguf_shapes import gguf_shape

from laguna_lab.weights.checkpoints.checkpoint import wanted_tensors
from laguna_lab.weights.checkpoints.families import spec_from_config
from laguna_lab.weights.checkpoints.names import sources_of
from laguna_lab.weights.checkpoints.shapes import shape_config
from laguna_lab.weights.container.writer import safetensors_header, write_file


def drop_from_page_cache(*paths: Path) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write_safetensors(folder: Path, shape: str, layers: int) -> Path:
    """BF16 in one file, so that a shard's size cannot bound a converter's memory."""
    config = shape_config(shape, layers)
    spec = spec_from_config(config)
    sources = [source for _, wanted in wanted_tensors(spec) for source in sources_of(spec, wanted, {})]
    entries = {source.name: ("BF16", source.shape) for source in sources}
    random = np.random.default_rng(0)
    values = random.uniform(0.001, 0.03, 1 << 22) * random.choice([-1, 1], 1 << 22)
    noise = values.astype(ml_dtypes.bfloat16).view(np.uint16)  # repeated, to fill each tensor
    pieces = [noise[:left] for _, size in entries.values() for left in range(math.prod(size), 0, -len(noise))]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    write_file(folder / "model.safetensors", [safetensors_header(dict(entries)), *pieces])
    return folder


def write_gguf(path: Path, shape: str, layers: int | None = None, kind: str = "Q4_0") -> Path:
    """A token's id decides its experts, and the router favours some. So neighbouring tokens share few of them."""
    (architecture, metadata, tensors), random = gguf_shape(shape, layers), np.random.default_rng(0)
    writer = gguf.GGUFWriter(part := path.with_suffix(".part"), architecture)
    for key, value in metadata.items():
        form = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, form)
    writer.add_tokenizer_model("none")

    for name, tensor in tensors.items():
        its_kind = gguf.GGMLQuantizationType[kind if tensor.rounded else "F32"]
        in_bytes = gguf.quant_shape_to_byte_shape(tensor.size, its_kind)
        writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), its_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()

    blocks, unit, natural_spread = _random_blocks(kind, random)
    block_weights = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]
    for size, spread, mean, rounded in tensors.values():
        if not rounded:
            data = random.normal(mean, spread, size).astype(np.float32)
        else:
            some = np.roll(blocks, random.integers(len(blocks)), 0)[: len(blocks) - 1]
            data = np.resize(some, (math.prod(size) // block_weights, blocks.shape[1]))
            data.view(np.float16)[:, unit] = spread / natural_spread
        writer.write_tensor_data(data)
    writer.close()
    drop_from_page_cache(part)
    return part.rename(path)


def _random_blocks(kind: str, random: np.random.Generator) -> tuple[np.ndarray, int, float]:
    """Blocks [n, bytes] of a GGUF type; which float16 of one is its scale; and their weights' spread if that is 1."""
    form, unit = gguf.GGMLQuantizationType[kind], -1 if kind == "Q3_K" else 0
    weights, nbytes = gguf.GGML_QUANT_SIZES[form]
    nibbles = random.integers(kind == "Q4_0", 16, (2, (32 << 20) // weights, nbytes), np.uint8)  # Q4_0: -7 to 7
    blocks = nibbles[0] | nibbles[1] << 4
    blocks.view(np.float16)[:, unit] = 1
    return blocks, unit, float(gguf.dequantize(blocks[:4096], form).std())
