"""Wires a container or an export, a plan and the user's settings into a decoder with its expert cache."""

import functools
import logging
import time
import weakref
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from .backend import Backend
from .errors import LagunaError, whole_number
from .experts.cache import ExpertCache
from .experts.policy import NewPolicy
from .experts.prefetch import NewPredictor
from .experts.profile import Profile
from .experts.reader import Reader
from .generation.prefixes import Budget
from .generation.saved_prefixes import SavedPrefixes
from .generation.session import Session
from .kernels.isa import ISA
from .kernels.jit import compile_kernels
from .kernels.memory import keep_scratch_memory, return_scratch_memory
from .model.decoder import Decoder
from .model.kv_cache import slots_for
from .model.weights import BLOCK, Weights
from .onnx_backend.decoder import OnnxDecoder
from .onnx_backend.export_folder import Export
from .plan.available import peak_rss_bytes
from .plan.budget import Plan
from .plan.speeds import Speedometer
from .probes import Probes
from .stats import Stats
from .store.container import Container
from .store.expert_files import ExpertFiles
from .store.library import prefixes_folder, profile_path

log = logging.getLogger(__name__)

SAVE_SECONDS = 60  # between saves of the usage profile, so that a killed server loses little


class Engine:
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
        self.backend = f"onnx {plan.onnx.target.name}, {plan.onnx.experts} experts" if plan.onnx else "numba"
        self._saved_at, self._last_chunk = time.monotonic(), 0
        self.slot_limit, self._last_room = plan.most_slots, 0
        self._parked = 0  # bytes of conversations that are kept but not in use
        self._slots_at = functools.lru_cache(64)(plan.slots)
        dense, arrays = None, dict[str, np.ndarray]()
        if container and onnx:
            arrays = container.read_some(manifest.routing_tensors, direct_io)
        elif container:
            dense, arrays = container.read_dense(direct_io)
        weights = Weights(arrays, manifest.matrices)
        self._speedometer = Speedometer(container, dense, threads, direct_io)

        with ExitStack() as opened:
            files = opened.enter_context(closing(ExpertFiles(container, direct_io)))
            reader = opened.enter_context(closing(Reader(files.read, files.most_copies)))
            self.direct_io = files.direct
            sizes = {layer: record.nbytes for layer, record in plan.records.items()}
            counts = {layer: moe.experts for layer, moe in manifest.spec.moe_layers.items()}
            shape = len(manifest.spec.layers), max(counts.values(), default=0)
            capacity = plan.slots(0) * plan.slot_bytes
            self.cache = ExpertCache(reader, sizes, shape, capacity, policy, predictor, self.probes)
            opened.callback(self.cache.close)
            self._profile = Profile(profile_path(manifest), shape) if profile and sizes else None
            self._warm(pin)
            if self._profile:
                opened.callback(self._profile.save, self.cache.uses)

            if container:
                compile_kernels()  # while the cache warms
            keep_scratch_memory()
            give_way = weakref.WeakMethod(self._give_way)  # no cycle, so that a dropped model is freed at once
            shared: dict[str, Any] = {"context": plan.context, "chunk": plan.chunk, "threads": threads}
            shared["make_room"] = lambda room, tokens: (method := give_way()) and method(room, tokens)
            decoder: Backend
            if onnx:
                decoder = OnnxDecoder(*onnx, weights if container else None, self.cache, **shared)
            else:
                decoder = Decoder(manifest, weights, self.cache, self.probes, kv=plan.kv, **shared)
            cache, probes = self.cache, self.probes
            lend, saved = weakref.WeakMethod(self._lend), None
            if prefix_bytes:  # a ring's size, and the last bit of attention, are part of what a saved state means
                rings = [
                    slots_for(layer.attention, plan.context) for layer in manifest.spec.layers if layer.attention.window
                ]
                owner = {
                    "model": manifest.identity,
                    "spec": manifest.spec.fingerprint,
                    "kv": plan.kv,
                    "rings": rings,
                    "isa": ISA,
                }
                saved = SavedPrefixes(prefixes_folder(), prefix_bytes, plan.context, owner)
            self.session = Session(
                decoder,
                lambda: (reader.bytes_read, probes.memory_bytes, cache.stall_seconds),
                Budget(
                    plan.kv_budget,
                    functools.lru_cache(64)(plan.state_bytes),
                    plan.snapshot_bytes,
                    lambda room, parked: (method := lend()) and method(room, parked),
                ),
                saved,
                # onnxruntime's bits depend on the batch, and a probe should not see tokens that were never said.
                may_draft=lambda: not (plan.onnx or probes.hooks or probes.listeners),
            )
            self._release = weakref.finalize(self, opened.pop_all().close)

    def _warm(self, pin: int) -> None:
        """Start reading the experts that earlier runs used most, and pin the first of them."""
        rates = self._profile.read() if self._profile else np.zeros(self.cache.uses.shape)
        for layer, row in enumerate(rates):
            moe = self.plan.manifest.spec.layers[layer].moe
            row[moe.experts if moe else 0 :] = 0
            row *= (moe.top_k if moe else 0) / max(row.sum(), 1)  # uses per token
        order = np.argsort(-rates, axis=None, kind="stable")[: np.count_nonzero(rates)]
        hottest_first = [divmod(index, rates.shape[1]) for index in order.tolist()]
        if pin > len(hottest_first):
            log.warning("The usage profile knows %d experts so far, so only that many are pinned.", len(hottest_first))
        if hottest_first:
            self.cache.restart(hottest_first, rates.clip(0, 1), hottest_first[:pin])

    def _give_way(self, room: int, tokens: int) -> None:
        """Before each chunk: the expert cache leaves room for the KV cache and for the chunk's activations."""
        tokens = max(tokens, BLOCK)
        if tokens < self._last_chunk:
            return_scratch_memory()
        self._last_chunk, self._last_room = tokens, room
        self.cache.resize(min(self._slots_at(room, tokens, self._parked), self.slot_limit) * self.plan.slot_bytes)
        if self._profile and time.monotonic() - self._saved_at > SAVE_SECONDS:
            self._saved_at = time.monotonic()
            self._profile.save(self.cache.uses)

    def _lend(self, room: int, parked: int) -> None:
        self._parked = parked
        self._give_way(room, 1)

    def retune(self, slots: int, policy: NewPolicy) -> None:
        """Change the cache's size, within the plan's, and its policy. The experts that still fit stay."""
        self.require_cache("there is no cache to change")
        least = max(len(self.cache.ledger.pinned), 1)
        slots = whole_number("The cache's size, in experts,", slots, least, self.plan.slots(0))
        with self.session.idle():
            self.session.require_open()
            self.slot_limit = slots
            self.cache.resize(min(self._slots_at(self._last_room, 1, self._parked), slots) * self.plan.slot_bytes)
            if policy is not self.cache.new_policy:
                self.cache.new_policy = policy
                self.cache.renew()

    def read_all_if_they_fit(self) -> None:
        keys = [
            (layer, e) for layer in self.plan.records for e in range(self.plan.manifest.spec.moe_layers[layer].experts)
        ]
        if keys and len(keys) <= self.expert_slots:
            with self.session.idle():
                self.cache.renew(keys)
                self.cache.finish_warming()

    def require_cache(self, otherwise: str) -> None:
        if not self.plan.manifest.records:
            raise LagunaError(f"{self.plan.manifest.name} has no routed experts, so {otherwise}.")
        if not self.plan.records:
            raise LagunaError(f"This export's experts are in its graphs, so {otherwise}. Export with --experts host.")

    @property
    def expert_slots(self) -> int:
        return self.cache.ledger.capacity // max(self.plan.slot_bytes, 1)

    def stats(self) -> Stats:
        prefill, decode = self.session.prefill, self.session.decode
        return Stats(
            prefill_tokens=prefill.tokens,
            prefill_seconds=prefill.seconds,
            decode_tokens=decode.tokens,
            decode_seconds=decode.seconds,
            reused_tokens=self.session.reused_tokens,
            drafted_tokens=self.session.drafted_tokens,
            accepted_tokens=self.session.accepted_tokens,
            **vars(self.cache.ledger.counts),
            bytes_read=self.cache.reader.bytes_read,
            stall_seconds=self.cache.stall_seconds,
            decode_stall_seconds=decode.stall_seconds,
            decode_bytes_read=decode.bytes_read,
            decode_memory_bytes=decode.memory_bytes,
            peak_rss_bytes=peak_rss_bytes(),
            speeds=self._speedometer,
        )

    def close(self) -> None:
        self.session.close()
        self._release()
