"""Starts the app, and does in its page what a user would."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from playwright.sync_api import expect

ROOT = Path(__file__).parents[3]
NANO = ROOT / "data" / "nano"
OLD = {"question": "First", "reasoning": "", "answer": "The old answer", "note": "context"}
expect.set_options(timeout=120_000)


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


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def tab(page, name):
    page.get_by_role("tab", name=name).click()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def name_model(page, name):
    tab(page, "Models")
    page.get_by_label("Model", exact=True).fill(str(name))
    page.keyboard.press("Enter")
    page.get_by_role("heading", name="Switch").click()
    # When busy, Gradio can open the list of choices after the box has lost the focus. It would cover the buttons.
    page.wait_for_timeout(150)
    if page.get_by_role("option").count():
        page.get_by_label("Model", exact=True).focus()
        page.wait_for_timeout(300)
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


def questions(page):
    return page.get_by_test_id("user")


def enter(page, label, number):
    page.get_by_label(f"number input for {label}").fill(str(number))
    page.keyboard.press("Enter")


def choose_policy(page, name):
    page.get_by_label("Policy", exact=True).click()
    page.get_by_role("option", name=name, exact=True).click()


def open_saved(page, *exchanges, system=""):
    """Put a chat into the browser's storage, and open it."""
    chat = {"id": os.urandom(4).hex(), "time": 1, "system": system, "exchanges": exchanges}
    store = "([key, chat]) => { localStorage[key] = chat; dispatchEvent(new Event('storage')) }"
    page.evaluate(store, [f"laguna-lab chat {chat['id']}", json.dumps(chat)])
    page.get_by_label("Saved chats").select_option(chat["id"])
    expect(questions(page)).to_have_text([each["question"] for each in exchanges])
    expect(page.get_by_role("log")).to_have_attribute("aria-busy", "false")  # the Markdown has been rendered


def stored(page):
    """The exchanges of each chat in the browser's storage, oldest first."""
    texts = page.evaluate("Object.entries(localStorage)")
    chats = [json.loads(text) for key, text in texts if key.startswith("laguna-lab chat ")]
    return [chat["exchanges"] for chat in sorted(chats, key=lambda chat: chat["time"])]
