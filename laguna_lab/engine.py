"""Wires a container or an export, a plan and the user's settings into a scheduler and all that stands beneath it."""

import logging
import weakref
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from .backend import Backend
from .experts.cache import ExpertCache
from .experts.native_reader import NativeReader
from .experts.policy import NewPolicy
from .experts.prefetch import NewPredictor
from .experts.profile import Profile
from .experts.reader import THREADS, Reader
from .generation.prefix_cache import PrefixCache
from .generation.saved_prefixes import SavedPrefixes
from .generation.scheduler import Scheduler
from .kernels.isa import BASE_ISA
from .model.decoder import Decoder
from .model.kv_cache import slots_for
from .model.needs import decoder_kernels, moe_kernels
from .model.weights import Weights
from .onnx_backend.decoder import OnnxDecoder
from .onnx_backend.export_folder import Export
from .plan.budget import Plan
from .plan.memory_budget import MemoryBudget
from .plan.speeds import Speedometer
from .precompile import compile_missing, load_kernels
from .probes import Probes
from .stats import Stats
from .store.container import Container
from .store.expert_files import ExpertFiles
from .store.library import prefixes_folder, profile_path
from .system.available import peak_rss_bytes
from .system.events import HAS_EVENTS
from .system.memory import keep_scratch_memory

log = logging.getLogger(__name__)


class Engine:
    """The parts of a loaded model, and the owner of its files. Nothing refers back to it, so it is freed at once."""

    def __init__(
        self,
        container: Container | None,
        plan: Plan,
        onnx: tuple[Export, dict[int, int]] | None = None,
        *,
        threads: int,
        policy: NewPolicy,
        predictor: NewPredictor | None,
        pin: int,
        profile: bool,
        direct_io: bool,
        prefix_bytes: int | None = None,
    ) -> None:
        """`onnx` is an export and its layers by device. If its experts are in its graphs, there is no container."""
        manifest = plan.manifest
        self.plan, self.threads, self.probes = plan, threads, Probes()
        kernels = (moe_kernels(manifest) if container else set()) if onnx else decoder_kernels(manifest, plan.kv)
        compile_missing(kernels, threads, plan.ram)  # before the weights take their share of the memory
        dense, arrays = None, dict[str, np.ndarray]()
        if container and onnx:
            arrays = container.read_some(manifest.routing_tensors, direct_io)
        elif container:
            dense, arrays = container.read_dense(direct_io)
        weights = Weights(arrays, manifest.matrices)
        self._speedometer = Speedometer(container, dense, threads, direct_io)

        with ExitStack() as opened:
            files = opened.enter_context(closing(ExpertFiles(container, direct_io)))
            reader = opened.enter_context(closing(_reader(files, plan)))
            self.direct_io = files.direct
            self.cache = opened.enter_context(closing(_expert_cache(plan, reader, policy, predictor, self.probes)))
            self.profile = Profile(profile_path(manifest) if profile and plan.records else None, self.cache.shape)
            self._warm(pin)
            opened.callback(self.profile.save)
            load_kernels(kernels)  # while the cache warms
            keep_scratch_memory()

            backend: Backend
            sizes: dict[str, Any] = {"context": plan.context, "chunk": plan.chunk, "threads": threads}
            if onnx:
                backend = OnnxDecoder(*onnx, weights if container else None, self.cache, **sizes)
            else:
                backend = Decoder(manifest, weights, self.cache, kv=plan.kv, **sizes)
            self.memory = MemoryBudget(plan, self.cache)
            prefixes = PrefixCache(backend, self.memory, _saved_prefixes(plan, prefix_bytes) if prefix_bytes else None)
            self.scheduler = Scheduler(backend, prefixes, self.memory, self.cache, self.profile)
            self._release = weakref.finalize(self, opened.pop_all().close)

    def _warm(self, pin: int) -> None:
        """Start reading the experts that earlier runs used most, and pin the first of them."""
        rates = self.profile.read()
        for layer, row in enumerate(rates):
            moe = self.plan.manifest.spec.stored_layers[layer].moe
            row[moe.experts if moe else 0 :] = 0
            row *= (moe.top_k if moe else 0) / max(row.sum(), 1)  # uses per token
        order = np.argsort(-rates, axis=None, kind="stable")[: np.count_nonzero(rates)]
        keys = (divmod(index, rates.shape[1]) for index in order.tolist())
        hottest_first = [key for key in keys if key not in self.cache.index.on_device]
        if pin > len(hottest_first):
            log.warning("The usage profile knows %d experts so far, so only that many are pinned.", len(hottest_first))
        if hottest_first:
            self.cache.restart(hottest_first, rates.clip(0, 1), hottest_first[:pin])

    def stats(self) -> Stats:
        totals = self.scheduler.totals
        return Stats(
            **vars(totals.tokens),
            **vars(self.cache.index.counts),
            prefill_seconds=totals.prefill.seconds,
            decode_seconds=totals.decode.seconds,
            bytes_read=self.cache.reader.bytes_read,
            stall_seconds=self.cache.stall_seconds,
            decode_stall_seconds=totals.decode.stall_seconds,
            decode_bytes_read=round(totals.decode.bytes_read),
            decode_memory_bytes=round(totals.decode.memory_bytes),
            peak_rss_bytes=peak_rss_bytes(),
            speeds=self._speedometer,
        )

    def close(self) -> None:
        self.scheduler.close()
        self._release()


def _reader(files: ExpertFiles, plan: Plan) -> Reader | NativeReader:
    if HAS_EVENTS and plan.records and files.direct and files.most_copies == 1:
        experts = sum(moe.experts for moe in plan.manifest.spec.moe_layers.values())
        return NativeReader(files, most_reads=2 * experts + THREADS)  # some are still running for nobody
    return Reader(files.read, files.most_copies)


def _expert_cache(
    plan: Plan, reader: Reader | NativeReader, policy: NewPolicy, predictor: NewPredictor | None, probes: Probes
) -> ExpertCache:
    sizes = {layer: record.nbytes for layer, record in plan.records.items()}
    capacity, hot = plan.slots(0) * plan.slot_bytes, plan.onnx.hot if plan.onnx else ()
    return ExpertCache(reader, sizes, plan.manifest.spec.experts_shape, capacity, policy, predictor, probes, hot)


def _saved_prefixes(plan: Plan, most_bytes: int) -> SavedPrefixes:
    """A ring's size, and the last bit of attention, are part of what a saved state means."""
    spec = plan.manifest.spec
    rings = [slots_for(each, plan.context) for each in spec.attentions if each.window]
    owner = {"model": plan.manifest.identity, "spec": spec.fingerprint, "kv": plan.kv, "rings": rings, "isa": BASE_ISA}
    return SavedPrefixes(prefixes_folder(), most_bytes, plan.context, owner)
