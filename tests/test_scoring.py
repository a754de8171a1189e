"""The log-probabilities of given tokens: in Python, under the server's `echo`, and compared between two results."""

import subprocess
import sys
import time
import tracemalloc
from contextlib import nullcontext

import numpy as np
import pytest

import laguna_export
import laguna_lab
from laguna_lab import LagunaError, lab
from laguna_lab.api import Cancelled, log_softmax
from laguna_lab.apps.server import plain_prompts
from laguna_lab.apps.server.guard import Access
from laguna_lab.apps.server.model_api import ModelApi
from laguna_lab.apps.ui.api import API_PATH
from laguna_lab.lab.tasks import compare_tasks
from laguna_lab.model.batch import Batch, Phase, Span
from . import tiny
from .marks import thorough
from .served import serving, until
from .tiny import PROMPT

COMPLETIONS = "/v1/completions"


def logprobs_of(model, ids):
    """Of each token but the first, from the whole table of logits."""
    return [log_softmax(row)[token] for row, token in zip(model.logits(ids[:-1]), ids[1:], strict=True)]


def values(scores):
    return [each.logprob for each in scores]


@pytest.mark.parametrize("by_decode", [False, True])
@pytest.mark.parametrize("first", [1, 2, 150])
def test_scores_are_those_of_the_logits(model, first, by_decode):
    ids = PROMPT[: first + 70]
    logits = model.logits(ids[:-1])[first - 1 :]
    ids[-1], tiny.backend_of(model).chunk = int(logits[-1].argmax()), 50
    with lab.hook(model, "embedding", lambda value, where: value) if by_decode else nullcontext():
        before, scores = model.stats, model.score(ids[:first], ids[first:], top=3)
        assert (model.stats - before).decode_tokens == (70 - (first == 1) if by_decode else 0)
    for score, row, token in zip(scores, logits, ids[first:], strict=True):
        expected = log_softmax(row)
        assert (score.id, score.logprob, score.is_greedy) == (token, expected[token], token == row.argmax())
        assert [*score.alternatives.items()] == [(i, expected[i]) for i in np.argsort(-row, kind="stable")[:3]]
    assert scores[-1].is_greedy


@pytest.mark.parametrize("name", ["laguna-s", *thorough(["qwen3.5-moe"])])
def test_the_choices_of_a_question_share_its_context(container, name):
    """The first choice is longer than a sliding window or a delta net can be cut back."""
    context, choices = PROMPT[:200], [PROMPT[200:400], PROMPT[5:9]]
    with laguna_lab.load(container(name)) as model:
        expected = [logprobs_of(model, context + choice)[199:] for choice in choices]
        model.forget()
        assert values(model.score(context, choices[0])) == expected[0]
        before = model.stats
        assert values(model.score(context, choices[1])) == expected[1]
        assert (model.stats - before).prefill_tokens == 4


@pytest.mark.thorough
def test_an_export_scores_too(container, tmp_path):
    with laguna_lab.load(laguna_export.export(container("granite", "f32", "f32"), tmp_path / "x")) as model:
        scores = values(model.score(PROMPT[:10], PROMPT[10:90]))
        assert scores == pytest.approx(logprobs_of(model, PROMPT[:90])[9:], abs=1e-4)


def test_a_block_of_logits_is_shared_among_spans():
    seen = []
    spans = [
        Span(None, 7, [0], Phase.DECODE, 1),
        Span(None, 10, [0] * 6, Phase.PREFILL, 4, on_logits=lambda at, rows: seen.append((at, rows.ravel().tolist()))),
        Span(None, 0, [0] * 3, Phase.PREFILL, 2),
    ]
    batch, logits = Batch(spans, np.zeros((3, 1))), np.arange(7.0)[:, None]
    for first in 0, 3, 6:
        batch.store_logits(first, logits[first : first + 3])
    assert (seen, batch.logits.ravel().tolist()) == ([(12, [1, 2]), (14, [3, 4])], [0, 5, 6])


def test_scoring_shares_passes_and_survives_preemption_and_a_neighbours_end(model):
    texts, scheduler = [PROMPT[:120], PROMPT[100:200], PROMPT[300:400]], model.engine.scheduler
    expected = [logprobs_of(model, ids) for ids in texts[:2]], [token.id for token in model.generate([3], max_tokens=5)]
    model.forget()
    tiny.backend_of(model).chunk = 60
    scorings, answer = [model.scoring(ids[:1], ids[1:]) for ids in texts], model.sequence([3], {"max_tokens": 5})
    sequences, steps = [answer, *(each.sequence for each in scorings)], 0
    while scheduler.step([each for each in sequences if not each.ending], []):
        if (steps := steps + 1) == 1:
            assert len({each.sequence.last_pass for each in scorings}) == 1
        if steps == 15:
            assert 0 < scorings[0].sequence.first_output < 118
            scorings[2].sequence.cancel()
            scheduler.suspend_all()
    assert ([values(each.scores(model.read(each.sequence))) for each in scorings[:2]], answer.tokens[1:]) == expected
    with pytest.raises(Cancelled):
        list(scorings[2].scores(model.read(scorings[2].sequence)))


