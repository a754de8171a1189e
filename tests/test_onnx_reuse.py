"""What an export reuses of earlier prompts: in memory, where a delta net needs snapshots, and across restarts."""

import random

import numpy as np
import pytest

import laguna_export
import laguna_lab
from laguna_lab.backends.onnx.delta_state import DeviceDeltaState
from laguna_lab.engine.prefixes import saving
from laguna_lab.engine.prefixes.points import FEW_TOKENS
from laguna_lab.model.batch import Batch, Phase, Span
from . import exports, tiny
from .gguf_layouts import write_gguf
from .test_agent_prompts import chat, long, reused, words  # noqa: F401
from .test_prefixes import text

thorough = pytest.mark.thorough
QWEN = "qwen3.5-moe"


@pytest.fixture
def exported(container, tmp_path, monkeypatch):
    """exported(name, target, place): an export of f32 weights that the CPU provider can load."""

    def make(name=QWEN, target="cpu", place="device"):
        source, dest = container(name, "f32", "f32"), tmp_path / f"{name}-{target}-{place}"
        exports.load_exactly(source, dest, target, place, monkeypatch).close()
        return dest

    return make


@pytest.fixture
def prefilled(container):
    """prefilled(model, prompt, answer): how many tokens that took, once its logits have matched the f32 engine's."""
    with (
        laguna_lab.load(container(QWEN, "f32", "f32")) as qwen,
        laguna_lab.load(container("laguna-s", "f32", "f32")) as laguna,
    ):

        def run(model, prompt, answer=()):
            before, cold = model.stats, laguna if tiny.backend_of(model).cuts_back_snapshots else qwen
            ours, theirs = (np.array(list(each.forced_logits(prompt, answer))) for each in (model, cold))
            assert tiny.error(ours, theirs) < 1e-4
            return (model.stats - before).prefill_tokens

        yield run


def test_a_delta_net_goes_back_by_snapshots(exported, prefilled):
    prompt, answer = text(0, 300), text(1, 9)
    with laguna_lab.load(exported()) as model:
        assert prefilled(model, prompt, answer) == 300
        assert prefilled(model, prompt, answer) == FEW_TOKENS
        # The next turn, without the prompt's last tokens and with another answer; then with the same answer.
        assert prefilled(model, prompt := prompt[:-4] + text(2, 54), answer) == FEW_TOKENS + 50
        assert prefilled(model, prompt := prompt + answer + text(3, 5), answer) == 5
        assert prefilled(model, prompt) == 5


@thorough
def test_a_chats_turns_reuse_their_prefix(long, tmp_path):  # noqa: F811
    with laguna_lab.load(laguna_export.export(long(QWEN), tmp_path / "x")) as model:
        first = chat(words(0, 300), words(1, 100))
        assert reused(model, first) == 0
        turn = model.turn(first)
        later = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": words(2, 50)}]
        assert reused(model, type(first)([*first.messages, *later])) == len(turn.ids) - FEW_TOKENS
        assert reused(model, chat(words(0, 300), "?")) == turn.outline.system_length - FEW_TOKENS


@thorough
def test_the_snapshot_before_a_prompts_end_needs_no_spare_memory(exported, prefilled):
    with laguna_lab.load(folder := exported(), context=400) as roomy:
        ram = roomy.plan.fixed_bytes + roomy.plan.kv_bytes(400)
    with laguna_lab.load(folder, context=400, ram=ram) as model:
        assert [prefilled(model, text(0, 390), [1, 2]) for _ in range(3)] == [390, FEW_TOKENS, FEW_TOKENS]
        assert len(model.engine.scheduler.prefixes.store.pieces) == 1


@thorough
def test_a_dropped_pass_is_refused_and_the_layers_get_back_in_step(exported):
    def buffers():
        deltas = [each for each in state.layers if isinstance(each, DeviceDeltaState)]
        return {int(each.current.tensors is each._buffers[1]) for each in deltas}

    with laguna_lab.load(exported(place="host")) as model:
        state = (backend := tiny.backend_of(model)).new_state()
        tiny.forward(backend, text(0, 20), state)
        snapshot, expected = state.save(), tiny.forward(backend, text(1, 5), state.copy(256))
        next(backend.forward(Batch([Span(state, 20, text(2, 5), Phase.PREFILL, 1)], np.empty((1, tiny.VOCAB), "f4"))))
        assert (buffers(), state.cut_back(20)) == ({0, 1}, False)
        state.restore(snapshot)
        assert (buffers(), state.cut_back(19), state.cut_back(20)) == ({0}, False, True)
        np.testing.assert_array_equal(tiny.forward(backend, text(1, 5), state), expected)


