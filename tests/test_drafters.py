"""The drafter seam, and MTP in it. test_mtp_reference.py checks the layer's mathematics."""

import random
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.engine.speculation import MAX_MTP_TOKENS, DraftLength, PromptLookup, Speculator
from laguna_lab.model.mtp import Mtp
from laguna_lab.weights.container.manifest import Manifest
from . import tiny
from .marks import thorough
from .test_batching import bits, run_together
from .tiny import PROMPT


def said(model, prompt, **options):
    model.forget()
    return bits(model.read(model.sequence(prompt, {"stop_ids": [], **options}, with_logits=True)))


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 0.7, "seed": 1, "presence_penalty": 0.1}])
def test_trained_drafts_leave_every_bit_unchanged(options):
    with laguna_lab.load("nano", context=120) as plain:
        expected = said(plain, "def read(path):\n", **options)
    with laguna_lab.load("nano-mtp", context=120, expert_slots=20) as model:
        for drafting in {"speculate": "mtp", "mtp_tokens": 1}, {"mtp_tokens": MAX_MTP_TOKENS}, {"speculate": True}:
            before = model.stats
            assert said(model, "def read(path):\n", **options, **drafting) == expected
            work = model.stats - before
            assert 0 < work.drafted_tokens >= work.accepted_tokens
            if "mtp_tokens" in drafting:  # or else the clock decides which tokens are drafted
                assert 0 < work.accepted_tokens < work.drafted_tokens
            assert work.decode_tokens == len(expected) - 1
    assert expected[-1][1] == "context"


@pytest.mark.parametrize("name", ["qwen3.5-moe", "glm"])
def test_right_and_wrong_drafts_leave_each_mixer_as_plain_decoding_does(container, monkeypatch, name):
    options, chance, real = {"max_tokens": 60, "temperature": 1, "seed": 0}, random.Random(0), Mtp.draft

    def partly_right(mtp, state, token, count):
        right = [each for each, _, _ in expected[state.length + 1 - 230 :]][: chance.randrange(count + 1)]
        return right + real(mtp, state, token, count)[len(right) :]

    with laguna_lab.load(container(name), expert_slots=5) as model:
        expected = said(model, PROMPT[:230], **options)
        monkeypatch.setattr(Mtp, "draft", partly_right)
        assert said(model, PROMPT[:230], **options, speculate="mtp", mtp_tokens=4) == expected
        assert 20 < model.stats.accepted_tokens < model.stats.drafted_tokens
        assert model.stats.prefill_tokens == 2 * 230  # no rejection went back to a snapshot


@pytest.mark.parametrize(("right", "per_token"), [(0.8, 0.05), (0.75, 0.35), (0.75, 1.0), (0.03, 0.2), (0.5, 3.0)])
def test_the_length_follows_the_gain_through_noise_and_a_warming_cache(right, per_token):
    chance, length, tokens, cost = random.Random(0), DraftLength(MAX_MTP_TOKENS), 0, 0
    for number in range(3000):
        drafted = length.choose()
        accepted = next((depth for depth in range(drafted) if chance.random() > right), drafted)
        length.learn(drafted, accepted, (1 + per_token * drafted) * chance.uniform(0.7, 1.3) * (1 + 50 / (number + 10)))
        tokens, cost = tokens + 1 + accepted, cost + 1 + per_token * drafted
    best = max(sum(right**depth for depth in range(n + 1)) / (1 + per_token * n) for n in range(MAX_MTP_TOKENS + 1))
    assert tokens / cost > 0.92 * best


@pytest.mark.parametrize(("right", "first", "each"), [(0.8, 4.0, 1.0), (0.6, 4.0, 1.0), (0.6, 0.2, 0.2)])
def test_the_length_follows_the_gain_through_a_fixed_cost_and_long_pauses(right, first, each):
    """Any draft costs `first` more. One pass in forty is held up for the time of ten."""
    costs = [1 + first * (n > 0) + each * n for n in range(MAX_MTP_TOKENS + 1)]
    for seed in range(5):
        chance, length, tokens, cost = random.Random(seed), DraftLength(MAX_MTP_TOKENS), 0, 0
        for _ in range(4000):
            drafted = length.choose()
            accepted = next((depth for depth in range(drafted) if chance.random() > right), drafted)
            length.learn(drafted, accepted, costs[drafted] * chance.uniform(0.7, 1.3) + 10 * (chance.random() < 1 / 40))
            tokens, cost = tokens + 1 + accepted, cost + costs[drafted]
        best = max(sum(right**depth for depth in range(n + 1)) / costs[n] for n in range(MAX_MTP_TOKENS + 1))
        assert tokens / cost > 0.9 * best


def test_drafting_resumes_when_it_pays_again():
    length = DraftLength(MAX_MTP_TOKENS)
    for per_token in 2.0, 0.1:
        for _ in range(800):
            length.learn(drafted := length.choose(), drafted, 1 + per_token * drafted)
        assert length.best == (0 if per_token == 2 else MAX_MTP_TOKENS)


