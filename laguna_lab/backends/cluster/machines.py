"""Surveys the cluster's machines (memory, cores and model files), and assigns the stages to them."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from laguna_lab.errors import LagunaError, whole_number
from laguna_lab.kernels.jit import default_threads
from laguna_lab.plan.sizes import parse_ram
from laguna_lab.plan.split import SplitPlan, plan_split, split_layers
from laguna_lab.weights.container.container import all_folders
from laguna_lab.weights.container.library import models_folder
from laguna_lab.weights.container.manifest import DENSE_FILE, MANIFEST, Manifest, experts_file

ANSWER_SECONDS = 120  # for a machine to start Python, and look at its disk


@dataclass(frozen=True)
class Machine:
    """One of Ray's nodes, and what it has of a model."""

    node: str  # Ray's id, which is new each time that Ray starts there
    address: str
    folder: Path | None  # with the manifest and the dense weights
    drives: list[Path]
    layers: set[int]  # the layers whose experts it has
    ram: int  # its default budget, for all of its stages together
    threads: int
    release: str

    def lacks(self, manifest: Manifest, layers: range) -> list[str]:
        """The files that it is missing for these layers."""
        experts = [experts_file(layer) for layer in manifest.records if layer in layers and layer not in self.layers]
        return experts if self.folder else [MANIFEST, DENSE_FILE, *experts]


@dataclass(frozen=True)
class StageAssignment:
    """A model's stages: their plan, and for each its machine and threads."""

    folder: Path  # on this machine
    drives: list[Path]
    plan: SplitPlan
    machines: list[Machine]
    threads: list[int]

    def machine_again(self, stage: int) -> Machine:
        """Survey a stage's machine again, for a restart. The other machines have no memory to spare for it."""
        manifest, address = self.plan.manifest, self.machines[stage].address
        for machine in survey(manifest, self.folder, self.drives, address):
            if not machine.lacks(manifest, self.plan.stages[stage].manifest.layers):
                return machine
        raise LagunaError(f"{self.name(stage)} cannot start again, until that machine is back with Ray and its files.")

    def name(self, stage: int) -> str:
        layers, address = self.plan.stages[stage].manifest.layers, self.machines[stage].address
        return f"Stage {stage + 1} of {len(self.machines)} (layers {layers[0]} to {layers[-1]}, on {address})"


def lay_out(
    folder: Path, drives: list[Path], stages: int | None, rams: list[int], threads: int | None, **sizes: Any
) -> StageAssignment:
    """Split a model. `rams` is empty, one size for all stages, or one size for each, which then weighs the split."""
    manifest, folder, drives = Manifest.read(folder), folder.resolve(), [drive.resolve() for drive in drives]
    threads = None if threads is None else whole_number("threads", threads, 1)
    if len(rams) > 1 and stages not in (None, len(rams)):
        raise LagunaError(f"ram has {len(rams)} sizes, but there are {stages} stages. Give one, or one for each.")
    machines = survey(manifest, folder, drives)
    count = len(rams) if len(rams) > 1 else min(stages or len(machines), len(manifest.layers) + 1)
    rams = rams if len(rams) > 1 else rams * count
    ranges = split_layers(manifest, rams or [1] * count)
    places = _place(manifest, ranges, machines, rams or [0] * count, folder)
    sharing = Counter(machine.address for machine in places)
    plan = plan_split(manifest, ranges, rams or [each.ram // sharing[each.address] for each in places], **sizes)
    own_threads = [threads or max(each.threads // sharing[each.address], 1) for each in places]
    return StageAssignment(folder, drives, plan, places, own_threads)


def on_node(node: str) -> dict[str, Any]:
    """Ray's options to run on this node. They reserve no CPUs, so the work never waits in Ray's queue."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def survey(manifest: Manifest, folder: Path, drives: list[Path], address: str | None = None) -> list[Machine]:
    """Ask each machine what it has. This machine comes first, and then the others by address."""
    here = ray.get_runtime_context().get_node_id()
    nodes = {each["NodeID"]: each["NodeManagerAddress"] for each in ray.nodes() if each["Alive"]}
    order = sorted((node for node in nodes if address in (None, nodes[node])), key=lambda n: (n != here, nodes[n]))
    look = ray.remote(max_calls=1, max_retries=0)(_describe_machine)  # so that its process ends, and frees its memory
    asked = [
        look.options(**on_node(node)).remote(node, nodes[node], manifest.identity, folder, drives) for node in order
    ]
    machines: list[Machine] = []
    for node, answer in zip(order, asked, strict=True):
        try:
            machines.append(ray.get(answer, timeout=ANSWER_SECONDS))
        except ray.exceptions.RayError as error:
            if address:  # Ray takes a while to notice that a node is gone
                continue
            raise LagunaError(
                f"{nodes[node]} cannot run a stage: {error_text(error)} Every machine needs laguna-lab[cluster], in "
                "the environment in which Ray was started."
            ) from error
        if (remote := machines[-1].release) != (local := version("laguna-lab")):
            raise LagunaError(f"{nodes[node]} has laguna-lab {remote}, and this machine {local}. Install the same.")
    return machines


def error_text(error: Exception) -> str:
    """The message of an error on another machine, without the traceback that Ray adds."""
    if isinstance(cause := getattr(error, "cause", None), LagunaError):
        return str(cause)
    return (str(error).strip() or type(error).__name__).splitlines()[-1][:300].rstrip(".") + "."


def _describe_machine(node: str, address: str, identity: str, folder: Path, drives: list[Path]) -> Machine:
    """Runs on each machine. The model is in its models folder, at the same path as here, or in one of `drives`."""
    drives, copies = [drive for drive in drives if drive.is_dir()], dict[Path, set[int]]()
    for place in (models_folder() / folder.name, folder, *drives):
        with suppress(LagunaError):
            if (place / DENSE_FILE).is_file() and (manifest := Manifest.read(place)).identity == identity:
                folders = all_folders(place, manifest, drives)
                copies[place] = {n for n in manifest.records if any((f / experts_file(n)).is_file() for f in folders)}
    found, layers = max(copies.items(), key=lambda pair: len(pair[1]), default=(None, set[int]()))
    return Machine(node, address, found, drives, layers, parse_ram(), default_threads(), version("laguna-lab"))


def _place(
    manifest: Manifest, ranges: Sequence[range], machines: list[Machine], rams: Sequence[int], folder: Path
) -> list[Machine]:
    """Put each stage on the least loaded machine that has its files. Stages with the fewest options go first."""
    options = [[each for each in machines if not each.lacks(manifest, layers)] for layers in ranges]
    places, load = dict[int, Machine](), Counter[str]()
    for stage in sorted(range(len(ranges)), key=lambda stage: (len(options[stage]), -rams[stage])):
        if not options[stage]:
            layers = ranges[stage]
            lacking = "; ".join(f"{each.address} lacks {_few(each.lacks(manifest, layers))}" for each in machines)
            raise LagunaError(
                f"No machine has layers {layers[0]} to {layers[-1]}: {lacking}. "
                f"Copy them to {folder} there, or to {folder.name} in that machine's models folder."
            )
        places[stage] = min(options[stage], key=lambda each: (load[each.node], each.ram < rams[stage]))
        load[places[stage].node] += 1
    return [places[stage] for stage in range(len(ranges))]


def _few(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 4 else f"{', '.join(names[:3])} to {names[-1]}"
