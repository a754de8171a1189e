"""One of the engine's mixers on its own, for the kinds of layer that nano lacks."""

import numpy as np

from laguna_lab.kernels.formats.quantize import quantize
from laguna_lab.kernels.formats.tiles import Layout
from laguna_lab.kernels.jit import using_threads
from laguna_lab.model.batch import Batch, Phase, Span
from laguna_lab.model.inputs import Inputs
from laguna_lab.model.mixer import MIXERS
from laguna_lab.model.state import SequenceState
from laguna_lab.model.weights import Weights
from laguna_lab.probes import Probes
from laguna_lab.spec import MixerSpec


class RandomMixer:
    """A spec's mixer, with random float32 weights. `weights` has them by name; a matrix is [out, in]."""

    def __init__(self, spec: MixerSpec, hidden: int) -> None:
        random = np.random.default_rng(0)
        self.weights = {name: _draw(name, shape, random).astype(np.float32) for name, shape in spec.shapes(hidden)}
        layouts = {name: Layout(w.shape[0], w.shape[1], "f32") for name, w in self.weights.items() if w.ndim == 2}
        arrays = self.weights | {name: quantize(self.weights[name], "f32") for name in layouts}
        self._mixer = MIXERS[type(spec)](0, spec, Weights(arrays, layouts), 1e-6)
        self._spec = spec

    def __call__(self, x: np.ndarray, chunk: int = 64) -> np.ndarray:  # [T, D] -> [T, D]
        """Pass a new sequence through it, `chunk` tokens at a time."""
        state, outputs = SequenceState([self._mixer.State(self._spec, len(x), "f32")]), []
        state.resize(len(x))
        with using_threads(1):
            for start in range(0, len(x), chunk):
                rows = x[start : start + chunk].astype(np.float32)
                batch = Batch([Span(state, start, [0] * len(rows), Phase.PREFILL, outputs=0)])
                outputs.append(self._mixer(rows, Inputs(batch, Probes()).prepare(batch, layers=[0])))
        return np.concatenate(outputs)


def _draw(name: str, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if name == "log_decay":
        return -random.uniform(0.01, 0.5, shape)
    return (
        random.normal(0, shape[1] ** -0.5, shape)
        if len(shape) == 2
        else random.normal(name.endswith("norm"), 0.3, shape)
    )