def test_the_first_draft_is_taken_and_those_that_declined_learn_a_tokens_cost():
    class Fixed:
        drafts_in_batches = True

        def __init__(self, tokens):
            self.draft, self.choose, self.length, self.learned = lambda count: tokens[:count], lambda: 3, self, []

        def learn(self, *outcome):
            self.learned.append(outcome)

    speculator = Speculator(members := [Fixed([]), Fixed([1, 2, 3]), Fixed([4])])
    assert speculator.draft(2, in_batch=False) == [1, 2]
    speculator.learn(2, 1, 3000.0)
    seconds = pytest.approx(3000, abs=10)  # drafting takes some time too
    assert [each.learned for each in members] == [[(0, 0, pytest.approx(1500, abs=5))], [(2, 1, seconds)], []]


def test_lookup_stops_drafting_when_its_copies_keep_ending_at_once():
    """Every phrase is a copy for just long enough to start a draft."""
    tokens, drafted = [1, 2, 3, 4, 5, 6, 7], []
    speculator = Speculator([PromptLookup(tokens)])
    for number in range(7000):
        drafted.append(len(speculator.draft(31, in_batch=False)))
        tokens.append(100 + number if number % 7 == 6 else 1 + number % 7)
        speculator.learn(drafted[-1], 0, 1 + 0.3 * drafted[-1])
    assert 0 < sum(drafted) < 100  # of 1,000 chances


def test_the_first_pass_of_each_row_count_is_not_timed(container, monkeypatch):
    """It records a graph."""
    untimed = []
    monkeypatch.setattr(Speculator, "learn", lambda _, drafted, __, seconds: seconds or untimed.append(drafted))
    with laguna_lab.load(container("glm")) as model:
        for length in 2, 2, 3:
            said(model, PROMPT[:9], max_tokens=12, mtp_tokens=length, speculate="mtp")
    assert sorted(untimed) == [0, 1, 2, 3]


def test_a_batch_is_not_drafted_for_unless_a_length_is_given(container):
    with laguna_lab.load(container("qwen3.5-moe")) as model:
        for length, drafts in (None, False), (2, True):
            options = {"max_tokens": 9, "stop_ids": [], "speculate": "mtp", "mtp_tokens": length}
            run_together(model, [model.sequence(PROMPT[first : first + 9], options) for first in (0, 9)])
            assert (model.stats.drafted_tokens > 0) == drafts


def test_an_mtp_layer_that_fails_costs_only_its_drafts(container, monkeypatch, caplog):
    def unreadable(*_):
        raise LagunaError("Cannot read experts-004.safetensors.")

    with laguna_lab.load(container("glm")) as model:
        expected = said(model, PROMPT[:9], max_tokens=9)
        monkeypatch.setattr(Mtp, "draft", unreadable)
        assert said(model, PROMPT[:9], max_tokens=9, mtp_tokens=2) == expected
    assert caplog.text.count("goes on without it. Cannot read experts-004") == 1


def test_mtp_weights_are_never_narrower_than_int8(checkpoint, tmp_path):
    folder = laguna_lab.convert(
        checkpoint("glm"), tmp_path / "narrow", "int3", "int4", precision={"layers.*.mlp": "int4"}
    )
    precision = Manifest.read(folder).precision
    assert {value for name, value in precision.items() if name.startswith("layers.4.")} == {"int8", "f32"}
    assert (precision["layers.3.experts.down"], precision["layers.2.attention.indexer.head_weights"]) == ("int3", "f32")
    with pytest.raises(LagunaError, match="MTP layer, which needs int8"):
        laguna_lab.convert(checkpoint("glm"), tmp_path / "refused", precision={"layers.4.experts": "int4"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculate": "mtp"}, "has no MTP layer"),
        ({"mtp_tokens": 2}, "has no MTP layer"),
        ({"mtp_tokens": 2, "speculate": False}, "no effect"),
        ({"mtp_tokens": MAX_MTP_TOKENS + 1}, "mtp_tokens"),
        ({"speculate": "eagle"}, "'lookup' or 'mtp'"),
    ],
)
def test_a_drafter_that_cannot_be_had_is_refused(model, options, message):
    with pytest.raises(LagunaError, match=message):
        model.generate(tiny.PROMPT[:3], **options)


@pytest.mark.parametrize("rounds", [25, *thorough([200])])
def test_ctrl_c_anywhere_in_a_mixer_or_a_draft_leaves_a_state_that_is_right_or_is_not_used(container, rounds):
    chance, options = random.Random(rounds), {"max_tokens": 4, "temperature": 1, "seed": 0, "stop_ids": []}

    def interrupt(frame, event, _):
        nonlocal lines
        if Path(frame.f_code.co_filename).name not in ("delta_net.py", "mtp.py", "state.py", "cache.py", "store.py"):
            return None
        lines -= event == "line"
        if lines == 0:
            raise KeyboardInterrupt
        return interrupt

    with laguna_lab.load(container("qwen3.5-moe"), profile=False) as model:
        expected = {length: said(model, PROMPT[:length], **options) for length in (5, 50, 60, 130)}
        for _ in range(rounds):
            lines = chance.randint(1, 700)
            sys.settrace(interrupt)
            try:
                with suppress(KeyboardInterrupt):
                    list(model.generate(PROMPT[: chance.choice(list(expected))], mtp_tokens=3, **options))
            finally:
                sys.settrace(None)
            sequence = model.sequence(
                PROMPT[: (length := chance.choice(list(expected)))], options | {"mtp_tokens": 2}, True
            )
            assert bits(model.read(sequence)) == expected[length]
        assert model.stats.reused_tokens > 10 * rounds
