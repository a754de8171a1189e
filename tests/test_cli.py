import errno
import io
import json
import math
import os
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.history import FileHistory
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from laguna_export.cli import main as export_main
from laguna_lab import api, lab, load
from laguna_lab.apps.cli import main
from laguna_lab.apps.cli.chat import chat_loop
from laguna_lab.apps.cli.terminal import show
from laguna_lab.system.cores import cpu_name
from laguna_lab.text import tokenizer
from .marks import WINDOWS
from .release.commands import command_line
from .scripted import script
from .tiny import END, END_THINK


def test_convert_then_run(cli, checkpoint, tmp_path):
    assert cli("convert", checkpoint("laguna-s"), tmp_path / "out", "--experts", "int8", "--dense", "f32")[0] == 0
    precision = json.loads((tmp_path / "out" / "manifest.json").read_text())["precision"]
    assert (precision["layers.1.experts.down"], precision["head"]) == ("int8", "f32")
    options = {"max_tokens": 9, "temperature": 0.9, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "seed": 4}
    options |= {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.2, "stop": "zz"}
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
    with load(tmp_path / "out") as model:
        text = "".join(token.text for token in model.generate("Hello", **options))
        ids = " ".join(str(token.id) for token in model.generate([2, 7, 9], **options))
    assert cli("run", tmp_path / "out", "Hello", *flags, "--expert-slots", 2, "--threads", 1)[:2] == (0, text + "\n")
    for spelling in ("2,7,9", "[2, 7, 9]", "2 7 9"):
        assert cli("run", tmp_path / "out", "--ids", spelling, *flags)[:2] == (0, ids + "\n")


def test_chat_keeps_history_and_sets_reasoning_apart(cli, model, monkeypatch):
    script(model, "Hm", END_THINK, "One", END, END_THINK, "Two", END, END_THINK, "Three")
    asked, chat = [], model.chat
    monkeypatch.setattr(model, "chat", lambda messages, **options: asked.append(messages) or chat(messages, **options))
    monkeypatch.setattr(api, "load", lambda *args, **options: model)
    code, out, err = cli("chat", model.folder, "--thinking", "--system", "S", typed="a\n\nb\n/clear\nc\n/quit\nd\n")
    assert (code, out, err) == (0, "One\nTwo\nThree\n", "[Thinking]\nHm\n[Answer]\n")
    assert [[m["content"] for m in messages] for messages in asked[-2:]] == [["S", "a", "One", "b"], ["S", "c"]]
    assert asked[-2][2]["reasoning"] == "Hm"


def test_a_typed_chat_has_editing_history_and_pastes(model, monkeypatch, models_folder, capsys):
    def typing(keys):
        asked = []
        monkeypatch.setattr(model, "chat", lambda messages: asked.append(messages[-1]["content"]) or [])
        with create_pipe_input() as keyboard, create_app_session(input=keyboard):
            keyboard.send_text(keys + "\x04")
            chat_loop(model, None, {})
        return asked[1:]

    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True))
    if WINDOWS:  # where the editor asks the console itself
        monkeypatch.setattr("laguna_lab.system.windows.is_console", lambda handle: True)
        monkeypatch.setattr("prompt_toolkit.output.create_output", lambda **options: DummyOutput())
    paste, left = "\x1b[200~one\r\n/quit\n  three\x1b[201~", "\x1b[D"
    assert typing(f"{paste}\rac{left}b\rdropped\x03x\x1b\ré\r") == ["one\n/quit\n  three", "abc", "x\né"]
    history = FileHistory(models_folder / ".chat_history")
    assert list(history.load_history_strings()) == ["x\né", "abc", "one\n/quit\n  three"]
    assert WINDOWS or (models_folder / ".chat_history").stat().st_mode & 0o777 == 0o600

    def disk_full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("prompt_toolkit.history.open", disk_full, raising=False)
    assert typing("a\rb\r") == ["a", "b"]
    assert capsys.readouterr().err.count("kept for this run only") == 1


