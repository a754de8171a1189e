"""A checkpoint's chat template, rendered as transformers renders it, in Jinja's sandbox."""

import copy
import os
import reprlib
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2

from laguna_lab.errors import LagunaError, user_path
from laguna_lab.system.text_files import read_json, read_text, refuse_stand_in
from laguna_lab.weights.checkpoints.checkpoint import is_usable_template
from . import sandbox
from .conventions import Conventions
from .json_calls import write_calls
from .messages import calls_of, clean_messages
from .renderer import environment
from .request import Chat
from .tool_syntax import GRANITE, CallSyntax, syntax_of


def special_tokens(folder: Path) -> dict[str, str]:
    """bos_token, eos_token and so on."""
    files = ("special_tokens_map.json", "tokenizer_config.json")
    tokens = {}
    for key, value in (item for file in files for item in read_json(folder / file, optional=True).items()):
        text = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(text, str):
            tokens[key] = text
    return tokens


def read_template(file: object) -> str:
    """Read and check a template file that the user gave."""
    if not isinstance(file, str | os.PathLike) or ("{" in os.fspath(file) and not os.path.exists(user_path(file))):
        raise LagunaError(f"chat_template must be the path of a Jinja file, not {reprlib.repr(file)}.")
    text = read_text(path := user_path(file))
    refuse_stand_in(path, text[:64].encode())
    try:
        parsed = environment({}).parse(text)
    except (jinja2.TemplateError, RecursionError) as error:
        raise LagunaError(f"{path} is not a Jinja template: {error}. Ollama's Go templates cannot be used.") from error
    if not any(name.name == "messages" for name in parsed.find_all(jinja2.nodes.Name)):
        raise LagunaError(f"{path} is not a chat template: it never uses `messages`.")
    return text


class ChatTemplate:
    """A model's Jinja chat template, which turns messages and tools into a prompt. It runs in a sandbox."""

    _now: datetime | None = None

    def __init__(self, folder: Path, defaults: Mapping[str, Any], instead: str | None = None) -> None:
        """`defaults` are the template's variables from generation_config.json."""
        self._variables = {**special_tokens(folder), **defaults}
        source: Any
        if instead is not None:
            source = instead
        elif (folder / "chat_template.jinja").exists():
            source = read_text(folder / "chat_template.jinja")
        else:
            holders = (read_json(folder / f, optional=True) for f in ("chat_template.json", "tokenizer_config.json"))
            source = next((holder["chat_template"] for holder in holders if holder.get("chat_template")), [])
        named = source if isinstance(source, list) else [{"name": "default", "template": source}]
        self._sources = {str(each.get("name")): each.get("template") for each in named if isinstance(each, dict)}

    def at(self, now: datetime) -> "ChatTemplate":
        """The same template with a fixed clock."""
        fixed = copy.copy(self)
        fixed._now = now
        return fixed

    @property
    def exists(self) -> bool:
        return is_usable_template(self._sources.get("default"))

    @property
    def source(self) -> str | None:
        return self._sources["default"] if self.exists else None

    @cached_property
    def tool_syntax(self) -> CallSyntax | None:
        return syntax_of(str(self._sources))

    @cached_property
    def conventions(self) -> Conventions:
        def render(messages: list[dict[str, Any]], **more: Any) -> str:
            try:
                return self._render("default", {"messages": messages, "tools": None, "enable_thinking": True, **more})
            except sandbox.TemplateFailed:
                return ""

        return Conventions(render)

    def uses(self, variable: str) -> bool:
        return variable in str(self._sources)

    def _with_calls(self, message: dict[str, Any]) -> dict[str, Any]:
        """Granite's template drops earlier calls, so they go into the content, as the model writes them."""
        if not message.get("tool_calls") or self.uses("tool_calls"):
            return message
        if self.tool_syntax is not GRANITE:
            raise LagunaError("This model's chat template has no place for tool calls.")
        return message | {"content": message["content"] + write_calls(calls_of(message))}

    def render(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        thinking: bool | None = None,
        more_variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt for the assistant's next turn."""
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        if not is_usable_template(self._sources.get(name)):
            remedy = "Give one with --chat-template, or continue plain text with `run` or generate()."
            raise LagunaError(f"This model has no chat template. {remedy}")
        messages = [self._with_calls(message) for message in clean_messages(messages)]
        if tools is not None and not (isinstance(tools, list | tuple) and all(isinstance(t, dict) for t in tools)):
            raise LagunaError("tools must be a list of dicts, each a tool's JSON schema.")
        if thinking is not None and not isinstance(thinking, bool):
            raise LagunaError(f"thinking must be True, False or None, not {reprlib.repr(thinking)}.")
        if tools and "tools" not in str(self._sources[name]):
            raise LagunaError("This model's chat template has no place for tools.")
        if thinking and "enable_thinking" not in str(self._sources[name]):
            raise LagunaError("This model's chat template has no switch for thinking.")

        variables = {**(more_variables or {}), "messages": self.conventions.fitted(messages), "tools": tools}
        return self._render(name, variables if thinking is None else variables | {"enable_thinking": thinking})

    def render_continued(self, chat: Chat) -> str:
        """The conversation, cut after the last message's text. A random marker shows where that ends."""
        last, mark = chat.messages[-1], secrets.token_hex(8)
        keys = ["content"] if last["content"] else ["reasoning", "reasoning_content"]
        marked = [*chat.messages[:-1], last | {key: last.get(key, "") + mark for key in keys}]
        whole = self.render(marked, chat.tools, chat.thinking, {**chat.variables, "add_generation_prompt": False})
        prompt, found, _ = whole.partition(mark)
        if not found:
            raise LagunaError(
                f"This model's chat template leaves out the last message's {keys[0]}, so it cannot go on."
            )
        return prompt

    def _render(self, name: str, given: Mapping[str, Any]) -> str:
        defaults = {**self._variables, "documents": None, "add_generation_prompt": True}
        return sandbox.render(self._sources, name, defaults, given, self._now or datetime.now())
