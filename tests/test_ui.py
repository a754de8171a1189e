"""The app's parts that need no browser."""

import asyncio
import base64
import importlib
import json
import os
import re
import shutil
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

from laguna_lab import LagunaError, lab
from laguna_lab.api import self_check
from laguna_lab.apps.ui import live
from laguna_lab.apps.ui.answering import Answering
from laguna_lab.apps.ui.comparing import (
    check_policies,
    check_upload,
    conversation_trace,
    file_names,
    parse_sizes,
    uploaded_trace,
)
from laguna_lab.apps.ui.conversation import Conversation, Exchange
from laguna_lab.apps.ui.guard import AppAccessMiddleware
from laguna_lab.apps.ui.host import Host
from laguna_lab.apps.ui.lending import StopFlag, Stopped
from laguna_lab.apps.ui.markup import problem
from laguna_lab.apps.ui.page import Page, news
from laguna_lab.apps.ui.private_cache import private_cache
from laguna_lab.backends.worker import WorkerOptions
from laguna_lab.engine.settings import Settings
from laguna_lab.system.children import call_in_child
from laguna_lab.system.consent import LargeDownload
from laguna_lab.text.request import Chat
from .editing import as_version_2, write_manifest
from .served import until

pytestmark = pytest.mark.thorough

SAMPLING = {"max_tokens": 12, "temperature": 0}


@pytest.fixture
def host(container):
    shared = Host(str(container()), {"expert_slots": 10, "profile": False})
    shared.switch(shared.first).join()
    yield shared
    shared.close()


def answer(host, question="Hello", stop=None, system=""):
    chat = Conversation(system=system, exchanges=[Exchange(question)])
    answering = Answering(host, chat, False, SAMPLING, stop or StopFlag())
    answering.run()
    return answering


def said(answering):
    return answering.exchange.reasoning + answering.exchange.answer


def watch(host):
    """Look at the live view, as a page does, until the view listens."""
    until(lambda: host.live.look() and host.model.engine.probes.listeners)


def stop_at(host, layer, passes):
    """A Stop that is pressed while `layer` is routed for the `passes`-th time, and the layers that were routed."""
    stop, routed = StopFlag(), []

    def listener(event, fields):
        if event == "route":
            routed.extend(fields["layers"])
            if routed.count(layer) == passes:
                stop.set()

    host.model.engine.probes.listeners.append(listener)
    return stop, routed


def test_watching_and_retuning_change_no_word(host, monkeypatch):
    plain = "".join(e.text for e in host.model.chat([{"role": "user", "content": "Hello"}], thinking=False, **SAMPLING))
    monkeypatch.setattr(live, "FRAME_SECONDS", 0.001)
    monkeypatch.setattr(live, "LOOK_SECONDS", 0.3)
    for slots, policy in ((3, "lru"), (48, "ema"), (10, "due")):
        host.tune("slots", slots)
        host.tune("policy", policy)
        watch(host)
        assert said(answer(host)) == plain
        assert host.model.expert_slots == slots
        assert len(host.model.engine.cache.index.cached) <= slots
    until(lambda: not host.model.engine.probes.listeners)  # nobody looks any more
    assert not host.model.engine.probes.hooks


def test_the_route_bias_shows_wherever_it_is_on(host):
    for route_bias in (0.2, 0):
        host.tune("route_bias", route_bias)
        shown = answer(host).exchange.note, news(host, None)
        assert ["route bias 0.2" in text for text in shown] == [bool(route_bias)] * 2


@pytest.mark.parametrize(("name", "value"), [("slots", 0), ("slots", 49), ("slots", None), ("policy", "mine.py:Mine")])
def test_a_bad_tuning_changes_nothing(host, name, value):
    with pytest.raises(LagunaError, match="from 1 to 48|one of these policies"):
        host.tune(name, value)
    assert host.tuning() == {"slots": 10, "policy": "due", "route_bias": 0, "fast": False}


