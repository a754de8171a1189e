"""Downloads and converts a model, or makes its fast container or its export for the GPU, in a child process."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from laguna_lab.api import GpuChoice, GpuRequest, check_can_chat, fetch_for_gpu, gpu_export, pull, verified_text_folder
from laguna_lab.backends.onnx.export_folder import Export
from laguna_lab.errors import LagunaError
from laguna_lab.plan.choices import plan_or_offer
from laguna_lab.probes import Report
from laguna_lab.system.children import call_in_child, report_to_parent
from laguna_lab.weights.container.container import Container
from laguna_lab.weights.container.folder_lock import tidy
from laguna_lab.weights.container.footprint import Footprint
from laguna_lab.weights.container.library import folder_for, is_export
from laguna_lab.weights.container.manifest import Manifest
from laguna_lab.weights.container.preview import Preview, preview_if_reachable
from .fitting import PRECISIONS, LoadOptions, check_precision, shortage


class WantedModel(NamedTuple):
    """A model that the app is to load, and the conditions that it must meet."""

    name: str
    precision: str  # a key of PRECISIONS
    budget: LoadOptions | None  # a cluster has none, since it plans as it loads
    template_given: bool
    fast: bool = False
    gpu: GpuRequest | None = None  # with this there is no `budget`, since the request has it

    def check(self, model: Preview) -> None:
        """Refuse a model that cannot chat, or does not fit."""
        if model.texts:
            check_can_chat(self.name, model.texts, self.template_given)
        if lacking := shortage(self.name, model, self.budget):
            raise LagunaError(f"Cannot load {self.name}. {lacking}")

    def check_folder(self, folder: Path, drives: list[Path], report: Report) -> None:
        """As `check`, for a container or an export on disk. It runs before the loaded model is freed.

        A model from an earlier release gets its checksums here, where `report` can show that long pass and cancel it.
        """
        if is_export(folder):
            export = Export.read(folder)
            check_precision(self.name, export.model, self.precision)
            texts = verified_text_folder(folder, export, drives, self.template_given)
            check_can_chat(self.name, texts, self.template_given)
            export.graph_checksums(report)
            if export.streams:
                export.container(drives).checksums(report)
        else:
            check_precision(self.name, manifest := Manifest.read(folder), self.precision)
            texts = verified_text_folder(folder, manifest, drives, self.template_given)
            self.check(Preview(manifest, Footprint(), texts=texts, folder=folder))
            if self.budget:  # a cluster's weights lie on its other machines
                Container(folder, drives).checksums(report)


def fetch(
    wanted: WantedModel, dest: Path, yes: bool, report: Report, warn: Callable[[str], None], check: Callable[[], None]
) -> Path:
    """Returns the model's folder. A model that fails `wanted.check` is refused before its weights are fetched.

    `dest` is where the model will be. `warn` hears what the work is waiting for. `check` is called often, and cancels
    by raising. The self-check is left to the caller, since the loaded model holds the memory that it needs.
    """
    folders = {dest, folder_for(wanted.name)}  # a fast container needs the default one first
    try:
        return Path(call_in_child(f"The conversion of {wanted.name}", _convert, [yes, *wanted], check, warn, report))
    finally:
        for folder in folders:
            tidy(folder)


def export_for_gpu(
    name: str, request: GpuRequest, report: Report, warn: Callable[[str], None], check: Callable[[], None]
) -> None:
    """For a model that `fetch` has left as a container. The exporter runs the model, so no other may be loaded."""
    call_in_child(f"The export of {name}", _export, [name, request], check, warn, report)


def _export(name: str, fields: list[Any]) -> None:
    gpu_export(name, GpuRequest(*fields), report_to_parent)


def _convert(yes: bool, *fields: Any) -> str:
    wanted = WantedModel(*fields)
    choice, budget = replace(PRECISIONS[wanted.precision], fast=wanted.fast), wanted.budget
    with preview_if_reachable(wanted.name, choice) as model:
        if model:
            wanted.check(model)
    pulling: dict[str, Any] = {"yes": yes, "report": report_to_parent, "precompile": True, "self_check": False}
    if wanted.gpu:
        return str(fetch_for_gpu(GpuChoice(wanted.name, GpuRequest(*wanted.gpu)), choice, **pulling))
    # The conversion waits longer for the hub than a preview does, so it checks the memory too.
    options: LoadOptions = {"check": partial(plan_or_offer, **budget)} if budget else {}
    if budget and wanted.fast:
        options["ram"] = budget["ram"]
    return str(pull(wanted.name, choice, **pulling, **options)[0])
