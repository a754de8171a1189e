"""The file of saved settings."""

import json
import shutil
from pathlib import Path

import pytest

import laguna_export
import laguna_lab
from laguna_lab import api
from laguna_lab.apps.cli import app_main, commands, settings_file
from laguna_lab.apps.cli.settings import RUNNING, TAKEN, _flags_of
from laguna_lab.errors import LagunaError


@pytest.fixture
def save(tmp_path, monkeypatch):
    (path := tmp_path / "config" / "settings.toml").parent.mkdir()
    monkeypatch.setenv("LAGUNA_LAB_SETTINGS", str(path))

    def save(text, encoding="utf-8", newline="\n"):
        path.write_text(text, encoding, newline=newline)
        return path

    save("")
    return save


@pytest.fixture
def loads(cli, monkeypatch):
    """loads(*arguments): the model and the keywords that a command gives `load`."""
    asked = []

    def load(model, **options):
        asked.append({"model": model, **options})
        raise LagunaError("Seen.")

    def loads(*arguments):
        err = cli(*arguments)[2]
        assert err.endswith("Error: Seen.\n"), err
        return asked.pop()

    monkeypatch.setattr(api, "load", load)
    return loads


def test_a_flag_wins_over_a_models_table_over_a_commands_over_the_rest(save, loads):
    save(
        "model='nano'\nram='1GB'\nthreads=1\nkv='int8'\nfast=true\n[chat]\nram='2GB'\nthreads=2\n[models.nano]\nram='3GB'"
    )
    assert loads("chat") == {"model": "nano", "ram": "3GB", "threads": 2, "kv": "int8", "fast": True}
    assert loads("run", "nano-mtp", "Hi") == {
        "model": "nano-mtp",
        "ram": "1GB",
        "threads": 1,
        "kv": "int8",
        "fast": True,
    }
    flagged = loads("chat", "--no-fast", "--ram", "4GB")
    assert (flagged["fast"], flagged["ram"]) == (False, "4GB")
    assert loads("chat", "nano", "--no-settings") == {"model": "nano"}


def test_the_start_up_line_names_the_file_and_no_secret(cli, save, loads, monkeypatch):
    path = save("[serve]\napi-key = 'hush'\nport = 0\nram = '1GB'\nstages = 2")
    line = f'Settings from {path}: api_key = (hidden), port = 0, ram = "1GB". Not used here: stages.'
    assert cli("serve", "nano")[2].splitlines()[0] == line
    monkeypatch.setenv("LAGUNA_LAB_API_KEY", "louder")
    assert "api_key" not in cli("serve", "nano")[2]
    save("api_key = 12345678")
    assert cli("serve", "nano")[2].endswith("api_key must be text in quotes.\n")


@pytest.mark.thorough
def test_app_py_reads_the_file_and_load_does_not(cli, save, container, monkeypatch):
    def host(model, options, *_, **__):
        raise LagunaError(f"Seen {model} {options}")

    monkeypatch.setattr("laguna_lab.apps.ui.host.Host", host)
    save("context = 99\n[app]\nmodel = 'nano'\n[models.granite]\nthreads = 1")
    assert "Seen nano {'system_prompt_cache': '8GB', 'context': 99}" in cli(main=app_main)[2]
    with laguna_lab.load(container()) as model:
        assert model.context > 99


