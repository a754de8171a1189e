"""From a request to the pieces of its answer, in OpenAI's shapes. Making an Answer checks all that can be checked."""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..api import Model
from ..errors import LagunaError
from ..lab.quality import log_softmax
from ..loaded import JsonSchema, Opening, Rule, Sequence, Token
from ..text.tool_calls import declared
from .requests import BaseRequest, ChatRequest, CompletionRequest

Json = dict[str, Any]


class Answer:
    """A request's sequence, and the wire format of its tokens."""

    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: Model, request: BaseRequest, sequence: Sequence, top: int | None) -> None:
        """`top` is how many alternatives each token's logprobs list, or None for no logprobs."""
        self.model, self.request, self.sequence, self._top = model, request, sequence, top
        self._head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model.name}
        self._count = 0  # of the tokens that were sent. The sequence may have run further
        self._logprobs: list[Json] = []  # of the tokens since the last piece

    def choices(self, tokens: Iterator[Token]) -> Iterator[Json]:
        """The `choices[0]` of each chunk, from the sequence's tokens."""
        raise NotImplementedError

    def joined(self, choices: list[Json]) -> Json:
        raise NotImplementedError

    def chunk(self, choice: Json | None) -> Json:
        """With no choice, the last chunk, which has the usage."""
        body = {**self._head, "object": self.chunk_object, "choices": [{"index": 0, **choice}] if choice else []}
        return body | (
            {"usage": None if choice else self._usage()} if self.request.stream_options.include_usage else {}
        )

    def whole(self, choices: list[Json]) -> Json:
        choice = {"index": 0, **self.joined(choices), "finish_reason": choices[-1]["finish_reason"]}
        return {**self._head, "object": self.whole_object, "choices": [choice], "usage": self._usage()}

    def _usage(self) -> Json:
        counts = {"prompt_tokens": self.sequence.prompt_length, "completion_tokens": self._count}
        return {
            **counts,
            "total_tokens": sum(counts.values()),
            "prompt_tokens_details": {"cached_tokens": self.sequence.counts.reused_tokens},
        }

    def _counted(self, tokens: Iterator[Token]) -> Iterator[Token]:
        for token in tokens:
            self._count += 1
            if self._top is not None and token.logits is not None:
                self._logprobs.append(self._describe(token.id, log_softmax(token.logits), self._top))
            yield token

    def _describe(self, token: int, logprobs: np.ndarray, top: int | None = None) -> Json:
        text = self.model.require_tokenizer().decode([token])
        entry = {
            "token": text,
            "logprob": float(logprobs[token]),
            "bytes": None if "\ufffd" in text else list(text.encode()),
        }
        if top is not None:
            best = np.argpartition(-logprobs, min(top, len(logprobs) - 1))[:top].tolist()
            entry["top_logprobs"] = [
                self._describe(each, logprobs) for each in sorted(best, key=lambda i: -logprobs[i])
            ]
        return entry

    def _take_logprobs(self) -> list[Json]:
        taken, self._logprobs = self._logprobs, []
        return taken


def _finish(reason: str | None) -> str | None:
    return "length" if reason == "context" else reason


class Completion(Answer):
    """An answer of /v1/completions."""

    def __init__(self, model: Model, request: CompletionRequest, defaults: Json) -> None:
        model.require_tokenizer()
        options = {name: value for name, value in (defaults | request.options()).items() if "thinking" not in name}
        sequence = model.sequence(request.only_prompt, options, with_logits=request.logprobs is not None)
        super().__init__(model, request, sequence, request.logprobs)

    def choices(self, tokens: Iterator[Token]) -> Iterator[Json]:
        offset = 0
        for token in self._counted(tokens):
            logprobs = None
            for entry in self._take_logprobs():
                top = {each["token"]: each["logprob"] for each in reversed(entry["top_logprobs"])}
                logprobs = {"tokens": [entry["token"]], "token_logprobs": [entry["logprob"]], "top_logprobs": [top]}
                logprobs["text_offset"] = [offset]
            offset += len(token.text)
            yield {"text": token.text, "logprobs": logprobs, "finish_reason": _finish(token.finish_reason)}

    def joined(self, choices: list[Json]) -> Json:
        first = choices[0]["logprobs"]
        logprobs = first and {key: [choice["logprobs"][key][0] for choice in choices] for key in first}
        return {"text": "".join(choice["text"] for choice in choices), "logprobs": logprobs}


class Chat(Answer):
    """An answer of /v1/chat/completions."""

    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: Model, request: ChatRequest, defaults: Json) -> None:
        options, tools = defaults | request.options(), None if request.tool_choice == "none" else request.tools or None
        if request.top_logprobs and not request.logprobs:
            raise LagunaError("top_logprobs needs logprobs: true.")
        thinking, rule = options.pop("thinking", None), self._rule(model, request, tools)
        self._turn, sequence = model.chat_turn(request.messages, tools, thinking, options, rule, request.logprobs)
        self._one_call = not request.parallel_tool_calls or isinstance(request.tool_choice, dict)
        super().__init__(model, request, sequence, request.top_logprobs if request.logprobs else None)

    @staticmethod
    def _rule(model: Model, request: ChatRequest, tools: list[Json] | None) -> Rule | None:
        tokenizer, syntax = model.require_tokenizer(), model.template.tool_syntax
        required, schema = request.required_tools(list(declared(request.tools))), request.json_schema()
        if tools and not syntax:
            raise LagunaError("tools are not supported for this model: its way to write a call is not known.")
        if any(tool.get("function", tool).get("strict") for tool in tools or ()):
            raise LagunaError("strict is not supported: a tool's arguments are not held to its schema.")
        if tools and schema is not None:
            raise LagunaError('tools and response_format are not supported together. Set tool_choice to "none".')
        if required and syntax:
            return Opening([tokenizer.encode(syntax.opening(name)) for name in required])
        return None if schema is None else JsonSchema(schema, tokenizer, model.vocab_size, model.turn_ends)

    def choices(self, tokens: Iterator[Token]) -> Iterator[Json]:
        def choice(delta: Json, reason: str | None = None) -> Json:
            logprobs = None if self._top is None else {"content": self._take_logprobs()}
            return {"delta": delta, "logprobs": logprobs, "finish_reason": _finish(reason)}

        yield choice({"role": "assistant", "content": ""})
        calls = 0
        for event in self._turn.events(self._counted(tokens), self._one_call):
            if call := event.tool_call:
                function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
                yield choice(
                    {"tool_calls": [{"index": calls, "id": call.id, "type": "function", "function": function}]}
                )
                calls += 1
            elif event.kind == "done":
                yield choice({}, event.finish_reason)
            else:
                yield choice({"content" if event.kind == "text" else "reasoning_content": event.text})

    def joined(self, choices: list[Json]) -> Json:
        deltas = [choice["delta"] for choice in choices]
        content, reasoning = (
            "".join(delta.get(key, "") for delta in deltas) for key in ("content", "reasoning_content")
        )
        calls = [{k: v for k, v in call.items() if k != "index"} for d in deltas for call in d.get("tool_calls", ())]
        message = {"role": "assistant", "content": content or (None if calls else "")}
        message |= {key: value for key, value in (("reasoning_content", reasoning), ("tool_calls", calls)) if value}  # type: ignore[misc]
        logprobs = choices[0]["logprobs"] and {
            "content": [e for choice in choices for e in choice["logprobs"]["content"]]
        }
        return {"message": message, "logprobs": logprobs}
