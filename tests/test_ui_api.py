"""The server's API on the app's port, beside the page's chats and jobs."""

import base64
import contextlib
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import laguna_export
from laguna_lab.apps.server import serving
from laguna_lab.apps.ui import guard, live
from laguna_lab.apps.ui.api import API_PATH
from laguna_lab.apps.ui.comparing import conversation_trace
from laguna_lab.apps.ui.conversation import Conversation, Exchange
from laguna_lab.apps.ui.host import Host
from laguna_lab.apps.ui.lending import StopFlag
from laguna_lab.apps.ui.loader import Loader
from laguna_lab.apps.ui.serve import Site
from .served import HELLO, running, until
from .test_ui import answer, said, watch

pytestmark = pytest.mark.thorough

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": [5, 6, 7], "max_tokens": 8, "temperature": 0}
LONG = {"prompt": [5 + n % 90 for n in range(1500)], "max_tokens": 8, "temperature": 0}


@pytest.fixture
def start(container):
    """start(): the app on a port of its own, as `Served`, with its `host`."""

    def started(password=None, load=True, defaults=None, **options):
        host = Host(str(container()), {"expert_slots": 10, "profile": False, **options}, password, defaults)
        stack.callback(host.close)
        app = stack.enter_context(running(Site(host, password).server(), serving.listen("127.0.0.1", 0)))
        app.host = host
        if load:
            host.switch(host.first).join()
        return app

    with contextlib.ExitStack() as stack:
        yield started


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as threads:
        yield threads


@contextlib.contextmanager
def slowed(model):
    """Each step with a long prefill takes a tenth of a second more, until the block ends."""
    ended, scheduler = threading.Event(), model.engine.scheduler
    advance = scheduler._advance

    def slow(forward):
        ended.wait(0.1 if len(forward.batch.ids) > 100 else 0)
        return advance(forward)

    scheduler._advance = slow
    try:
        yield
    finally:
        ended.set()
        del scheduler._advance


def text_of(reply):
    status, body = reply
    assert status == 200, body
    return body["choices"][0]["text"]


def status_of(app, path, *body, **headers):
    with contextlib.closing(app.send(path, *body, **headers)) as connection:
        return connection.getresponse().status


def status_line(app):
    return app.ask("/news/poll")[1]["status"]["requests"]


def test_every_route_of_the_server_reaches_the_api(start):
    app = start(defaults={"max_tokens": 3, "stop_ids": []})
    assert [route.path for route in app.host.api.current.routes if not API_PATH.match(route.path)] == []
    assert app.chat().usage.completion_tokens == 3
    assert app.anthropic.messages.create(model="any", max_tokens=2, messages=HELLO).usage.output_tokens == 2
    assert app.ask("/props")[1]["model"] == app.host.model.name
    assert "The routes are" in app.ask("/v1/nothing")[1]["error"]["message"]
    assert app.ask(COMPLETIONS, "{", **{"Content-Length": str(9 << 20)})[0] == 413
    assert status_of(app, "/") == 200


def test_without_a_model_the_api_says_why_in_each_protocol(start):
    app = start(load=False)
    assert app.ask("/health") == (200, {"status": "ok"})
    status, body = app.ask("/v1/models")
    assert (status, body["error"]["code"]) == (503, "no_model")
    assert app.ask("/props", Origin="http://page.test")[0] == 403
    with app.host.alone():
        loading = app.host.switch(app.host.first)
        assert app.ask(COMPLETIONS, SHORT)[1]["error"]["code"] == "model_loading"
        status, body = app.ask("/v1/messages", {"messages": HELLO, "max_tokens": 1})
        assert (status, body["error"]["type"]) == (503, "overloaded_error")
    loading.join()
    assert text_of(app.ask(COMPLETIONS, SHORT))


