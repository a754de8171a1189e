"""`fast` in `load`, the commands, the lab and the app."""

import json

import numpy as np
import pytest

import laguna_export
import laguna_lab
from laguna_lab import LagunaError, lab
from laguna_lab.api import Model
from laguna_lab.apps.ui import host as host_module
from laguna_lab.apps.ui.host import Host, Stopped
from laguna_lab.apps.ui.page import Page, news
from laguna_lab.apps.ui.planning import plan_table
from laguna_lab.calibration.text import CalibrationText
from laguna_lab.lab.result_text import ab_verdicts
from laguna_lab.plan import speeds
from laguna_lab.plan.budget import make_plan
from laguna_lab.plan.exact_and_fast import FAST_MISSES_REMOVED, GRANITE_FAST_KL
from laguna_lab.plan.forecast import Forecast
from laguna_lab.weights.container.library import folder_for
from . import tiny
from .served import serving
from .tiny import PROMPT, forced_logits

pytestmark = pytest.mark.thorough

TEXT = (tiny.DATA / "prose.txt").read_text("utf-8")[:200]
SMALL = {"expert_slots": 20, "profile": False}
BOTH = {"fast_weights": True, "fast_routing": True}
SPEEDS = {"memory": 30e9, "products": 1e12, "one token": 1e15, "attention": 1e12}
ROUTING_ONLY = {"fast_weights": False, "fast_routing": True}


@pytest.fixture(scope="module", autouse=True)
def short_calibration():
    """The bundled text would take seconds for each container. The app's child process still reads it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CalibrationText, "read", lambda file: CalibrationText("short", [{"text": TEXT}] * 4))
        yield


@pytest.fixture(scope="module")
def made_fast(checkpoint, tmp_path_factory):
    """A models folder with the tiny Laguna's two containers, so that it is calibrated once."""
    folder = tmp_path_factory.mktemp("models")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAGUNA_LAB_MODELS", str(folder))
        laguna_lab.load(checkpoint("laguna-s"), fast=True, profile=False).close()
    return folder


@pytest.fixture
def name(checkpoint, made_fast, monkeypatch):
    """A checkpoint whose fast container is ready."""
    monkeypatch.setenv("LAGUNA_LAB_MODELS", str(made_fast))
    return str(checkpoint("laguna-s"))


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-8")
    return tmp_path / "text"


@pytest.fixture
def quick_plans(monkeypatch):
    monkeypatch.setattr(speeds, "best_speeds", lambda trials, threads: {key: SPEEDS[key[0]] for key in trials})
    monkeypatch.setattr(speeds, "filled_memory", lambda nbytes: np.ones(1 << 20, np.uint8))


def test_a_name_gets_both_halves_and_the_default_stays_exact(name, expected, caplog):
    with laguna_lab.load(name, **SMALL) as exact:
        assert (forced_logits(exact), exact.lossy_settings, caplog.text) == (expected, [], "")
    with laguna_lab.load(name, fast=True, **SMALL) as fast, serving(fast) as served:
        assert fast.plan.manifest.dense_bytes < exact.plan.manifest.dense_bytes
        assert forced_logits(fast) != expected
        assert served.ask("/props")[1].items() >= BOTH.items()
    assert "Fast weights, fast routing" in caplog.text


def test_a_containers_path_gets_only_the_routing(container, expected, models_folder, caplog):
    with laguna_lab.load(container(), fast=True, **SMALL) as model:
        assert (model.folder, model.fast_parts) == (container(), ROUTING_ONLY)
        assert forced_logits(model) != expected
        model.cache.set_fast(False)
        assert forced_logits(model) == expected
    assert "only the routing is fast" in caplog.text
    assert not list(models_folder.glob("[!.]*"))


def test_a_fast_container_says_so_without_the_flag(name, cli, caplog):
    with laguna_lab.load(folder_for(name, fast=True), **SMALL) as model:
        assert model.lossy_settings == ["fast weights"]
    assert "Fast weights: " in caplog.text
    for fast in (False, True):
        about = json.loads(cli("show", folder_for(name, fast), "--json")[1])
        assert (about["fast"], about["calibrated"]) == (fast, False)
        assert ("\nFast " in cli("show", folder_for(name, fast))[1]) is fast
    listed = json.loads(cli("list", "--json")[1])
    assert [(each["fast"], 0 < each["shared_bytes"] < each["bytes"]) for each in listed] == [
        (False, True),
        (True, True),
    ]
    assert "ready, fast" in cli("list")[1]


def test_a_route_bias_wins_over_the_recipes(container):
    with laguna_lab.load(container(), fast=True, route_bias=0.77, **SMALL) as model:
        assert model.lossy_settings == ["fast routing", "route bias 0.77"]


def test_a_dense_model_gets_only_the_weights(checkpoint, container):
    with laguna_lab.load(checkpoint("llama"), fast=True, profile=False) as model:
        assert model.lossy_settings == ["fast weights"]
    with pytest.raises(LagunaError, match="fast has no meaning here"):
        laguna_lab.load(container("llama"), fast=True)


