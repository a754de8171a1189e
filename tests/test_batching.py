"""Several sequences at once: each gets the bits that it would get alone, its own counts, and its turn."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import laguna_lab
from laguna_lab import LagunaError, lab
from laguna_lab.engine.sequence import Cancelled, Ending, Sequence, Token
from laguna_lab.engine.settings import Settings
from laguna_lab.engine.speculation import DraftLength, PromptLookup
from laguna_lab.model.batch import Phase
from laguna_lab.weights.container.expert_files import ExpertFiles
from . import tiny
from .test_prefixes import held_bytes, text

CONTEXT = 900


def sampled(prompt, max_tokens, seed=0, **more):
    return Sequence(prompt, Settings(max_tokens, temperature=1, seed=seed), CONTEXT, with_logits=True, **more)


def bits(tokens):
    return [(token.id, token.finish_reason, token.logits.tobytes()) for token in tokens]


def alone(model, sequence):
    model.forget()
    twin = Sequence(
        sequence.tokens[: sequence.prompt_length],
        replace(sequence.settings, speculate=False),
        CONTEXT,
        with_logits=True,
    )
    return bits(model.read(twin))


def watch_batches(model):
    """The list that each batch is added to."""
    backend, batches = tiny.backend_of(model), []
    forward = backend.forward
    backend.forward = lambda batch: (batches.append(batch), forward(batch))[1]
    return batches


def run_together(model, sequences):
    while live := [each for each in sequences if not each.ending]:
        assert model.engine.scheduler.step(live, []) or any(each.ending for each in live)


def ram_for(folder, states, slots=4):
    """For so many states of a whole context."""
    with laguna_lab.load(folder, context=CONTEXT) as roomy:
        plan = roomy.plan
    return plan.fixed_bytes + int(states * plan.kv_bytes(CONTEXT)) + slots * plan.slot_bytes


@pytest.fixture
def cold(container):
    with laguna_lab.load(container(), context=CONTEXT, profile=False) as model:
        yield model


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        ("laguna-s", 0),
        ("granite", 3),
        ("qwen3.5-moe", 5),
        ("glm", 6),
        *(
            pytest.param(name, seed, marks=pytest.mark.thorough)
            for seed, name in enumerate(["laguna-s", "qwen3.5-moe", "laguna-s", "glm", "granite"] * 4, 7)
        ),
    ],
)
def test_any_mix_of_sequences_gives_the_bits_of_each_alone(container, monkeypatch, name, seed):
    """Arrivals, lengths, seeds, cancellations, drafts, shared starts, readers that pause, and sizes of memory."""
    chance, folder = random.Random(seed), container(name)
    prompts, sequences = [text(seed, 500)], []
    for number in range(12):
        start = chance.choice(prompts)[: chance.choice([0, 40, 300, 500])]
        prompts.append(start + text(100 * seed + number, chance.choice([1, 7, 60, 250, 380])))
        settings = Settings(chance.choice([1, 8, 30]), chance.choice([0, 1]), seed=number, speculate=number % 2 == 0)
        settings = replace(settings, mtp_tokens=[None, 2][number % 4 // 2])
        sequences.append(Sequence(prompts[-1], settings, CONTEXT, with_logits=True))
    with laguna_lab.load(folder, context=CONTEXT, profile=False) as model:
        expected = {each: alone(model, each) for each in sequences}

    def partly_right(drafter, most):
        (sequence,) = [each for each in sequences if each.tokens is drafter._tokens]
        right = [token for token, _, _ in expected[sequence][len(sequence.tokens) - sequence.prompt_length :]]
        return (right[: chance.randrange(6)] + [7] * chance.randrange(4))[:most]

    monkeypatch.setattr(PromptLookup, "draft", partly_right)
    monkeypatch.setattr(DraftLength, "choose", lambda length: length._lengths[-1])
    ram, slots = ram_for(folder, [1.1, 3, 30, 30][seed % 4], 13), [None, 1, 13][seed % 3]
    options = {"prefetch": seed % 2 == 0, "prefix_cache": "20MB" if seed > 3 else None, "profile": False}
    with laguna_lab.load(folder, context=CONTEXT, ram=ram, expert_slots=slots, **options) as model:
        tiny.backend_of(model).chunk, batches = chance.choice([100, 256, 700]), watch_batches(model)
        coming, live, unread = sequences[::-1], [], set()
        while coming or live:
            if coming and (not live or chance.random() < 0.3):
                live.append(coming.pop())
            if chance.random() < 0.01:
                chance.choice(live).cancel()
            unread = {each for each in live if chance.random() < (0.8 if each in unread else 0.02)}
            ready = [each for each in live if each not in unread]
            model.engine.scheduler.step(ready, [each for each in live if each in unread])
            live = [each for each in live if not each.ending]
            shares = model.memory
            assert held_bytes(model) <= shares.kv + shares.idle_kv
            assert (sum(shares), shares.expert_cache) == (ram, model.expert_slots * model.plan.slot_bytes)
            assert shares.free >= -shares.chunk  # the chunk may be longer here than the plan would make it
        totals = model.stats

    for sequence in sequences:
        got = bits(sequence.outbox)
        assert got == (expected[sequence] if sequence.ending is Ending.FINISHED else expected[sequence][: len(got)])
        assert sequence.ending in (Ending.FINISHED, Ending.CANCELLED)
    for name in vars(sequences[0].counts):
        assert sum(getattr(each.counts, name) for each in sequences) == getattr(totals, name)
    assert 0 < totals.accepted_tokens < totals.drafted_tokens
    assert max(len(batch.spans) for batch in batches) > 1 or seed % 4 == 0  # there, one state fills the memory


def test_sequences_share_each_pass_and_keep_their_own_counts(model, cold):
    list(model.read(sampled(text(0, 100), 1)))
    batches, sequences = watch_batches(model), [sampled(text(seed, 100 + seed), 10 + seed) for seed in range(3)]
    run_together(model, sequences)
    assert [len(batch.spans) for batch in batches] == [3] * 10 + [2, 1]
    assert [{span.phase for span in batch.spans} for batch in batches] == [{Phase.PREFILL}] + [{Phase.DECODE}] * 11
    counts = [(each.counts.reused_tokens, each.counts.prefill_tokens, each.counts.decode_tokens) for each in sequences]
    assert counts == [(99, 1, 9), (0, 101, 10), (0, 102, 11)]
    assert [bits(each.outbox) for each in sequences] == [alone(cold, each) for each in sequences]


def test_a_short_request_overtakes_a_long_chunk(model, monkeypatch):
    """By a clock on which a layer of the chunk takes as long as ten short passes."""
    now, backend, scheduler = 0, tiny.backend_of(model), model.engine.scheduler
    forward, backend.chunk = backend.forward, 2048

    def slow(batch):
        nonlocal now
        for share in forward(batch):
            now += 10 if len(batch.ids) > 256 else 0
            yield share
        now += 1

    monkeypatch.setattr(backend, "forward", slow)
    monkeypatch.setattr("laguna_lab.engine.forward_pass.time.perf_counter", lambda: now)
    long, short, endless = sampled(text(0, 800), 1), sampled(text(1, 20), 12), sampled(text(2, 20), 500)
    scheduler.step([long], [])
    while not short.ending:
        scheduler.step([long, short], [])
    assert 0 < long.prefilled < 800
    while not long.ending:  # and answers do not starve it
        scheduler.step([long, endless], [])
    assert (len(endless.outbox) < 40, long.counts.prefill_tokens) == (True, 800)


def test_prompts_that_arrive_together_compute_their_shared_start_once(model):
    sequences = [sampled(text(0, 600) + text(seed, 50), 3) for seed in (1, 2, 3)]
    run_together(model, sequences)
    assert [each.counts.prefill_tokens for each in sequences] == [650, 50, 50]


def test_a_sequence_that_does_not_fit_waits_and_is_not_overtaken(container, cold):
    with laguna_lab.load(container("granite"), context=CONTEXT) as roomy:
        ram = ram_for(container("granite"), 1, 0) + roomy.plan.request_bytes(256) + 4 * roomy.plan.slot_bytes
        first, large, late = sampled(text(0, 20), 30), sampled(text(1, 850), 5), sampled(text(2, 20), 5)
        expected = [alone(roomy, each) for each in (first, large, late)]
    with laguna_lab.load(container("granite"), context=CONTEXT, ram=ram, expert_slots=4) as model:
        while not first.ending:
            assert (large.started, late.started) == (False, False)
            assert model.engine.scheduler.prefixes.fits(20)  # the late one could run
            model.engine.scheduler.step([first, large, late], [])
        run_together(model, [large, late])
    assert [bits(each.outbox) for each in (first, large, late)] == expected


def test_sequences_that_outgrow_the_memory_together_are_not_cut(container, monkeypatch):
    monkeypatch.setattr("laguna_lab.plan.budget.Plan.request_bytes", lambda *_: 0)  # here it is as large as a state
    with laguna_lab.load(container("granite"), context=CONTEXT) as roomy:
        plan, sequences = roomy.plan, [sampled(text(seed, 250), 40) for seed in range(2)]
        expected = [alone(roomy, each) for each in sequences]
    ram = plan.fixed_bytes + 2 * plan.kv_bytes(256) + 4 * plan.slot_bytes
    with laguna_lab.load(container("granite"), context=512, ram=ram, expert_slots=4) as model:
        batches = watch_batches(model)
        run_together(model, sequences)
    assert [bits(each.outbox) for each in sequences] == expected
    assert len(batches[1].spans) == 2
    assert sequences[0].counts.prefill_tokens == 250 < sequences[1].counts.prefill_tokens  # the later one gave way


def test_an_expert_that_cannot_be_read_fails_only_those_that_need_it(container, cold, monkeypatch):
    def used(sequence):
        before = cold.cache.uses.copy()
        alone(cold, sequence)
        return set(map(tuple, np.argwhere(cold.cache.uses > before).tolist()))

    def troubled(files, key, slot):
        if key == bad:
            raise LagunaError("Bad sector.")
        read(files, key, slot)

    spared, hit = sampled([5], 2), sampled(text(1, 40), 2)
    expected, bad, read = alone(cold, spared), min(used(hit) - used(spared)), ExpertFiles.read
    monkeypatch.setattr(ExpertFiles, "read", troubled)
    with laguna_lab.load(container(), profile=False) as model:
        run_together(model, [spared, hit])
    assert (bits(spared.outbox), hit.ending, str(hit.outbox[0])) == (expected, Ending.FAILED, "Bad sector.")


def test_a_constraint_that_fails_leaves_the_others_alone(model, cold):
    class Broken:
        def choose(self, sample):
            raise LagunaError("No way on.")

    good, bad = sampled(text(0, 9), 5), sampled(text(1, 9), 5, constraints=Broken())
    run_together(model, [bad, good])
    assert (bits(good.outbox), str(bad.outbox[0])) == (alone(cold, good), "No way on.")


def test_generators_on_several_threads_share_passes(model):
    def answer(seed):
        stream = model.generate(text(seed, 30), max_tokens=60, temperature=1, seed=seed, stop_ids=[])
        first = next(stream)
        together.wait(30)
        return [first, *stream]

    together = threading.Barrier(1)
    expected = list(map(answer, range(4)))
    batches, together = watch_batches(model), threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(4))) == expected
    assert max(len(batch.spans) for batch in batches) == 4
    assert len(batches) < 4 * 60 * 0.75


def test_a_generator_that_is_alone_runs_on_its_callers_thread_and_no_further_than_it_is_read(model):
    threads = set()
    with tiny.listening(model, lambda *_: threads.add(threading.current_thread())):
        next(paused := model.generate(text(0, 9), stop_ids=[]))
        list(model.generate(text(1, 9), max_tokens=6, stop_ids=[]))
    assert (threads, model.stats.decode_tokens) == ({threading.current_thread()}, 5)
    assert isinstance(next(paused), Token)


@pytest.mark.parametrize("in_background", [False, True])
def test_another_thread_cancels_within_a_layer(model, in_background):
    sequence, layers = sampled(text(0, 200), 5), []

    def listener(event, fields):
        if event == "route":
            layers.extend(fields["layers"])
            if 2 in fields["layers"]:
                (thread := threading.Thread(target=sequence.cancel)).start()
                thread.join()

    with tiny.listening(model, listener):
        with pytest.raises(Cancelled):
            next(model.read(sequence, in_background=in_background))
        time.sleep(0.05)
    assert layers == [1, 2]


def test_closing_a_model_ends_its_readers_with_an_error(model):
    def read(seed):
        for count, _ in enumerate(model.generate(text(seed, 9), stop_ids=[])):
            if count == 2:
                begun.wait(30)
            time.sleep(0.001)

    begun = threading.Barrier(4)
    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read, seed) for seed in range(3)]
        begun.wait(30)
        model.close()
        assert all("closed" in str(reader.exception(30)) for reader in readers)


def test_a_hook_may_call_another_model_that_other_threads_are_using(model, cold):
    expected, seen, done = cold.logits([1, 2]), [], threading.Event()

    def use_the_other():
        while not done.is_set():
            list(cold.generate([3], max_tokens=5, stop_ids=[]))

    def hooked():
        with lab.hook(model, "*.residual", lambda *_: seen.append(cold.logits([1, 2]))):
            list(model.generate([4], max_tokens=10, stop_ids=[]))
        done.set()

    threads = [threading.Thread(target=work, daemon=True) for work in (use_the_other, use_the_other, hooked)]
    for thread in threads:
        thread.start()
    assert done.wait(60)
    for thread in threads:
        thread.join()
    assert [each.tobytes() for each in seen] == [expected.tobytes()] * 50


def test_a_trace_of_several_threads_replays_to_the_live_counts(container):
    with laguna_lab.load(container(), expert_slots=14) as model, lab.record(model) as recording:
        streams = [model.generate(text(seed, 20), max_tokens=15, stop_ids=[]) for seed in range(3)]
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(list, streams))
    replay, live = lab.simulate(recording.trace, "due", prefetch=True), recording.trace.live
    assert (replay.hits, replay.prefetch_hits, len(recording.trace["tokens"])) == (
        live["hits"],
        live["prefetch_hits"],
        102,
    )


def test_drafts_are_prefetched_for_and_only_accepted_ones_count_as_uses(container, monkeypatch):
    def run(speculate):
        with laguna_lab.load(container(), expert_slots=14, prefetch=0.01, profile=False) as model:
            tokens = list(model.generate(text(0, 20), max_tokens=30, stop_ids=[], speculate=speculate))
            return [token.id for token in tokens], model.cache.uses, model.stats

    said, uses, _ = run(False)
    monkeypatch.setattr(
        PromptLookup, "draft", lambda self, most: [*said[len(self._tokens) - 20 :][:1], 266, 266][:most]
    )
    monkeypatch.setattr(DraftLength, "choose", lambda _: 3)
    _, drafted_uses, stats = run(True)
    np.testing.assert_array_equal(drafted_uses, uses)
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert stats.prefetch_hits > 5
