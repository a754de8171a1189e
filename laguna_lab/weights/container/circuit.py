"""The circuit that makes a synthetic model's routing drift with a topic. It uses these parts of the residual stream:

    CONSTANT  ones. Queries and keys come from these alone, so that the mixers' memory fades with distance
    TOKEN     random for each token
    SOURCE    random for each token too. A mixer's first head averages it over the recent tokens, into:
    TOPIC     written by layer 0, so it drifts slowly
    OWN       the same, written by each later layer for its own router. Lookahead cannot see it yet

A router's logit is a random mix of these, fitted to the statistics that are reported for Laguna.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from laguna_lab.spec import AttentionSpec, DeltaNetSpec, LatentSpec, ModelSpec, MoeSpec

CONSTANT, TOKEN, SOURCE, TOPIC = slice(0, 32), slice(32, 160), slice(160, 288), slice(288, 416)
AVERAGED = SOURCE.stop - SOURCE.start  # a head's values must be at least this wide
FADE = 2.0  # attention falls with about this power of the distance
SPAN = 7.0  # the distance, in tokens, from which it falls
DECAY, WRITE = 0.98, 0.07  # what a delta net keeps at each token, and the share that it then overwrites
SILU_MEAN, SILU_SPREAD = 0.207, 0.560  # of silu(x), for a standard normal x

Blocks = Iterator[tuple[int, int, np.ndarray]]  # (first row, first column, block), in whole tiles
Direction = np.ndarray | float


class Logits(NamedTuple):
    """The distribution of a router's logits."""

    shares: tuple[
        float, ...
    ]  # of their variance: from CONSTANT, which makes some experts popular, TOKEN, TOPIC and OWN
    mean: float = 0.0  # far below 0, a sigmoid is steep in relative terms, so the best picks get most of the weight
    spread: float = 1.0


LAGUNA_S, LAGUNA_XS = Logits((0.045, 0.275, 0.585, 0.095), -5.35, 1.95), Logits((0.17, 0.30, 0.43, 0.10))


def planted_blocks(spec: ModelSpec, layer: int, part: str, random: np.random.Generator) -> Blocks:
    """The blocks to plant in one matrix."""
    mixer, own = spec.stored_layers[layer].attention, _own(layer)
    if part == "embedding":
        yield 0, CONSTANT.start, np.ones((spec.vocab_size, CONSTANT.stop))
        yield 0, TOKEN.start, random.standard_normal((spec.vocab_size, SOURCE.stop - TOKEN.start), np.float32)
    elif part == "router":
        yield from _router_blocks(spec.moe_layers[layer], own, random)
    elif part == "mtp.join":  # the next token's embedding, and all that the layers wrote for this one
        yield 0, 0, np.eye(TOPIC.start)
        yield TOPIC.start, spec.hidden_size + TOPIC.start, np.eye(own.start - TOPIC.start)
    elif isinstance(mixer, AttentionSpec):
        yield from _attention_blocks(mixer, part, own, random)
    elif isinstance(mixer, DeltaNetSpec):
        yield from _delta_net_blocks(mixer, part, own, random)
    else:
        yield from _latent_blocks(mixer, part, own, random)