def test_an_export_needs_an_expert_cache(container, tmp_path):
    with laguna_lab.load(laguna_export.export(container(), tmp_path / "a", "cpu", "host"), fast=True) as model:
        assert model.fast_parts == ROUTING_ONLY
    with pytest.raises(LagunaError, match="fast has no meaning here"):
        laguna_lab.load(laguna_export.export(container(), tmp_path / "b", "cpu", "device"), fast=True)


def test_fast_is_checked_before_any_loading():
    with pytest.raises(LagunaError, match="fast must be True or False"):
        laguna_lab.load("no such model", fast="yes")


def test_the_commands_that_write_and_bench(name, cli, tmp_path):
    assert json.loads(cli("pull", name, "--fast", "--json")[1]).items() >= {"fast": True, "fetched": False}.items()
    assert cli("convert", folder_for(name), tmp_path / "out", "--fast")[0] == 0
    sizes = "--prompt-tokens", 4, "--new-tokens", 4, "--no-warm-up"
    assert "fast weights, fast routing\n" in cli("bench", tmp_path / "out", "--fast", *sizes)[1]


def test_eval_compares_with_the_exact_settings(name, cli, text_file):
    def scored(model, *flags):
        return json.loads(cli("eval", model, text_file, "--window", 64, "--expert-slots", 20, "--json", *flags)[1])

    result = scored(name, "--fast")
    assert result == scored(name, "--fast", "--reference", name) == lab.evaluate_fast(name, TEXT, 64, expert_slots=20)
    assert result.items() >= BOTH.items()
    assert result["windows"] > 1
    assert result["reference_perplexity"] == scored(name)["perplexity"] != result["perplexity"]
    by_path = scored(folder_for(name), "--fast", "--kv", "int8", "--route-bias", 0.5)
    assert by_path.items() >= (ROUTING_ONLY | {"route_bias": 0.5}).items()
    assert by_path["reference_perplexity"] == result["reference_perplexity"]
    assert min(result["kl"], by_path["kl"]) > 0


def test_eval_holds_one_model_and_leaves_room_for_the_exact_logits(container, models_folder, monkeypatch):
    events, opening, closing = [], Model.__init__, Model.close

    def opened(model, *arguments):
        opening(model, *arguments)
        events.append(model.plan.ram)

    monkeypatch.setattr(Model, "__init__", opened)
    monkeypatch.setattr(Model, "close", lambda model: (closing(model), events.append("closed")))
    lab.evaluate_fast(container(), TEXT, 64, ram="1GB")
    assert events == [10**9, "closed", 10**9 - 4 * 64 * tiny.VOCAB, "closed", 10**9, "closed"]
    assert not list(models_folder.iterdir())


def test_eval_names_the_memory_or_the_disk_that_it_lacks(container, model, monkeypatch):
    plan = make_plan(model.plan.manifest, 10**9, context=64)
    enough_for_fast = plan.fixed_bytes + plan.kv_bytes(64) + plan.slot_bytes
    with pytest.raises(LagunaError, match="too little for the exact model and a window of its logits. Set ram to"):
        lab.evaluate_fast(container(), TEXT, 64, ram=enough_for_fast, context=64)
    monkeypatch.setattr("laguna_lab.lab.fast_quality.free_disk_bytes", lambda folder: 100)
    with pytest.raises(LagunaError, match="--max-windows"):
        lab.evaluate_fast(container(), TEXT, 64)
    model.cache.set_fast(True)
    with pytest.raises(LagunaError, match="cannot be its own reference"):
        lab.evaluate(model, TEXT, model)


def test_ab_switches_fast_and_keeps_its_bias(name, caplog):
    def compared(*settings, **loading):
        return lab.ab(name, settings, rounds=2, prompts={"a": "Hello"}, new_tokens=12, expert_slots=20, **loading)

    result = compared({"fast": False}, {"fast": True})
    exact, fast = result["settings"]
    assert (result["logits_identical"], exact["kl"], exact["lossy"], exact["fast_weights"]) == (True, 0, False, False)
    assert (fast["kl"] > 0, fast["lossy"], fast["route_bias"] > 0) == (True, True, True)
    assert "With fast weights: fast=True." in ab_verdicts(result)
    kept, unbiased = compared({}, {"route_bias": 0}, fast=True)["settings"]
    assert (kept["kl"], kept["route_bias"], unbiased["route_bias"]) == (fast["kl"], fast["route_bias"], 0)
    assert unbiased.items() >= BOTH.items()
    assert "Fast" not in caplog.text


