import json
import shutil

import numpy as np
import pytest

import laguna_export
import laguna_lab
from laguna_lab import LagunaError
from . import tiny
from .gguf_files import WIDE, write_gguf
from .gguf_layouts import ARCHITECTURES
from .test_convert import manifest_of, weights_of

pytestmark = pytest.mark.thorough

LAGUNA, HI = tiny.CONFIGS["laguna-s"], [{"role": "user", "content": "Héllo 🙂"}]
# GGUF has no key for that router cap, or for an untruncated YaRN ramp. test_gguf_families.py has the other families.
FAMILIES = [
    name
    for name, config in tiny.CONFIGS.items()
    if config["model_type"] not in ARCHITECTURES and name not in ("laguna-xs-2.1", "llama-yarn")
]


def matches_reference(path, name):
    with laguna_lab.load(laguna_lab.convert(path, path.parent / "f32", "f32", "f32")) as model:
        return tiny.error(model.logits(tiny.PROMPT)[tiny.KEPT], tiny.reference_logits(name)) < 1e-4


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_equals_transformers(tmp_path, name):
    write_gguf(tmp_path / "model.gguf", tiny.CONFIGS[name])
    assert matches_reference(tmp_path / "model.gguf", name)


def test_an_ollama_blob_with_the_older_names(tmp_path):
    older = {"rope.freq_base_swa": None, "rope.swa.freq_base": 1e4, "attention.layer_types": [0, 1, 1, 1, 0]}
    older |= {"rope.scaling.yarn_beta_fast": None, "rope.scaling.beta_fast": 64.0}
    changes = {f"laguna.{key}": value for key, value in older.items()} | {"general.name": "Laguna XS"}
    blob = tmp_path / f"sha256-{'0' * 64}"
    write_gguf(blob, tiny.CONFIGS["laguna-xs.2"], changes=changes, rename={"attn_gate": "attn_g"})
    assert matches_reference(blob, "laguna-xs.2")
    assert manifest_of(tmp_path / "f32")["source"]["name"] == "Laguna XS"


def test_a_split_file_opens_by_any_part_or_its_folder(tmp_path, container, models_folder):
    (folder := tmp_path / "mes modèles").mkdir()
    write_gguf(folder / "a b.gguf", LAGUNA, split_max_tensors=40)
    parts = sorted(folder.iterdir())
    for given in (*parts, folder):
        laguna_lab.load(given, profile=False).close()
    (converted,) = models_folder.iterdir()
    assert (len(parts), weights_of(converted)) == (3, weights_of(container()))
    parts[1].unlink()
    with pytest.raises(LagunaError, match="00002-of-00003.gguf is missing"):
        laguna_lab.load(parts[0])


@pytest.mark.parametrize(
    ("kind", "experts", "dense", "most_expert_error", "reported"),
    [
        ("Q4_0", "int4", "int4", 0, []),
        ("Q8_0", "int8", "int8", 0, []),
        ("Q5_0", "int8", "int8", 0, []),
        ("Q4_1", "int4+offset", "int4+offset", 0, []),
        ("Q4_K", "int4+offset", "q4_k", 1e-3, ["Q4_K to int4+offset, codes kept"]),
        ("Q5_1", "int8", "int8", 0.01, ["Q5_1 to int8"]),
        ("BF16", "int4", "int8", 0.12, []),
    ],
)
def test_each_type_against_the_packages_dequantization(
    tmp_path, caplog, kind, experts, dense, most_expert_error, reported
):
    tensors = write_gguf(tmp_path / "model.gguf", WIDE, lambda name: kind)
    exact = laguna_lab.convert(tiny.write_checkpoint(tmp_path / "hf", WIDE, tensors), tmp_path / "exact", "f32", "f32")
    assert weights_of(laguna_lab.convert(tmp_path / "model.gguf", tmp_path / "f32", "f32", "f32")) == weights_of(exact)

    manifest = manifest_of(folder := laguna_lab.convert(tmp_path / "model.gguf", tmp_path / "out"))
    assert [manifest["precision"][f"layers.1.{name}"] for name in ("experts.down", "mlp.down")] == [experts, dense]
    errors = tiny.weight_errors(folder, exact)
    assert max(error for name, error in errors.items() if "experts" in name) <= most_expert_error
    assert errors["layers.1.attention.qkv"] <= (0.01 if most_expert_error or reported else 0)
    rounding = manifest["source"].get("rounding", {})
    assert list(rounding) == reported
    for what, each in rounding.items():
        assert what in caplog.text
        measured = errors["layers.1.mlp.down" if what.endswith("int8") else "layers.1.experts.down"]
        assert each["error"] == pytest.approx(measured, rel=0.3)


