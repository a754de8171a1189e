"""Downloading shard by shard, from a stand-in hub on this machine."""

import io
import random
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import constants

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.system import consent
from laguna_lab.weights.container.output import Output
from laguna_lab.weights.hub import retries
from . import tiny
from .stand_in_hub import REVISION, Hub
from .test_convert import manifest_of, weights_of

pytestmark = pytest.mark.thorough

NAME, SHARDS = "owner/tiny", [f"model-{n:05}-of-00005.safetensors" for n in range(1, 6)]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Offers the tiny Laguna. Its tensors are dealt out in turns, so most of our matrices span several shards."""
    with Hub(tmp_path / "hub") as server:
        server.source = tiny.write_checkpoint(server.root / NAME, tiny.CONFIGS["laguna-s"], shards=5)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)  # the default, whatever this machine has set
        monkeypatch.setattr(retries, "time", server.clock)
        monkeypatch.setenv("HF_TOKEN", "anyone")
        yield server


def test_a_hub_id_is_fetched_once_and_then_loads_offline(hub, models_folder, container, cli):
    for unwanted in ("modeling_remote.py", "pytorch_model.bin", "consolidated.safetensors"):
        (hub.source / unwanted).write_text("unwanted")
    code, answer, errors = cli("run", NAME, "--ids", "1,2", "--max-tokens", "3")
    assert (code, len(answer.split()), "Downloading" in errors) == (0, 3, True)
    assert hub.fetched == {path.name for path in hub.source.iterdir() if path.read_bytes() != b"unwanted"}
    assert hub.downloads == [(name, 0) for name in SHARDS]
    folder = models_folder / "owner--tiny"
    assert manifest_of(folder)["source"] == {"name": NAME, "revision": REVISION}
    assert {path.name for path in folder.iterdir()} == {path.name for path in container().iterdir()}
    assert weights_of(folder) == weights_of(container())
    offline = "import sys, laguna_lab; laguna_lab.load(sys.argv[1]); assert 'huggingface_hub' not in sys.modules"
    subprocess.run([sys.executable, "-c", offline, NAME], env=hub.environment(), check=True)


@pytest.mark.parametrize("ranges", [True, False])
def test_dropped_connections_cost_nothing(hub, container, ranges):
    chance, sent, hub.ranges = random.Random(0), [], ranges

    def drop(name, start, body):
        sent.append(body[: chance.randrange(len(body))] if len(sent) % 3 < 2 else body)
        return sent[-1:]

    hub.send_weights = drop
    assert weights_of(laguna_lab.convert(NAME)) == weights_of(container())
    if ranges:
        assert sum(map(len, sent)) == sum((hub.source / name).stat().st_size for name in SHARDS)


def test_two_shards_at_most_are_on_disk(hub, tmp_path, monkeypatch):
    seen, write = [], Output.write

    def look(*args):
        seen.append(len(list(tmp_path.glob("out/*/*.shard"))))
        write(*args)

    monkeypatch.setattr(Output, "write", look)
    laguna_lab.convert(NAME, tmp_path / "out")
    assert max(seen) == 2


def test_a_broken_download_goes_on_from_its_byte_and_its_revision(hub, tmp_path, container, caplog, monkeypatch):
    monkeypatch.setattr(retries, "DOWNLOAD_RETRY_SECONDS", 100)
    whole = hub.send_weights
    hub.send_weights = lambda name, start, body: [body[: 5000 * (not start)] if name == SHARDS[3] else body]
    with pytest.raises(LagunaError, match=f"Cannot download {NAME}/{SHARDS[3]}"):
        laguna_lab.convert(NAME, tmp_path / "out")
    assert "The same command goes on" in caplog.text
    hub.send_weights, hub.revision = whole, "b" * 40
    assert weights_of(laguna_lab.convert(NAME, tmp_path / "out")) == weights_of(container())
    assert (hub.downloads, hub.revisions) == ([(SHARDS[3], 5000), (SHARDS[4], 0)], {REVISION})


KILL = """
import os, sys, laguna_lab
from laguna_lab.weights.container import output
output.SAVE_BYTES, left = 20_000, int(sys.argv[1])
def deadly(step):
    def run(*args, **more):
        global left
        if (left := left - 1) < 0:
            os._exit(9)
        return step(*args, **more)
    return run
for owner, name in ((os, "fsync"), (os, "replace"), (os, "unlink"), (output.Output, "write")):
    setattr(owner, name, deadly(getattr(owner, name)))