@thorough
@pytest.mark.parametrize("kind", ["heads in GGUF's order", "one tap"])
def test_other_delta_nets_equal_the_engine(tmp_path, monkeypatch, kind):
    if kind == "one tap":
        source = tiny.write_checkpoint(tmp_path / "source", tiny.CONFIGS["qwen3.5"] | {"linear_conv_kernel_dim": 1})
    else:
        write_gguf(source := tmp_path / "model.gguf", tiny.CONFIGS[QWEN])
    with (
        laguna_lab.load(folder := laguna_lab.convert(source, tmp_path / "f32", "f32", "f32")) as engine,
        exports.load_exactly(folder, tmp_path / "x", "cpu", "device", monkeypatch) as model,
    ):
        ours, theirs = (np.array(list(each.forced_logits(text(0, 50), [1, 2]))) for each in (model, engine))
        assert tiny.error(ours, theirs) < 1e-4


@pytest.mark.parametrize(
    "which",
    [
        (QWEN, "cpu", "device"),
        pytest.param((QWEN, "cpu", "hot"), marks=thorough),
        pytest.param(("laguna-s", "cpu", "device"), marks=thorough),
        pytest.param(("laguna-s", "rocm", "host"), marks=thorough),
    ],
    ids="-".join,
)
def test_a_restart_reuses_the_saved_tokens(exported, prefilled, monkeypatch, which):
    monkeypatch.setattr(saving, "MOST_FILE_ROWS", 192)
    folder, prompt, answer = exported(*which), text(0, 600), text(1, 3)
    with laguna_lab.load(folder, prefix_cache="50MB") as model:
        assert prefilled(model, prompt, answer) == 600
    with laguna_lab.load(folder, prefix_cache="50MB") as model:
        assert prefilled(model, prompt + answer + [7], answer) == 1
    with laguna_lab.load(folder, prefix_cache="50MB", context=590) as model:  # too short for most of the files
        prefilled(model, prompt[:560])
    with laguna_lab.load(folder, prefix_cache="50MB") as model:
        assert prefilled(model, [*prompt[:590], 7], answer) == (591 - 568 if which[0] == QWEN else 1)


@thorough
def test_a_prefix_serves_only_the_export_that_saved_it(container, tmp_path):
    def reused_by(folder):
        with laguna_lab.load(folder, prefix_cache="50MB") as model:
            tiny.prompt_logits(model, text(0, 300))
            return model.stats.reused_tokens

    settings = {"a": {}, "b": {"accuracy_level": 0}, "c": {"experts": "host"}, "same as a": {}, "edited": {}}
    folders = [laguna_export.export(container(), tmp_path / name, **each) for name, each in settings.items()]
    exports.edit_graphs(folders[-1], lambda graph: setattr(graph, "name", "another release's"))
    assert [reused_by(each) for each in (*folders, container())] == [0, 0, 0, 299, 0, 0]


@thorough
@pytest.mark.parametrize("name", ["laguna-s", QWEN])
def test_the_files_of_a_system_prompt_hold_nothing_of_a_user(long, tmp_path, models_folder, name):  # noqa: F811
    """The host runs the experts, since the last bit of QMoE depends on the other tokens of a step."""
    folder, files = laguna_export.export(long(name), tmp_path / "x", experts="host"), []
    for seed in 1, 2:
        with laguna_lab.load(folder, system_prompt_cache="50MB") as model:
            tiny.prompt_logits(model, text(seed, 20))  # its state is used again
            reused(model, chat(words(0, 270), words(seed, 100)))
        if seed == 2:
            with laguna_lab.load(folder, system_prompt_cache="50MB") as model:
                assert reused(model, chat(words(0, 270), "?")) >= 270 - FEW_TOKENS
        files.append({path.name: path.unlink() for path in models_folder.glob(".system-prompts/*")})  # named by hash
    assert files[0] == files[1] != {}


@thorough
@pytest.mark.parametrize("name", ["laguna-s", QWEN])
def test_conversations_with_one_start_share_a_state(exported, prefilled, name):
    prompts = [text(0, 1030) + text(seed, 90) for seed in (1, 2, 3)]
    with laguna_lab.load(exported(name)) as model:
        for each in prompts:
            prefilled(model, each)
        assert len(model.engine.scheduler.prefixes.store.prefixes) == 1
        assert [prefilled(model, [*each, 7]) for each in prompts] == [1] * 3


@thorough
@pytest.mark.parametrize("seed", range(2))
def test_any_history_of_prompts_restarts_and_lost_files_gives_the_same_logits(exported, prefilled, models_folder, seed):
    chance, prompts, folder = random.Random(seed), [text(seed, 1100)], exported(["laguna-s", QWEN][seed % 2])
    for _ in range(3):
        with laguna_lab.load(folder, prefix_cache=chance.choice(["2MB", "99MB"])) as model:
            for _ in range(4):
                start = chance.choice(prompts)[: chance.choice([0, 300, 1024, 1090, 1300])]
                prompt = start + text(chance.random(), chance.choice([1, 40, 200]))
                prefilled(model, prompt, answer := text(0, chance.randrange(5)))
                prompts.append(prompt + answer)
                for path in models_folder.glob(".prefixes/*"):
                    if chance.random() < 0.1:
                        path.write_bytes(path.read_bytes()[:-1] + b"?")
