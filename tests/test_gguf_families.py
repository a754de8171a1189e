"""Qwen, Gemma and GLM from GGUF, whose files rearrange their tensors and leave some settings out."""

import json
import re
import struct

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.weights.checkpoints.gguf.families import Metadata
from laguna_lab.weights.checkpoints.gguf.header import GgufHeader, read_header
from laguna_lab.weights.checkpoints.gguf.model import spec_from_metadata
from laguna_lab.weights.checkpoints.gguf.reader import find_gguf, open_gguf
from laguna_lab.weights.checkpoints.gguf.text import write_text_files
from laguna_lab.weights.hub.names import HubName, choose_gguf
from . import gguf_files, tiny
from .gguf_layouts import ARCHITECTURES, metadata_of, tensors_of, write_gguf
from .test_convert import manifest_of, weights_of
from .test_gguf import matches_reference

pytestmark = pytest.mark.thorough

GLM, QWEN = tiny.CONFIGS["glm"], tiny.CONFIGS["qwen3.5-moe"]
WIDE = {  # rows of whole blocks, in every matrix that is cut by heads or stacked
    "glm": {**GLM, "hidden_size": 256, "kv_lora_rank": 256, "qk_nope_head_dim": 32, "n_routed_experts": 3},
    "qwen3.5": {**tiny.CONFIGS["qwen3.5"], "hidden_size": 256},
}


@pytest.mark.parametrize("name", ["qwen2.5", "qwen3", "gemma2", "qwen3.5-moe", "qwen3.5", "glm"])
def test_each_family_equals_transformers(tmp_path, container, name):
    write_gguf(tmp_path / "model.gguf", tiny.CONFIGS[name])
    assert matches_reference(tmp_path / "model.gguf", name)
    # Logits do not show the MTP layer.
    errors = tiny.weight_errors(tmp_path / "f32", container(name, "f32", "f32"))
    mtp = [error for matrix, error in errors.items() if matrix.startswith("layers.4.")]
    assert (bool(mtp), any(mtp)) == (name in ("qwen3.5-moe", "glm"), False)
    ours, theirs = (load_file(each / "dense.safetensors") for each in (tmp_path / "f32", container(name, "f32", "f32")))
    assert all(np.array_equal(ours[key], theirs[key]) for key in theirs if key.startswith("layers.4."))


@pytest.mark.parametrize(("kind", "kept"), [("Q4_0", "int4"), ("Q8_0", "int8"), ("Q4_K", "q4_k"), ("IQ3_S", "iq3_s")])
@pytest.mark.parametrize(
    ("name", "matrices"),
    [
        ("qwen3.5", ["0.attention.qkv", "0.attention.gate", "1.attention.qkv", "1.attention.gate"]),
        ("glm", ["0.attention.kv_down", "0.attention.v_up", "0.attention.indexer.k"]),
    ],
)
def test_rows_that_are_picked_out_keep_their_codes(tmp_path, name, matrices, kind, kept):
    config = WIDE[name]
    meant = write_gguf(tmp_path / "rounded.gguf", config, tensors_of(config, merged=True), lambda name: kind)
    write_gguf(tmp_path / "meant.gguf", config, meant)
    folder = laguna_lab.convert(tmp_path / "rounded.gguf", tmp_path / "out")
    errors = tiny.weight_errors(folder, laguna_lab.convert(tmp_path / "meant.gguf", tmp_path / "f32", "f32", "f32"))
    precision = manifest_of(folder)["precision"]
    assert {(precision[f"layers.{each}"], errors[f"layers.{each}"]) for each in matrices} == {(kept, 0)}
    assert max(errors.values()) < 0.12  # what was not kept is rounded, but is the right tensor


def test_a_delta_nets_projections_may_be_stacked_in_pairs(tmp_path):
    write_gguf(tmp_path / "model.gguf", QWEN, tensors_of(QWEN, merged=True))
    assert matches_reference(tmp_path / "model.gguf", "qwen3.5-moe")


