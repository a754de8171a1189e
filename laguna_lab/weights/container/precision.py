"""Which precision each matrix gets: the user's choice, or else the narrowest format that needs no requantization."""

import reprlib
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from re import fullmatch

from laguna_lab.errors import LagunaError, one_of
from laguna_lab.kernels.formats.block import BLOCK_TYPES
from laguna_lab.kernels.formats.integer import INT4_OFFSET
from laguna_lab.kernels.formats.table import PLAIN_FORMATS
from laguna_lab.spec import ModelSpec
from laguna_lab.weights.checkpoints.checkpoint import UNROUNDED, SourceWeight
from .manifest import Manifest, weights_bytes

CHOICES = "int3", "int4", "int6", "int8", "f32"
# Rounding would flip a router's or an indexer's near ties, and a decay's error adds up. All of these are small.
NEVER_ROUNDED = ".router", ".shared_gate", ".rates", ".head_weights"
_PLAIN = [each.name for each in PLAIN_FORMATS]
# Precisions of (experts, dense), from the least loss to the most. docs/models.md has the measurements.
SMALLER = ("int4", "int8"), ("int4", "int6"), ("int3", "int8"), ("int3", "int6"), ("int4", "int4"), ("int3", "int4")
FAST = {"attention.qkv": "int4,int8,int8", "attention.out": "int4", "head": "int4"}  # by the end of a matrix's name


@dataclass(frozen=True)
class Choice:
    """The precisions that a user asked for, checked. None leaves one to the checkpoint."""

    experts: str | None = None
    dense: str | None = None
    patterns: Mapping[str, str] = field(default_factory=dict)  # name pattern -> precision. A later pattern wins
    keep_blocks: bool = True  # if not, GGUF block types are requantized to int4 or int8
    fast: bool = False  # FAST's precisions, for the matrices that nothing above decides

    def __post_init__(self) -> None:
        if not isinstance(self.patterns, Mapping) or not all(isinstance(key, str) for key in self.patterns):
            example = '{"layers.40-47.experts": "int8"}'
            raise LagunaError(f"precision must be a dict such as {example}, not {reprlib.repr(self.patterns)}.")
        for name in ("experts", "dense"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, one_of(f"The precision of {name}", value, CHOICES))
        patterns = {name: one_of(f"The precision of {name}", value, CHOICES) for name, value in self.patterns.items()}
        object.__setattr__(self, "patterns", patterns)


AS_FOUND = Choice()


