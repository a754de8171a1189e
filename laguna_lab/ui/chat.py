"""A streaming chat page, served on this machine only."""

import html
import time
from collections.abc import Iterator
from typing import Any

import gradio as gr
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..api import Model
from ..errors import LagunaError

REFRESH_SECONDS = 0.05
THINKING, NOTE = "Thinking", "Stopped early"  # titles of the folded blocks


def to_messages(history: list[dict[str, Any]]) -> list[dict[str, str]]:
    """The page's bubbles as a conversation: an answer and the reasoning above it are one turn."""
    messages: list[dict[str, str]] = []
    for bubble in history:
        content, title = bubble["content"], (bubble.get("metadata") or {}).get("title")
        if title == NOTE:
            continue
        text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        if bubble["role"] == "user" or not messages or messages[-1]["role"] == "user":
            messages.append({"role": bubble["role"], "content": ""})
        messages[-1]["reasoning" if title == THINKING else "content"] = text
    return messages


def answer(model: Model, message: str, history: list[dict[str, Any]]) -> Iterator[list[gr.ChatMessage]]:
    said = {"reasoning": "", "text": ""}

    def bubbles() -> list[gr.ChatMessage]:
        status: Any = "done" if said["text"] else "pending"
        thought = gr.ChatMessage(said["reasoning"], metadata={"title": THINKING, "status": status})
        return [thought] * bool(said["reasoning"]) + [gr.ChatMessage(said["text"])]

    shown, note = 0.0, None
    try:
        for event in model.chat([*to_messages(history), {"role": "user", "content": message}]):
            if event.kind != "done":
                said[event.kind] += event.text
            elif event.finish_reason != "stop":
                note = "The context is full." if event.finish_reason == "context" else "The answer reached its limit."
            if time.monotonic() - shown > REFRESH_SECONDS:  # a redraw costs more than a small model's token
                yield bubbles()
                shown = time.monotonic()
    except LagunaError as error:
        raise gr.Error(html.escape(str(error)), print_exception=False) from None
    yield bubbles() + ([gr.ChatMessage(note, metadata={"title": NOTE})] if note else [])


class _NothingFromOutside:
    """Tells the browser to fetch nothing from another site, whatever an answer's Markdown asks for."""

    POLICY = b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", []), (b"content-security-policy", self.POLICY)]
            await send(message)

        await self.app(scope, receive, send_with_policy)


def serve(model: Model, port: int | None) -> None:
    """Open the page in the user's browser, and serve it until Ctrl-C."""
    model.chat([{"role": "user", "content": "?"}])  # not run: a model that cannot chat is refused before the page is up

    def respond(message: str, history: list[dict[str, Any]]) -> Iterator[list[gr.ChatMessage]]:
        yield from answer(model, message, history)

    page = gr.ChatInterface(
        respond,
        chatbot=gr.Chatbot(show_label=False, scale=1, buttons=["copy"], placeholder="Ask anything."),
        textbox=gr.Textbox(show_label=False, placeholder="Type a message", submit_btn=True, stop_btn=True),
        title="laguna-lab",
        description=f"<code>{html.escape(model.name)}</code>, with a context of {model.context:,} tokens",
        analytics_enabled=False,
    )
    try:
        page.launch(
            server_name="127.0.0.1",
            server_port=port,
            inbrowser=True,
            share=False,
            ssr_mode=False,
            footer_links=[],
            theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]),
            app_kwargs={"middleware": [Middleware(_NothingFromOutside)]},
        )
    except OSError as error:
        raise LagunaError(f"Cannot listen on port {port or '7860 or those after it'}. Give another --port.") from error
