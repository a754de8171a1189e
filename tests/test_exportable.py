"""What an export holds of a spec: all that changes a logit, or else it is refused by name."""

import dataclasses
import json

import pytest

import laguna_export
import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.spec import AttentionSpec, DeltaNetSpec, LayerSpec, ModelSpec, MoeSpec
from . import exports, tiny

# A new field goes here once the graphs follow it, or `exportable` refuses it.
KNOWN = {
    ModelSpec: "vocab_size hidden_size layers max_positions norm_eps tied_head embedding_scale residual_scale "
    "logit_divisor logit_cap mtp",
    LayerSpec: "attention mlp_width moe mlp_bias activation post_norms shared_gate",
    MoeSpec: "experts top_k width router scale logit_cap normalize",
    AttentionSpec: "heads kv_heads head_dim rope scale window qk_norm gate bias norm_across_heads gate_function "
    "out_bias score_cap",
    DeltaNetSpec: "key_heads value_heads key_dim value_dim taps tiled mixer",
}


@pytest.mark.parametrize("kind", KNOWN)
def test_the_exporter_knows_every_field(kind):
    assert {field.name for field in dataclasses.fields(kind)} == set(KNOWN[kind].split())


@pytest.mark.parametrize(
    ("name", "target", "cause"),
    [
        *((name, "cuda", mixer) for name, mixer in exports.REFUSED.items()),
        ("gemma2", "webgpu", "cap on attention"),
        ("qwen3.5-moe", "rocm", "delta net"),
    ],
)
def test_a_model_with_no_graph_is_refused_first(checkpoint, container, tmp_path, cli, name, target, cause):
    for model in checkpoint(name), container(name):
        with pytest.raises(LagunaError, match=f"cannot be exported for {target}: .*{cause}"):
            laguna_export.export(model, tmp_path / "x", target)
    assert not (tmp_path / "x").exists()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]  # nor was it converted
    code, _, error = cli("plan", checkpoint(name), "--vram", "8GB", "--target", target)
    assert code
    assert cause in error


@pytest.mark.parametrize(("place", "experts"), [("device", "int4"), ("host", "f32")])
def test_sigmoid_gates_are_kept_and_an_mtp_layer_is_left_out(exact, tmp_path, monkeypatch, caplog, cli, place, experts):
    config = {**tiny.CONFIGS["qwen3.5-moe"]["text_config"], "layer_types": ["full_attention"] * 4}
    monkeypatch.setitem(tiny.CONFIGS, "no-delta-net", config)
    made = exact("no-delta-net", experts)
    with laguna_lab.load(made.f32) as model:
        expected = model.logits(tiny.PROMPT)
    with exports.load_exactly(made.container, tmp_path / "x", "cpu", place, monkeypatch) as model:
        assert tiny.error(exports.forced_logits(model), expected) < 1e-4
        assert [token.id for token in model.generate(tiny.PROMPT, max_tokens=1, temperature=0)] == [
            expected[-1].argmax()
        ]
    assert "MTP layer is left out" in caplog.text
    assert max(path.name for path in (tmp_path / "x").glob("layer-*.onnx")) == "layer-003.onnx"
    assert cli("verify", tmp_path / "x")[0] == 0
    assert laguna_export.export(made.container, tmp_path / "x", "cpu", place, accuracy_level=0) == tmp_path / "x"


def test_an_export_is_closed_to_releases_that_would_not_check_it(container, tmp_path):
    folder = laguna_export.export(container(), tmp_path / "x")
    assert [json.loads((folder / file).read_text())["version"] for file in ("export.json", "container.json")] == [3, 3]
