"""Plans a conversion's jobs, and runs them on threads, with or without calibration."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.kernels.formats.weight_format import Rounded
from laguna_lab.kernels.jit import default_threads
from laguna_lab.probes import Report
from laguna_lab.system.memory import keep_scratch_memory
from laguna_lab.weights.checkpoints.checkpoint import UNROUNDED, TensorReader
from laguna_lab.weights.hub.shards import Shards
from .footprint import carried_tensors
from .jobs import ConversionJob, ExpertMatrix, list_jobs
from .journal import Journal
from .manifest import Manifest
from .output import Output
from .precision import Choice, choose_precision
from .progress import progress_bars
from .sources import ModelSource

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


def plan_jobs(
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


def run_jobs(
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
