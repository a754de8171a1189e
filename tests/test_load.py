import os
import subprocess
import sys

import pytest

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.plan.sizes import parse_ram


@pytest.mark.parametrize(
    ("size", "expected"),
    [("20GB", 20 * 10**9), ("1.5 GiB", 3 << 29), ("800mb", 800 * 10**6), ("6G", 6 * 10**9), ("123", 123), (99, 99)],
)
def test_sizes(size, expected):
    assert parse_ram(size) == expected


@pytest.mark.parametrize(
    "option",
    [
        {"ram": "lots"},
        {"ram": "1,5GB"},
        {"ram": -1},
        {"expert_slots": 0},
        {"threads": 0},
        {"threads": 9999},
        {"policy": "x"},
        {"context": 2049},
        {"kv": "int4"},
        {"prefetch": "yes"},
        {"prefetch": float("nan")},
        {"pin": -1},
        {"pin": 49},
        {"pin": 1, "profile": False},
        {"profile": "no"},
        {"direct_io": None},
        {"drives": [3]},
    ],
)
def test_a_bad_option_is_named(container, option):
    with pytest.raises(LagunaError, match=next(iter(option))):
        laguna_lab.load(container(), **option)


def test_what_is_not_a_model(tmp_path):
    (tmp_path / "model.bin").touch()
    wrong = {
        "nonsense": "granite, smollm2",
        "./absent": "not a folder",
        tmp_path / "absent": "no folder",
        None: "named by",
    }
    for name, message in {
        **wrong,
        tmp_path: "not a model",
        tmp_path / "model.bin": "is a file",
        "": "named by",
    }.items():
        with pytest.raises(LagunaError, match=message):
            laguna_lab.load(name)


def python(code, *args, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code, *args], env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def test_a_converted_short_name_loads_with_no_hub_and_no_compiling(own_container, models_folder, model):
    models_folder.mkdir()
    own_container.rename(models_folder / "HuggingFaceTB--SmolLM2-135M-Instruct")
    done = python(
        "import sys, laguna_lab.apps.cli; next(laguna_lab.load('smollm2').generate('a'));"
        "print({'huggingface_hub', 'gradio', 'torch'} & set(sys.modules))"
    )
    assert (done.stdout, done.stderr) == ("set()\n", "")


@pytest.mark.thorough
def test_the_first_compile_says_so_and_is_kept(tmp_path):
    code = "import numpy, laguna_lab.kernels.ops.nonlinear as p; p.softplus(numpy.ones((1, 1), 'f4'))"
    assert python(code, NUMBA_CACHE_DIR=str(tmp_path)).stderr.startswith("Compiling kernels for this CPU")
    assert python(code, NUMBA_CACHE_DIR=str(tmp_path)).stderr == ""
    (tmp_path / "file").touch()
    assert "Cannot keep compiled kernels" in python(code, NUMBA_CACHE_DIR=str(tmp_path / "file")).stderr


TWO_MODELS = """
import sys, laguna_lab
from concurrent.futures import ThreadPoolExecutor
models = [laguna_lab.load(sys.argv[1], threads=2) for _ in range(2)]
def run(n):
    return tuple(token.id for token in models[n % 2].generate([1] * 99, max_tokens=30, stop_ids=[]))
print(len(set(ThreadPoolExecutor(4).map(run, range(8)))))
"""


def test_threads_and_models_share_the_workers(container, model):
    assert python(TWO_MODELS, container()).stdout == "1\n"
