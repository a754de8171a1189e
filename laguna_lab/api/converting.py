"""`convert`: from a checkpoint, on disk or on the hub, to a container."""

import logging
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from laguna_lab.backends.precompile import compiling_for
from laguna_lab.calibration.layerwise import LayerwiseCalibrator
from laguna_lab.calibration.text import FIXED_CLOCK, CalibrationText
from laguna_lab.errors import LagunaError, reading, user_path
from laguna_lab.plan.sizes import parse_ram
from laguna_lab.probes import Report
from laguna_lab.system.consent import confirm_download
from laguna_lab.text.template import ChatTemplate, read_template
from laguna_lab.weights.container.container import Container, folder_list
from laguna_lab.weights.container.convert import convert_source
from laguna_lab.weights.container.folder_lock import ContainerExists
from laguna_lab.weights.container.footprint import Footprint
from laguna_lab.weights.container.library import container_for, is_export, locate
from laguna_lab.weights.container.manifest import Manifest, is_container, weights_bytes
from laguna_lab.weights.container.precision import Choice, follows
from laguna_lab.weights.container.sources import ModelSource
from .text_files import read_text_files

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def convert(
    source: PathLike,
    dest: PathLike | None = None,
    experts: str | None = None,
    dense: str | None = None,
    *,
    precision: Mapping[str, str] | None = None,
    chat_template: PathLike | None = None,
    drives: Sequence[PathLike] = (),
    yes: bool = False,
    calibrate: bool = False,
    calibration_text: PathLike | None = None,
    ram: str | int | None = None,
    fast: bool = False,
) -> Path:
    """Convert a checkpoint (a folder, a GGUF file, a hub id or a short name) into a container, or resume that.

    `dest` is a new or empty folder; without it, the container goes where `load(source)` finds it. With `drives`, more
    such folders, the layers' experts are spread over them all. `yes` agrees to a large download.

    `calibrate` rounds int3 and int4 experts for the activations of a bundled text, or of the file `calibration_text`.
    Calibration takes up to `ram` of memory.
    """
    choice = Choice(experts, dense, {} if precision is None else precision, fast=fast)
    calibration = {"calibrate": calibrate, "calibration_text": calibration_text, "ram": ram}
    return convert_and_report(source, dest, choice, chat_template, drives, yes, **calibration)  # type: ignore[arg-type]


def convert_and_report(
    source: PathLike,
    dest: PathLike | None,
    choice: Choice,
    chat_template: PathLike | None = None,
    drives: Sequence[PathLike] = (),
    yes: bool = False,
    report: Report | None = None,
    *,
    calibrate: bool = False,
    calibration_text: PathLike | None = None,
    ram: str | int | None = None,
    precompile: bool = False,
    check: Callable[[Manifest], object] = lambda manifest: None,
) -> Path:
    """`convert`, with what the apps need too.

    `report` hears of progress. `check` refuses the model by raising, before its weights are fetched. With `precompile`,
    the model's kernels are compiled during the download.
    """
    template = None if chat_template is None else read_template(chat_template)
    if not isinstance(calibrate, bool | np.bool_):
        raise LagunaError(
            f"calibrate must be True or False, not {reprlib.repr(calibrate)}. A file is calibration_text."
        )
    text = CalibrationText.read(calibration_text) if calibrate or calibration_text is not None else None
    if ram is not None and not text:
        raise LagunaError("ram has no meaning here: only calibration takes much memory.")
    ram_bytes = parse_ram(ram)
    with reading(source):
        found = locate(source)
        if isinstance(found, Path) and (is_container(found) or is_export(found)):
            kind = "already a container" if is_container(found) else "an ONNX export"
            raise LagunaError(f"{found} is {kind}. Convert from the original checkpoint.")
        folders = [container_for(found) if dest is None else user_path(dest), *folder_list(drives)]
    if dest is None and len(folders) > 1:
        raise LagunaError("To spread a model over drives, give its own folder too.")

    def texts_of(opened: ModelSource) -> dict[str, bytes]:
        tokenizer, own, _ = read_text_files(opened.texts, opened.checkpoint.spec.vocab_size)
        if tokenizer and not own.exists and template is None:
            log.warning("%s has no usable chat template. To chat with it, give one with --chat-template.", found)
        return {} if template is None else {"chat_template.jinja": template.encode()}

    def confirm(manifest: Manifest, footprint: Footprint) -> None:
        check(manifest)
        if not yes:
            sizes = footprint.download_bytes, weights_bytes(manifest), footprint.peak_bytes(manifest)
            confirm_download(str(found), *sizes, folders[0])

    def new_calibrator(opened: ModelSource, manifest: Manifest) -> LayerwiseCalibrator:
        tokenizer, chat, _ = read_text_files(opened.texts, manifest.spec.vocab_size, template, FIXED_CLOCK)
        if not (tokenizer and text):
            raise LagunaError(f"{found} has no tokenizer, so it cannot be calibrated on a text.")
        sequences = text.sequences(tokenizer, chat, manifest.spec.max_positions)
        return LayerwiseCalibrator(manifest, sequences, text.name, ram_bytes)

    calibration = new_calibrator if text else None
    convert_source(
        found,
        folders,
        choice,
        texts_of=texts_of,
        confirm=confirm,
        report=report,
        new_calibrator=calibration,
        meanwhile=compiling_for if precompile else nullcontext,
    )
    return folders[0]


def pull(source: PathLike, choice: Choice, **options: Any) -> tuple[Path, bool]:
    """Convert a model into the models folder, unless it is there. Returns its container, and whether that is new.

    `options` are those of `convert_and_report`. If an existing container was made with other settings, this raises.
    """
    with reading(source):
        folder = container_for(locate(source))
        if not is_container(folder):
            with suppress(ContainerExists):  # another process got there first
                return convert_and_report(source, folder, choice, **options), True
    manifest, template = Manifest.read(folder), options.get("chat_template")
    calibrate = options.get("calibrate") or options.get("calibration_text")
    if (
        not follows(manifest.spec, manifest.precision, choice)
        or (calibrate and "calibration" not in manifest.source)
        or (template and read_template(template) != ChatTemplate(folder, {}).source)
    ):
        raise LagunaError(
            f"{folder} holds this model with other settings. `laguna-lab remove` it first, or give `convert` a folder."
        )
    return folder, False


def open_container(
    name_or_path: PathLike, drives: Sequence[Path], yes: bool = False, *, fast: bool = False, **options: Any
) -> Container:
    """The model's container, converted first if need be. `options` are those of `convert_and_report`."""
    with reading(name_or_path):
        return Container(pull(name_or_path, Choice(fast=fast), yes=yes, **options)[0], drives)