def test_bench(cli, container, models_folder):
    flags = "--prompt-tokens", 40, "--new-tokens", 5, "--json"
    warm = json.loads(cli("bench", container(), *flags, "--ram", "2GB")[1])
    assert min(warm["prefill_tok_s"], warm["decode_tok_s"], warm["peak_rss_bytes"], warm["hit_rate"]) > 0
    plain = "--policy", "lru", "--no-prefetch", "--follow-up-tokens", 7
    tight = json.loads(cli("bench", container(), *flags, "--expert-slots", 2, "--no-warm-up", *plain)[1])
    assert (tight["decode_hit_rate"], tight["bytes_read"]) == (0, tight["misses"] * 4096)
    assert (tight["bytes_per_token"], tight["follow_up_tokens"], tight["synthetic"]) == (12 * 4096, 7, False)
    assert tight["limit_tok_s"] <= 1.000001 * tight["disk_bytes_s"] / tight["bytes_per_token"]
    assert not models_folder.exists()  # no usage profile


def test_bench_prints_a_block_for_a_report(cli, container):
    flags = "--prompt-tokens", 8, "--new-tokens", 2, "--ram", "2GB", "--policy", "lru", "--threads", 1
    first, machine, settings, speeds, blank, *rest, last = cli("bench", container(), *flags)[1].splitlines()
    figures = dict(line.split(maxsplit=1) for line in rest)
    assert (first, blank, last) == ("```", "", "```")
    assert machine.startswith(cpu_name())
    assert settings.endswith("in 2.0 GB, with threads=1")
    assert float(speeds.split("%")[0].split()[-1]) == pytest.approx(100 * float(figures["share_of_limit"]), abs=0.51)
    assert [figures[name] for name in ("policy", "kv", "formats")] == ["lru", "f16", "f32, int4, int8"]


TEXT = "Café au lait,\ns’il vous plaît. " * 4


def test_eval_gives_the_figures_of_the_logits(cli, container, tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-8")
    rounded, exact = container(), container("laguna-s", "f32", "f32")
    with load(rounded) as a, load(exact) as b:
        ids = np.array(a.tokenizer.with_start(a.tokenizer.encode(TEXT)))
        half = len(ids) // 2
        q, p = (np.exp(m.logits(ids)[half - 1 : -1].astype(float)) for m in (a, b))
    q, p = q / q.sum(1, keepdims=True), p / p.sum(1, keepdims=True)
    result = json.loads(cli("eval", rounded, tmp_path / "text", "--reference", exact, "--json")[1])
    assert result["scored_tokens"] == len(q)
    assert result["perplexity"] == pytest.approx(math.exp(-np.log(q[np.arange(len(q)), ids[half:]]).mean()))
    assert result["kl"] == pytest.approx((p * np.log(p / q)).sum(1).mean())
    assert result["top_token_agreement"] == pytest.approx(np.mean(p.argmax(1) == q.argmax(1)))
    result = json.loads(cli("eval", rounded, tmp_path / "text", "--window", 20, "--max-windows", 3, "--json")[1])
    assert (result["windows"], result["scored_tokens"]) == (3, 30)


def test_eval_tokenizes_only_what_it_scores(model, monkeypatch):
    def counted(*arguments):
        for token in tokens(*arguments):
            made.append(token)
            yield token

    made, tokens = [], tokenizer._tokens
    expected = lab.evaluate(model, TEXT, window=20, max_windows=2)
    monkeypatch.setattr(tokenizer, "_tokens", counted)
    assert lab.evaluate(model, TEXT * 1000, window=20, max_windows=2) == expected
    assert 0 < len(made) <= 40


def test_version(cli):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert cli("--version") == (0, f"laguna-lab {project['version']}\n", "")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")])
def test_eval_reads_text_however_it_was_saved(cli, container, tmp_path, encoding, newline):
    (tmp_path / "plain").write_text(TEXT, "utf-8")
    (tmp_path / "other").write_text(TEXT, encoding, newline=newline)
    assert cli("eval", container(), tmp_path / "other")[:2] == (0, cli("eval", container(), tmp_path / "plain")[1])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run nonsense a", "not a folder"),
        ("run MODEL", "either a prompt or --ids"),
        ("run MODEL --ids 1,x", "'x'"),
        ("run MODEL --ids 1,999", "token id"),
        ("run MODEL --ids ,", "empty"),
        ("run MODEL a --temperature nan", "temperature"),
        ("run MODEL a --top-k many", "--top-k"),
        ("run MODEL abc --context 2", "maximum context length"),
        ("run MODEL \udcff", "surrogate"),
        ("chat MODEL --top-p 2", "top_p"),
        ("bench MODEL --prompt-tokens 5000", "maximum context length"),
        ("eval MODEL MODEL/absent", "No such file"),
        ("eval MODEL MODEL/dense.safetensors", "not text"),
        ("convert", "Missing argument"),
        ("run MODEL a --no-prefetch --confidence 0.5", "no meaning"),
        ("run MODEL a --confidence 2", "--confidence"),
        ("plan MODEL --ram 1MB", "Set ram to"),
        ("plan MODEL --experts int8", "precision is fixed"),
        ("plan MODEL --disk-speed 0", "disk-speed"),
        ("plan MODEL --prompt-tokens 5000", "prompt-tokens"),
        ("plan MODEL/tokenizer.json", "Unknown architecture"),
        ("synth laguna-xxl MODEL/new", "laguna-s, laguna-xs"),
        ("synth laguna-s MODEL/new --layers 49", "layers"),
        ("synth laguna-s MODEL", "already holds a model"),
        ("verify smollm2", "has not been converted"),
        ("fly", "No such command"),
    ],
)
def test_a_mistake_is_one_line(cli, container, line, message):
    code, out, err = cli(*(word.replace("MODEL", str(container())) for word in line.split()))
    assert code != 0
    assert (out, err.count("\n"), err[:7]) == ("", 1, "Error: ")
    assert message in err


