"""Traces on disk: our own format, which is a zip of numpy arrays with no pickle, and CSV."""

import json
import os
import zipfile
import zlib
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import IO, Any

import numpy as np

from laguna_lab.errors import LagunaError, reading, user_path
from .saving import replacing
from .trace import COLUMNS, MAX_BYTES, CacheSnapshot, Trace
from .trace_lookalikes import kind_of_zip

FORMAT, VERSION = "laguna-lab trace", 2  # version 1 only lacks `on_device`, and two keys of `live`
BUNDLED = "granite-train", "granite-test", "granite-long-train", "granite-long-test"

TraceLike = Trace | str | os.PathLike[str]


def read_trace(source: TraceLike) -> Trace:
    """A trace file, a CSV file, or the name of a bundled trace. The kind of file is told from its content."""
    if isinstance(source, Trace):
        return source
    if not isinstance(source, str | os.PathLike):
        raise LagunaError(
            f"A trace is a file or one of {', '.join(BUNDLED)}, not {type(source).__name__}. "
            "lab.Trace.from_arrays makes one from an array of chosen experts."
        )
    path = user_path(source)
    if isinstance(source, str) and source.lower() in BUNDLED and not path.exists():
        with (resources.files("laguna_lab.data") / f"{source.lower()}.trace").open("rb") as bundled:
            return _read_arrays(bundled, path)
    with suppress(MemoryError), reading(path), path.open("rb") as file:
        if file.peek(4)[:4] == b"PK\x03\x04":
            return _read_arrays(file, path)
        from .trace_csv import read_csv  # imports pandas

        return read_csv(file, path)
    # Raised after the block, since a MemoryError's traceback would keep the arrays alive.
    raise LagunaError(f"There is not enough memory to read {path}. Free some memory, or use a shorter trace.")


def write_trace(trace: Trace, path: str | os.PathLike[str]) -> None:
    """As CSV if the name ends in .csv or .csv.gz, which keeps only the routing; otherwise as a trace file."""
    path = user_path(path)
    with replacing(path) as file:
        if path.name.lower().endswith((".csv", ".csv.gz")):
            from .trace_csv import write_csv  # imports pandas

            return write_csv(trace, file, compress=path.suffix.lower() == ".gz")
        names = "name", "shape", "sizes", "topics", "texts", "live", "on_device"
        about = {name: getattr(trace, name) for name in names}
        about |= {"format": FORMAT, "version": VERSION, "starts": [start[:4] for start in trace.starts]}
        emas = np.array([start.routing_ema for start in trace.starts], np.float64).reshape(-1, *trace.shape)
        arrays: dict[str, Any] = {"about": np.frombuffer(json.dumps(about).encode(), np.uint8), "routing_emas": emas}
        np.savez_compressed(file, allow_pickle=False, **arrays, **trace.columns)


def _read_arrays(file: IO[bytes], path: Path) -> Trace:
    try:
        with np.load(file, allow_pickle=False) as archive:
            if "about" not in archive:
                raise LagunaError(kind_of_zip(archive.zip.namelist()))
            if sum(member.file_size for member in archive.zip.infolist()) > MAX_BYTES:
                raise LagunaError(f"it unpacks to more than the limit of {MAX_BYTES >> 30} GiB")
            about = json.loads(archive["about"].tobytes())
            if about["format"] != FORMAT or about["version"] not in (1, VERSION):
                raise LagunaError(
                    f"it has version {about['version']!r:.20}, and this release reads 1 and 2; upgrade laguna-lab"
                )
            starts = [
                CacheSnapshot(
                    event, capacity, [(a, b) for a, b in cached], [(a, b) for a, b in pinned], ema.astype(np.float64)
                )
                for (event, capacity, cached, pinned), ema in zip(about["starts"], archive["routing_emas"], strict=True)
            ]
            layers, experts = about["shape"]
            return Trace(
                str(about["name"]),
                (layers, experts),
                {name: archive[name] for name in COLUMNS},
                {int(layer): size for layer, size in about["sizes"].items()},
                starts,
                {int(first): str(topic) for first, topic in about["topics"].items()},
                {int(token): str(text) for token, text in about["texts"].items()},
                {**about["live"]},
                [(layer, expert) for layer, expert in about.get("on_device", [])],
            )
    except LagunaError as error:
        raise LagunaError(f"Cannot use {path} as a trace: {str(error).rstrip('.')}.") from error
    except (
        *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError),
        *(ValueError, KeyError, TypeError, AttributeError, SyntaxError, OverflowError),
    ) as error:
        raise LagunaError(f"{path} is a damaged trace ({type(error).__name__}: {error}).") from error
