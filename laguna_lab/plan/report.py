"""The figures of `laguna-lab plan`, for a container or from a config alone."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..checkpoints.gguf.header import is_gguf
from ..checkpoints.safetensors_folder import read_shape
from ..checkpoints.shapes import SHAPES, shape_spec
from ..errors import LagunaError, reading, real_number, whole_number
from ..kernels.jit import thread_count
from ..kernels.tiles import round_up
from ..store.container import Container
from ..store.library import container_for, locate, models_folder
from ..store.manifest import PAGE, Manifest, data_bytes, is_container
from ..store.precision import AS_FOUND, Choice, choose_precision
from ..store.sources import open_source
from ..system.available import available_memory
from ..system.files import free_disk_bytes
from . import speeds
from .budget import RUNTIME_BYTES, Plan, Shares
from .choices import GRANITE_KL, compare_choices
from .forecast import Forecast

HIT_RATES = 0.0, 0.25, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0


def find_model(name: str, choice: Choice = AS_FOUND, drives: Sequence[Path] = ()) -> tuple[Manifest, Container | None]:
    """A container's manifest; or the one that converting would give, for which no weights are fetched."""
    parts, path = None, Path(os.path.expanduser(name))
    with reading(name):
        is_shape = name.lower() in SHAPES and not path.exists()
        if path.is_file() and not is_gguf(path):
            spec = read_shape(path)
        elif is_container(folder := container_for(found := locate(name))) and choice == AS_FOUND:
            container = Container(folder, drives)
            return container.manifest, container
        elif folder == found:
            raise LagunaError(f"{folder} is a container, whose precision is fixed. Leave out --experts and the like.")
        elif is_shape:
            spec = shape_spec(name)
        elif isinstance(found, Path) and found.is_dir() and not any(found.glob("*.safetensors")):
            spec = read_shape(found / "config.json")
        else:
            with tempfile.TemporaryDirectory() as work:
                checkpoint = open_source(found, Path(work)).checkpoint
            spec, parts = checkpoint.spec, checkpoint.parts
    return Manifest(spec, choose_precision(spec, choice, parts), {"name": name}, {}), None


def plan_report(
    plan: Plan,
    container: Container | None,
    *,
    threads: int | None = None,
    prompt_tokens: int | None = None,
    follow_up_tokens: int = 64,
    disk_speed: float | None = None,
    folder: Path | None = None,
) -> dict[str, Any]:
    """`folder` is where the model would be kept, if it is not yet a container. `disk_speed` is in GB/s."""
    manifest, threads = plan.manifest, thread_count(threads)
    follow_up = min(whole_number("follow-up-tokens", follow_up_tokens, 1), plan.context)
    prompt = whole_number(
        "prompt-tokens", min(2048, plan.context) if prompt_tokens is None else prompt_tokens, 1, plan.context
    )
    folder = container.folder if container else (folder or models_folder()).absolute()
    folder = next(each for each in (folder, *folder.parents) if os.path.isdir(each))

    if disk_speed is not None:
        disk = 1e9 * real_number("disk-speed, in GB/s,", disk_speed, 0.001, 1e4)
    elif container and manifest.records:
        disk = speeds.disk_speed(container)
    else:
        disk = speeds.folder_speed(folder, round_up(plan.slot_bytes, PAGE) or 1 << 20)
    memory = speeds.memory_speed(speeds.filled_memory(min(1 << 29, available_memory() // 4 + 4096)), threads)
    products = {name: speeds.product_speed(name, threads) for name in manifest.formats}
    one_token = {name: speeds.one_token_speed(name, threads) for name in manifest.formats.union(*GRANITE_KL)}
    forecast = Forecast(plan, disk, memory, products, speeds.attention_speed(plan.kv, threads), one_token)

    def at(tokens: int) -> dict[str, int]:
        slots = plan.slots(tokens)
        return {
            "tokens": tokens,
            "kv_bytes": plan.kv_bytes(tokens),
            "expert_slots": slots,
            "cache_bytes": slots * plan.slot_bytes,
        }

    return {
        "model": manifest.name,
        "synthetic": manifest.synthetic,
        "on_disk": container is not None,
        "disk_bytes": sum(map(data_bytes, manifest.entries().values())),
        "disk_free_bytes": free_disk_bytes(folder),
        "ram_bytes": plan.ram,
        "runtime_bytes": RUNTIME_BYTES,
        "dense_bytes": manifest.dense_bytes,
        "scratch_bytes": plan.scratch_bytes,
        "experts": sum(moe.experts for moe in manifest.spec.moe_layers.values()),
        "expert_bytes": plan.slot_bytes,
        "kv": plan.kv,
        "context": plan.context,
        "chunk": plan.chunk,
        "chunk_bytes": plan.chunk_bytes(min(plan.chunk, plan.context)),
        "growth": [at(tokens) for tokens in sorted({min(256, plan.context), prompt, plan.context})],
        "memory": {name: shares._asdict() for name, shares in _moments(plan, prompt).items()},
        "threads": threads,
        "disk_bytes_s": disk,
        "memory_bytes_s": memory,
        "prompt_tokens": prompt,
        "follow_up_tokens": follow_up,
        "decode": [
            dict(zip(("hit_rate", "tok_s", "limit_tok_s"), (rate, *forecast.decode_tok_s(rate, prompt)), strict=True))
            for rate in (HIT_RATES if manifest.records else [1.0])
        ],
        "choices": list(compare_choices(forecast, prompt)),
        "load_seconds": manifest.dense_bytes / disk,
        "first_answer_seconds": forecast.prefill_seconds(0, prompt, warm=False),
        "follow_up_seconds": forecast.prefill_seconds(min(prompt, plan.context - follow_up), follow_up, warm=True),
    }


def _moments(plan: Plan, tokens: int) -> dict[str, Shares]:
    """Who has `ram` when one request of so many tokens decodes; when it is prefilled; and at the busiest.

    That is with up to four such requests in a prefill, and the rest of the KV cache's share kept for reuse.
    """
    several = [tokens] * 4
    while len(several) > 1 and plan.spare_kv_bytes(several) < 0:
        several.pop()
    return {
        "decode": plan.shares([tokens]),
        "prefill": plan.shares([tokens], min(plan.chunk, tokens)),
        "busiest": plan.shares(several, min(plan.chunk, sum(several)), plan.spare_kv_bytes(several)),
    }
