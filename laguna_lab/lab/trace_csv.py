"""Traces as CSV: a row for each expert that a token chose."""

import gzip
import io
import zlib
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.system.text_files import marked_encoding
from .trace import MAX_LAYERS, Trace
from .trace_rows import to_events


def write_csv(trace: Trace, file: Any, compress: bool) -> None:
    """Only numbers and two fixed words, so that a spreadsheet finds no formula in it."""
    new_chunk = np.diff(trace["layer"], prepend=MAX_LAYERS) <= 0
    columns = {
        "step": trace.pick_tokens,
        "layer": trace.of_picks("layer"),
        "expert": trace["experts"],
        "weight": trace["weights"],
        "phase": np.where(trace.of_picks("prefill"), b"prefill", b"decode"),
        "chunk": (np.cumsum(new_chunk) - 1).repeat(trace["pick_count"]),
    }
    if trace["tokens"].max() >= 0:
        columns["token"] = trace["tokens"][trace.pick_tokens]
    columns = {name: column for name, column in columns.items() if len(column)}
    with gzip.open(file, "wb", 6) if compress else nullcontext(file) as out:
        if trace.route_bias:
            out.write(f"# Recorded with a route bias of {trace.route_bias:g}\n".encode())
        out.write(",".join(columns).encode() + b"\n")
        for first in range(0, len(trace["experts"]), 100_000):
            rows = zip(
                *(column[first : first + 100_000].astype(str).tolist() for column in columns.values()), strict=True
            )
            out.write("".join(",".join(row) + "\n" for row in rows).encode())


def read_csv(file: Any, path: Path) -> Trace:
    from .csv_columns import read_columns  # imports pandas

    try:
        binary = gzip.open(file) if file.peek(2)[:2] == b"\x1f\x8b" else file  # noqa: SIM115  (closed with the wrapper)
        # Only digits and column names matter, so bytes of another encoding in the other columns do no harm.
        marked = marked_encoding(binary.peek(4))
        with io.TextIOWrapper(binary, marked or "utf-8", "replace" if marked else "surrogateescape") as text:
            return to_events(read_columns(text, path), path)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise LagunaError(f"{path} is a damaged gzip file: {error}.") from error
