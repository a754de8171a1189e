"""Runs the code cells of a released notebook, unchanged, on the installed laguna-lab.

python -m tests.release.notebooks NAME [--released-course]
"""

import argparse
import importlib
import json
import linecache
import sys
import types

from . import RELEASE

COURSE = "laguna_lab.notebooks.course"


def cells():
    """Each notebook's code cells, by its name."""
    stored = json.loads((RELEASE / "notebooks.json").read_text("utf-8"))
    return {name: ["".join(lines) for lines in notebook] for name, notebook in stored.items()}


def course_source():
    return (RELEASE / "course.py.txt").read_text("utf-8")


def execute(source, name, module):
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name  # so that tracebacks show it
    exec(compile(source, name, "exec"), vars(module))


def use_released_course():
    """Put the released course.py in place of today's, as for a user who kept a copy of it from a clone."""
    course = sys.modules[COURSE] = types.ModuleType(COURSE)
    course.__package__ = COURSE.rpartition(".")[0]
    execute(course_source(), "<released course.py>", course)
    importlib.import_module(course.__package__).course = course


def run(name):
    """As in Jupyter, the cells share a new `__main__`, and figures are drawn after each cell."""
    import matplotlib.pyplot as plt

    notebook = sys.modules["__main__"] = types.ModuleType("__main__")
    for number, source in enumerate(cells()[name], 1):
        execute(source, f"<{name}, cell {number}>", notebook)
        for figure in plt.get_fignums():
            plt.figure(figure).canvas.draw()
        plt.close("all")
    print(f"Ran {number} cells.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=list(cells()))
    parser.add_argument("--released-course", action="store_true", help="use the released course.py, not today's")
    arguments = parser.parse_args()
    if arguments.released_course:
        use_released_course()
    run(arguments.name)
