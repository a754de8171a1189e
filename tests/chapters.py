"""The course's stored notebooks, as text."""

import json
from pathlib import Path

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def cells_of(path, kind):
    cells = json.loads(path.read_text("utf-8"))["cells"]
    return [cell | {"source": "".join(cell["source"])} for cell in cells if cell["cell_type"] == kind]


def prose_of(path):
    """Without the listings."""
    return "\n\n".join(cell["source"] for cell in cells_of(path, "markdown") if "listing" not in cell["metadata"])
