"""Keeps float16 attention from overflowing, whatever the prompt.

Only q, k, v and attention's output are float16. The kernel holds scores and sums in float32, and its output is a
weighted mean of rows of v. So it is enough to bound q, k and v, and the weights alone do that: they are made from a
normed vector, whose length does not depend on the size of the residual stream.
"""

import math

import numpy as np

from laguna_lab.spec import AttentionSpec
from .source import ContainerTensors

LIMIT = 2**15  # half of float16's range, which leaves room for rounding


def divisors(tensors: ContainerTensors, spec: AttentionSpec) -> list[float]:
    """The powers of two that bring q, k and v within LIMIT. For ordinary weights, all are 1."""
    return [2 ** math.ceil(math.log2(max(bound / LIMIT, 1))) for bound in bounds(tensors, spec)]


def bounds(tensors: ContainerTensors, spec: AttentionSpec) -> list[float]:
    """No element of q, k or v can be larger than these. Before its gains, a normed vector of n is sqrt(n) long."""
    gains = tensors.vector("attention_norm")
    lengths = [np.linalg.norm(rows * gains, axis=1) for rows in tensors.matrix("attention.qkv").floats()]
    largest = np.concatenate(lengths) * math.sqrt(len(gains))  # of each row's product, by Cauchy-Schwarz
    if spec.bias:
        largest += np.abs(tensors.vector("attention.qkv.bias"))
    q, k, v = np.split(largest, np.cumsum([spec.heads, spec.kv_heads]) * spec.head_dim)
    if spec.qk_norm:
        q, k = (np.abs(g) * math.sqrt(len(g)) for g in map(tensors.vector, ("attention.q_norm", "attention.k_norm")))
    rope = math.sqrt(2) * max(spec.rope.attention_factor, 1)  # it may turn a pair's whole length into one element
    return [rope * float(q.max()), rope * float(k.max()), float(v.max())]