@pytest.mark.thorough
def test_no_table_of_logits_is_made():
    with laguna_lab.load("nano") as model:
        ids, peaks = list(range(1000)), []
        for work in lambda: list(model.generate(ids, max_tokens=1)), lambda: model.score(ids[:1], ids[1:], top=1):
            model.forget()
            tracemalloc.start()
            work()
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        assert peaks[1] - peaks[0] < 4 * len(ids) * model.vocab_size / 8


def test_a_route_bias_counts_even_for_one_token(container):
    with laguna_lab.load(container(), expert_slots=12, route_bias=1.0, profile=False) as model:
        assert values(model.score(PROMPT[:30], PROMPT[30:31])) != logprobs_of(model, PROMPT[:31])[-1:]


def test_what_cannot_be_scored(container):
    with laguna_lab.load(container(), context=64) as model:
        assert len(model.score(PROMPT[:60], PROMPT[60:65])) == 5
        with lab.lower_top_k(model, 1):
            assert len(model.score(PROMPT[:60], PROMPT[60:65])) == 5
        assert [each.id for each in model.score("a", "bc")] == model.tokenizer.encode("bc")
        for arguments, message in (
            ((PROMPT[:60], PROMPT[60:66]), "has 65 tokens"),
            (([1], ""), "continuation is empty"),
            (([1], [10**6]), "A token id"),
            (([1], None), "not None"),
            (([1], [1], -1), "top must be"),
        ):
            with pytest.raises(LagunaError, match=message):
                model.score(*arguments)


# The server.


def test_echo_scores_the_prompt_also_when_it_is_cached(served_nano):
    model, text = served_nano.model, "é = 'naïve 🙂'\nimport"
    ids, body = model.prompt_ids(text), {"prompt": text, "echo": True, "logprobs": 2, "temperature": 0}
    answer = "".join(token.text for token in model.generate(text, max_tokens=2, temperature=0))
    for max_tokens in 2, 0:
        status, reply = served_nano.ask(COMPLETIONS, body | {"max_tokens": max_tokens})
        (choice,), columns = reply["choices"], reply["choices"][0]["logprobs"]
        assert (status, choice["text"], choice["finish_reason"]) == (200, text + answer * bool(max_tokens), "length")
        assert columns["token_logprobs"][: len(ids)] == [None, *logprobs_of(model, ids)]
        assert {len(column) for column in columns.values()} == {len(ids) + max_tokens}
        assert (columns["top_logprobs"][0], len(columns["top_logprobs"][1])) == (None, 2)
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (len(ids), max_tokens)
        added = len(ids) - len(model.tokenizer.encode(text))
        for token, offset in [*zip(columns["tokens"], columns["text_offset"], strict=True)][added:]:
            assert (
                not choice["text"][offset].isascii() if "\ufffd" in token else choice["text"].startswith(token, offset)
            )
    plain = served_nano.ask(COMPLETIONS, {"prompt": ids, "echo": True, "max_tokens": 0})[1]["choices"][0]
    assert (plain["text"], plain["logprobs"]) == (model.tokenizer.decode(ids), None)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_list_of_prompts_is_each_prompt_alone_streamed_or_not(served_nano):
    prompts = [[*range(5, 45), 7, 8], [*range(5, 45), 9], [*range(5, 20)], [3]]
    options = {"model": "any", "echo": True, "logprobs": 1, "max_tokens": 2, "n": 2, "seed": 1, "temperature": 2}
    create, before = served_nano.client.completions.create, served_nano.model.stats
    whole = create(prompt=prompts, **options)
    assert (served_nano.model.stats - before).prefill_tokens < 60  # the shared tokens are scored once
    alone = [create(prompt=prompt, **options) for prompt in prompts]
    assert [choice.index for choice in whole.choices] == list(range(8))
    assert [(c.text, c.logprobs) for c in whole.choices] == [(c.text, c.logprobs) for a in alone for c in a.choices]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        99,
        sum(a.usage.completion_tokens for a in alone),
    )
    assert whole.usage.prompt_tokens_details.cached_tokens == 39 + 14  # of the second and the third prompt

    chunks = list(create(prompt=prompts, stream=True, extra_body={"return_progress": True}, **options))
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert ("".join(each.text for each in own), own[-1].finish_reason) == (choice.text, choice.finish_reason)
        streamed = [value for each in own if each.logprobs for value in each.logprobs.token_logprobs]
        assert streamed == choice.logprobs.token_logprobs
    read = [each["processed"] for chunk in chunks if (each := getattr(chunk, "prompt_progress", None))]
    assert (read, read[-1]) == (sorted(read), 99)


