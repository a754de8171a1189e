"""A tiny model of each family, as the makers' tools quantize and save it."""

import itertools

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

import laguna_lab
from .. import tiny
from ..test_convert import manifest_of

# The tools quantize only rows that are whole groups.
WIDTHS = {
    **dict.fromkeys(
        ["hidden_size", "intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"], 64
    ),
    **dict.fromkeys(["head_dim", "linear_key_head_dim", "linear_value_head_dim", "qk_nope_head_dim", "v_head_dim"], 64),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank"], 64),
}
FAMILIES = ["laguna-s", "granite", "olmoe", "qwen3-moe", "llama", "qwen2.5", "qwen3", "gemma2", "qwen3.5-moe", "glm"]
# Settings that mlx-lm or transformers requires.
CHANGES = {
    "granite": {"attention_bias": False},
    "qwen3-moe": {"decoder_sparse_step": 1, "mlp_only_layers": []},
    "qwen2.5": {"num_attention_heads": 4},
    "gemma2": {"num_attention_heads": 4, "sliding_window": 64},
    "qwen3.5-moe": {"full_attention_interval": 3},
    "glm": {
        **{"n_shared_experts": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid", "norm_topk_prob": True},
        **{"n_group": 1, "topk_group": 1, "moe_layer_freq": 1, "attention_bias": False},
        "indexer_types": ["full"] * 4,  # mlx-lm 0.32 has no shared indexers
        "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0},
    },
}


def widened(name):
    config = tiny.config_of(name)
    settings = config.get("text_config", config)
    settings |= {key: size for key, size in WIDTHS.items() if key in settings} | CHANGES.get(name, {})
    settings.setdefault("tie_word_embeddings", False)
    return config


@pytest.mark.parametrize("mode", ["affine", "nvfp4"])
@pytest.mark.parametrize("name", FAMILIES)
def test_mlx_lm_gives_the_same_logits(tmp_path, name, mode):
    source, saved = tiny.write_checkpoint(tmp_path / "source", widened(name)), tmp_path / "saved"
    mlx_lm.convert(str(source), str(saved), quantize=True, q_mode=mode)
    theirs = np.array(mlx_lm.load(str(saved))[0](mx.array([tiny.PROMPT[:20]]))[0])
    with laguna_lab.load(laguna_lab.convert(saved, tmp_path / "f32", "f32", "f32")) as model:
        assert tiny.error(model.logits(tiny.PROMPT[:20]), theirs) < 1e-4

    def typical_error(folder):  # the median, since rounded activations change the experts of a few tokens
        with laguna_lab.load(folder) as model:
            return np.median(list(map(tiny.error, model.logits(tiny.PROMPT[:20]), theirs)))

    default = laguna_lab.convert(saved, tmp_path / "default")
    with np.errstate(invalid="ignore"):  # MLX's NVFP4 rounds a matrix of very small weights to zero, which gives 0 / 0
        assert np.nanmax([*tiny.weight_errors(default, tmp_path / "f32").values()]) < 0.01
    assert typical_error(default) < 2 * typical_error(laguna_lab.convert(saved, tmp_path / "int8", "int8", "int8"))


# Of Granite, GPTQModel 7.7 saves only each layer's first expert.
@pytest.mark.parametrize(
    ("name", "form"),
    [("granite", "modelopt-nvfp4"), *itertools.product(["qwen3-moe", "laguna-s"], ["modelopt-nvfp4", "gptq-4bit"])],
)
def test_each_expert_is_found_under_the_name_that_the_tool_gives_it(tmp_path, quantized, name, form):
    source = tiny.write_checkpoint(tmp_path / "source", widened(name), dtype="bfloat16")
    exact = laguna_lab.convert(source, tmp_path / "exact", "f32", "f32")
    folder = laguna_lab.convert(quantized(form, source), tmp_path / "out")
    formats = {each for matrix, each in manifest_of(folder)["precision"].items() if ".experts." in matrix}
    assert formats == {"nvfp4" if form == "modelopt-nvfp4" else "int4"}
    assert max(tiny.weight_errors(folder, exact).values()) < 0.3  # a matrix in the wrong place would give 1.4
