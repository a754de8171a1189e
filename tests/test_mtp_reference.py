"""The engine's drafts against those of plain_mtp.py, and nano's trained MTP layer on text that it never saw."""

from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import laguna_lab
from laguna_lab import lab
from laguna_lab.kernels.jit import using_threads
from laguna_lab.model.batch import Batch, Phase, Span
from laguna_lab.weights.container.library import locate
from . import plain_mtp, tiny

SAMPLE = (Path(__file__).parents[1] / "notebooks" / "sample.txt").read_text("utf-8")
DEPTH, LENGTH = 3, 340


@pytest.fixture(scope="module", params=["nano-mtp", "qwen3.5-moe", "glm"])
def pair(request, checkpoint, container, tmp_path_factory):
    """A model in float32, a text, its last layer's residuals, and the plain MTP of its checkpoint."""
    name = request.param
    if name == "nano-mtp":
        plain = plain_mtp.Laguna(locate(name), locate("nano"))
        folder = laguna_lab.convert(name, tmp_path_factory.mktemp("container"), "f32", "f32")
    else:
        plain = (plain_mtp.Glm if name == "glm" else plain_mtp.Qwen)(checkpoint(name))
        folder = container(name, "f32", "f32")
    with laguna_lab.load(folder, kv="f32", profile=False) as model:
        ids = (model.prompt_ids(SAMPLE) if name == "nano-mtp" else tiny.PROMPT)[:LENGTH]
        (residuals,) = lab.activations(model, ids, f"layers.{len(model.spec.layers) - 1}.residual").values()
        yield SimpleNamespace(backend=tiny.backend_of(model), ids=ids, residuals=residuals, plain=plain)


def new_state(backend):
    state = backend.new_state()
    state.resize(LENGTH + 20)
    return state


def append(backend, state, ids, phase):
    with using_threads(backend.threads):
        span = Span(state, state.length, ids, phase, len(ids) if phase is Phase.DECODE else 1)
        list(backend.forward(Batch([span], np.empty((span.outputs, backend.vocab_size), np.float32))))


def check_drafts(pair, state):
    """The state holds the start of the text, and the text's next token has just been sampled."""
    length, backend = state.length, pair.backend
    expected = pair.plain.drafts(pair.residuals[:length], pair.ids[1 : length + 1], DEPTH)
    with using_threads(backend.threads):
        logits = backend.mtp.logits(state, pair.ids[length], DEPTH)
        assert tiny.error(logits, expected) < 1e-4, f"at position {length}"
        assert backend.mtp.draft(state, pair.ids[length], DEPTH) == expected.argmax(axis=1).tolist()


@pytest.mark.parametrize("chunks", [[1], [2], [330], [40, 1, 23, 64, 65, 130, 7]], ids=str)
def test_drafts_after_a_prefill(pair, chunks):
    state = new_state(pair.backend)
    for chunk in chunks:
        append(pair.backend, state, pair.ids[state.length : state.length + chunk], Phase.PREFILL)
    check_drafts(pair, state)


def test_drafts_after_plain_decode(pair):
    """The longest stretch with no draft is beyond what the engine keeps of hidden states."""
    state = new_state(pair.backend)
    append(pair.backend, state, pair.ids[:10], Phase.PREFILL)
    for stretch in (1, 1, 5, 63, 64, 150):
        for _ in range(stretch):
            append(pair.backend, state, [pair.ids[state.length]], Phase.DECODE)
        check_drafts(pair, state)


@pytest.mark.parametrize(("passes", "every"), [(16, 1), (61, 30)], ids=["drafted by MTP", "mostly by another drafter"])
def test_drafts_after_drafts_were_rejected(pair, passes, every):
    state, random = new_state(pair.backend), np.random.RandomState(0)
    append(pair.backend, state, pair.ids[:30], Phase.PREFILL)
    for number in range(passes):
        if number % every == 0:
            check_drafts(pair, state)
        right, wrong = random.randint(4, size=2)
        end = state.length + 1 + right
        rejected = [(token + 1) % pair.backend.vocab_size for token in pair.ids[end : end + wrong]]
        append(pair.backend, state, pair.ids[state.length : end] + rejected, Phase.DECODE)
        assert state.cut_back(end)


def test_nanos_layer_guesses_what_nano_will_say_and_changes_nothing_of_nano():
    with laguna_lab.load("nano", profile=False) as nano, laguna_lab.load("nano-mtp", profile=False) as model:
        assert (nano.spec.mtp, nano.name, model.name) == (None, "nano", "nano-mtp")
        ids, backend = model.prompt_ids(SAMPLE)[:LENGTH], tiny.backend_of(model)
        logits, state, guesses = nano.logits(ids), new_state(backend), []
        assert (model.logits(ids) == logits).all()
        for token, following in pairwise(ids):
            append(backend, state, [token], Phase.DECODE)
            with using_threads(backend.threads):
                guesses += backend.mtp.draft(state, following, 1)
    likeliest = logits[1:].argmax(axis=1)
    commonest = np.bincount(likeliest).max() / len(likeliest)  # the best that one fixed guess could do
    assert commonest < 0.15 < 0.5 < np.mean(likeliest == guesses)
