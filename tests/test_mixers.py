"""What is particular to the delta net and to latent attention: their states, reuse, hooks, sizes and calibration."""

import logging
from dataclasses import replace

import numpy as np
import pytest

import laguna_lab
from laguna_lab import LagunaError, lab
from laguna_lab.calibration import stream
from laguna_lab.kernels.ops.delta_rule import MARGIN
from laguna_lab.model.hooks import activation_shapes
from laguna_lab.model.state import attended_bytes, kv_bytes, snapshot_bytes
from laguna_lab.spec import ModelSpec
from laguna_lab.weights.checkpoints.families import spec_from_config
from laguna_lab.weights.container.manifest import Manifest
from . import tiny
from .test_prefixes import text
from .tiny import PROMPT

BOTH = pytest.mark.parametrize("name", ["qwen3.5-moe", "glm"])


def test_a_delta_net_goes_back_a_little_by_itself_and_further_by_a_snapshot(container):
    with laguna_lab.load(container("qwen3.5-moe")) as model:
        decoder, expected = tiny.backend_of(model), model.logits(PROMPT)
        state = decoder.new_state()
        tiny.forward(decoder, PROMPT[:250] + [7] * MARGIN, state)
        assert not state.cut_back(249)
        assert state.cut_back(250)
        snapshot, twin = state.save(), state.copy(state.kv_capacity)
        np.testing.assert_array_equal(tiny.forward(decoder, PROMPT[250:251], state)[0], expected[250])
        assert not state.cut_back(250)  # plain decode leaves nothing behind
        state.restore(snapshot)
        for each in state, twin:
            np.testing.assert_array_equal(tiny.forward(decoder, PROMPT[250:], each, all_logits=True), expected[250:])
        assert state.cut_back(0)
        np.testing.assert_array_equal(tiny.forward(decoder, PROMPT[:9], state), expected[8:9])


@pytest.mark.parametrize(("name", "after_an_edit"), [("qwen3.5-moe", 400 - 300), ("glm", 400 - 380)])
def test_prefixes_are_reused_in_memory_and_after_a_restart(container, name, after_an_edit):
    def computed(model, prompt, answer=()):
        before = model.stats
        logits, *_ = model.forced_logits(prompt, answer)
        np.testing.assert_array_equal(logits, cold.logits(prompt)[-1])
        return (model.stats - before).prefill_tokens

    first, answer = text(0, 300), text(1, 20)
    second = first[:-4] + text(2, 204)  # the template drops the start of the reasoning, with which the prompt ended
    with laguna_lab.load(container(name)) as cold:
        with laguna_lab.load(container(name), prefix_cache="50MB") as model:
            assert [computed(model, first, answer), computed(model, first, answer)] == [300, 1]
            assert computed(model, first + answer + text(3, 180)) == 180
            assert computed(model, (first + answer + text(3, 60)) + text(4, 20)) == after_an_edit
            assert computed(model, second, answer) == 204
        with laguna_lab.load(container(name), prefix_cache="50MB") as model:
            assert computed(model, second + answer + text(5, 9)) == 9
            model.forget()
        with laguna_lab.load(container(name), prefix_cache="50MB") as model:
            assert computed(model, second[:-4] + text(6, 9)) == 9


@BOTH
@pytest.mark.parametrize("kv", ["f16", "int8"])
def test_the_plan_knows_a_states_size(container, name, kv):
    with laguna_lab.load(container(name, "f32", "f32"), kv=kv) as model:
        model.logits(PROMPT)
        state, spec = tiny.latest(model).state, model.spec
    sizes = [sum(array.nbytes for array in layer.arrays) for layer in state.layers]
    saved = sum(array.nbytes for arrays, _ in filter(None, state.save().layers) for array in arrays)
    assert saved == snapshot_bytes(spec, state.kv_capacity, kv)
    assert sum(sizes) + max(sizes) + saved == kv_bytes(spec, state.kv_capacity, kv)


def test_a_rounded_latent_stays_close(container):
    """In the first layer and before the indexer has a choice, where no near tie can flip."""

    def residual(kv):
        with laguna_lab.load(container("glm", "f32", "f32"), kv=kv) as model:
            return lab.activations(model, PROMPT[:27], "layers.0.residual")["layers.0.residual"]

    assert (
        0 < tiny.error(residual("f16"), residual("f32")) < 3e-4 < tiny.error(residual("int8"), residual("f32")) < 1e-2
    )


