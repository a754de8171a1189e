"""Several conversations, prefixes on the disk, and speculation: none may change a bit."""

import errno
import itertools
import random
import stat
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import laguna_lab
from laguna_lab import lab
from laguna_lab.backends.saved_prefixes import DiskSpace, SavedPrefixes
from laguna_lab.engine.speculation import LENGTHS, DraftLength, PromptLookup, Speculator
from . import tiny


def text(seed, count):
    return random.Random(seed).choices(range(256), k=count)


def held_bytes(model):
    """The size of every array in the prefix cache."""

    def size(part):
        return sum(map(size, part)) if isinstance(part, list | tuple) else getattr(part, "nbytes", 0)

    store = model.engine.scheduler.prefixes.store
    states = [layer.arrays for each in store.prefixes for layer in each.state.layers]
    return size(states) + size([piece.content.layers for piece in store.pieces if piece.content])


@pytest.fixture
def computed(container):
    """computed(model, prompt): how many tokens that took, once its logits have been found equal to a cold run's."""
    with laguna_lab.load(container()) as cold:

        def run(model, prompt, answer=()):
            before = model.stats
            logits, *_ = model.forced_logits(prompt, answer)
            cold.forget()
            np.testing.assert_array_equal(logits, tiny.prompt_logits(cold, prompt))
            return (model.stats - before).prefill_tokens

        yield run


def test_interleaved_conversations_and_an_edited_turn(model, computed):
    a, b, answer = text(0, 300), text(1, 300), text(2, 5)
    assert [computed(model, a, answer), computed(model, b), computed(model, a)] == [300, 300, 1]
    for turn in range(3):
        a, b = a + text(10 + turn, 250), b + text(20 + turn, 250)
        assert [computed(model, a), computed(model, b)] == [250, 250]
    assert computed(model, a[:560] + text(3, 40)) == 600 - 550  # from the snapshot at the end of the turn before
    assert computed(model, [*a, 1]) == 1  # and the branch that was left is still there


def test_side_requests_do_not_push_out_a_long_prefix(model, computed):
    system, long = text(0, 400), text(0, 400) + text(1, 1000)
    computed(model, long)
    # The first finds where the prompts part, and the others start from there.
    assert [computed(model, system + text(seed, 60)) for seed in (2, 3, 5)] == [460, 60, 60]
    for seed in range(6, 26):
        computed(model, text(seed, 50))
    assert computed(model, [*long, 1]) == 1


@pytest.mark.parametrize("spare", [0, 1.5, 4])
def test_what_is_kept_stays_inside_the_budget(container, computed, spare):
    with laguna_lab.load(container(), context=900) as roomy:
        plan = roomy.engine.plan
    ram = plan.fixed_bytes + int((1 + spare) * plan.kv_bytes(900)) + 4 * plan.slot_bytes
    chance, prompts = random.Random(0), [text(0, 100)]
    with laguna_lab.load(container(), context=900, ram=ram) as model:
        for seed in range(25):
            start = chance.choice(prompts)[: chance.choice([0, 90, 400, 600])]
            prompts.append(start + text(seed, chance.choice([1, 50, 300])))
            computed(model, prompts[-1])
            assert plan.fixed_bytes + held_bytes(model) + model.expert_slots * plan.slot_bytes <= ram


def test_an_interrupted_prefill_goes_on_from_its_last_chunk(model, computed):
    def stop(position):
        if position > 900:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        next(model.forced_logits(text(0, 1200), on_prefill=stop))
    assert computed(model, text(0, 1200)) == 1200 - 768


