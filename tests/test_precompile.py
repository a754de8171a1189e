"""What is compiled, when, and by which process."""

import json
import os
import shutil
import subprocess
import sys

import numba
import numpy as np
import psutil
import pytest

import laguna_lab
from laguna_lab.backends import precompile
from laguna_lab.kernels import code_cache
from laguna_lab.kernels.formats.products import ARGUMENTS, product_of
from laguna_lab.kernels.jit import Variant, inline
from laguna_lab.kernels.ops import matmul
from laguna_lab.kernels.runtime.graph import Graph
from laguna_lab.kernels.runtime.placeholders import RECORDING
from laguna_lab.kernels.runtime.steps import Step
from laguna_lab.model.needs import BIND, decoder_kernels
from laguna_lab.system.children import python_child
from laguna_lab.weights.container.manifest import Manifest
from .served import until
from .test_block_models import write_mix
from .test_load import python

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize(
    ("which", "kv"),
    [
        (("laguna-s",), "f16"),
        (("laguna-odd-sizes", "f32", "f32"), "f32"),
        (("granite",), "int8"),
        (("olmoe",), "f16"),
        (("llama",), "f16"),
        (("gemma2",), "f16"),
        (("qwen3.5-moe",), "f16"),
        (("glm",), "int8"),
        ("a GGUF file whose gate and up differ in format", "f16"),
    ],
)
def test_a_model_asks_for_just_the_kernels_that_it_runs(container, tmp_path, monkeypatch, which, kv):
    folder = container(*which) if isinstance(which, tuple) else laguna_lab.convert(write_mix(tmp_path / "mix.gguf"))
    called, initialize, handle_of = set(), Graph.compile, matmul.handle_of

    def note(step, arguments):
        called.add(Variant(step.kernel, (*BIND, numba.typeof(arguments))))

    def call(step, tasks, *arguments, real=Step.__call__):
        RECORDING.get() or note(step, arguments)
        real(step, tasks, *arguments)

    with laguna_lab.load(folder, kv=kv, threads=1, profile=False) as model:
        monkeypatch.setattr(Step, "__call__", call)
        monkeypatch.setattr(Graph, "compile", lambda g: [note(s, given) for s, _, given in g.steps] and initialize(g))
        monkeypatch.setattr(
            matmul, "handle_of", lambda f: called.add(Variant(product_of(f), ARGUMENTS)) or handle_of(f)
        )
        drafts = {"speculate": "mtp", "mtp_tokens": 2} if model.spec.mtp else {}
        list(model.generate([1, 2, 3], max_tokens=5, stop_ids=[], **drafts))
    monkeypatch.undo()
    assert {each for each in decoder_kernels(Manifest.read(folder), kv) if not each.kernel.signature} == called


LOADED = """
import gc, json, sys, laguna_lab
from laguna_lab.kernels.compiler import Kernel
def show():
    kernels = [each for each in gc.get_objects() if type(each) is Kernel]
    print(json.dumps(sorted(each.__qualname__ for each in kernels for _ in each.signatures)))
with laguna_lab.load(sys.argv[1], expert_slots=2) as model:
    show()
    list(model.generate([1, 2, 3] * 20, max_tokens=5, stop_ids=[]))
    show()
"""


def test_loading_brings_a_models_own_kernels_and_an_answer_adds_none(container):
    laguna_lab.load(container("granite")).close()
    loaded, answered = map(json.loads, python(LOADED, container("granite")).stdout.splitlines())
    assert loaded == answered
    assert set(loaded) == {
        *("_add", "_attend", "_divide", "_find_experts", "_finish", "_group_picks", "_mix", "_multiply", "_times"),
        *("_quantize_rows", "_rms_norm", "_rotate_heads", "_store_keys", "_swiglu", "embed_int8", "_pause"),
        *("_softmax_scores", "_top_k", "_softmax_weights"),
        *("follow_layers", "follow_routing", "product_f32", "product_int4", "product_int8", "_launch", "_serve"),
    }


def test_with_the_kernels_on_disk_nothing_is_started_or_said(container, model, monkeypatch, caplog):
    monkeypatch.setattr(precompile, "_compiling", lambda *_: pytest.fail("it found something to compile"))
    with precompile.compiling_for(Manifest.read(container())):
        laguna_lab.load(container()).close()
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("missing", "threads", "ram", "children"),
    [(12, 2, 8e9, 2), (12, 64, 8e9, 4), (4, 8, 8e9, 2), (12, 8, 1.6e9, 2), (12, 8, 4e8, 0)],
)
def test_children_are_limited_by_work_cores_and_memory(missing, threads, ram, children):
    assert precompile._child_count(["any"] * missing, threads, int(ram)) == children


