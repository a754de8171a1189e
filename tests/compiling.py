"""Shares the compiling of the common kernels among the workers of `pytest -n`. Each would otherwise compile them all."""

from laguna_lab.model.needs import decoder_kernels
from laguna_lab.weights.checkpoints.families import spec_from_config
from laguna_lab.weights.container.precision import Choice
from laguna_lab.weights.container.preview import bare_manifest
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
        variants |= dict.fromkeys(
            decoder_kernels(bare_manifest(name, spec_from_config(tiny.CONFIGS[name]), choice), kv)
        )
    for variant in list(variants)[worker::workers]:
        if not variant.is_compiled():
            variant.compile()