def test_the_second_turn_of_4000_tokens_after_a_restart(tmp_path, models_folder):
    source = tiny.write_checkpoint(tmp_path / "long", {**tiny.CONFIGS["laguna-s"], "max_position_embeddings": 8192})
    prompt = text(0, 4000)
    with laguna_lab.load(source, prefix_cache="50MB") as model:
        answer = [token.id for token in model.generate(prompt, max_tokens=200, temperature=1, seed=0, stop_ids=[])]
    for second, new in ((prompt + answer + text(1, 20), 21), (prompt + text(2, 20), 20)):  # or the answer is respelled
        with laguna_lab.load(source, prefix_cache="50MB") as model, laguna_lab.load(source) as cold:
            assert tiny.prompt_logits(model, second).tobytes() == tiny.prompt_logits(cold, second).tobytes()
            assert model.stats.prefill_tokens == new
    if sys.platform != "win32":
        paths = [models_folder / ".prefixes", *(models_folder / ".prefixes").iterdir()]
        assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}


def test_a_saved_prefix_that_may_be_wrong_is_never_used(container, computed, models_folder):
    def load(*which, **options):
        return laguna_lab.load(container(*which), prefix_cache="50MB", **options)

    prompt = text(0, 300)
    with load() as model, lab.lower_top_k(model, 1):
        tiny.prompt_logits(model, prompt)
    for which, options in ((["laguna-s", "int8"], {}), ([], {"kv": "int8"})):
        with load(*which, **options) as model:
            tiny.prompt_logits(model, prompt)
    others = set((models_folder / ".prefixes").iterdir())
    for damage in (
        None,
        lambda data: data[:-1] + b"?",
        lambda data: data[:3000],
        lambda data: b"",
        lambda data: data[:9] * 9,
    ):
        for path in set((models_folder / ".prefixes").iterdir()) - others:
            path.write_bytes(damage(path.read_bytes()))
        with load() as model:
            assert computed(model, prompt) == 300
    with load() as model:
        assert computed(model, prompt) == 1
        with lab.lower_top_k(model, 1):
            tiny.prompt_logits(model, prompt)
        assert model.stats.reused_tokens == 299


def test_the_disk_is_bounded(container, computed, models_folder):
    with laguna_lab.load(container(), prefix_cache="1MB") as model:
        for seed in range(6):
            computed(model, text(seed, 300))
    assert 500_000 < sum(path.stat().st_size for path in (models_folder / ".prefixes").iterdir()) <= 10**6
    with laguna_lab.load(container(), prefix_cache="1MB") as model:
        assert [computed(model, text(seed, 300)) for seed in (5, 0)] == [1, 300]


def test_version_1_still_opens(tmp_path):
    for name in ("container-v1.zip", "prefix-v1.zip"):
        with zipfile.ZipFile(tiny.DATA / name) as archive:
            archive.extractall(tmp_path)
    with laguna_lab.load(tmp_path / "container", prefix_cache="9MB") as model:
        expected = model.logits(tiny.PROMPT[:301])[-1]
        model.forget()
        owner = model.engine.scheduler.prefixes.saved._owner | {"isa": "avx2"}
        (tmp_path / "prefixes").rename(tmp_path / ".prefixes")
        model.engine.scheduler.prefixes.saved = SavedPrefixes(tmp_path, DiskSpace(10**7, 0), model.context, owner)
        assert tiny.error(tiny.prompt_logits(model, tiny.PROMPT[:301]), expected) < 0.01
        assert model.stats.reused_tokens == 300


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 0.3, "seed": 1, "presence_penalty": 0.1}])
def test_speculation_leaves_the_output_unchanged(options):
    prompt = "".join(
        f"    def get_{name}(self):\n        return self.{name}\n\n" for name in ("a", "b", "name", "size")
    )
    with laguna_lab.load("nano", context=300, expert_slots=20) as model:
        plain = list(model.generate(prompt, stop_ids=[], **options))
        before = model.stats
        assert list(model.generate(prompt, stop_ids=[], speculate=True, **options)) == plain
        work = model.stats - before
    assert plain[-1].finish_reason == "context"
    assert before.drafted_tokens == 0 < work.accepted_tokens <= work.drafted_tokens
    assert work.decode_tokens == len(plain) - 1