def test_a_frame_shows_the_cache_and_the_last_token(host, monkeypatch):
    monkeypatch.setattr(live, "LOOK_SECONDS", 60)
    host.tune("slots", 30)
    host.tune("policy", "lru")
    with lab.record(host.model) as recording:
        tokens = host.model.forced_logits([5, 6, 7], [8, 9])
        for _ in range(3):  # the prompt, and two tokens of decode, each of which gets a frame
            until(lambda: host.live.look() and len(host.model.engine.probes.listeners) == 2)
            seen = host.live.look()[0]
            next(tokens)
            until(lambda seen=seen: host.live.look()[0] > seen and host.live._counted.hits == host.model.stats.hits)
            time.sleep(live.FRAME_SECONDS)
    frame = json.loads(host.live.look()[1])
    states = np.frombuffer(base64.b64decode(frame["cells"]), np.uint8).reshape(4, 12) // live.LEVELS
    trace, used = recording.trace, np.argwhere(states >= live.HIT).tolist()
    last = zip(trace.of_picks("layer")[-12:], trace["experts"][-12:], trace["outcomes"][-12:], strict=True)
    assert {(row + 1, e, states[row, e] - live.HIT) for row, e in used} == set(last)
    cached = {(row + 1, expert) for row, expert in np.argwhere(states != live.ON_DISK).tolist()}
    assert cached == host.model.engine.cache.index.cached
    assert (frame["points"][0][1], frame["bytesRead"]) == ("lru, 30", host.model.stats.bytes_read)


def test_stop_ends_a_prefill_within_a_layer_and_harms_nothing(host):
    whole = said(answer(host))
    answer(host, "Something else")
    stop, routed = stop_at(host, layer=2, passes=1)
    assert answer(host, stop=stop).exchange.note == "Stopped before the answer began"
    assert routed == [1, 2]
    assert said(answer(host)) == whole


def test_stop_ends_an_answer_within_a_token(host):
    stop, routed = stop_at(host, layer=1, passes=3)
    assert answer(host, stop=stop).exchange.note.startswith("Stopped · 2 tokens")
    assert routed == [1, 2, 3, 4] * 3


def test_a_conversations_trace_has_a_topic_for_each_turn(host):
    conversation = Conversation(exchanges=[Exchange("One", answer="abc"), Exchange("Two", answer="de")])
    trace = conversation_trace(host.model, conversation, lambda step: None)
    assert list(trace.topics.values()) == ["turn 1", "turn 2"]
    assert (
        host.model.tokenizer.decode(trace["tokens"][np.unique(trace.only("decode")["first_token"])].tolist()) == "abcde"
    )


def test_a_conversations_trace_has_the_tokens_of_its_chat(host):
    question = "Is <think> a token?"
    chat_ids = host.model.turn(Chat([{"role": "user", "content": question}], None, False)).ids
    trace = conversation_trace(host.model, Conversation(exchanges=[Exchange(question, answer="a")]), lambda step: None)
    assert trace["tokens"][:-1].tolist() == chat_ids
    assert chat_ids.count(host.model.tokenizer.token_id("<think>")) == 0


def test_a_switch_frees_the_old_model_and_a_failed_one_keeps_it(host, own_container, tmp_path):
    broken = shutil.copytree(own_container, tmp_path / "broken")
    (broken / "dense.safetensors").write_bytes(b"cut")
    host.switch(str(broken)).join()
    assert (host.status.failed, host.name) == (True, host.first)
    assert answer(host).error is None
    (broken / "tokenizer.json").unlink()
    fields = json.loads((broken / "manifest.json").read_text())
    del fields["files"]["tokenizer.json"]
    write_manifest(broken / "manifest.json", fields)
    host.switch(str(broken)).join()
    assert "cannot chat" in host.status.text

    old = weakref.ref(host.model.engine)
    host.switch(str(own_container)).join()
    assert (old(), host.name, host.model.expert_slots) == (None, str(own_container), 48)
    assert [each.name for each in host.catalog()] == ["nano", host.first, str(own_container)]


def test_visitors_cannot_name_paths(own_container, monkeypatch):
    host = Host("nano", {}, "password")
    monkeypatch.chdir(own_container.parents[1])
    for name in (str(own_container), f"{own_container.parent.name}/container", "..", "~", "./nano"):
        with pytest.raises(LagunaError, match="cannot name paths"):
            host.visitors.permitted(name)
    names = [host.visitors.permitted(name) for name in ("nano", " granite ", "owner/name")]
    assert names == ["nano", "granite", "owner/name"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0"], "Give --password"),
        (["--password", " "], "password is empty"),
        (["--model", "no such"], "is not a folder"),
        (["--ram", "much"], "ram must be a size"),
        (["--policy", "best"], "Unknown cache policy"),
    ],
)
def test_a_mistake_on_the_command_line_is_told_before_anything_listens(cli, arguments, message):
    code, _, error = cli("app", *arguments)
    assert (code, message in error, error.count("\n")) == (1, True, 1)