def test_the_model_may_be_left_out(cli, save, container):
    flags = "--max-tokens", 5, "--temperature", 0
    text, ids = cli("run", container(), "Hi", *flags)[1], cli("run", container(), "--ids", "2,7", *flags)[1]
    save(f"model = '{container()}'\nmax_tokens = 5\ntemperature = 0")
    assert (cli("run", "Hi")[:2], cli("run", "--ids", "2,7")[:2]) == ((0, text), (0, ids))
    assert json.loads(cli("show", "--json")[1])["folder"] == str(container())
    assert "either a prompt" in cli("run", "nano")[2]
    assert "Missing argument" in cli("trace", "nano")[2]
    assert "Missing argument 'MODEL'" in cli("chat", "--no-settings")[2]


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("# mine\nram = 20GB", 2, 'ram = "20GB"'),
        ("fast = True", 1, "fast = true"),
        ("ram = '1GB'\nram = '2GB'", 2, "each once"),
        ("top_p = 1\nTop-P = 1", 2, "top_p is set twice"),
        ('\ndrives = ["D:\\models"]', 2, "single quotes"),
        ('\ndrives = ["D:\\new"]', 2, "single quotes"),
        ("[models.owner/name]", 1, "name in quotes"),
        ("stop = [\n'a',\n]\n\ntreads = 2", 5, "Did you mean threads?"),
        ("no-prefetch = true", 1, "Write prefetch = false."),
        ("[chat]\nport = 1", 2, "no setting 'port' for chat"),
        ("[nano]\nram = '1GB'", 2, "There are [models.NAME]"),
        ("[models.nano]\nmodel = 'nano'", 2, "above the first table"),
        ("threads = 2\n[models.qwen3.6]\n# threads = 3\nthreads = '4'", 4, "threads must be a whole number, not '4'"),
        ("threads = true", 1, "a whole number"),
        ("fast = 'yes'", 1, "true or false"),
        ("\nstop = [\n'a',\n1]", 2, "stop must be text"),
        ("[models.granite]\nram = '20 GBB'", 2, "ram must be a size"),
        ("port = 70000", 1, "from 0 to 65535"),
        ("\nmodel = 'nanno'", 2, "not a folder"),
        ("new = 1\nversion = 2", 2, "Upgrade laguna-lab"),
        ("model = 'nano'\n\nconfidence = 2", 3, "must be a number from"),
        ("model = 'nano'\npolicy = 'lur'", 2, "lur"),
        ("model = 'nano'\nchat_template = 'absent'", 2, "absent"),
    ],
)
def test_a_mistake_names_its_line(cli, save, text, line, message):
    path = save(text)
    code, out, err = cli("chat")
    assert (code, out) == (1, "")
    assert f"{path}, line {line}" in (error := err.splitlines()[-1])
    assert message in error


def test_only_a_file_that_was_asked_for_must_exist(cli, loads, tmp_path, monkeypatch):
    monkeypatch.setenv("LAGUNA_LAB_SETTINGS", str(tmp_path / "absent"))
    assert "Cannot read" in cli("chat", "nano")[2]
    monkeypatch.delenv("LAGUNA_LAB_SETTINGS")
    monkeypatch.setattr(settings_file.platformdirs, "user_config_path", lambda *_, **__: tmp_path)
    assert loads("chat", "nano") == {"model": "nano"}
    (tmp_path / "settings.toml").write_text("version = 1\nthreads = 1")
    assert loads("chat", "nano") == {"model": "nano", "threads": 1}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_paths_start_at_the_file_however_it_was_saved(save, loads, container, tmp_path, monkeypatch, encoding, newline):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    folder = save(
        "model = 'é'\ndrive = '~/d'\npolicy = 'p.py:P'\n[models.'./é']\nthreads = 1", encoding, newline
    ).parent
    shutil.copytree(container(), folder / "é")
    expected = {"drives": [tmp_path / "home" / "d"], "policy": f"{folder / 'p.py'}:P", "threads": 1}
    assert loads("chat") == {"model": str(folder / "é"), **expected}


@pytest.mark.parametrize("table", ["qwen3.6", "'Qwen3.6'", "'qwen/qwen3.6-35b-a3b'"])
@pytest.mark.parametrize("typed", ["QWEN3.6", "Qwen/Qwen3.6-35B-A3B"])
def test_a_models_table_holds_under_each_of_its_names(save, loads, offline, table, typed):
    save(f"[models.qwen3]\nthreads = 1\nram = '1GB'\n[models.{table}]\nthreads = 2")
    assert loads("run", typed, "Hi") == {"model": typed, "threads": 2}


