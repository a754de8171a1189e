"""Names in any letter case, paths with ~, and sizes with no unit."""

import json

import pytest

import laguna_export
import laguna_lab
from laguna_export.cli import main as export_main
from laguna_lab import LagunaError, lab
from laguna_lab.lab.workload import read_prompts
from laguna_lab.plan import sizes
from laguna_lab.weights.container.library import models_folder

MINE = "from laguna_lab.experts.policies import LRU\nclass Mine(LRU): pass\n"


@pytest.fixture
def home(tmp_path, monkeypatch):
    (folder := tmp_path / "Home").mkdir()
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("USERPROFILE", str(folder))
    monkeypatch.chdir(tmp_path)
    yield folder
    assert not (tmp_path / "~").exists()


def test_loading_takes_names_in_any_case(container):
    with laguna_lab.load(container(), policy="LRU", kv="INT8", prefetch="Always") as model:
        assert (model.cache.policy.__name__, model.plan.kv, model.cache.predictor) == ("LRU", "int8", lab.Lookahead)


def test_convert_takes_precisions_in_any_case(cli, checkpoint, tmp_path):
    flags = "--experts", "INT8", "--dense", "F32", "--precision", "Layers.1-1.Experts=Int4"
    assert cli("convert", checkpoint("laguna-s"), tmp_path / "out", *flags)[0] == 0
    precision = json.loads((tmp_path / "out" / "manifest.json").read_text())["precision"]
    assert [precision[n] for n in ("layers.1.experts.down", "layers.2.experts.down", "head")] == ["int4", "int8", "f32"]


def test_the_exporter_takes_names_in_any_case_and_a_tilde(cli, container, home):
    assert cli(container(), "~/out", "--target", "CPU", "--experts", "Device", main=export_main)[0] == 0
    written = json.loads((home / "out" / "export.json").read_text())
    assert (written["target"], written["experts"]) == ("cpu", "device")
    assert laguna_export.export(container(), "~/out", "Cpu", "DEVICE") == home / "out"
    laguna_lab.load("~/out", policy="DUE").close()  # the default, which an export with no cache does not refuse


def test_the_lab_takes_names_in_any_case_but_keeps_that_of_paths(recorded, home):
    lab.write_trace(recorded, "~/Run.trace")
    (home / "Mine.PY").write_text(MINE)
    odd = lab.sweep(recorded, ["LRU", "Belady", "STATIC:~/Run.trace", "~/Mine.PY:Mine"], [9], prefetch="ALWAYS")
    assert odd == lab.sweep(recorded, ["lru", "belady", "static:~/Run.trace", "~/Mine.PY:Mine"], [9], prefetch="always")
    assert lab.simulate(recorded, "BELADY", 9).summary() == lab.simulate(recorded, "belady", 9).summary()
    learned = [lab.simulate(recorded, "lru", 9, prefetch=f"{word}:~/Run.trace") for word in ("Learned", "learned")]
    assert learned[0].summary() == learned[1].summary()
    assert len(recorded.only("Decode")) == len(recorded.only("decode"))
    assert len(lab.read_trace("Granite-Test")) == len(lab.read_trace("granite-test"))
    assert read_prompts("TEST") == read_prompts("test")


def test_every_command_expands_a_tilde(cli, checkpoint, home, monkeypatch):
    def run(line):
        code, out, err = cli(*line.split())
        assert code == 0, err
        return out

    (home / "chat.jinja").write_text("{{ messages[0].content }}")
    (home / "text.txt").write_text("Some text to score.")
    (home / "prompts.json").write_text('{"topic": "Hello"}')
    monkeypatch.setenv("LAGUNA_LAB_MODELS", "~/models")
    assert models_folder() == home / "models"
    laguna_lab.convert(checkpoint("laguna-s"), "~/m", drives=["~/d"], chat_template="~/chat.jinja")
    run("verify ~/m --drive=~/d")
    run("eval ~/m ~/text.txt --drive=~/d")
    run("trace ~/m ~/run.csv --prompts=~/prompts.json --new-tokens 3 --chat-template=~/chat.jinja --drive=~/d")
    monkeypatch.setattr("laguna_lab.lab.report.trace_report", lambda *_: "")  # drawing takes seconds
    monkeypatch.setattr("laguna_lab.lab.report.ab_report", lambda _: "")
    run("simulate ~/run.csv --policy=LRU --slots 9 --phase Decode --html=~/run.html")
    run("ab ~/m LRU KV=F16,Slots=9 --kv f16 --prompts=~/prompts.json --new-tokens 3 --rounds 2 --out=~/ab --drive=~/d")
    run("notebooks ~/course")
    assert {"m", "d", "run.csv", "run.html", "ab.html", "course"} <= {path.name for path in home.iterdir()}
    settings = json.loads((home / "ab.json").read_text())["settings"]
    assert (settings[0]["name"], settings[1]["expert_slots"], settings[1]["lossy"]) == ("lru", 9, False)


def test_a_tilde_that_names_no_user_is_part_of_the_name(cli, recorded, home, monkeypatch):
    (home.parent / "~$mine.py").write_text(MINE)
    assert lab.simulate(recorded, "~$mine.py:Mine", 9).hits == lab.simulate(recorded, "lru", 9).hits
    with pytest.raises(LagunaError, match="Cannot read"):
        read_prompts("~$absent.json")


@pytest.mark.parametrize(
    ("size", "nbytes", "hint"),
    [
        ("10", 10, "10GB"),
        (10, 10, "10GB"),
        ("0.5", 0, "0.5GB"),
        ("8192", 8192, "8192MB"),
        ("10B", 10, None),
        ("10kB", 10_000, None),
        ("0", 0, None),
        ("2000000", 2_000_000, None),
        (10**6, 10**6, None),
    ],
)
def test_a_size_with_no_unit_is_bytes_and_a_small_one_warns_once(caplog, size, nbytes, hint):
    sizes._warn_of_no_unit.cache_clear()
    assert [sizes.parse_size("prefix_cache", size) for _ in range(2)] == [nbytes] * 2
    assert [hint in message for message in caplog.messages] == [True] * bool(hint)


def test_the_flags_warn_of_a_missing_unit(cli, container, recorded, tmp_path, caplog):
    sizes._warn_of_no_unit.cache_clear()
    lab.write_trace(recorded, tmp_path / "t")
    assert cli("run", container(), "a", "--max-tokens", 1, "--prefix-cache", 10)[0] == 0
    assert cli("run", container(), "a", "--ram", 20)[0] == 1
    for size in (5.3, 4096):
        assert cli("simulate", tmp_path / "t", "--policy", "lru", "--slots", 9, "--expert-size", size)[0] == 0
    hints = [message.rpartition("mean ")[2] for message in caplog.messages if "no unit" in message]
    assert hints == ["10MB or 10GB?", "20MB or 20GB?", "5.3MB or 5.3GB?"]
