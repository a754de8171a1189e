"""What a checkpoint's config declares about its quantization, in the same terms for every maker."""

import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from laguna_lab.errors import LagunaError, whole_number
from laguna_lab.spec import MAX_WIDTH

SUPPORTED = (
    "Supported: AWQ, GPTQ, MLX (affine, NVFP4), ModelOpt (FP8, NVFP4), compressed-tensors (FP8, INT4, INT8, NVFP4), "
    "FP8, GGUF, and weights that are not quantized."
)
WHOLE_ROW = MAX_WIDTH  # as a group size

# Patterns for the modules that a tool quantizes unless it is told otherwise.
IN_LAYERS = r".*layers\."
LINEAR = r".*(layers\.|lm_head)"

Settings = dict[str, Any]  # a maker's own JSON


class Scheme(NamedTuple):
    """How one matrix is quantized, as far as that decides its precision. The fields are those of SourceWeight."""

    kind: str
    holds: str | None = None
    to_int4: bool = False


@dataclass(frozen=True)
class Quantization:
    """The settings that the tensors' names, types and shapes leave open, and the scheme to expect of each module."""

    method: str | None = None
    blocks: frozenset[tuple[int, int]] = frozenset()  # rows and columns that share a scale
    integer_bits: frozenset[int] = frozenset()
    symmetric: bool = False  # every stored zero point is the middle code
    act_order: bool = False  # a group's columns may lie anywhere in the row
    zeros_less_one: bool = False  # GPTQ's first format
    # The rest serves only an estimate from the config alone. None stands for a module that is not quantized.
    by_name: Mapping[str, Scheme | None] = field(default_factory=dict)
    by_pattern: Sequence[tuple[str, Scheme | None]] = ()  # the first regex that matches the name's start wins

    def scheme_of(self, spellings: Collection[str]) -> Scheme | None:
        """The scheme of the module that may go by any of these names."""
        for name in spellings:
            if name in self.by_name:
                return self.by_name[name]
        return next((scheme for matches, scheme in self._matchers if any(map(matches, spellings))), None)

    @cached_property
    def _matchers(self) -> list[tuple[Callable[[str], bool], Scheme | None]]:
        """A hostile pattern could keep `re` busy for years. pydantic's engine takes linear time."""
        from pydantic_core import SchemaError, SchemaValidator, core_schema

        matchers: list[tuple[Callable[[str], bool], Scheme | None]] = []
        for pattern, scheme in self.by_pattern:
            with suppress(SchemaError, UnicodeError):  # it has no lookaround, so such a rule is left out
                validator = SchemaValidator(core_schema.str_schema(pattern=f"^(?:{pattern})"))
                matchers.append((validator.isinstance_python, scheme))
        return matchers


def any_of(patterns: Iterable[str]) -> str:
    """A regex that matches what any of these match. With none, it matches no module."""
    return "|".join(f"(?:{each})" for each in patterns) or "$"


def wildcards(pattern: str) -> str:
    """The regex for a whole name, in which `*` stands for any text."""
    return ".*".join(map(re.escape, pattern.split("*"))) + "$"


def group_size(value: Any) -> int:
    """Null and -1 both give a row one scale."""
    return WHOLE_ROW if value in (None, -1) else whole_number("A quantization's group size", value, 1, MAX_WIDTH)


def block_size(shape: Any) -> tuple[int, int]:
    rows, columns = map(group_size, shape)
    return rows, columns


def supported(what: str, value: Any, choices: Collection[Any]) -> Any:
    """Return `value`, or refuse it by name if it is not among `choices`."""
    if value not in choices:
        raise unsupported(f"{what} {reprlib.repr(value)}")
    return value


def unsupported(what: str) -> LagunaError:
    return LagunaError(f"{what} is not supported. {SUPPORTED}")
