"""Measures prefill and decode speed, and compares decode with the limit that disk and memory bandwidth set."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from laguna_lab.api import Model, machine
from laguna_lab.errors import ContextError, whole_number
from laguna_lab.experts.lookup import policy_name
from laguna_lab.stats import Stats
from .timelines import timeline


def feed(model: Model, tokens: list[int], prompt_tokens: int) -> tuple[Stats, Stats]:
    """The stats of a prefill with no prefix reuse, and of a teacher-forced decode of the rest of `tokens`."""
    model.forget()
    start, steps = model.stats, model.forced_logits(tokens[:prompt_tokens], tokens[prompt_tokens:])
    next(steps)
    prefilled = model.stats
    for _ in steps:
        pass
    return prefilled - start, model.stats - prefilled


def bench(
    model: Model,
    prompt_tokens: int,
    new_tokens: int,
    follow_up_tokens: int = 0,
    warm_up: bool = True,
    timeline_path: Path | None = None,
) -> dict[str, Any]:
    """Feeds fixed random tokens, as llama-bench does: a model's own output can loop, and so inflate the hit rate."""
    turn = whole_number("prompt-tokens", prompt_tokens, 1) + whole_number("new-tokens", new_tokens, 1)
    total = turn + whole_number("follow-up-tokens", follow_up_tokens, 0)
    if total > model.context:
        raise ContextError(total, model.context)
    other, tokens = (np.random.default_rng(seed).integers(model.vocab_size, size=total).tolist() for seed in (1, 2))

    # The warm-up is timed too, since it records the graphs, and a timed pass has graphs of its own.
    with timeline(model, timeline_path) if timeline_path else nullcontext() as timed:
        label = timed.label if timed else lambda name: None
        if warm_up:
            label("warm-up")
            model.cache.read_all_if_they_fit()
            feed(model, other[:turn], prompt_tokens)
        label("measured")
        start = model.stats
        prefill, decode = feed(model, tokens[:turn], prompt_tokens)
        answered, slots = model.stats, model.expert_slots
        if follow_up_tokens:
            label("follow-up")
            next(model.forced_logits(tokens))
        last = model.stats  # before the timeline is written
    whole, more, follow_up = answered - start, last - answered, {}
    if follow_up_tokens:
        follow_up = {
            "follow_up_tokens": more.prefill_tokens,
            "follow_up_seconds": more.prefill_seconds,
            "follow_up_bytes_read": more.bytes_read,
        }
    return {
        "model": model.name,
        "backend": model.backend,
        "synthetic": model.plan.manifest.synthetic,
        "prompt_tokens": prompt_tokens,
        "new_tokens": new_tokens,
        "prefill_tok_s": prefill.prefill_tok_s,
        "decode_tok_s": decode.decode_tok_s,
        "limit_tok_s": decode.limit_tok_s,
        "share_of_limit": decode.decode_tok_s / decode.limit_tok_s if decode.limit_tok_s else None,
        **follow_up,
        "hit_rate": whole.hit_rate,
        "decode_hit_rate": decode.hit_rate,
        "hits": whole.hits,
        "misses": whole.misses,
        "prefetch_hits": whole.prefetch_hits,
        "wasted_guesses": whole.wasted_guesses,
        "bytes_read": whole.bytes_read,
        "prefill_bytes_read": prefill.bytes_read,
        "bytes_per_token": decode.bytes_per_token,
        "stall_seconds": whole.stall_seconds,
        "decode_stall_seconds": decode.stall_seconds,
        "disk_bytes_s": decode.speeds().disk,
        "memory_bytes_s": decode.speeds().memory,
        "peak_rss_bytes": model.stats.peak_rss_bytes,
        "ram_bytes": model.plan.ram,
        "expert_slots": slots,
        "route_bias": model.cache.route_bias,
        **model.fast_parts,
        "hooks": model.probes.hook_names,
        "direct_io": model.direct_io,
        "warmed_up": warm_up,
        "threads": model.threads,
        "instructions": model.instructions,
        "threading_layer": "own",
        "machine": machine(),
        "gpus": model.gpus,
        "formats": ", ".join(sorted(model.plan.manifest.formats)),
        "kv": model.plan.kv,
        "policy": policy_name(model.cache.policy),
        "prefetch": model.cache.predictor is not None,
    }


def summary(result: dict[str, Any]) -> str:
    """What `bench` returned, in three lines."""
    share = result["share_of_limit"]
    limit = f", which is {share:.0%} of the limit of {result['limit_tok_s']:.1f}" if share else ""
    fast = "".join(f", fast {part}" for part in ("weights", "routing") if result[f"fast_{part}"])
    hooks = "".join(f", hook {name}" for name in result["hooks"])
    gpus = f", {result['backend']} on {' and '.join(result['gpus'])}" if result["gpus"] else ""
    return (
        f"{result['machine']}\n"
        f"{result['model']}{' (synthetic)' * result['synthetic']} in {result['ram_bytes'] / 1e9:.1f} GB, "
        f"with threads={result['threads']}{fast}{hooks}{gpus}\n"
        f"Prefill {result['prefill_tok_s']:.1f} tokens/s; decode {result['decode_tok_s']:.1f}{limit}\n"
    )
