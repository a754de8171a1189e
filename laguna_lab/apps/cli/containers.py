"""The commands that write, list, check and remove containers."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from laguna_lab import api
from laguna_lab.backends.onnx.dependents import dependent_exports, removal_warning
from laguna_lab.backends.onnx.export_folder import AGAIN, Export
from laguna_lab.errors import LagunaError, reading, whole_number
from laguna_lab.system.consent import can_ask, user_agrees
from laguna_lab.system.files import is_link
from laguna_lab.system.text_files import SIDE_FILES
from laguna_lab.weights.checkpoints.shapes import shape_spec
from laguna_lab.weights.container import catalog, text_files
from laguna_lab.weights.container import verify as checksums
from laguna_lab.weights.container.container import folder_list
from laguna_lab.weights.container.library import EXPORT_MANIFEST, container_for, is_export, locate, models_folder
from laguna_lab.weights.container.manifest import MANIFEST, Manifest, is_container
from laguna_lab.weights.container.precision import Choice
from laguna_lab.weights.container.synth import synthesize
from .flags import LOADING, Drives, JsonFlag, Options, only, with_flags
from .terminal import note, show, show_table

Dest = Annotated[Path, Argument(help="A new or empty folder.")]
ExpertsFlag = Annotated[
    str | None,
    Option(help="Precision of the routed experts: int3, int4, int6, int8 or f32. Default: as quantized, or int4."),
]
Dense = Annotated[
    str | None,
    Option(help="Precision of the other matrices: int3, int4, int6, int8 or f32. Default: as quantized, or int8."),
]
Patterns = Annotated[
    list[str] | None,
    Option("--precision", help="For some matrices, as in layers.40-47.experts=int8 or '*.down=int8'. May be repeated."),
]
Spread = Annotated[
    list[Path] | None, Option("--drive", help="Spread the layers over this new folder too. May be repeated.")
]
Calibrate = Annotated[bool, Option("--calibrate", help="Round int3 or int4 experts for real activations.")]
CalibrationTextFlag = Annotated[Path | None, Option(help="Calibrate on this text file, not the bundled one.")]
CalibrationRam = Annotated[str | None, Option(help="Memory for calibration. Default: 80% of what is available.")]


def precision_choice(experts: str | None, dense: str | None, precision: list[str] | None) -> Choice:
    patterns: dict[str, str] = {}
    for each in precision or ():
        pattern, equals, value = each.rpartition("=")
        if not equals:
            raise LagunaError(f"--precision takes PATTERN=PRECISION, such as layers.3=int8, not {each!r}.")
        patterns.pop(pattern, None)  # given again, it counts in its later place
        patterns[pattern] = value
    return Choice(experts, dense, patterns)


@with_flags(loading=only(LOADING, "chat_template", "yes"))
def convert(
    source: Annotated[str, Argument(help="A checkpoint folder, a GGUF file, a hub id or a short name.")],
    loading: Options,
    dest: Annotated[Path | None, Argument(help="A new or empty folder. Default: in the models folder.")] = None,
    experts: ExpertsFlag = None,
    dense: Dense = None,
    precision: Patterns = None,
    drives: Spread = None,
    calibrate: Calibrate = False,
    calibration_text: CalibrationTextFlag = None,
    ram: CalibrationRam = None,
) -> None:
    """Convert a checkpoint into a container, or go on with a conversion that was interrupted."""
    choice = precision_choice(experts, dense, precision)
    loading |= {"calibrate": calibrate, "calibration_text": calibration_text, "ram": ram}
    note(f"Wrote {api.convert_and_report(source, dest, choice, drives=drives or (), **loading)}")


def list_models(as_json: JsonFlag = False) -> None:
    """List the models folder. LAGUNA_LAB_MODELS puts that on another drive."""
    kept = catalog.list_models()
    if as_json:
        fields = "name", "folder", "source", "state", "bytes"
        print(json.dumps([dict(zip(fields, each, strict=True)) for each in kept], default=str))
        return
    if kept:
        show_table([["Model", "State", "GB"], *([m.name, m.state, f"{m.nbytes / 1e9:.2f}"] for m in kept)])
    note(f"{'These are in' if kept else 'There are no models in'} {models_folder()}.")


def remove(
    models: Annotated[list[str], Argument(help="Names from `laguna-lab list`.")],
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask, even if an export needs the model.")] = False,
) -> None:
    """Delete models from the models folder. What they were converted from is never touched."""
    entries = list(dict.fromkeys(map(catalog.find_entry, models)))
    removed = {entry.folder.resolve() for entry in entries if not is_link(entry.folder)}
    for entry in entries:
        if exports := [folder for folder in dependent_exports(entry.folder) if folder not in removed]:
            warning = removal_warning(entry.name, exports)
            if yes:
                note(warning)
            elif not can_ask():
                raise LagunaError(f"{warning} To remove it anyway, add --yes.")
            elif not user_agrees(warning):
                raise LagunaError("Nothing was removed.")
    for model in entries:
        catalog.remove_model(model)
        note(f"Removed {model.folder} ({model.nbytes / 1e9:.2f} GB).")


def synth(
    shape: Annotated[str, Argument(help="laguna-s (68 GB), laguna-xs (20 GB), qwen3.6 (22 GB) or glm-5.2 (438 GB).")],
    dest: Dest,
    layers: Annotated[int | None, Option(help="Only the first so many layers. Default: all.")] = None,
    experts: ExpertsFlag = None,
    dense: Dense = None,
    seed: int = 0,
    drives: Spread = None,
) -> None:
    """Write a model of random weights that routes like Laguna, to try this machine with `bench`."""
    spec, folders = shape_spec(shape, layers), folder_list([dest, *(drives or ())])
    name = shape.lower() + (f", {layers} layers" if layers else "")
    synthesize(spec, name, folders, Choice(experts, dense), whole_number("seed", seed, 0))
    note(f"Wrote {folders[0]}. Its weights are random and it has no tokenizer. Try `laguna-lab bench` on it.")


def verify(
    model: Annotated[str, Argument(help="A container, an export, or a converted model.")],
    drives: Drives = None,
    accept_edits: Annotated[
        bool, Option("--accept-edits", help="First record its template and other text files as you have edited them.")
    ] = False,
) -> None:
    """Check every file of a container or an export against its checksum."""
    with reading(model):
        export = Export.read(folder) if isinstance(folder := locate(model), Path) and is_export(folder) else None
        folder = export.folder if export else container_for(folder)
        if not export and not is_container(folder):
            raise LagunaError(f"{model} has not been converted, so there is no container to verify.")
        if accept_edits:
            if not export:
                Manifest.read(folder)  # a damaged manifest must not get a new checksum
            for name in text_files.accept_edits(folder / (EXPORT_MANIFEST if export else MANIFEST)):
                note(f"Accepted {folder / name} as it is.")
        if export:
            files = Export.read(folder).files
            text_files.sound_text_folder([folder], files, AGAIN)
            count = export.check_graphs() + len(files.keys() & SIDE_FILES)
            if export.streams:
                count += checksums.verify(export.container(folder_list(drives)).folder, folder_list(drives))
        else:
            count = checksums.verify(folder, folder_list(drives))
    show(f"All {count} files of {os.fspath(folder)} are sound.\n", sys.stdout)