def write_fused(source, path):
    """A copy of a file, as llama.cpp's `--fuse-qkv` and `--fuse-gate-up-exps` would have written it."""
    reader, stacks = gguf.GGUFReader(source), {}
    metadata = read_header(source).metadata
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"))
    gguf_files.add_metadata(writer, metadata)
    for tensor in sorted(reader.tensors, key=lambda each: each.name.replace("attn_q.", "attn_a.")):  # q, k, v
        name = re.sub(r"ffn_(gate|up)_exps", "ffn_gate_up_exps", re.sub(r"attn_[qkv]\.", "attn_qkv.", tensor.name))
        stacks.setdefault((name, tensor.tensor_type), []).append(tensor.data)
    for (name, kind), stack in stacks.items():
        writer.add_tensor(name, np.concatenate(stack, axis=int("_exps" in name)), raw_dtype=kind)
    gguf_files.finish(writer)


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        (QWEN, "F32"),  # q has a gate in each head, and a delta net's projection has the fused name too
        (WIDE["qwen3.5"], "Q4_K"),
        (tiny.CONFIGS["qwen2.5"], "F32"),  # biases
        (tiny.CONFIGS["granite"], "F32"),  # the rows of q and k are permuted, and those of v are not
        (tiny.CONFIGS["llama"], "Q8_0"),
        (tiny.CONFIGS["laguna-s"], "Q4_0"),
    ],
)
def test_fused_projections_convert_to_the_same_bytes(tmp_path, config, kind):
    write = write_gguf if config["model_type"] in ARCHITECTURES else gguf_files.write_gguf
    write(apart := tmp_path / "apart.gguf", config, kind_of=lambda name: kind)
    write_fused(apart, fused := tmp_path / "fused.gguf")
    assert not any(
        "attn_k." in name or "_up_exps" in name.replace("gate_up", "") for name in read_header(fused).tensors
    )
    ours, expected = (laguna_lab.convert(file, tmp_path / file.stem) for file in (fused, apart))
    assert weights_of(ours) == weights_of(expected)


@pytest.mark.parametrize(
    ("number", "message"),
    [
        (144, "is IQ4_KS, a type that only ik_llama.cpp reads"),
        (157, "is IQ2_KL, a type that only ik_llama.cpp reads"),
        (212, "is Q4_K_R4, a type that only ik_llama.cpp reads"),
        (33, "is Q4_0_8_8, a type that llama.cpp has dropped"),
        (9999, "has type 9999"),
    ],
)
def test_a_type_of_another_program_is_refused_by_name(tmp_path, number, message):
    tensor = struct.pack("<Q8sI2QIQ", 8, b"a.weight", 2, 256, 1, number, 0)
    (path := tmp_path / "a.gguf").write_bytes(struct.pack("<4sIQQ", b"GGUF", 3, 1, 0) + tensor + bytes(999))
    with pytest.raises(LagunaError, match=f"Tensor a.weight in .*a.gguf {message}"):
        laguna_lab.convert(path, tmp_path / "out")


def test_what_never_runs_is_skipped(tmp_path, container):
    tensors = tensors_of(GLM)
    tensors |= {name.replace("blk.4", "blk.5"): each for name, each in tensors.items() if name.startswith("blk.4")}
    tensors |= {name.replace("blk.0", "blk.1"): each for name, each in tensors.items() if "0.indexer" in name}
    tensors |= {f"blk.4.nextn.{name}.weight": tensors["output.weight"] for name in ("embed_tokens", "shared_head_head")}
    write_gguf(path := tmp_path / "model.gguf", GLM, tensors, changes={"block_count": 6, "nextn_predict_layers": 2})
    assert weights_of(laguna_lab.convert(path, tmp_path / "out", "f32", "f32")) == weights_of(
        container("glm", "f32", "f32")
    )


