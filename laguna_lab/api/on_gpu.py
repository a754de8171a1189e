"""`gpu=True`: finds the card, picks the target and the placement, and exports once into the models folder."""

import logging
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from laguna_lab.backends.onnx.candidates import Candidate, Comparison, Machine
from laguna_lab.backends.onnx.cards import Card
from laguna_lab.backends.onnx.costs import Rates
from laguna_lab.backends.onnx.dependents import automatic_folder
from laguna_lab.backends.onnx.export_folder import Export
from laguna_lab.backends.onnx.finding import find_cards, free_rooms, warn_of_a_slow_choice
from laguna_lab.backends.onnx.splitting import read_devices
from laguna_lab.errors import GpuCheckFailed, LagunaError, reading
from laguna_lab.experts.lookup import DEFAULT_POLICY, find_policy
from laguna_lab.plan.report import host_rates
from laguna_lab.plan.sizes import parse_ram
from laguna_lab.plan.usage import Usage
from laguna_lab.probes import Report
from laguna_lab.system.files import free_disk_bytes
from laguna_lab.system.text_files import read_json
from laguna_lab.weights.container.catalog import find_entry, folder_bytes, remove_model
from laguna_lab.weights.container.container import Container, folder_list
from laguna_lab.weights.container.fast import ready_folder
from laguna_lab.weights.container.footprint import Footprint
from laguna_lab.weights.container.library import EXPORT_JOURNAL, folder_for, is_export, models_folder
from laguna_lab.weights.container.manifest import UNFINISHED, Manifest, is_container, weights_bytes
from laguna_lab.weights.container.precision import AS_FOUND, Choice
from laguna_lab.weights.container.preview import Preview
from .converting import PathLike, pull

log = logging.getLogger(__name__)

MUCH_FASTER = 1.5  # an export that exists is used even then, but the user hears of the other placement
SMALL_FILES_BYTES = 50_000_000  # an allowance for an export's graphs and tokenizer


class GpuRequest(NamedTuple):
    """The keywords of `load` that bear on the choice. They travel to the app's child processes as JSON."""

    ram: int
    devices: Any = None
    vram: str | int | None = None
    context: int | None = None
    expert_slots: int | None = None
    threads: int | None = None
    drives: Sequence[PathLike] = ()
    fast: bool = False
    cache_options: Sequence[str] = ()  # those that need the engine's expert cache
    rooms: Sequence[tuple[int, int]] = ()  # each GPU's number and bytes, if what is free now would mislead

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "GpuRequest":
        """Refuses the keywords that no export takes."""
        if options.get("kv"):
            raise LagunaError("kv has no meaning with gpu: the GPU's target sets the precision of the KV cache.")
        if options.get("cluster") is not None:
            raise LagunaError("cluster has no meaning with gpu: a cluster runs on CPUs.")
        given = {name: options.get(name) for name in ("expert_slots", "pin", "route_bias", "hook", "fast")}
        given["policy"] = find_policy(options.get("policy", DEFAULT_POLICY)) is not find_policy(DEFAULT_POLICY)
        given["prefetch"] = options.get("prefetch", True) not in (True, False)
        same = {name: options[name] for name in cls._fields if name in options}
        same |= {"ram": parse_ram(options.get("ram")), "cache_options": [name for name in given if given[name]]}
        return cls(**same)


