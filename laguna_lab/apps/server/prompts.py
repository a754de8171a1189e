"""A request's prompt and options, under the server's defaults and its ceiling on thinking."""

from dataclasses import replace

from laguna_lab.api import ChatTurn, Model
from laguna_lab.errors import LagunaError, whole_number
from laguna_lab.text.messages import clean_messages
from laguna_lab.text.reasoning import CLOSE, OPEN
from laguna_lab.text.request import Chat
from .request import ClientRequest, Json

VERBOSITY = {"low": "\n\nKeep your answers short.", "medium": "", "high": "\n\nGive thorough, detailed answers."}


def check_defaults(model: Model, defaults: Json) -> None:
    """Find a bad default at start-up. `defaults` are options of `Model.chat`, and may have `max_thinking`."""
    options = dict(defaults)
    if (ceiling := options.pop("max_thinking", None)) is not None:
        whole_number("max_thinking", ceiling, 0)
    if model.tokenizer and model.template.exists:
        model.chat([{"role": "user", "content": "?"}], **options)  # checks, and computes nothing


def options_for(request: ClientRequest, defaults: Json) -> Json:
    """The options of the request's sequence. `turn_for` takes care of the others."""
    options = defaults | request.options
    return {name: value for name, value in options.items() if name not in ("thinking", "max_thinking")}


def turn_for(model: Model, request: ClientRequest, defaults: Json, limit: int | None = None) -> ChatTurn:
    """Render a chat request's prompt."""
    chat, template, ceiling = request.prompt, model.template, defaults.get("max_thinking")
    assert isinstance(chat, Chat)
    if chat.tools and not template.tool_syntax:
        raise LagunaError("tools are not supported for this model: its way to write a call is not known.")
    first, *rest = clean_messages(chat.messages)
    first |= {"content": first["content"] + VERBOSITY[request.verbosity]}  # in the first message, for prefix reuse
    chat = replace(chat, messages=[first, *rest], thinking=(defaults | request.options).get("thinking"), any_tool=True)
    if ceiling is not None:
        chat = _under_ceiling(chat, ceiling)
    if not template.uses("enable_thinking"):  # agents ask every model to think
        chat = replace(chat, thinking=None)
    effort = "none" if ceiling == 0 else request.effort
    if effort and template.uses("reasoning_effort") and (level := template.conventions.efforts[effort]):
        chat = replace(chat, variables={"reasoning_effort": level, **chat.variables})
    return model.turn(chat, limit)


def _under_ceiling(chat: Chat, ceiling: int) -> Chat:
    """The engine ends any reasoning at the ceiling. So a continued message must not pass reasoning off as text."""
    *earlier, last = chat.messages
    if chat.continues and last["role"] == "assistant":
        if (text := last["content"].lstrip()).startswith(OPEN) and CLOSE not in text:
            last = {"role": "assistant", "content": "", "reasoning": text.removeprefix(OPEN)}
            chat = replace(chat, thinking=True)
        if not ceiling and not last["content"]:  # with thinking off, there is no reasoning to continue
            last = last | {"reasoning": "", "reasoning_content": ""}
    return replace(chat, messages=[*earlier, last], thinking=chat.thinking if ceiling else False, max_thinking=ceiling)
