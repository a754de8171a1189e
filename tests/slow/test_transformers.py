import numpy as np
import pytest
import torch
import transformers

import laguna_lab
from laguna_lab.engine.sampling import Sampler, candidates
from laguna_lab.engine.settings import Settings
from .. import tiny
from .reference import load_reference, logits_of


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_tiny_models_match_at_every_position(checkpoint, container, name):
    expected = logits_of(load_reference(checkpoint(name)), tiny.PROMPT)
    with laguna_lab.load(container(name, "f32", "f32")) as model:
        assert tiny.error(model.logits(tiny.PROMPT), expected) < 1e-4
    assert tiny.error(tiny.reference_logits(name), expected[tiny.KEPT]) < 1e-5


@pytest.mark.parametrize("name", ["laguna-xs.2", "granite", "llama-3", "gemma2", "qwen3.5-moe", "glm"])
@pytest.mark.parametrize("original_format", [True, False])
def test_what_transformers_saves_converts(checkpoint, tmp_path, name, original_format):
    reference = load_reference(checkpoint(name))
    reference.save_pretrained(tmp_path / "saved", max_shard_size="200KB", save_original_format=original_format)
    with laguna_lab.load(laguna_lab.convert(tmp_path / "saved", tmp_path / "out", "f32", "f32")) as model:
        assert tiny.error(model.logits(tiny.PROMPT)[tiny.KEPT], tiny.reference_logits(name)) < 1e-4


_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3", {"attention_bias": True, "rope_scaling": _YARN}),
        ("gemma2", {"attention_bias": True, "attn_logit_softcapping": None, "final_logit_softcapping": None}),
        ("qwen3.5", {"rope_parameters": {**_YARN, "mrope_section": [1, 1, 1]}}),
        ("glm", {"rope_parameters": {**_YARN, "mscale": 0.7, "mscale_all_dim": 1.3}, "index_topk": 100}),
    ],
)
def test_settings_that_no_tiny_model_has(tmp_path, name, changes):
    source, ids = tiny.write_checkpoint(tmp_path / "source", tiny.CONFIGS[name] | changes), tiny.PROMPT[:100]
    with laguna_lab.load(laguna_lab.convert(source, tmp_path / "out", "f32", "f32")) as model:
        assert tiny.error(model.logits(ids), logits_of(load_reference(source), ids)) < 1e-4


def test_a_head_that_is_stored_is_used_though_the_config_ties_it(tmp_path):
    config = tiny.CONFIGS["llama"]
    tensors = tiny.random_tensors({**config, "tie_word_embeddings": False})
    source = tiny.write_checkpoint(tmp_path / "source", config, tensors)
    with laguna_lab.load(laguna_lab.convert(source, tmp_path / "out", "f32", "f32")) as model:
        assert tiny.error(model.logits(tiny.PROMPT), logits_of(load_reference(source), tiny.PROMPT)) < 1e-4


def test_sampling_filters_match():
    random = np.random.default_rng(0)
    for _ in range(200):
        logits, prompt = random.standard_normal(500, np.float32) * 3, random.integers(500, size=40).tolist()
        settings = Settings(
            temperature=random.uniform(0.3, 2),
            top_k=int(random.integers(1, 600)),
            top_p=random.uniform(0.1, 1),
            min_p=random.uniform(0, 0.1),
            repetition_penalty=random.uniform(0.8, 2),
        )
        steps = transformers.LogitsProcessorList(
            [
                transformers.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty),
                transformers.TemperatureLogitsWarper(settings.temperature),
                transformers.TopKLogitsWarper(settings.top_k),
                transformers.TopPLogitsWarper(settings.top_p),
                transformers.MinPLogitsWarper(settings.min_p),
            ]
        )
        expected = steps(torch.tensor([prompt]), torch.tensor(logits)[None]).softmax(-1)[0].numpy()
        ids, weights = candidates(Sampler(settings, prompt)._penalize(logits), settings)
        assert ids.tolist() == np.flatnonzero(expected).tolist()
        np.testing.assert_allclose(weights / weights.sum(), expected[ids], rtol=1e-4)