@pytest.mark.parametrize("load", [True, False])
def test_the_password_is_the_key(start, load):
    app, allowed = start("sésame", load), 200 if load else 503
    key, basic = "sésame".encode(), "Basic " + base64.b64encode("any:sésame".encode()).decode()
    assert (status_of(app, "/health"), status_of(app, "/props")) == (200, 401)
    assert status_of(app, "/props", Authorization="Bearer other") == 401
    assert status_of(app, "/props", Authorization=b"Bearer " + key, Host="box.test") == allowed
    assert status_of(app, "/props", **{"x-api-key": key}) == allowed
    assert status_of(app, "/props", Origin="http://page.test", **{"x-api-key": key}) == 403
    assert status_of(app, "/news/poll", Authorization=basic) == 200
    assert status_of(app, "/news/poll", Authorization=basic, Origin="http://page.test") == 403
    assert {status_of(app, path) for path in ("/", "/config", "/v1", "//v1/models", "/props/")} == {401}


def test_without_a_password_other_hosts_and_pages_are_refused(start):
    app = start()
    for headers in ({"Host": "other.test"}, {"Origin": "http://localhost:3000"}):
        assert app.ask(COMPLETIONS, SHORT, **headers)[0] == 403
    assert status_of(app, COMPLETIONS, method="OPTIONS", Origin="http://localhost:3000") == 403


def test_the_first_free_port_is_taken(monkeypatch):
    with serving.listen("127.0.0.1", 0) as busy:
        monkeypatch.setattr(guard, "PORTS", [busy.getsockname()[1], 0])
        with guard.open_app_port("127.0.0.1", None, None) as free:
            assert free.getsockname() != busy.getsockname()


def test_a_chat_passes_a_long_prefill_that_is_watched_and_neither_changes(start, pool, monkeypatch):
    monkeypatch.setattr(live, "LOOK_SECONDS", 60)
    app = start()
    host, model = app.host, app.host.model
    chat_alone, request_alone = answer(host), text_of(app.ask(COMPLETIONS, LONG))
    model.forget()
    watch(host)
    before = model.stats
    with slowed(model):
        request = pool.submit(app.ask, COMPLETIONS, LONG)
        until(lambda: app.ask("/news/poll")[1]["frame"]["source"] == "an API request")
        assert status_line(app) == "1 API request: reading a prompt of 1,500 tokens"
        host.tune("slots", 5)
        host.tune("policy", "lru")
        chat = answer(host)
        assert not host.activity().requests[0].tokens  # its prefill is still running
    assert (said(chat), text_of(request.result())) == (said(chat_alone), request_alone)
    assert ("% hits" in chat_alone.exchange.note, "% hits" in chat.exchange.note) == (True, False)
    assert "batched with other requests" in chat.exchange.note
    stats = model.stats - before
    assert stats.prefill_tokens + stats.reused_tokens == 1500 + chat.prompt_tokens
    until(lambda: not status_line(app))


def test_a_lossy_change_waits_for_a_request_and_holds_up_no_chat(start, pool):
    app = start()
    expected = text_of(app.ask(COMPLETIONS, LONG))
    app.host.model.forget()
    with slowed(app.host.model):
        request = pool.submit(app.ask, COMPLETIONS, LONG)
        until(lambda: app.host.activity().requests)
        change = pool.submit(app.host.tune, "route_bias", 1)
        assert "route bias" not in answer(app.host).exchange.note
        assert not change.done()
    assert text_of(request.result()) == expected
    change.result()
    assert app.ask("/props")[1]["route_bias"] == 1


def test_a_request_waits_for_the_lab_and_sees_none_of_its_hooks(start, pool):
    app = start()
    expected = text_of(app.ask(COMPLETIONS, SHORT))
    with app.host.using(alone=True) as model, model.probes.hooked(["layers.1.q"], lambda value, where: value * -9):
        request, leaving = pool.submit(app.ask, COMPLETIONS, SHORT), app.send(COMPLETIONS, SHORT)
        until(lambda: status_line(app) == "2 API requests: 2 waiting")
        leaving.close()
        until(lambda: status_line(app) == "1 API request: 1 waiting")
        assert "".join(token.text for token in model.generate([5, 6, 7], max_tokens=8, temperature=0)) != expected
    assert text_of(request.result()) == expected


def test_a_trace_keeps_the_prefixes_on_the_disk(start):
    app, chat = start(prefix_cache="100MB"), Conversation(exchanges=[Exchange("Hello", answer="abc")])
    app.ask(COMPLETIONS, LONG)
    answer(app.host)
    with app.host.using(alone=True) as model:
        traces = [conversation_trace(model, chat, lambda step: None)["tokens"].tolist() for _ in range(2)]
    assert traces[0] == traces[1]
    assert len(traces[0]) == answer(app.host).prompt_tokens + 3
    assert app.ask(COMPLETIONS, LONG)[1]["usage"]["prompt_tokens_details"]["cached_tokens"] > 1000


