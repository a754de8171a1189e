"""Tiny random checkpoints of each supported model, under the published tensor names.

The weights come from numpy's frozen RandomState, so they never change: data/reference_logits.npz holds what
transformers makes of them. `python -m tests.slow.reference` writes that file again.
"""

import copy
import json
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from laguna_lab.kernels.formats.tiles import unpack_rows
from laguna_lab.kernels.jit import using_threads
from laguna_lab.model.batch import Batch, Phase, Span
from laguna_lab.model.state import capacity_for
from laguna_lab.weights.container.manifest import Manifest
from .tiny_configs import CONFIGS, VOCAB
from .tiny_weights import random_tensors

BOS, THINK, END_THINK, ASSISTANT, END = range(256, 261)
PROMPT = np.random.RandomState(0).randint(VOCAB, size=450).tolist()  # many windows long; every ring wraps twice
KEPT = slice(14, None, 15)  # the positions in reference_logits.npz

DATA = Path(__file__).parent / "data"
LAGUNA_S_TEMPLATE, LAGUNA_XS_TEMPLATE = DATA / "laguna-s.jinja", DATA / "laguna-xs.2.jinja"  # these have tool calls

# Laguna's markup. Like many templates, it leaves the reasoning of earlier turns out.
TEMPLATE = """{{ bos_token }}{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}
{% for message in messages %}
{% if message.role == "assistant" %}
{% generation %}<assistant></think>{{ message.content }}</assistant>{% endgeneration %}
{% else %}
<{{ message.role }}>{{ message.content }}</{{ message.role }}>
{% endif %}
{% endfor %}
<assistant>{{ "<think>" if enable_thinking else "</think>" }}"""


def config_of(name):
    return copy.deepcopy(CONFIGS[name])


def byte_tokenizer():
    """One token per byte, and Laguna's kind of added tokens. Its post-processor writes BOS, as does the template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: number for number, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.add_tokens([AddedToken(tag) for tag in ("<think>", "</think>", "<assistant>", "</assistant>")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


def write_json(path, value):
    path.write_text(json.dumps(value), encoding="utf-8")


def write_checkpoint(folder, config, tensors=None, dtype="float32", shards=1, text=True):
    folder.mkdir(parents=True)
    write_json(folder / "config.json", config)
    tensors = random_tensors(config) if tensors is None else tensors
    if dtype != "float32":
        tensors = {k: v.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype) for k, v in tensors.items()}
    files = (
        [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    placed = {name: files[number % shards] for number, name in enumerate(tensors)}
    for file in files:
        save_file({name: tensors[name] for name in tensors if placed[name] == file}, folder / file, {"format": "pt"})
    if shards > 1:
        write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": placed})
    if text:
        byte_tokenizer().save(str(folder / "tokenizer.json"))
        write_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "<s>"})
        write_json(folder / "generation_config.json", {"eos_token_id": [BOS, END]})
        (folder / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
    return folder


def reference_logits(name):
    with np.load(DATA / "reference_logits.npz") as stored:
        return stored[name]


def error(logits, reference):
    """The largest difference, as a share of the reference's range."""
    return np.abs(logits - reference).max() / np.ptp(reference)


def weight_errors(folder, exact):
    """Each matrix's distance from that of another container, relative to its size. A layer's experts count as one."""

    def matrices(folder):
        manifest, dense = Manifest.read(folder), load_file(folder / "dense.safetensors")
        for name, layout in manifest.matrices.items():
            yield name, unpack_rows(dense[name], layout, np.arange(layout.rows))
        for layer, record in manifest.records.items():
            records = load_file(folder / f"experts-{layer:03}.safetensors")["experts"]
            for name, layout, at in (("gate_up", record.gate_up, 0), ("down", record.down, record.gate_up.nbytes)):
                tiles = (each[at : at + layout.nbytes].reshape(layout.shape) for each in records)
                yield f"layers.{layer}.experts.{name}", [unpack_rows(t, layout, np.arange(layout.rows)) for t in tiles]

    theirs = {name: np.array(matrix, np.float64) for name, matrix in matrices(exact)}
    return {name: np.linalg.norm(ours - theirs[name]) / np.linalg.norm(theirs[name]) for name, ours in matrices(folder)}


def backend_of(model):
    return model.engine.scheduler.backend


def latest(model):
    """The prefix that was lent last."""
    return model.engine.scheduler.prefixes.store.prefixes[-1]


def prompt_logits(model, ids):
    return next(model.forced_logits(ids))


def forward(backend, ids, state, all_logits=False):
    """Append `ids` to a state, with no scheduler. Returns the last token's logits [1, V], or all of them [T, V]."""
    rows = []
    for first in range(0, max(len(ids), 1), backend.chunk):
        chunk = list(ids[first : first + backend.chunk])
        if (
            capacity := capacity_for(state.length + len(chunk), state.kv_capacity, backend.context)
        ) != state.kv_capacity:
            state.resize(capacity)
        span = Span(
            state, state.length, chunk, Phase.PREFILL if len(ids) > 1 else Phase.DECODE, len(chunk) if all_logits else 1
        )
        rows.append(np.empty((span.outputs, backend.vocab_size), np.float32))
        with using_threads(backend.threads), np.errstate(all="ignore"):
            list(backend.forward(Batch([span], rows[-1])))
    return np.concatenate(rows) if all_logits else rows[-1]


@contextmanager
def listening(model, listener):
    model.probes.listen(listener)
    try:
        yield
    finally:
        model.probes.stop_listening(listener)


def forced_logits(model, prompt=30, total=50):
    """A prefill, then decode."""
    model.forget()
    return np.array(list(model.forced_logits(PROMPT[:prompt], PROMPT[prompt:total]))).tobytes()
