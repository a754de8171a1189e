"""Generates a request's answer as events that every protocol translates: content blocks open, grow and close."""

import itertools
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from laguna_lab.api import Model, Sequence, Token, TokenScore
from laguna_lab.text.arguments import write_value
from laguna_lab.text.events import ChatEvent, ToolCall
from laguna_lab.text.request import Chat, unenforced_keywords
from .logprobs import Logprobs
from .plain_prompts import read_prompts
from .progress import PrefillProgress, RequestStatus
from .prompts import options_for, turn_for
from .request import ClientRequest, Json

_numbers = itertools.count(1)  # of the requests in this process


@dataclass
class ContentBlock:
    """A run of reasoning, a run of text, or one tool call, whose text is the JSON of its arguments."""

    kind: Literal["reasoning", "text", "call"]
    index: int  # in its choice
    call: ToolCall | None = None
    broken: bool = False  # a streamed call that is not complete
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass
class AnswerChoice:
    """One answer to a prompt."""

    index: int
    blocks: list[ContentBlock] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)  # of all its tokens
    finish_reason: str = ""  # "stop", "tool_calls", "length" or "context"
    stop: str | None = None  # the stop string that ended it

    def text_of(self, kind: str) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)


class AnswerEvent(NamedTuple):
    """A step of an answer. A block's events are "open", any "delta"s and "close". A choice's last is "finish"."""

    kind: Literal["start", "progress", "open", "delta", "close", "finish"]
    choice: AnswerChoice
    block: ContentBlock = ContentBlock("text", -1)
    text: str = ""
    logprobs: tuple[Logprobs, ...] = ()  # of the tokens since the last "delta"
    progress: Json | None = None  # llama.cpp's `prompt_progress`, in a "progress" event


