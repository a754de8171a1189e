"""Compares an export with the numba engine, layer by layer, on this machine's devices."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

import laguna_lab
from laguna_lab import lab
from laguna_lab.api import PathLike
from laguna_lab.errors import LagunaError, whole_number
from laguna_lab.onnx_backend.decoder import OnnxDecoder
from laguna_lab.onnx_backend.device import node_providers
from laguna_lab.onnx_backend.export_folder import Export
from laguna_lab.onnx_backend.exportable import attentions
from laguna_lab.onnx_backend.providers import device_count
from laguna_lab.probes import Where
from laguna_lab.store.container import folder_list
from laguna_lab.store.library import is_export, locate

DECODED = 8  # tokens after the prompt, one at a time: providers have other kernels for those
LIMIT = 0.1  # rounding makes a few hundredths; a wrong layout or operator makes about 1
TEXT = """def area(radius):
    return 3.14159 * radius ** 2

A lake in the mountains freezes from the top, because water is densest at four degrees. Fish pass the winter below.
"""


def check(
    export: PathLike, *, tokens: int | None = None, drives: Sequence[PathLike] = (), **loading: Any
) -> list[dict[str, Any]]:
    """A row for each graph. Each is fed the numba engine's own input to that layer, so errors do not add up."""
    folder = locate(export)
    if isinstance(folder, str) or not is_export(folder):
        raise LagunaError(f"{export} is not an export. Make one with `laguna-export MODEL DEST`.")
    exported, folders = Export.read(folder), folder_list(drives)
    device_count(exported.target)  # a missing provider shows before the long part
    container, spec = exported.container(folders), exported.model.spec
    if tokens is None:  # beyond the window
        tokens = min(max(each.window or 0 for each in attentions(spec)) + 64, 1024, spec.max_positions - DECODED)
    total = whole_number("tokens", tokens, 1, spec.max_positions - DECODED) + DECODED
    names = ["embedding", *(f"layers.{index}.residual" for index in range(len(spec.layers)))]
    theirs, ours = ({name: np.empty((total, spec.hidden_size), np.float32) for name in names} for _ in range(2))

    def keep(value: np.ndarray, where: Where) -> None:
        theirs[where.name][where.start : where.start + len(value)] = value

    def swap(value: np.ndarray, where: Where) -> np.ndarray:
        ours[where.name][where.start : where.start + len(value)] = value
        return theirs[where.name][where.start : where.start + len(value)]

    def run(model: laguna_lab.Model, hook: Callable[..., Any]) -> np.ndarray:
        with lab.hook(model, names, hook):
            return np.array(list(model.forced_logits(ids[:tokens], ids[tokens:])))

    shared = {"context": total, "profile": False, **{k: v for k, v in loading.items() if k in ("ram", "threads")}}
    with laguna_lab.load(container.folder, drives=folders, **shared) as model:
        some = model.tokenizer.encode(TEXT) if model.tokenizer else range(total)
        ids = (np.resize(some, total) % spec.vocab_size).tolist()
        their_logits = run(model, keep)
    with laguna_lab.load(folder, drives=folders if exported.streams else (), **(shared | loading)) as model:
        our_logits = run(model, swap)
        graphs = cast(OnnxDecoder, model.engine.scheduler.backend).graphs

    inputs: list[np.ndarray] = [np.zeros(1), *(theirs[name] for name in names[:-1])]
    errors = [_errors(ours[name], theirs[name], before) for name, before in zip(names, inputs, strict=True)]
    errors.append(_errors(our_logits, their_logits, their_logits.mean(axis=1, keepdims=True)))
    rows = []
    for graph, error in zip(graphs, errors, strict=True):
        # The median, since a near tie in the router may send a few tokens to another expert.
        prefill, decode = float(np.median(error[:-DECODED])), float(np.median(error[-DECODED:]))
        figures = {"prefill_error": prefill, "decode_error": decode, "worst_error": float(error.max())}
        passed, nodes = prefill < LIMIT and decode < LIMIT, node_providers(graph.session)
        rows.append({"graph": graph.name, "device": graph.device.name, **figures, "passed": passed, "nodes": nodes})
    return rows


def _errors(ours: np.ndarray, theirs: np.ndarray, before: np.ndarray) -> np.ndarray:
    """For each token, the distance between the two results, as a share of what the layer added."""
    added = np.linalg.norm(theirs.astype(np.float64) - before, axis=1)
    return np.linalg.norm(ours.astype(np.float64) - theirs, axis=1) / np.maximum(added, 1e-30)
