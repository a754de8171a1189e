"""All that the notebooks of 41dbc83 import is still there. tests/slow/test_release_notebooks.py runs them."""

import ast
import pkgutil

import pytest

from .release import notebooks

SOURCES = {name: "\n".join(cells) for name, cells in notebooks.cells().items()}
SOURCES["course.py"] = notebooks.course_source()


def names_used(source):
    """The dotted name of all that the code imports, and of what it reads or patches in those imports."""
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {each.asname or each.name: package + each.name for each in node.names}

    used = set(imported.values())
    for node in nodes:
        if isinstance(node, ast.Attribute):
            written = ast.unparse(node)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "patch.object":
            written = f"{ast.unparse(node.args[0])}.{node.args[1].value}"
        else:
            continue
        first, *rest = written.split(".")
        if imported.get(first, "").startswith("laguna_") and all(map(str.isidentifier, rest)):
            used.add(".".join([imported[first], *rest]))
    return used


def unresolved(source):
    missing = []
    for name in sorted(names_used(source)):
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            missing.append(name)
    return missing


@pytest.mark.parametrize("name", SOURCES)
def test_every_import_still_resolves(name):
    assert unresolved(SOURCES[name]) == []


def test_a_name_that_is_gone_is_noticed():
    source = """
from laguna_lab import lab
from laguna_lab.moved import away
lab.simulate(lab.renamed, patch.object(lab, "patched", None))
"""
    assert unresolved(source) == ["laguna_lab.lab.patched", "laguna_lab.lab.renamed", "laguna_lab.moved.away"]
