"""What code writes into the notebooks' prose: diagrams, and listings of the engine. refresh.py calls it."""

import base64
import re
from typing import Any

from . import beyond_diagrams, engine_diagrams, lab_diagrams, model_diagrams
from .listings import listing

DIAGRAMS = {**model_diagrams.DIAGRAMS, **engine_diagrams.DIAGRAMS, **lab_diagrams.DIAGRAMS, **beyond_diagrams.DIAGRAMS}


def fill(cell: Any) -> None:
    """Bring a Markdown cell up to date. It asks for a diagram by `![alt text](attachment:NAME.png)`.

    One whose metadata has `"listing": "FILE::NAME"` becomes that function or class.
    """
    if "listing" in cell.metadata:
        cell.source = listing(cell.metadata["listing"])
    if names := re.findall(r"\(attachment:(\w+)\.png\)", cell.source):
        pictures = {name: base64.b64encode(DIAGRAMS[name]().png()).decode() for name in names}
        cell.attachments = {f"{name}.png": {"image/png": picture} for name, picture in pictures.items()}
