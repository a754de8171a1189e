"""Prefill and decode speed."""

import sys
from typing import Any

import numpy as np
import psutil

from ..api import Model, Stats
from ..errors import ContextError, whole_number
from ..kernels.isa import ISA


def bench(model: Model, prompt_tokens: int, new_tokens: int, warm_up: bool = True) -> dict[str, Any]:
    """Feeds fixed random tokens, as llama-bench does: a model's own output can loop, and so flatter the cache."""
    total = whole_number("prompt-tokens", prompt_tokens, 1) + whole_number("new-tokens", new_tokens, 1)
    if total > model.context:
        raise ContextError(total, model.context)

    def run(seed: int) -> tuple[Stats, Stats]:
        tokens = np.random.default_rng(seed).integers(model.vocab_size, size=total).tolist()
        model.session.forget()
        start = model.stats
        model.session.prompt_logits(tokens[:prompt_tokens])
        prefilled = model.stats
        for length in range(prompt_tokens + 1, total + 1):
            model.session.next_logits(tokens[:length])
        return model.stats - start, model.stats - prefilled

    if warm_up:
        run(1)
    whole, decode = run(2)
    return {
        "model": model.name,
        "prompt_tokens": prompt_tokens,
        "new_tokens": new_tokens,
        "prefill_tok_s": whole.prefill_tok_s,
        "decode_tok_s": whole.decode_tok_s,
        "hit_rate": whole.hit_rate,
        "decode_hit_rate": decode.hit_rate,
        "hits": whole.hits,
        "misses": whole.misses,
        "bytes_read": whole.bytes_read,
        "stall_seconds": whole.stall_seconds,
        "peak_rss_bytes": peak_rss_bytes(),
        "expert_slots": model.expert_slots,
        "warmed_up": warm_up,
        "threads": model.threads,
        "instructions": ISA,
    }


def peak_rss_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # getrusage would count the peak of the process that started this one
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM:"))
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes, on macOS
