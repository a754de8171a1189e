"""JSON schemas as llguidance can enforce them, and grammars in its dialect of Lark."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from laguna_lab.errors import LagunaError
from .arguments import listed
from .patterns import loosened, split_lookaheads

MAX_SCHEMA_BYTES = 64 << 10
MOST_NESTING = 1500  # levels, with references followed. At some 4,000, llguidance overflows its stack
ANY_TEXT = "/(?s:.*)/"

_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_LABEL, _BYTE, _HEX = (
    "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?",
    "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])",
    "[0-9a-fA-F]",
)
_GROUPS = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,%d}})"
# The formats that llguidance knows inside JSON, as patterns for raw strings. Any other is only an annotation.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": "P([0-9]+W|([0-9]+Y)?([0-9]+M)?[0-9]+D|([0-9]+Y)?[0-9]+M|[0-9]+Y|"
    "([0-9]+D)?T(([0-9]+H)?([0-9]+M)?[0-9]+S|([0-9]+H)?[0-9]+M|[0-9]+H))",
    "email": rf"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join(
        [f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}", *(f"{_GROUPS % n}?::{_GROUPS % (5 - n)}?" for n in range(6))]
    ),
    "uri": "[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~:/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})+",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}
_VALUES = {"enum", "const", "default", "examples", "required"}  # these hold data, and no schemas
_NO_LIMIT = {"uniqueItems": False, "propertyNames": {"type": "string"}}


class SchemaError(LagunaError):
    """A schema cannot be enforced."""


def check_grammar(grammar: str) -> list[str]:
    """llguidance's warnings of what it ignores in a grammar. Raises if the grammar is unusable."""
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        raise SchemaError(re.sub(r"^at \d+\(\d+\): ", "", messages[0].splitlines()[0])[:200])
    return messages


@dataclass(frozen=True)
class Schema:
    """A JSON schema to enforce. If it is not strict, llguidance leaves out the keywords that it does not know."""

    root: Mapping[str, Any]
    strict: bool = False
    unenforced: frozenset[str] = frozenset()  # the keywords that an answer may break

    @classmethod
    def read(cls, schema: Any, strict: bool) -> Self:
        """Check a client's schema, and drop the keywords that only annotate it."""
        if not isinstance(schema, Mapping):
            raise SchemaError("a schema is a JSON object")
        if len(json.dumps(schema)) > MAX_SCHEMA_BYTES:
            raise SchemaError(f"a schema may have at most {MAX_SCHEMA_BYTES >> 10} KiB")
        if sum(dict(sorted(_references(schema, 1))).values()) > MOST_NESTING:  # a path meets each target only once
            raise SchemaError("it refers to too many definitions")
        unenforced: set[str] = set()
        read = cls(_simplified(schema, unenforced), strict)
        if strict and unenforced:
            raise SchemaError("pattern must be a regular expression with no backreference, and no lookaround but ^(?=)")
        for warning in check_grammar(f"start: {read.lark()}"):
            unenforced.update(_keywords_in(warning))
        return replace(read, unenforced=frozenset(unenforced))

    def can_be_met(self) -> bool:
        """Does any value satisfy the schema? If none does, llguidance refuses to compile it."""
        try:
            check_grammar(f"start: {self.lark()}")
        except SchemaError:
            return False
        return True

    def with_keywords(self, **keywords: Any) -> Self:
        return replace(self, root={**self.root, **keywords})

    def part(self, schema: Any, **keywords: Any) -> Self:
        """A subschema of this one, restricted by more keywords. Its references keep their targets."""
        root = {"allOf": [schema, keywords]}
        if '"$ref"' in json.dumps(schema):
            text = json.dumps(root | {"$defs": {"root": self.root}})
            root = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return replace(self, root=root)

    def lark(self) -> str:
        # White space is bounded, or a model could pad an answer for ever.
        options = {"whitespace_pattern": r"[ \n]{1,24}", "lenient": not self.strict}
        return f"%json {json.dumps({**self.root, 'x-guidance': options})}"


def _references(value: Any, depth: int) -> Iterator[tuple[str, int]]:
    """Each $ref's target, and its depth in the schema."""
    if isinstance(value, Mapping) and isinstance(target := value.get("$ref"), str):
        yield target, depth
    for inner in value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ():
        yield from _references(inner, depth + 1)


def _keywords_in(warning: str) -> list[str]:
    """The keywords that one of llguidance's warnings is about."""
    if warning.startswith("Unimplemented keys:"):
        return re.findall(r'"([\w$]+)"', warning)
    first = warning.split()[0]
    return ["minProperties", "maxProperties"] if first == "min/maxProperties" else [first]


def _simplified(schema: Any, unenforced: set[str]) -> Any:
    """Drop annotations, and rewrite patterns for llguidance. If one has to be loosened, `unenforced` gets "pattern"."""
    if isinstance(schema, list):
        return [_simplified(each, unenforced) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    kept: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in _NAMED_SCHEMAS and isinstance(value, Mapping):
            kept[keyword] = {name: _simplified(each, unenforced) for name, each in value.items()}
        elif (keyword != "format" or str(value) in FORMATS) and (keyword, value) not in list(_NO_LIMIT.items()):
            kept[keyword] = value if keyword in _VALUES else _simplified(value, unenforced)
    if "pattern" in kept and not _is_enforceable([kept["pattern"]]):
        exact: list[str] = split_lookaheads(pattern) if isinstance(pattern := kept.pop("pattern"), str) else []
        loose = [loosened(each) for each in exact]
        enforced = next((each for each in (loose, loose[:1]) if each and _is_enforceable(each)), [])
        if enforced:
            kept["allOf"] = [*listed(kept, "allOf"), *({"pattern": each} for each in enforced)]
        if not enforced or enforced != exact:
            unenforced.add("pattern")
    return kept


def _is_enforceable(patterns: list[Any]) -> bool:
    return Schema({"type": "string", "allOf": [{"pattern": each} for each in patterns]}).can_be_met()


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
    return "/" + re.sub(r"\\.|[/\n\r]", lambda match: escapes.get(match[0], match[0]), pattern) + "/"


class Lark:
    """A grammar that is being written. Each method adds a definition, and returns its name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names = 0

    def new_name(self) -> str:
        self._names += 1
        return f"r{self._names}"

    def rule(self, body: str, attributes: str = "") -> str:
        self.lines.append(f"{(name := self.new_name())}{attributes}: {body}")
        return name

    def terminal(self, body: str) -> str:
        self.lines.append(f"{(name := self.new_name().upper())}: {body}")
        return name

    def json(self, schema: Schema) -> str:
        return self.rule(schema.lark())

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self.lines])
