"""These tests need torch, the Hugging Face hub or a browser: pip install -e ".[dev]", then pytest tests/slow."""

import functools
import shutil

import pytest

import laguna_lab


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """real(name, experts, dense): a real model from the hub, converted and self-checked."""
    root = tmp_path_factory.mktemp("real")

    @functools.cache
    def make(name, experts="int4", dense="int8"):
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("LAGUNA_LAB_SELF_CHECK", raising=False)
            return laguna_lab.convert(name, root / f"{name}-{experts}-{dense}", experts, dense)

    yield make
    shutil.rmtree(root)
