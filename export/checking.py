"""Compares an export with the numba engine, layer by layer, on this machine's devices."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, cast

import numpy as np

import laguna_lab
from laguna_lab import lab
from laguna_lab.api import PathLike, gpu_check
from laguna_lab.api.gpu_reference import Reference
from laguna_lab.backends.onnx.cards import usable_cards
from laguna_lab.backends.onnx.decoder import OnnxDecoder
from laguna_lab.backends.onnx.device import node_providers
from laguna_lab.backends.onnx.export_folder import Export
from laguna_lab.backends.onnx.hot import HotExperts
from laguna_lab.errors import LagunaError, whole_number
from laguna_lab.kernels.formats.activations import quantize_rows
from laguna_lab.kernels.jit import using_threads
from laguna_lab.kernels.ops.experts import run_experts
from laguna_lab.kernels.ops.routing import mix
from laguna_lab.probes import Where
from laguna_lab.system.memory import mapped_zeros
from laguna_lab.weights.container.container import folder_list
from laguna_lab.weights.container.expert_files import ExpertFiles
from laguna_lab.weights.container.library import is_export, locate
from laguna_lab.weights.container.manifest import Manifest

DECODED = 8  # tokens decoded after the prompt, since providers use other kernels for one token
LIMIT = 0.1  # quantization gives an error of a few hundredths; a wrong layout or operator about 1
TEXT = """def area(radius):
    return 3.14159 * radius ** 2

