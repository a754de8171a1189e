"""`convert` and `load`, which with `Model` in loaded.py are the public API. They wire the other packages together."""

import logging
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from laguna_lab.backends.cluster.joining import join_cluster
from laguna_lab.backends.onnx.dependents import record_dependency
from laguna_lab.backends.onnx.device import share_threads
from laguna_lab.backends.onnx.export_folder import AGAIN, Export
from laguna_lab.backends.onnx.memory import Devices
from laguna_lab.backends.onnx.placement import plan_export
from laguna_lab.backends.precompile import compiling_for
from laguna_lab.backends.worker import Worker, WorkerOptions
from laguna_lab.calibration.layerwise import LayerwiseCalibrator
from laguna_lab.calibration.text import FIXED_CLOCK, CalibrationText
from laguna_lab.engine.engine import Engine
from laguna_lab.engine.settings import Settings, read_defaults
from laguna_lab.errors import LagunaError, reading, user_path, whole_number
from laguna_lab.experts.lookup import DEFAULT_POLICY, find_policy, find_predictor
from laguna_lab.experts.policy import NewPolicy
from laguna_lab.experts.prefetch import NewPredictor
from laguna_lab.kernels.jit import thread_count
from laguna_lab.plan.budget import DefaultRam, Plan, check_kv, parse_ram, parse_rams, parse_size
from laguna_lab.plan.choices import plan_or_offer
from laguna_lab.probes import Report
from laguna_lab.system.consent import confirm_download
from laguna_lab.text.template import ChatTemplate, read_template
from laguna_lab.text.tokenizer import Tokenizer
from laguna_lab.weights.container.container import Container, all_folders, folder_list
from laguna_lab.weights.container.convert import convert_source
from laguna_lab.weights.container.folder_lock import ContainerExists
from laguna_lab.weights.container.footprint import Footprint, weights_bytes
from laguna_lab.weights.container.library import container_for, is_export, locate
from laguna_lab.weights.container.manifest import CURE, Manifest, is_container
from laguna_lab.weights.container.precision import Choice, follows
from laguna_lab.weights.container.sources import ModelSource
from laguna_lab.weights.container.text_files import TEMPLATE_FILES, sound_text_folder
from .cache_control import check_route_bias
from .model import Model

