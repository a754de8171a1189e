"""A request's progress: the time left, /profile, `return_progress`, and what `serve` prints."""

import io
import logging
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from laguna_lab.apps.cli import request_display
from laguna_lab.apps.cli.request_display import LogLines, show_requests
from laguna_lab.apps.server.monitor import open_requests
from laguna_lab.apps.server.progress import PrefillProgress, RequestStatus
from . import tiny
from .marks import thorough
from .served import serving, until
from .test_protocols import CHAT, MESSAGES, RESPONSES, stream_of

COMPLETIONS = "/v1/completions"
LAYER_TOKENS, LAYER_SECONDS = 2048 / 48, 45 / 48  # of Laguna S


def test_the_time_left_is_right_from_the_second_layer_and_follows_the_speed():
    progress, now = PrefillProgress(30_000), 100.0
    progress.report(10_000, 10_000, now)
    now += 40  # it waits for another request's chunk
    for layer in range(1, 200):
        seconds = LAYER_SECONDS * (1 if layer <= 100 else 2)  # then it shares the machine
        progress.report(read := 10_000 + layer * LAYER_TOKENS, 10_000, now := now + seconds)
        if layer == 1:
            assert progress.seconds_left is None
        elif not 100 < layer < 135:
            assert progress.seconds_left == pytest.approx((30_000 - read) / LAYER_TOKENS * seconds)
    progress.report(16_000, 10_000, now + 500)  # after a preemption
    assert (progress.read, progress.seconds_left) == (16_000, None)


@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.parametrize("parallel", [1, *thorough([4])])
def test_return_progress_has_llama_cpps_shape(model, parallel):
    with serving(model, {"max_tokens": 2}, parallel=parallel) as served:
        for path, key in (CHAT, "messages"), (RESPONSES, "input"):
            model.forget()
            body = {key: [{"role": "user", "content": "a" * 700}], "return_progress": True}
            for is_repeated in (False, True):
                events = [each for each in stream_of(served, path, body) if "prompt_progress" in each]
                reports = [each["prompt_progress"] for each in events]
                total, read = reports[0]["total"], [each["processed"] for each in reports]
                assert {tuple(each) for each in reports} == {("total", "cache", "processed", "time_ms")}
                assert all(type(value) is int for each in reports for value in each.values())
                assert (read, read[-1], reports[-1]["cache"]) == (sorted(read), total, (total - 1) * is_repeated)
                assert is_repeated or parallel > 1 or (len(read) > len(model.spec.layers) and read[0] < 700 < total)
            if path == CHAT:
                assert events[0]["choices"][0]["delta"] == {"role": "assistant", "content": None}
            else:
                assert {each["type"] for each in events} == {"response.in_progress"}
            assert not any("prompt_progress" in each for each in stream_of(served, path, {key: body[key]}))
        assert not any(
            "prompt_progress" in each for each in stream_of(served, MESSAGES, {"messages": body[key]} | body)
        )
        options = {"model": "any", "prompt": "abc", "n": 2, "extra_body": {"return_progress": True}}
        chunks = [chunk.to_dict() for chunk in served.client.completions.create(stream=True, **options)]
        assert [each["prompt_progress"]["processed"] for each in chunks if "prompt_progress" in each].count(4) == 1
        assert len(served.client.completions.create(**options).choices) == 2


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("kind", [Terminal, *thorough([io.StringIO])])
def test_each_request_is_shown_from_its_arrival(model, monkeypatch, caplog, kind):
    caplog.set_level(logging.INFO, "laguna_lab.requests")
    monkeypatch.setattr(sys, "stderr", printed := kind())
    monkeypatch.setattr(request_display, "REFRESH_SECONDS", 0.005)
    monkeypatch.setattr(request_display, "LINE_INTERVAL", 0.005)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    stops = {512: threading.Event(), 1001: threading.Event()}  # in the prefill, and in decode

    def hold(name, fields):
        if name == "chunk" and fields["start"] in stops:
            stops[fields["start"]].wait(30)

    def listed():
        keys = "route", "state", "prompt_tokens", "read_tokens", "written_tokens"
        return [tuple(each[key] for key in keys) for each in served.ask("/profile")[1]["requests"]]

    defaults = {"max_tokens": 3, "stop_ids": [], "speculate": False}
    with show_requests(), tiny.listening(model, hold), ThreadPoolExecutor(2) as pool:
        with serving(model, defaults) as earlier:  # the display outlives a server
            earlier.chat()
        model.forget()
        with serving(model, defaults, parallel=1) as served:
            first = pool.submit(served.ask, COMPLETIONS, {"prompt": "secret " * 142 + "secre"})
            until(lambda: listed() == [(COMPLETIONS, "reading", 1000, 512, 0)])
            second = pool.submit(served.ask, COMPLETIONS, {"prompt": "a"})
            until(lambda: listed()[1:] == [(COMPLETIONS, "queued", 2, 0, 0)])
            until(lambda: "s: queued with 2 tokens" in printed.getvalue())
            until(lambda: re.search(r"read 51% of 1,000 tokens, 0 reused, about \d+ s left", printed.getvalue()))
            stops[512].set()
            until(lambda: listed()[0] == (COMPLETIONS, "writing", 1000, 1000, 2))
            until(lambda: "writing, 2 tokens so far" in printed.getvalue())
            stops[1001].set()
            assert (first.result()[0], second.result()[0]) == (200, 200)
    text = printed.getvalue()
    (number,) = set(re.findall(r"#(\d+) /v1/completions \d+ s: read 51%", text))
    assert re.search(rf"POST /v1/completions 200 in \S+ s \(#{number}\), prompt 1000", text)
    assert (text.count(" 200 in "), "secret" in text, open_requests()) == (3, False, [])
    assert (sys.stderr, "\x1b[2K" in text) == (printed, kind is Terminal)  # lines are erased only on a terminal
    assert text.count("\x1b[?25l") == text.count("\x1b[?25h")  # the cursor is back


def test_a_log_gets_few_lines_for_a_long_request_and_none_for_a_short_one(capsys):
    log, request = LogLines(), RequestStatus(7, MESSAGES, "reading", 0, 12_872, 2048, 4800, 177, 0, 0)
    for tick in range(400):
        log.show([replace(request, seconds=tick / 4), replace(request, id=100 + tick, seconds=0.9)])
    about = "read 37% of 12,872 tokens, 2,048 reused, about 3 min left"
    lines = [line.split(maxsplit=2)[2] for line in capsys.readouterr().err.splitlines()]
    assert lines == [f"#7 /v1/messages {age} s: {about}" for age in (1, 10, 30, 60, 90)]
