"""Runs the model for a visitor. It has a thread of its own, so that it never waits for a browser."""

import threading
import time
from collections.abc import Iterator
from typing import Any

from ..api import Model
from ..errors import LagunaError
from ..generation.loop import Token
from ..lab.hooks import after_each_layer
from .conversation import Conversation
from .host import Host, Stop, Stopped, time_left
from .shelf import size

ENDINGS = {"length": "Reached the limit of new tokens", "context": "The context is full: start a new chat"}


def thinks_by_default(model: Model) -> bool | None:
    """None if the model's template has no switch."""
    messages = [{"role": "user", "content": "?"}]
    try:
        return model.template.render(messages) == model.template.render(messages, thinking=True)
    except LagunaError:
        return None


class Answering(threading.Thread):
    """Fills in the conversation's last exchange."""

    def __init__(
        self, host: Host, conversation: Conversation, thinking: bool, options: dict[str, Any], stop: Stop
    ) -> None:
        super().__init__(daemon=True)
        self.host, self.conversation, self.thinking, self.options = host, conversation, thinking, options
        self.stop, self.exchange = stop, conversation.exchanges[-1]
        self.error: str | None = None
        self.exchange.note = "Waiting for the model"
        self.new_tokens, self.speed = 0, 0.0  # by the clock, from the first token on

    def run(self) -> None:
        try:
            with self.host.using(self.stop.check) as model:
                self._answer(model)
        except Stopped:
            self.exchange.note = "Stopped before the answer began"
        except Exception as error:
            self.error = self.exchange.note = self.host.explain(error)

    def _answer(self, model: Model) -> None:
        exchange, before = self.exchange, model.stats
        messages = self.conversation.messages(len(self.conversation.exchanges) - 1)
        thinking = None if thinks_by_default(model) is None else self.thinking
        turn, tokens = model.chat_turn(messages, None, thinking, self.options)
        ending, prompt_tokens = None, len(turn.ids)
        try:
            for event in turn.events(self._tokens(model, tokens, prompt_tokens)):
                if event.kind == "reasoning":
                    exchange.reasoning += event.text
                else:
                    exchange.answer += event.text
                ending = ENDINGS.get(event.finish_reason or "")
        except Stopped:
            if not self.new_tokens:
                raise
            ending = "Stopped"
        finally:
            self.host.live.after_pass(model, prompt_tokens + self.new_tokens, last=True)

        stats, used = model.stats - before, min(prompt_tokens + self.new_tokens, model.context)
        parts = [
            ending,
            f"{self.new_tokens:,} tokens" if self.new_tokens > 1 else "1 token",
            self.speed and f"{self.speed:,.1f} tokens/s",
            f"prompt of {prompt_tokens:,} in {stats.prefill_seconds:.1f} s, {stats.reused_tokens:,} reused",
            f"context {used:,} of {model.context:,}",
            stats.hits + stats.misses and f"{stats.hit_rate:.0%} hits, {size(stats.bytes_read)} read",
        ]
        exchange.note = " · ".join(str(part) for part in parts if part)

    def _tokens(self, model: Model, tokens: Iterator[Token], total: int) -> Iterator[Token]:
        live = self.host.live
        began, reused = time.monotonic(), None

        def prefilled(position: float) -> None:
            nonlocal reused
            self.stop.check()
            reused = position if reused is None else reused
            share = (position - reused) / (total - reused)
            left = f", {time_left((time.monotonic() - began) * (1 - share) / share)}" if share else ""
            self.exchange.note = f"Reading {total - reused:,.0f} tokens of the prompt: {share:.0%}{left}"
            live.during_prefill(model, int(position))

        live.before_pass(model)
        with after_each_layer(model, prefilled):
            token = next(tokens, None)
        began = time.monotonic()
        while token:
            self.new_tokens += 1
            self.speed = (self.new_tokens - 1) / max(time.monotonic() - began, 1e-3)
            self.exchange.note = f"Writing: {self.new_tokens:,} tokens · {self.speed:,.1f} tokens/s"
            live.after_pass(model, total + self.new_tokens)
            yield token
            if not token.finish_reason:
                self.stop.check()
                live.before_pass(model)
            token = next(tokens, None)
