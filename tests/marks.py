import pytest


def thorough(cases):
    """Further cases of a parametrized test, which only `pytest -m thorough` runs."""
    return [pytest.param(case, marks=pytest.mark.thorough) for case in cases]
