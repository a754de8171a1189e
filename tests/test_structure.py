"""What import-linter cannot see."""

import ast
from pathlib import Path

import laguna_lab

PACKAGE = Path(laguna_lab.__file__).parent


def nodes(*folders):
    for path in sorted(path for folder in folders for path in (PACKAGE / folder).rglob("*.py")):
        yield from ((path.relative_to(PACKAGE).as_posix(), node) for node in ast.walk(ast.parse(path.read_bytes())))


def test_no_front_reaches_through_a_model_to_its_engine():
    found = nodes("apps", "lab")
    assert [
        name for name, node in found if isinstance(node, ast.Attribute) and node.attr in ("engine", "_runner")
    ] == []


def test_every_class_says_what_it_is():
    classes = [(name, node) for name, node in nodes(".") if isinstance(node, ast.ClassDef)]
    assert len(classes) > 100
    assert [f"{name}: {node.name}" for name, node in classes if not ast.get_docstring(node)] == []
