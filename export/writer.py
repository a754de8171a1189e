"""Writes an export graph by graph. An interrupted export resumes.

A journal lists the files that are whole. It becomes the manifest, by a rename, once it lists them all.
"""

import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from laguna_lab.api import PathLike, convert_and_report, open_container
from laguna_lab.api.gpu_check import is_checked
from laguna_lab.api.gpu_reference import compute_reference
from laguna_lab.backends.onnx import offload
from laguna_lab.backends.onnx.dependents import record_dependency
from laguna_lab.backends.onnx.export_folder import AGAIN, MODEL_FILE, MOVE, REFERENCE, WHOLE_FILE, Export
from laguna_lab.backends.onnx.exportable import exportable, qmoe_misfit
from laguna_lab.backends.onnx.finding import warn_if_it_cannot_run_here
from laguna_lab.backends.onnx.targets import Target, check_placement, find_target
from laguna_lab.errors import DamagedFile, LagunaError, writing
from laguna_lab.kernels.formats.table import PLAIN_FORMATS
from laguna_lab.kernels.jit import thread_count
from laguna_lab.lab.trace_files import TraceLike
from laguna_lab.plan.sizes import parse_ram
from laguna_lab.probes import Report
from laguna_lab.system.files import TEMP_SUFFIX, atomic_write, free_disk_bytes, rename
from laguna_lab.system.text_files import read_json
from laguna_lab.weights.checkpoints.checkpoint import SIDE_FILES
from laguna_lab.weights.container.checksums import hash_file
from laguna_lab.weights.container.container import Container, folder_list
from laguna_lab.weights.container.folder_lock import lock_folder, visible_entries
from laguna_lab.weights.container.library import EXPORT_JOURNAL, EXPORT_MANIFEST, is_export, locate
from laguna_lab.weights.container.manifest import CURE, MANIFEST, Manifest, is_container
from laguna_lab.weights.container.precision import Choice
from laguna_lab.weights.container.progress import progress_bar
from laguna_lab.weights.container.verify import sound_text_folder
from laguna_lab.weights.container.writer import write_file
from .graphs import build_graphs
from .hot_choice import HotChoice

log = logging.getLogger("laguna_lab.export")

_GRAPH_FILES = re.compile(rf"(layer-\d+|hot-\d+|embedding|head|{MOVE})\.(onnx|safetensors)")


def export(
    model: PathLike,
    dest: PathLike,
    target: str = "cpu",
    experts: str | None = None,
    *,
    accuracy_level: int | None = None,
    device_experts: int | None = None,
    vram: str | int | None = None,
    context: int | None = None,
    trace: TraceLike | None = None,
    drives: Sequence[PathLike] = (),
    yes: bool = False,
    ram: str | int | None = None,
    threads: int | None = None,
    report: Report | None = None,
) -> Path:
    """Export a model into the new or empty folder `dest`, or finish the export that is there.

    A `hot` export holds `device_experts` experts, or as many as fit `vram` beside `context`. They are the most used in
    `trace`, or else in the usage profile. `ram` and `threads` are for the numba engine, which makes the reference of
    the GPU check. `report` hears of the progress.
    """
    parse_ram(ram), thread_count(threads)  # bad values are refused before the long part
    chosen = find_target(target)
    experts = check_placement(chosen, chosen.placements[0] if experts is None else experts)
    levels = (4, 0) if chosen.name == "cpu" else (0,)
    if accuracy_level is not None and (type(accuracy_level) is not int or accuracy_level not in levels):
        allowed = " or ".join(map(str, levels))
        raise LagunaError(f"accuracy_level must be {allowed} for {target}, not {accuracy_level!r}.")
    if experts != "hot" and any(each is not None for each in (device_experts, vram, context, trace)):
        raise LagunaError("device_experts, vram, context and trace choose the experts of --experts hot.")
    choice = HotChoice(chosen, device_experts, vram, context, trace) if experts == "hot" else None
    folder = folder_list([dest])[0]

    def check(manifest: Manifest) -> None:
        exportable(manifest, chosen)
        if experts == "offload":
            offload.require(manifest)

    with writing(folder):
        _check_free(folder)  # before what may be a long download
        warn_if_it_cannot_run_here(chosen)
        source = open_container(model, folder_list(drives), yes, check=check)
        check(source.manifest)  # a container that was already there has not been checked
        container = source if experts == "host" else _fit_for_qmoe(source, model, yes, chosen)
        hot = choice.experts(container.manifest, source.manifest) if choice else ()
        paths = [str(container.folder.resolve())]
        with suppress(ValueError):  # Windows has no relative path to another drive
            paths.insert(0, Path(os.path.relpath(paths[0], folder.resolve())).as_posix())
        level = levels[0] if accuracy_level is None else accuracy_level
        wanted = Export(folder, exportable(container.manifest, chosen), chosen, experts, level, paths, {}, hot)
        if container.manifest.spec.mtp:
            log.warning("The MTP layer is left out. It only drafts, so the export gives the same output without it.")
        folder.mkdir(parents=True, exist_ok=True)
        with lock_folder(folder):
            _check_free(folder)  # again: another process may have written while we waited
            if not is_export(folder):
                _write(wanted, container, ram, threads, report)
            elif (existing := Export.read(folder)).settings == wanted.settings:
                existing.check_graphs()
                sound_text_folder([folder], existing.files, AGAIN)
            else:
                raise LagunaError(f"{folder} already holds another export. Delete it first, or give another folder.")
    record_dependency(wanted, container.folder)
    return folder


