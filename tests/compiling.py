"""Shares the compiling of the common kernels among the workers of `pytest -n`. Otherwise each compiles them all."""

from laguna_lab.model.needs import decoder_kernels
from laguna_lab.weights.checkpoints.families import spec_from_config
from laguna_lab.weights.container.manifest import Manifest
from laguna_lab.weights.container.precision import Choice, choose_precision
from . import tiny

MODELS = (
    ("laguna-s", "f16"),
    ("granite", "f32"),
    ("gemma2", "int8"),
    ("qwen3.5-moe", "f16"),
    ("glm", "f16"),
    ("glm", "f32"),
)


def compile_a_share(worker, workers):
    variants = {}
    for name, kv in MODELS:
        choice = Choice("f32", "f32") if kv == "f32" else Choice("int4", "int8")
        spec = spec_from_config(tiny.CONFIGS[name])
        variants |= dict.fromkeys(decoder_kernels(Manifest(spec, choose_precision(spec, choice), {}, {}), kv))
    for variant in list(variants)[worker::workers]:
        if not variant.is_compiled():
            variant.compile()
