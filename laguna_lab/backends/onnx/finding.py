"""Finds the target for this machine's GPUs, from the provider that is installed and the cards that answer."""

import logging
import os
from typing import Any

from laguna_lab.errors import LagunaError
from laguna_lab.plan.sizes import parse_size
from laguna_lab.system import gpu_runtimes
from .cards import Card, usable_cards
from .providers import has_webgpu_plugin, installed_providers
from .splitting import read_devices
from .targets import TARGETS, Target

log = logging.getLogger(__name__)

ALLOW_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"  # onnxruntime's own switch


def find_cards(devices: Any = None) -> tuple[Target, list[Card]]:
    """The first target that is installed and has a card. cuda75 is thus for a machine with nothing newer."""
    numbers, providers = list(read_devices(devices) or ()), installed_providers()
    names = [name for name in ("cuda", "cuda75", "rocm") if TARGETS[name].provider in providers]
    names += ["webgpu"] * has_webgpu_plugin()
    refusals: dict[str, str] = {}
    for target in map(TARGETS.__getitem__, names):
        try:
            cards = usable_cards(target, numbers)
        except LagunaError as error:
            refusals[target.platform] = str(error)
            continue
        if cards[0].software and os.environ.get(ALLOW_SOFTWARE) != "1":
            refusals[target.platform] = (
                "WebGPU finds only a software adapter, which is slower than running without gpu."
            )
            continue
        return target, cards
    if "cuda" not in refusals and gpu_runtimes.can_load(gpu_runtimes.NVIDIA_DRIVER):
        raise LagunaError(f"There is an NVIDIA driver, but no onnxruntime-gpu. Install {_alone('cuda')}.")
    if "cuda" not in refusals:
        refusals[""] = f"For NVIDIA, install its driver, and {_alone('cuda')}."
    if not names:
        refusals["webgpu"] = f"For AMD, Apple or Intel, install {TARGETS['webgpu'].install}."
    raise LagunaError(" ".join(["No GPU can be used.", *refusals.values()]))


def free_rooms(cards: list[Card], vram: str | int | None) -> dict[int, int]:
    """By number, the bytes that are free on each card, up to `vram`. Empty if nothing tells."""
    limit, rooms = None if vram is None else parse_size("vram", vram), {}
    for card in cards:
        try:
            sizes = [size for size in (card.free_bytes(), limit) if size is not None]
        except LagunaError:
            if card == cards[0]:
                raise
            sizes = [0]  # another program has this one, which need not matter
        if sizes:
            rooms[card.number] = min(sizes)
    return rooms


def warn_of_a_slow_choice(card: Card) -> None:
    if card.software:
        log.warning("This is no GPU: %s lets WebGPU emulate one on the CPU, slowly.", ALLOW_SOFTWARE)
    elif card.platform == "webgpu" and gpu_runtimes.can_load(gpu_runtimes.NVIDIA_DRIVER):
        log.warning("Using WebGPU. An NVIDIA GPU from 2018 on has more placements with %s.", _alone("cuda"))


def warn_if_it_cannot_run_here(target: Target) -> None:
    """For the exporter. An export may be meant for another machine, so this is no error."""
    if target.platform == "cuda" and gpu_runtimes.can_load(gpu_runtimes.NVIDIA_DRIVER):
        try:
            usable_cards(target)
        except LagunaError as error:
            log.warning("This machine will not be able to run the export. %s", error)


def _alone(name: str) -> str:
    return f"{TARGETS[name].install}, in an environment with no other onnxruntime wheel"
