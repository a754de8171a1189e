"""The checkpoints that come with the package: nano, and an MTP layer that was trained for it."""

from importlib import resources
from pathlib import Path

NANO, NANO_MTP = BUNDLED = "nano", "nano-mtp"


def bundled_folder(name: str) -> Path:
    return Path(str(resources.files("laguna_lab.data"))) / name


def base_of(folder: Path) -> Path | None:
    """nano-mtp's folder holds only a config and what it adds. Its other weights and its text files are nano's."""
    return bundled_folder(NANO) if folder.resolve() == bundled_folder(NANO_MTP).resolve() else None
