"""`python app.py`, driven by Chromium. Most tests share one server, whose hub is a stand-in on this machine."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

from laguna_export.writer import export
from laguna_lab import convert, lab

from ..stand_in_hub import Hub

ROOT = Path(__file__).parents[2]
NANO = ROOT / "data" / "nano"
expect.set_options(timeout=60_000)


@contextlib.contextmanager
def serving(folder, *arguments, **variables):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"BROWSER": "true", "LAGUNA_LAB_MODELS": str(folder / "models"), "HF_HOME": str(folder / "hf")}
    # One thread: two would spin against the browser on a small machine.
    command = [sys.executable, "app.py", "--port", str(port), "--threads", "1", *arguments]
    server = subprocess.Popen(command, cwd=ROOT, env=environment | variables, stdout=subprocess.PIPE, text=True)
    try:
        assert "The app is at" in server.stdout.readline()
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.communicate(timeout=60)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    folder = tmp_path_factory.mktemp("app")
    shutil.copytree(NANO, folder / "hub/owner/copy")

    def stall(name, start, body):
        hub.downloads.append(start)
        yield body[: len(body) // 2]
        hub.go_on.wait()
        yield body[len(body) // 2 :]

    with Hub(folder / "hub") as hub:
        hub.go_on, hub.send_weights, hub.unreachable = threading.Event(), stall, {"ibm-granite"}
        with serving(folder, HF_ENDPOINT=hub.url) as url:
            yield SimpleNamespace(url=url, hub=hub, models=folder / "models")
        hub.go_on.set()


@pytest.fixture
def visit(browser, app):
    """visit(model): a page in a browser of its own. None of them may ask another site for anything, or fail."""
    contexts, faults = [], []

    def open_page(model=None):
        contexts.append(context := browser.new_context(viewport={"width": 1300, "height": 900}))
        page = context.new_page()
        page.on("response", lambda r: r.url.startswith((app.url, "data:", "blob:")) or faults.append(r.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(app.url)
        expect(page.locator("#status .model")).not_to_be_empty()
        expect(page.locator("#status .cancel")).to_be_hidden()  # the first download has failed by now
        if model and not page.locator("#status .model").inner_text().startswith(model):
            load(page, model, model)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults


def tab(page, name):
    page.get_by_role("tab", name=name).click()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def name_model(page, name):
    tab(page, "Models")
    page.get_by_label("Model", exact=True).fill(str(name))
    page.keyboard.press("Enter")
    page.get_by_role("heading", name="Switch").click()


def load(page, name, shown):
    name_model(page, name)
    press(page, "Fetch and load")
    expect(page.locator("#status .model")).to_contain_text(shown, timeout=240_000)  # kernels may have to be compiled
    expect(page.locator("#status .banner")).to_be_hidden()
    expect(page.locator("#catalog")).to_contain_text("in use")
    tab(page, "Chat")


def limit(page, tokens):
    """No test waits for an answer of unknown length."""
    expect(page.get_by_label("number input for Cache size")).not_to_have_value("1")  # the defaults have arrived
    if not (box := page.get_by_label("Most new tokens")).is_visible():
        page.get_by_text("System prompt, thinking and sampling").click()
    box.fill(str(tokens))


def say(page, text):
    expect(page.locator("#box .submit-button")).to_be_visible()
    page.locator("#box textarea").fill(text)
    page.keyboard.press("Enter")


def note(page, number):
    return page.locator("#chat .note").nth(number)


def answered(page, number):
    expect(note(page, number)).to_contain_text("context")
    expect(page.locator("#box .submit-button")).to_be_visible()
    return note(page, number).inner_text()


def test_with_no_network_the_first_run_offers_nano(visit):
    page = visit()
    expect(page.locator("#status .banner")).to_contain_text("Cannot download ibm-granite/")
    say(page, "Too early")
    expect(page.locator("#chat-problem")).to_contain_text("No model is loaded")
    expect(page.locator("#box textarea")).to_have_value("Too early")
    page.get_by_role("button", name="Use nano").click()
    expect(page.locator("#status .model")).to_contain_text("nano · numba", timeout=240_000)
    expect(page.locator("#live .cached")).to_contain_text("of 128 cached")
    limit(page, 8)
    expect(page.get_by_label("number input for Temperature")).to_have_value("0.7")
    expect(page.get_by_label("number input for Top-k")).to_have_value("20")


def test_thinking_edit_history_and_a_prompt_that_is_too_long(visit):
    page = visit("nano")
    limit(page, 12)
    page.get_by_label("Think before answering").check()
    page.get_by_label("System prompt", exact=True).fill("Be brief.")
    typed = "Add <b>two</b> __numbers__\n```\n# ![x](y)"
    say(page, typed)
    answered(page, 0)
    expect(page.locator("#chat").get_by_text("Thinking", exact=True)).to_be_visible()
    assert page.get_by_test_id("user").inner_text().strip() == typed

    say(page, "long " * 2000)
    expect(page.locator("#chat-problem")).to_contain_text("maximum context length is 1024 tokens")
    expect(page.locator("#box textarea")).to_have_value("long " * 2000)
    expect(page.get_by_test_id("user")).to_have_count(1)
    say(page, "Second")
    answered(page, 1)

    page.locator("#chat").get_by_label("Edit").first.click()
    expect(page.locator("#chat textarea")).to_have_value(typed)
    page.locator("#chat textarea").fill("Edited")
    page.locator("#chat").get_by_label("Submit").click()
    expect(page.get_by_test_id("user")).to_have_text(["Edited"])
    answered(page, 0)

    press(page, "New chat")
    expect(page.get_by_test_id("user")).to_have_count(0)
    say(page, "Another")
    answered(page, 0)
    page.reload()
    expect(page.get_by_test_id("user")).to_have_text(["Another"])
    page.get_by_label("Saved chats").select_option(label="Edited")
    expect(page.get_by_test_id("user")).to_have_text(["Edited"])
    page.on("dialog", lambda dialog: dialog.accept())
    press(page, "Delete")
    expect(page.get_by_label("Saved chats").locator("option")).to_have_text([re.compile("1 saved"), "Another"])


def test_an_answer_is_never_live_html(visit):
    page = visit("nano")
    with socket.create_server(("127.0.0.1", 0)) as other_site:
        url = f"http://127.0.0.1:{other_site.getsockname()[1]}/x.png"
        answer = (
            f"Use <b>bold</b> or <img src=x onerror='document.title=1'>, `a<b`, \\`<u>x</u>`. ![x]({url}) ![y][z]\n\n"
            f"[z]: {url}\n\n```\n<i> & x\n```\n```mermaid\ngraph TD; A-->B\n```\n**End**"
        )
        chat = {"id": "x", "system": "", "exchanges": [{"question": "?", "answer": answer, "note": "<b>n</b>"}]}
        store = "([key, chat]) => { localStorage[key] = chat; sessionStorage['laguna-lab open chat'] = key }"
        page.evaluate(store, ["laguna-lab chat x", json.dumps(chat)])
        page.reload()
        bubble = page.get_by_test_id("bot")
        expect(bubble.locator("strong")).to_have_text("End")
        expect(bubble).to_contain_text("Use <b>bold</b> or <img src=x")
        expect(bubble.locator("code", has_text="a<b")).to_be_visible()
        expect(bubble.locator("pre")).to_have_text(["<i> & x", "graph TD; A-->B"])
        expect(bubble.locator("b, u, i, img")).to_have_count(0)

        # Were an image to slip through, neither the browser nor the server would fetch it.
        fetch = "url => new Promise(done => Object.assign(new Image(), {onerror: done, onload: done, src: url}))"
        page.evaluate(fetch, url)
        assert page.evaluate("url => fetch('/gradio_api/file=' + url).then(reply => reply.status)", url) == 403
        other_site.setblocking(False)
        with pytest.raises(BlockingIOError):
            other_site.accept()


def test_a_policy_change_and_the_lab(visit, tmp_path):
    page = visit("nano")
    limit(page, 40)
    page.get_by_label("number input for Cache size").fill("4")
    page.keyboard.press("Enter")
    expect(page.locator("#live .cached")).to_contain_text("4 slots · due")
    page.get_by_label("Policy", exact=True).click()
    page.get_by_role("option", name="lru", exact=True).click()
    expect(page.locator("#live .cached")).to_contain_text("4 slots · lru")
    say(page, "Return the sum of a list.")
    assert int(re.search(r"(\d+)% hits", answered(page, 0))[1]) < 10  # a token needs 16 experts
    expect(page.locator("#live .rate")).to_contain_text("0% now")
    for value, shown in (("0.2", "route bias 0.2$"), ("0", "tokens$")):
        page.get_by_label("number input for Route bias").fill(value)
        page.keyboard.press("Enter")
        expect(page.locator("#status .model")).to_contain_text(re.compile(shown))

    tab(page, "Lab")
    page.get_by_label("Cache sizes").fill("16, 48")
    press(page, "Compare")
    expect(page.locator("#report tr")).to_have_count(7)
    assert page.locator("#report img").count() >= 8
    for kind in ("trace", "report"):
        with page.expect_download() as download:
            page.get_by_text(f"Download the {kind}").click()
        download.value.save_as(tmp_path / kind)
    assert lab.read_trace(tmp_path / "trace").topics == {0: "turn 1"}
    assert "Cache policies on nano" in (tmp_path / "report").read_text()

    page.get_by_label("An upload").check()
    (tmp_path / "bad.trace").write_bytes(b"PK\x03\x04 <b>no</b>")
    page.locator("#upload input[type=file]").set_input_files(tmp_path / "bad.trace")
    expect(page.locator("#upload .file-preview")).to_contain_text("bad")
    press(page, "Compare")
    expect(page.locator("#lab .problem")).to_contain_text(re.compile("^bad.trace is a damaged trace"))
    expect(page.locator("#report tr")).to_have_count(7)
    page.get_by_label("granite-test").check()
    press(page, "Compare")
    expect(page.locator("#lab")).to_contain_text("Replaying")
    press(page, "Stop")
    expect(page.locator("#lab")).to_contain_text("Stopped")
    tab(page, "Chat")
    expect(page.get_by_test_id("user")).to_have_count(1)


def test_plan_download_cancel_and_an_export(visit, app, tmp_path):
    page = visit("nano")
    limit(page, 4)
    say(page, "Keep me")
    answered(page, 0)
    name_model(page, "owner/copy")
    press(page, "Show the plan")
    expect(page.locator("#plan")).to_contain_text("128 of 128 experts")
    assert not app.hub.downloads

    press(page, "Fetch and load")
    expect(page.locator("#status .banner")).to_contain_text("owner/copy")
    expect(page.locator("#status .banner")).to_contain_text(re.compile("Downloading owner/copy: [4-8] of"))
    press(page, "Cancel")
    expect(page.locator("#status .banner")).to_contain_text("Cancelled")
    tab(page, "Chat")
    tab(page, "Models")
    expect(page.locator("#catalog")).to_contain_text("unfinished")
    expect(page.locator("#status .model")).to_contain_text("nano")
    app.hub.go_on.set()
    load(page, "owner/copy", "owner/copy · numba")
    assert app.hub.downloads[1] > 0

    export(convert(NANO, tmp_path / "container"), app.models / "exported", "cpu", "device")
    load(page, app.models / "exported", "onnx cpu, device experts")
    expect(page.locator("#live")).to_contain_text("no expert cache")
    expect(page.get_by_label("Most new tokens")).to_have_value("")  # the new model's defaults have arrived
    page.get_by_label("Most new tokens").fill("4")
    say(page, "Still there?")
    answered(page, 1)
    expect(page.get_by_test_id("user").first).to_have_text("Keep me")

    name_model(page, "owner/copy")
    press(page, "Remove…")
    page.get_by_role("button", name="Delete owner/copy").click()
    expect(page.locator("#plan")).to_contain_text("Removed owner/copy")
    assert not (app.models / "owner--copy").exists()


def test_granite_two_turns_stop_retry_and_a_closed_tab(visit, real):
    page = visit()
    load(page, real("granite"), "granite")
    expect(page.get_by_label("number input for Cache size")).to_have_value("768")
    limit(page, 12)
    say(page, "My cat is called Pickle. What is the capital of France? Answer in one word.")
    answered(page, 0)
    expect(page.get_by_test_id("bot").first).to_contain_text("Paris")
    say(page, "What is my cat called?")
    assert int(re.search(r"(\d+) reused", answered(page, 1))[1]) > 50
    expect(page.get_by_test_id("bot").nth(1)).to_contain_text("Pickle")

    limit(page, "")
    say(page, "Write a story of 3000 words about her.")
    expect(note(page, 2)).to_contain_text("Writing")
    page.locator("#box .stop-button").click()
    assert answered(page, 2).startswith("Stopped")
    limit(page, 3)
    page.locator("#chat").get_by_label("Retry").click()
    expect(note(page, 2)).to_contain_text("Reached the limit of new tokens · 3 tokens")
    expect(page.get_by_test_id("user")).to_have_count(3)

    # This prefill would take many minutes, so the other visitor is answered only if closing the tab ends it.
    other = visit()
    limit(other, 5)
    say(page, "word " * 30_000)
    expect(note(page, 3)).to_contain_text(re.compile(r"Reading [\d,]+ tokens of the prompt: \d+%, about"))
    say(other, "What is the capital of Spain? Answer in one word.")
    expect(note(other, 0)).to_contain_text("Waiting for the model")
    page.close()
    expect(other.get_by_test_id("bot")).to_contain_text("Madrid")
    expect(other.get_by_test_id("user")).to_have_count(1)
    expect(other.get_by_label("Saved chats")).not_to_contain_text("Pickle")


def test_a_password_guards_every_route_and_hides_paths(browser, tmp_path):
    with serving(tmp_path, "--model", "nano", LAGUNA_LAB_PASSWORD="sésame", HF_HUB_OFFLINE="1") as url:
        with browser.new_context() as stranger:
            for path in ("/", "/config", "/news/poll", "/gradio_api/heartbeat/x"):
                assert stranger.request.get(url + path).status == 401
        with browser.new_context(http_credentials={"username": "any", "password": "sésame"}) as context:
            page = context.new_page()
            page.goto(url)
            expect(page.locator("#status .model")).to_contain_text("nano", timeout=240_000)
            name_model(page, NANO)
            press(page, "Fetch and load")
            expect(page.locator("#plan")).to_contain_text("cannot name paths")


def test_a_busy_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        command = [sys.executable, "app.py", "--model", "nano", "--port", str(busy.getsockname()[1])]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "Give another --port" in done.stderr
