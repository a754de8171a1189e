"""OpenAI's completions of plain text, and what its chat completions share with them."""

import sys
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from laguna_lab.apps.server.answer import Answer, AnswerChoice, AnswerEvent
from laguna_lab.apps.server.errors import Refusal, openai_error
from laguna_lab.apps.server.logprobs import Logprobs
from laguna_lab.apps.server.request import ClientRequest, Json
from laguna_lab.errors import LagunaError
from .fields import Budget, Count, SamplingFields, StopString, StopStrings, StrictFields, TopCount
from .protocol import ServerState, WireProtocol

IGNORED = {"metadata", "store", "service_tier", "safety_identifier", "prediction", "cache_prompt", "keep_alive"}
IGNORED |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}

MaxTokens = Count | Literal[-1]  # -1 is llama.cpp's and Ollama's "no limit"
MOST_CHOICES = 64  # of a request: its prompts times `n`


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
    echo: bool = False
    max_tokens: Budget | Literal[-1] | None = None  # 0 only scores an echoed prompt

    @property
    def prompts(self) -> Sequence[str | list[int]]:
        return [self.prompt]


class ManyPromptsBody(CompletionsBody):
    """The same, with a list of prompts."""

    prompt: list[str | list[int]]  # type: ignore[assignment]

    @property
    def prompts(self) -> Sequence[str | list[int]]:
        return self.prompt


class Completions(ChoicesProtocol):
    """POST /v1/completions."""

    def __init__(self, body: Json, shared: ServerState) -> None:
        prompt = body.get("prompt")
        count = len(prompt) if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else 0
        _check_choices(count)  # before each of them is validated
        given = (ManyPromptsBody if count else CompletionsBody).read(body, shared.unknown_fields)
        _check_choices(count * given.n)
        self.request = given.request(given.prompts, given.max_tokens, {}, top_logprobs=given.logprobs, echo=given.echo)
        self.include_usage = given.stream_options.include_usage

    def whole_choice(self, choice: AnswerChoice) -> Json:
        return {"text": choice.text_of("text"), "logprobs": _columns(choice.logprobs)}

    def chunk_choice(self, event: AnswerEvent) -> Json | None:
        is_sent = event.kind in ("progress", "delta", "finish")
        return {"text": event.text, "logprobs": _columns(event.logprobs)} if is_sent else None


def _check_choices(count: int) -> None:
    if count > MOST_CHOICES:
        message = f"prompt: the number of prompts times n may be at most {MOST_CHOICES}. Send fewer at a time."
        raise Refusal(400, message, param="prompt")


def _columns(logprobs: Sequence[Logprobs]) -> Json | None:
    columns = {
        "tokens": lambda: [token.text for token in logprobs],
        "token_logprobs": lambda: [token.logprob for token in logprobs],
        "top_logprobs": lambda: [token.top_by_text for token in logprobs],
        "text_offset": lambda: [token.offset for token in logprobs],
    }
    return columns if logprobs else None
