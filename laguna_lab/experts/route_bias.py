"""Lossy routing: how much the routers prefer experts that need no read. model/router.py applies it."""

from typing import NamedTuple


class RouteBias(NamedTuple):
    """Each is a bonus for the logit of a cached expert, as a share of the range of that token's router logits."""

    decode: float = 0.0
    follow_up: float = 0.0  # in a short prompt that continues a cached prefix

    def __bool__(self) -> bool:
        return any(self)


FOLLOW_UP_TOKENS = 128  # a longer prompt takes more time to compute than to read its experts
FAST_BIAS = RouteBias(decode=0.12, follow_up=0.2)  # docs/fast.md has the measurements that chose it
