"""Converts a checkpoint to a container, a few rows at a time. An interrupted conversion resumes from its journal."""

import hashlib
import itertools
import logging
import math
import shutil
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.kernels.formats.weight_format import Rounded
from laguna_lab.kernels.jit import default_threads
from laguna_lab.probes import Report
from laguna_lab.system.memory import keep_scratch_memory
from laguna_lab.weights.checkpoints.checkpoint import SIDE_FILES, UNROUNDED, TensorReader
from laguna_lab.weights.hub.shards import Shards, SourceChanged
from .folder_lock import WORK, discard, lock_destinations
from .footprint import Footprint, can_resume, carried_tensors, place_files
from .jobs import BadWeights, ConversionJob, ExpertMatrix, list_jobs
from .journal import Journal
from .library import stamps
from .manifest import Manifest
from .output import Output
from .precision import Choice, choose_precision
from .progress import progress_bars
from .sources import ModelSource, open_source
from .writer import publish_all, write_file

log = logging.getLogger(__name__)

MAX_THREADS = 8  # more than any disk keeps up with
CALIBRATED = "int3", "int4"  # the formats of experts that calibration can round to


class Calibrator(Protocol):
    """Quantizes experts using their activations on a text. It runs the model, so calibration/ implements it."""

    about: dict[str, Any]  # for the manifest: the settings that affect the output
    threads: int  # how many may call `round` at once

    def at(self, index: int, output: Output) -> AbstractContextManager[None]: ...

    def round(self, which: ExpertMatrix, matrix: np.ndarray, gate_up: np.ndarray | None, precision: str) -> Rounded: ...

    def report(self) -> None: ...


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
            manifest, jobs, calibrator = _plan(source, each, new_calibrator)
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
                _run(jobs, shards, output, report, calibrator)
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


def _plan(
    source: ModelSource,
    choice: Choice,
    new_calibrator: Callable[[ModelSource, Manifest], Calibrator] | None,
) -> tuple[Manifest, list[ConversionJob], Calibrator | None]:
    checkpoint, origin = source.checkpoint, {"name": source.checkpoint.name, "revision": source.revision}
    manifest = Manifest(checkpoint.spec, choose_precision(checkpoint.spec, choice, checkpoint.parts), origin, {})
    jobs = list_jobs(checkpoint, manifest, source.shards.stage_of, CALIBRATED if new_calibrator else ())
    if not new_calibrator:
        return manifest, jobs, None
    kinds = {part.kind for job in jobs if job.calibrated for part, _, _ in job.rows}
    if not kinds:
        why = "its experts keep their codes, or get a wider format. Ask for --experts int3, or leave it out"
        raise LagunaError(
            f"Calibration rounds experts to int3 or int4, and has nothing to do in {checkpoint.name}: "
            f"{why if manifest.records else 'it has no experts'}."
        )
    calibrator = new_calibrator(source, manifest)
    if rounded := sorted(kinds - {*UNROUNDED}):
        log.warning(
            "These experts are %s already, so they lose twice. Unrounded ones do better.", " and ".join(rounded)
        )
    return replace(manifest, source=origin | {"calibration": calibrator.about}), jobs, calibrator


def _run(
    jobs: list[ConversionJob], shards: Shards, output: Output, report: Report | None, calibrator: Calibrator | None
) -> None:
    journal, carried = output.journal, carried_tensors(jobs, shards)
    last_jobs, begun = {job.file: job for job in jobs}, {job.file for job in jobs[: journal.done]}
    written, total = sum(job.nbytes for job in jobs[: journal.done]), sum(job.nbytes for job in jobs)
    verb = "Calibrating" if calibrator else "Converting"
    with progress_bars(report) as show:
        while journal.stage < shards.stages:
            shards.enter(journal.stage, carried, show)
            show(verb, written, total)
            todo = [job for job in jobs[journal.done :] if job.stage == journal.stage]
            with closing(_results(todo, shards.fetch, output, calibrator)) as results:
                for job, rounded in zip(todo, results, strict=True):
                    if job.file not in begun:
                        output.create(job.file)
                        begun.add(job.file)
                    output.write(job.file, job.offset, rounded.tiles, job is last_jobs[job.file])
                    _count_rounding(journal, job, rounded)
                    journal.done += 1
                    output.save()
                    show(verb, written := written + job.nbytes, total)
            shards.leave(carried)
            journal.stage += 1
            output.save(now=True)  # the shard may be deleted only after this
    if calibrator:
        calibrator.report()


def _results(
    jobs: list[ConversionJob], fetch: TensorReader, output: Output, calibrator: Calibrator | None
) -> Generator[Rounded, None, None]:
    """Run jobs on threads, and yield the results in order. A calibrated layer waits for all earlier writes."""
    keep_scratch_memory()
    threads = calibrator.threads if calibrator else min(2 * default_threads(), MAX_THREADS)  # half wait for the disk
    for _, group in itertools.groupby(jobs, lambda job: calibrator and job.file):
        some, running = list(group), deque[Future[Rounded]]()
        which = next((job.calibrated for job in some if job.calibrated), None)
        with calibrator.at(which.layer, output) if calibrator and which else nullcontext():
            pool = ThreadPoolExecutor(threads)
            try:
                for job in some:
                    running.append(pool.submit(job.run, fetch, calibrator.round if calibrator else None))
                    if len(running) > 4 * threads:
                        yield running.popleft().result()
                while running:
                    yield running.popleft().result()
            finally:
                pool.shutdown(cancel_futures=True)


def _count_rounding(journal: Journal, job: ConversionJob, rounded: Rounded) -> None:
    if job.layout and (kinds := sorted({part.kind for part, _, _ in job.rows} - {*UNROUNDED})):
        what = f"{' and '.join(kinds)} to {job.layout.precision}{', codes kept' * job.only_repacks}"
        weights, error, size = journal.rounding.get(what, (0, 0.0, 0.0))
        journal.rounding[what] = [weights + rounded.weights, error + rounded.error, size + rounded.size]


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