def test_types_that_change_by_layer_and_within_a_matrix(tmp_path):
    def kind_of(name):
        return "Q6_K" if "attn_v" in name or "2.ffn_down" in name else "Q4_0" if "1.ffn_up" in name else "Q4_K"

    write_gguf(path := tmp_path / "model.gguf", WIDE, kind_of)
    folder, exact = laguna_lab.convert(path, tmp_path / "out"), laguna_lab.convert(path, tmp_path / "f32", "f32", "f32")
    precision = manifest_of(folder)["precision"]
    assert [value for name, value in precision.items() if "experts" in name] == [*["int4+offset"] * 3, "int6"]
    assert max(tiny.weight_errors(folder, exact).values()) < 0.01
    assert manifest_of(laguna_lab.convert(path, tmp_path / "narrow", "int4"))["precision"] == precision | {
        "layers.2.experts.down": "int4"
    }

    with pytest.raises(LagunaError, match="offset for each group.*--experts host"):
        laguna_export.export(folder, tmp_path / "device", "cpu", "device")
    exported = laguna_export.export(folder, tmp_path / "host", "cpu", "host")
    logits = []
    for model in (exact, folder, exported):
        with laguna_lab.load(model, expert_slots=3) as loaded:
            logits.append(loaded.logits(tiny.PROMPT[:9]))
    assert max(tiny.error(each, logits[0]) for each in logits[1:]) < 0.05


def test_it_tokenizes_and_chats_as_the_original(tmp_path, model):
    write_gguf(tmp_path / "model.gguf", LAGUNA)
    with laguna_lab.load(tmp_path / "model.gguf") as rebuilt:
        assert rebuilt.prompt_ids("a<think>é </assistant><s>") == model.prompt_ids("a<think>é </assistant><s>")
        assert rebuilt.defaults.stop_ids == model.defaults.stop_ids
        assert list(rebuilt.chat(HI, max_tokens=9, temperature=0)) == list(model.chat(HI, max_tokens=9, temperature=0))


@pytest.mark.parametrize("template", [None, "{% include 'chat_template.jinja' %}"])
def test_a_missing_template_is_named_and_can_be_given(tmp_path, model, cli, caplog, template):
    write_gguf(path := tmp_path / "model.gguf", LAGUNA, changes={"tokenizer.chat_template": template})
    assert "Give one with --chat-template" in cli("chat", path, typed="Hi\n")[2]
    assert "has no usable chat template" in caplog.text
    (own := tmp_path / "mine.jinja").write_text(tiny.TEMPLATE, "utf-16", newline="\r\n")
    assert cli("chat", path, "--chat-template", own, "--max-tokens", 2, typed="Hi\n")[0] == 0
    with laguna_lab.load(laguna_lab.convert(path, tmp_path / "out", chat_template=own)) as kept:
        assert kept.template.render(HI) == model.template.render(HI)
    for text, message in (("{{ .Prompt }}", "Go templates"), ("Hello", "never uses `messages`")):
        own.write_text(text)
        with pytest.raises(LagunaError, match=message):
            laguna_lab.load(path, chat_template=own)


def test_a_plan_knows_the_files_precision(tmp_path, cli):
    write_gguf(path := tmp_path / "model.gguf", LAGUNA, lambda name: "Q8_0")
    planned = json.loads(cli("plan", path, "--disk-speed", 1, "--json")[1])["disk_bytes"]
    sizes = [
        len(data) - 8 - int.from_bytes(data[:8], "little") for data in weights_of(laguna_lab.convert(path)).values()
    ]
    assert planned == sum(sizes)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    write_gguf(path := tmp_path_factory.mktemp("gguf") / "model.gguf", LAGUNA, lambda name: "Q4_0")
    return path


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"\n<html><body>404", "HTML page"),
        (lambda data: b"", "not GGUF"),
        (lambda data: data[:-40], "is truncated: tensor"),
        (lambda data: data[:2000], "truncated"),
        (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "little-endian"),
        (lambda data: data[:8] + (1 << 60).to_bytes(8, "little") + data[16:], "it claims"),
        (lambda data: data.replace(b"laguna", b"dflash"), "DFlash drafter"),
        (lambda data: data.replace(b"laguna", b"falcon"), "Unknown architecture 'falcon'"),
        (lambda data: data.replace(b"blk.2.attn_k.", b"blk.2.attn_x."), "blk.2.attn_k.weight is missing"),
        (lambda data: data[:-18] + np.float16(np.nan).tobytes() + data[-16:], "holds NaN"),
    ],
)
def test_a_bad_file_is_named(tmp_path, sound, damage, message):
    (path := tmp_path / "bad.gguf").write_bytes(damage(sound.read_bytes()))
    with pytest.raises(LagunaError, match=message) as raised:
        laguna_lab.convert(path, tmp_path / "out")
    assert ("bad.gguf" in str(raised.value), (tmp_path / "out").exists()) == (True, False)


def test_a_folder_of_several_models_is_not_guessed_at(tmp_path, sound):
    for name in ("a.gguf", "b.gguf"):
        shutil.copy(sound, tmp_path / name)
    with pytest.raises(LagunaError, match="holds 2 GGUF models"):
        laguna_lab.load(tmp_path)
