"""Qwen, Gemma and GLM from safetensors: their configs, their rearranged tensors, their MTP layers and vision towers."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.weights.checkpoints.families import spec_from_config
from laguna_lab.weights.checkpoints.safetensors_folder import INDEX, open_folder
from laguna_lab.weights.checkpoints.tensors import read_rows
from laguna_lab.weights.container import jobs
from . import tiny
from .test_convert import manifest_of, weights_of
from .test_hub import hub  # noqa: F401
from .test_quantized import fp8, guppy

GLM, QWEN = tiny.CONFIGS["glm"], tiny.CONFIGS["qwen3.5-moe"]


def changed(name, **changes):
    config = tiny.config_of(name)
    config.get("text_config", config).update(changes)
    return config


def in_f32(folder, config, tensors=None):
    return laguna_lab.convert(tiny.write_checkpoint(folder / "source", config, tensors), folder / "f32", "f32", "f32")


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen2", "hidden_act", "gelu"),
        ("qwen2", "partial_rotary_factor", 0.5),
        ("qwen3", "is_causal", False),
        ("qwen3", "layer_types", ["sliding_attention"] * 3),  # with no use_sliding_window
        ("gemma2", "hidden_activation", "gelu"),
        ("gemma2", "use_bidirectional_attention", True),
        ("gemma2", "query_pre_attn_scalar", None),
        ("gemma2", "sliding_window", None),
        ("gemma2", "attn_logit_softcapping", -1),
        ("qwen3.5", "attention_bias", True),
        ("qwen3.5", "attn_output_gate", False),
        ("qwen3.5", "output_gate_type", "sigmoid"),
        ("qwen3.5", "layer_types", ["sliding_attention"] * 3),
        ("qwen3.5-moe", "norm_topk_prob", False),
        ("qwen3.5-moe", "mlp_only_layers", [0]),
        ("qwen3.5-moe", "decoder_sparse_step", 2),
        ("qwen3.5-moe", "mtp_use_dedicated_embeddings", True),
        ("qwen3.5-moe", "mtp_num_hidden_layers", -1),
        ("glm", "n_group", 8),
        ("glm", "norm_topk_prob", False),
        ("glm", "scoring_func", "softmax"),
        ("glm", "rope_interleave", False),
        ("glm", "indexer_rope_interleave", False),
        ("glm", "attention_bias", True),
        ("glm", "num_key_value_heads", 1),
        ("glm", "routed_scaling_factor", None),
        ("glm", "kv_lora_rank", 40),
        ("glm", "indexer_types", ["full", "none", "full", "full"]),
    ],
)
def test_a_setting_that_the_spec_lacks_is_refused_by_name(name, key, value):
    with pytest.raises(LagunaError, match=key):
        spec_from_config(changed(name, **{key: value}))


def test_a_wrapper_needs_its_text_config_and_may_tie_the_head():
    assert spec_from_config(QWEN) == spec_from_config(QWEN["text_config"])
    assert spec_from_config({**QWEN, "tie_word_embeddings": True}).tied_head
    with pytest.raises(LagunaError, match="text_config is missing"):
        spec_from_config({"model_type": "qwen3_5"})


def test_null_turns_a_cap_or_a_window_off_and_absence_does_not():
    spec = spec_from_config(config := changed("gemma2", attn_logit_softcapping=None, final_logit_softcapping=None))
    assert (spec.layers[0].attention.score_cap, spec.logit_cap) == (0, 0)
    spec = spec_from_config({key: value for key, value in config.items() if value is not None})
    assert (spec.layers[0].attention.score_cap, spec.logit_cap) == (50, 30)
    assert {layer.attention.window for layer in spec_from_config(changed("qwen2", sliding_window=None)).layers} == {
        None
    }


@pytest.mark.parametrize(
    ("settings", "full"),
    [
        ({}, list(range(12))),
        ({"index_topk_freq": 4, "index_skip_topk_offset": 3}, [0, 1, 2, 6, 10]),
        ({"index_topk_pattern": "FSSFSSSSSSSF", "index_topk_freq": 4}, [0, 3, 11]),
    ],
)
def test_each_way_to_say_which_layers_have_an_indexer(settings, full):
    spec = spec_from_config(changed("glm", num_hidden_layers=12, indexer_types=None, **settings))
    assert [index for index, layer in enumerate(spec.stored_layers) if layer.attention.indexer] == [*full, 12]


def test_lagunas_mtp_layer_has_the_first_global_attention_and_the_last_experts(tmp_path):
    spec = open_folder(tiny.write_checkpoint(tmp_path / "a", changed("laguna-s", num_nextn_predict_layers=1))).spec
    assert spec.mtp == replace(spec.layers[-1], attention=spec.layers[0].attention)


def test_an_mtp_layers_norms_are_stored_as_multipliers(container):
    for name, one, norms in (
        ("qwen3.5-moe", 1, ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]),
        ("glm", 0, [f"model.layers.4.{each}" for each in ("enorm", "hnorm", "shared_head.norm")]),
    ):
        stored, tensors = (
            load_file(container(name, "f32", "f32") / "dense.safetensors"),
            tiny.random_tensors(tiny.CONFIGS[name]),
        )
        for ours, theirs in zip(("embedding_norm", "hidden_norm", "norm"), norms, strict=True):
            assert np.array_equal(stored[f"layers.4.mtp.{ours}"], one + tensors[f"{theirs}.weight"])


@pytest.mark.parametrize(("name", "prefix"), [("qwen3.5-moe", "mtp."), ("glm", "model.layers.4.")])
def test_an_mtp_layer_is_whole_or_absent(tmp_path, caplog, name, prefix):
    config = tiny.CONFIGS[name]
    tensors = tiny.random_tensors(config)
    without = {key: tensor for key, tensor in tensors.items() if not key.startswith(prefix)}
    assert open_folder(tiny.write_checkpoint(tmp_path / "absent", config, without)).spec.mtp is None
    assert "no weights for the MTP layer" in caplog.text
    del tensors[lost := next(key for key in tensors if key.startswith(prefix) and "o_proj" in key)]
    with pytest.raises(LagunaError, match=f"{lost} is missing"):
        open_folder(tiny.write_checkpoint(tmp_path / "broken", config, tensors))


def test_an_mtp_layer_that_is_not_declared_is_not_used(tmp_path):
    config = changed("qwen3.5-moe", mtp_num_hidden_layers=None)
    assert open_folder(tiny.write_checkpoint(tmp_path / "qwen", config, tiny.random_tensors(QWEN))).spec.mtp is None
    config = changed("glm", num_nextn_predict_layers=0)  # by its name, it could be a layer that the config has lost
    with pytest.raises(LagunaError, match="model.layers.4.* has no place"):
        open_folder(tiny.write_checkpoint(tmp_path / "glm", config, tiny.random_tensors(GLM)))


def test_glms_further_mtp_layers_and_its_copies_are_skipped(tmp_path, container):
    tensors = tiny.random_tensors(config := changed("glm", num_nextn_predict_layers=2))
    tensors |= {
        f"model.layers.4.{name}.weight": -tensors["lm_head.weight"] for name in ("embed_tokens", "shared_head.head")
    }
    assert weights_of(in_f32(tmp_path, config, tensors)) == weights_of(container("glm", "f32", "f32"))


def test_qwens_mtp_experts_may_be_stacked_and_further_layers_are_skipped(tmp_path, container):
    tensors = tiny.random_tensors(config := changed("qwen3.5-moe", mtp_num_hidden_layers=2))
    experts = "mtp.layers.0.mlp.experts"
    gate, up, down = (
        np.stack([tensors.pop(f"{experts}.{n}.{each}_proj.weight") for n in range(11)])
        for each in ("gate", "up", "down")
    )
    tensors |= {f"{experts}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{experts}.down_proj": down}
    assert weights_of(in_f32(tmp_path, config, tensors)) == weights_of(container("qwen3.5-moe", "f32", "f32"))


@pytest.mark.parametrize("has_index", [True, False])
def test_a_shard_of_the_vision_tower_is_not_needed(hub, container, has_index):  # noqa: F811
    folder, tensors = tiny.write_checkpoint(hub.root / "owner/qwen", QWEN, {}), tiny.random_tensors(QWEN)
    (folder / "model.safetensors").unlink()
    placed = {name: "a-vision.safetensors" if "visual" in name else "b-text.safetensors" for name in tensors}
    for file in set(placed.values()):
        save_file({name: tensors[name] for name in tensors if placed[name] == file}, folder / file)
    if has_index:
        tiny.write_json(folder / INDEX, {"weight_map": placed})
        (folder / "a-vision.safetensors").unlink()
    expected = weights_of(container("qwen3.5-moe", "f32", "f32"))
    for source in ("owner/qwen", folder):
        assert weights_of(laguna_lab.convert(source, experts="f32", dense="f32")) == expected
    assert hub.downloads == [("b-text.safetensors", 0)]


@pytest.mark.parametrize("encode", [fp8, lambda *matrix: guppy(*matrix, 4, 10**6)], ids=["FP8", "INT4"])
@pytest.mark.parametrize(("name", "picked"), [("qwen3.5-moe", ["qkv", "gate"]), ("glm", ["v_up"])])
def test_quantized_matrices_are_rearranged_piece_by_piece(tmp_path, monkeypatch, name, picked, encode):
    config = {**tiny.CONFIGS[name], "quantization_config": {"quant_method": "fp8", "weight_block_size": [24, 24]}}
    meant, stored = tiny.random_tensors(config), {}
    for key, weights in meant.items():
        pieces = {key: weights}
        if "_attn" in key and weights.ndim == 2 and weights.shape[1] % 2 == 0:
            pieces, meant[key] = encode(key, weights)
        stored |= pieces
    exact, source = in_f32(tmp_path, config, meant), tiny.write_checkpoint(tmp_path / "quantized", config, stored)
    monkeypatch.setattr(jobs, "PIECE", 1000)  # so that pieces begin and end within heads
    assert weights_of(laguna_lab.convert(source, tmp_path / "wide", "f32", "f32")) == weights_of(exact)
    if encode is not fp8:
        errors = tiny.weight_errors(folder := laguna_lab.convert(source, tmp_path / "kept"), exact)
        names = [f"layers.2.attention.{each}" for each in picked]
        assert {(manifest_of(folder)["precision"][each], errors[each]) for each in names} == {("int4", 0)}


@pytest.mark.parametrize(
    ("name", "matrix", "most"), [("qwen3.5-moe", "gate", 48), ("glm", "k_up", 13), ("glm", "v_up", 29)]
)
def test_a_few_rows_of_a_rearranged_matrix_read_at_most_a_heads(checkpoint, name, matrix, most):
    def fetch(tensor, start, stop):
        counts.append(stop - start)
        return read_rows(tensor, start, stop)

    counts, (part,) = [], open_folder(checkpoint(name)).parts[f"layers.2.attention.{matrix}"]
    assert len(part.read(fetch, 20, 36)) == 16
    assert sum(counts) <= most
