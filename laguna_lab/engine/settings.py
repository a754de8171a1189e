"""The options of one generation, and the model's own defaults for them."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from laguna_lab.errors import LagunaError, real_number, whole_number
from laguna_lab.system.text_files import read_json
from laguna_lab.text.tokenizer import check_text
from .speculation import DRAFTERS, MAX_MTP_TOKENS


@dataclass(frozen=True)
class Settings:
    """How to sample, and when to stop. docs/api.md explains each field."""

    max_tokens: int | None = None  # None: until a stop, or the end of the context
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_ids: frozenset[int] = field(default_factory=frozenset)
    speculate: bool | str | None = None  # or one drafter's name. None: on in chat, and off in generate
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    mtp_tokens: int | None = None  # the length of the MTP layer's drafts. None: the fastest, as measured

    def __post_init__(self) -> None:
        for name in ("max_tokens", "seed"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), 0)
        whole_number("top_k", self.top_k, 0)
        real_number("temperature", self.temperature, 0, 1e6)
        for name in ("presence_penalty", "frequency_penalty"):
            real_number(name, getattr(self, name), -2, 1e6)
        if not isinstance(self.speculate, bool | None) and not (
            type(self.speculate) is str and self.speculate in DRAFTERS
        ):
            names = " or ".join(map(repr, DRAFTERS))
            raise LagunaError(f"speculate must be True or False, or else {names}, not {reprlib.repr(self.speculate)}.")
        if self.mtp_tokens is not None:
            whole_number("mtp_tokens", self.mtp_tokens, 0, MAX_MTP_TOKENS)
        real_number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        real_number("top_p", self.top_p, 0, 1)
        real_number("min_p", self.min_p, 0, 1)

    @property
    def drafters(self) -> tuple[str, ...]:
        """The names of the drafters to use. One that the model lacks is skipped."""
        return (self.speculate,) if isinstance(self.speculate, str) else DRAFTERS if self.speculate else ()

    def updated(self, options: Mapping[str, Any], vocab_size: int) -> "Settings":
        """These settings, overridden by the options that are not None."""
        known = [each.name for each in fields(self)]
        if unknown := [name for name in options if name not in known]:
            raise LagunaError(f"Unknown option {unknown[0]}; the options are {', '.join(known)}.")
        given = {name: value for name, value in options.items() if value is not None}
        if "stop" in given:
            given["stop"] = tuple(_as_list(given["stop"]))
            for text in given["stop"]:
                if not isinstance(text, str) or not text:
                    raise LagunaError(f"Each stop must be a string that is not empty, not {reprlib.repr(text)}.")
                check_text("A stop string", text)
        if "stop_ids" in given:
            ids = _as_list(given["stop_ids"])
            given["stop_ids"] = frozenset(whole_number("A stop id", i, 0, vocab_size - 1) for i in ids)
        if "logit_bias" in given:
            if not isinstance(biases := given["logit_bias"], Mapping):
                raise LagunaError(f"logit_bias must map token ids to numbers, not {reprlib.repr(biases)}.")
            given["logit_bias"] = {
                whole_number("An id in logit_bias", i, 0, vocab_size - 1): real_number("A logit_bias", bias, -100, 100)
                for i, bias in biases.items()
            }
        return replace(self, **given)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set | frozenset | range) else [value]


SAMPLING = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")


def read_defaults(folder: Path, vocab_size: int) -> tuple[Settings, dict[str, Any]]:
    """The model's own settings, and its defaults for the chat template's variables."""
    path = folder / "generation_config.json"
    config = read_json(path, optional=True)
    options = {name: config.get(name) for name in SAMPLING}
    options |= {"max_tokens": config.get("max_new_tokens"), "stop": config.get("stop_strings")}
    if config.get("do_sample") is False:
        options["temperature"] = 0
    elif config.get("do_sample") and options["temperature"] is None:
        options["temperature"] = 1
    if options["top_k"] == -1:  # vLLM's way to say "off"
        options["top_k"] = 0
    end = config.get("eos_token_id")
    ends = _as_list(_eos_of_model_config(folder) if end is None else end)
    # A tiny model's config often keeps the stop ids of the large model, which lie outside its vocabulary.
    options["stop_ids"] = [i for i in ends if i is not None and not (type(i) is int and i >= vocab_size)]
    variables = config.get("default_chat_template_kwargs") or {}
    try:
        if not isinstance(variables, dict):
            raise LagunaError("default_chat_template_kwargs must be a JSON object.")
        return Settings().updated(options, vocab_size), variables
    except LagunaError as error:
        raise LagunaError(f"{path}: {error}") from error


def _eos_of_model_config(folder: Path) -> Any:
    """A model with a vision tower may state it only among its language model's settings."""
    config = read_json(folder / "config.json", optional=True)
    if config.get("eos_token_id") is None and isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    return config.get("eos_token_id")


def read_force_close_after(folder: Path) -> int | None:
    """`force_close_after` for required tool calls. Only nano sets it, since it was not trained on calls."""
    path = folder / "generation_config.json"
    tokens = read_json(path, optional=True).get("tool_call_patience")
    return None if tokens is None else whole_number(f"{path}: tool_call_patience", tokens, 1)
