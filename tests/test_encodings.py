"""AWQ, GPTQ, MLX and ModelOpt against a plain dequantization. tests/makers compares with their own tools."""

import json
import math
import random
import re

import numpy as np
import pytest

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.apps.ui.planning import plan_table
from laguna_lab.weights.checkpoints.encodings import transposed
from laguna_lab.weights.checkpoints.safetensors_folder import open_folder
from laguna_lab.weights.checkpoints.tensors import read_rows
from laguna_lab.weights.container.preview import preview
from . import encoded, tiny
from .encoded import CONFIG, FORMS, write_form
from .test_convert import manifest_of
from .test_hub import hub  # noqa: F401
from .test_mutations import mutated

QUICK = "awq", "gptq-3", "gptq-4-asymmetric", "gptq-4-act-order", "mlx-mixed", "mlx-nvfp4", "modelopt-mixed"
EACH_FORM = [pytest.param(form, marks=() if form in QUICK else pytest.mark.thorough) for form in FORMS]


def read_all(folder, rows_at_once=45):
    """Each of our tensors as float32. The default cuts rows where no word of codes ends."""

    def pieces(part):
        for start in range(0, part.rows, rows_at_once):
            piece = part.read(read_rows, start, min(start + rows_at_once, part.rows))
            yield piece if isinstance(piece, np.ndarray) else piece.floats()

    parts = open_folder(folder).parts
    return {name: np.concatenate([piece for part in parts[name] for piece in pieces(part)]) for name in parts}


def assert_holds(folder, config, weights):
    ours, plain = read_all(folder), read_all(tiny.write_checkpoint(folder.with_name("plain"), config, weights))
    assert ours.keys() == plain.keys()
    for name in plain:
        np.testing.assert_array_equal(ours[name], plain[name], name, strict=True)


def precision_of(name):
    with preview(str(name)) as seen:
        return seen.manifest.precision


@pytest.mark.parametrize("form", EACH_FORM)
def test_each_form_is_read_exactly_and_its_config_tells_its_precisions(tmp_path, monkeypatch, form):
    monkeypatch.setattr(transposed, "READ_BYTES", 3000)
    assert_holds(source := tmp_path / "source", CONFIG, write_form(source, form))
    precision = precision_of(source)
    assert (precision["layers.0.experts.down"], precision["layers.0.attention.out"]) == FORMS[form][2:]
    assert precision_of(source / "config.json") == precision


@pytest.mark.thorough
@pytest.mark.parametrize("form", FORMS)
def test_codes_are_kept_or_the_error_is_reported(tmp_path, form):
    weights = write_form(source := tmp_path / "source", form)
    exact = laguna_lab.convert(tiny.write_checkpoint(tmp_path / "hf", CONFIG, weights), tmp_path / "x", "f32", "f32")
    folder = laguna_lab.convert(source, tmp_path / "out")
    error = tiny.weight_errors(folder, exact)["layers.0.experts.down"]
    rounding = manifest_of(folder)["source"].get("rounding", {})
    precision = FORMS[form][2]
    if re.search("act-order|8-asymmetric|mlx-([68]|mixed)|fp8", form):
        (reported,) = (each for what, each in rounding.items() if what.endswith(f" to {precision}"))
        assert 0 < error < (0.12 if precision == "int4" else 0.01)
        assert reported["error"] == pytest.approx(error, rel=0.3)
    elif precision == "int4+offset" and not form.startswith("mlx"):  # zero point * scale is rounded to float16
        assert 0 < error < 1e-3
        assert rounding["INT4 to int4+offset, codes kept"]["error"] == pytest.approx(error, rel=0.5)
    else:
        assert error == 0
    with laguna_lab.load(folder) as ours, laguna_lab.load(exact) as theirs:
        logits = [model.logits(tiny.PROMPT[:1]) for model in (ours, theirs)]
    assert tiny.error(*logits) < 0.1


def as_mlx_saves(config, tensors):
    """The names and shapes that mlx-lm gives an unquantized Qwen3.5 or GLM, and mlx-vlm a Laguna."""
    family, saved, settings = config["model_type"], {}, config.get("text_config", config)
    for name, tensor in tensors.items():
        if name.startswith(("mtp.", f"model.layers.{settings['num_hidden_layers']}.")):
            continue
        name = name.replace("model.visual", "vision_tower").replace("model.language_model", "model")
        name = name if family == "glm_moe_dsa" or "vision" in name else f"language_model.{name}"
        if family == "qwen3_5_moe" and name.endswith("norm.weight") and "linear_attn" not in name:
            saved[name] = tensor + 1
        elif "conv1d" in name:
            saved[name] = tensor.swapaxes(1, 2)
        elif "kv_b_proj" in name:
            keys, values = np.split(tensor.reshape(5, -1, 48), [settings["qk_nope_head_dim"]], axis=1)
            saved[name.replace("kv_b_proj", "embed_q")] = keys.swapaxes(1, 2)
            saved[name.replace("kv_b_proj", "unembed_out")] = values
        elif match := re.fullmatch(r"(.*)experts\.(gate_up|down)_proj", name):
            for piece, half in zip(pieces := match[2].split("_"), np.split(tensor, len(pieces), 1), strict=True):
                saved[f"{match[1]}switch_mlp.{piece}_proj.weight"] = half
        elif match := re.fullmatch(r"(.*)experts\.\d+\.(.*)", name):
            saved.setdefault(f"{match[1]}switch_mlp.{match[2]}", []).append(tensor)
        else:
            saved[name.replace("mlp.gate.weight", "mlp.gate.proj.weight") if family == "laguna" else name] = tensor
    for gate in [name for name in saved if family == "laguna" and "switch_mlp.gate" in name]:
        both = saved.pop(gate), saved.pop(gate.replace("gate_proj", "up_proj"))
        saved[gate.replace("gate_proj", "gate_up_proj")] = np.concatenate(both, axis=1)
    return {name: np.array(tensor, order="C") for name, tensor in saved.items()}


