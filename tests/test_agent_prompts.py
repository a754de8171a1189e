"""What a coding agent's prompts reuse: of other conversations, in memory, and across restarts."""

import importlib
import random
import stat
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import openai
import pytest

import laguna_lab
from laguna_lab.apps.cli.disk_caches import say_what_is_kept, with_server_defaults
from laguna_lab.engine.prefixes.points import INTERVAL, Outline
from laguna_lab.engine.prefixes.store import MAX_STATES
from laguna_lab.text.request import Chat
from . import tiny
from .release.commands import command_line, listening
from .styles import STYLES, write_style
from .test_prefixes import held_bytes, text

thorough = pytest.mark.thorough


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """long(name): the container of a tiny model with a long context."""
    folder = tmp_path_factory.mktemp("long")

    def container(name):
        if not (folder / name).exists():
            config = tiny.config_of(name)
            config.get("text_config", config)["max_position_embeddings"] = 16384
            laguna_lab.convert(tiny.write_checkpoint(folder / f"{name}-source", config), folder / name)
            if name != "laguna-s":
                write_style(folder / name, STYLES["glm" if name == "glm" else "qwen3.5"])
        return folder / name

    return container


def words(seed, count):
    return "".join(random.Random(seed).choices("abcdefgh", k=count))


def chat(system, question, **options):
    return Chat([{"role": "system", "content": system}, {"role": "user", "content": question}], **options)


def reused(model, request):
    sequence = model.answer(model.turn(request), {"max_tokens": 3})
    list(model.read(sequence))
    return sequence.counts.reused_tokens


def computed(model, prompt, answer=()):
    before = model.stats
    list(model.forced_logits(prompt, answer))
    return (model.stats - before).prefill_tokens


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("laguna-s", {"expert_slots": 8}),  # in long chunks
        pytest.param("laguna-s", {"kv": "int8"}, marks=thorough),
        pytest.param("qwen3.5-moe", {"expert_slots": 8}, marks=thorough),
        pytest.param("qwen3.5-moe", {}, marks=thorough),
        pytest.param("glm", {}, marks=thorough),
    ],
)
def test_the_replay_of_an_agent(long, monkeypatch, name, options):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    template = tiny.LAGUNA_S_TEMPLATE if name == "laguna-s" else None
    load = partial(laguna_lab.load, long(name), chat_template=template, **options)
    with load() as cold:
        results = list(importlib.import_module("agent_replay").replay(load, 3000, cold))
    assert [each for each in results if each.reused < each.required or not each.is_exact] == []
    assert sum(each.required > 3000 for each in results) >= 8


@pytest.mark.parametrize("name", ["laguna-s", "qwen3.5-moe"])
def test_a_state_is_chosen_by_what_it_can_supply(long, name):
    shared, a, b = text(0, 1800), text(1, 500), text(2, 500)
    with laguna_lab.load(long(name)) as model:
        prompts = [shared + a + text(3, 300), shared + b + text(3, 300), shared + a + text(4, 300)]
        assert [2600 - computed(model, each) for each in prompts] == [0, INTERVAL, 2048]
        model.forget()
        assert [computed(model, shared + text(seed, count)) for seed, count in enumerate([0, 300, 300, 300])][1:] == [
            300
        ] * 3


def test_snapshots_do_not_cut_a_chunk(long):
    """Each chunk reads the experts again."""
    with laguna_lab.load(long("laguna-s"), expert_slots=8, prefetch=False, profile=False) as model:
        computed(model, text(0, 3500))
        assert len(model.engine.scheduler.prefixes.store.pieces) == 4
        assert model.stats.misses <= sum(model.plan.streamed.values())


def test_a_long_answer_has_snapshots_too(long):
    prompt, answer = text(0, 900), text(1, 400)
    with laguna_lab.load(long("laguna-s")) as model:
        computed(model, prompt, answer)
        assert computed(model, prompt + answer[:150] + text(2, 10)) == 1060 - INTERVAL


def test_conversations_share_their_start(long, models_folder):
    def on_disk():
        return sum(path.stat().st_size for path in (models_folder / ".prefixes").iterdir())

    shared, options = text(0, 3 * INTERVAL), {"prefix_cache": "99MB"}
    with laguna_lab.load(long("laguna-s"), **options) as model:
        computed(model, shared + text(1, 200))
        one, one_on_disk = held_bytes(model), on_disk()
        assert [computed(model, shared + text(seed, 200)) for seed in range(2, 12)] == [200] * 10
        assert len(model.engine.scheduler.prefixes.store.prefixes) == 1
        assert [computed(model, shared + text(seed, 200) + [1]) for seed in range(1, 12)] == [1] * 11
        assert held_bytes(model) < 11 * one / 2
    assert on_disk() < 11 * one_on_disk / 2
    with laguna_lab.load(long("laguna-s"), **options) as model:
        assert [computed(model, shared + text(seed, 200) + [1, 2]) for seed in range(1, 12)] == [1] * 11


