"""One turn of a chat: from messages to a prompt's ids, and from the tokens that follow to events."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import LagunaError
from ..text.events import ChatEvent
from ..text.reasoning import ReasoningParser
from ..text.remembered import RememberedReasoning
from ..text.template import ChatTemplate, clean_messages
from ..text.tokenizer import Tokenizer
from ..text.tool_calls import ToolCallParser, declared
from .sequence import Token


class Turn:
    """The prompt for a chat's next answer, as text and as ids, and the parser of that answer."""

    def __init__(
        self,
        messages: Sequence[Any],
        tools: Sequence[dict[str, Any]] | None,
        thinking: bool | None,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        remembered: RememberedReasoning,
        context: int,
    ) -> None:
        self._messages, self._remembered = remembered.put_back(clean_messages(messages)), remembered
        # What a user or a tool says must not be able to end its turn, or to begin another.
        escaper = tokenizer.escaper()
        escaped = [
            m | {"content": escaper.escape(m["content"])} if m["role"] in ("user", "tool") else m
            for m in self._messages
        ]
        self.prompt = template.render(escaped, tools, thinking)
        if not any(message["content"] for message in self._messages):
            raise LagunaError("The prompt is empty: no message has any content.")
        self.ids = tokenizer.encode_escaped(self.prompt, escaper, context)  # BOS is the template's to write
        self._tools, self._syntax = declared(tools or ()), template.tool_syntax

    def events(self, tokens: Iterator[Token], one_call: bool = False) -> Iterator[ChatEvent]:
        """With `one_call`, the turn ends at its first tool call."""
        said, calls = {"reasoning": "", "text": ""}, []
        for event in _until_a_call(self._parsed(tokens)) if one_call else self._parsed(tokens):
            if event.tool_call:
                calls.append({"function": {"name": event.tool_call.name, "arguments": event.tool_call.arguments}})
            elif event.kind != "done":
                said[event.kind] += event.text
            else:
                if said["reasoning"]:
                    answer = {"role": "assistant", "content": said["text"], "tool_calls": calls}
                    self._remembered.keep([*self._messages, answer], said["reasoning"])
                if calls and event.finish_reason == "stop":
                    event = ChatEvent("done", finish_reason="tool_calls")
            yield event

    def _parsed(self, tokens: Iterator[Token]) -> Iterator[ChatEvent]:
        reasoning = ReasoningParser(self.prompt)
        tools = ToolCallParser(self._syntax, self._tools) if self._syntax and self._tools else None

        def with_calls(events: list[ChatEvent]) -> Iterator[ChatEvent]:
            for event in events:
                yield from tools.add(event.text) if tools and event.kind == "text" else [event]

        last = Token(0, "", "length")
        for last in tokens:
            yield from with_calls(reasoning.add(last.text))
        yield from with_calls(reasoning.finish())
        yield from tools.finish(by_itself=last.ends_turn) if tools else []
        yield ChatEvent("done", finish_reason=last.finish_reason)


def _until_a_call(events: Iterator[ChatEvent]) -> Iterator[ChatEvent]:
    for event in events:
        yield event
        if event.tool_call:
            yield ChatEvent("done", finish_reason="stop")
            return