@pytest.mark.parametrize("name", ["laguna-s", "qwen3.5-moe", "glm"])
def test_the_tensors_that_mlx_renames_and_reshapes(tmp_path, checkpoint, name):
    config = tiny.CONFIGS[name]
    ours = read_all(tiny.write_checkpoint(tmp_path / "mlx", config, as_mlx_saves(config, tiny.random_tensors(config))))
    plain = read_all(checkpoint(name))
    assert ours.keys() == {key for key in plain if name == "laguna-s" or not key.startswith("layers.4.")}
    for key in ours:
        np.testing.assert_array_equal(ours[key], plain[key], key)


@pytest.mark.parametrize(
    ("form", "file", "rewrite"),
    [
        ("gptq-4-v2", "quantize_config.json", lambda settings: settings),
        ("awq", "quant_config.json", lambda _: {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}),
        ("modelopt-nvfp4", "hf_quant_config.json", lambda settings: {"quantization": settings}),
    ],
)
@pytest.mark.thorough
def test_settings_in_the_makers_own_file_are_found_on_the_hub(hub, tmp_path, form, file, rewrite):  # noqa: F811
    write_form(source := hub.root / "owner" / "old", form, lambda config, _: config.pop("quantization_config"))
    tiny.write_json(source / file, rewrite({k: v for k, v in FORMS[form][0].items() if k != "quant_method"}))
    write_form(usual := tmp_path / "usual", form)
    ours, theirs = laguna_lab.convert("owner/old"), laguna_lab.convert(usual)
    assert set(tiny.weight_errors(ours, theirs).values()) == {0}
    assert precision_of(source / "config.json") == manifest_of(ours)["precision"]


