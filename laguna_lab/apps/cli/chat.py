"""The chat in a terminal."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from laguna_lab.api import Model, check_can_chat
from laguna_lab.errors import LagunaError, reading
from laguna_lab.system.process import can_edit_lines
from laguna_lab.weights.container.library import container_for, locate, models_folder
from laguna_lab.weights.container.manifest import is_container
from laguna_lab.weights.container.preview import preview_if_reachable
from .terminal import note, note_error, note_finish, show

HELP = "Alt-Enter adds a line, Ctrl-C stops an answer, /clear starts anew, /quit or Ctrl-D leaves."


def check_before_download(name: str, template_given: bool) -> None:
    """Refuse a hub model that cannot chat, while only its text files have been fetched."""
    with reading(name):
        must_download = isinstance(found := locate(name), str) and not is_container(container_for(found))
    if must_download:
        with preview_if_reachable(name) as model:
            if model and model.texts:
                check_can_chat(name, model.texts, template_given)


def chat_loop(model: Model, system: str | None, options: dict[str, Any]) -> None:
    """Answers go to standard output; reasoning and notes go to standard error."""
    opening = [{"role": "system", "content": system}] if system is not None else []
    model.chat([*opening, {"role": "user", "content": "?"}], **options)  # not run: finds a bad option before any typing
    messages, interactive = list(opening), can_edit_lines()
    if interactive:
        note(f"Chatting with {model.name}. {HELP}")
    for line in _typed_messages() if interactive else _piped_lines():
        if line.strip().lower() == "/quit":
            return
        if line.strip().lower() == "/clear":
            messages = list(opening)
        elif line.strip():
            question = {"role": "user", "content": line}
            try:
                messages += [question, _answer(model, [*messages, question], options)]
            except LagunaError as error:
                if not interactive:
                    raise
                note_error(error)  # the conversation stays as it was


def _piped_lines() -> Iterator[str]:
    try:
        yield from (line.removesuffix("\n") for line in sys.stdin)
    except UnicodeDecodeError as error:
        raise LagunaError(f"The input is not valid {error.encoding} text.") from error


def _typed_messages() -> Iterator[str]:
    """With editing, and a history that outlasts the run. Pasted lines stay one message."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    from .history import ChatHistory

    history = ChatHistory(models_folder() / ".chat_history")
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    output = create_output(always_prefer_tty=True)  # standard output may be a file, which gets only the answers
    session = PromptSession[str]("> ", history=history, key_bindings=keys, output=output)
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):  # drops what was typed, as in a shell
                message = session.prompt()
                history.warn_once()
                yield message


def _answer(model: Model, messages: list[dict[str, str]], options: dict[str, Any]) -> dict[str, str]:
    said, finish = {"reasoning": "", "text": ""}, None
    with suppress(KeyboardInterrupt):
        for event in model.chat(messages, **options):
            if event.kind == "done":
                finish = event.finish_reason
                continue
            if event.kind == "reasoning" and not said["reasoning"]:
                note("[Thinking]")
            elif event.kind == "text" and said["reasoning"] and not said["text"]:
                note("\n[Answer]")
            said[event.kind] += event.text
            show(event.text, sys.stdout if event.kind == "text" else sys.stderr)
    print(flush=True)
    note_finish(finish, model)
    return {"role": "assistant", "content": said["text"], "reasoning": said["reasoning"]}
