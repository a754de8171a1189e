"""Tiny models whose weights int4 and int8 hold exactly, and ways to run a GPU's graphs on the CPU."""

import json
import re
from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper

import laguna_export
import laguna_lab
from laguna_lab.backends.onnx import cards, targets
from laguna_lab.backends.onnx.export_folder import WHOLE_FILE
from laguna_lab.kernels.formats.tiles import unpack_rows
from laguna_lab.plan.usage import Usage
from laguna_lab.weights.container.checksums import hash_file
from . import tiny
from .editing import write_manifest

_ROUTED = re.compile(r"\.experts\.(\d|gate_up|down)|block_sparse_moe\.(in|out)put")

REFUSED = {"glm": "latent attention"}
EXPORTABLE = [name for name in tiny.CONFIGS if name not in REFUSED]

# Of the tiny Laguna's layers with experts, one has none on the device, one all, one fewer than a token's, and one more.
HOT = (*((2, expert) for expert in range(12)), (3, 5), *((4, expert) for expert in (0, 3, 4, 9, 11)))

# Model, target, place of the experts, their precision, that of the rest. The engine's own int4 kernels round their
# activations, so `host` is exact only with f32 experts.
CASES = [
    *((name, "cpu", "device", "int4", "int8") for name in EXPORTABLE),
    ("laguna-s", "cpu", "host", "f32", "int8"),
    ("laguna-m.1", "cpu", "host", "f32", "int4"),
    ("granite", "cpu", "host", "f32", "f32"),
    ("laguna-s", "cpu", "hot", "f32", "int8"),
    ("laguna-odd-sizes", "cpu", "device", "f32", "f32"),
    ("laguna-s", "cuda", "device", "int4", "int8"),
    ("laguna-odd-sizes", "cuda", "device", "int4", "int4"),
    ("laguna-s", "cuda75", "host", "f32", "int8"),
    ("laguna-xs-2.1", "webgpu", "device", "int4", "int8"),
    ("laguna-s", "rocm", "host", "f32", "int8"),
    ("laguna-odd-sizes", "rocm", "host", "f32", "int4"),
    ("llama-yarn", "rocm", "host", "int4", "int8"),
    ("gemma2", "cuda", "device", "int4", "int8"),
    ("gemma2", "rocm", "host", "int4", "int8"),
    ("qwen3.5-moe", "cpu", "host", "f32", "int8"),
    ("qwen3.5-moe", "cpu", "hot", "f32", "int8"),
    ("qwen3.5-moe", "cuda", "device", "int4", "int8"),
    ("qwen3.5-moe", "cuda75", "host", "f32", "int8"),
]


def exact_tensors(name, experts="int4", dense="int8"):
    """Each group of 32 is whole codes times a power of two, which float16 and bfloat16 both hold as a scale."""
    tensors = tiny.random_tensors(tiny.CONFIGS[name])
    for key, weights in tensors.items():
        outer = dense == "int4" and ("embed" in key or "lm_head" in key)
        precision = experts if _ROUTED.search(key) else "int8" if outer else dense
        if key.endswith(("q_norm.weight", "k_norm.weight")):  # cuda rounds these to bfloat16, after adding any 1
            weights[:] = np.rint(weights * 64) / 64
        if weights.ndim > 1 and precision != "f32":
            top = 7 if precision == "int4" else 127
            for first in range(0, weights.shape[-1], 32):
                group = weights[..., first : first + 32]
                peak = np.abs(group).max(axis=-1, keepdims=True)
                group[:] = np.rint(group / peak * top) * 2 ** np.maximum(np.rint(np.log2(peak / top)), -24)
    return tensors


def forced_logits(model, chunks=(130, 1, 270, 9)):
    """All of PROMPT: prefill in pieces, then decode. Every window is passed, and every sliding cache is moved."""
    backend = tiny.backend_of(model)
    state, rows = backend.new_state(), []
    for count in [*chunks, *[1] * (len(tiny.PROMPT) - sum(chunks))]:
        rows.append(tiny.forward(backend, tiny.PROMPT[state.length :][:count], state, all_logits=True))
    return np.concatenate(rows)