class GpuChoice:
    """The placements of one model on this machine's GPUs, and the exports that the models folder has of them."""

    def __init__(self, name: PathLike, request: GpuRequest) -> None:
        self.name, self.request = name, request
        self.target, self.cards = find_cards(request.devices)
        rooms = dict(request.rooms) or free_rooms(self.cards, request.vram)
        by_hand = [count for count in (read_devices(request.devices) or {}).values() if count]
        self.machine = Machine(self.target, rooms or None, request.ram, by_hand, request.devices is not None)

    @property
    def container(self) -> Path:
        """Where the container is, or will be."""
        with reading(self.name):
            return ready_folder(self.name, Choice(fast=self.request.fast)) or folder_for(self.name, self.request.fast)

    def folder(self, experts: str) -> Path:
        return automatic_folder(self.container, self.target, experts)

    def comparison(self, usage: Usage) -> Comparison:
        request, model = self.request, usage.model
        if not model.records and (idle := [name for name in request.cache_options if name not in ("hook", "fast")]):
            raise LagunaError(f"{idle[0]} has no meaning here: {model.name} has no routed experts.")
        return Comparison(usage, self.machine, request.context, request.expert_slots, request.cache_options)

    def candidates(self, comparison: Comparison) -> list[Candidate]:
        """An export that exists keeps its hot experts. One that does not needs room on the disk."""
        found, exports, room = [], self.exports(), self._disk_room(comparison.usage.model)
        for each in comparison.candidates():
            if export := exports.get(each.experts):
                each = comparison.candidate(each.experts, export.hot)
            elif not each.obstacle:
                short = each.export_bytes + SMALL_FILES_BYTES - room - folder_bytes(self.folder(each.experts))
                if short > 0:
                    why = f"the disk is {short / 1e9:.2f} GB short (LAGUNA_LAB_MODELS moves the models folder)"
                    each = replace(each, obstacle=why)
            found.append(each)
        return found

    def exports(self) -> dict[str, Export]:
        """By placement, the finished exports that are not stale. One that holds its experts needs no container."""
        with reading(self.name):
            is_ready = bool(ready_folder(self.name, Choice(fast=self.request.fast)))
            identity = Manifest.read(self.container).without_mtp().identity if is_ready else None
            folders = {experts: self.folder(experts) for experts in self.target.placements}
            found = {experts: Export.read(folder) for experts, folder in folders.items() if is_export(folder)}
        alone = not is_container(self.container)
        return {
            experts: export
            for experts, export in found.items()
            if export.model.identity == identity or (alone and not export.streams)
        }

    def reusable(self) -> Path | None:
        """The best export that exists and still fits, though another placement might be recommended today."""
        if not (exports := self.exports()):
            return None
        comparison, rates = self.comparison(Usage.of_profile(next(iter(exports.values())).model)), Rates()
        ranked = comparison.ranked(self.candidates(comparison), rates)
        if not (kept := next((each for each in ranked if each.experts in exports), None)):
            return None
        folder, gain = self.folder(kept.experts), kept.turn_seconds(rates) / ranked[0].turn_seconds(rates)
        if gain > MUCH_FASTER:
            text = "Using %s. --experts %s is forecast to be %.1f times as fast. For that, `laguna-lab remove` it."
            log.warning(text, folder.name, ranked[0].experts, gain)
        return folder

    def fitting(self, model: Manifest) -> tuple[Comparison, list[Candidate]]:
        """The placements that fit. If there is none, the error says why."""
        comparison = self.comparison(Usage.of_profile(model))
        candidates = self.candidates(comparison)
        if not (fitting := comparison.ranked(candidates, Rates())):
            least = min(candidates, key=lambda each: each.experts != "host")
            raise LagunaError(
                f"{model.name} cannot run on {self.description()}. Its smallest export does not fit: {least.obstacle}. "
                "To run on the CPU, leave out gpu."
            )
        return comparison, fitting

    def report(self, comparison: Comparison, rates: Rates) -> dict[str, Any]:
        """That of the comparison, with the cards, the placement that `gpu=True` takes, and its export if it exists."""
        report, kept = comparison.report(self.candidates(comparison), rates), self.reusable()
        chosen = Export.read(kept).experts if kept else report["recommended"]
        return report | {"cards": list(map(asdict, self.cards)), "chosen": chosen, "export": kept and str(kept)}

    def description(self) -> str:
        rooms = self.machine.rooms or {}

        def describe(card: Card) -> str:
            return f"{card}, with {rooms[card.number] / 1e9:.1f} GB to use" if card.number in rooms else str(card)

        return "; ".join(map(describe, self.cards))

    def _disk_room(self, model: Manifest) -> int:
        """What the models folder has free once the container is there. A fast one shares the default one's experts."""
        folder, default = models_folder().absolute(), folder_for(self.name)
        free = free_disk_bytes(next(each for each in (folder, *folder.parents) if each.is_dir()))
        if is_container(self.container):
            return free
        missing = 0 if is_container(default) else max(weights_bytes(model) - folder_bytes(default), 0)
        return free - missing - model.dense_bytes * self.request.fast


