"""The exporter: what it writes, and how it copes with being stopped."""

import json
import shutil
import zipfile
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

import laguna_export
import laguna_lab
from laguna_export import source, writer
from laguna_lab import LagunaError
from laguna_lab.backends.onnx.export_folder import Export
from laguna_lab.backends.onnx.memory import Needs
from laguna_lab.kernels.formats.tiles import unpack_rows
from laguna_lab.weights.container.container import Container
from . import exports, tiny
from .editing import write_manifest

pytestmark = pytest.mark.thorough

# From the table of supported operators in MIGraphX's documentation, and the list in its provider.
MIGRAPHX = """Abs Add And Cast Concat DequantizeLinear Exp FastGelu Gather GreaterOrEqual Less Log MatMul MatMulNBits
Mul Neg Pad QuickGelu Relu Reshape RotaryEmbedding SimplifiedLayerNormalization Slice Softmax Split Sub Tanh Transpose
Where"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def nodes(folder):
    return [node for path in folder.glob("*.onnx") for node in onnx.load(path, load_external_data=False).graph.node]


@pytest.mark.parametrize("dense", ["int4", "int8"])
def test_weights_are_not_rounded_again(container, tmp_path, dense):
    folder, name = container("laguna-odd-sizes", "int4", dense), "layers.1.attention.qkv"
    stored = load_file(laguna_export.export(folder, tmp_path / "x") / "layer-001.safetensors")
    codes, scales = stored["attention.qkv.codes"].astype(int), stored["attention.qkv.scales"]
    codes = np.stack([codes & 15, codes >> 4], -1).reshape(*scales.shape, 32) - 8 if dense == "int4" else codes - 128
    layout = Container(folder).manifest.matrices[name]
    expected = unpack_rows(Container(folder).read_dense()[1][name], layout, np.arange(layout.rows))
    np.testing.assert_array_equal((codes * scales[..., None]).reshape(layout.rows, -1)[:, : layout.columns], expected)


@pytest.mark.parametrize("precision", ["int8", "f32"])
def test_the_size_of_a_piece_changes_no_byte(container, tmp_path, monkeypatch, precision):
    folder = container("laguna-odd-sizes", precision, precision)
    whole = contents(laguna_export.export(folder, tmp_path / "a"))
    monkeypatch.setattr(source, "PIECE", 200)
    assert contents(laguna_export.export(folder, tmp_path / "b")) == whole


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("experts", ["device", "host"])
def test_the_plan_knows_the_size_of_an_export(container, tmp_path, target, experts):
    config = {**tiny.CONFIGS["laguna-s"], "moe_intermediate_size": 64}  # so that nothing is padded
    folder = laguna_lab.convert(tiny.write_checkpoint(tmp_path / "source", config), tmp_path / "container")
    export = Export.read(laguna_export.export(folder, tmp_path / "x", target, experts))
    written = sum(entry["bytes"] - 4096 for name, entry in export.files.items() if name.endswith(".safetensors"))
    assert 0.97 * written < sum(Needs(export.model, export.target, experts).weights) <= written
    assert ("QMoE" in {node.op_type for node in nodes(export.folder)}) == (experts == "device")
    assert (b"experts.down" in (export.folder / "layer-001.safetensors").read_bytes()) == (experts == "device")


def test_rocm_graphs_use_only_what_migraphx_has(container, tmp_path):
    found = []
    for which in ("laguna-odd-sizes", "int4", "int4"), ("laguna-odd-sizes",), ("gemma2",):
        found += nodes(laguna_export.export(container(*which), tmp_path / "-".join(which), "rocm"))
    assert {node.op_type for node in found} == set(MIGRAPHX.split())
    assert {a.i for node in found if node.op_type == "MatMulNBits" for a in node.attribute if a.name == "bits"} == {4}


@pytest.mark.parametrize("writes", [0, 1, 8, 9, 10, 25])
def test_an_interrupted_export_does_not_load_and_is_resumed(container, tmp_path, monkeypatch, writes):
    expected, written = contents(laguna_export.export(container(), tmp_path / "whole")), []

    def stopping(write, suffix):
        def run(path, *args, **options):
            written.append(path.name)
            if len(written) == writes + 1:
                path.with_name(path.name + suffix).write_bytes(b"half")
                raise KeyboardInterrupt
            return write(path, *args, **options)

        return run

    monkeypatch.setattr(writer, "write_file", stopping(writer.write_file, ""))
    monkeypatch.setattr(writer, "atomic_write", stopping(writer.atomic_write, ".new"))
    with pytest.raises(KeyboardInterrupt):
        laguna_export.export(container(), tmp_path / "x")
    with pytest.raises(LagunaError, match="did not finish" if writes else "not a model"):
        laguna_lab.load(tmp_path / "x")
    assert contents(laguna_export.export(container(), tmp_path / "x")) == expected
    assert sum(name.endswith(".safetensors") for name in written) <= 7 + 1  # only the one in progress is done twice


def test_a_resumed_export_keeps_nothing_that_is_wrong(container, tmp_path):
    expected = contents(laguna_export.export(container(), tmp_path / "whole"))
    for name, target in (("cut", "cpu"), ("other", "cuda")):
        folder = laguna_export.export(container(), tmp_path / name, target)
        (folder / "export.json").rename(folder / ".exporting")
        (folder / "layer-002.safetensors").write_bytes(b"cut short")
        assert contents(laguna_export.export(container(), folder)) == expected


def test_an_export_overwrites_nothing(container, tmp_path, monkeypatch):
    done = laguna_export.export(container(), tmp_path / "é x")
    before = contents(done)
    assert laguna_export.export(container(), done) == done
    (tmp_path / "file").write_text("mine")
    for dest, options, message in [
        (done, {"experts": "host"}, "another export"),
        (container(), {}, "not empty"),
        (tmp_path / "file", {}, "is a file"),
        (tmp_path / "new", {"target": "tpu"}, "one of cpu, cuda, cuda75, webgpu, rocm"),
        (tmp_path / "new", {"experts": "gpu"}, "one of device, host, hot"),
        (tmp_path / "new", {"target": "rocm", "experts": "device"}, "needs --experts host"),
        (tmp_path / "new", {"target": "cuda", "accuracy_level": 4}, "must be 0 for cuda"),
    ]:
        with pytest.raises(LagunaError, match=message):
            laguna_export.export(container(), dest, **options)
    for again in (laguna_export.export, laguna_lab.convert):
        with pytest.raises(LagunaError, match="is an ONNX export"):
            again(done, tmp_path / "new")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(LagunaError, match="needs .* GB more.*--experts host"):
        laguna_export.export(container(), tmp_path / "new")
    assert contents(done) == before
    assert not list((tmp_path / "new").iterdir())


def test_a_damaged_export_is_refused(container, tmp_path, cli):
    sound = laguna_export.export(container(), tmp_path / "sound")
    manifest = json.loads((sound / "export.json").read_text())
    graph = (sound / "layer-001.onnx").read_bytes()
    for number, (name, data, message) in enumerate(
        [
            ("head.safetensors", None, "head.safetensors is missing"),
            ("tokenizer.json", None, "tokenizer.json is missing"),
            ("container.json", None, "container.json"),
            ("layer-003.safetensors", b"short", "layer-003.safetensors is damaged"),
            ("layer-001.onnx", graph[:-1] + b"?", "layer-001.onnx is damaged"),
            ("container.json", (container("granite") / "manifest.json").read_bytes(), "another model"),
            ("export.json", {"version": 4}, "Upgrade laguna-lab"),
            ("export.json", {"target": None}, "damaged"),
            ("export.json", {"files": []}, "damaged"),
            ("export.json", {"container": "x"}, "damaged"),
        ]
    ):
        folder = shutil.copytree(sound, tmp_path / str(number))
        (folder / name).unlink()
        if isinstance(data, dict):
            write_manifest(folder / name, manifest | data)
        elif data:
            (folder / name).write_bytes(data)
        with pytest.raises(LagunaError, match=message):
            laguna_lab.load(folder)
    assert cli("verify", sound)[0] == 0
    (sound / "head.safetensors").write_bytes((sound / "head.safetensors").read_bytes()[:-1] + b"?")
    assert "head.safetensors is damaged" in cli("verify", sound)[2]


def test_a_host_export_finds_its_container_or_says_why_not(container, own_container, tmp_path):
    def logits(folder, **options):
        with laguna_lab.load(folder, **options) as model:
            return model.logits([1, 2, 3]).tobytes()

    expected = logits(laguna_export.export(own_container, tmp_path / "x", experts="host"))
    (moved := tmp_path / "moved").mkdir()
    for name in ("x", "container"):
        (tmp_path / name).rename(moved / name)
    assert logits(moved / "x") == expected
    (moved / "container").rename(tmp_path / "elsewhere")
    with pytest.raises(LagunaError, match="needs the container.*--drive"):
        logits(moved / "x")
    assert logits(moved / "x", drives=tmp_path / "elsewhere") == expected
    shutil.copytree(container("laguna-s", "int8", "int8"), moved / "container")
    with pytest.raises(LagunaError, match="is stale"):
        logits(moved / "x")


@pytest.mark.parametrize("name", ["device", "host", "rocm"])
def test_version_1_still_opens(tmp_path, monkeypatch, name):
    with zipfile.ZipFile(tiny.DATA / "export-v1.zip") as archive:
        archive.extractall(tmp_path)
    exports.on_the_cpu(monkeypatch, "rocm")
    with laguna_lab.load(tmp_path / name) as model:
        assert tiny.error(model.logits(tiny.PROMPT[:40]), np.load(tmp_path / f"{name}.npy")) < 1e-3