laguna_lab.convert(*sys.argv[2:])
"""


@pytest.mark.parametrize(("from_hub", "most_steps"), [(False, 200), (True, 400)])
@pytest.mark.thorough
def test_a_conversion_killed_at_random_points_gives_the_same_bytes(hub, tmp_path, from_hub, most_steps):
    source, dest, chance = NAME if from_hub else hub.source, tmp_path / "out", random.Random(1)
    for kills in range(30):  # noqa: B007
        command = [sys.executable, "-c", KILL, str(chance.randrange(most_steps)), source, dest]
        done = subprocess.run(command, env=hub.environment(), capture_output=True, text=True)
        assert done.returncode in (0, 9), done.stderr
        if (dest / "manifest.json").exists():
            break
        with pytest.raises(LagunaError, match="did not finish"):
            laguna_lab.load(dest)
    assert 2 <= kills < 29
    clean = laguna_lab.convert(source, tmp_path / "clean")
    assert all(path.read_bytes() == (dest / path.name).read_bytes() for path in clean.iterdir())


def test_a_damaged_download_is_fetched_again_but_only_once(hub, tmp_path, container):
    faults = [SHARDS[1]]

    def damage(name, start, body):
        return [body[:-1] + bytes([body[-1] ^ 1]) if name in faults and not faults.remove(name) else body]

    hub.send_weights = damage
    assert weights_of(laguna_lab.convert(NAME, tmp_path / "out")) == weights_of(container())
    faults += [SHARDS[1]] * 2
    with pytest.raises(LagunaError, match=f"{SHARDS[1]} does not match its checksum"):
        laguna_lab.convert(NAME, tmp_path / "again")


def test_the_users_own_downloads_are_used_and_kept(hub, tmp_path, container):
    cached = tmp_path / "cache" / "models--owner--tiny"
    snapshot = shutil.copytree(hub.source, cached / "snapshots" / REVISION)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(REVISION)
    hub.unreachable = {"owner"}
    assert manifest_of(laguna_lab.convert(NAME, tmp_path / "offline"))["source"] == {"name": NAME, "revision": REVISION}
    hub.unreachable = set()
    (snapshot / SHARDS[2]).unlink()
    before = weights_of(snapshot)
    assert weights_of(laguna_lab.convert(NAME, tmp_path / "out")) == weights_of(container())
    assert (hub.downloads, weights_of(snapshot)) == ([(SHARDS[2], 0)], before)


def test_a_large_download_is_asked_about(hub, monkeypatch, models_folder, cli):
    monkeypatch.setattr(consent, "LARGE_BYTES", 100_000)
    assert "add --yes" in cli("chat", NAME)[2]
    monkeypatch.setattr(sys, "stdin", typed := io.StringIO("no\ny\n"))
    typed.isatty = lambda: True
    with pytest.raises(LagunaError, match="No weights were downloaded"):
        laguna_lab.load(NAME)
    assert (hub.downloads, list(models_folder.iterdir())) == ([], [])
    laguna_lab.load(NAME).close()
    assert cli("remove", NAME)[0] == cli("run", NAME, "Hi", "--max-tokens", 1, "--yes")[0] == 0


def edit(name, change):
    return lambda hub: (hub.source / name).write_bytes(change((hub.source / name).read_bytes()))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda hub: shutil.rmtree(hub.source), "neither a folder nor a model"),
        (lambda hub: hub.unreachable.add("owner"), f"Cannot download {NAME}"),
        (lambda hub: (hub.source / "config.json").unlink(), "has no config.json"),
        (lambda hub: (hub.source / SHARDS[4]).unlink(), f"{SHARDS[4]} is missing"),
        (edit("config.json", lambda data: data.replace(b'"laguna"', b'"mamba"')), "Unknown architecture 'mamba'"),
        (edit("config.json", lambda data: data[:-1] + b', "dflash_config": {}}'), "DFlash drafter"),
        (edit(SHARDS[4], lambda data: data[:-1]), f"{SHARDS[4]} is truncated"),
        (edit(SHARDS[4], lambda data: b"<!DOCTYPE html><title>Sign in</title>" * 9), f"{SHARDS[4]} is an HTML page"),
    ],
)
def test_a_fault_is_found_before_any_weight_is_fetched(hub, tmp_path, fault, message):
    fault(hub)
    with pytest.raises(LagunaError, match=message):
        laguna_lab.convert(NAME, tmp_path / "out")
    assert (hub.downloads, (tmp_path / "out").exists()) == ([], False)


def test_the_disk_must_hold_the_shards_too(hub, tmp_path, container, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=sum(map(len, weights_of(container()).values())))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(LagunaError, match="and its download"):
        laguna_lab.convert(NAME, tmp_path / "out")
    assert not hub.downloads
    laguna_lab.convert(hub.source, tmp_path / "out")
