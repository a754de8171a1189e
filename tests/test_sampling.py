import math

import numpy as np
import pytest

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.engine.sampling import Sampler, candidates
from laguna_lab.engine.settings import Settings, read_defaults
from . import tiny
from .editing import rehash

LOGITS = np.log(np.float32([0.15, 0.5, 0.05, 0.3]))


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [0, 1, 2, 3]),
        ({"top_k": 2}, [1, 3]),
        ({"top_k": 99}, [0, 1, 2, 3]),
        ({"top_p": 0.79}, [1, 3]),
        ({"top_p": 0.81}, [0, 1, 3]),
        ({"top_p": 0}, [1]),
        ({"top_k": 2, "top_p": 0.6}, [1]),  # of what top-k left
        ({"min_p": 0.2}, [0, 1, 3]),
        ({"min_p": 1}, [1]),
        ({"min_p": 0.2, "temperature": 0.5}, [1, 3]),  # after the temperature
    ],
)
def test_filters(options, kept):
    assert candidates(LOGITS, Settings(**{"temperature": 1, **options}))[0].tolist() == kept


def test_draws_follow_the_distribution():
    sample = Sampler(Settings(temperature=2, seed=1), [])
    shares = np.bincount([sample(LOGITS) for _ in range(10_000)]) / 10_000
    np.testing.assert_allclose(shares, np.exp(LOGITS / 2) / np.exp(LOGITS / 2).sum(), atol=0.015)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [0, 1e-320])
def test_no_temperature_is_greedy(temperature):
    assert {Sampler(Settings(temperature=temperature, top_k=3, seed=seed), [])(LOGITS) for seed in range(30)} == {1}


@pytest.mark.parametrize(
    ("options", "logits", "tokens"),
    [
        ({"presence_penalty": 1.5}, [4, 3, 0], [0, 1, 0, 0, 0]),  # the prompt's token is not held against it
        ({"frequency_penalty": 0.6}, [4, 3, 0], [0, 0, 1, 0, 1]),
        ({"repetition_penalty": 2}, [4, 3, 0], [1, 0, 0, 0, 0]),  # here it is
        ({"repetition_penalty": 2}, [-2, -3, -9], [1, 0, 0, 0, 0]),
    ],
)
def test_penalties(options, logits, tokens):
    sample, logits = Sampler(Settings(**options), [0]), np.float32(logits)
    assert [sample(logits) for _ in tokens] == tokens


def test_a_seed_repeats_and_its_draws_go_by_position(model):
    def run(prompt, count, seed):
        return [token.id for token in model.generate(prompt, max_tokens=count, temperature=1, seed=seed, stop_ids=[])]

    first = run([1, 2], 20, 7)
    assert first == run([1, 2], 20, 7) != run([1, 2], 20, 8)
    assert run([1, 2, *first[:8]], 12, 7) == first[8:]
    assert run([1, 2], 20, None) != run([1, 2], 20, None)


NUMBERS = ["temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"]


@pytest.mark.parametrize("name", [*NUMBERS, "seed", "max_tokens"])
def test_a_bad_number_is_refused_at_the_call(model, name):
    for value in (math.nan, -3 if name in ("presence_penalty", "frequency_penalty") else -1, math.inf, "1", True):
        with pytest.raises(LagunaError, match=name):
            model.generate([1], **{name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_p": 1.1}, "top_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"stop": [""]}, "stop"),
        ({"stop": "\ud800"}, "surrogate"),
        ({"stop_ids": [tiny.VOCAB]}, "stop id"),
        ({"temprature": 1}, "Unknown option temprature"),
    ],
)
def test_other_bad_options(model, options, message):
    with pytest.raises(LagunaError, match=message):
        model.generate([1], **options)


@pytest.mark.parametrize(
    ("config", "temperature"),
    [({}, 0), ({"do_sample": True}, 1), ({"temperature": 0.6}, 0.6), ({"do_sample": False, "temperature": 0.6}, 0)],
)
def test_the_default_temperature(tmp_path, config, temperature):
    tiny.write_json(tmp_path / "generation_config.json", config)
    tiny.write_json(tmp_path / "config.json", {"eos_token_id": 0})
    assert read_defaults(tmp_path, 10)[0] == Settings(temperature=temperature, stop_ids=frozenset([0]))


@pytest.mark.parametrize(
    ("generation", "config", "stop_ids"),
    [
        (None, {"text_config": {"eos_token_id": 3}}, {3}),
        ({"temperature": 1}, {"eos_token_id": None, "text_config": {"eos_token_id": [3, 4]}}, {3, 4}),
        (None, {"eos_token_id": 0, "text_config": {"eos_token_id": 3}}, {0}),
        ({"eos_token_id": 5}, {"text_config": {"eos_token_id": 3}}, {5}),
        (None, {"text_config": "junk"}, set()),
    ],
)
def test_stop_ids_may_be_under_text_config(tmp_path, generation, config, stop_ids):
    tiny.write_json(tmp_path / "config.json", config)
    if generation:
        tiny.write_json(tmp_path / "generation_config.json", generation)
    assert read_defaults(tmp_path, 10)[0].stop_ids == stop_ids


def test_lagunas_published_defaults(published):
    expected = Settings(temperature=1, top_k=20, stop_ids=frozenset([2, 24]))
    assert read_defaults(published / "Laguna-S-2.1", 100_352) == (expected, {"enable_thinking": True})


def test_unset_options_are_the_models_own(own_container, model):
    config = {"do_sample": True, "top_k": 5, "max_new_tokens": 12, "eos_token_id": [tiny.BOS, tiny.END]}
    tiny.write_json(own_container / "generation_config.json", config)
    rehash(own_container)
    with laguna_lab.load(own_container) as sampling:
        sampled, greedy = list(sampling.generate([1], seed=3)), list(sampling.generate([1], temperature=0))
    assert sampled == list(model.generate([1], seed=3, temperature=1, top_k=5, max_tokens=12))
    assert greedy == list(model.generate([1], max_tokens=12)) != sampled


@pytest.mark.parametrize("spread", [0, 0.01, 1, 5, 300])
@pytest.mark.parametrize("top_p", [0, 0.3, 0.95, 0.99999])
def test_top_p_keeps_what_a_full_sort_would(spread, top_p):
    logits = np.random.default_rng(0).standard_normal(5000, np.float32) * spread
    weights = np.exp(logits.astype(np.float64) - logits.max())
    descending = np.sort(weights)[::-1]
    last = descending[np.argmax(descending.cumsum() >= top_p * weights.sum())]
    ids, _ = candidates(logits, Settings(temperature=1, top_k=0, top_p=top_p))
    np.testing.assert_array_equal(ids, np.flatnonzero(weights >= last))
