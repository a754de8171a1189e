"""Turns the options `policy` and `prefetch` into a policy class and a predictor class."""

import functools
import reprlib

import numpy as np

from laguna_lab.errors import LagunaError, real_number
from laguna_lab.system.user_code import is_in_a_file, load_from_file
from .neighbours import Neighbours
from .policies import FIFO, LFRU, LFU, LRU, S3FIFO, Due, LayerLRU, Random, RoutingEMA
from .policy import NewPolicy, Policy
from .prefetch import Lookahead, NewPredictor, PausingLookahead

POLICIES: dict[str, NewPolicy] = {
    "lru": LRU,
    "lru-layer": LayerLRU,
    "lfu": LFU,
    "lfru": LFRU,
    "ema": RoutingEMA,
    "due": Due,
    "knn": Neighbours,
    "fifo": FIFO,
    "random": Random,
    "s3-fifo": S3FIFO,
}
DEFAULT_POLICY = "due"


def find_policy(policy: object) -> NewPolicy:
    """A name, `file.py:Class`, or a subclass of Policy, perhaps with some arguments bound by functools.partial."""
    if isinstance(policy, str):
        if policy.lower() in POLICIES:
            return POLICIES[policy.lower()]
        if not is_in_a_file(policy):
            raise LagunaError(
                f"Unknown cache policy {reprlib.repr(policy)}; supported: {', '.join(POLICIES)}, or file.py:Class."
            )
        policy = load_from_file(policy)
    kind = policy.func if isinstance(policy, functools.partial) else policy
    if not (isinstance(kind, type) and issubclass(kind, Policy) and callable(policy)):
        raise LagunaError(
            f"A cache policy is a name or a subclass of laguna_lab.lab.Policy, not {reprlib.repr(policy)}."
        )
    return policy


def policy_name(policy: object) -> str:
    if isinstance(policy, functools.partial):
        return f"{policy_name(policy.func)}({', '.join(f'{k}={reprlib.repr(v)}' for k, v in policy.keywords.items())})"
    built_in = (name for name, kind in POLICIES.items() if kind is policy)
    return normal_name(policy) if isinstance(policy, str) else next(built_in, getattr(policy, "__name__", "policy"))


def normal_name(name: str) -> str:
    """A policy's or a predictor's name in lower case. A path or a class in it keeps its case."""
    word, colon, rest = name.partition(":")
    return word.lower() + colon + rest if not colon or word.lower() in ("static", "learned") else name


def find_predictor(prefetch: object) -> NewPredictor | None:
    """True, False or "always"; a confidence limit; or a subclass of Lookahead, perhaps with arguments bound."""
    if isinstance(prefetch, bool | np.bool_):
        return PausingLookahead if prefetch else None
    if isinstance(prefetch, str) and prefetch.lower() == "always":
        return Lookahead
    kind = prefetch.func if isinstance(prefetch, functools.partial) else prefetch
    if isinstance(kind, type) and issubclass(kind, Lookahead) and callable(prefetch):
        return prefetch
    confidence = real_number('prefetch, if not True, False, "always" or a predictor,', prefetch, 0.01, 0.99)
    return functools.partial(Lookahead, confidence=confidence)
