"""`pull`, `show`, and the disk's part of `plan`."""

import json
import re
import shutil

import numpy as np
import pytest

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.apps.ui.host import Host
from laguna_lab.apps.ui.planning import plan_table
from laguna_lab.plan import speeds
from laguna_lab.weights.container import convert
from laguna_lab.weights.container.catalog import folder_bytes
from laguna_lab.weights.hub import retries, shards
from . import tiny
from .stand_in_hub import REVISION
from .test_hub import NAME, SHARDS, hub  # noqa: F401

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("hub")]


@pytest.fixture
def plan(cli, monkeypatch):
    """plan(*arguments): its JSON. The machine is not measured."""
    monkeypatch.setattr(speeds, "best_speeds", lambda trials, threads: dict.fromkeys(trials, 1e10))
    monkeypatch.setattr(speeds, "filled_memory", lambda nbytes: np.ones(1 << 20, np.uint8))
    return lambda *args: json.loads(cli("plan", *args, "--disk-speed", 1, "--json")[1])


def with_free_bytes(monkeypatch, nbytes):
    usage = shutil.disk_usage(".")._replace(free=nbytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)


def test_pull_fetches_once_and_says_if_the_settings_differ(hub, cli, models_folder, tmp_path):  # noqa: F811
    flags = "--experts", "int3", "--dense", "int4", "--precision", "layers.2=int8"
    code, out, errors = cli("pull", NAME, *flags)
    assert (code, out, f"{NAME} is ready in {models_folder / 'owner--tiny'}" in errors) == (0, "", True)
    hub.requests.clear()
    assert "is already in" in cli("pull", NAME, *flags)[2]
    assert json.loads(cli("pull", NAME, "--json")[1])["fetched"] is False
    (other := tmp_path / "other.jinja").write_text("{{ messages }}")
    for more in (["--experts", "int4"], ["--dense", "int8"], ["--calibrate"], ["--chat-template", other]):
        assert "holds this model with other settings" in cli("pull", NAME, *more)[2]
    assert not hub.requests


def test_show_tells_the_same_before_a_pull_as_after(hub, cli, models_folder):  # noqa: F811
    tiny.write_json(hub.source / "generation_config.json", {"temperature": 0.7, "top_k": 20, "eos_token_id": [2, 3]})
    (hub.source / "chat_template.jinja").write_bytes(template := b"{{ messages }}{{ enable_thinking }}\n")
    before = json.loads(cli("show", NAME, "--json")[1])
    assert (hub.downloads, models_folder.exists()) == ([], False)
    assert before["download_bytes"] == sum((hub.source / name).stat().st_size for name in SHARDS)
    after = json.loads(cli("pull", NAME, "--json")[1])
    assert {key for key in before if before[key] != after[key]} == {"state", "download_bytes", "peak_disk_bytes"}
    assert after == json.loads(cli("show", NAME, "--json")[1]) | {"fetched": True}
    assert (after["source"], after["revision"], after["thinking"], after["tools"]) == (NAME, REVISION, True, False)
    assert after["sampling"].items() >= {"temperature": 0.7, "top_k": 20, "top_p": 1}.items()
    assert after["parameters"] == sum(each.size for each in tiny.random_tensors(tiny.CONFIGS["laguna-s"]).values())
    assert {kind: list(sizes) for kind, sizes in after["precisions"].items()} == {
        "experts": ["int4"],
        "routers": ["f32"],
        **{kind: ["int8"] for kind in ("dense", "embedding", "head")},
    }
    assert cli("show", NAME, "--template")[1] == template.decode()
    text = cli("show", NAME)[1]
    for line in (f"Revision +{REVISION}", "Experts +int4", "Template +with thinking", "temperature 0.7, top_k 20"):
        assert re.search(line, text)


def test_show_takes_a_model_with_no_text_files_and_an_export(cli, container, tmp_path):
    from laguna_export.cli import main

    bare = tiny.write_checkpoint(tmp_path / "bare", tiny.CONFIGS["granite"], text=False)
    assert re.search("Tokenizer +none.*\nTemplate +none", cli("show", bare)[1])
    assert "no usable chat template" in cli("show", bare, "--template")[2]
    assert cli(container("granite"), tmp_path / "export", main=main)[0] == 0
    about = json.loads(cli("show", tmp_path / "export", "--json")[1])
    assert (about["state"], about["disk_bytes"]) == ("export", folder_bytes(tmp_path / "export"))


@pytest.mark.parametrize(("count", "experts"), [(1, "int4"), (5, "int4"), (5, "f32")])
def test_the_planned_peak_is_the_measured_one(hub, plan, monkeypatch, models_folder, count, experts):  # noqa: F811
    source = tiny.write_checkpoint(hub.root / "owner" / "other", tiny.CONFIGS["laguna-s"], shards=count)
    figures, seen = plan("owner/other", "--experts", experts), []
    assert (hub.downloads, figures["estimate"], figures["revision"]) == ([], None, REVISION)
    assert figures["download_bytes"] == sum(path.stat().st_size for path in source.glob("*.safetensors"))
    leave, remove = shards.HubShards.leave, shutil.rmtree

    def measure_stage(self, carried):
        leave(self, carried)
        for download in self._downloads.values():  # as on a fast line
            download.result()
        seen.append(folder_bytes(models_folder))

    monkeypatch.setattr(shards.HubShards, "leave", measure_stage)
    monkeypatch.setattr(
        convert.shutil, "rmtree", lambda *a, **k: (seen.append(folder_bytes(models_folder)), remove(*a, **k))
    )
    laguna_lab.convert("owner/other", experts=experts)
    assert figures["peak_disk_bytes"] == pytest.approx(max(seen), rel=0.05)
    assert figures["peak_disk_bytes"] > 1.1 * figures["disk_bytes"]