def test_echo_is_decoded_under_a_lossy_setting(container):
    body = {"prompt": PROMPT[:20], "echo": True, "logprobs": 0, "max_tokens": 1}
    with (
        laguna_lab.load(container(), expert_slots=12, route_bias=1.0, profile=False) as model,
        serving(model) as served,
    ):
        scores = served.ask(COMPLETIONS, body)[1]["choices"][0]["logprobs"]["token_logprobs"]
        assert (len(scores), model.stats.decode_tokens) == (21, 18)
        assert scores[1:-1] != logprobs_of(model, PROMPT[:20])


def test_a_disconnect_ends_the_scoring(served_nano):
    model, body = served_nano.model, {"prompt": list(range(1000)), "echo": True, "logprobs": 1}
    with lab.hook(model, "embedding", lambda value, where: time.sleep(0.01)):
        connection = served_nano.send(COMPLETIONS, body)
        until(lambda: model.stats.decode_tokens)
        connection.close()
        until(lambda: not served_nano.ask("/profile")[1]["busy"])
        assert model.stats.decode_tokens < 900


def test_the_limits_of_a_list_of_prompts(served_nano):
    many = [[5] * 1024] * (plain_prompts.MOST_TOKENS // 1024 + 1)
    for prompt, message in (many, "32,768 tokens in all"), (["a", ""], "is empty"), (["a", [5] * 1025], "1025 tokens"):
        status, reply = served_nano.ask(COMPLETIONS, {"prompt": prompt})
        assert (status, message in reply["error"]["message"]) == (400, True)
    assert served_nano.model.stats.prefill_tokens == 0


def test_the_tokenizer_is_described_and_the_app_passes_every_route_on(served_nano):
    info = served_nano.ask("/tokenizer_info")[1]
    assert (info["eos_token"], info["pad_token"]) == ("<|start|>", None)
    assert info["chat_template"] == served_nano.model.template.source
    api = ModelApi(served_nano.model, {}, Access(None, ()))
    assert [route.path for route in api.routes if not API_PATH.match(route.path)] == []


# Comparing results.


def results_of(**tasks):
    """As the harness gives them. Its perplexity is a number for each question too, but no mean of those."""
    samples = {
        task: [
            {"doc_id": i, "doc_hash": "h", "filter": "none", "metrics": ["acc", "ppl"], "acc": score, "ppl": -1.0}
            for i, score in enumerate(scores)
        ]
        for task, scores in tasks.items()
    }
    return {"samples": samples, "results": {t: {"acc,none": np.mean(s), "ppl,none": np.e} for t, s in tasks.items()}}


def test_tasks_are_compared_question_by_question():
    first, second = results_of(a=[1, 1, 0, 0], b=[0.5, 0.25]), results_of(a=[1, 0, 1, 1], b=[0.75, 0.5])
    second["samples"]["a"].reverse()
    a, b, both = compare_tasks(first, second)
    assert [a[key] for key in ("metric", "first", "second", "difference", "higher", "lower")] == [
        "acc",
        0.5,
        0.75,
        0.25,
        2,
        1,
    ]
    assert (b["difference_interval"], both["task"], both["questions"]) == ([0.25, 0.25], "all", 6)
    (same,) = compare_tasks(*[results_of(a=[0, 1] * 50)] * 2)
    assert same["difference_interval"] == pytest.approx([-0.0276, 0.0276], abs=1e-4)  # 1.984 * sqrt(2 / 101 / 102)
    for other, message in (results_of(a=[1, 0, 1]), "differ in the questions"), ({"results": {}}, "log_samples"):
        with pytest.raises(LagunaError, match=message):
            compare_tasks(first, other)


@pytest.mark.thorough
@pytest.mark.parametrize(("questions", "gain", "loss"), [(20, 0.0, 0.05), (100, 0.01, 0.04), (100, 0.2, 0.1)])
def test_the_interval_covers_the_true_difference(questions, gain, loss):
    changes = np.random.default_rng(0).choice([1, -1, 0], (400, questions), p=[gain, loss, 1 - gain - loss])
    rows = [compare_tasks(results_of(a=each < 0), results_of(a=each > 0))[0] for each in changes]
    assert np.mean([low <= gain - loss <= high for low, high in (row["difference_interval"] for row in rows)]) > 0.93


@pytest.mark.thorough
def test_without_the_extra_the_error_says_what_to_install():
    code = "import sys; sys.modules['lm_eval'] = None; from laguna_lab.lab import tasks; tasks.main()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr.startswith("Error:"), '"laguna-lab[eval]"' in done.stderr) == (1, True, True)
