"""Downloads and converts a model, in a child process."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from laguna_lab.api.loading import Check, convert_and_report
from laguna_lab.backends.onnx.export_folder import AGAIN, Export
from laguna_lab.errors import LagunaError
from laguna_lab.plan.choices import plan_or_offer
from laguna_lab.probes import Report
from laguna_lab.system.children import call_in_child, report_to_parent
from laguna_lab.text.can_chat import check_can_chat
from laguna_lab.weights.container.container import Container, all_folders
from laguna_lab.weights.container.folder_lock import ContainerExists, tidy
from laguna_lab.weights.container.footprint import Footprint
from laguna_lab.weights.container.library import is_export
from laguna_lab.weights.container.manifest import CURE, Manifest
from laguna_lab.weights.container.preview import Preview, preview_if_reachable
from laguna_lab.weights.container.text_files import TEMPLATE_FILES, sound_text_folder
from .fitting import PRECISIONS, LoadOptions, check_precision, shortage


class WantedModel(NamedTuple):
    """A model that the app is to load, and the terms that it must meet."""

    name: str
    precision: str  # a key of PRECISIONS
    budget: LoadOptions | None  # a cluster has none, since it plans as it loads
    template_given: bool

    def check(self, model: Preview) -> None:
        """Refuse a model that cannot chat, or does not fit."""
        if model.texts:
            check_can_chat(self.name, model.texts, self.template_given)
        if lacking := shortage(self.name, model, self.budget):
            raise LagunaError(f"Cannot load {self.name}. {lacking}")

    def check_folder(self, folder: Path, drives: list[Path], report: Report) -> None:
        """The same for a container or an export, before the loaded model is freed for it.

        A model from an earlier release gets its checksums here, where `report` can show that long pass and cancel it.
        """
        unused = TEMPLATE_FILES if self.template_given else ()
        if is_export(folder):
            export = Export.read(folder)
            check_precision(self.name, export.model, self.precision)
            check_can_chat(self.name, sound_text_folder([folder], export.files, AGAIN, unused), self.template_given)
            export.graph_checksums(report)
            if export.streams:
                export.container(drives).checksums(report)
        else:
            check_precision(self.name, manifest := Manifest.read(folder), self.precision)
            texts = sound_text_folder(all_folders(folder, manifest, drives), manifest.files, CURE, unused)
            self.check(Preview(manifest, Footprint(), texts=texts, folder=folder))
            if self.budget:  # or else the weights lie on a cluster's machines
                Container(folder, drives).checksums(report)


def fetch(
    wanted: WantedModel, dest: Path, yes: bool, report: Report, warn: Callable[[str], None], check: Callable[[], None]
) -> None:
    """A model that fails `wanted.check` is refused before its weights are fetched.

    `warn` hears what the work is waiting for. `check` is called often, and cancels by raising.
    """
    try:
        call_in_child(f"The conversion of {wanted.name}", _convert, [dest, yes, *wanted], check, warn, report)
    finally:
        tidy(dest)


def _convert(dest: str, yes: bool, name: str, precision: str, budget: LoadOptions | None, template_given: bool) -> None:
    choice = PRECISIONS[precision]
    with preview_if_reachable(name, choice) as model:
        if model:
            WantedModel(name, precision, budget, template_given).check(model)
    # The conversion waits longer for the hub than a preview does, so it checks the memory too.
    check: Check = partial(plan_or_offer, **budget) if budget else lambda manifest: None
    with suppress(ContainerExists):  # another process got there first
        convert_and_report(name, dest, choice, yes=yes, report=report_to_parent, precompile=True, check=check)
