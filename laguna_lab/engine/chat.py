"""One turn of a chat: from messages to a prompt's ids, and from the tokens that follow to events."""

import secrets
from collections.abc import Iterable, Iterator
from typing import Any

from laguna_lab.errors import LagunaError
from laguna_lab.text.events import ChatEvent
from laguna_lab.text.messages import clean_messages
from laguna_lab.text.reasoning import OPEN, Place
from laguna_lab.text.remembered import RememberedReasoning
from laguna_lab.text.request import Chat
from laguna_lab.text.template import ChatTemplate
from laguna_lab.text.tokenizer import Tokenizer
from .sequence import Token


class ChatTurn:
    """The prompt for a chat's next answer."""

    def __init__(
        self, chat: Chat, template: ChatTemplate, tokenizer: Tokenizer, remembered: RememberedReasoning, limit: int
    ) -> None:
        """A prompt that is far beyond `limit` tokens is refused."""
        self.chat, self._remembered = chat, remembered
        self._messages = remembered.put_back(clean_messages(chat.messages))
        # What a user or a tool says must not be able to end its turn, or to begin another.
        escaper = tokenizer.escaper()
        escaped = [
            m | {"content": escaper.escape(m["content"])} if m["role"] in ("user", "tool") else m
            for m in self._messages
        ]
        self.place: Place
        self._begun = {"content": "", "reasoning": ""}  # what the prompt already holds of the answer
        if chat.continues:
            last = self._messages.pop()
            if last["role"] != "assistant" or last.get("tool_calls"):
                raise LagunaError("Only a last message from the assistant, with no tool calls, can be continued.")
            self._begun = {key: last.get(key) or "" for key in self._begun}
        if any(self._begun.values()):
            prompt = _continued(chat, template, escaped)
            self.place = "answer" if self._begun["content"] else "reasoning"
        else:
            prompt = template.render(escaped[: len(self._messages)], chat.tools, chat.thinking, chat.variables)
            self.place = "reasoning" if prompt.rstrip().endswith(OPEN) else "start"
        if not any(message["content"] for message in escaped):
            raise LagunaError("The prompt is empty: no message has any content.")
        self.ids = tokenizer.encode_escaped(prompt, escaper, limit)  # BOS is the template's to write

    @property
    def answer_so_far(self) -> str:
        return self._begun["content"]

    def events(self, tokens: Iterable[Token]) -> Iterator[ChatEvent]:
        """The events that the tokens of an answer hold, and a last one that says why it ended."""
        said = {"reasoning": [self._begun["reasoning"]], "text": [self._begun["content"]]}
        calls, reason = [], None
        for token in tokens:
            for event in token.events:
                if event.kind == "tool_call" and (call := event.tool_call):
                    calls.append({"function": {"name": call.name, "arguments": call.arguments}})
                elif event.kind in said:
                    said[event.kind].append(event.text)
                yield event
            reason = token.finish_reason
        if reasoning := "".join(said["reasoning"]):
            answer = {"role": "assistant", "content": "".join(said["text"]), "tool_calls": calls}
            self._remembered.keep([*self._messages, answer], reasoning)
        yield ChatEvent("done", finish_reason="tool_calls" if calls and reason == "stop" else reason or "length")


def _continued(chat: Chat, template: ChatTemplate, messages: list[dict[str, Any]]) -> str:
    """The conversation up to the end of its last message's text, which a random mark finds in the template's output."""
    last, mark = messages[-1], secrets.token_hex(8)
    keys = ["content"] if last["content"] else ["reasoning", "reasoning_content"]
    marked = [*messages[:-1], last | {key: last[key] + mark for key in keys}]
    whole = template.render(marked, chat.tools, chat.thinking, {**chat.variables, "add_generation_prompt": False})
    prompt, found, _ = whole.partition(mark)
    if not found:
        raise LagunaError(f"This model's chat template leaves out the last message's {keys[0]}, so it cannot go on.")
    return prompt