if TYPE_CHECKING:
    from laguna_lab.backends.cluster.workers import Cluster

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
Check = Callable[[Manifest], object]  # refuses a model by raising, before its weights are fetched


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
) -> Path:
    """Convert a checkpoint (a folder, a GGUF file, a hub id or a short name) into a container, or go on with that.

    `dest` is a new or empty folder; without it, the container goes where `load(source)` finds it. With `drives`, more
    such folders, the layers' experts are spread over them all. `yes` agrees to a large download.

    `calibrate` rounds int3 and int4 experts for the activations of a bundled text, or of the file `calibration_text`.
    That takes up to `ram`.
    """
    choice = Choice(experts, dense, {} if precision is None else precision)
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
    check: Check = lambda manifest: None,
) -> Path:
    """`convert`, for the fronts. With `precompile`, the model's kernels are compiled meanwhile."""
    template = None if chat_template is None else read_template(chat_template)
    if not isinstance(calibrate, bool | np.bool_):
        raise LagunaError(
            f"calibrate must be True or False, not {reprlib.repr(calibrate)}. A file is calibration_text."
        )
    text = CalibrationText.read(calibration_text) if calibrate or calibration_text is not None else None
    _refuse("only calibration takes much memory", ram=ram is not None and not text)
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
        tokenizer, own, _ = _read_text_files(opened.texts, opened.checkpoint.spec.vocab_size)
        if tokenizer and not own.exists and template is None:
            log.warning("%s has no usable chat template. To chat with it, give one with --chat-template.", found)
        return {} if template is None else {"chat_template.jinja": template.encode()}

    def confirm(manifest: Manifest, footprint: Footprint) -> None:
        check(manifest)
        if not yes:
            sizes = footprint.download_bytes, weights_bytes(manifest), footprint.peak_bytes(manifest)
            confirm_download(str(found), *sizes, folders[0])

    def new_calibrator(opened: ModelSource, manifest: Manifest) -> LayerwiseCalibrator:
        tokenizer, chat, _ = _read_text_files(opened.texts, manifest.spec.vocab_size, template, FIXED_CLOCK)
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
    """Convert a model into the models folder, unless it is there. Gives its container, and whether that is new.

    `options` are those of `convert_and_report`. It is an error to ask for what the container that is there lacks.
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


def load(
    name_or_path: PathLike,
    *,
    ram: str | int | Sequence[str | int] | None = None,
    expert_slots: int | None = None,
    policy: str | NewPolicy = DEFAULT_POLICY,
    prefetch: bool | float | str | NewPredictor = True,
    route_bias: float = 0.0,
    threads: int | None = None,
    context: int | None = None,
    kv: str | None = None,
    pin: int = 0,
    profile: bool = True,
    drives: Sequence[PathLike] = (),
    direct_io: bool = True,
    devices: str | Devices | None = None,
    vram: str | int | None = None,
    cluster: str | None = None,
    stages: int | None = None,
    prefix_cache: str | int | None = None,
    chat_template: PathLike | None = None,
    yes: bool = False,
) -> "Model":
    """Open a container or an ONNX export. Any other model is first converted, once, into the cache folder."""
    rams = parse_rams(ram, several=cluster is not None)  # these checks come before what may be a long download
    _refuse("it is the number of a cluster's stages. Give cluster too", stages=stages is not None and cluster is None)
    for name, value in (("expert_slots", expert_slots), ("context", context), ("stages", stages)):
        if value is not None:
            whole_number(name, value, 1)
    for name, switch in (("profile", profile), ("direct_io", direct_io), ("yes", yes)):
        if not isinstance(switch, bool | np.bool_):
            raise LagunaError(f"{name} must be True or False, not {reprlib.repr(switch)}.")
    if whole_number("pin", pin, 0) and not profile:
        raise LagunaError("pin takes its experts from the usage profile, which is switched off.")
    check_kv(kv)
    check_route_bias(route_bias)
    template = None if chat_template is None else read_template(chat_template)
    prefix_bytes = None if prefix_cache is None else parse_size("prefix_cache", prefix_cache)
    new_policy, predictor = find_policy(policy), find_predictor(prefetch)
    thread_total = thread_count(threads) if cluster is None else 0  # or else each stage has its own
    follows_memory = (ram is None or isinstance(ram, DefaultRam)) and expert_slots is None
    options = WorkerOptions(thread_total, new_policy, predictor, direct_io, prefix_bytes, follows_memory)
    folders = folder_list(drives)
    sizes: dict[str, Any] = {"expert_slots": expert_slots, "context": context, "kv": kv}

    with reading(name_or_path):
        found = locate(name_or_path)
        export = Export.read(found) if isinstance(found, Path) and is_export(found) else None
    new_worker: Callable[[], Worker | Cluster]
    if export:
        _refuse("an export's target sets the precision of its KV cache", kv=kv)
        _refuse("an export keeps its prefixes in memory only", prefix_cache=prefix_bytes)
        _refuse("a cluster runs containers, not exports", cluster=cluster is not None)
        if not export.streams:
            other_policy = new_policy is not find_policy(DEFAULT_POLICY)
            cache = {"expert_slots": expert_slots, "policy": other_policy, "pin": pin, "drives": folders}
            _refuse("this export has no expert cache. One with --experts host or hot has", **cache)
        export.check_graphs()
        with reading(name_or_path):
            folder, container = export.folder, export.container(folders) if export.streams else None
        if container:
            record_dependency(export, container.folder)
        plan, split = plan_export(export, parse_ram(*rams), expert_slots, context, devices, vram)
        share_threads(export.target, thread_total, chosen=threads is not None)
        new_worker = partial(Worker, container, plan, options, (export, split))
    else:
        _refuse("only an ONNX export runs on a GPU", devices=devices is not None, vram=vram is not None)
        if cluster is None:

            def plan_for(manifest: Manifest) -> Plan:
                return plan_or_offer(manifest, parse_ram(*rams), **sizes)

            container = open_container(name_or_path, folders, yes, check=plan_for, precompile=True)
            folder, plan = container.folder, plan_for(container.manifest)
            new_worker = partial(Worker, container, plan, options)
        else:
            join_cluster(cluster)
            from laguna_lab.backends.cluster import machines, workers  # they import Ray

            with reading(name_or_path):
                folder = pull(name_or_path, Choice(), yes=yes)[0]
            layout = machines.lay_out(folder, folders, stages, rams, threads, **sizes)
            plan, new_worker = layout.plan, partial(workers.Cluster, layout, options)
    if pin > plan.slots(0):
        raise LagunaError(f"pin is {pin}, but the cache holds {plan.slots(0)} experts. Lower it.")
    if not plan.records:
        _refuse("this model has no expert cache to prefer", route_bias=route_bias)
    unused = () if template is None else TEMPLATE_FILES
    if export:
        texts = sound_text_folder([folder], export.files, AGAIN, unused)
    else:
        texts = sound_text_folder(all_folders(folder, plan.manifest, folders), plan.manifest.files, CURE, unused)
    text = _read_text_files(texts, plan.manifest.spec.vocab_size, template)
    model = Model(Engine(new_worker(), pin=pin, profile=profile), folder, texts, *text)
    if route_bias:
        model.cache.set_route_bias(route_bias)
        log.warning("Route bias %g: the output depends on what the cache holds, and speculation is off.", route_bias)
    return model


def open_container(name_or_path: PathLike, drives: Sequence[Path], yes: bool = False, **options: Any) -> Container:
    with reading(name_or_path):
        return Container(pull(name_or_path, Choice(), yes=yes, **options)[0], drives)


def _refuse(why: str, **given: object) -> None:
    for name, value in given.items():
        if value:
            raise LagunaError(f"{name} has no meaning here: {why}.")


def _read_text_files(
    folder: Path, vocab_size: int, template: str | None = None, now: datetime | None = None
) -> tuple[Tokenizer | None, ChatTemplate, Settings]:
    settings, variables = read_defaults(folder, vocab_size)
    tokenizer = Tokenizer(folder / "tokenizer.json") if (folder / "tokenizer.json").exists() else None
    return tokenizer, ChatTemplate(folder, variables, template, now), settings
