"""OpenAI's requests. A field that is not here, or a value that we cannot honour, is refused and never ignored."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ..errors import LagunaError
from .errors import Refusal

MAX_SCHEMA_BYTES = 64 << 10
SAMPLING = {"temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}
HARMLESS = {"metadata", "store", "service_tier", "prompt_cache_key", "prompt_cache_retention", "safety_identifier"}
HARMLESS |= {"cache_prompt", "prediction"}  # none of these can change an answer
NEUTRAL = {"n": 1, "best_of": 1, "echo": False, "suffix": "", "logit_bias": {}, "modalities": ["text"]}
EFFORTS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096, "high": None, "xhigh": None}  # tokens of reasoning

Count = Annotated[int, Field(ge=1)]
TopCount = Annotated[int, Field(ge=0, le=20)]


class Strict(BaseModel):
    """A part of a request's body, in which an unknown field or a wrong type is an error."""

    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_unset(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        unset = (name for name, value in fields.items() if value is None or value == NEUTRAL.get(name))
        skipped = HARMLESS.union(unset)
        return {name: value for name, value in fields.items() if name not in skipped}

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as errors:
            error = errors.errors()[0]
            name = ".".join(map(str, error["loc"]))[:100]
            if error["type"] == "extra_forbidden":
                raise Refusal(400, f"{name} is not supported with this value.", "unsupported_parameter", name) from None
            raise Refusal(400, f"{name}: {error['msg']}.", param=name) from None


class StreamOptions(Strict):
    """What a stream carries besides the answer."""

    include_usage: bool = False
    include_obfuscation: bool = False


class BaseRequest(Strict):
    """The fields that both kinds of completion share."""

    model: str = ""  # there is only one
    user: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Count | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: (
        Annotated[str, Field(max_length=256)]
        | Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=16)]
        | None
    ) = None

    def options(self) -> dict[str, Any]:
        """Those that were given, as `generate` takes them."""
        options = self.model_dump(include=SAMPLING | {"max_tokens", "stop"}, exclude_none=True)
        options |= {"top_k": 0} if self.top_k == -1 else {}  # vLLM's way to say "off"
        return options | ({} if self.seed is None else {"seed": self.seed % (1 << 64)})


class CompletionRequest(BaseRequest):
    """The body of POST /v1/completions."""

    prompt: str | list[int] | Annotated[list[str] | list[list[int]], Field(min_length=1, max_length=1)]
    logprobs: TopCount | None = None

    @property
    def only_prompt(self) -> Any:
        nested = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return self.prompt[0] if nested else self.prompt


class TemplateSwitches(Strict):
    """The variables of the chat template that a request may set."""

    enable_thinking: bool | None = None


class ResponseFormat(Strict):
    """The form that the answer must take: any text, any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] = {}


class ChatRequest(BaseRequest):
    """The body of POST /v1/chat/completions."""

    messages: list[dict[str, Any]]
    max_completion_tokens: Count | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    logprobs: bool = False
    top_logprobs: TopCount = 0
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: TemplateSwitches = TemplateSwitches()
    thinking_budget: Annotated[int, Field(ge=0)] | None = None

    def options(self) -> dict[str, Any]:
        options = super().options()
        if self.max_completion_tokens:
            options["max_tokens"] = self.max_completion_tokens
        if self.reasoning_effort:
            options |= {"thinking": self.reasoning_effort != "none", "thinking_budget": EFFORTS[self.reasoning_effort]}
        if self.chat_template_kwargs.enable_thinking is not None:
            options["thinking"] = self.chat_template_kwargs.enable_thinking
        return options | ({} if self.thinking_budget is None else {"thinking_budget": self.thinking_budget})

    def json_schema(self) -> dict[str, Any] | None:
        wanted = self.response_format
        if wanted.type != "json_schema":
            return {"type": "object"} if wanted.type == "json_object" else None
        if not isinstance(schema := wanted.json_schema.get("schema"), dict):
            raise LagunaError("response_format.json_schema needs a schema, which is a JSON object.")
        if len(json.dumps(schema)) > MAX_SCHEMA_BYTES:
            raise LagunaError(f"A schema may have at most {MAX_SCHEMA_BYTES >> 10} KiB.")
        return schema

    def required_tools(self, declared: list[str]) -> list[str]:
        """The tools of which the answer must call one."""
        choice = self.tool_choice
        if isinstance(choice, str):
            names = declared if choice == "required" else []
        else:
            names = [name for name in declared if choice.get("function") == {"name": name}]
        if not names and choice not in ("auto", "none"):
            raise Refusal(400, "tool_choice must name one of the tools that were given.", param="tool_choice")
        return names
