import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import laguna_lab
from laguna_lab import api
from laguna_lab.lab.quality import evaluate
from laguna_lab.model.router import Router
from laguna_lab.weights.container.library import locate
from laguna_lab.weights.container.manifest import Manifest
from laguna_lab.weights.hub.names import SHORT_NAMES
from .. import tiny
from ..marks import thorough
from ..test_traps import CODE_TRAPS
from .reference import load_reference, logits_of

PROSE = (tiny.DATA / "prose.txt").read_text("utf-8")
QUESTION = [{"role": "user", "content": "Why is the sky blue? Réponds en français 🙂"}]


@pytest.mark.parametrize("name", ["granite", "smollm2"])
def test_f32_gives_transformers_greedy_tokens(real, name):
    tokenizer, reference = AutoTokenizer.from_pretrained(SHORT_NAMES[name]), load_reference(SHORT_NAMES[name])
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=48, do_sample=False)[0, len(prompt) :].tolist()
    prose = tokenizer.encode(PROSE)[:400]
    expected_logits = logits_of(reference, prose)
    del reference
    with laguna_lab.load(real(name, "f32", "f32"), context=1024) as model:
        assert [token.id for token in model.generate(prompt, max_tokens=48, temperature=0)] == expected
        answer = "".join(event.text for event in model.chat(QUESTION, max_tokens=48, temperature=0))
        assert answer == tokenizer.decode(expected, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert model.tokenizer.encode(PROSE)[:400] == prose
        assert tiny.error(model.logits(prose), expected_logits) < 1e-4


def test_default_granite_is_close_to_f32(real):
    with laguna_lab.load(real("granite")) as model, laguna_lab.load(real("granite", "f32", "f32")) as exact:
        result = evaluate(model, PROSE, exact, max_windows=4)
    assert result["scored_tokens"] == 1024
    assert 0 < result["kl"] < 0.05


def test_granite_gives_the_same_bits_however_it_is_placed(real):
    runs = []
    for slots, threads, chunk in ((None, 2, 256), (5, 1, 37), (200, 3, 100)):
        with laguna_lab.load(real("granite"), expert_slots=slots, threads=threads) as model:
            tiny.backend_of(model).chunk = chunk
            ids = model.tokenizer.encode(PROSE)[:300]
            if slots is None:
                runs.append(model.logits(ids)[-9:])
            else:
                runs.append(np.stack(list(model.forced_logits(ids[:292], ids[292:]))))
    assert runs[0].tobytes() == runs[1].tobytes() == runs[2].tobytes()


def test_granite_remembers_a_conversation_without_prefilling_it_again(real):
    messages = [{"role": "user", "content": "My cat is called Pickle. Say hello to her."}]
    with laguna_lab.load(real("granite"), expert_slots=300) as model:
        answer = "".join(event.text for event in model.chat(messages, max_tokens=60))
        first = model.stats
        messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "What is my cat called?"}]
        assert "Pickle" in "".join(event.text for event in model.chat(messages, max_tokens=40))
        second = model.stats - first
    assert second.reused_tokens >= first.prefill_tokens
    assert second.misses > 0


def test_nano_equals_transformers(real):
    with laguna_lab.load(real("nano", "f32", "f32")) as model:
        ids = model.prompt_ids(PROSE[:1500])
        assert tiny.error(model.logits(ids), logits_of(load_reference(locate("nano")), ids)) < 1e-4


@pytest.mark.parametrize("name", ["granite", "smollm2"])
def test_the_self_check_passes_a_real_model_unless_its_rope_is_wrong(real, name, monkeypatch):
    assert api.passes(Manifest.read(folder := real(name)).self_check)
    owner, function, break_it = CODE_TRAPS["interleaved rope"]
    monkeypatch.setattr(owner, function, break_it(getattr(owner, function)))
    assert not api.passes(api.score_container(folder))


def test_the_self_check_catches_experts_at_the_wrong_scale(real, monkeypatch):
    """Granite can still copy then, but not recall."""
    folder, route = real("granite"), Router.__call__

    def halved(*args):
        chosen, weights = route(*args)
        return chosen, weights / 2

    monkeypatch.setattr(Router, "__call__", halved)
    assert not api.passes(api.score_container(folder))


@pytest.mark.parametrize("precision", ["f32", *thorough(["int8", "int6", "int4", "int3"])])
def test_granite_passes_the_self_check_in_every_precision(real, precision):
    assert api.passes(Manifest.read(real("granite", precision, precision)).self_check)
