"""Parsing a body's fields. One that is known to change the answer is refused by name; an unknown one is logged."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from laguna_lab.apps.server.errors import Refusal, unsupported
from laguna_lab.apps.server.request import Json

log = logging.getLogger("laguna_lab.requests")

MOST_UNKNOWN = 100  # names that are logged
EFFORTS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096, "high": None, "xhigh": None, "max": None}  # tokens

Count = Annotated[int, Field(ge=1)]
Budget = Annotated[int, Field(ge=0)]
TopCount = Annotated[int, Field(ge=0, le=20)]
StopString = Annotated[str, Field(max_length=256)]
StopStrings = Annotated[list[StopString], Field(max_length=16)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]


class UnknownFields:
    """Names each unknown field in the log, once. Clients add fields with every release, and must go on working."""

    def __init__(self) -> None:
        self._named: set[str] = set()

    def add(self, name: str) -> None:
        if len(self._named) < MOST_UNKNOWN and (name := name[:100]) not in self._named:
            self._named.add(name)
            last = " No more will be named." if len(self._named) == MOST_UNKNOWN else ""
            log.warning("The field %a is not known, and is ignored.%s", name, last)


class StrictFields(BaseModel):
    """A body, or a part of one, in which a wrong type is an error. Null means unset."""

    model_config = ConfigDict(strict=True, extra="allow")
    ignored: ClassVar[set[str]] = set()  # fields that cannot change an answer
    only_value: ClassVar[Json] = {}  # fields that would change it, and so are refused with any other value than this

    @model_validator(mode="before")
    @classmethod
    def _without_unset(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if name not in cls.ignored and value is not None}

    @classmethod
    def read(cls, body: Json, unknown: UnknownFields) -> Self:
        try:
            given = cls.model_validate(body)
        except ValidationError as errors:
            raise _refusal(errors.errors(include_input=False), body) from None
        for path, part in given._parts(""):
            for name, value in (part.model_extra or {}).items():
                if name not in part.only_value:
                    unknown.add(path + name)
                elif value != part.only_value[name]:
                    raise unsupported(path + name, " with this value")
        return given

    def _parts(self, path: str) -> Iterator[tuple[str, "StrictFields"]]:
        """Itself and all that is nested in it, each with its path. The items of a list share one path."""
        yield path, self
        for name in type(self).model_fields:
            for part in value if isinstance(value := getattr(self, name), list) else [value]:
                if isinstance(part, StrictFields):
                    yield from part._parts(f"{path}{name}.")


def _refusal(errors: list[ErrorDetails], body: Json) -> Refusal:
    """The error for the first field that is at fault."""
    error = errors[0]
    if (union := _path(error, body)) == error["loc"][:-1]:  # the location ends in a member's label
        error = _cause([each for each in errors if each["loc"][: len(union)] == union], len(union))
    name = ".".join(map(str, _path(error, body)))[:100]
    return Refusal(400, f"{name}: {error['msg']}.", param=name)


def _cause(errors: list[ErrorDetails], depth: int) -> ErrorDetails:
    """Of a union's errors, pick that of the member with the value's type. If there is none, name all the types."""
    for error in errors:
        if len(error["loc"]) > depth + 1 or not error["type"].endswith(("_type", "literal_error")):
            return error
    wanted = (error["msg"].removeprefix("Input should be ") for error in errors)
    return {**errors[0], "msg": f"Input should be {', or '.join(wanted)}"}


def _path(error: ErrorDetails, body: Json) -> tuple[int | str, ...]:
    """An error's location, without pydantic's labels for the members of unions, such as "constrained-str"."""
    missing = error["loc"][-1:] if error["type"] == "missing" else ()
    value: Any = body
    path: list[int | str] = []
    for step in error["loc"][: len(error["loc"]) - len(missing)]:
        if isinstance(step, int) or (isinstance(value, dict) and step in value):
            path.append(step)
            with suppress(LookupError):  # a label that is also a key leads astray
                value = value[step]
    return (*path, *missing)


class SamplingFields(StrictFields):
    """The fields that every protocol takes. Most are unofficial extensions, which clients of local servers send."""

    only_value: ClassVar[Json] = {
        # A protocol that has one of these declares it. On the others, it is a mistake.
        **{"n": 1, "stop": [], "logit_bias": {}, "max_tokens": None, "tools": [], "response_format": {"type": "text"}},
        # llama.cpp's
        **{"grammar": "", "json_schema": None, "n_predict": -1, "ignore_eos": False, "lora": [], "typical_p": 1},
        **{"mirostat": 0, "dry_multiplier": 0, "xtc_probability": 0, "dynatemp_range": 0, "top_n_sigma": -1},
        # vLLM's
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs")),
        **dict.fromkeys(("allowed_token_ids", "truncate_prompt_tokens", "chat_template", "documents")),
        **{"min_tokens": 0, "stop_token_ids": [], "bad_words": [], "use_beam_search": False},
        **{"include_stop_str_in_output": False},
    }

    model: str = ""  # any name is accepted, as the server has one model
    stream: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None  # llama.cpp's and Ollama's name for it
    seed: int | None = None

    def options(self, **more: Any) -> Json:
        """The given fields, as options of `Model.chat`."""
        options = self.model_dump(include=set(SamplingFields.model_fields) - {"model", "stream", "repeat_penalty"})
        options["top_k"] = 0 if self.top_k == -1 else self.top_k  # vLLM's way to say "off"
        options["seed"] = self.seed and self.seed % (1 << 64)
        if self.repetition_penalty is None:
            options["repetition_penalty"] = self.repeat_penalty
        return {name: value for name, value in (options | more).items() if value is not None}


def effort_options(effort: str | None) -> Json:
    return {"thinking": effort != "none", "thinking_budget": EFFORTS[effort]} if effort else {}