@pytest.mark.parametrize(
    ("password", "path", "headers", "status"),
    [
        (None, "/", {"host": "localhost:7860"}, 200),
        (None, "/", {"host": "[::1]:7860", "sec-fetch-site": "cross-site"}, 200),
        (None, "/", {"host": "other.test"}, 403),
        (None, "/", {"host": "localhost.other.test:7860"}, 403),
        (None, "/", {"host": "192.0.2.1:7860"}, 403),
        (None, "/gradio_api/queue/join", {"host": "127.0.0.1", "sec-fetch-site": "cross-site"}, 403),
        (None, "/chat/answers/1", {"host": "localhost:7860", "origin": "http://localhost:7860"}, 200),
        (None, "/chat/answers/1", {"host": "localhost:7860", "origin": "http://localhost:3000"}, 403),
        (
            None,
            "/chat/answers/1",
            {"host": "localhost", "origin": "https://a.test", "sec-fetch-site": "same-origin"},
            200,
        ),
        ("word", "/gradio_api/startup-events", {}, 401),
        (None, "/gradio_api/file=https://other.test/x.png", {"host": "127.0.0.1"}, 403),
        ("word", "/", {"authorization": "Basic " + base64.b64encode(b"any:word").decode()}, 200),
        ("word", "/", {"authorization": "Basic " + base64.b64encode(b"any:wrong").decode()}, 401),
        ("word", "/", {"authorization": "Basic é"}, 401),
    ],
)
def test_the_guard(password, path, headers, status):
    sent = []

    async def page(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "path": path, "headers": [(k.encode(), v.encode()) for k, v in headers.items()]}
    asyncio.run(AppAccessMiddleware(page, password)(scope, None, send))
    assert sent[0]["status"] == status
    assert b"default-src 'self'" in dict(sent[0]["headers"])[b"content-security-policy"]


def test_a_repeated_error_is_counted():
    thrice = problem("<a>", problem("<a>", problem("<a>")))
    assert thrice.endswith("&lt;a&gt; <b>(3 times)</b></p>")
    assert problem("<", thrice) == problem("<")


@pytest.mark.parametrize("text", ["{", "[]", '{"id": "a", "system": "", "exchanges": [{"question": 5}]}'])
def test_a_damaged_conversation_is_refused(text):
    with pytest.raises(LagunaError, match="damaged"):
        Conversation.from_json(text)


def test_the_labs_bad_input(tmp_path):
    assert parse_sizes("40, 8 8") == [8, 40]
    assert parse_sizes("16,48 100, 200 64,128,1024") == [16, 48, 64, 100, 128, 200, 1024]
    assert file_names("../my run.route.csv.gz") == ("my-run-route.trace", "my-run-route-report.html")
    (tmp_path / "notes.csv").write_text("not,a,trace\n")
    for call, given, message in (
        (parse_sizes, "8, -1", "whole numbers"),
        (parse_sizes, "8, 1,200, 9", "1,200 is ambiguous"),
        (parse_sizes, "100,200", "Write 100200 for one size, or 100, 200 for several"),
        (check_policies, ["lru", "mine.py:Mine"], "Choose one or more"),
        (check_policies, [], "Choose one or more"),
        (check_upload, None, "Upload a trace first"),
        (check_upload, str(tmp_path / "gone.csv"), "has expired"),
        (uploaded_trace, str(tmp_path / "notes.csv"), "notes.csv"),
    ):
        with pytest.raises(LagunaError, match=message) as raised:
            call(given)
        assert str(tmp_path) not in str(raised.value)