class Answer:
    """A request's sequences, and their output so far. The constructor validates the request, before it is queued."""

    def __init__(self, model: Model, request: ClientRequest, defaults: Json, route: str = "") -> None:
        self.model, self.request, self.choices = model, request, list[AnswerChoice]()
        self.id, self.created = secrets.token_hex(12), int(time.time())
        self.route, self.number, self._arrived_at = route, next(_numbers), time.monotonic()
        self.tokens = self.reasoning_tokens = 0
        self.first_token_at = self.last_token_at = 0.0  # by the monotonic clock
        self._options = options_for(request, defaults)
        self._turn = turn_for(model, request, defaults) if isinstance(request.prompt, Chat) else None
        self._plain = [] if isinstance(request.prompt, Chat) else read_prompts(model, request.prompt)
        self._sequence, self._cancelled = self._new_sequence(0), False
        self._lengths = [len(prompt.ids) for prompt in self._plain] or [self._sequence.prompt_length]
        self.prompt_tokens = sum(self._lengths)
        keywords = unenforced_keywords(self._turn.chat, model.template.tool_syntax) if self._turn else []
        self.unenforced = [*keywords, *request.unenforced]
        self.on_progress: Callable[[AnswerEvent], None] | None = None  # `run` cannot yield during the prefill
        self._prefill, self._unsent = PrefillProgress(self.prompt_tokens), list[Logprobs]()
        self._prompt_start = self._prompt_end = self._reused_before = 0  # of the present prompt, among all the prompts
        self._is_writing = False
        self._scores = list[TokenScore]()  # of the latest echoed prompt's tokens, from the second on

    @property
    def reused_tokens(self) -> int:
        return self._prefill.reused

    def status(self) -> RequestStatus:
        """Any thread may call this."""
        prefill = self._prefill
        return RequestStatus(
            id=self.number,
            route=self.route,
            state="writing" if self._is_writing else "queued" if prefill.began_at is None else "reading",
            seconds=time.monotonic() - self._arrived_at,
            prompt_tokens=prefill.total,
            reused_tokens=prefill.reused,
            read_tokens=prefill.read,
            seconds_left=0.0 if self._is_writing else prefill.seconds_left,
            written_tokens=self.tokens,
            reasoning_tokens=self.reasoning_tokens,
        )

    def cancel(self) -> None:
        """Any thread may call this."""
        self._cancelled, self.on_progress = True, None
        self._sequence.cancel()

    def run(self, in_background: bool) -> Iterator[AnswerEvent]:
        """Choices run one after another, so later ones reuse the prompt's KV cache, and one thread suffices."""
        echoed, echoed_logprobs = "", list[Logprobs]()
        for index in range(len(self._lengths) * self.request.choices):
            sequence = self._new_sequence(index) if index else self._sequence
            self.choices.append(choice := AnswerChoice(index))
            yield AnswerEvent("start", choice)
            number, sample = divmod(index, self.request.choices)
            if not sample:
                self._prompt_start, self._prompt_end = self._prompt_end, self._prompt_end + self._lengths[number]
                self._reused_before, self._is_writing = self._prefill.reused, False
                if self.request.echo:
                    echoed, echoed_logprobs = self._echo(number, in_background)
            if self.request.echo:
                choice.logprobs += echoed_logprobs
                self._unsent += echoed_logprobs
                yield from self._into_blocks(choice, ChatEvent("text", echoed))
            tokens = self._counted(choice, self._read(sequence, in_background), len(echoed))
            for event in self._turn.events(tokens) if self._turn else _plain_events(tokens):
                yield from self._into_blocks(choice, event)

    def _read(self, sequence: Sequence, in_background: bool) -> Iterator[Token]:
        self._sequence = sequence
        if self._cancelled:
            sequence.cancel()
        return self.model.read(sequence, self._on_prefill, in_background)

    def _echo(self, number: int, in_background: bool) -> tuple[str, list[Logprobs]]:
        """A prompt's text and any logprobs. The answer that follows finds the scored tokens in the prefix cache."""
        prompt, tokenizer, top = self._plain[number], self.model.require_tokenizer(), self.request.top_logprobs
        text, offsets = prompt.echo(tokenizer)
        if top is None:
            return text, []
        # The prefix cache holds no logits. But the choices of a question often come in a row, and share their scores.
        first = max(prompt.shared_with(self._plain[number - 1]) if number else 0, 1)
        scores = self._scores = self._scores[: first - 1]
        if first < len(prompt.ids):
            scoring = self.model.scoring(prompt.ids[:first], prompt.ids[first:], top)
            for score in scoring.scores(self._read(scoring.sequence, in_background)):
                scores.append(score)
                if self._prompt_start + len(scores) > self._prefill.read:  # scoring by decode reports no prefill
                    self._on_prefill(len(scores))
            self._on_prefill(len(prompt.ids))
        return text, [Logprobs(tokenizer, *each) for each in zip(prompt.ids, [None, *scores], offsets, strict=True)]

    def _on_prefill(self, read: float) -> None:
        """Only the first reading of a prompt counts: not that for a later choice, or after a preemption in decode."""
        if self._prefill.read < self._prompt_end:
            now, reused = time.monotonic(), self._reused_before + self._sequence.counts.reused_tokens
            self._prefill.report(min(self._prompt_start + read, self._prompt_end), reused, now)
            if listener := self.on_progress:
                listener(AnswerEvent("progress", self.choices[-1], progress=self._prefill.as_llama_cpp(now)))

    def _new_sequence(self, index: int) -> Sequence:
        options, with_logits = dict(self._options), self.request.top_logprobs is not None
        number, sample = divmod(index, self.request.choices)
        if sample and options.get("seed") is not None:
            options["seed"] += sample
        if self._turn:
            return self.model.answer(self._turn, options, with_logits)
        options.pop("thinking_budget", None)
        return self.model.sequence(self._plain[number].ids, options, with_logits)

    def _counted(self, choice: AnswerChoice, tokens: Iterator[Token], offset: int) -> Iterator[Token]:
        """`offset` is the length of the choice's text before these tokens."""
        thinking = bool(self._turn and self._turn.place == "reasoning")
        for token in tokens:
            self.last_token_at = time.monotonic()
            if not self._is_writing:
                self.first_token_at = self.first_token_at or self.last_token_at
                self._on_prefill(self.prompt_tokens)  # the token may have overtaken the last report
                self._is_writing = True
            thinking = token.events[-1].kind == "reasoning" if token.events else thinking
            self.tokens, self.reasoning_tokens = self.tokens + 1, self.reasoning_tokens + thinking
            if token.logits is not None:
                score = TokenScore(token.logits, token.id, self.request.top_logprobs or 0)
                choice.logprobs.append(Logprobs(self.model.require_tokenizer(), token.id, score, offset))
                self._unsent.append(choice.logprobs[-1])
            offset += len(token.text)
            yield token

    def _into_blocks(self, choice: AnswerChoice, event: ChatEvent) -> Iterator[AnswerEvent]:
        last = choice.blocks[-1] if choice.blocks else None
        if event.kind == "reasoning" and self.request.hide_reasoning:
            return
        if last and last.broken and event.kind == "tool_call":  # the end of a call that was streamed
            last.call, last.broken = event.tool_call, False
            return
        if last and event.kind not in (last.kind, "arguments"):
            yield AnswerEvent("close", choice, last)
        if event.kind == "done":
            # No protocol can mark a call as truncated, so the whole answer is marked as incomplete.
            broken = any(block.broken for block in choice.blocks) and event.finish_reason != "context"
            choice.finish_reason = "length" if broken else event.finish_reason or "length"
            choice.stop = self._sequence.parser.stop
            yield AnswerEvent("finish", choice, logprobs=self._take_logprobs())
            return
        if not last or event.kind not in (last.kind, "arguments"):
            kind: Literal["reasoning", "text"] = "reasoning" if event.kind == "reasoning" else "text"
            last = ContentBlock("call" if event.tool_call else kind, len(choice.blocks), event.tool_call)
            last.broken = event.kind == "call_start"
            choice.blocks.append(last)
            yield AnswerEvent("open", choice, last)
        text = write_value(last.call.arguments) if last.call and event.kind == "tool_call" else event.text
        if text:
            last.pieces.append(text)
            last.logprobs += (logprobs := self._take_logprobs())
            yield AnswerEvent("delta", choice, last, text, logprobs)

    def _take_logprobs(self) -> tuple[Logprobs, ...]:
        taken, self._unsent = tuple(self._unsent), []
        return taken


def _plain_events(tokens: Iterator[Token]) -> Iterator[ChatEvent]:
    reason = None
    for token in tokens:
        yield from token.events
        reason = token.finish_reason
    yield ChatEvent("done", finish_reason=reason or "length")  # with max_tokens 0, there was no token