def test_system_prompts_are_saved_for_the_api_and_not_for_the_page(start, models_folder):
    app, system = start(system_prompt_cache="100MB"), "Be brief. " * 60
    answer(app.host, system=system)
    assert list(models_folder.rglob("*.prefix")) == []
    app.chat(messages=[{"role": "system", "content": "Other. " + system}, *HELLO], max_tokens=1)
    app.host.close()
    assert list(models_folder.glob(".system-prompts/*.prefix"))


def test_stop_reaches_a_chat_that_waits_for_memory(start, pool, monkeypatch):
    app, stop = start(), StopFlag()
    monkeypatch.setattr(app.host.model.engine.scheduler.prefixes, "fits", lambda *_: False)
    chat = pool.submit(answer, app.host, stop=stop)
    until(lambda: app.host.chats)
    stop.set()
    assert chat.result(30).exchange.note == "Stopped before the answer began"


def test_a_switch_lets_running_requests_finish_ends_the_others_and_frees_the_model(start, pool, container):
    app = start()
    host, old = app.host, [weakref.ref(each) for each in (app.host.model.engine, app.host.model.tokenizer)]
    app.chat(max_tokens=1)  # its connection stays open
    watch(host)
    with slowed(host.model):
        first = pool.submit(app.ask, COMPLETIONS, LONG)
        until(lambda: host.activity().requests)
        switch = host.switch(str(container("granite")))
        until(lambda: host._model_lock._urgent)
        later = [pool.submit(app.ask, COMPLETIONS, SHORT) for _ in range(5)]  # some have a thread, and some are queued
        until(lambda: host.activity().waiting == 5)
    switch.join()
    assert text_of(first.result())
    assert {(each.result()[0], each.result()[1]["error"]["code"]) for each in later} == {(503, "model_loading")}
    assert [each() for each in old] == [None, None]
    assert app.ask("/props")[1]["checksum"] == host.model.plan.manifest.identity
    assert text_of(app.ask(COMPLETIONS, SHORT))


def test_a_cancelled_switch_lets_waiting_requests_run(start, pool, container):
    app = start()
    with app.host.using():
        switch = app.host.switch(str(container("granite")))
        until(lambda: app.host._model_lock._urgent)
        request = pool.submit(app.ask, COMPLETIONS, SHORT)
        until(lambda: app.host.activity().waiting)
        app.host.cancel()
        switch.join()
        assert text_of(request.result())


def test_a_body_that_arrives_after_a_switch_is_a_503(start, container):
    app, body = start(), json.dumps(SHORT).encode()
    with contextlib.closing(app.send(COMPLETIONS, body[:5], **{"Content-Length": str(len(body))})) as slow:
        until(lambda: app.host.api._in_flight)
        app.host.switch(str(container("granite"))).join()
        slow.send(body[5:])
        assert json.load(slow.getresponse())["error"]["code"] == "model_loading"


@pytest.mark.parametrize("in_time", [True, False])
def test_a_shutdown_drains(start, pool, monkeypatch, in_time):
    monkeypatch.setattr(serving, "DRAIN_SECONDS", 30 if in_time else 0.05)
    app = start()
    with slowed(app.host.model):
        request = pool.submit(app.ask, COMPLETIONS, LONG)
        until(lambda: app.host.activity().requests)
        app.server.should_exit = True
        if in_time:
            until(lambda: app.host.api.current.workers._closing)
            assert app.ask(COMPLETIONS, SHORT)[1]["error"]["code"] == "shutting_down"
        else:
            request.result()
    assert request.result()[0] == (200 if in_time else 503)


def test_the_prefix_cache_applies_to_every_model(container, tmp_path):
    loader = Loader(str(container()), {"prefix_cache": "1GB", "context": 99})
    export = laguna_export.export(container(), tmp_path / "export", "cpu", "host")
    assert loader.options_for(str(container("granite"))).keys() == {"ram", "prefix_cache"}
    assert loader.options_for(str(export)).keys() == {"ram", "prefix_cache"}