def test_only_the_latent_is_cached_and_only_the_indexer_reads_every_position():
    spec = replace(spec_from_config(tiny.CONFIGS["glm"]), mtp=None)
    latent, key = 64, 14  # 48 and the rope's 6, in whole vectors
    assert kv_bytes(spec, 640, "f16") == 640 * 2 * (4 * latent + 2 * key + (latent + key))
    assert attended_bytes(spec, "f16")(1000) == 2 * (4 * 27 * latent + 2 * 1000 * key)


@pytest.mark.parametrize(("name", "layer"), [("qwen3.5-moe", 1), ("glm", 1), ("gemma2", 0)])
def test_every_activation_of_a_mixer_can_be_changed(container, name, layer):
    with laguna_lab.load(container(name, "f32", "f32")) as model:
        expected, parts = model.logits(PROMPT[:60]), model.spec.layers[layer].attention.activations(1)
        for part in parts:
            with lab.hook(model, f"layers.{layer}.{part}", lambda x, _: x * np.linspace(0, 0.9, x.shape[-1])):
                assert np.abs(model.logits(PROMPT[:60]) - expected).max() > 1e-3, part
        if "attention_weights" in parts:  # not quite 1, so that what the hook was shown goes on
            with lab.hook(model, f"layers.{layer}.attention_weights", lambda x, _: x * np.float32(1 + 2**-23)):
                assert 0 < np.abs(model.logits(PROMPT[:60]) - expected).max() < 1e-4
        assert not any(each.startswith("layers.4.") for each in activation_shapes(model.spec, 1))  # MTP has none


def test_a_layer_without_an_indexer_attends_what_the_last_one_chose(container):
    with laguna_lab.load(container("glm")) as model:
        found = lab.activations(model, PROMPT[:300], "*.attention_weights")
        with (
            lab.hook(model, "layers.1.attention_weights", lambda x, _: x + 0.1),
            pytest.raises(LagunaError, match="sight"),
        ):
            model.logits(PROMPT[:60])
    seen = [found[f"layers.{layer}.attention_weights"].any(axis=1) for layer in range(4)]
    assert seen[0].sum(axis=1).tolist() == np.minimum(np.arange(1, 301), 27).tolist()
    assert [np.array_equal(seen[layer], seen[layer + 1]) for layer in range(3)] == [True, False, True]


@BOTH
def test_a_trace_replays_to_the_live_counts(container, name):
    with laguna_lab.load(container(name), expert_slots=12, profile=False) as model:
        list(model.generate(PROMPT[:20], max_tokens=9, stop_ids=[], mtp_tokens=2))  # MTP's experts are in the cache
        before = model.stats
        with lab.record(model) as recording:
            list(model.generate(PROMPT[20:50], max_tokens=30, stop_ids=[], speculate=True))
        live = model.stats - before
    assert lab.simulate(recording.trace, "due", prefetch=True).misses == live.misses > 0


@BOTH
def test_calibration_sees_what_the_finished_model_computes(checkpoint, name, tmp_path, monkeypatch, caplog):
    seen, real = [], stream.LayerInputs
    monkeypatch.setattr(stream, "LayerInputs", lambda x, chosen, w: (seen.append(chosen), real(x, chosen, w))[1])
    (path := tmp_path / "text.txt").write_text(words := "a stitch in time saves nine, " * 20, encoding="utf-8")
    with caplog.at_level(logging.ERROR):
        folder = laguna_lab.convert(checkpoint(name), tmp_path / "out", "int4", calibration_text=path)
    with laguna_lab.load(folder, kv="f32") as model:
        chosen = lab.activations(model, words.strip(), "layers.3.chosen")["layers.3.chosen"]
    np.testing.assert_array_equal(seen[-1][: len(chosen)], chosen)


@pytest.mark.parametrize("name", ["laguna-s", "qwen3", "qwen2", "gemma2", "glm"])
def test_a_spec_is_stored_whole(container, name):
    manifest = Manifest.read(container(name))
    assert ModelSpec.from_dict(manifest.spec.to_dict()) == manifest.spec == spec_from_config(tiny.CONFIGS[name])