def test_an_mtp_layer_that_is_counted_may_be_absent(tmp_path):
    write_gguf(
        path := tmp_path / "a.gguf", GLM, {name: t for name, t in tensors_of(GLM).items() if "blk.4" not in name}
    )
    spec = open_gguf(read_header(path)).spec
    assert (len(spec.layers), spec.mtp) == (4, None)


def spec_of(name, changes, others=()):
    architecture = ARCHITECTURES[tiny.CONFIGS[name]["model_type"]]
    keys = metadata_of(tiny.CONFIGS[name]) | {"vocab_size": tiny.VOCAB} | changes
    keys = {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    return spec_from_metadata(
        Metadata(GgufHeader(None, {"general.architecture": architecture, **keys, **dict(others)}, {}))
    )


@pytest.mark.parametrize(("layers", "scalar"), [(26, 22), (46, 18)])
def test_gemmas_missing_settings_are_those_of_its_published_models(layers, scalar):
    missing = "attention.scale", "rope.freq_base", "attention.sliding_window", "attn_logit_softcapping"
    spec = spec_of("gemma2", {"block_count": layers, "final_logit_softcapping": None, **dict.fromkeys(missing)})
    first, second = (layer.attention for layer in spec.layers[:2])
    assert (first.scale, first.rope.theta, first.window, second.window) == (scalar**-0.5, 1e4, 4096, None)
    assert (first.score_cap, spec.logit_cap) == (50, 30)


@pytest.mark.parametrize(("context", "full"), [(1 << 20, [0, 1, 2, 6, 10]), (202_752, list(range(12)))])
def test_older_glm_files_tell_their_indexers_by_their_context(context, full):
    spec = spec_of("glm", {"block_count": 13, "context_length": context, "attention.indexer.types": None})
    assert [index for index, layer in enumerate(spec.layers) if layer.attention.indexer] == full


@pytest.mark.parametrize(
    ("name", "changes", "others", "message"),
    [
        ("qwen3", {"attn_logit_softcapping": 50.0}, {}, "attn_logit_softcapping = 50.0 is not supported"),
        ("qwen3", {}, {"general.architecture": "eagle3"}, "EAGLE-3 drafter cannot run alone"),
        ("qwen3", {"dspark.block_size": 8}, {}, "DSpark drafter"),
        ("qwen3.5", {}, {"prism.hadamard.version": 1}, "rotation of activations"),
        ("qwen3.5", {"ssm.state_size": None}, {}, "qwen35.ssm.state_size is missing"),
        ("qwen3.5-moe", {"attention.recurrent_layers": [True]}, {}, "recurrent_layers.*layer 1"),
        ("glm", {"expert_group_count": 8}, {}, "expert_group_count = 8"),
        ("glm", {"expert_weights_norm": None}, {}, "norm_topk_prob"),
        ("glm", {"rope.scaling.yarn_log_multiplier": 0.1}, {}, "yarn_log_multiplier"),
        ("glm", {"attention.indexer.types": [False] * 4}, {}, "needs an indexer of its own"),
        ("glm", {"nextn_predict_layers": 9}, {}, "number of layers"),
    ],
)
def test_what_the_spec_lacks_is_refused_by_name(name, changes, others, message):
    with pytest.raises(LagunaError, match=message):
        spec_of(name, changes, others)


@pytest.mark.parametrize("name", ["gemma2", "qwen3.5-moe", "glm"])
def test_any_odd_value_gives_a_spec_or_a_laguna_error(name):
    values = [None, True, -1, 0, 1, 3, 2**31 - 1, 0.5, 1e38, float("nan"), "x", [], [1], [0.5], ["a"], [[1]]]
    changes, refused = [{key: value} for key in metadata_of(tiny.CONFIGS[name]) for value in values], 0
    for change in changes:
        try:
            spec_of(name, change)
        except LagunaError:
            refused += 1
    assert len(changes) // 3 < refused < len(changes)


@pytest.mark.parametrize(
    ("model", "other"),
    [
        ("Qwen-MTP-Q8_0.gguf", "mtp-Qwen-Q8_0.gguf"),
        ("Qwen-Q8_0.gguf", "mmproj-F16.gguf"),
        ("Qwen-Q8_0.gguf", "dflash-Qwen-Q8_0.gguf"),
        ("Qwen-Q8_0.gguf", "eagle3-Qwen-Q8_0.gguf"),
        ("Qwen-Q8_0.gguf", "dspark-Qwen-Q8_0.gguf"),
        ("Qwen-Q8_0.gguf", "DFlash/Qwen-Q8_0.gguf"),
        ("laguna-s-2.1-Q8_0.gguf", "laguna-s-2.1-DFlash-Q8_0.gguf"),
        ("laguna-s-2.1-Q8_0.gguf", "laguna-s-2.1.dflash2.gguf"),
        ("RedFlash-Q8_0.gguf", "RedFlash.imatrix.gguf"),
        ("Qwen-imatrix-Q8_0.gguf", "README.md"),  # a name counts against a file only if there is a choice
    ],
)
def test_a_file_beside_the_model_is_not_taken_for_it(tmp_path, model, other):
    for name in (model, other):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    on_hub = {choose_gguf(HubName("a/b", quant=quant), {model: 2, other: 1}) for quant in (None, "Q8_0")}
    assert {find_gguf(tmp_path).name, *on_hub} == {model}


def test_a_type_that_only_the_drafter_has_is_missing():
    with pytest.raises(LagunaError, match=r"has no BF16.*There are: Q4_K_M \(0.0 GB\)\.$"):
        choose_gguf(HubName("a/b", quant="BF16"), {"s-Q4_K_M.gguf": 2, "s-DFlash-BF16.gguf": 1})


def text_files(folder, architecture, **keys):
    metadata = {"general.architecture": architecture} | {f"tokenizer.ggml.{key}": each for key, each in keys.items()}
    write_text_files(GgufHeader(folder / "model.gguf", metadata, {}), folder)
    stops = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
    return Tokenizer.from_file(str(folder / "tokenizer.json")), [keys["tokens"][each] for each in stops]


@pytest.mark.parametrize(
    ("architecture", "splitter", "words", "stops"),
    [
        ("qwen2", "qwen2", ["ह", "िन", "्द", "ी", " ", "1", "2", "3", "4"], ["<|im_end|>"]),
        ("qwen35", "qwen35", ["हिन्दी", " ", "1", "2", "3", "4"], ["<|im_end|>"]),
        ("glm-dsa", "glm4", ["ह", "िन", "्द", "ी", " ", "123", "4"], ["<|im_end|>", "<|user|>", "<|observation|>"]),
    ],
)
def test_splitters_and_stop_tokens(tmp_path, architecture, splitter, words, stops):
    tokens = ["<|im_end|>", "<|user|>", "<|observation|>", "<|assistant|>"]
    tokenizer, found = text_files(tmp_path, architecture, model="gpt2", pre=splitter, tokens=tokens, token_type=[3] * 4)
    text = "".join(words)
    assert [text[start:end] for _, (start, end) in tokenizer.pre_tokenizer.pre_tokenize_str(text)] == words
    assert found == stops


def test_gemma_starts_with_no_space_and_stops_at_the_end_of_its_turn(tmp_path):
    tokens, types = ["<unk>", "<bos>", "<eos>", "<end_of_turn>", "▁", "a", "▁a", "  "], [2, 3, 3, 3, 1, 1, 1, 4]
    keys = {"bos_token_id": 1, "eos_token_id": 2, "add_space_prefix": False}
    tokenizer, stops = text_files(tmp_path, "gemma2", model="llama", tokens=tokens, token_type=types, **keys)
    assert tokenizer.encode("a a  a").tokens == ["<bos>", "a", "▁a", "  ", "a"]
    assert stops == ["<eos>", "<end_of_turn>"]
