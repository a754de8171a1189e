"""Records a trace of whatever a model does."""

import itertools
import time
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from laguna_lab.api import Model
from laguna_lab.errors import LagunaError
from laguna_lab.experts.lookup import policy_name
from laguna_lab.experts.prefetch import PausingLookahead
from laguna_lab.timing import ExpertRead, Stall, Timed, Work
from .trace import COLUMNS, LAYER, MISS, ON_DEVICE, PREFETCHED, STALL, CacheSnapshot, Trace

HISTORY = 2048  # how many of the latest reads, stalls and layers a trace's timeline keeps


class Recording:
    """A listener that gathers a model's events into a trace."""

    def __init__(self, model: Model) -> None:
        self._model: Model | None = model
        self._before, self._began = model.stats, time.perf_counter_ns()
        # Compact, as a long run has millions of picks. array has neither float16 nor bool.
        kinds = {name: {"f2": "f", "?": "b"}.get(dtype, np.dtype(dtype).char) for name, (dtype, _) in COLUMNS.items()}
        self._columns: dict[str, array] = {name: array(kind) for name, kind in kinds.items()}
        self._whole = dict.fromkeys(COLUMNS, 0)  # their lengths after the last whole event
        self._starts: list[CacheSnapshot] = []
        self._topics: dict[int, str] = {}
        self._reads, self._stalls = (deque[tuple[int, int, int]](maxlen=HISTORY) for _ in range(2))  # timeline rows
        self._works = deque[Work](maxlen=HISTORY)  # unpacked only when the trace is built
        self._guess: list[int] = []  # lookahead's guess for the layer that comes next
        self._outcomes: dict[int, int] = {}  # by expert, for that layer, where it is not a hit
        self._first_token, self._on_device = 0, model.cache.on_device
        self._route_bias = model.cache.route_bias  # the largest so far
        self._hooks: dict[str, None] = {}  # the names of all that a token has met, in order
        self._trace: Trace | None = None

    def topic(self, name: str) -> None:
        """Label the tokens from here on."""
        self._topics[len(self._columns["tokens"])] = str(name)

    @property
    def trace(self) -> Trace:
        """All that has been recorded so far."""
        if model := self._model:
            self._trace = model.probes.while_quiet(lambda: self._build(model))
        if self._trace is None:
            raise LagunaError("Nothing was recorded. Run the model inside the `with` block.")
        return self._trace

    def _hear(self, event: str, fields: dict[str, Any]) -> None:
        columns, events = self._columns, self._whole["layer"]
        if event == "chunk":
            self._first_token, self._guess, self._outcomes = len(columns["tokens"]), [], {}
            columns["tokens"].extend(fields["ids"].tolist())
            self._hooks |= dict.fromkeys(self._model.probes.hook_names if self._model else ())
        elif event == "experts":
            self._outcomes = dict.fromkeys(fields["prefetched"], PREFETCHED) | dict.fromkeys(fields["misses"], MISS)
        elif event == "route":
            self._add_events(**fields)
        elif event == "prefetch":
            self._guess = fields["candidates"]
        elif event == "route_bias":
            self._route_bias = max(self._route_bias, fields["route_bias"])
        elif event == "restart":
            cache = fields["capacity"], list(fields["cached"]), list(fields["pinned"]), fields["routing_ema"].copy()
            self._starts.append(CacheSnapshot(events, *cache))
        for key in fields.get("dropped", ()):
            columns["dropped"].extend((events, *key))

    def _add_events(
        self,
        layers: list[int],
        chosen: np.ndarray,  # [L, T, K]
        weights: np.ndarray,
        scores: np.ndarray,
        guesses: list[list[int]],
        prefill: bool,
        capacity: int,
    ) -> None:
        """A trace has an event for each layer. Several layers come at once only if they had nothing but hits."""
        count, experts, outcomes = len(layers), chosen.ravel().tolist(), self._outcomes
        if self._on_device:
            outcomes |= {expert: ON_DEVICE for expert in set(experts) if (layers[0], expert) in self._on_device}
        *guessed, self._guess = self._guess, *guesses  # each layer's guess was made in the layer before it
        self._outcomes = {}
        rows = {
            "layer": layers,
            "first_token": [self._first_token] * count,
            "token_count": [chosen.shape[1]] * count,
            "pick_count": [len(experts) // count] * count,
            "guess_count": list(map(len, guessed)),
            "prefill": [prefill] * count,
            "capacity": [capacity] * count,
            "experts": experts,
            "weights": weights.ravel().tolist(),
            "scores": scores.ravel().tolist(),
            "outcomes": [outcomes.get(expert, 0) for expert in experts],
            "guesses": [expert for guess in guessed for expert in guess],
        }
        for name, values in rows.items():
            del self._columns[name][self._whole[name] :]  # what Ctrl-C left of an earlier event
            self._columns[name].extend(values)
        self._whole = {name: len(self._columns[name]) for name in rows}

    def _time(self, event: Timed) -> None:
        if isinstance(event, Work):
            self._works.append(event)
        elif isinstance(event, ExpertRead):
            self._reads.append((event.priority, event.began, event.ended))
        elif isinstance(event, Stall):
            self._stalls.append((STALL, event.began, event.ended))

    def _build(self, model: Model) -> Trace | None:
        if not self._whole["layer"]:
            return None
        cache, stats = model.cache, model.stats - self._before
        with np.errstate(over="ignore"):
            columns = {
                name: np.array(self._columns[name][: self._whole.get(name)]).astype(dtype).reshape(-1, *row)
                for name, (dtype, row) in COLUMNS.items()
            }
        latest = (at for work in reversed(self._works) for part, _, at, _ in work.parts()[::-1] if part == "experts")
        layers = [(LAYER, at, at) for at in itertools.islice(latest, HISTORY)][::-1]
        kinds = [list(self._reads), list(self._stalls), layers]
        since = max([self._began, *(rows[0][1] for rows in kinds if len(rows) == HISTORY)])  # from when none is missing
        timeline = np.array([row for rows in kinds for row in rows if row[1] >= since]).reshape(-1, 3)
        columns["timeline"] = (timeline - [0, self._began, self._began]) / [1, 1e9, 1e9]

        ids = np.unique(columns["tokens"]).tolist()
        texts = {token: model.tokenizer.decode([token]) for token in ids} if model.tokenizer else {}
        live = {
            "policy": policy_name(cache.policy),
            "prefetch": cache.predictor is not None,
            "prefetch_pauses": cache.predictor in (None, PausingLookahead),
            "route_bias": self._route_bias,
            "hooks": list(self._hooks),
            "synthetic": model.plan.manifest.synthetic,
            **{
                name: getattr(stats, name)
                for name in ("hits", "misses", "prefetch_hits", "wasted_guesses", "bytes_read")
            },
            "compute_seconds": max(stats.decode_seconds - stats.decode_stall_seconds, 0) / max(stats.decode_tokens, 1),
        }
        return Trace(
            model.name,
            cache.shape,
            columns,
            dict(cache.expert_bytes),
            list(self._starts),
            dict(self._topics),
            texts,
            live,
            sorted(self._on_device),
        )


@contextmanager
def record(model: Model) -> Iterator[Recording]:
    """Record all that the model does inside the block. The cache keeps its contents, and its policy starts anew."""
    model.cache.require("there is nothing to trace")
    recording = Recording(model)
    model.probes.listen(recording._hear, from_a_restart=True)
    try:
        with model.probes.timed(recording._time):
            yield recording
    finally:
        model.probes.stop_listening(recording._hear)
        recording._trace, recording._model = model.probes.while_quiet(lambda: recording._build(model)), None
