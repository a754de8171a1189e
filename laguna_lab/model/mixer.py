"""The Mixer seam: a layer's way of seeing earlier tokens."""

from typing import Any, Protocol

import numpy as np

from laguna_lab.spec import AttentionSpec, DeltaNetSpec, LatentSpec
from .attention import Attention
from .delta_net import DeltaNet
from .inputs import Inputs
from .latent_attention import LatentAttention

# The class for each kind of spec. Its `State` is the subclass of MixerState in which it keeps a sequence.
MIXERS: dict[type, Any] = {AttentionSpec: Attention, DeltaNetSpec: DeltaNet, LatentSpec: LatentAttention}


class Mixer(Protocol):
    """The half of a layer in which tokens meet. Everything else treats each row alone."""

    def __call__(self, x: np.ndarray, inputs: Inputs) -> np.ndarray:
        """[T, D] -> [T, D]. Each span's rows see that span's state, and are added to it."""
