"""Frames for the live view, which static/live.js draws.

A listener slows every layer, so one listens only to the token that a frame will show, and only while somebody looks.
"""

import base64
import itertools
import json
import time
from collections import deque
from typing import Any

import numpy as np

from ..api import Model
from ..experts.lookup import policy_name
from ..plan.budget import RUNTIME_BYTES

FRAME_SECONDS = 0.2
POINTS = 240  # of the hit rate's curve
ON_DISK, CACHED, HIT, PREFETCHED, MISSED, ABSENT = range(6)  # a cell is a byte: state * LEVELS + brightness
LEVELS = 32


class LiveView:
    """All but `look` is called by the thread that has the model."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._looked = self._drawn = -np.inf
        self.start(None)

    def start(self, model: Model | None) -> None:
        self._points: deque[tuple[float, str]] = deque(maxlen=POINTS)  # a hit rate, and what changed before it
        self._used: dict[int, dict[str, Any]] = {}  # by layer, the last "experts" event
        self._mark, self._counted, self._tokens = "", (0, 0), 0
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
        if self._due() and self._hear not in model.probes.listeners:
            model.probes.listeners.append(self._hear)

    def during_prefill(self, model: Model, tokens: int) -> None:
        self._tokens, self._counted = tokens, _counts(model)  # the curve is of decode alone
        if self._due():
            self.draw(model)

    def after_pass(self, model: Model, tokens: int, last: bool = False) -> None:
        """`tokens` is the length of the sequence."""
        self._tokens, heard = tokens, self._hear in model.probes.listeners
        if heard:
            model.probes.listeners.remove(self._hear)
        if heard or last:
            hits, misses = np.subtract(counts := _counts(model), self._counted).tolist()
            if hits + misses:
                self._points.append((round(hits / (hits + misses), 3), self._mark))
                self._mark, self._counted = "", counts
            self.draw(model)

    def draw(self, model: Model) -> None:
        engine, stats = model.engine, model.stats
        plan, ledger = engine.plan, engine.cache.ledger
        frame: dict[str, Any] = {
            "ram": plan.ram,
            "memory": {
                "Runtime": RUNTIME_BYTES + plan.scratch_bytes,
                "Weights": plan.weight_bytes,
                "KV cache": plan.kv_bytes(self._tokens),
                "Expert cache": ledger.capacity,
            },
        }
        if plan.records:
            frame |= {
                "layers": list(plan.records),
                "cells": base64.b64encode(self._cells(model).tobytes()).decode(),
                "cached": len(ledger.cached),
                "slots": engine.expert_slots,
                "experts": plan.most_slots,
                "policy": policy_name(engine.cache.new_policy),
                "points": list(self._points),
                "bytesRead": stats.bytes_read,
            }
        self._frame, self._drawn = (next(self._numbers), json.dumps(frame)), time.monotonic()

    def _cells(self, model: Model) -> np.ndarray:
        ledger, moes = model.engine.cache.ledger, model.engine.plan.manifest.spec.moe_layers
        states = np.full(ledger.routing_ema.shape, ON_DISK, np.uint8)
        cached = np.fromiter(itertools.chain.from_iterable(ledger.cached), np.intp)
        states[cached[::2], cached[1::2]] = CACHED
        for layer, event in self._used.items():
            for state, field in ((HIT, "experts"), (PREFETCHED, "foreseen"), (MISSED, "misses")):
                states[layer, event[field]] = state
        for layer, moe in moes.items():
            states[layer, moe.experts :] = ABSENT
        even = max(moe.top_k / moe.experts for moe in moes.values())  # an expert's EMA, were all used alike
        brightness = np.sqrt((ledger.routing_ema / min(4 * even, 1)).clip(0, 1)) * (LEVELS - 1)
        return (states * LEVELS + brightness.astype(np.uint8))[list(moes)]

    def _due(self) -> bool:
        now = time.monotonic()
        return now - self._looked < 1 and now - self._drawn > FRAME_SECONDS

    def _hear(self, event: str, fields: dict[str, Any]) -> None:
        if event == "experts":
            self._used[fields["layer"]] = {name: list(fields[name]) for name in ("experts", "foreseen", "misses")}


def _counts(model: Model) -> tuple[int, int]:
    counts = model.engine.cache.ledger.counts
    return counts.hits, counts.misses
