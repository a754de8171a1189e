"""Copies the course out of the package."""

import re
from importlib import resources
from pathlib import Path
from typing import Annotated

from typer import Argument

from laguna_lab.errors import LagunaError, user_path
from laguna_lab.system.files import atomic_write
from .terminal import note

LINK_INTO_THE_CLONE = re.compile(rb"\[([^][]+)\]\(\.\./[^)]+\)")  # from a copy, it would lead nowhere


def notebooks(folder: Annotated[Path, Argument(help="Where to put them.")] = Path("laguna-notebooks")) -> None:
    """Copy the course's notebooks into a folder. Files that are already there are kept."""
    folder, kept = user_path(folder), 0
    sources = [
        each for each in resources.files("laguna_lab.notebooks").iterdir() if each.name.endswith((".ipynb", ".md"))
    ]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for source in sources:
            if (folder / source.name).exists():
                kept += 1
            else:
                with atomic_write(folder / source.name) as file:  # a half-written one would be kept the next time
                    file.write(LINK_INTO_THE_CLONE.sub(rb"\1", source.read_bytes()))
    except OSError as error:
        raise LagunaError(f"Cannot write {error.filename or folder}: {error.strerror or error}.") from error
    note(
        f"Copied {len(sources) - kept} of {len(sources)} files to {folder}"
        + (f", and kept {kept} that were there." if kept else ".")
    )
    note(f'With the notebooks extra installed, open them with: jupyter lab "{folder}"')
