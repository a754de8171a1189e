"""Checked access to the settings of a config.json."""

import reprlib
from collections.abc import Callable
from typing import Any, Literal

from laguna_lab.errors import LagunaError, checked, whole_number
from laguna_lab.spec import MAX_LAYERS, MAX_POSITIONS, MAX_WIDTH

Config = dict[str, Any]


def size(config: Config, key: str, default: int | None = None, limit: int = MAX_WIDTH) -> int:
    if key not in config and default is None:
        raise LagunaError(f"{key} is missing.")
    return whole_number(key, config.get(key, default), 1, limit)


def layer_count(config: Config) -> int:
    return size(config, "num_hidden_layers", limit=MAX_LAYERS)


def max_positions(config: Config, default: int) -> int:
    return size(config, "max_position_embeddings", default, MAX_POSITIONS)


def mtp_count(config: Config) -> int:
    key = "mtp_num_hidden_layers" if "mtp_num_hidden_layers" in config else "num_nextn_predict_layers"
    return whole_number(key, config.get(key, 0), 0, MAX_LAYERS)


def per_layer(config: Config, key: str, default: Callable[[int], Any], choices: tuple[str, ...] = ()) -> list[Any]:
    count = layer_count(config)
    values = config[key] if key in config else [default(index) for index in range(count)]
    if not isinstance(values, list) or len(values) != count:
        raise LagunaError(f"{key} must be a list with one entry for each of the {count} layers.")
    return checked(key, values, list[Literal[choices]]) if choices else values  # type: ignore[valid-type]


def table(config: Config, key: str) -> Config:
    return without_nulls(checked(key, config.get(key, {}), dict))


def without_nulls(config: Config) -> Config:
    return {key: value for key, value in config.items() if value is not None}


def only(config: Config, key: str, *supported: Any) -> None:
    """Raise if a setting has a value that the decoder does not implement."""
    if key in config and config[key] not in supported:
        raise LagunaError(f"{key} = {reprlib.repr(config[key])} is not supported, only {supported[0]!r}.")
