"""The notebooks of 41dbc83 run unchanged. They assert their own results."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ..release import notebooks

CELLS = notebooks.cells()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """run(name, *flags): a notebook's last line of output. It runs offline, in a process and a folder of its own."""
    shared = tmp_path_factory.mktemp("course")  # nano is converted once for each precision
    variables = {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "PYTHONUTF8": "1",
        "MPLBACKEND": "Agg",
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(shared / "hub"),
        "LAGUNA_LAB_MODELS": str(shared / "models"),
    }

    def last_line(name, *flags):
        done = subprocess.run(
            [sys.executable, "-m", notebooks.__name__, name, *flags],
            cwd=tmp_path_factory.mktemp("notebook"),
            env=os.environ | variables,
            capture_output=True,
            encoding="utf-8",
            timeout=900,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.splitlines()[-1]

    return last_line


@pytest.mark.thorough
@pytest.mark.parametrize("name", CELLS)
def test_a_released_notebook_runs(run, name):
    """`laguna-lab notebooks` does not copy course.py, so a user's old notebooks meet the new one."""
    assert run(name) == f"Ran {len(CELLS[name])} cells."


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["04-attention", "08-int4"])
def test_the_released_course_module_runs(run, name):
    """Between them, these two call every function in it."""
    assert run(name, "--released-course") == f"Ran {len(CELLS[name])} cells."