def test_a_table_for_no_model_is_pointed_out(cli, save, loads):
    path = save("[models.granit]\nthreads = 1")
    assert cli("chat", "nano")[2].startswith(f"{path}, line 2: This table is not used: granit is no known model.")


LOSSY = "fast=true\nroute_bias=0.2\nkv='int8'\nseed=5\npolicy='lru'\nprefetch=false\nexpert_slots=3\nthreads=1"


def test_a_measurement_takes_only_the_machines_settings(cli, save, loads, tmp_path):
    save(LOSSY)
    assert (
        loads("bench", "nano")
        == loads("trace", "nano", tmp_path / "t")
        == {"model": "nano", "threads": 1, "profile": False}
    )
    assert loads("eval", "nano", __file__).keys() == {"model", "threads", "ram", "yes", "profile"}
    assert "Not used here: fast, route_bias, kv, policy, prefetch, expert_slots." in cli("bench", "nano")[2]


def test_what_writes_or_deletes_takes_no_settings(cli, save, checkpoint, tmp_path, monkeypatch):
    save(f"{LOSSY}\nyes = true\nram = '1GB'\ndrives = '{tmp_path / 'drive'}'")
    assert cli("convert", checkpoint("laguna-s"), tmp_path / "out")[0] == 0
    assert (api.describe(str(tmp_path / "out"))["fast"], (tmp_path / "drive").exists()) == (False, False)
    assert cli("pull", "nano", "--no-fast")[0] == 0
    monkeypatch.setattr("laguna_lab.apps.cli.containers.users_exports", lambda folder: [tmp_path])
    assert "add --yes" in cli("remove", "nano")[2]


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("confidence = 0.7", "--no-prefetch", {"prefetch": False}),
        ("prefetch = false", "--confidence 0.7", {"prefetch": 0.7}),
        ("pin = 2", "--no-profile", {"profile": False}),
        ("ram = '16GB,8GB'\nstages = 2", "", {}),
        ("vram = '8GB'\ndevices = '0'\ncontext = 9999999", "", {}),
    ],
)
def test_a_setting_that_cannot_apply_is_left_out(save, loads, container, text, flags, expected):
    save(text)
    assert loads("chat", container(), *flags.split()) == {"model": str(container()), **expected}


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["container", "checkpoint", "dense", "device", "host"])
def test_one_file_serves_every_kind_of_model(cli, save, container, checkpoint, tmp_path, kind):
    other = laguna_lab.convert("nano", tmp_path / "other")
    every = (
        "kv='int8'\nprefix_cache='1GB'\nvram='1GB'\ndevices='0'\npolicy='lru'\nexpert_slots=9\npin=1\nroute_bias=0.1"
    )
    every += f"\nram='2GB'\nmtp_tokens=2\ncontext=9999999\nmax_tokens=2\ndrives='{other}'"
    save(every + "\nfast=true" * (kind != "checkpoint"))  # which would calibrate
    if kind in ("device", "host"):
        model = laguna_export.export(container(), tmp_path / "export", experts=kind)
    else:
        model = (
            checkpoint("laguna-s") if kind == "checkpoint" else container("llama" if kind == "dense" else "laguna-s")
        )
    code, _, err = cli("run", model, "Hi")
    assert (code, 'ram = "2GB"' in err) == (0, True), err


def test_every_flag_has_a_type_that_the_file_can_hold():
    flags = {name: flag for command in RUNNING for name, flag in _flags_of(commands.COMMANDS[command]).items()}
    assert {flag.kind for flag in flags.values()} <= {*settings_file.TYPE_NAMES, list[str], list[Path]}
    assert {name for names in TAKEN.values() for name in names} | settings_file.CHECKS.keys() <= flags.keys()
    root = commands.typer.main.get_command(commands.cli)
    switches = [each for name in RUNNING for each in root.commands[name].params if getattr(each, "is_flag", False)]
    assert {each.name for each in switches if not each.secondary_opts} == {"no_settings"}
