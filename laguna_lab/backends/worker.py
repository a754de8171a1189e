"""What runs layers in this process: the weights, the experts' files and cache, and a backend on those."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from laguna_lab.experts.cache import ExpertCache
from laguna_lab.experts.policy import NewPolicy
from laguna_lab.experts.prefetch import NewPredictor
from laguna_lab.experts.reader import Reader
from laguna_lab.kernels.isa import BASE_ISA
from laguna_lab.model.decoder import Decoder
from laguna_lab.model.kv_cache import slots_for
from laguna_lab.model.weights import Weights
from laguna_lab.plan.budget import Plan
from laguna_lab.plan.memory_budget import MemoryBudget
from laguna_lab.plan.speeds import Speedometer
from laguna_lab.plan.usage import Usage
from laguna_lab.probes import Probes
from laguna_lab.system.available import peak_rss_bytes
from laguna_lab.system.memory import keep_scratch_memory
from laguna_lab.weights.container.container import Container
from laguna_lab.weights.container.expert_files import ExpertFiles
from laguna_lab.weights.container.library import models_folder
from laguna_lab.weights.container.manifest import StageManifest, json_sha256
from .onnx.cards import usable_cards
from .onnx.decoder import OnnxDecoder
from .onnx.export_folder import Export
from .onnx.offload_session import Offload
from .onnx.providers import runtime
from .precompile import KernelList, compile_missing
from .protocol import Backend
from .saved_prefixes import DiskSpace, SavedPrefixes


@dataclass(frozen=True)
class WorkerOptions:
    """The keywords of `load` that concern a worker."""

    threads: int
    policy: NewPolicy
    predictor: NewPredictor | None
    direct_io: bool
    disk: DiskSpace
    follows_memory: bool = False  # neither `ram` nor `expert_slots` was given
    profile: bool = True


class Worker:
    """A whole model in this process, or the part that one stage of a cluster has. It owns the open files."""

    def __init__(
        self,
        container: Container | None,
        plan: Plan,
        options: WorkerOptions,
        onnx: tuple[Export, dict[int, int]] | None = None,
    ) -> None:
        """`onnx` is an export and its layers by device. If its experts are in its graphs, there is no container."""
        manifest, threads = plan.manifest, options.threads
        self.plan, self.threads, self._onnx = plan, threads, onnx
        usage = Usage.of_profile(manifest) if plan.offload and options.profile else None
        self._offload = Offload(plan.offload, threads, usage) if plan.offload else None
        self._kernels = KernelList(manifest, None if onnx else plan.kv) if container else None
        if self._kernels:
            compile_missing(self._kernels, threads, plan.ram)  # before the weights take their share of the memory
        self._weights: Weights | None = None
        dense: np.ndarray | None = None
        if container:
            dense, arrays = container.read_dense(options.direct_io, manifest.routing_tensors if onnx else None)
            self._weights = Weights(arrays, manifest.matrices)
        self.speeds = Speedometer(container, None if onnx else dense, threads, options.direct_io)
        self.saved_prefixes = None
        if any(options.disk):
            owner = _export_owner(onnx[0]) if onnx else _container_owner(container, plan)
            self.saved_prefixes = SavedPrefixes(models_folder(), options.disk, plan.context, owner)

        with ExitStack() as opened:
            files = opened.enter_context(closing(ExpertFiles(container, options.direct_io)))
            reader = opened.enter_context(closing(Reader(files.read, files.most_copies)))
            self.cache = opened.enter_context(closing(_expert_cache(plan, reader, options)))
            cached_bytes = self.cache.resident_bytes if options.follows_memory else None
            self.direct_io, self.memory = files.direct, MemoryBudget(plan, self.cache.resize, cached_bytes)
            self.close = opened.pop_all().close

    def start(self) -> Backend:
        """The backend, which from now on alone keeps the weights alive. The cache can warm while this runs."""
        if self._kernels:
            self._kernels.load()
        keep_scratch_memory()
        plan, weights, self._weights = self.plan, self._weights, None
        sizes: dict[str, Any] = {"context": plan.context, "chunk": plan.chunk, "threads": self.threads}
        if self._onnx:
            return OnnxDecoder(*self._onnx, weights, self.cache, offload=self._offload, **sizes)
        assert weights
        return Decoder(plan.manifest, weights, self.cache, kv=plan.kv, **sizes)

    @property
    def gpus(self) -> list[str]:
        """Each GPU that it runs on, with its driver."""
        if not self._onnx or self._onnx[0].target.platform == "cpu":
            return []
        export, split = self._onnx
        return [card.details for card in usable_cards(export.target, list(split))]

    def peak_rss_bytes(self) -> int:
        return peak_rss_bytes()


def _expert_cache(plan: Plan, reader: Reader, options: WorkerOptions) -> ExpertCache:
    sizes, shape = {layer: record.nbytes for layer, record in plan.records.items()}, plan.manifest.spec.experts_shape
    capacity, hot = plan.slots(0) * plan.slot_bytes, plan.onnx.hot if plan.onnx else ()
    experts = {layer: moe.experts for layer, moe in plan.manifest.spec.moe_layers.items()}
    return ExpertCache(reader, sizes, shape, capacity, options.policy, options.predictor, Probes(), hot, experts)


def _container_owner(container: Container | None, plan: Plan) -> dict[str, Any]:
    """A ring's size, and the last bit of attention, are part of what a saved state means."""
    spec = plan.manifest.spec
    rings = [slots_for(each, plan.context) for each in spec.attentions if each.window]
    owner = {"model": plan.manifest.identity, "spec": spec.fingerprint, "kv": plan.kv, "rings": rings, "isa": BASE_ISA}
    if isinstance(plan.manifest, StageManifest):
        owner["layers"] = [plan.manifest.first, plan.manifest.end]
    # Earlier releases checked no weights. Their prefixes may come from a damaged copy that has since been replaced.
    if not (container and container.is_old_and_was_sound):
        owner["weights"] = "checked"
    return owner


def _export_owner(export: Export) -> dict[str, Any]:
    """All that an export's numbers depend on. The same settings may give other graphs in another release."""
    graphs = {name: each["sha256"] for name, each in export.files.items() if name.endswith((".onnx", ".safetensors"))}
    owner = {"model": export.model.identity, "spec": export.model.spec.fingerprint, "isa": BASE_ISA}
    return owner | {"export": json_sha256([export.settings, graphs]), "onnxruntime": runtime(export.target).__version__}