def _fit_for_qmoe(container: Container, model: PathLike, yes: bool, target: Target) -> Container:
    """If QMoE cannot hold the checkpoint's block types, requantize them into a second container."""
    if qmoe_misfit(exportable(container.manifest, target), target):
        has_blocks = container.manifest.formats - {each.name for each in PLAIN_FORMATS}
        if has_blocks and locate(model) != container.folder:
            if not is_container(plain := container.folder.with_name(f"{container.folder.name}-plain")):
                convert_and_report(model, plain, Choice(formats_of=1), yes=yes)
            container = Container(plain)
        if what := qmoe_misfit(container.manifest.without_mtp(), target):
            raise LagunaError(
                f"These experts are {what}, and QMoE has no place for that. "
                "Export with --experts host, or convert with --experts int8 first."
            )
    return container


def _check_free(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise LagunaError(f"{folder} is a file. An export is a folder: give a new or an empty one.")
    names = visible_entries(folder) - {EXPORT_JOURNAL + TEMP_SUFFIX} if folder.exists() else set()
    if names and EXPORT_JOURNAL not in names and not is_export(folder):
        raise LagunaError(f"{folder} is not empty. Give a new or an empty folder.")


def _write(
    export: Export, container: Container, ram: str | int | None, threads: int | None, report: Report | None
) -> None:
    folder, files = export.folder, export.files
    container.checksums()  # before version 3 they are computed now, with their own progress bar
    text_folder = sound_text_folder(container.folders, container.manifest.files, CURE)
    files |= _finished_files(export)
    graphs = {name: graph for name, graph in build_graphs(export, container).items() if f"{name}.onnx" not in files}
    for path in list(folder.iterdir()):
        is_unfinished = _GRAPH_FILES.fullmatch(path.name) and path.name not in files
        if is_unfinished or path.name in (MODEL_FILE, REFERENCE, *SIDE_FILES):
            path.unlink()
    texts = {name: text_folder / name for name in SIDE_FILES if (text_folder / name).exists()}
    weights = sum(graph.weight_bytes for graph in graphs.values())
    needed = weights + sum(path.stat().st_size for path in texts.values()) + (len(graphs) + 13 << 16)
    if needed > (free := free_disk_bytes(folder)):
        message = f"The export needs {needed / 1e9:.1f} GB more, but {folder} has {free / 1e9:.1f} GB."
        has_experts = bool(export.model.records) and export.experts != "host"
        raise LagunaError(message + " With --experts host, the experts are not copied." * has_experts)
    _record(export)
    with progress_bar("Exporting", weights, report) as advance:
        for name, graph in graphs.items():
            weights_file, graph_file = f"{name}.safetensors", f"{name}.onnx"
            if name != MOVE:
                files[weights_file] = write_file(folder / weights_file, graph.weights_file(), WHOLE_FILE, advance)
            files[graph_file] = write_file(folder / graph_file, [graph.graph_file(weights_file)], WHOLE_FILE)
            _record(export)
    if is_checked(export.target):  # last, so that a resumed export does not compute it twice
        _write_reference(export, container, ram, threads, report)
    for name, path in (texts | {MODEL_FILE: container.folder / MANIFEST}).items():
        files[name] = write_file(folder / name, [path.read_bytes()])
    _record(export)
    rename(folder / EXPORT_JOURNAL, folder / EXPORT_MANIFEST)


def _write_reference(
    export: Export, container: Container, ram: str | int | None, threads: int | None, report: Report | None
) -> None:
    try:
        reference = compute_reference(container, ram, threads, report)
    except DamagedFile:
        raise
    except LagunaError as error:
        log.warning("The export gets no reference, so its GPU check will need the container. %s", error)
    else:
        export.files[REFERENCE] = write_file(export.folder / REFERENCE, reference.file_pieces(), WHOLE_FILE)


def _record(export: Export) -> None:
    with atomic_write(export.folder / EXPORT_JOURNAL, sole_writer=True) as file:
        file.write(export.to_json().encode())


def _finished_files(export: Export) -> dict[str, Any]:
    """The entries of the files that an interrupted run of the same export finished, if they are still intact."""
    with suppress(LagunaError, KeyError, TypeError, AttributeError):
        journal = read_json(export.folder / EXPORT_JOURNAL)
        if export.settings.items() <= journal.items():
            files = {name: entry for name, entry in journal["files"].items() if _GRAPH_FILES.fullmatch(name)}
            now = {name: hash_file(path, WHOLE_FILE) for name in files if (path := export.folder / name).exists()}
            broken = {Path(name).stem for name in files if now.get(name, {}).get("sha256") != files[name]["sha256"]}
            return {name: entry for name, entry in now.items() if Path(name).stem not in broken}
    return {}
