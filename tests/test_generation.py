import gc
import linecache
import random
import sys
import threading

import numpy as np
import psutil
import pytest

import laguna_lab
from laguna_lab import LagunaError
from . import tiny
from .scripted import script
from .tiny import BOS, END, END_THINK, PROMPT

HELLO = [{"role": "user", "content": "Hello"}]


def ids_of(model, prompt, count=8):
    return [token.id for token in model.generate(prompt, max_tokens=count, temperature=1, seed=0, stop_ids=[])]


def test_greedy_tokens_are_the_top_logits(model):
    ids = [token.id for token in model.generate(PROMPT[:30], max_tokens=20, stop_ids=[])]
    assert ids == model.logits(PROMPT[:30] + ids[:-1])[29:].argmax(1).tolist()


@pytest.mark.parametrize(
    ("said", "options", "texts", "finish"),
    [
        (["a🙂"], {}, ["a", "", "", "", "🙂", ""], "stop"),
        (["a🙂"], {"max_tokens": 3}, ["a", "", "\ufffd"], "length"),
        (["abab!c"], {"stop": "ab!"}, ["", "", "ab", "", ""], "stop"),
        (["xab"], {"stop": ["ab!"]}, ["x", "", "", "ab"], "stop"),  # what was held back is let out
        (["xab"], {"stop": ["ab!"], "max_tokens": 2}, ["x", "a"], "length"),
        (["a", END, "b", 3], {"stop_ids": [3]}, ["a", "</assistant>", "b", ""], "stop"),
    ],
)
def test_stopping(model, said, options, texts, finish):
    tokens = list(script(model, *said).generate("x", **options))
    assert [token.text for token in tokens] == texts
    assert [token.finish_reason for token in tokens] == [None] * (len(texts) - 1) + [finish]


def test_the_end_of_the_context_is_reported(container):
    with laguna_lab.load(container(), context=12) as model:
        assert [t.finish_reason for t in model.generate(PROMPT[:10], stop_ids=[])] == [None, None, "context"]
        assert list(model.generate([1], max_tokens=0)) == []


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        ([1, tiny.VOCAB], "token id .* from 0 to 266, not 267"),
        ([-1], "token id"),
        ([1.0], "token id"),
        (np.zeros((1, 2), int), "token id"),
        (b"bytes", "text or a list"),
        ("a\ud800", "lone surrogate .U.D800 at character 1"),
        ([1] * 2049, "2049 tokens, but the maximum context length is 2048"),
        pytest.param("a " * 20_000_000, "more than 2048 tokens", id="huge"),
    ],
)
def test_a_bad_prompt_is_refused_at_the_call(model, prompt, message):
    for call in (model.generate, model.logits):
        with pytest.raises(LagunaError, match=message):
            call(prompt)


def test_a_bad_message_is_refused_at_the_call(model):
    for content, message in (("", "empty"), ("\udc00", "surrogate"), ("a" * 3000, "maximum context length")):
        with pytest.raises(LagunaError, match=message):
            model.chat([{"role": "user", "content": content}])


def test_there_is_exactly_one_bos(model):
    for stream in (model.generate("a"), model.generate("<s>a"), model.chat(HELLO)):
        next(stream)
        assert (tiny.latest(model).tokens[0], tiny.latest(model).tokens.count(BOS)) == (BOS, 1)


@pytest.mark.parametrize("ending", [END, BOS, "</assistant> and more"])
@pytest.mark.parametrize("closing", [END_THINK, "</think>"])
def test_chat_events(model, closing, ending):
    *events, done = script(model, "Hm.", closing, "Hé", ending, "never said").chat(HELLO, thinking=True)
    assert [(e.kind, e.text) for e in events] == [*(("reasoning", c) for c in "Hm."), ("text", "H"), ("text", "é")]
    assert (done.kind, done.finish_reason) == ("done", "stop")


def test_a_conversation_that_grew_prefills_only_what_is_new(model):
    messages = [{"role": "user", "content": "A long question. " * 30}]
    list(model.chat(messages, max_tokens=1))
    before = model.stats
    messages += [{"role": "assistant", "content": "Yes."}, *HELLO]
    list(model.chat(messages, max_tokens=1))
    turn = model.stats - before
    new_text = "Yes.</assistant><user>Hello</user>\n<assistant></think>"
    assert (turn.reused_tokens, turn.prefill_tokens) == (before.prefill_tokens, len(model.tokenizer.encode(new_text)))


