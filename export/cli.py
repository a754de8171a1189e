"""The `laguna-export` command."""

import json
import sys
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from laguna_lab.apps.cli.commands import start
from laguna_lab.apps.cli.flags import LOADING, Drives, HotTrace, JsonFlag, Options, only, with_flags
from laguna_lab.apps.cli.terminal import note, show, show_table
from laguna_lab.backends.onnx.cards import usable_cards
from laguna_lab.backends.onnx.targets import find_target
from laguna_lab.errors import LagunaError
from laguna_lab.plan.sizes import parse_vram

cli = typer.Typer(add_completion=False)


@cli.command()
@with_flags(loading=only(LOADING, "ram", "threads", "devices"))
def export_command(
    model: Annotated[str, Argument(help="Any model that laguna-lab runs. With --check alone, an export.")],
    loading: Options,
    dest: Annotated[Path | None, Argument(help="A new or empty folder, or an unfinished export.")] = None,
    target: Annotated[str | None, Option(help="cpu, cuda, cuda75, webgpu or rocm. Default: cpu.")] = None,
    experts: Annotated[
        str | None,
        Option(
            help="device: in the graphs (default). host: streamed by the engine. hot: the most used in the graphs. "
            "offload, for cuda: cached on the GPU and in RAM by onnxruntime."
        ),
    ] = None,
    device_experts: Annotated[
        int | None, Option(help="For hot: how many, over all layers. Default: what --vram holds.")
    ] = None,
    vram: Annotated[
        str | None, Option(help="For hot and --check: each GPU's memory, as 12GB or 24GB,24GB. Default: what is free.")
    ] = None,
    context: Annotated[int | None, Option(help="For hot: the tokens to leave room for. Default: 8192.")] = None,
    trace: HotTrace = None,
    accuracy_level: Annotated[
        int | None, Option(help="For cpu: 4 rounds activations to int8 (default); 0 does not.")
    ] = None,
    drives: Drives = None,
    check: Annotated[bool, Option("--check", help="Compare the export with the numba engine, layer by layer.")] = False,
    tokens: Annotated[int | None, Option(help="The prompt of --check. Default: the window and 64 more.")] = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask before a download of 10 GB or more.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Export a model as ONNX graphs for onnxruntime. The loading flags are for --check and a GPU's reference."""
    from . import checking, writer

    sizes_hot = dest is not None and (experts or "").lower() == "hot" and (device_experts is None or not check)
    for_engine = {key: loading[key] for key in ("ram", "threads") if key in loading}  # it makes a GPU's reference
    for_check = loading.keys() - for_engine.keys() if (target or "cpu").lower() != "cpu" else loading
    if not check and (for_check or tokens is not None or as_json or (vram is not None and not sizes_hot)):
        raise LagunaError("--tokens, --json and the loading flags belong to --check; and --vram to that or to hot.")
    writing: dict[str, Any] = {"accuracy_level": accuracy_level, "experts": experts, "device_experts": device_experts}
    writing |= {"vram": vram if sizes_hot else None, "context": context, "trace": trace}
    if dest is not None:
        if check:  # the check runs the export, so refuse now what it would refuse after the download
            usable_cards(find_target(target or "cpu"))
        dest = writer.export(model, dest, target or "cpu", **writing, **for_engine, drives=drives or (), yes=yes)
        note(f"{dest} is ready. Try `laguna-lab chat` on it.")
    elif not check or any(each is not None for each in (target, *writing.values())):
        raise LagunaError("Give the folder to write: laguna-export MODEL DEST. To check an export: --check EXPORT.")
    if check:
        loading |= {} if vram is None else {"vram": max(parse_vram(vram))}
        rows = checking.check(dest or model, tokens=tokens, drives=drives or (), **loading)
        if as_json:
            print(json.dumps(rows))
        else:
            _show(rows)
        for row in rows:
            if "report" in row:
                note(row["report"])
        if failed := [row for row in rows if not row["passed"]]:
            causes = (
                f"{', '.join(row['graph'] for row in alike)}: more than {limit:.0%} from the numba engine."
                for limit, alike in groupby(failed, itemgetter("limit"))
            )
            raise LagunaError(f"{' '.join(causes)} Do not use this export.")
        note("Every graph agrees with the numba engine.")


def _show(rows: list[dict[str, Any]]) -> None:
    alike: dict[tuple, list[str]] = {}
    for row in filter(itemgetter("nodes"), rows):
        alike.setdefault(tuple(sorted(row["nodes"])), []).append(row["graph"])
    for nodes, graphs in alike.items():
        show(f"{', '.join(graphs)}:\n", sys.stdout)
        show("".join(f"  {provider:26}{op:30}{name}\n" for name, op, provider in nodes) + "\n", sys.stdout)
    table = [["Graph", "Device", "Prefill error", "Decode error", "Worst token", ""]]
    for row in rows:
        figures = [f"{row[key]:.2%}" for key in ("prefill_error", "decode_error", "worst_error")]
        table.append([row["graph"], row["device"], *figures, "ok" if row["passed"] else "WRONG"])
    show_table(table)


def main() -> None:
    start(cli, sys.argv[1:] or ["--help"])