def test_a_large_download_waits_for_a_yes(host, container, monkeypatch):
    def fetch(wanted, folder, yes, *_):
        if not yes:
            raise LargeDownload("It is 72 GB.")
        return shutil.copytree(container("granite"), folder)

    monkeypatch.setattr("laguna_lab.apps.ui.host.fetch", fetch)
    host.switch("laguna-s").join()
    assert (host.status.text, host.status.asks, host.name) == ("It is 72 GB.", "laguna-s", host.first)
    host.switch("laguna-s", yes=True).join()
    with pytest.raises(LagunaError, match="in use"):
        host.remove("laguna-s")
    host.switch(host.first).join()
    host.visitors.allow_paths = False
    with pytest.raises(LagunaError, match="Visitors cannot remove"):
        host.remove("laguna-s")
    assert "laguna-s" in [each.name for each in host.catalog()]


def test_sampling_is_neutral_until_the_models_defaults_arrive():
    sliders = Page(Host("nano", {})).chat.settings.sliders
    assert Settings(**{name: slider.value for name, slider in sliders.items()}) == Settings()


@pytest.mark.parametrize(
    "kept", ["{", "[]", '{"%s": 3}', '{"%s": {"temperature": {}, "top_k": "5", "top_p": null, "seed": []}}']
)
def test_damaged_settings_give_the_defaults(host, kept):
    panel = Page(host).chat.settings
    assert panel.shown(host.model, kept.replace("%s", host.model.name)) == panel.shown(host.model)
    assert panel.shown(host.model, json.dumps({host.model.name: {"min_p": 7}}))[panel.sliders["min_p"]]["value"] == 1


def test_the_advice_on_a_full_context_fits_its_cause(container):
    host = Host(str(container()), {"context": 200, "profile": False})
    host.switch(host.first).join()

    def told(*exchanges, system=""):
        conversation = Conversation(system=system, exchanges=list(exchanges))
        endless = {"temperature": 0, "logit_bias": {host.model.tokenizer.encode("a")[-1]: 100}}
        answering = Answering(host, conversation, False, endless, StopFlag())
        answering.run()
        assert "start the app with a larger --context or --ram" in answering.exchange.note
        return answering.exchange.note

    assert "holds 200. Shorten it." in told(Exchange("a"), Exchange("b" * 300))
    assert "Shorten them" in told(Exchange("b"), system="s" * 300)
    assert "Press New chat and send it there" in told(Exchange("a" * 300), Exchange("b"))
    assert told(Exchange("a")).startswith("The context is full after one answer. Ask for less")
    assert told(Exchange("a"), Exchange("b")).startswith("The context is full. Press New chat")
    host.close()


def test_a_warning_stays_until_the_download_goes_on(host, monkeypatch):
    shown = []

    def fetch(wanted, folder, yes, report, warn, check):
        for step in (1_000_000, "Waiting for 60 s.", 1_000_000, "Compiling.", 2_000_000):
            warn(step) if isinstance(step, str) else report("Downloading", step, 4_000_000)
            shown.append((host.status.text.partition(",")[0], host.status.share))
        raise Stopped

    monkeypatch.setattr("laguna_lab.apps.ui.host.fetch", fetch)
    host.switch("owner/name").join()
    waits = [("Waiting for 60 s.", 0.25)] * 2 + [("Compiling.", 0.25)]
    assert shown[1:] == [*waits, ("Downloading owner/name: 2 of 4 MB", 0.5)]