def choose_precision(
    spec: ModelSpec, choice: Choice, parts: Mapping[str, list[SourceWeight]] | None = None
) -> dict[str, str]:
    """The precision of every matrix. Without `parts`, the checkpoint is taken to be unquantized."""
    found, precision = parts or {}, {}

    def kept(
        copies: list[list[SourceWeight]], plain: Callable[[list[SourceWeight]], str], blocks: Container[str | None]
    ) -> str:
        """`copies` has a list of parts for a dense matrix, or one for each expert. `blocks` are the types to keep."""
        pieces = [list(piece) for piece in zip(*copies, strict=True)] if len(set(map(len, copies))) == 1 else []
        own = [piece[0].holds if len({part.holds for part in piece}) == 1 else None for piece in pieces]
        if not choice.keep_blocks or not any(name in blocks for name in own):
            return plain([part for copy in copies for part in copy])
        names = [name if name and name in blocks else plain(piece) for name, piece in zip(own, pieces, strict=True)]
        return ",".join(names) if len(set(names)) > 1 else names[0]

    def plain_dense(parts: list[SourceWeight]) -> str:
        return "int4" if parts and all(part.holds == "int4" for part in parts) else "int8"

    for name in (name for name, shape in spec.dense_shapes() if len(shape) == 2):
        outer = choice.dense in ("int3", "int4") and name in ("embedding", "head")  # these suffer most from few bits
        if name.endswith(NEVER_ROUNDED):
            precision[name] = "f32"
        elif choice.dense and not outer:
            precision[name] = choice.dense
        else:
            precision[name] = kept([found.get(name, [])], plain_dense, BLOCK_TYPES)

    if choice.fast and not choice.dense:
        precision |= {name: FAST[end] for name in precision for end in FAST if name.endswith(end)}

    experts = {
        f"layers.{layer}.experts.{name}": [
            found.get(f"layers.{layer}.experts.{expert}.{name}", []) for expert in range(moe.experts)
        ]
        for layer, moe in spec.moe_layers.items()
        for name in spec.expert_shapes(layer)
    }
    # If the publisher quantized only some experts, the others are sensitive to int4, and get int8.
    mixed = any(part.kind not in UNROUNDED for copies in experts.values() for copy in copies for part in copy)

    def plain_experts(parts: list[SourceWeight]) -> str:
        needs = {_lossless_plain_format(part) or ("int8" if mixed and not part.to_int4 else "int4") for part in parts}
        return max(needs, key=_PLAIN.index, default="int4")

    for name, copies in experts.items():
        precision[name] = choice.experts or kept(copies, plain_experts, BLOCK_TYPES.keys() - INT4_OFFSET.holds)

    for pattern, value in choice.patterns.items():
        matched = [name for name in precision if not name.endswith(NEVER_ROUNDED) and _matches(name, pattern.lower())]
        if not matched:
            examples = ", ".join([name for name in precision if not name.endswith(NEVER_ROUNDED)][-3:])
            raise LagunaError(f"No matrix matches {pattern!r}. They have names such as embedding, {examples}.")
        precision |= dict.fromkeys(matched, value)

    for name in filter(spec.drafts_only, precision):  # an MTP layer at int4 is reported to guess almost nothing right
        if precision[name] not in ("int8", "f32"):
            if any(spec.drafts_only(f"{each}.") and _matches(name, each.lower()) for each in choice.patterns):
                raise LagunaError(f"{name} is of the MTP layer, which needs int8 or f32, not {precision[name]}.")
            precision[name] = "int8"

    for name, copies in experts.items():  # if int4 is asked for, weights that have offsets keep them
        if precision[name] == "int4" and any(
            _lossless_plain_format(p) == INT4_OFFSET.name for copy in copies for p in copy
        ):
            precision[name] = INT4_OFFSET.name
    return precision


def follows(spec: ModelSpec, precision: Mapping[str, str], choice: Choice) -> bool:
    """Does `precision` agree with `choice`? Only matrices that `choice` decides, and no default does, are compared."""
    if choice == AS_FOUND:
        return True
    wanted = choose_precision(spec, choice)
    other = choose_precision(spec, Choice(choice.experts or "f32", choice.dense or "f32", choice.patterns))
    spared = ("embedding", "head") if choice.dense in ("int3", "int4") else ()
    return all(
        precision[n].removesuffix("+offset") == wanted[n] for n in wanted if wanted[n] == other[n] and n not in spared
    )


def _lossless_plain_format(part: SourceWeight) -> str | None:
    """The narrowest of PLAIN_FORMATS that stores this part without requantization."""
    return next((each.name for each in PLAIN_FORMATS if part.holds in each.holds), None)


def _matches(name: str, pattern: str) -> bool:
    """A pattern has shell wildcards, also matches names under it, and may start with `layers.FIRST-LAST`."""
    if span := fullmatch(r"layers\.(\d{1,9})-(\d{1,9})(\..*)?", pattern):
        layer = fullmatch(r"layers\.(\d+)\..*", name)
        if not layer or not int(span[1]) <= int(layer[1]) <= int(span[2]):
            return False
        pattern = f"layers.*{span[3] or ''}"
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def best_smaller(manifest: Manifest, fits: Callable[[Manifest], bool]) -> tuple[Choice, Manifest] | None:
    """The least lossy of the smaller precisions that fit, and the manifest that it gives."""
    for choice in (Choice(experts, dense) for experts, dense in SMALLER):
        smaller = replace(manifest, precision=choose_precision(manifest.spec, choice))
        if weights_bytes(smaller) < weights_bytes(manifest) and fits(smaller):
            return choice, smaller
    return None


def offer_smaller(manifest: Manifest, fits: Callable[[Manifest], bool]) -> str:
    """A sentence to append to an error, naming the best precisions that fit; or "" if none do."""
    if not (best := best_smaller(manifest, fits)):
        return ""
    choice, smaller = best
    flags = f"--experts {choice.experts} " * bool(manifest.records) + f"--dense {choice.dense}"
    return f" It fits if it is converted with {flags} ({weights_bytes(smaller) / 1e9:.1f} GB), at some loss."