@pytest.mark.parametrize(("text", "message"), [('{"a": "x", "a": "y"}', "'a' twice"), ('{"a": ""}', "'a' is empty")])
def test_no_prompt_of_a_file_is_passed_over(cli, container, tmp_path, text, message):
    (tmp_path / "prompts.json").write_text(text)
    code, _, err = cli("trace", container(), tmp_path / "t", "--prompts", tmp_path / "prompts.json")
    assert (code, message in err) == (1, True)


class FullDisk(io.RawIOBase):
    def writable(self):
        return True

    def write(self, data):
        raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    "line",
    [
        "--version",
        "--help",
        "export --help",
        "list --json",
        "verify MODEL",
        "run MODEL a",
        "chat MODEL --max-tokens 2 --no-thinking",
        "simulate granite-test --policy lru --slots 9 --phase prefill",
        "ab MODEL lru ema --rounds 2 --new-tokens 3 --prompts prompts.json",
    ],
)
@pytest.mark.thorough
def test_a_full_standard_output_is_one_line(cli, container, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("laguna_lab.lab.report.ab_report", lambda _: "")  # drawing takes seconds
    (tmp_path / "prompts.json").write_text('{"topic": "Hello"}')
    words = [container() if word == "MODEL" else word for word in line.removeprefix("export ").split()]
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", io.TextIOWrapper(io.BufferedWriter(FullDisk()), "utf-8"))
        code, _, err = cli(*words, typed="a\n", main=export_main if line.startswith("export") else main)
    notes = [note for note in err.splitlines() if note and not note.startswith(("Wrote ab-report", "Verifying"))]
    assert (code, notes) == (1, ["Error: Cannot write to standard output: No space left on device."])
    assert (tmp_path / "ab-report.json").exists() == line.startswith("ab")


def test_a_closed_pipe_is_one_line_up_to_the_end_of_the_process():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(command_line("laguna-lab", "--version"), stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert done.stderr.startswith("Error: Cannot write to standard output")


def test_a_models_text_cannot_drive_the_terminal():
    terminal, pipe = io.StringIO(), io.StringIO()
    terminal.isatty = lambda: True
    for stream in (terminal, pipe):
        show("[b]\x1b[2J\t\n", stream)
    assert (terminal.getvalue(), pipe.getvalue()) == ("[b]\\x1b[2J\t\n", "[b]\x1b[2J\t\n")


def test_show_names_each_kind_of_matrix(cli, container):
    titles = [line[:12].strip() for line in cli("show", container())[1].splitlines()]
    assert titles[titles.index("Context") + 1 :][:5] == ["Experts", "Dense", "Embedding", "Head", "Routers"]