def test_the_snapshots_of_evicted_conversations_do_not_pile_up(long):
    with laguna_lab.load(long("laguna-s")) as model:
        for seed in range(1, 30):
            computed(model, text(0, 40) + text(seed, 60))
        assert len(model.engine.scheduler.prefixes.store.pieces) <= MAX_STATES + 1
        assert computed(model, text(0, 40) + text(99, 60)) <= 60


def test_short_of_memory_the_likely_forks_stay(long):
    with laguna_lab.load(long("laguna-s"), context=8000) as roomy:
        plan = roomy.plan
    ram = plan.fixed_bytes + plan.kv_bytes(8000) + 4 * plan.slot_bytes + plan.chunk_bytes(plan.chunk)
    with laguna_lab.load(long("laguna-s"), context=8000, ram=ram, expert_slots=4) as model:
        first = chat(words(0, 7000), words(1, 500))
        reused(model, first)
        assert 1 < len(model.engine.scheduler.prefixes.store.pieces) < 8
        assert held_bytes(model) <= model.memory.kv + model.memory.idle_kv <= model.plan.kv_budget
        assert reused(model, chat(words(0, 7000), "?" + words(2, 500))) == model.turn(first).outline.system_length


@pytest.mark.parametrize("name", ["laguna-s", "qwen3.5-moe", pytest.param("glm", marks=thorough)])
@pytest.mark.parametrize("length", [270, pytest.param(1100, marks=thorough)])
def test_the_files_of_a_system_prompt_hold_nothing_of_a_user(long, models_folder, name, length):
    """Neither this conversation nor the one before it changes a byte of them."""
    folder, contents = models_folder / ".system-prompts", []
    for seed in 1, 2:
        with laguna_lab.load(long(name), system_prompt_cache="50MB") as model:
            computed(model, text(seed, 20))  # its state is used again
            reused(model, chat(words(0, length), words(seed, 700)))
        if sys.platform != "win32":
            assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())} == {0o700, 0o600}
        contents.append({path.name: path.unlink() for path in folder.iterdir()})  # a name has the file's hash
    assert contents[0] == contents[1] != {}
    assert not (models_folder / ".prefixes").exists()


@pytest.mark.thorough
@pytest.mark.parametrize(("flags", "is_kept"), [([], True), (["--system-prompt-cache", "0"], False)])
def test_serve_keeps_the_system_prompt_across_a_restart_by_default(long, models_folder, flags, is_kept):
    def reused_by_a_new_server(question):
        messages = [{"role": "system", "content": "Be brief. " * 60}, {"role": "user", "content": question}]
        command = command_line("laguna-lab", "serve", long("laguna-s"), "--port", 0, "--threads", 1, *flags)
        with listening(command) as address, openai.OpenAI(base_url=f"{address}/v1", api_key="none") as client:
            usage = client.chat.completions.create(model="any", messages=messages, max_tokens=1).usage
        return usage.prompt_tokens_details.cached_tokens, usage.prompt_tokens

    assert reused_by_a_new_server("Hello")[0] == 0
    reused, prompt = reused_by_a_new_server("Bye")
    assert reused > prompt - 30 > 256 if is_kept else reused == 0
    assert {each.parent.name for each in models_folder.rglob("*.prefix")} == ({".system-prompts"} if is_kept else set())


def test_the_start_up_line_says_what_is_kept_and_how_to_stop_that(capsys, models_folder):
    say_what_is_kept(with_server_defaults({}))
    said = capsys.readouterr().err
    assert f"{models_folder / '.system-prompts'}, up to 8GB; --system-prompt-cache 0 turns that off" in said
    assert "conversations" not in said


def test_system_prompts_have_a_bound_of_their_own(long, models_folder):
    def sizes(name):
        return [path.stat().st_size for path in (models_folder / name).iterdir()]

    with laguna_lab.load(long("laguna-s"), prefix_cache="50MB") as model:
        computed(model, text(0, 2000))
    conversation = sorted(sizes(".prefixes"))
    with laguna_lab.load(long("laguna-s"), system_prompt_cache="1MB") as model:
        for seed in range(6):
            reused(model, chat(words(seed, 400), "Hello"))
    assert 500_000 < sum(sizes(".system-prompts")) <= 10**6
    assert sorted(sizes(".prefixes")) == conversation
    with laguna_lab.load(long("laguna-s"), system_prompt_cache="1MB") as model:
        assert [reused(model, chat(words(seed, 400), "Bye")) > 400 for seed in (5, 0)] == [True, False]