GPTQ, MODELOPT = FORMS["gptq-4"][0], FORMS["modelopt-nvfp4"][0]
REFUSED = [
    ({"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported"),
    (encoded.AWQ | {"version": "GEMV"}, "AWQ's version 'gemv' is not"),
    (encoded.AWQ | {"backend": "llm-awq"}, "'llm-awq' is not"),
    (encoded.AWQ | {"bits": 8}, "AWQ's number of bits 8 is not"),
    (GPTQ | {"checkpoint_format": "marlin"}, "GPTQ's format 'marlin' is not"),
    (GPTQ | {"pack_dtype": "int16"}, "'int16' is not"),
    (GPTQ | {"rotation": "hadamard"}, "A rotation of activations is not"),
    (GPTQ | {"dynamic": {"+:.*": {"bits": 5}}}, "GPTQ's number of bits 5 is not"),
    (GPTQ | {"group_size": 0}, "group size must be"),
    (GPTQ | {"dynamic": [1]}, "malformed"),
    (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "ModelOpt's algorithm 'NVFP4_AWQ' is not"),
    (MODELOPT | {"quantized_layers": {"lm_head": {"quant_algo": "MXFP8"}}}, "'MXFP8' is not"),
    (MODELOPT | {"group_size": 32}, "NVFP4 in groups of 32 is not"),
    ({"bits": 4, "group_size": 32, "mode": "mxfp4"}, "MLX's mode 'mxfp4' is not"),
    ({"bits": 4, "group_size": 64, "lm_head": {"bits": 7}}, "MLX's number of bits 7 is not"),
]


@pytest.mark.parametrize(("settings", "message"), REFUSED)
def test_a_preview_of_the_config_refuses_what_conversion_does(tmp_path, settings, message):
    key = "quantization_config" if "quant_method" in settings else "quantization"
    tiny.write_json(tmp_path / "config.json", CONFIG | {key: settings})
    for attempt in (precision_of, lambda folder: precision_of(folder / "config.json"), open_folder):
        with pytest.raises(LagunaError, match=f"config.json: .*{message}"):
            attempt(tmp_path)


def test_a_preview_refuses_weights_in_a_format_that_is_not_read(tmp_path):
    tiny.write_json(tmp_path / "config.json", CONFIG)
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(LagunaError, match="holds no .safetensors files"):
        precision_of(tmp_path)


@pytest.mark.thorough
def test_a_short_name_whose_files_are_refused_gets_no_estimate(hub, cli):  # noqa: F811
    write_form(hub.root / "poolside" / "Laguna-S-2.1-INT4", "gptq-4", lambda _, tensors: tensors.pop("lm_head.weight"))
    for command in ("show", "plan", "pull"):
        assert "lm_head.weight is missing" in cli(command, "laguna-s")[2]


@pytest.mark.parametrize("file", ["tokenizer.json", "generation_config.json"])
@pytest.mark.thorough
def test_a_preview_refuses_the_text_files_that_conversion_does(tmp_path, cli, file):
    (tiny.write_checkpoint(source := tmp_path / "source", CONFIG) / file).write_text("[1]")
    (refusal,) = {cli(command, source)[2] for command in ("show", "plan", "pull")}
    assert file in refusal
    with pytest.raises(LagunaError, match=file):
        plan_table(str(source), {"ram": 10**9})


def test_a_hostile_pattern_cannot_hold_up_a_preview(tmp_path):
    dynamic = {"-:((.*)*)*x$": {}, "-:(?<=a)b": {}, "-:(": {}, "+:.*down_proj": {"bits": 8}}
    tiny.write_json(tmp_path / "config.json", CONFIG | {"quantization_config": GPTQ | {"dynamic": dynamic}})
    assert [precision_of(tmp_path)[f"layers.0.experts.{name}"] for name in ("gate_up", "down")] == ["int4", "int8"]


OUT = "model.layers.0.self_attn.o_proj"


def declaring(**settings):
    return lambda config, _: config.update(quantization_config=config["quantization_config"] | settings)


def editing(suffix, edit):
    return lambda _, tensors: tensors.update({f"{OUT}.{suffix}": np.array(edit(tensors[f"{OUT}.{suffix}"]), order="C")})


@pytest.mark.parametrize(
    ("form", "change", "message"),
    [
        ("gptq-4", declaring(checkpoint_format="gptq_v2"), "zero points of .* are not all 8"),
        ("gptq-4-act-order", declaring(desc_act=False), "are reordered, but"),
        ("gptq-4-act-order", editing("g_idx", lambda g_idx: g_idx + 1), "names a group that has no scale"),
        ("gptq-4-act-order", lambda _, tensors: tensors.pop(f"{OUT}.g_idx"), "g_idx is missing"),
        ("gptq-4", lambda config, _: config.pop("quantization_config"), "no quantization_config for AWQ or GPTQ"),
        ("awq", declaring(group_size=32), "fits no group size"),
        ("awq", editing("scales", lambda scales: scales[:0]), "fits no group size"),
        ("awq", editing("qzeros", lambda zeros: zeros[:, 1:]), "qzeros .* has shape"),
        ("mlx-4", editing("biases", lambda biases: biases[1:]), "biases .* has shape"),
        ("mlx-nvfp4", editing("scales", lambda scales: scales[:, ::2]), "mxfp4 or mxfp8"),
        ("modelopt-nvfp4", lambda _, tensors: tensors.pop(f"{OUT}.weight_scale_2"), "is U8, not"),
    ],
)
@pytest.mark.thorough
def test_tensors_that_do_not_fit_are_named(tmp_path, form, change, message):
    write_form(tmp_path / "source", form, change)
    with pytest.raises(LagunaError, match=message):
        read_all(tmp_path / "source")


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["awq-spared", "gptq-dynamic", "mlx-mixed", "mlx-nvfp4", "modelopt-mixed"])
def test_seeded_damage_gives_a_clear_error_or_weights(tmp_path, form):
    write_form(tmp_path / "source", form)
    config_path, shard = tmp_path / "source/config.json", tmp_path / "source/model.safetensors"
    chance, config, data, refusals = random.Random(0), json.loads(config_path.read_text()), shard.read_bytes(), 0
    end, key = 8 + int.from_bytes(data[:8], "little"), list(config)[-1]
    for _ in range(150):
        header, settings = json.loads(data[8:end]), config[key]
        if chance.random() < 0.5:
            settings = mutated(settings, chance)
        else:  # the same bytes, under another shape
            entry = chance.choice(list(header.values()))
            shape = entry["shape"]
            entry["shape"] = chance.choice([[*shape, 1], [1, *shape], shape[::-1], [math.prod(shape)]])
        text = json.dumps(header).encode()
        shard.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
        tiny.write_json(config_path, config | {key: settings})
        try:
            precision_of(config_path)
            read_all(shard.parent, 1000)
        except LagunaError:
            refusals += 1
    assert refusals > 50


# For each config, the precisions of the last layer's experts and of the head.
PUBLISHED = {
    "nvidia-GLM-5.2-NVFP4": ("nvfp4", "int8"),
    "nvidia-Qwen3.6-35B-A3B-NVFP4": ("nvfp4", "nvfp4"),
}


@pytest.mark.thorough
def test_every_published_config_opens(published, cli):
    configs = sorted(published.glob("*/config.json"))
    assert PUBLISHED.keys() < {config.parent.name for config in configs}
    for config in configs:
        about, precision = json.loads(cli("show", config, "--json")[1]), precision_of(config.parent)
        found = precision[f"layers.{about['layers'] - 1}.experts.down"], precision["head"]
        assert found == PUBLISHED.get(config.parent.name, ("int4", "int8")), config