def test_offline_the_plan_says_that_it_estimates(hub, plan, cli, tmp_path):  # noqa: F811
    hub.unreachable = {"poolside", "owner"}
    figures = plan("laguna-s", "--ram", "20GB")
    assert re.match("These sizes are estimated from its shape.*Cannot download poolside/", figures["estimate"])
    assert figures["disk_bytes"] < figures["peak_disk_bytes"] < figures["download_bytes"]
    assert "estimated from its shape" in cli("show", "laguna-xs")[1]
    assert "no connection to the hub" in cli("plan", NAME)[2]
    (snapshot := tmp_path / "cache" / "models--owner--tiny" / "snapshots" / REVISION).mkdir(parents=True)
    shutil.copy(hub.source / "config.json", snapshot)
    assert "from the config alone" in cli("plan", f"{NAME}@{REVISION}", "--disk-speed", 1)[1]


def test_a_short_name_is_planned_from_the_real_files(hub, plan):  # noqa: F811
    shutil.copytree(hub.source, hub.root / "poolside" / "Laguna-S-2.1-INT4")
    figures = plan("laguna-s")
    assert (figures["estimate"], figures["experts"]) == (None, 48)


def test_a_short_disk_is_offered_a_precision_that_fits(hub, plan, cli, monkeypatch):  # noqa: F811
    wide = "--experts", "f32"
    with_free_bytes(monkeypatch, plan(NAME, *wide)["peak_disk_bytes"] * 9 // 10)
    offer = "It fits if it is converted with --experts int4 --dense int8"
    assert offer in plan(NAME, *wide)["disk_advice"]
    assert offer in cli("pull", NAME, *wide)[2]
    assert not hub.downloads
    assert plan(NAME)["disk_advice"] is None
    with_free_bytes(monkeypatch, plan(NAME)["peak_disk_bytes"])  # plan and pull agree, to the byte
    assert cli("pull", NAME)[0] == 0


def test_what_is_downloaded_already_counts_as_room(hub, plan, cli, monkeypatch, models_folder):  # noqa: F811
    monkeypatch.setattr(retries, "DOWNLOAD_RETRY_SECONDS", 100)
    hub.send_weights, whole = (lambda name, start, body: [] if name == SHARDS[3] else [body]), hub.send_weights
    assert cli("pull", NAME)[0] == 1
    assert json.loads(cli("show", NAME, "--json")[1])["state"] == "unfinished"
    hub.send_weights = whole
    with_free_bytes(monkeypatch, plan(NAME)["peak_disk_bytes"] - folder_bytes(models_folder) + 50_000)
    assert plan(NAME)["disk_advice"] is None
    assert cli("pull", NAME)[0] == 0


def test_short_memory_is_told_before_the_download(hub, cli):  # noqa: F811
    with pytest.raises(LagunaError, match="too little for this model"):
        laguna_lab.load(NAME, ram="100MB")
    assert not hub.downloads
    hub.unreachable = {"poolside"}
    assert "It fits if it is converted with --experts int4 --dense int6" in cli("plan", "laguna-s", "--ram", "5GB")[2]


def test_the_apps_plan_has_the_peak_and_rows_that_add_up(hub, plan):  # noqa: F811
    hub.unreachable = {"poolside"}
    rows, figures = dict(plan_table("laguna-s", {"ram": 20 * 10**9}).rows), plan("laguna-s", "--ram", "20GB")

    def gb(text):
        number, unit = text.split()[:2]
        return float(number) / (1000 if unit.startswith("MB") else 1)

    assert rows["Estimate"] == figures["estimate"]
    for title, key in (("Download", "download_bytes"), ("Disk", "disk_bytes"), ("Disk at the peak", "peak_disk_bytes")):
        assert gb(rows[title]) == pytest.approx(figures[key] / 1e9, abs=0.005)
    assert sum(gb(text) for title, text in rows.items() if title.startswith("·")) == pytest.approx(20, abs=0.02)


def test_the_app_tells_of_short_memory_before_the_download(hub, monkeypatch, tmp_path):  # noqa: F811
    for name, value in {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}.items():
        monkeypatch.setenv(name, value)  # for the child
    host = Host(NAME, {"ram": "100MB"})
    host.switch(NAME).join()
    assert "too little for this model" in host.status.text
    assert not hub.downloads


def test_the_apps_plan_for_a_short_disk_offers_one_of_its_own_precisions(hub, monkeypatch):  # noqa: F811
    hub.unreachable, options = {"poolside"}, {"ram": 20 * 10**9}
    with_free_bytes(monkeypatch, 75 * 10**9)
    rows, shortage, *_ = plan_table("laguna-s", options)
    assert "of 75.00 GB that is free" in dict(rows)["Disk at the peak"]
    assert "there is room for 75.00 GB" in shortage
    assert "--" not in shortage
    assert plan_table("laguna-s", options, shortage.split("“")[1].split("”")[0]).shortage is None


def test_chat_refuses_a_model_with_no_template_before_the_download(hub, cli, tmp_path):  # noqa: F811
    template = (hub.source / "chat_template.jinja").rename(tmp_path / "mine.jinja")
    assert f"{NAME} cannot chat: it has no chat template" in cli("chat", NAME)[2]
    assert not hub.downloads
    assert cli("chat", NAME, "--chat-template", template)[0] == 0
