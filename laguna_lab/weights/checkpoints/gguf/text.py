"""Rebuilds the tokenizer, the chat template and the generation defaults from a GGUF file's metadata."""

import json
import logging
import re
import reprlib
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from laguna_lab.errors import LagunaError, checked, naming, real_number, whole_number
from laguna_lab.system.text_files import read_text
from laguna_lab.weights.checkpoints.checkpoint import is_usable_template
from .header import GgufHeader

log = logging.getLogger(__name__)

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)  # types of token

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[LETTER]+|NUMBER| ?[^\sLETTER\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA_3 = ("llama3", "llama-v3", "llama-bpe")
_QWEN, _GLM = ("qwen2", "deepseek-r1-qwen", "qwen35"), ("glm4", "glm5")
_ENDS = ("</assistant>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<end_of_turn>")
_GLM_ENDS = "<|user|>", "<|observation|>"  # GLM ends its turn by starting the next
_SAMPLING = {  # GGUF's key: our name, and the largest value allowed
    "temp": ("temperature", 1e3),
    "top_p": ("top_p", 1),
    "min_p": ("min_p", 1),
    "penalty_repeat": ("repetition_penalty", 1e3),
}


def write_text_files(header: GgufHeader, folder: Path) -> None:
    """Write the text files that a Hugging Face checkpoint of this model would have."""
    with naming(header.path):
        files = _text_files(header.metadata, header.path)
    for name, content in files.items():
        (folder / name).write_bytes((content if isinstance(content, str) else json.dumps(content, indent=1)).encode())


def _text_files(metadata: dict[str, Any], path: Path) -> dict[str, Any]:
    tokens = _list(metadata, "tokens", str)
    keys = {name: f"tokenizer.ggml.{name}_token_id" for name in ("bos", "eos", "eot", "eom", "unknown")}
    given = {name: whole_number(key, metadata[key], -1) for name, key in keys.items() if key in metadata}
    ids = {name: number for name, number in given.items() if 0 <= number < len(tokens)}  # -1 means none
    types = _list(metadata, "token_type", int, len(tokens)) or [NORMAL] * len(tokens)
    types = [UNUSED if _is_padding(token, kind) else kind for token, kind in zip(tokens, types, strict=False)]

    # A file has room for few stop ids. Like llama.cpp, we know the others by their text.
    ends = {ids[name] for name in ("eos", "eot", "eom") if name in ids} | set(_list(metadata, "eos_token_ids", int))
    known = _ENDS + _GLM_ENDS if metadata.get("general.architecture") == "glm-dsa" else _ENDS
    ends |= {i for i, token in enumerate(tokens) if token in known and types[i] in (CONTROL, USER_DEFINED)}
    generation: dict[str, Any] = {"eos_token_id": sorted(end for end in ends if 0 <= end < len(tokens))}
    for theirs, (ours, most) in _SAMPLING.items():
        if (key := f"general.sampling.{theirs}") in metadata:
            generation[ours] = round(real_number(key, metadata[key], 0, most), 6)
    if (key := "general.sampling.top_k") in metadata:
        generation["top_k"] = whole_number(key, metadata[key], -1)
    if metadata.get("general.architecture") == "laguna":
        # Poolside turns thinking on in generation_config.json, which GGUF drops. The template's own default may be off.
        generation["default_chat_template_kwargs"] = {"enable_thinking": True}
    files: dict[str, Any] = {"generation_config.json": generation}

    if tokens and (tokenizer := _tokenizer(metadata, tokens, types, ids, path)):
        files["tokenizer.json"] = tokenizer.to_str()
    files["tokenizer_config.json"] = {f"{name}_token": tokens[ids[name]] for name in ("bos", "eos") if name in ids}
    template, for_tools = metadata.get("tokenizer.chat_template"), metadata.get("tokenizer.chat_template.tool_use")
    beside = path.with_name("chat_template.jinja")
    if (
        not is_usable_template(template) and beside.name in str(template) and beside.is_file()
    ):  # the template includes it
        template = read_text(beside)
    if is_usable_template(template) and is_usable_template(for_tools):
        named = [{"name": "default", "template": template}, {"name": "tool_use", "template": for_tools}]
        files["tokenizer_config.json"]["chat_template"] = named
    elif is_usable_template(template):
        files["chat_template.jinja"] = template
    return files


def _is_padding(token: str, kind: int) -> bool:
    """Ollama fills the vocabulary up to the embedding's size with added tokens, which the model has never seen."""
    return kind == USER_DEFINED and bool(re.fullmatch(r"\[PAD\d+\]", token))


def _list(metadata: dict[str, Any], name: str, kind: type, length: int | None = None) -> list[Any]:
    key = f"tokenizer.ggml.{name}"
    values = checked(key, metadata.get(key, []), list[kind])  # type: ignore[valid-type]
    if values and length is not None and len(values) != length:
        raise LagunaError(f"{key} has {len(values)} entries for {length} tokens.")
    return values


def _tokenizer(
    metadata: dict[str, Any], tokens: list[str], types: list[int], ids: dict[str, int], path: Path
) -> Tokenizer | None:
    vocabulary = {token: i for i, token in reversed(list(enumerate(tokens))) if token and types[i] != UNUSED}
    model, splitting = metadata.get("tokenizer.ggml.model"), metadata.get("tokenizer.ggml.pre")
    if splitting in (None, "default") and "<|start_header_id|>" in vocabulary:
        splitting = "llama-bpe"  # the first files of Llama 3 do not say, and Ollama still serves some
    if model == "gpt2" and splitting is None:
        log.warning("%s does not say how its tokenizer splits text. Taking GPT-2's way.", path)
    if splitting == "refact" and metadata.get("general.architecture") == "granitemoe":
        splitting = "gpt-2"  # llama.cpp mislabels Granite's as Refact's, which splits spaces differently

    if model == "llama":
        tokenizer = _sentencepiece(metadata, vocabulary, types, tokens[ids.get("unknown", 0)])
    elif model == "gpt2" and (splitter := _splitter(splitting)):
        tokenizer = _byte_level(metadata, vocabulary, splitting)
        tokenizer.pre_tokenizer = splitter
    else:
        log.warning(
            "%s has a tokenizer that cannot be rebuilt (%s, %s), so the model will work on token ids only. "
            "For text, copy the model's own tokenizer.json into the container.",
            *(path, reprlib.repr(model), reprlib.repr(splitting)),
        )
        return None

    named = {ids.get("bos"), ids.get("eos")}
    added = [(t, i) for t, i in vocabulary.items() if types[i] in (UNKNOWN, CONTROL, USER_DEFINED) or i in named]
    tokenizer.add_tokens([AddedToken(token, special=types[i] != USER_DEFINED, normalized=False) for token, i in added])
    usually = model == "llama" or splitting in (*_LLAMA_3, "laguna")
    if "bos" in ids and metadata.get("tokenizer.ggml.add_bos_token", usually):
        start = {"id": "start", "ids": [ids["bos"]], "tokens": [tokens[ids["bos"]]]}
        tokenizer.post_processor = processors.TemplateProcessing(single="start $A", special_tokens=[start])
    return tokenizer


def _splitter(name: Any) -> Any:
    """The pre-tokenizer that a GGUF file names, or None if we do not know it."""
    gpt_2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if name in (None, "default", "gpt-2", "olmo", "mpt"):
        return gpt_2
    if name in ("refact", "starcoder", "smollm"):
        return pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), gpt_2])
    if name not in (*_LLAMA_3, *_QWEN, *_GLM, "dbrx", "smaug-bpe", "laguna"):
        return None
    number = r"\p{N}" if name in (*_QWEN, "laguna") else r"\p{N}{1,3}"
    letter = r"\p{L}\p{M}" if name == "qwen35" else r"\p{L}"  # \p{M} is a combining mark
    words = Regex(_WORDS.replace("NUMBER", number).replace("LETTER", letter))
    steps: list[Any] = [pre_tokenizers.Split(words, "isolated")]
    if name == "laguna":
        steps.insert(0, pre_tokenizers.Split(Regex(r"(?:\r?\n)+(?!\r?\n)"), "merged_with_next"))
    return pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _byte_level(metadata: dict[str, Any], vocabulary: dict[str, int], splitting: Any) -> Tokenizer:
    merges = [(left, right) for left, _, right in (merge.partition(" ") for merge in _list(metadata, "merges", str))]
    for left, right in merges:  # the library would panic
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise LagunaError(f"The tokenizer's merge {reprlib.repr((left, right))} is not of its tokens.")
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting in (*_LLAMA_3, *_GLM)))
    tokenizer.decoder = decoders.ByteLevel()
    if splitting in (*_QWEN, "olmo", "mpt"):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(metadata: dict[str, Any], vocabulary: dict[str, int], types: list[int], unknown: str) -> Tokenizer:
    """SentencePiece stores no merges. Any two tokens that spell a third merge, in the order of the third's score."""
    scores = _list(metadata, "scores", float, len(types)) or [-number for number in range(len(types))]
    merges = [
        (token[:cut], token[cut:])
        for token, number in sorted(vocabulary.items(), key=lambda item: (-scores[item[1]], item[1]))
        for cut in range(1, len(token) if types[number] == NORMAL and len(token) <= 256 else 0)
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    fallback = {"unk_token": unknown, "fuse_unk": True} if unknown in vocabulary else {}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True, **fallback))
    encoding: list[Any] = [normalizers.Replace(" ", "▁")]
    decoding: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get("tokenizer.ggml.add_space_prefix", True):
        encoding, decoding = [normalizers.Prepend("▁"), *encoding], [*decoding, decoders.Strip(" ", 1, 0)]
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return tokenizer
