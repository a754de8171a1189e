"""Converts a checkpoint to a container, a few rows at a time. An interrupted conversion resumes from its journal."""

import hashlib
import logging
import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from laguna_lab.probes import Report
from laguna_lab.weights.checkpoints.checkpoint import SIDE_FILES
from laguna_lab.weights.hub.shards import SourceChanged
from .folder_lock import WORK, discard, lock_destinations
from .footprint import Footprint, can_resume, place_files
from .jobs import BadWeights
from .journal import Journal
from .library import stamps
from .manifest import Manifest
from .output import Output
from .precision import Choice
from .running import Calibrator, plan_jobs, run_jobs
from .sources import ModelSource, open_source
from .writer import publish_all, write_file

log = logging.getLogger(__name__)


def convert_source(
    found: Path | str,
    folders: list[Path],
    choice: Choice,
    *,
    texts_of: Callable[[ModelSource], dict[str, bytes]],
    confirm: Callable[[Manifest, Footprint], None],
    report: Report | None = None,
    new_calibrator: Callable[[ModelSource, Manifest], Calibrator] | None = None,
    meanwhile: Callable[[Manifest], AbstractContextManager[object]] = nullcontext,
) -> None:
    """Write the container of what `locate` found into `folders`.

    `texts_of` checks the text files, and returns any replacements. `confirm` may raise, before any weight is fetched.
    `meanwhile` is a context manager around the conversion, for background work such as compiling kernels.
    """
    identity, work = found if isinstance(found, str) else str(found.resolve()), folders[0] / WORK
    with lock_destinations(folders, identity):
        earlier = Journal.read(folders[0])
        work.mkdir(exist_ok=True)
        source = open_source(found, work, earlier.revision if earlier else None)
        shards = source.shards
        texts = {name: (source.texts / name).read_bytes() for name in SIDE_FILES if (source.texts / name).exists()}
        texts |= texts_of(source)
        # A stored journal may be from a release that requantized all block types. It resumes with that choice.
        for each in (replace(choice, keep_blocks=False), choice) if earlier and not new_calibrator else (choice,):
            manifest, jobs, calibrator = plan_jobs(source, each, new_calibrator)
            recipe = manifest, stamps(found), [folder.resolve() for folder in folders], [job.stage for job in jobs]
            key = hashlib.sha256(ascii(recipe).encode()).hexdigest()
            if earlier and earlier.key == key:
                break
        footprint = Footprint.of(jobs, source, work)
        if earlier and earlier.key == key and can_resume(earlier, folders, manifest, jobs, footprint):
            journal = earlier
        else:
            if earlier:
                log.warning("The source, the settings or the files in %s have changed, so it starts again.", folders[0])
            else:
                place_files(folders, manifest, footprint)  # no use asking, if there is no room
            confirm(manifest, footprint)  # until now, nothing of an earlier attempt is lost
            for folder in folders:
                discard(folder, keep_downloads=True)
            journal = Journal(identity, source.revision, key, place_files(folders, manifest, footprint))
        with meanwhile(manifest), _keeping_progress(folders):
            with closing(shards), closing(Output(folders, manifest.entries(), journal)) as output:
                journal.save(folders)
                run_jobs(jobs, shards, output, report, calibrator)
            _finish(folders, replace(manifest, files=output.manifest_files()), journal, texts)


@contextmanager
def _keeping_progress(folders: list[Path]) -> Iterator[None]:
    """After a failure, what was written stays for the next attempt, unless the weights themselves are at fault."""
    try:
        yield
    except (BadWeights, SourceChanged):
        for folder in folders:
            discard(folder)
        raise
    except BaseException:
        log.warning("What is done so far stays in %s. The same command goes on from there.", folders[0])
        raise


def _finish(folders: list[Path], manifest: Manifest, journal: Journal, texts: dict[str, bytes]) -> None:
    files = {name: write_file(folders[0] / name, [text]) for name, text in texts.items()}
    rounding: dict[str, Any] = {
        what: {"weights": weights, "error": float(f"{math.sqrt(error / size):.3g}")}
        for what, (weights, error, size) in sorted(journal.rounding.items())
        if error and size
    }
    for what, each in rounding.items():
        verb = "Only the scales were rounded" if what.endswith("kept") else "Rounded again"
        log.warning("%s: %s, %s weights, error %.2g%% (RMS).", verb, what, f"{each['weights']:,}", 100 * each["error"])
    shutil.rmtree(folders[0] / WORK)
    source = manifest.source | ({"rounding": rounding} if rounding else {})
    publish_all(folders, replace(manifest, source=source, files=files | manifest.files))
