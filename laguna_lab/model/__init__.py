"""The decoder: one for every family, driven by a ModelSpec. Start reading at decoder.py, then layer.py.

Shapes: T tokens (the rows of a batch), D hidden size, H query heads, G key-value heads, d head size, F an MLP's width,
E experts, K experts per token, V vocabulary.

Activations are float32 throughout: Laguna's residual stream reaches 1e6.
"""