@pytest.fixture
def lacking(model, tmp_path):
    """lacking(*names): a NUMBA_CACHE_DIR with all of the tiny Laguna's kernels but these."""

    def make(*names):
        ours, left_out = code_cache.cache_folder(), shutil.ignore_patterns(".*", *(f"{name}-*" for name in names))
        shutil.copytree(ours, tmp_path / "cache" / ours.relative_to(code_cache.CACHE_ROOT), ignore=left_out)
        return str(tmp_path / "cache")

    return make


BESIDE = """
import pathlib, sys, time, psutil
from laguna_lab.backends import precompile
from laguna_lab.weights.container.manifest import Manifest
manifest, children = Manifest.read(pathlib.Path(sys.argv[1])), psutil.Process().children
(softplus,) = [each for each in precompile.decoder_kernels(manifest, "f16") if each.name == "softplus"]
try:
    with precompile.compiling_for(manifest):
        exec(sys.argv[2])
except BrokenPipeError:
    print("failed")
print(f"on disk {softplus.is_compiled()}, here {bool(softplus.kernel.signatures)}, children {len(children())}")
"""
UNTIL_COMPILED = "while not softplus.is_compiled(): assert children()[0].status() != 'zombie'; time.sleep(0.1)"


@pytest.mark.parametrize(
    ("download", "outcome"),
    [
        (UNTIL_COMPILED, "on disk True, here False, children 0\n"),
        pytest.param("children()[0].kill()", "on disk True, here True, children 0\n", marks=pytest.mark.thorough),
        pytest.param(
            "raise BrokenPipeError", "failed\non disk False, here False, children 0\n", marks=pytest.mark.thorough
        ),
    ],
    ids=["a child compiles", "the child dies", "the download fails"],
)
def test_compiling_beside_a_download(container, lacking, download, outcome):
    done = python(BESIDE, container(), download, NUMBA_CACHE_DIR=lacking("_softplus"))
    assert done.stdout == outcome
    assert done.stderr.startswith("Compiling kernels for this CPU")


SEVERAL = """
import sys, laguna_lab
from laguna_lab.backends import precompile
precompile.KERNELS_PER_CHILD, precompile.REPORT_SECONDS = 1, 0
manifest = laguna_lab.load(sys.argv[1], threads=2, ram="2GB").plan.manifest
print(sum(sum(each.kernel.stats.cache_misses.values()) for each in precompile.decoder_kernels(manifest, "f16")))
"""


@pytest.mark.thorough
def test_a_converted_model_compiles_in_children_and_says_how_far_it_is(container, lacking):
    done = python(SEVERAL, container(), NUMBA_CACHE_DIR=lacking("_softplus", "follow_routing"))
    assert done.stdout == "0\n"
    assert "Compiling kernels: 0 of 2 done, now follow_routing, softplus." in done.stderr


PARENT = """
from laguna_lab.system.children import python_child
with python_child("import os, time; print(os.getpid(), flush=True); time.sleep(600)") as child:
    print(child.stdout.readline(), end="", flush=True)
    child.wait()
"""


@pytest.mark.thorough
def test_a_child_ends_when_its_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()

    def ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE  # in a container, nobody may be there to reap it
        except psutil.NoSuchProcess:
            return True

    until(ended)


@pytest.mark.thorough
def test_a_child_imports_nothing_from_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "psutil.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    with python_child("import laguna_lab; print(laguna_lab.__file__)") as child:
        assert os.path.samefile(child.stdout.readline().strip(), laguna_lab.__file__)


def test_each_version_of_a_kernel_has_a_file(model, tmp_path, monkeypatch):
    (attend, f16), (_, int8) = (decoder_kernels(model.plan.manifest, kv)[0] for kv in ("f16", "int8"))
    shutil.copy(attend.code_cache._path(f16), tmp_path)
    monkeypatch.setattr(code_cache, "cache_folder", lambda: tmp_path)
    assert (attend.code_cache.has(f16), attend.code_cache.has(int8)) == (True, False)


def test_a_helper_is_compiled_once_and_still_runs_in_python_and_in_plain_numba():
    @inline
    def twice(n):
        return 2 * n

    assert numba.njit(lambda n: twice(n) + twice(3) + twice(4))(1) == 16
    assert twice.signatures == [(numba.int64,)]
    assert twice(np.arange(2)).tolist() == [0, 2]