def test_plan_shows_both_sides_of_laguna_s(cli, offline, quick_plans):
    def plan(*flags, ram="20GB"):
        return cli("plan", "laguna-s", "--ram", ram, "--disk-speed", 3, *flags)[1]

    default, chosen = json.loads(plan("--json")), json.loads(plan("--json", "--fast"))
    exact, fast = default["exact_and_fast"].values()
    assert chosen["exact_and_fast"] == default["exact_and_fast"]
    assert (default["dense_bytes"], chosen["dense_bytes"]) == (exact["dense_bytes"], fast["dense_bytes"])
    assert (default["fast_weights"], chosen["fast_weights"], fast["granite_kl"]) == (False, True, GRANITE_FAST_KL)
    assert fast["expert_slots"] > exact["expert_slots"]
    assert fast["disk_bytes_per_token"] < (1 - FAST_MISSES_REMOVED[256]) * exact["disk_bytes_per_token"]
    for side in exact, fast:
        seconds = side["memory_bytes_per_token"] / 30e9 + side["disk_bytes_per_token"] / 3e9
        assert side["tok_s"] == pytest.approx(1 / seconds)
    assert f"{exact['tok_s']:11.1f}{fast['tok_s']:11.1f}\n" in plan()
    assert "measured on Granite" in plan()
    assert "no room" in plan("--fast", ram=f"{default['runtime_bytes'] + exact['dense_bytes']}B")


@pytest.mark.parametrize("family", ["laguna-s", "granite", "llama"])
def test_the_forecasts_bytes_are_those_that_the_engine_counts(checkpoint, cli, quick_plans, family):
    flags = "--prompt-tokens", 21, "--disk-speed", 1, "--json"
    sides = json.loads(cli("plan", checkpoint(family), *flags)[1])["exact_and_fast"]
    for side, figures in sides.items():
        with laguna_lab.load(checkpoint(family), fast=side == "fast", profile=False) as model:
            list(model.forced_logits(PROMPT[:20], PROMPT[20:21]))
            assert model.stats.decode_memory_bytes == Forecast(model.plan, 1, 1, {}, 1).memory_bytes(21)
            assert model.stats.decode_memory_bytes == figures["memory_bytes_per_token"]


def test_a_plan_for_a_containers_path_keeps_its_weights(container, quick_plans):
    table = plan_table(str(container()), {"ram": 10**9, "expert_slots": 10})
    cells = {title: both for title, *both in table.speeds}
    assert (len(set(cells["Dense weights"])), len(set(cells["Hit rate, guessed"]))) == (1, 2)
    assert "only the routing differs" in table.notes[0]


@pytest.fixture
def start():
    """start(model, **options): the app's host, with that model loaded."""
    hosts = []

    def started(model, **options):
        hosts.append(host := Host(str(model), SMALL | options))
        host.switch(host.first).join()
        return host

    yield started
    for host in hosts:
        host.close()


def switch_fast(host, fast):
    host.tune("fast", fast)
    with host._switching:  # waits for any switch of containers
        return host.model.fast_parts


def test_the_apps_switch_on_a_container_changes_the_routing_in_place(start, container):
    host = start(container())
    assert (switch_fast(host, True), "fast routing" in news(host, None)) == (ROUTING_ONLY, True)
    assert not any(switch_fast(host, False).values())
    assert (host.loads, host.tuning()["route_bias"]) == (1, 0)


def test_the_app_starts_fast_and_keeps_the_browsers_settings(start, name, own_container):
    host = start(name, fast=True)
    panel, kept = Page(host).chat.settings, json.dumps({host.model.name: {"min_p": 0.25}})
    assert (host.model.fast_parts, host.tuning()["fast"]) == (BOTH, True)
    assert not any(switch_fast(host, False).values())
    assert panel.shown(host.model, kept)[panel.sliders["min_p"]]["value"] == 0.25
    assert switch_fast(host, True) == BOTH
    (own_container / "dense.safetensors").write_bytes(b"cut")
    host.switch(str(own_container)).join()
    assert (host.status.failed, host.model.fast_parts) == (True, BOTH)


def test_the_app_asks_before_it_makes_a_fast_container_and_frees_the_model_for_it(start, checkpoint, monkeypatch):
    host, seen, fetch = start(checkpoint("laguna-s")), [], host_module.fetch
    assert not any(switch_fast(host, True).values())
    assert (host.status.asks, "takes a minute or less" in host.status.text, host.loads) == (host.first, True, 1)

    def cancelled(*arguments):
        seen.append(host.model)
        raise Stopped

    monkeypatch.setattr(host_module, "fetch", cancelled)
    host.agree().join()
    assert (seen, host.name, host.tuning()["fast"]) == ([None], host.first, False)

    def watched(wanted, folder, yes, report, *rest):
        return fetch(wanted, folder, yes, lambda *step: (report(*step), seen.append(host.status.share)), *rest)

    monkeypatch.setattr(host_module, "fetch", watched)
    switch_fast(host, True)
    host.agree().join()
    assert (host.status.text, host.model.fast_parts, seen[-1]) == ("", BOTH, 1)
    assert [each.title.endswith("(fast)") for each in host.catalog()] == [False, False, True]