def test_wrong_drafts_beyond_the_window_change_nothing(model, monkeypatch):
    def ids(**options):
        return [
            t.id for t in model.generate(text(0, 200), max_tokens=150, temperature=1, seed=0, stop_ids=[], **options)
        ]

    expected, chance = ids(), random.Random(0)

    def partly_right(self, most):
        right = expected[len(self._tokens) - 200 :][: chance.randrange(12)]
        return (right + [266] * chance.randrange(LENGTHS[-1] - 11))[:most]

    monkeypatch.setattr(PromptLookup, "draft", partly_right)
    monkeypatch.setattr(DraftLength, "choose", lambda _: LENGTHS[-1])
    assert ids(speculate=True) == expected
    assert 100 < model.stats.accepted_tokens < model.stats.drafted_tokens


@pytest.mark.parametrize(("seconds_a_token", "least", "most"), [(0.1, 900, 1000), (1.5, 0, 300)])
def test_drafting_backs_off_when_it_does_not_pay(seconds_a_token, least, most):
    tokens = text(0, 50) * 2
    drafter, drafted = Speculator([PromptLookup(tokens)]), 0
    while len(tokens) < 1100:
        draft = drafter.draft(1099 - len(tokens), in_batch=False)
        assert draft == (tokens[-50:] * 2)[: len(draft)]
        tokens += (tokens[-50:] * 2)[: len(draft) + 1]
        drafter.learn(len(draft), len(draft), 1 + len(draft) * seconds_a_token)
        drafted += len(draft)
    assert least <= drafted <= most


def saved_files(models_folder):
    return sorted((models_folder / ".prefixes").iterdir(), key=lambda path: path.stat().st_mtime_ns)


@pytest.mark.parametrize("failing_open", [0, 1], ids=["header", "contents"])
def test_a_passing_read_error_keeps_the_file(container, computed, models_folder, monkeypatch, caplog, failing_open):
    with laguna_lab.load(container(), prefix_cache="50MB") as model:
        computed(model, text(0, 300))
    (_, path), opens, real_open = saved_files(models_folder), itertools.count(), Path.open  # a snapshot, and its rows

    def troubled(file, *arguments, **options):
        if file == path and next(opens) == failing_open:
            raise OSError(errno.EIO, "Input/output error")
        return real_open(file, *arguments, **options)

    monkeypatch.setattr(Path, "open", troubled)
    with laguna_lab.load(container(), prefix_cache="50MB") as model:
        assert computed(model, text(0, 300) + text(1, 40)) == 340
        assert path.exists()
    assert ("Input/output error" in caplog.text, "damaged" in caplog.text) == (True, False)
    with laguna_lab.load(container(), prefix_cache="50MB") as model:
        assert computed(model, text(0, 300)) == 1


def test_a_wanted_file_is_read_before_others_evict_it(container, computed, models_folder, caplog):
    with laguna_lab.load(container(), context=512, prefix_cache="50MB") as model:
        plan = model.plan
        computed(model, text(0, 300))
    size = sum(path.stat().st_size for path in saved_files(models_folder))
    tight = {"context": 512, "ram": plan.fixed_bytes + plan.kv_bytes(512) + plan.slot_bytes}
    with laguna_lab.load(container(), prefix_cache=int(2.5 * size), **tight) as model:
        computed(model, text(1, 300), text(2, 5))  # its answer is written when it gives way, to a folder that is full
        assert computed(model, text(0, 300)) == 1
    assert "damaged" not in caplog.text
    assert sum(path.stat().st_size for path in saved_files(models_folder)) <= 2.5 * size


def test_after_forget_nothing_is_reused_from_the_disk(container, computed):
    with laguna_lab.load(container(), prefix_cache="50MB") as model:
        computed(model, text(0, 300))
        model.forget()
        assert computed(model, text(0, 300)) == 300
    with laguna_lab.load(container(), prefix_cache="50MB") as model:
        assert computed(model, text(0, 300)) == 1
