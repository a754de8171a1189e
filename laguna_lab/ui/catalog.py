"""The models that are on this disk, and the plan for any model."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoints.bundled import BUNDLED, NANO
from ..checkpoints.hub import SHORT_NAMES
from ..errors import LagunaError, reading, user_path
from ..onnx_backend.export_folder import Export
from ..plan.budget import Plan
from ..plan.choices import plan_or_offer
from ..plan.placement import plan_export
from ..plan.report import PROMPT_TOKENS, SHARE_TITLES, plan_report
from ..store.catalog import folder_bytes, list_models
from ..store.library import container_for, is_export, locate
from ..store.manifest import Manifest, is_container
from ..store.preview import preview


class ListedModel(NamedTuple):
    """A row of the Models tab."""

    name: str  # what `load` opens it by
    title: str
    backend: str  # or why it does not load
    nbytes: int


def catalog(also: Iterable[str] = ()) -> list[ListedModel]:
    """nano, the models folder, and those of `also` that are ready to load."""
    found: dict[Path, ListedModel] = {}
    kept = list_models()
    for name in (*BUNDLED, *SHORT_NAMES, *also, *(each.name for each in kept)):  # a model is listed by its first name
        with suppress(LagunaError, OSError):
            source = locate(name)
            if isinstance(source, Path) and is_export(source):
                export = Export.read(folder := source)
                title, backend = folder.name, f"onnx {export.target.name}, {export.experts} experts"
            elif is_container(folder := container_for(source)):
                title, backend = Manifest.read(folder).name, "numba"
                if any(title == each.title for each in found.values()):
                    title += f" ({folder.name})"
            elif name == NANO:
                folder, title, backend = Path(source), NANO, "numba"
            else:
                continue
            nbytes = folder_bytes(folder)
            found.setdefault(folder.resolve(), ListedModel(name, title, backend, nbytes))
    rest = (each for each in kept if each.state in ("unfinished", "damaged"))
    return [*found.values(), *(ListedModel(each.name, each.name, each.state, each.nbytes) for each in rest)]


def size(nbytes: float) -> str:
    return f"{nbytes / 1e9:,.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:,.{0 if nbytes >= 1e7 else 1}f} MB"


def plan_rows(name: str, ram: int, threads: int | None) -> list[list[str]]:
    """What `name` would need, and how fast it would run. No weights are fetched."""
    with reading(name):
        folder = user_path(name)
        if is_export(folder):
            return _memory_rows(plan_export(Export.read(folder), ram, None, None, None, None)[0])
    with preview(name) as model:
        plan = plan_or_offer(model.manifest, ram)
    figures = plan_report(plan, model, threads=threads)
    speeds = [row for row in figures["decode"] if row["hit_rate"] in (0.5, 0.8, 1)]
    return [
        *_disk_rows(figures),
        *_memory_rows(plan),
        *([f"Forecast at {row['hit_rate']:.0%} hits", f"{row['tok_s']:,.1f} tokens/s"] for row in speeds),
        [f"Forecast for a prompt of {figures['prompt_tokens']:,} tokens", f"{figures['first_answer_seconds']:,.1f} s"],
    ]


def _disk_rows(figures: dict[str, Any]) -> list[list[str]]:
    peak = f"{size(figures['peak_disk_bytes'])}, of {size(figures['disk_free_bytes'])} that is free"
    rows = {
        "Estimate": figures["estimate"],
        "Download": figures["download_bytes"] and size(figures["download_bytes"]),
        "Disk": size(figures["disk_bytes"]) + (", and it is there" if figures["on_disk"] else " once converted"),
        "Disk at the peak": not figures["on_disk"] and peak,
        "Too little disk": figures["disk_advice"],
    }
    return [[title, text] for title, text in rows.items() if text]


def _memory_rows(plan: Plan) -> list[list[str]]:
    """The shares of one moment, so that they add up to the budget."""
    tokens = min(PROMPT_TOKENS, plan.context)
    shares = {name: size(nbytes) for name, nbytes in plan.shares([tokens])._asdict().items() if nbytes}
    if "expert_cache" in shares:
        shares["expert_cache"] += f", for {plan.slots(tokens):,} of {plan.most_slots:,} experts"
    return [
        [f"Memory, at {tokens:,} tokens", f"{size(plan.ram)} in all:"],
        *([f"· {SHARE_TITLES[name]}", text] for name, text in shares.items()),
        ["Context", f"{plan.context:,} tokens" + ". The expert cache gives way as it fills" * bool(plan.records)],
    ]
