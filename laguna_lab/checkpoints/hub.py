"""Names of models, and fetching them from the Hugging Face hub."""

import re
import sys
import threading
from pathlib import Path
from typing import Any

from ..errors import LagunaError
from ..probes import Report
from .checkpoint import INDEX, read_spec, shard_names
from .files import read_json

NANO = "nano"  # comes with the package
SHORT_NAMES = {
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}

# What a checkpoint holds beside its weights. A container keeps these as they are.
SIDE_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)


def hub_id(name: str) -> str:
    """The hub id that `name` stands for, given that it is not a folder."""
    if name.lower() in SHORT_NAMES:
        return SHORT_NAMES[name.lower()]
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII):
        raise LagunaError(
            f"{name!r} is not a folder, a hub id (owner/name) or one of: {', '.join([*SHORT_NAMES, NANO])}."
        )
    return name


def download(repo: str, report: Report | None = None) -> tuple[Path, str]:
    """Fetch a checkpoint into the hub's own cache; returns its folder and revision."""
    print(f"Fetching {repo} from the Hugging Face hub.", file=sys.stderr)
    folder = _fetch(repo, [*SIDE_FILES, INDEX])
    read_spec(folder / "config.json")  # refuse an unsupported model before its weights are fetched
    shards = shard_names(read_json(folder / INDEX)) if (folder / INDEX).exists() else ["model.safetensors"]
    return _fetch(repo, shards, folder.name, report), folder.name


def download_config(repo: str) -> Path:
    return _fetch(repo, ["config.json"]) / "config.json"


def _reporting_bar(report: Report) -> Any:
    """The client tells of its progress only to a class of progress bars."""
    from huggingface_hub.utils import tqdm

    lock, most = threading.Lock(), 0

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "disable": True})
            self.counts_bytes = options.get("unit") == "B"

        def update(self, n: float | None = 1) -> None:
            nonlocal most
            with lock:
                self.n += n or 0
                if self.counts_bytes and self.total:  # one bar counts what arrived, and one what was written
                    most = max(most, int(self.n))
                    report("Downloading", min(most, int(self.total)), int(self.total))

        def refresh(self, *args: Any, **options: Any) -> None:  # the total has grown
            self.update(0)

    return Bar


def _fetch(repo: str, files: list[str], revision: str | None = None, report: Report | None = None) -> Path:
    from huggingface_hub import errors, snapshot_download  # slow to import, and a converted model never needs it

    try:
        bar = _reporting_bar(report) if report else None
        return Path(snapshot_download(repo, revision=revision, allow_patterns=files, tqdm_class=bar))
    except errors.RepositoryNotFoundError as error:
        remedy = "Check the name; for a private or gated model, set HF_TOKEN."
        raise LagunaError(f"{repo} is neither a folder nor a model that the hub offers you. {remedy}") from error
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        reason = str(error).strip().split("\n")[0] or type(error).__name__
        remedy = "Check the name and the connection, or give a folder."
        raise LagunaError(f"Cannot download {repo}. {remedy} ({reason})") from error