@pytest.mark.parametrize(
    ("second", "reused"),
    [
        (lambda first, answer: first + answer + [5], 599),  # appended
        (lambda first, answer: first + answer[:-20] + [266], 580),  # the answer's end is spelled differently
        (lambda first, answer: [*first, 266], 300),  # all of it is, and the ring has moved on: the snapshot
        (lambda first, answer: [*first[:-1], 266, 5], 299),  # <think> became </think>
        (lambda first, answer: first, 299),  # asked again
        (lambda first, answer: [*first[:40], 266], 0),  # an early turn was edited, beyond any ring's reach
    ],
)
def test_a_reused_prefix_gives_the_bits_of_a_cold_run(model, second, reused):
    prompt = second(PROMPT[:300], ids_of(model, PROMPT[:300], 300))
    warm = tiny.prompt_logits(model, prompt)
    assert model.stats.reused_tokens == reused
    np.testing.assert_array_equal(warm, model.logits(prompt)[-1])


def test_any_order_of_prompts_equals_cold_runs(container, model):
    chance, tokens = random.Random(0), PROMPT[:200]
    with laguna_lab.load(container()) as cold:
        for _ in range(80):
            keep = max(len(tokens) - chance.choice([0, 1, 60, 170, 200, 400]), 1)
            tokens = tokens[: min(keep, 700)] + chance.choices(range(200), k=chance.choice([0, 1, 90, 250]))
            split = max(len(tokens) - chance.choice([0, 3]), 1)
            *_, last = model.forced_logits(tokens[:split], tokens[split:])
            np.testing.assert_array_equal(last, cold.logits(tokens)[-1])
    assert model.stats.reused_tokens > 0


def test_generators_may_be_interleaved_and_abandoned(model):
    expected = [ids_of(model, PROMPT[:250]), ids_of(model, PROMPT[9:99])]
    streams = [model.generate(p, temperature=1, seed=0, stop_ids=[]) for p in (PROMPT[:250], PROMPT[9:99])]
    assert np.transpose([[next(stream).id for stream in streams] for _ in range(8)]).tolist() == expected


def test_ctrl_c_at_any_line_leaves_a_model_that_works(container, model):
    prompts = PROMPT[:260], PROMPT[:250] + PROMPT[:200]
    expected, chance = [ids_of(model, prompt, 3) for prompt in prompts], random.Random(0)
    lines_left = interrupts = 0

    def trace(frame, event, arg):
        nonlocal lines_left
        if event == "line":
            lines_left -= 1
            # On these lines a tracer's exception can skip a with-block's exit, which a signal cannot.
            line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
            if lines_left <= 0 and not line.startswith(("with ", "pass", "try:")):
                raise KeyboardInterrupt
        return trace if frame.f_globals.get("__name__", "").startswith("laguna_lab") else None

    with laguna_lab.load(container(), expert_slots=9) as troubled:
        for _ in range(120):
            lines_left, turn = int(2 ** chance.uniform(9, 14)), chance.randrange(2)
            sys.settrace(trace)
            try:
                ids_of(troubled, chance.choice(prompts), 3)
            except KeyboardInterrupt:
                interrupts += 1
            finally:
                sys.settrace(None)
            assert ids_of(troubled, prompts[turn], 3) == expected[turn]
    assert interrupts > 50


@pytest.mark.parametrize("name", ["laguna-s", "granite"])
def test_no_kernel_of_an_answer_runs_python_code_in_which_ctrl_c_could_be_lost(container, name):
    """numba does so while it hands back an array, and a signal's handler may run there."""
    entered = set()
    with laguna_lab.load(container(name)) as model:
        ids_of(model, [1, 2], 9)
        sys.settrace(lambda frame, *_: entered.add(frame.f_code.co_name))
        try:
            ids_of(model, [1, 2], 9)
        finally:
            sys.settrace(None)
    assert "forward" in entered
    assert not entered & {"_numba_unpickle", "__del__"}


def test_a_model_with_no_tokenizer_runs_on_ids(tmp_path):
    with laguna_lab.load(tiny.write_checkpoint(tmp_path / "bare", tiny.CONFIGS["granite"], text=False)) as model:
        assert [token.text for token in model.generate(np.array([1, 2]), max_tokens=2)] == ["", ""]
        for call in (lambda: model.generate("a"), lambda: model.chat(HELLO), lambda: model.generate([1], stop="a")):
            with pytest.raises(LagunaError, match="no tokenizer"):
                call()


def test_closed_and_dropped_models_leak_nothing(container):
    def files():
        return [(file.path, file.fd) for file in psutil.Process().open_files()]

    folder = container()
    gc.collect()
    before = files()
    with laguna_lab.load(folder) as model:
        stream = model.generate(PROMPT, stop_ids=[])
        next(stream)
    with pytest.raises(LagunaError, match="closed"):
        next(stream)
    assert model.stats.prefill_tokens == len(PROMPT)
    stream = laguna_lab.load(folder).generate(PROMPT, stop_ids=[])
    assert next(stream).id >= 0  # the stream alone keeps its model open
    del stream
    assert files() == before
    for thread in threading.enumerate():
        if thread.name.startswith("expert-reader"):
            thread.join(10)
            assert not thread.is_alive()
