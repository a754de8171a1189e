"""A plain streaming chat. The conversation lives in each visitor's own state; the bubbles are only a view of it."""

import html
import re
import time
from collections.abc import Iterator
from typing import Any

import gradio as gr

from ..api import Model
from ..errors import LagunaError

Messages = list[dict[str, str]]

REFRESH_SECONDS = 0.05
ENDINGS = {"length": "The answer reached its limit of tokens.", "context": "The context is full. Start a new chat."}
_CODE_OR_TAG = re.compile(r"(^ *(`{3,}|~{3,}).*?(?:^ *\2|\Z)|(`+)[^\n]+?\3)|<(?=[A-Za-z/!?])", re.DOTALL | re.MULTILINE)


def as_markdown(text: str) -> str:
    """Outside code, what looks like an HTML tag is escaped, so that it is shown and not obeyed or dropped."""
    return _CODE_OR_TAG.sub(lambda match: match[1] or "&lt;", text)


def bubbles(messages: Messages) -> list[dict[str, Any]]:
    shown: list[dict[str, Any]] = []
    for message in messages:
        if message.get("reasoning"):
            folded = {"title": "Thinking", **({"status": "done"} if message["content"] else {})}
            shown.append({"role": "assistant", "content": as_markdown(message["reasoning"]), "metadata": folded})
        if message["content"]:
            shown.append({"role": message["role"], "content": as_markdown(message["content"])})
    return shown


def answer(model: Model, question: str, messages: Messages) -> Iterator[tuple[Any, Any]]:
    """Adds a turn to `messages` as it is written, so Stop keeps what was said. Yields the bubbles and the text box."""
    turn = [{"role": "user", "content": question}, reply := {"role": "assistant", "content": "", "reasoning": ""}]
    before = len(messages)
    try:
        if not question.strip():
            raise LagunaError("The message is empty.")
        events = model.chat([*messages, turn[0]])
        messages += turn
        yield bubbles(messages), gr.update(value="", submit_btn=False, stop_btn=True)
        drawn = 0.0
        for event in events:
            reply["reasoning" if event.kind == "reasoning" else "content"] += event.text
            if event.finish_reason in ENDINGS:
                gr.Warning(ENDINGS[event.finish_reason])
            if time.monotonic() - drawn > REFRESH_SECONDS:  # a redraw costs more than a small model's token
                yield bubbles(messages), gr.skip()
                drawn = time.monotonic()
        yield bubbles(messages), _ready()
    except LagunaError as error:  # the conversation stays as it was, and the question goes back into the box
        del messages[before:]
        gr.Warning(html.escape(str(error)))
        yield bubbles(messages), _ready(value=question)


def _ready(**more: Any) -> dict[str, Any]:
    return gr.update(submit_btn=True, stop_btn=False, **more)


def _clear(messages: Messages) -> tuple[Any, Any]:
    messages.clear()  # in place, so that an answer that is still being drawn cannot bring them back
    return [], _ready()


def build_page(model: Model) -> gr.Blocks:
    def respond(question: str, messages: Messages) -> Iterator[tuple[Any, Any]]:
        yield from answer(model, question, messages)

    with gr.Blocks(title="laguna-lab", analytics_enabled=False, fill_height=True) as page:
        gr.Markdown(
            f"## laguna-lab\n<code>{html.escape(model.name)}</code>, with a context of {model.context:,} tokens"
        )
        messages = gr.State([])
        chat = gr.Chatbot(show_label=False, scale=1, buttons=[], feedback_options=None, placeholder="Ask anything.")
        box = gr.Textbox(show_label=False, placeholder="Type a message", submit_btn=True, autofocus=True)
        # "multiple": by default, a message sent just after Stop is dropped, as the last event still counts as running.
        answering = box.submit(respond, [box, messages], [chat, box], show_progress="hidden", trigger_mode="multiple")
        box.stop(_ready, None, box, cancels=answering, show_progress="hidden")
        chat.clear(_clear, messages, [chat, box], cancels=answering, show_progress="hidden")
    return page
