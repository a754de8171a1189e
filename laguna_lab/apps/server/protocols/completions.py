"""OpenAI's completions of plain text, and what its chat completions share with them."""

import sys
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from laguna_lab.apps.server.answer import Answer, AnswerChoice, AnswerEvent
from laguna_lab.apps.server.errors import Refusal, openai_error
from laguna_lab.apps.server.logprobs import Logprobs
from laguna_lab.apps.server.request import ClientRequest, Json
from laguna_lab.errors import LagunaError
from .fields import Count, SamplingFields, StopString, StopStrings, StrictFields, TopCount
from .protocol import ServerState, WireProtocol

IGNORED = {"metadata", "store", "service_tier", "safety_identifier", "prediction", "cache_prompt", "keep_alive"}
IGNORED |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}

MaxTokens = Count | Literal[-1]  # -1 is llama.cpp's and Ollama's "no limit"


class StreamOptions(StrictFields):
    """What a stream carries besides the answer."""

    ignored = {"include_obfuscation"}

    include_usage: bool = False


class CommonBody(SamplingFields):
    """The fields that both kinds of completion share."""

    ignored = IGNORED
    only_value: ClassVar[Json] = {
        **SamplingFields.only_value,
        **{"best_of": 1, "echo": False, "suffix": "", "modalities": ["text"], "functions": []},
        **dict.fromkeys(("audio", "function_call", "web_search_options", "moderation")),
    }

    return_progress: bool = False
    user: str = ""
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=16)] = 1
    max_tokens: MaxTokens | None = None
    stop: StopString | StopStrings | None = None
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], float] = {}

    def request(self, prompt: Any, max_tokens: int | None, options: Json, **more: Any) -> ClientRequest:
        biases = {int(token): bias for token, bias in self.logit_bias.items()} or None
        limit = sys.maxsize if max_tokens == -1 else max_tokens
        given = self.options(max_tokens=limit, stop=self.stop, logit_bias=biases)
        more |= {"user": self.user, "return_progress": self.return_progress}
        return ClientRequest(prompt, given | options, self.stream, self.n, **more)


class ChoicesProtocol(WireProtocol):
    """A protocol whose answers and chunks have `choices` and `usage`."""

    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    include_usage: bool

    @abstractmethod
    def whole_choice(self, choice: AnswerChoice) -> Json: ...

    @abstractmethod
    def chunk_choice(self, event: AnswerEvent) -> Json | None: ...

    def whole(self, answer: Answer) -> Json:
        choices = [
            {"index": each.index, **self.whole_choice(each), "finish_reason": _reason(each)} for each in answer.choices
        ]
        return self._body(answer, self.whole_object, choices) | {"usage": _usage(answer)}

    def on_event(self, answer: Answer, event: AnswerEvent) -> Iterator[Json]:
        if (fields := self.chunk_choice(event)) is not None:
            reason = _reason(event.choice) if event.kind == "finish" else None
            choice = {"index": event.choice.index, **fields, "finish_reason": reason}
            chunk = self._body(answer, self.chunk_object, [choice]) | ({"usage": None} if self.include_usage else {})
            yield chunk | ({"prompt_progress": event.progress} if event.progress else {})

    def closing(self, answer: Answer, error: LagunaError | None) -> Iterable[Json | str]:
        if error:
            yield openai_error(error)
        elif self.include_usage:
            yield self._body(answer, self.chunk_object, []) | {"usage": _usage(answer)}
        yield "data: [DONE]"

    def _body(self, answer: Answer, kind: str, choices: list[Json]) -> Json:
        head = {"id": f"{self.prefix}-{answer.id}", "created": answer.created, "model": answer.model.name}
        return head | {"object": kind, "choices": choices}


def _reason(choice: AnswerChoice) -> str:
    return "length" if choice.finish_reason == "context" else choice.finish_reason


def _usage(answer: Answer) -> Json:
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.tokens,
        "total_tokens": answer.prompt_tokens + answer.tokens,
        "prompt_tokens_details": {"cached_tokens": answer.reused_tokens},
        "completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
    }


class CompletionsBody(CommonBody):
    """The body of POST /v1/completions."""

    prompt: str | list[int]
    logprobs: TopCount | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _out_of_a_batch(cls, prompt: Any) -> Any:
        """OpenAI takes a list of prompts, and some clients always send one."""
        if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
            return prompt
        if len(prompt) > 1:
            raise Refusal(400, f"prompt: a request may have 1 prompt, not {len(prompt)}.", param="prompt")
        return prompt[0]


class Completions(ChoicesProtocol):
    """POST /v1/completions."""

    def __init__(self, body: Json, shared: ServerState) -> None:
        given = CompletionsBody.read(body, shared.unknown_fields)
        self.request = given.request(given.prompt, given.max_tokens, {}, top_logprobs=given.logprobs)
        self.include_usage = given.stream_options.include_usage

    def whole_choice(self, choice: AnswerChoice) -> Json:
        return {"text": choice.text_of("text"), "logprobs": _columns(choice.logprobs)}

    def chunk_choice(self, event: AnswerEvent) -> Json | None:
        is_sent = event.kind in ("progress", "delta", "finish")
        return {"text": event.text, "logprobs": _columns(event.logprobs)} if is_sent else None


def _columns(logprobs: Sequence[Logprobs]) -> Json | None:
    def top(token: Logprobs) -> Json:
        return {each["token"]: each["logprob"] for each in reversed(token.top())}

    columns = {
        "tokens": [token.chosen()["token"] for token in logprobs],
        "token_logprobs": [token.chosen()["logprob"] for token in logprobs],
        "top_logprobs": [partial(top, token) for token in logprobs],
        "text_offset": [token.offset for token in logprobs],
    }
    return columns if logprobs else None
