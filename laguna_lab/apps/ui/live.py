"""Frames for the live view, which static/live.js draws.

A listener turns on lookahead and turns off drafts. So the view listens only to the token that a frame will show, and
only while somebody looks.
"""

import base64
import itertools
import json
import time
from collections import deque
from typing import Any

import numpy as np

from laguna_lab.api import Model
from laguna_lab.experts.lookup import policy_name

FRAME_SECONDS = 0.2
POINTS = 240  # of the hit rate's curve
# A cell is a byte: state * LEVELS + brightness.
ON_DISK, CACHED, HIT, PREFETCHED, MISSED, ABSENT, ON_DEVICE = range(7)
LEVELS = 32


class LiveView:
    """The latest frame of the cache and the memory. All but `look` is called by the thread that has the model."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._looked = self._drawn = -np.inf
        self.start(None)

    def start(self, model: Model | None) -> None:
        self._points: deque[tuple[float, str]] = deque(maxlen=POINTS)  # a hit rate, and what changed before it
        self._used: dict[int, dict[str, Any]] = {}  # by layer: its latest experts, and which were prefetched or missed
        self._fetched: dict[str, Any] = {}  # the same, for the layer that is reported next
        self._mark, self._counted, self._listening = "", (0, 0), False
        self._frame = next(self._numbers), "null"
        if model:
            self.draw(model)

    def look(self) -> tuple[int, str]:
        """The latest frame's number, and its JSON."""
        self._looked = time.monotonic()
        return self._frame

    def mark(self, change: str) -> None:
        self._mark = change

    def before_pass(self, model: Model) -> None:
        if self._due() and not self._listening:
            model.probes.listen(self._hear)
            self._listening = True

    def during_prefill(self, model: Model) -> None:
        self._counted = _counts(model)  # the curve is of decode alone
        if self._due():
            self.draw(model)

    def after_pass(self, model: Model, last: bool = False) -> None:
        heard, self._listening = self._listening, False
        if heard:
            model.probes.stop_listening(self._hear)
        if heard or last:
            hits, misses = np.subtract(counts := _counts(model), self._counted).tolist()
            if hits + misses:
                self._points.append((round(hits / (hits + misses), 3), self._mark))
                self._mark, self._counted = "", counts
            self.draw(model)

    def draw(self, model: Model) -> None:
        plan, shares = model.plan, model.memory
        frame: dict[str, Any] = {
            "ram": plan.ram,
            "memory": {
                "Runtime": shares.runtime + shares.scratch + shares.chunk + shares.requests,
                "Weights": shares.weights,
                "KV cache": shares.kv + shares.idle_kv,
                "Expert cache": shares.expert_cache,
            },
        }
        if plan.records:
            frame |= {
                "layers": list(plan.records),
                "cells": base64.b64encode(self._cells(model).tobytes()).decode(),
                "cached": len(model.cache.cached()),
                "onDevice": len(model.cache.on_device),
                "slots": model.expert_slots,
                "experts": plan.most_slots,
                "policy": policy_name(model.cache.policy),
                "points": list(self._points),
                "bytesRead": model.stats.bytes_read,
            }
        self._frame, self._drawn = (next(self._numbers), json.dumps(frame)), time.monotonic()

    def _cells(self, model: Model) -> np.ndarray:
        ema, moes = model.cache.routing_ema(), model.spec.moe_layers
        states = np.full(ema.shape, ON_DISK, np.uint8)
        for state, keys in ((CACHED, model.cache.cached()), (ON_DEVICE, model.cache.on_device)):
            numbers = np.fromiter(itertools.chain.from_iterable(keys), np.intp)
            states[numbers[::2], numbers[1::2]] = state
        for layer, event in self._used.items():
            for state, field in ((HIT, "experts"), (PREFETCHED, "prefetched"), (MISSED, "misses")):
                states[layer, event.get(field, [])] = state
        for layer, moe in moes.items():
            states[layer, moe.experts :] = ABSENT
        even = max(moe.top_k / moe.experts for moe in moes.values())  # an expert's EMA, were all used alike
        brightness = np.sqrt((ema / min(4 * even, 1)).clip(0, 1)) * (LEVELS - 1)
        return (states * LEVELS + brightness.astype(np.uint8))[list(moes)]

    def _due(self) -> bool:
        now = time.monotonic()
        return now - self._looked < 1 and now - self._drawn > FRAME_SECONDS

    def _hear(self, event: str, fields: dict[str, Any]) -> None:
        if event == "experts":
            self._fetched = {name: fields[name] for name in ("prefetched", "misses")}
        elif event == "route":
            for layer, chosen in zip(fields["layers"], fields["chosen"], strict=True):
                self._used[layer], self._fetched = {"experts": np.unique(chosen), **self._fetched}, {}


def _counts(model: Model) -> tuple[int, int]:
    stats = model.stats
    return stats.hits, stats.misses