def planted_vector(spec: ModelSpec, layer: int, part: str) -> Direction:
    """The values of one vector, or a scalar that fills it."""
    mixer, own = spec.stored_layers[layer].attention, _own(layer)
    written = {"attention_norm": own.start, "mlp_norm": own.stop}
    written |= {"mtp.embedding_norm": TOPIC.start, "mtp.hidden_norm": own.start}
    if part in written:  # undo the norm: all that has been written so far has a variance of 1
        return math.sqrt(written[part] / spec.hidden_size)
    vectors: dict[str, Direction]
    if isinstance(mixer, AttentionSpec):
        query = np.pad(np.tile(_pair_lengths(mixer), 2), (0, mixer.head_dim - mixer.rope.dims // 2 * 2))
        vectors = {"q_norm": query, "k_norm": query}
    elif isinstance(mixer, DeltaNetSpec):
        latest_only = np.eye(mixer.taps)[-1].repeat(mixer.channels)
        vectors = {"conv": latest_only, "log_decay": math.log(DECAY) / math.log(2)}  # times softplus(0)
    else:
        vectors = {"kv_norm": math.sqrt(AVERAGED / mixer.kv_rank)}
        if mixer.indexer:  # the indexer's key mimics attention's, so it chooses the most attended tokens
            key = np.pad(_pair_lengths(mixer).repeat(2), (0, mixer.indexer.head_dim - mixer.rope.dims))
            vectors |= {"indexer.k_norm": 0.1, "indexer.k_norm.bias": key}
    return vectors.get(part.removeprefix("attention."), 0.0 if part.endswith("bias") else 1.0)


def _own(layer: int) -> slice:
    return slice(TOPIC.stop + 32 * (layer - 1), TOPIC.stop + 32 * layer) if layer else TOPIC


def _router_blocks(moe: MoeSpec, own: slice, random: np.random.Generator) -> Blocks:
    logits = LAGUNA_S if (moe.top_k, moe.experts) == (10, 256) else LAGUNA_XS
    shares: defaultdict[tuple[int, int], float] = defaultdict(float)  # layer 0's OWN is the TOPIC
    for share, columns in zip(logits.shares, (CONSTANT, TOKEN, TOPIC, own), strict=True):
        shares[columns.start, columns.stop] += share
    for (start, stop), share in shares.items():
        rows = random.standard_normal((moe.experts, stop - start))
        rows = rows * math.sqrt(share) * logits.spread / np.linalg.norm(rows, axis=1, keepdims=True)
        yield 0, start, rows + _constants(np.array([logits.mean])) if start == CONSTANT.start else rows


def _attention_blocks(mixer: AttentionSpec, part: str, own: slice, random: np.random.Generator) -> Blocks:
    """The q/k norm's weights shape the query and the key."""
    if part == "attention.qkv":
        for row in (0, mixer.heads * mixer.head_dim):
            yield row, CONSTANT.start, _constants(np.ones(mixer.head_dim))
        yield (mixer.heads + mixer.kv_heads) * mixer.head_dim, SOURCE.start, _rotation(random)
    elif part == "attention.out":
        gate_at_0 = {"softplus": math.log(2), "sigmoid": 0.5}[mixer.gate_function] if mixer.gate else 1
        yield own.start, 0, _undo_averaging(mixer, own) / gate_at_0


def _latent_blocks(mixer: LatentSpec, part: str, own: slice, random: np.random.Generator) -> Blocks:
    """The query's latent is all ones, and the cached latent starts with what is averaged."""
    # No norm fixes the key's length, so the scores' noise grows with their size. The slowest rope pair hardly rotates,
    # so it is used to subtract the other pairs' sum at distance 0. That keeps the highest scores near 0.
    lengths = _pair_lengths(mixer)[:-1]
    query, key = (_constants(np.append(lengths, sign * np.linalg.norm(lengths)).repeat(2)) for sign in (1, -1))
    if part == "attention.q_down":
        yield 0, CONSTANT.start, _constants(np.ones(mixer.q_rank))
    elif part == "attention.q_up":
        yield mixer.plain_dim, 0, query
    elif part == "attention.kv_down":
        yield 0, SOURCE.start, _rotation(random)
        yield mixer.kv_rank, CONSTANT.start, key
    elif part == "attention.v_up":
        yield 0, 0, np.eye(AVERAGED)
    elif part == "attention.out":
        yield own.start, 0, _undo_averaging(mixer, own)
    elif part == "attention.indexer.q":
        yield 0, 0, query
    elif part == "attention.indexer.head_weights":
        yield 0, CONSTANT.start, _constants(np.ones(1))


def _delta_net_blocks(mixer: DeltaNetSpec, part: str, own: slice, random: np.random.Generator) -> Blocks:
    """With one key for every token, the delta rule is a moving average: m = DECAY (1 - WRITE) m + WRITE v."""
    keys = mixer.key_heads * mixer.key_dim
    if part == "attention.qkv":
        for row in (0, keys):
            yield row, CONSTANT.start, _constants(np.ones(mixer.key_dim))
        yield 2 * keys, SOURCE.start, _rotation(random)
    elif part == "attention.rates":
        yield 0, CONSTANT.start, _constants(np.repeat([0, math.log(WRITE / (1 - WRITE))], mixer.value_heads))
    elif part == "attention.gate":
        yield 0, CONSTANT.start, _constants(np.ones(mixer.value_dim))
    elif part == "attention.out":
        # The values have passed SiLU, so they have a mean, which rows that sum to 0 take out again.
        rows, kept = _rotation(random)[: own.stop - own.start], DECAY * (1 - WRITE)
        spread = SILU_SPREAD * math.sqrt((1 - kept) / (1 + kept))  # of the average
        normed = spread / math.hypot(spread, SILU_MEAN) * math.sqrt(mixer.value_dim / AVERAGED)
        yield own.start, 0, (rows - rows.mean(axis=1, keepdims=True)) / normed * (1 + 1 / math.e)  # over silu(1)


def _constants(values: np.ndarray) -> np.ndarray:
    """The block [len(values), 32] that turns the 32 ones of CONSTANT into these values."""
    return np.repeat(values[:, None] / CONSTANT.stop, CONSTANT.stop, axis=1)


def _rotation(random: np.random.Generator) -> np.ndarray:
    return np.linalg.qr(random.standard_normal((AVERAGED, AVERAGED)))[0]


def _pair_strengths(mixer: AttentionSpec | LatentSpec) -> tuple[np.ndarray, np.ndarray]:
    """Each rope pair's frequency, and its weight in a score. Evenly spread, they add up to -FADE * log(distance)."""
    pairs, theta = mixer.rope.dims // 2, mixer.rope.theta
    frequencies = theta ** -(np.arange(pairs) / pairs)
    return frequencies, np.where(frequencies * SPAN <= 1, FADE * math.log(theta) / pairs, 0)


def _pair_lengths(mixer: AttentionSpec | LatentSpec) -> np.ndarray:
    """[pairs]: the value for both dimensions of each rope pair, in query and key, that gives the pair its weight."""
    return np.sqrt(_pair_strengths(mixer)[1] / 2 / mixer.scale) / mixer.rope.attention_factor


def _undo_averaging(mixer: AttentionSpec | LatentSpec, own: slice) -> np.ndarray:
    """The block that copies the first head's output at a variance of 1."""
    frequencies, strengths = _pair_strengths(mixer)
    weights = np.exp((np.cos(np.arange(512)[:, None] * frequencies) * strengths).sum(axis=1))
    return np.eye(own.stop - own.start) / np.linalg.norm(weights / weights.sum())
