"""The commands that write, check and plan for containers."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .. import api
from ..checkpoints.shapes import shape_spec
from ..errors import LagunaError, reading, whole_number
from ..onnx_backend.export_folder import Export
from ..plan.budget import make_plan, parse_ram, parse_size
from ..plan.placement import recommend
from ..plan.report import find_model, plan_report
from ..store import catalog
from ..store import verify as checksums
from ..store.container import folder_list
from ..store.library import container_for, is_export, locate, models_folder
from ..store.manifest import is_container
from ..store.precision import Choice
from ..store.synth import synthesize
from .flags import LOADING, Drives, Json, Options, only, with_flags
from .terminal import note, show, show_table

Dest = Annotated[Path, Argument(help="A new or empty folder.")]
Experts = Annotated[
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

SHARE_TITLES = {
    "runtime": "Runtime",
    "weights": "Dense weights",
    "scratch": "Scratch",
    "chunk": "A long chunk",
    "kv": "KV cache, running",
    "idle_kv": "KV cache, kept",
    "requests": "Further requests",
    "expert_cache": "Expert cache",
    "free": "Free",
}


def _choice(experts: str | None, dense: str | None, precision: list[str] | None) -> Choice:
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
    experts: Experts = None,
    dense: Dense = None,
    precision: Patterns = None,
    drives: Spread = None,
    calibrate: Annotated[bool, Option("--calibrate", help="Round int3 or int4 experts for real activations.")] = False,
    calibration_text: Annotated[Path | None, Option(help="Calibrate on this text file, not the bundled one.")] = None,
    ram: Annotated[str | None, Option(help="Memory for calibration. Default: 80% of what is available.")] = None,
) -> None:
    """Convert a checkpoint into a container, or go on with a conversion that was interrupted."""
    choice = _choice(experts, dense, precision)
    loading |= {"calibrate": calibrate, "calibration_text": calibration_text, "ram": ram}
    note(f"Wrote {api.convert_and_report(source, dest, choice, drives=drives or (), **loading)}")


def list_models(as_json: Json = False) -> None:
    """List the models folder. LAGUNA_LAB_MODELS puts that on another drive."""
    kept = catalog.list_models()
    if as_json:
        fields = "name", "folder", "source", "state", "bytes"
        print(json.dumps([dict(zip(fields, each, strict=True)) for each in kept], default=str))
        return
    if kept:
        show_table([["Model", "State", "GB"], *([m.name, m.state, f"{m.nbytes / 1e9:.2f}"] for m in kept)])
    note(f"{'These are in' if kept else 'There are no models in'} {models_folder()}.")


def remove(models: Annotated[list[str], Argument(help="Names from `laguna-lab list`.")]) -> None:
    """Delete models from the models folder. What they were converted from is never touched."""
    for model in dict.fromkeys(map(catalog.find_entry, models)):
        catalog.remove_model(model)
        note(f"Removed {model.folder} ({model.nbytes / 1e9:.2f} GB).")


def synth(
    shape: Annotated[str, Argument(help="laguna-s (67 GB) or laguna-xs (20 GB).")],
    dest: Dest,
    layers: Annotated[int | None, Option(help="Only the first so many layers. Default: all.")] = None,
    experts: Experts = None,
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
    model: Annotated[str, Argument(help="A container, an export, or a converted model.")], drives: Drives = None
) -> None:
    """Check every file of a container or an export against its checksum."""
    with reading(model):
        if isinstance(folder := locate(model), Path) and is_export(folder):
            export = Export.read(folder)
            count = export.check_files(every_byte=True)
            if export.streams:
                count += checksums.verify(export.container(folder_list(drives)).folder, folder_list(drives))
        elif is_container(folder := container_for(folder)):
            count = checksums.verify(folder, folder_list(drives))
        else:
            raise LagunaError(f"{model} has not been converted, so there is no container to verify.")
    show(f"All {count} files of {os.fspath(folder)} are sound.\n", sys.stdout)


@with_flags(loading=only(LOADING, "ram", "expert_slots", "context", "kv", "threads"))
def plan(
    model: Annotated[str, Argument(help="Any model, a config.json, or the shape laguna-s or laguna-xs.")],
    loading: Options,
    prompt_tokens: Annotated[int | None, Option(help="The first prompt's length. Default: --context, or 2048.")] = None,
    follow_up_tokens: Annotated[int, Option(help="What the next turn adds.")] = 64,
    experts: Annotated[str | None, Option(help="As in convert, for a model that is not yet converted.")] = None,
    dense: Annotated[str | None, Option(help="As in convert, for a model that is not yet converted.")] = None,
    precision: Annotated[list[str] | None, Option(help="As in convert, for a model that is not yet converted.")] = None,
    disk_speed: Annotated[float | None, Option(help="In GB/s. Default: measure it.")] = None,
    drives: Annotated[list[Path] | None, Option("--drive", help="As in run; or where the model would be kept.")] = None,
    vram: Annotated[str | None, Option(help="Plan an ONNX export too, for GPUs such as 12GB or 24GB,24GB.")] = None,
    target: Annotated[str | None, Option(help="With --vram: cuda, webgpu or rocm. Default: cuda.")] = None,
    as_json: Json = False,
) -> None:
    """Show the memory plan and the speed to expect. No weights are downloaded."""
    ram, threads, folders = parse_ram(loading.pop("ram", None)), loading.pop("threads", None), folder_list(drives)
    manifest, container = find_model(model, _choice(experts, dense, precision), folders)
    if target is not None and vram is None:
        raise LagunaError("--target belongs to --vram.")
    sizes = [] if vram is None else [parse_size("vram", size) for size in vram.split(",")]
    onnx = recommend(manifest, ram, sizes, target or "cuda", loading.get("context")) if sizes else None
    figures = plan_report(
        make_plan(manifest, ram, **loading),
        container,
        threads=threads,
        prompt_tokens=loading.get("context") if prompt_tokens is None else prompt_tokens,
        follow_up_tokens=follow_up_tokens,
        disk_speed=disk_speed,
        folder=folders[0] if folders else None,
    )
    figures |= {"onnx": onnx} if onnx else {}
    show((json.dumps(figures) if as_json else _plan_text(figures, disk_speed is None)) + "\n", sys.stdout)


def _plan_text(plan: dict[str, Any], measured: bool) -> str:
    def gb(nbytes: float) -> str:
        return f"{nbytes / 1e9:.2f} GB"

    def wait(seconds: float) -> str:
        return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"

    too_little = not plan["on_disk"] and plan["disk_bytes"] > plan["disk_free_bytes"]
    lines = [
        plan["model"],
        "",
        f"Disk: the container {'takes' if plan['on_disk'] else 'needs'} {gb(plan['disk_bytes'])}; "
        f"{gb(plan['disk_free_bytes'])} is free{', which is too little' if too_little else ''}.",
        "",
        f"Memory: {gb(plan['ram_bytes'])}, for prompts of {plan['prompt_tokens']:,} tokens",
        f"  {'':22}" + "".join(f"{moment.capitalize():>11}" for moment in plan["memory"]),
        *(
            f"  {title:22}" + "".join(f"{gb(shares[name]):>11}" for shares in plan["memory"].values())
            for name, title in SHARE_TITLES.items()
        ),
        "  At the busiest, up to four requests run, and kept conversations fill the KV cache's share.",
        "",
        f"  The expert cache gives way as the KV cache ({plan['kv']}) grows:",
        f"  {'Tokens':>9}{'KV cache':>11}{'Expert cache':>14}  Experts, of {plan['experts']:,}",
        *(
            f"  {at['tokens']:9,}{gb(at['kv_bytes']):>11}{gb(at['cache_bytes']):>14}  {at['expert_slots']:,}"
            for at in plan["growth"]
        ),
        f"  The context is {plan['context']:,} tokens. Prefill takes {plan['chunk']:,} at a time"
        + (f", and borrows {gb(plan['chunk_bytes'])} for that." if plan["chunk_bytes"] else "."),
        "",
        f"This machine: the disk reads {gb(plan['disk_bytes_s'])}/s{'' if measured else ' (as given)'}, "
        f"and memory {gb(plan['memory_bytes_s'])}/s on {plan['threads']} threads.",
        "",
        f"Estimated tokens/s after {plan['prompt_tokens']:,} tokens, with no overlap of reads and at the limit:",
        *(f"  {row['hit_rate']:4.0%} hits  {row['tok_s']:6.1f} to {row['limit_tok_s']:.1f}" for row in plan["decode"]),
        "",
        "Estimated waits:",
        f"  {wait(plan['load_seconds']):>8}  to read the dense weights",
        f"  {wait(plan['first_answer_seconds']):>8}  for the first answer, after {plan['prompt_tokens']:,} tokens",
        f"  {wait(plan['follow_up_seconds']):>8}  for a follow-up of {plan['follow_up_tokens']:,} more",
    ]
    if plan["choices"]:
        lines += [
            "",
            "Choices for convert. Hits are a guess from the share that is cached; KL was measured on Granite:",
        ]
        lines.append(f"  --experts  --dense{'Disk':>11}  Cached  Hits  Tokens/s     KL  with --calibrate")
        lines += [
            f"  {row['experts']:11}{row['dense']:7}{gb(row['disk_bytes']):>11}{row['cached_share']:8.0%}"
            f"{row['hit_rate']:6.0%}{row['tok_s']:10.1f}{row['granite_kl']:7.3f}{row['granite_kl_calibrated']:7.3f}"
            for row in plan["choices"]
        ]
    if onnx := plan.get("onnx"):
        lines += ["", f"Exported for {onnx['target']}, on {' + '.join(map(gb, onnx['vram_bytes']))} (estimates):"]
        for row in onnx["placements"]:
            line = f"  --experts {row['experts']:7}{gb(row['weight_bytes']):>10} of weights; "
            line += f"room for {row['context']:,} tokens" if row["fits"] else "does not fit"
            line += f"; layers {' + '.join(map(str, row['layers']))}" if len(row["layers"]) > 1 else ""
            lines.append(line + (f"; {row['expert_slots']:,} experts cached in RAM" if row["expert_slots"] else ""))
        best = f"laguna-export MODEL DEST --target {onnx['target']} --experts {onnx['recommended']}"
        lines.append(f"  Recommended: {best if onnx['recommended'] else 'no export; run it on the CPU, as above.'}")
    return "\n".join(lines)
