import json
import math
import random
from dataclasses import asdict

import pytest

from laguna_lab import LagunaError
from laguna_lab.model.rope import cos_sin
from laguna_lab.spec import DeltaNetSpec, ModelSpec, MoeSpec, RopeSpec
from laguna_lab.weights.checkpoints.families import spec_from_config
from . import tiny

S = {"layers": 48, "hidden": 3072, "dense": 12288, "top_k": 10, "width": 1024, "sliding_heads": 72}
XS = {"layers": 40, "hidden": 2048, "dense": 8192, "top_k": 8, "width": 512, "sliding_heads": 64}


@pytest.mark.parametrize(
    ("name", "shape", "yarn", "billions"),
    [
        ("Laguna-S-2.1", S, (128, 8192, 32), 118),
        ("Laguna-S-2.1-FP8", S, (32, 8192, 32), 118),
        ("Laguna-XS.2-FP8", XS, (64, 4096, 64), 33),
    ],
)
def test_published_configs(published, name, shape, yarn, billions):
    spec = spec_from_config(json.loads((published / name / "config.json").read_text()))
    assert (len(spec.layers), spec.hidden_size) == (shape["layers"], shape["hidden"])
    assert (spec.vocab_size, spec.tied_head) == (100_352, False)
    for index, layer in enumerate(spec.layers):
        attention, rope = layer.attention, layer.attention.rope
        assert (attention.kv_heads, attention.head_dim, attention.gate, attention.qk_norm) == (8, 128, "per-head", True)
        if index % 4:
            assert (attention.heads, attention.window, rope) == (shape["sliding_heads"], 512, RopeSpec(1e4, 128))
        else:
            assert (attention.heads, attention.window, rope.kind, rope.theta, rope.dims) == (48, None, "yarn", 5e5, 64)
            assert (rope.factor, rope.original_length, rope.fast) == yarn
            assert rope.attention_factor == pytest.approx(0.1 * math.log(yarn[0]) + 1)
        sparse = shape["width"], MoeSpec(256, shape["top_k"], shape["width"], "sigmoid", 2.5)
        assert (layer.mlp_width, layer.moe) == (sparse if index else (shape["dense"], None))
    routed = sum(256 * math.prod(matrix) for index in spec.moe_layers for matrix in spec.expert_shapes(index).values())
    assert round((routed + sum(math.prod(dense) for _, dense in spec.dense_shapes())) / 1e9) == billions


def test_an_attention_factor_of_one_is_derived_for_laguna_only(caplog):
    config = tiny.config_of("laguna-s")
    config["rope_parameters"]["full_attention"]["attention_factor"] = 1.0
    assert spec_from_config(config) == spec_from_config(tiny.CONFIGS["laguna-s"])
    assert caplog.text.count("attention_factor 1.0") == 1
    config = tiny.config_of("llama-yarn")
    config["rope_scaling"]["attention_factor"] = 1.0
    assert spec_from_config(config).layers[0].attention.rope.attention_factor == 1


def test_a_top_level_partial_rotary_factor_stays_out_of_sliding_layers():
    config = tiny.config_of("laguna-xs.2")
    for kind in ("full_attention", "sliding_attention"):
        del config["rope_parameters"][kind]["partial_rotary_factor"]
    assert [layer.attention.rope.dims for layer in spec_from_config(config).layers] == [16, 32, 32, 32, 16]


def test_other_spellings_give_the_same_spec():
    config = tiny.config_of("laguna-m.1")
    del config["mlp_layer_types"], config["layer_types"], config["num_attention_heads_per_layer"], config["gating"]
    config |= {"mlp_only_layers": [0, 1, 2], "gating_types": ["per_element"] * 5, "sliding_window": 0}
    config["rope_parameters"] = config["rope_parameters"]["full_attention"]
    assert spec_from_config(config) == spec_from_config(tiny.CONFIGS["laguna-m.1"])


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_a_spec_survives_json(name):
    spec = spec_from_config(tiny.CONFIGS[name])
    assert ModelSpec.from_dict(json.loads(json.dumps(asdict(spec)))) == spec


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama", {"model_type": "mamba"}, "Unknown architecture 'mamba'"),
        (
            "llama",
            {"rope_scaling": {"rope_type": "longrope"}},
            "The rope type should be .* or 'llama3', not 'longrope'",
        ),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ("llama", {"rope_theta": float("nan")}, "rope_theta"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"hidden_size": None}, "hidden_size is missing"),
        ("llama", {"hidden_size": -64}, "hidden_size"),
        ("llama", {"vocab_size": "267"}, "vocab_size"),
        ("llama", {"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ("llama", {"num_key_value_heads": 3}, "cannot share 3"),
        ("llama", {"head_dim": 7}, "Rope cannot turn 7"),
        ("granite", {"num_experts_per_tok": 9}, "experts per token"),
        ("laguna-s", {"moe_routed_scaling_factor": None}, "moe_routed_scaling_factor must be a number, not null"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("laguna-s", {"architectures": ["DFlashLagunaForCausalLM"]}, "DFlash"),
        ("llama", {"architectures": ["LlamaForCausalLMEagle3"]}, "EAGLE-3 drafter"),
        ("laguna-s", {"layer_types": ["full_attention"]}, "layer_types"),
        ("laguna-s", {"layer_types": ["linear_attention"] * 5}, "linear_attention"),
        ("laguna-s", {"sliding_window": 0}, "sliding_window"),
        ("laguna-s", {"moe_apply_router_weight_on_input": True}, "moe_apply_router_weight_on_input"),
        ("laguna-xs.2", {"gating": "per-token"}, "attention gate"),
    ],
)
def test_a_bad_config_names_its_fault(name, change, message):
    with pytest.raises(LagunaError, match=message):
        spec_from_config({**tiny.CONFIGS[name], **change})


ODD_VALUES = [
    None,
    True,
    False,
    0,
    -1,
    1,
    3,
    0.5,
    1e-320,
    1e308,
    10**400,
    math.nan,
    math.inf,
    "",
    "yarn",
    [],
    [1],
    [[]],
    {},
]


def mutate(tree, choose):
    """Replace or delete one value, at any depth."""
    key = choose(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if isinstance(tree[key], dict | list) and tree[key] and choose([True] * 5 + [False]):
        mutate(tree[key], choose)
    elif choose([True] * 9 + [False]):
        tree[key] = json.loads(json.dumps(choose(ODD_VALUES)))
    else:
        del tree[key]


def test_mutated_configs_give_a_usable_spec_or_a_laguna_error():
    choose, refused = random.Random(0).choice, 0
    for _ in range(5000):
        config = tiny.config_of(choose(list(tiny.CONFIGS)))
        mutate(config, choose)
        try:
            spec = spec_from_config(config)
        except LagunaError:
            refused += 1
        else:
            ropes = {layer.attention.rope for layer in spec.layers if not isinstance(layer.attention, DeltaNetSpec)}
            assert all(math.isfinite(cos_sin(rope, 5, 1)[0].sum()) for rope in ropes), config
    assert 2500 < refused < 5000
