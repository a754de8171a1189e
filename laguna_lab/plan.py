"""The memory plan: how `ram` is divided among dense weights, scratch, the KV cache and the expert cache."""

import bisect
import re
import reprlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from .errors import LagunaError, whole_number
from .model.kv_cache import kv_bytes
from .spec import ModelSpec
from .store.container import Container

RUNTIME_BYTES = 500_000_000  # Python, numba while it compiles, the tokenizer, a front end
CHUNK = 256  # tokens that are prefilled at once
MIN_CONTEXT = 512  # the least that is chosen unasked


@dataclass(frozen=True)
class Plan:
    context: int
    expert_slots: int
    chunk: int


def parse_ram(ram: str | int | None) -> int:
    """Bytes, from a number of them or a size like "20GB" or "6 GiB". None is 80% of what is available."""
    if ram is None:
        return int(0.8 * available_memory())
    if not isinstance(ram, str):
        return whole_number("ram, in bytes,", ram, 1)
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", ram.strip().lower())
    if not match:
        raise LagunaError(f"ram must be a size like 20GB or 512MiB, not {reprlib.repr(ram)}.")
    number, unit, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(unit or " "))


def available_memory() -> int:
    available = psutil.virtual_memory().available
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):  # inside a container, psutil sees the host
        with suppress(OSError, ValueError):
            available = min(available, int(Path("/sys/fs/cgroup", limit).read_text()))
    return available


def make_plan(container: Container, ram: int, expert_slots: int | None, context: int | None) -> Plan:
    """What the user did not fix takes what is left: a quarter for the context, or all that the experts do not need."""
    manifest, spec = container.manifest, container.manifest.spec
    all_experts = sum(moe.experts for moe in spec.moe_layers.values())
    record = max((record.nbytes for record in manifest.records.values()), default=0)
    if expert_slots is not None:
        expert_slots = min(whole_number("expert_slots", expert_slots, 1), all_experts)
    if context is not None:
        context = whole_number("context", context, 1, spec.max_positions)

    def kv(tokens: int) -> int:
        return kv_bytes(spec, tokens, manifest.exact)

    fixed = RUNTIME_BYTES + container.dense_bytes + CHUNK * scratch_per_token(spec)
    least_context = context or min(MIN_CONTEXT, spec.max_positions)
    least = fixed + kv(least_context) + (expert_slots or 1) * record
    if ram < least:
        smaller = ", or lower expert_slots or context" if expert_slots or context else ""
        need = f"{-(-least // 10**7) / 100:.2f}GB"
        raise LagunaError(f"{ram / 1e9:.2f}GB of memory is too little for this model. Set ram to {need}{smaller}.")

    free = ram - fixed
    if context is None:
        share = free - (expert_slots or all_experts) * record
        if expert_slots is None:
            share = max(share, min(free // 4, free - record))
        context = max(bisect.bisect_right(range(1, spec.max_positions + 1), share, key=kv), least_context)
    if expert_slots is None:
        expert_slots = min((free - kv(context)) // max(record, 1), all_experts)
    return Plan(context, expert_slots, CHUNK)


def scratch_per_token(spec: ModelSpec) -> int:
    """An upper estimate of the float32 activations that are alive at once, in the widest layer."""
    widest = 0
    for layer in spec.layers:
        attention = 5 * (layer.attention.heads + layer.attention.kv_heads) * layer.attention.head_dim
        routed = layer.moe.top_k * (4 * layer.moe.width + spec.hidden_size) if layer.moe else 0
        widest = max(widest, attention, 4 * layer.mlp_width + routed)
    return 4 * (widest + 6 * spec.hidden_size)
