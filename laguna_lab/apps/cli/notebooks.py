"""Copies the course out of the package."""

import re
from importlib import resources
from pathlib import Path
from typing import Annotated

from typer import Argument

from laguna_lab.errors import user_path, writing
from laguna_lab.system.files import atomic_write
from .terminal import note

LINK_INTO_THE_CLONE = re.compile(rb"\[([^][]+)\]\(\.\./[^)]+\)")  # from a copy, it would lead nowhere


def notebooks(folder: Annotated[Path, Argument(help="Where to put them.")] = Path("laguna-notebooks")) -> None:
    """Copy the course's notebooks into a folder. Files that are already there are kept."""
    folder, course = user_path(folder), resources.files("laguna_lab.notebooks")
    sources = [each for each in course.iterdir() if each.name.endswith((".ipynb", ".md"))]
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        missing = [source for source in sources if not (folder / source.name).exists()]
        for source in missing:
            with atomic_write(folder / source.name) as file:  # a half-written one would be kept the next time
                file.write(LINK_INTO_THE_CLONE.sub(rb"\1", source.read_bytes()))
    kept = len(sources) - len(missing)
    note(
        f"Copied {len(missing)} of {len(sources)} files to {folder}." + (f" Kept {kept} as they were." if kept else "")
    )
    note(f'With the notebooks extra installed, open them with: jupyter lab "{folder}"')
