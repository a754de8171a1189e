"""Which precision each matrix gets: the user's choice, or else the narrowest that does not round it again."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from re import fullmatch

from ..checkpoints.checkpoint import UNROUNDED, Part
from ..errors import LagunaError
from ..kernels.format_int import INT4_OFFSET
from ..kernels.formats import FORMATS
from ..spec import ModelSpec

CHOICES = tuple(name for name, each in FORMATS.items() if each.pack)


@dataclass(frozen=True)
class Choice:
    """The precisions that a user asked for, checked. None leaves one to the checkpoint."""

    experts: str | None = None
    dense: str | None = None
    patterns: Mapping[str, str] = field(default_factory=dict)  # a later one wins

    def __post_init__(self) -> None:
        if not isinstance(self.patterns, Mapping) or not all(isinstance(key, str) for key in self.patterns):
            example = '{"layers.40-47.experts": "int8"}'
            raise LagunaError(f"precision must be a dict such as {example}, not {reprlib.repr(self.patterns)}.")
        given = [
            (name, value) for name, value in (("experts", self.experts), ("dense", self.dense)) if value is not None
        ]
        for name, value in (*given, *self.patterns.items()):
            if not isinstance(value, str) or value not in CHOICES:
                raise LagunaError(
                    f"The precision of {name} must be one of {', '.join(CHOICES)}, not {reprlib.repr(value)}."
                )


AS_FOUND = Choice()


def choose_precision(spec: ModelSpec, choice: Choice, parts: Mapping[str, list[Part]] | None = None) -> dict[str, str]:
    """With no `parts`, as if nothing were quantized."""
    found, precision = parts or {}, {}
    for name in (name for name, shape in spec.dense_shapes() if len(shape) == 2):
        kept = "int4" if found and all(part.holds == "int4" for part in found[name]) else "int8"
        if name.endswith(".router"):  # rounding would flip its near ties
            precision[name] = "f32"
        elif choice.dense == "int4" and name in ("embedding", "head"):  # these suffer most from int4
            precision[name] = kept
        else:
            precision[name] = choice.dense or kept

    experts = {
        f"layers.{layer}.experts.{name}": [
            part for expert in range(moe.experts) for part in found.get(f"layers.{layer}.experts.{expert}.{name}", ())
        ]
        for layer, moe in spec.moe_layers.items()
        for name in spec.expert_shapes(layer)
    }
    # Where a maker quantized some experts and left others wide, those are the ones that int4 harms.
    mixed = any(part.kind not in UNROUNDED for each in experts.values() for part in each)
    for name, each in experts.items():
        needs = {part.holds or ("int8" if mixed and not part.to_int4 else "int4") for part in each}
        precision[name] = choice.experts or max(needs, key=list(FORMATS).index, default="int4")

    for pattern, value in choice.patterns.items():
        matched = [name for name in precision if not name.endswith(".router") and _matches(name, pattern)]
        if not matched:
            examples = ", ".join([name for name in precision if not name.endswith(".router")][-3:])
            raise LagunaError(f"No matrix matches {pattern!r}. They have names such as embedding, {examples}.")
        precision |= dict.fromkeys(matched, value)

    for name, each in experts.items():  # asking for int4 never costs codes their offsets
        if precision[name] == "int4" and any(part.holds == INT4_OFFSET.name for part in each):
            precision[name] = INT4_OFFSET.name
    return precision


def _matches(name: str, pattern: str) -> bool:
    """A pattern has the shell's wildcards, covers all that lies below it, and may start with `layers.FIRST-LAST`."""
    if span := fullmatch(r"layers\.(\d{1,9})-(\d{1,9})(\..*)?", pattern):
        layer = fullmatch(r"layers\.(\d+)\..*", name)
        if not layer or not int(span[1]) <= int(layer[1]) <= int(span[2]):
            return False
        pattern = f"layers.*{span[3] or ''}"
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