def gpu_export(name: PathLike, request: GpuRequest, report: Report | None = None, **options: Any) -> Path:
    """The export for this machine's GPUs, made first if need be. `options` are those of `pull`."""
    gpu = GpuChoice(name, request)
    folder = fetch_for_gpu(gpu, report=report, **options)
    return folder if is_export(folder) else _export(gpu, Container(folder, folder_list(request.drives)), report)


def fetch_for_gpu(gpu: GpuChoice, choice: Choice = AS_FOUND, **options: Any) -> Path:
    """An export to use again, or else the container to export. What cannot work is refused before any download."""

    def check(model: Manifest) -> None:
        most = max(each.export_bytes for each in gpu.fitting(model)[1])
        log.warning("Beside the container, the export for the GPU will take up to %.2f GB.", most / 1e9)

    warn_of_a_slow_choice(gpu.cards[0])
    if folder := gpu.reusable():
        return folder
    request = gpu.request
    options |= {"ram": request.ram, "threads": request.threads, "source_drives": folder_list(request.drives)}
    with reading(gpu.name):
        container, is_new = pull(gpu.name, replace(choice, fast=request.fast), check=check, **options)
        if is_new and (folder := gpu.reusable()):  # it was waiting for its container
            return folder
        gpu.fitting(Manifest.read(container))
    return container


def _export(gpu: GpuChoice, container: Container, report: Report | None) -> Path:
    """Finish the export that was begun, or else make the recommended one."""
    request = gpu.request
    comparison, fitting = gpu.fitting(container.manifest)
    begun = [each for each in fitting if (gpu.folder(each.experts) / EXPORT_JOURNAL).exists()]
    if not begun and len(fitting) > 1 and fitting[0].experts != "device":  # the order may depend on the host's speeds
        rates = host_rates(Preview(container.manifest, Footprint(), container), request.threads)
        fitting = comparison.ranked(fitting, Rates.measured(rates))
    best = (begun or fitting)[0]
    folder, count = gpu.folder(best.experts), best.device_experts
    if best.experts in (fresh := gpu.exports()):  # another process has just made it
        return folder
    for other in (gpu.folder(experts) for experts in gpu.target.placements if experts not in fresh):
        if is_export(other) or (other / UNFINISHED).exists():  # it is stale, or its removal was interrupted
            log.warning("%s does not match the model as it is now, so it is removed.", other.name)
            remove_model(find_entry(str(other)))
    with suppress(LagunaError, KeyError, TypeError):  # only the same experts can be resumed
        had = read_json(folder / EXPORT_JOURNAL)["hot"]
        hot = tuple((layer, expert) for layer, experts in enumerate(had) for expert in experts)
        count = count if comparison.candidate("hot", hot).obstacle else len(hot)
    text = "Exporting once for %s: --target %s --experts %s, in %s."
    log.warning(text, gpu.description(), gpu.target.name, best.experts, folder)

    # The one call upward: the exporter is built on this package.
    export = pkgutil.resolve_name("laguna_export:export")

    options: dict[str, Any] = {"device_experts": count} if best.experts == "hot" else {}
    options |= {"ram": request.ram, "threads": request.threads, "drives": request.drives, "report": report}
    return Path(export(container.folder, folder, gpu.target.name, best.experts, **options))


@contextmanager
def offering_a_way_on(name: PathLike, export: Export) -> Iterator[None]:
    """If the export that `gpu` chose fails its check, say what else there is, since `gpu` would choose it again."""
    try:
        yield
    except GpuCheckFailed as error:
        way = "To run on the CPU, leave out gpu."
        if export.model.records and len(export.target.placements) > 1:
            other = "PLACEMENT" if export.experts == "host" else "host"
            way = (
                f"gpu chose --experts {export.experts}, and `laguna-lab plan {name} --gpu` lists the other placements. "
                f"To try one, run `laguna-export {name} DEST --target {export.target.name} --experts {other}`, and "
                f"give DEST as the model. {way}"
            )
        raise GpuCheckFailed(f"{error}\n{way}") from error
