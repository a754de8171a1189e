"""These tests need the makers' own packages, and the hub. `.ci/full WORK_FOLDER makers` installs and runs them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def quantized(tmp_path):
    """quantized(form, source): the folder that the maker's tool writes."""

    def make(form, source):
        command = [sys.executable, "-m", "tests.makers.quantize", form, source, dest := tmp_path / form]
        subprocess.run(
            command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}, check=True
        )
        return dest

    return make