def on_the_cpu(monkeypatch, name):
    """Let the CPU provider stand in for a target's own."""
    changed = replace(targets.TARGETS[name], name="cpu", platform="cpu", compute="f32")
    monkeypatch.setitem(targets.TARGETS, name, changed)


def load_exactly(container, dest, target, place, monkeypatch, **options):
    """Export with no rounding of activations, and load on the CPU provider."""
    monkeypatch.setenv("ORT_QMOE_CPU_QNBIT_GEMM", "fp32")  # or 8-bit experts would round theirs at any level
    export(container, dest, target, place, accuracy_level=0)
    if target in ("cuda", "cuda75"):
        widen(dest)
    on_the_cpu(monkeypatch, target)
    return laguna_lab.load(dest, **options)


def export(container, dest, target="cpu", place="hot", **options):
    """A `hot` export holds those of HOT that the model has, or else any few."""
    if place != "hot":
        return laguna_export.export(container, dest, target, place, **options)

    def hottest(usage, count):
        return tuple(key for key in HOT if key in usage.ranking) or tuple(sorted(usage.ranking[:7]))

    with mock.patch.object(Usage, "hottest", hottest):
        return laguna_export.export(container, dest, target, "hot", device_experts=1, **options)


def unrounded_outputs(moe, x, chosen, fetch, inputs):
    """Moe.outputs in numpy. With it, the host's int4 experts are exact too, so a fault in the device's share shows."""
    outputs = np.full((chosen.size, x.shape[1]), np.nan, np.float32)
    first, second = moe.record.gate_up, moe.record.down

    def run(experts, memory, starts):
        for expert, start in zip(experts[experts >= 0], starts[experts >= 0], strict=True):
            gate_up, down = (
                unpack_rows(memory[at : at + each.nbytes].reshape(each.shape), each, np.arange(each.rows))
                for each, at in ((first, start), (second, start + first.nbytes))
            )
            picks = np.flatnonzero(chosen == expert)
            gate, up = np.split(x[picks // chosen.shape[1]] @ gate_up.T, 2, axis=1)
            outputs[picks] = (gate / (1 + np.exp(-gate)) * up) @ down.T

    fetch.for_each_group(run)
    return outputs.reshape(*chosen.shape, -1)


def two_devices(monkeypatch, *free):
    found = [cards.Card("cpu", number, "fake") for number in range(len(free))]
    monkeypatch.setattr(cards, "cards", lambda target: found)
    monkeypatch.setattr(cards.Card, "free_bytes", lambda card: free[card.number])


def edit_graphs(folder, edit):
    """edit(graph) changes each graph in place, and the manifest is made to agree."""
    manifest = json.loads((folder / "export.json").read_text())
    for path in folder.glob("*.onnx"):
        model = onnx.load(path, load_external_data=False)
        edit(model.graph)
        path.write_bytes(model.SerializeToString())
        manifest["files"][path.name] = hash_file(path, WHOLE_FILE)
    write_manifest(folder / "export.json", manifest)


def widen(folder):
    """The CPU has no bfloat16 kernels. This turns a cuda export's 16-bit floats into float32, and keeps all else."""
    half, full = onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT

    def edit(graph):
        for tensor in graph.initializer:
            if tensor.data_type == half:
                where = {entry.key: entry.value for entry in tensor.external_data}
                data = (folder / where["location"]).read_bytes()[int(where["offset"]) :][: int(where["length"])]
                values = np.frombuffer(data, ml_dtypes.bfloat16).reshape(tensor.dims).astype(np.float32)
                tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
        for value in (*graph.input, *graph.output):
            if value.type.tensor_type.elem_type in (half, onnx.TensorProto.FLOAT16):
                value.type.tensor_type.elem_type = full
        for node in graph.node:
            if node.op_type == "Cast":
                node.attribute[0].i = full

    edit_graphs(folder, edit)
