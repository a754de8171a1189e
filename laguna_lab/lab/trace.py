"""A trace: which experts a run asked for, and what its cache did. docs/traces.md gives the format."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from laguna_lab.errors import LagunaError, one_of, real_number, whole_number
from laguna_lab.experts.policy import Key, Request
from laguna_lab.spec import ModelSpec

MAX_LAYERS, MAX_EXPERTS, MAX_KEYS = 1024, 1 << 14, 1 << 20
MAX_EXPERT_BYTES, MAX_WEIGHT = 1 << 40, 65504  # the latter is the largest float16
MAX_BYTES = 2 << 30  # of a trace file, once unzipped
HIT, PREFETCHED, MISS, ON_DEVICE = range(4)  # outcomes
STALL, LAYER = 3, 4  # kinds of timeline rows, after the reader's three priorities

# Each array's type, and the shape of one row.
COLUMNS: dict[str, tuple[str, tuple[int, ...]]] = {
    # A row for each event: one layer's experts for one token, or for one chunk of a prompt.
    "layer": ("i2", ()),
    "first_token": ("i4", ()),  # an index into `tokens`
    "token_count": ("i4", ()),
    "pick_count": ("i4", ()),  # 0 if a hook dropped every pick
    "guess_count": ("i2", ()),  # lookahead's candidates for this event, made during the one before
    "prefill": ("?", ()),
    "capacity": ("i8", ()),  # the cache's bytes
    # A row for each pick: one token's one expert.
    "experts": ("i2", ()),
    "weights": ("f2", ()),
    "scores": ("f2", ()),
    "outcomes": ("i1", ()),
    # The rest.
    "guesses": ("i2", ()),
    "tokens": ("i4", ()),  # ids, in the order in which they were computed; -1 if unknown
    "dropped": ("i4", (3,)),  # event, layer, expert: evicted, or prefetched in vain
    "timeline": ("f8", (3,)),  # kind, began, ended, in seconds: only the end of the run
}


class CacheSnapshot(NamedTuple):
    """A snapshot of the cache just before an event, from which a replay can start."""

    event: int
    capacity: int
    cached: list[Key]  # hottest first
    pinned: list[Key]
    routing_ema: np.ndarray


@dataclass(frozen=True, eq=False)
class Trace:
    """A run's routing, as the arrays in COLUMNS. The constructor validates it. Missing columns are empty."""

    name: str
    shape: tuple[int, int]  # layers, experts
    columns: dict[str, np.ndarray] = field(repr=False)
    sizes: dict[int, int] = field(default_factory=dict, repr=False)  # an expert's bytes, by layer, if known
    starts: list[CacheSnapshot] = field(default_factory=list, repr=False)
    topics: dict[int, str] = field(default_factory=dict, repr=False)  # by the token at which each begins
    texts: dict[int, str] = field(default_factory=dict, repr=False)  # by token id
    live: dict[str, Any] = field(default_factory=dict, repr=False)  # the run's settings and counts
    on_device: list[Key] = field(default_factory=list, repr=False)  # a `hot` export's experts, which need no slot

    def __post_init__(self) -> None:
        layers, experts = self.shape
        whole_number("The number of layers", layers, 1, MAX_LAYERS)
        whole_number("The number of experts", experts, 1, min(MAX_EXPERTS, MAX_KEYS // layers))
        for name, (dtype, row) in COLUMNS.items():
            column = self.columns.setdefault(name, np.zeros((0, *row), dtype))
            _require(column.dtype == dtype and column.ndim and column.shape[1:] == row, f"{name} has the wrong type")
        events, picks, tokens = len(self), len(self["experts"]), len(self["tokens"])
        _require(events, "it has no events")
        lengths = dict.fromkeys(("first_token", "token_count", "pick_count", "guess_count", "prefill"), (events,))
        optional = {"capacity": (0, events)} | dict.fromkeys(("weights", "scores", "outcomes"), (0, picks))
        for name, allowed in {**lengths, **optional}.items():
            _require(len(self[name]) in allowed, f"{name} has the wrong length")
        ranges = {"layer": (0, layers - 1), "experts": (0, experts - 1), "guesses": (0, experts - 1)}
        ranges |= {"token_count": (1, tokens), "pick_count": (0, picks), "guess_count": (0, experts)}
        ranges |= {"first_token": (0, tokens), "capacity": (0, 1 << 62), "outcomes": (HIT, ON_DEVICE)}
        for name, (low, high) in ranges.items():
            _require(((self[name] >= low) & (self[name] <= high)).all(), f"{name} is out of range")
        _require(self.bounds[-1] == picks and self["guess_count"].sum() == len(self["guesses"]), "counts do not add up")
        _require(not (self["pick_count"] % self["token_count"]).any(), "an event's tokens differ in their picks")
        _require((self["prefill"] | (self["token_count"] == 1)).all(), "a decode event has several tokens")
        _require((self["first_token"] <= tokens - self["token_count"]).all(), "an event lies beyond the tokens")
        _require(np.isfinite(self["timeline"]).all(), "the timeline is not finite")
        self._check_cache()

    def _check_cache(self) -> None:
        for layer, size in self.sizes.items():
            whole_number("An expert's size", size, 1, MAX_EXPERT_BYTES)
            whole_number("A layer", layer, 0, self.shape[0] - 1)
        _require(not self.sizes or set(self.layers) <= set(self.sizes), "a layer has no size")
        _require(bool(self.starts) == bool(len(self["capacity"])), "it has only one of capacity and starts")
        _require(not self.starts or self.starts[0].event == 0, "its first start is missing")
        for start in self.starts:
            whole_number("A start's event", start.event, 0, len(self))
            whole_number("A start's capacity", start.capacity, 0)
            ema = start.routing_ema
            _require(ema.shape == self.shape and ((ema >= 0) & (ema < 1e6)).all(), "a routing EMA is out of range")
            _require(len(set(start.cached)) == len(start.cached), "an expert is cached twice")
        held = (key for start in self.starts for key in (*start.cached, *start.pinned))
        for layer, expert in (*held, *self.on_device):
            _require(type(layer) is int and layer in self.sizes, "a cached expert's layer is unknown")
            whole_number("A cached expert", expert, 0, self.shape[1] - 1)
        _require(all(0 <= first <= len(self["tokens"]) for first in self.topics), "a topic lies beyond the tokens")
        real_number("compute_seconds", self.live.get("compute_seconds", 0), 0)
        real_number("route_bias", self.live.get("route_bias", 0), 0, 1)
        _require(
            isinstance(self.hooks, list) and all(isinstance(name, str) for name in self.hooks), "a hook has no name"
        )

    @staticmethod
    def from_arrays(
        chosen: Any,
        weights: Any = None,
        sizes: Any = None,
        *,
        num_experts: int | None = None,
        layers: Any = None,
        token_ids: Any = None,
        prompt_tokens: int = 0,
        texts: Mapping[int, str] | None = None,
        topics: Mapping[int, str] | None = None,
        name: str = "arrays",
    ) -> "Trace":
        """A trace of another engine's routing. Each array may be numpy's, torch's or nested lists.

        `chosen` and `weights` are [tokens, layers, top-k]. `sizes` is an expert's bytes: one number, or one for each
        layer. `layers` numbers the layers. The first `prompt_tokens` are one chunk of prefill, and the rest is decode.
        """
        from .trace_arrays import arrays_to_trace  # imports this module

        return arrays_to_trace(
            chosen, weights, sizes, num_experts, layers, token_ids, prompt_tokens, texts, topics, name
        )

    def __len__(self) -> int:
        return len(self["layer"])

    def __getitem__(self, column: str) -> np.ndarray:
        return self.columns[column]

    @property
    def synthetic(self) -> bool:
        return self.live.get("synthetic") is True

    @property
    def imported(self) -> bool:
        """From CSV or arrays. A slot then holds one expert of any size, and the model may have more experts."""
        return self.live.get("imported") is True

    @property
    def hooks(self) -> list[str]:
        """The names of the hooks that it was recorded under."""
        return self.live.get("hooks", [])

    @property
    def route_bias(self) -> float:
        """If it is not 0, the routing followed the recorded cache, and another cache would have changed it."""
        return float(self.live.get("route_bias", 0))

    @cached_property
    def layers(self) -> list[int]:
        """The layers that have experts."""
        return np.unique(self["layer"]).tolist()

    @cached_property
    def bounds(self) -> np.ndarray:
        """Event i has picks bounds[i] to bounds[i + 1]."""
        return np.concatenate([[0], np.cumsum(self["pick_count"], dtype=np.int64)])

    def of_picks(self, column: str) -> np.ndarray:
        """An event's column, repeated for each of its picks."""
        return self[column].repeat(self["pick_count"])

    @cached_property
    def pick_tokens(self) -> np.ndarray:
        """Each pick's token, as an index into `tokens`."""
        within = np.arange(self.bounds[-1]) - self.bounds[:-1].repeat(self["pick_count"])
        return self.of_picks("first_token") + within // (self.of_picks("pick_count") // self.of_picks("token_count"))

    @cached_property
    def padding(self) -> np.ndarray:
        """A mask of the picks that only fill a row of prefill, from which a hook dropped a pick.

        Such a pick has weight 0 and score 0, and repeats an expert that its chunk reads anyway. A policy sees it, as it
        did live. Statistics leave it out.
        """
        if not len(self["weights"]):
            return np.zeros(len(self["experts"]), bool)
        padding = self.of_picks("prefill") & (self["weights"] == 0)
        if len(self["scores"]):
            padding &= self["scores"] == 0
        if padding.any():
            reads = np.arange(len(self)).repeat(self["pick_count"]) * self.shape[1] + self["experts"]
            padding[padding] = np.isin(reads[padding], reads[~padding])
        return padding

    def picks_in(self, layer: int) -> np.ndarray:
        """A mask of a layer's picks, without padding."""
        return (self.of_picks("layer") == layer) & ~self.padding

    def tokens_in(self, layer: int) -> np.ndarray:
        """The sorted indices of the tokens that passed a layer, even those that used none of its experts."""
        firsts, counts = (self[name][self["layer"] == layer] for name in ("first_token", "token_count"))
        return np.unique((firsts - (counts.cumsum() - counts)).repeat(counts) + np.arange(counts.sum()))

    def require_picks(self, part: str = "") -> None:
        """A hook may have dropped them all."""
        if not len(self["experts"]):
            raise LagunaError(f"The trace {self.name} uses no expert{part}.")

    def pick_keys(self) -> np.ndarray:
        """Each pick's expert, numbered across layers: layer * E + expert."""
        return self.of_picks("layer").astype(np.int64) * self.shape[1] + self["experts"]

    def cache_sizes(self, shares: Iterable[float]) -> list[int]:
        """The slots that hold these shares of all experts."""
        return sorted({max(round(share * len(self.layers) * self.shape[1]), 1) for share in shares})

    def uses(self) -> np.ndarray:
        """How many tokens chose each expert: [layers, E]."""
        keys = self.pick_keys()[~self.padding]
        return np.bincount(keys, minlength=self.shape[0] * self.shape[1]).reshape(self.shape)

    def uses_of(self, spec: ModelSpec) -> np.ndarray:
        """`uses`, padded to a model's shape. Raises if the trace cannot come from that model."""
        layers, experts = spec.experts_shape
        own = [index for index, layer in enumerate(spec.layers) if layer.moe]
        is_exact = self.sizes and not self.imported  # otherwise the shape may end at the last expert in use
        shape_differs = self.shape[1] > experts or (is_exact and self.shape[1] < experts)
        if self.layers != own or shape_differs:
            raise LagunaError(
                f"The trace {self.name} is of another model: it has {len(self.layers)} layers of {self.shape[1]} "
                f"experts, and this model {len(own)} of {experts}."
            )
        uses = self.uses()[:layers]
        return np.pad(uses, ((0, layers - len(uses)), (0, experts - self.shape[1])))

    def requests(self) -> Iterator[tuple[Request, list[int]]]:
        """Each event as a policy sees it, with lookahead's candidates for it."""
        experts, guesses, picked, guessed = self["experts"].astype(np.int64), self["guesses"], 0, 0
        experts.flags.writeable = False
        columns = (self[name].tolist() for name in ("layer", "token_count", "pick_count", "guess_count", "prefill"))
        for layer, tokens, picks, candidates, prefill in zip(*columns, strict=True):
            chosen = experts[picked : picked + picks].reshape(tokens, -1)
            yield Request.of(layer, chosen, prefill), guesses[guessed : guessed + candidates].tolist()
            picked, guessed = picked + picks, guessed + candidates

    def only(self, phase: str) -> "Trace":
        """The routing of "prefill" or of "decode" alone, without what the cache did."""
        phase = one_of("phase", phase, ("prefill", "decode"))
        kept = self["prefill"] == (phase == "prefill")
        if not kept.any():
            raise LagunaError(f"The trace {self.name} has no {phase}.")
        names = "layer", "first_token", "token_count", "pick_count", "guess_count", "prefill"
        columns = {name: self[name][kept] for name in names}
        picks = kept.repeat(self["pick_count"])
        columns |= {name: self[name][picks] for name in ("experts", "weights", "scores") if len(self[name])}
        columns |= {"guesses": self["guesses"][kept.repeat(self["guess_count"])], "tokens": self["tokens"]}
        of_the_run = "synthetic", "imported", "compute_seconds", "route_bias", "hooks", "prefetch_pauses"
        live = {name: self.live[name] for name in of_the_run if name in self.live}
        return Trace(self.name, self.shape, columns, self.sizes, [], self.topics, self.texts, live, self.on_device)


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise LagunaError(fault)
