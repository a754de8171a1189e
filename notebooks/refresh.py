"""Runs the notebooks as a new user would, and stores their outputs.

python notebooks/refresh.py [--check] [NOTEBOOK...]
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient

from laguna_lab.kernels.jit import compile_kernels

FOLDER = Path(__file__).parent.resolve()
MOST_MEMORY, MOST_BYTES = 10**9, 10**6
PEAK = "from laguna_lab.plan.available import peak_rss_bytes as _peak; print(_peak())"


def run(path: Path, work: str) -> tuple[Any, int]:
    """The notebook with new outputs, and its peak memory. A cell that fails raises."""
    notebook = nbformat.read(path, 4)
    notebook.cells.append(nbformat.v4.new_code_cell(PEAK))
    options: dict[str, Any] = {
        "record_timing": False,
        "coalesce_streams": True,
        "store_widget_state": False,
        "timeout": 600,
    }
    NotebookClient(notebook, kernel_name="python3", resources={"metadata": {"path": work}}, **options).execute()
    peak = int(notebook.cells.pop().outputs[0].text)
    for cell in notebook.cells:
        if cell.cell_type == "code":  # progress bars, and what they leave behind, mean nothing on a stored page
            cell.outputs = [out for out in cell.outputs if out.get("name") != "stderr" and not _is_progress(out)]
    notebook.metadata.language_info = {"name": "python"}
    return notebook, peak


def _is_progress(output: Any) -> bool:
    return output.output_type == "display_data" and "image/png" not in output.data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(FOLDER.glob("*.ipynb")))
    parser.add_argument("--check", action="store_true", help="run them, and store nothing")
    arguments, faults = parser.parse_args(), []
    compile_kernels()  # so that no notebook's time or output holds the first compile
    with tempfile.TemporaryDirectory() as work:
        os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=f"{work}/hub", LAGUNA_LAB_MODELS=f"{work}/models")
        for path in arguments.notebooks:
            began = time.monotonic()
            notebook, peak = run(path, work)
            text = nbformat.writes(notebook) + "\n"
            print(f"{path.name:42}{time.monotonic() - began:4.0f} s {peak / 1e6:5.0f} MB {len(text) // 1000:4} kB")
            if peak > MOST_MEMORY or len(text.encode()) > MOST_BYTES:
                faults.append(f"{path.name} takes too much memory, or is too large.")
            elif any(f"{place}{os.sep}" in text for place in (work, FOLDER.parent, Path.home(), sys.prefix)):
                faults.append(f"{path.name} shows a path of this machine.")
            elif not arguments.check:
                path.write_text(text, "utf-8")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