def test_a_nearly_full_disk_is_left_alone(long, models_folder, monkeypatch, caplog):
    monkeypatch.setattr("laguna_lab.backends.saved_prefixes.free_disk_bytes", lambda folder: 500_000_000)
    with laguna_lab.load(long("laguna-s"), system_prompt_cache="50MB") as model:
        reused(model, chat(words(0, 400), "Hello"))
    assert not list(models_folder.glob(".system-prompts/*"))
    assert caplog.text.count("nearly full") == 1


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=thorough) for seed in range(1, 12))])
def test_any_history_of_prompts_restarts_and_lost_files_changes_no_bit(long, models_folder, seed):
    chance, prompts = random.Random(seed), [text(seed, 1200)]
    folder = long(["laguna-s", "qwen3.5-moe", "glm"][seed % 3])
    with laguna_lab.load(folder, context=2500) as cold:
        plan = cold.plan
        for _ in range(3):
            ram = plan.fixed_bytes + int(chance.choice([1, 2.5, 20]) * plan.kv_bytes(2500)) + 4 * plan.slot_bytes
            with laguna_lab.load(folder, context=2500, ram=ram, prefix_cache=chance.choice(["3MB", "99MB"])) as model:
                tiny.backend_of(model).chunk = chance.choice([200, 1024, 2048])
                for _ in range(5):
                    start = chance.choice(prompts)[: chance.choice([0, 300, 1024, 1190, 1500, 2000])]
                    prompt, answer = (
                        start + text(chance.random(), chance.choice([1, 40, 400])),
                        text(0, chance.randrange(40)),
                    )
                    prompts.append(prompt + answer)
                    cold.forget()
                    np.testing.assert_array_equal(*(list(m.forced_logits(prompt, answer)) for m in (model, cold)))
                    assert held_bytes(model) <= model.memory.kv + model.memory.idle_kv
                    for path in models_folder.glob(".prefixes/*"):
                        if chance.random() < 0.05:
                            path.write_bytes(path.read_bytes()[:-1] + b"?")


@pytest.mark.parametrize("name", [pytest.param(name, marks=thorough) for name in ("laguna-s", "qwen3.5-moe")])
def test_ctrl_c_anywhere_in_the_prefix_cache_changes_no_bit(long, name):
    chance, shared = random.Random(0), text(0, 1100)
    prompts = [shared[:length] + text(seed, 150) for seed, length in enumerate([1100, 1100, 1100, 1010, 950])]
    prompts += [each + text(9, 40) for each in prompts]

    def interrupt(frame, event, _):
        nonlocal lines
        if frame.f_code.co_name not in (
            "lend",
            "_choose",
            "_park",
            "_assemble",
            "_restore",
            "restore",
            "restore_rows",
            "blanks",
            "_fill_now",
            "take_latest",
            "fill",
        ):
            return None
        lines -= event == "line"
        if lines == 0:
            raise KeyboardInterrupt
        return interrupt

    with laguna_lab.load(long(name), prefix_cache="99MB") as model:
        expected, interrupted = [tiny.prompt_logits(model, each) for each in prompts], 0
        for _ in range(150):
            lines = chance.randint(1, 130)
            sys.settrace(interrupt)
            try:
                with suppress(KeyboardInterrupt):
                    tiny.prompt_logits(model, chance.choice(prompts))
            finally:
                sys.settrace(None)
            interrupted += lines <= 0
            number = chance.randrange(len(prompts))
            np.testing.assert_array_equal(tiny.prompt_logits(model, prompts[number]), expected[number])
        assert interrupted > 50


@pytest.mark.parametrize("question", ["Read", " spaced\n", "</assistant> é 日本"])
def test_the_system_prompt_ends_after_the_tools_and_before_the_question(laguna, question):
    tools = [{"type": "function", "function": {"name": "Read", "description": "Read a file"}}]
    turn = laguna.turn(chat("Be brief. ", question, tools=tools))
    start, end = turn.outline.texts[-1]
    assert laguna.tokenizer.decode(turn.ids[: turn.outline.system_length]).rstrip().endswith("</system>\n<user>")
    assert (start, laguna.tokenizer.decode(turn.ids[start:end])) == (turn.outline.system_length, question.strip())


@pytest.mark.parametrize("first", [{"role": "assistant", "content": "secret"}, {"role": "user", "content": ""}])
def test_a_first_message_that_cannot_be_found_is_no_part_of_the_system_prompt(laguna, first):
    system, question = chat(words(0, 50), "secret").messages
    turn = laguna.turn(Chat([system, first, question]))
    assert laguna.tokenizer.decode(turn.ids[: turn.outline.system_length]).endswith(system["content"])


def test_a_template_that_the_marks_would_change(own_container, tmp_path):
    (template := tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.content | length }}{{ m.content }}{% endfor %}"
    )
    with laguna_lab.load(own_container, chat_template=template) as model:
        assert model.turn(chat(words(0, 300), "secret")).outline == Outline()


def test_points_that_a_later_snapshot_reaches_are_left_out():
    outline = Outline(((5, 500), (900, 950), (955, 960), (1500, 1990)), system_length=900)
    assert outline.snapshot_points(2000) == {516: False, 900: True, 955: False, 976: False, 1500: True, 2000: True}
