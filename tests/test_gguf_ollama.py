"""Ollama's blobs. They are laid out here as its converter wrote them until May 2026, when most were published."""

import re

import numpy as np
import pytest
from tokenizers import Tokenizer

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.weights.checkpoints.gguf.header import read_header
from laguna_lab.weights.checkpoints.gguf.reader import open_gguf
from laguna_lab.weights.checkpoints.gguf.text import write_text_files
from . import gguf_files, tiny
from .gguf_layouts import tensors_of, write_gguf
from .test_convert import manifest_of, weights_of
from .test_gguf import matches_reference

pytestmark = pytest.mark.thorough

MOE = tiny.CONFIGS["qwen3.5-moe"]  # four layers and an MTP layer
DENSE = tiny.CONFIGS["qwen3.5"] | {"mtp_num_hidden_layers": 1}


def write_blob(path, config, stacked=False, changes=None):
    """The MTP layer's experts are `stacked` in Qwen3.6, and one by one in Qwen3.5."""
    text, original = config.get("text_config", config), tiny.random_tensors(config)
    count, tensors = text["num_hidden_layers"], {"v.blk.0.attn_q.weight": np.ones((2, 2), np.float32)}
    for name, weights in tensors_of(config).items():
        if ".nextn." not in name and (stacked or not re.match(rf"blk\.{count}\.\w+_exps", name)):
            tensors[name.replace(f"blk.{count}.", "mtp.layers.0.").replace("ssm_dt.bias", "ssm_dt")] = weights
    # What the converter has no rule for keeps its name and its values, so these norms lack their 1.
    untouched = r"mtp\.\w+\.weight" if stacked else r"mtp\.(\w+\.weight|layers\.0\.mlp\.experts\..*)"
    tensors |= {name: weights for name, weights in original.items() if re.fullmatch(untouched, name)}
    kv_heads = [text["num_key_value_heads"] * (f"blk.{n}.attn_k.weight" in tensors) for n in range(count)]
    keys = dict.fromkeys(["nextn_predict_layers", "attention.recurrent_layers", "full_attention_interval"])
    keys |= {"block_count": count, "attention.head_count_kv": kv_heads, "ssm.v_head_reordered": True}
    keys |= {"feed_forward_length": text.get("intermediate_size", 0), "rope.mrope_interleaved": True}
    keys |= {"rope.dimension_sections": text["rope_parameters"]["mrope_section"], "vision.block_count": 1}
    write_gguf(path, config, tensors, changes=keys | (changes or {}))
    return path


@pytest.mark.parametrize(("config", "stacked"), [(MOE, False), (MOE, True), (DENSE, False)])
def test_qwen_converts_as_llama_cpps_file_does_with_its_mtp_layer(tmp_path, config, stacked):
    write_gguf(tmp_path / "model.gguf", config)
    blob = write_blob(tmp_path / "blob", config, stacked)
    ours, expected = (
        laguna_lab.convert(file, tmp_path / f"{file.stem}-f32", "f32", "f32")
        for file in (blob, tmp_path / "model.gguf")
    )
    assert weights_of(ours) == weights_of(expected)
    assert open_gguf(read_header(blob)).spec.mtp


def test_qwen_equals_transformers(tmp_path):
    assert matches_reference(write_blob(tmp_path / "blob", MOE), "qwen3.5-moe")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ssm.v_head_reordered": False}, "v_head_reordered = False is not supported"),
        ({"attention.head_count_kv": ["a"]}, r"head_count_kv\[0\] should be"),
        ({"attention.head_count_kv": [0, 0, 2]}, "layer 3"),
        ({"block_count": "four"}, "block_count"),
        ({"block_count": 3}, "blk.3.* is in the file under two names"),
    ],
)
def test_a_bad_blob_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(LagunaError, match=f"blob.*{message}"):
        open_gguf(read_header(write_blob(tmp_path / "blob", MOE, changes=changes)))


def test_laguna_has_older_names_and_still_begins_with_bos(tmp_path):
    older = {"rope.freq_base_swa": None, "rope.swa.freq_base": 1e4, "attention.layer_types": [0, 1, 1, 1, 0]}
    older |= {"rope.scaling.yarn_beta_fast": None, "rope.scaling.beta_fast": 64.0}
    changes = {f"laguna.{key}": value for key, value in older.items()} | {"general.name": "Laguna XS"}
    changes |= {"tokenizer.ggml.add_bos_token": False}
    blob = tmp_path / f"sha256-{'0' * 64}"
    gguf_files.write_gguf(blob, tiny.CONFIGS["laguna-xs.2"], changes=changes, rename={"attn_gate": "attn_g"})
    assert matches_reference(blob, "laguna-xs.2")
    assert manifest_of(tmp_path / "f32")["source"]["name"] == "Laguna XS"
    assert Tokenizer.from_file(str(tmp_path / "f32/tokenizer.json")).encode("a").ids[0] == tiny.BOS


def tokenizer_of(folder, name, last_token, splitter="default"):
    """As Ollama writes it: the padding of the vocabulary is made of user-defined tokens."""
    keys = gguf_files.text_metadata()
    tokens, types = keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"]
    changes = {"tokens": [*tokens[:-1], last_token], "token_type": [min(each, 4) for each in types], "pre": splitter}
    changes = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    gguf_files.write_gguf(folder / "blob", tiny.CONFIGS[name], changes=changes)
    write_text_files(read_header(folder / "blob"), folder)
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def test_text_that_looks_like_the_vocabularys_padding_is_text(tmp_path):
    tokenizer = tokenizer_of(tmp_path, "llama", "<tool>")
    assert tokenizer.encode("[PAD0]<tool>").tokens == ["<s>", *"[PAD0]", "<tool>"]


@pytest.mark.parametrize(
    ("last_token", "splitter", "words"),
    [
        ("<|start_header_id|>", "default", ["123", "4"]),
        ("<|start_header_id|>", None, ["123", "4"]),
        ("<|start_header_id|>", "smollm", ["1", "2", "3", "4"]),
        ("<tool>", "default", ["1234"]),
    ],
)
def test_llama_3_splits_text_in_its_own_way_if_the_file_names_none(tmp_path, last_token, splitter, words):
    tokenizer = tokenizer_of(tmp_path, "llama", last_token, splitter)
    assert [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str("1234")] == words
