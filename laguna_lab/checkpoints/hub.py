"""Names of models, and one revision of a repository on the Hugging Face hub.

huggingface_hub supplies the address, the token and the connection. Its own downloader is not used for weights: after a
kill it starts the shard again, and leaves the half that it had behind.
"""

import re
import reprlib
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from ..errors import LagunaError
from .files import MAX_TEXT_BYTES

NANO = "nano"  # comes with the package
SHORT_NAMES = {
    "laguna-s": "poolside/Laguna-S-2.1-INT4",
    "laguna-xs": "poolside/Laguna-XS-2.1-INT4",
    "laguna-xs.2": "poolside/Laguna-XS.2-INT4",
    "laguna-m": "poolside/Laguna-M.1-FP8",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "olmoe": "allenai/OLMoE-1B-7B-0125-Instruct",
    "qwen3-moe": "Qwen/Qwen3-30B-A3B",
}
PAUSES = 0.1, 0.2, 0.5, 1, 2, 4, 8, 15  # seconds before each new try, while no bytes arrive

Result = TypeVar("Result")


class Unreachable(LagunaError):
    """The error for a hub that does not answer, as opposed to one that refuses."""


def hub_id(name: str) -> str:
    """The hub id that `name` stands for, given that it is not a path."""
    if name.lower() in SHORT_NAMES:
        return SHORT_NAMES[name.lower()]
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) or name.lower().endswith(".gguf"):
        names = ", ".join([*SHORT_NAMES, NANO])
        raise LagunaError(f"{name!r} is not a folder, a file, a hub id (owner/name) or one of: {names}.")
    return name


def cached_snapshot(repo: str) -> Path | None:
    """The folder in the hub's own cache, if the user has fetched this model with another program."""
    from huggingface_hub import try_to_load_from_cache  # slow to import, and a converted model never needs it

    with suppress(ValueError, OSError):
        if isinstance(config := try_to_load_from_cache(repo, "config.json"), str):
            return Path(config).parent
    return None


@dataclass(frozen=True)
class HubFile:
    """A file's size and checksum, as the hub lists them. Only LFS files have a checksum."""

    nbytes: int
    sha256: str | None


class Repository:
    """One revision of a model on the Hugging Face hub: its list of files, and reads of them that retry."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        """With no revision, the latest one. All later requests name it, so a new upload cannot mix in."""
        from huggingface_hub import HfApi, RepoFile

        self.name, api = name, HfApi()
        self.revision = revision or str(self._ask(lambda: api.model_info(name, timeout=30).sha, PAUSES[:4]))
        if not re.fullmatch(r"[0-9a-f]{40,64}", self.revision):
            raise LagunaError(f"The hub gives {reprlib.repr(self.revision)} as the revision of {name}.")
        self.files = {
            each.path: HubFile(each.size, each.lfs.sha256 if each.lfs else None)
            for each in self._ask(lambda: list(api.list_repo_tree(name, revision=self.revision)), PAUSES[:6])
            if isinstance(each, RepoFile)
        }
        if "config.json" not in self.files:
            remedy = "If it holds GGUF files, fetch one with `hf download` and give its path."
            raise LagunaError(f"{name} has no config.json. {remedy}")

    def cached(self, file: str) -> Path | None:
        """The user's own copy of a file, which we read and never change."""
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(found) if isinstance(found, str) and Path(found).stat().st_size == self.files[file].nbytes else None

    def text(self, file: str) -> bytes:
        if self.files[file].nbytes > MAX_TEXT_BYTES:
            raise LagunaError(f"{self.name}/{file} is over the limit of {MAX_TEXT_BYTES >> 20} MiB for a text file.")
        return self.read(file, 0, self.files[file].nbytes)

    def read(self, file: str, start: int, stop: int) -> bytes:
        if own := self.cached(file):
            with own.open("rb") as opened:
                opened.seek(start)
                return opened.read(stop - start)
        return b"".join(self.stream(file, start, stop))

    def stream(self, file: str, start: int, stop: int) -> Iterator[bytes]:
        """These bytes of a file. A dropped connection is made again, from where it broke."""
        stop, failures = min(stop, self.files[file].nbytes), 0
        while start < stop:
            try:
                for piece in self._get(file, start, stop):
                    start, failures = start + len(piece), 0
                    yield piece
            except Exception as error:  # the client raises its HTTP library's errors as well as its own
                self._pause(error, PAUSES[failures:], file)
                failures += 1

    def _get(self, file: str, start: int, stop: int) -> Iterator[bytes]:
        from huggingface_hub import constants, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

        headers = {**build_hf_headers(), "Accept-Encoding": "identity"}
        if (start, stop) != (0, self.files[file].nbytes):
            headers["Range"] = f"bytes={start}-{stop - 1}"
        url, timeout = hf_hub_url(self.name, file, revision=self.revision), constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as response:
            hf_raise_for_status(response)
            at = start if response.status_code == 206 else 0  # a mirror may ignore the range
            for piece in response.iter_bytes():
                if wanted := piece[max(start - at, 0) : stop - at]:
                    yield wanted
                if (at := at + len(piece)) >= stop:
                    return
        raise ConnectionError(f"it ends at byte {at:,} of {self.files[file].nbytes:,}")

    def _ask(self, request: Callable[[], Result], pauses: tuple[float, ...]) -> Result:
        try:
            return request()
        except Exception as error:
            self._pause(error, pauses)
        return self._ask(request, pauses[1:])

    def _pause(self, error: Exception, pauses: tuple[float, ...], file: str = "") -> None:
        """Wait before the next try, or raise if there is to be none."""
        from huggingface_hub import errors

        what = f"{self.name}/{file}".rstrip("/")
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            raise LagunaError(f"{self.name} is gated. Accept its terms on its hub page, and set HF_TOKEN.") from error
        if isinstance(error, errors.HFValidationError) or (status and status < 500 and status not in (408, 429)):
            remedy = "Check the name; for a private or gated model, set HF_TOKEN."
            kind = "not a file" if file else "neither a folder nor a model"
            raise LagunaError(f"{what} is {kind} that the hub offers you. {remedy}") from error
        if not pauses or isinstance(error, errors.OfflineModeIsEnabled):
            reason = str(error).strip().split("\n")[0] or type(error).__name__
            raise Unreachable(f"Cannot download {what}. Check the connection, or give a folder. ({reason})") from error
        time.sleep(pauses[0])