def test_a_stopped_child_removes_its_temporary_files_and_a_dead_one_is_named(tmp_path, monkeypatch):
    (tmp_path / "waiting.py").write_text(
        "import logging, tempfile, time\n"
        "def work(folder):\n"
        "    with tempfile.TemporaryDirectory(dir=folder) as trial:\n"
        "        logging.getLogger('laguna_lab.hub').warning('%s', trial)\n"
        "        time.sleep(600)\n"
        "def die():\n"
        "    raise SystemExit\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("laguna_lab.system.children.CLEANUP_SECONDS", 60)  # however busy this machine is
    stop, trials, waiting = StopFlag(), [], importlib.import_module("waiting")
    with pytest.raises(Stopped):
        call_in_child("", waiting.work, [tmp_path], stop.check, lambda trial: (trials.append(Path(trial)), stop.set()))
    assert [(trial.parent, trial.exists()) for trial in trials] == [(tmp_path, False)]
    with pytest.raises(LagunaError, match="The plan broke off"):
        call_in_child("The plan", waiting.die, [], lambda: None, print)


def test_the_cache_of_a_killed_app_is_removed_and_that_of_a_running_one_stays(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    with private_cache():
        running = Path(os.environ["GRADIO_TEMP_DIR"])
        (killed := tmp_path / "laguna-lab-app-killed" / "cache").mkdir(parents=True)
        (killed / "chat.trace").touch()
        os.environ["GRADIO_TEMP_DIR"] = str(tmp_path)
        with private_cache():
            assert (running.exists(), killed.parent.exists()) == (True, False)
    assert (list(tmp_path.iterdir()), os.environ["GRADIO_TEMP_DIR"]) == ([], str(tmp_path))


def test_the_precision_is_kept_until_the_yes_and_must_match_the_disk(host, container, monkeypatch):
    def fetch(wanted, folder, yes, *_):
        if not yes:
            raise LargeDownload("It is 72 GB.")
        asked.append(wanted.precision)
        raise Stopped

    asked, small = [], "int3 experts, int6 dense weights"
    monkeypatch.setattr("laguna_lab.apps.ui.host.fetch", fetch)
    host.switch("laguna-s", precision=small).join()
    host.agree().join()
    assert asked == [small]
    host.switch(host.first, precision=small).join()
    assert "is on this disk in another precision" in host.status.text
    assert host.loads == 1


def test_the_pass_over_an_older_container_is_shown_and_can_be_cancelled(host, own_container, monkeypatch, tmp_path):
    monkeypatch.setenv("LAGUNA_LAB_MODELS", str(tmp_path / "models"))  # where no checksums are kept yet
    name, shown, check = str(as_version_2(own_container)), [], host._cancel.check

    def cancel_after_three_steps():
        shown.append(host.status.text)
        if len(shown) == 3:
            host.cancel()
        check()

    with monkeypatch.context() as patch:
        patch.setattr(host._cancel, "check", cancel_after_three_steps)
        host.switch(name).join()
    assert shown[2].startswith(f"Checking {name}: ")
    assert (host.status.text, host.name) == (f"Cancelled: {name} was not loaded.", host.first)
    host.switch(name).join()
    assert host.name == name


def test_a_damaged_tokenizer_is_told_before_the_old_model_is_freed(host, own_container):
    model = host.model
    (own_container / "tokenizer.json").unlink()
    host.switch(str(own_container)).join()
    assert re.search("tokenizer.json is missing.*[Cc]onvert", host.status.text)
    assert host.model is model


@pytest.mark.parametrize(("options", "follows"), [({}, True), ({"expert_slots": 10}, False), ({"ram": "2GB"}, False)])
def test_only_a_default_budget_follows_the_free_memory(container, monkeypatch, options, follows):
    given = []
    monkeypatch.setattr(
        "laguna_lab.api.loading.WorkerOptions", lambda *all_: given.append(WorkerOptions(*all_)) or given[0]
    )
    host = Host(str(container()), {"profile": False, **options})
    host.switch(host.first).join()
    host.close()
    assert given[0].follows_memory is follows


@pytest.mark.usefixtures("self_check")
def test_the_self_check_waits_for_the_old_models_memory_and_a_failure_stays_on_the_page(host, checkpoint, monkeypatch):
    checks, score = [], self_check.score_container
    monkeypatch.setattr(self_check, "score_container", lambda *args: checks.append(host.model) or score(*args))
    host.switch("nano").join()
    assert (host.status.text, host.model.plan.manifest.self_check.loss < 3, checks) == ("", True, [None])
    host.switch(name := str(checkpoint("granite"))).join()
    assert (host.name, host.status.failed, checks) == (name, True, [None, None])
    assert "probably wrong" in json.loads(news(host, None))["status"]["text"]
    host.switch("nano").join()
    assert (host.status.text, len(checks)) == ("", 2)


@pytest.mark.usefixtures("self_check")
def test_a_cancelled_self_check_brings_the_old_model_back_and_runs_at_the_next_try(host, monkeypatch):
    old, score = host.name, self_check.score_container
    with monkeypatch.context() as patch:
        patch.setattr(self_check, "score_container", lambda *args: host.cancel() or score(*args))
        host.switch("nano").join()
    assert (host.name, host.status.text) == (old, "Cancelled: nano was not loaded.")
    host.switch("nano").join()
    assert host.model.plan.manifest.self_check