A lake in the mountains freezes from the top, because water is densest at four degrees. Fish pass the winter below.
"""


def check(
    export: PathLike, *, tokens: int | None = None, drives: Sequence[PathLike] = (), **loading: Any
) -> list[dict[str, Any]]:
    """A row for each graph. Each is fed the numba engine's own input to that layer, so errors do not add up.

    An export for a GPU gets a last row for the whole model: the GPU check, which `load` runs once.
    """
    folder = locate(export)
    if isinstance(folder, str) or not is_export(folder):
        raise LagunaError(f"{export} is not an export. Make one with `laguna-export MODEL DEST`.")
    exported, folders = Export.read(folder), folder_list(drives)
    usable_cards(exported.target)  # a missing provider shows before the long part
    container, spec = exported.container(folders), exported.model.spec
    if tokens is None:  # beyond the window
        tokens = min(max([0, *(each.window or 0 for each in spec.attentions)]) + 64, 1024, spec.max_positions - DECODED)
    total = whole_number("tokens", tokens, 1, spec.max_positions - DECODED) + DECODED
    names = ["embedding", *(f"layers.{index}.residual" for index in range(len(spec.layers)))]
    expected, actual = ({name: np.empty((total, spec.hidden_size), np.float32) for name in names} for _ in range(2))

    def keep(value: np.ndarray, where: Where) -> None:
        expected[where.name][where.start : where.start + len(value)] = value

    def swap(value: np.ndarray, where: Where) -> np.ndarray:
        actual[where.name][where.start : where.start + len(value)] = value
        return expected[where.name][where.start : where.start + len(value)]

    def run(model: laguna_lab.Model, hook: Callable[..., Any]) -> np.ndarray:
        with lab.hook(model, names, hook):
            return np.array(list(model.forced_logits(ids[:tokens], ids[tokens:])))

    shared = {"context": total, "profile": False, **{k: v for k, v in loading.items() if k in ("ram", "threads")}}
    with laguna_lab.load(container.folder, drives=folders, **shared) as model:
        some = model.tokenizer.encode(TEXT) if model.tokenizer else range(total)
        ids = (np.resize(some, total) % spec.vocab_size).tolist()
        expected_logits = run(model, keep)
    reference, ram, threads = None, loading.get("ram"), loading.get("threads")
    if gpu_check.is_checked(exported.target):
        reference = gpu_check.find_reference(exported, spec.max_positions, folders, ram, threads)
    shared["context"] = max(total, len(reference.ids) if reference else 0)
    with (
        gpu_check.postponed(),
        laguna_lab.load(folder, drives=folders if exported.streams else (), **(shared | loading)) as model,
    ):
        decoder = cast(OnnxDecoder, model.engine.scheduler.backend)
        end_to_end = [_end_to_end(model, decoder, reference)] if reference else []  # before hooks part the graphs
        actual_logits = run(model, swap)
        with using_threads(model.threads), closing(ExpertFiles(container)) as files:
            of_hot = [_hot_errors(hot, layer, exported.model, files) for layer, hot in decoder.hot.items()]

    inputs: list[np.ndarray] = [np.zeros(1), *(expected[name] for name in names[:-1])]
    errors = [_errors(actual[name], expected[name], before) for name, before in zip(names, inputs, strict=True)]
    errors.append(_errors(actual_logits, expected_logits, expected_logits.mean(axis=1, keepdims=True)))
    rows = []
    for number, (graph, error) in enumerate(zip(decoder.graphs, errors + of_hot, strict=True)):
        # The median, since a near tie in the router may send a few tokens to another expert. A hot graph has no router.
        prefill, decode = float(np.median(error[:-DECODED])), float(np.median(error[-DECODED:]))
        figures = {"prefill_error": prefill, "decode_error": decode, "worst_error": float(error.max())}
        judged = (prefill, decode) if number < len(errors) else figures.values()
        verdict = {"limit": LIMIT, "passed": all(each < LIMIT for each in judged)}
        nodes = node_providers(graph.session)
        rows.append({"graph": graph.name, "device": graph.device.name, **figures, **verdict, "nodes": nodes})
    return rows + end_to_end


def _end_to_end(model: laguna_lab.Model, decoder: OnnxDecoder, reference: Reference) -> dict[str, Any]:
    trials = gpu_check.run_trials(model.engine, reference)
    last, setup = trials[-1], gpu_check.GpuSetup.of(decoder.export, decoder.split)
    return {
        "graph": "end to end",
        "device": ", ".join(device.name for device in decoder.devices),
        "prefill_error": last.prefill_error,
        "decode_error": last.decode_error,
        "worst_error": float(last.errors.max()),
        "limit": last.limit,
        "passed": last.passed,
        "nodes": [],
        "report": setup.report(trials),
    }


def _hot_errors(hot: HotExperts, layer: int, model: Manifest, files: ExpertFiles) -> np.ndarray:
    """The errors on random inputs that reach all of a layer's hot experts. A text would miss the rarer ones."""
    record, count, random = model.records[layer], len(hot.experts) + 1 + DECODED, np.random.default_rng(layer)
    top_k = min(model.spec.moe_layers[layer].top_k, len(hot.experts))
    chosen = hot.experts[(np.arange(count)[:, None] + np.arange(top_k)) % len(hot.experts)]  # [T, K]
    x = random.standard_normal((count, model.spec.hidden_size), np.float32)
    weights = random.uniform(0.5, 1, chosen.shape).astype(np.float32)

    slot, outputs = mapped_zeros((record.nbytes,)), np.empty((chosen.size, x.shape[1]), np.float32)
    inputs = quantize_rows(x, record.gate_up.code_columns)
    for expert in hot.experts[:, None]:
        files.read((layer, expert.item()), slot)
        run_experts(inputs, chosen, expert, slot, np.zeros(1, np.int64), record.gate_up, record.down, outputs)
    passes = np.split(np.arange(count), range(count - DECODED, count))
    actual = np.concatenate([hot(x[rows], chosen[rows], weights[rows]) for rows in passes])
    return _errors(actual, mix(outputs.reshape(*chosen.shape, -1), weights), np.zeros(1))


def _errors(actual: np.ndarray, expected: np.ndarray, before: np.ndarray) -> np.ndarray:
    """For each token, the distance between the two results, as a share of what the layer added."""
    added = np.linalg.norm(expected.astype(np.float64) - before, axis=1)
    return np.linalg.norm(actual.astype(np.float64) - expected, axis=1) / np.maximum(added, 1e-30)
