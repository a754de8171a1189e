"""Reading text and JSON, however an editor saved them."""

import codecs
import json
import logging
import math
from collections import Counter
from pathlib import Path
from typing import Any

from laguna_lab.errors import LagunaError, reading

log = logging.getLogger(__name__)

MAX_TEXT_BYTES = 256 << 20
OTHER_ENCODINGS = ["utf_16", "utf_32", "cp1252"]


def refuse_stand_in(path: Path, start: bytes) -> None:
    """Raise if a file's first bytes show a failed download: a Git LFS pointer or an HTML page."""
    if start.startswith(b"version https://"):
        raise LagunaError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if start.removeprefix(codecs.BOM_UTF8).lstrip().lower().startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        raise LagunaError(f"{path} is an HTML page, not the file itself. Download it again, from its raw address.")


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32 with a byte-order mark, or, with a warning, Windows-1252. Line ends become \\n."""
    data = bytearray()
    with reading(path), path.open("rb") as file:
        while len(data) <= MAX_TEXT_BYTES and (piece := file.read(1 << 20)):
            data += piece
    if len(data) > MAX_TEXT_BYTES:
        raise LagunaError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB for a text file.")

    text: str | None
    try:
        text, match = data.decode("utf-8-sig"), None  # first, since a detector may mistake UTF-8 for a code page
    except UnicodeDecodeError:
        from charset_normalizer import from_bytes

        match = from_bytes(data, cp_isolation=OTHER_ENCODINGS, threshold=math.inf, preemptive_behaviour=False).best()
        text = str(match) if match else None
    if text is None or "\0" in text:
        raise LagunaError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    if match and match.encoding == "cp1252":
        log.warning("%s is not UTF-8; reading it as Windows-1252.", path)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, optional: bool = False, unique_keys: bool = False) -> dict[str, Any]:
    """A file that holds one JSON object. An optional file that is absent reads as {}.

    If a key appears twice, the last value counts, unless `unique_keys` makes that an error.
    """

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise LagunaError(f"{path} has the key {repeated[0]!r:.60} twice. Give one another name.")
        return dict(pairs)

    if optional and not path.exists():
        return {}
    text = read_text(path)
    try:
        value = json.loads(text, object_pairs_hook=without_repeats if unique_keys else None)
    except (ValueError, RecursionError) as error:
        refuse_stand_in(path, text[:64].encode())
        raise LagunaError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise LagunaError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value
