"""`python app.py`, driven by Chromium."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {**os.environ, "BROWSER": "true"}  # opens no window
expect.set_options(timeout=60_000)

SCRIPTED = """
import sys, laguna_lab
from laguna_lab.ui.serve import serve
from tests.scripted import script
from tests.tiny import END, END_THINK, THINK
model = laguna_lab.load(sys.argv[2], context=600)
script(model, THINK, "Let me see.", END_THINK, sys.argv[1], END, "Second answer.")
serve(model, int(sys.argv[-1]))
"""


@contextlib.contextmanager
def opened(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = subprocess.Popen([sys.executable, *arguments, "--port", str(port)], cwd=ROOT, env=ENVIRONMENT)
    try:
        deadline = time.monotonic() + 180
        while True:
            assert server.poll() is None
            assert time.monotonic() < deadline
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.2)
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.goto(f"http://127.0.0.1:{port}")
            yield page
    finally:
        server.terminate()
        server.wait()


def say(page, text):
    expect(page.locator("button.submit-button")).to_be_visible()
    page.get_by_role("textbox").fill(text)
    page.keyboard.press("Enter")


def test_granite_chats_stops_and_starts_anew(real):
    with opened("app.py", "--model", real("granite"), "--expert-slots", "500") as page:
        say(page, "My cat is called Pickle. What is the capital of France? Answer in one word.")
        expect(page.get_by_test_id("bot").first).to_contain_text("Paris")
        say(page, "What is my cat called?")
        expect(page.get_by_test_id("bot").nth(1)).to_contain_text("Pickle")

        say(page, "Write a story of 3000 words about her.")
        expect(page.get_by_test_id("bot").nth(2)).to_be_visible()
        page.locator("button.stop-button").click()

        # What the next answer says, and how long it runs, depends on where Stop fell. So it is never waited for.
        say(page, "Write a story of 3000 words after all.")
        expect(page.get_by_test_id("bot").nth(3)).to_be_visible()
        page.get_by_label("Clear").click()
        expect(page.get_by_test_id("bot")).to_have_count(0)
        say(page, "What is the capital of Spain? Answer in one word.")
        expect(page.get_by_test_id("bot")).to_contain_text("Madrid")
        expect(page.get_by_test_id("user")).to_have_count(1)


def test_reasoning_markup_and_a_prompt_that_is_too_long(container):
    with socket.create_server(("127.0.0.1", 0)) as other_site:
        image = f"![x](http://127.0.0.1:{other_site.getsockname()[1]}/x.png)"
        markup = f"Use <b>bold</b> or <img src=x onerror='document.title=1'>, `a<b`. {image}\n\n```\n<i> & x\n```\nEnd"
        with opened("-c", SCRIPTED, markup, container()) as page:
            say(page, "What is <div>?")
            expect(page.get_by_test_id("bot").last).to_contain_text("End")
            expect(page.get_by_test_id("user")).to_contain_text("What is <div>?")
            expect(page.get_by_test_id("bot").last).to_contain_text("Use <b>bold</b> or <img src=x")
            expect(page.locator("code", has_text="a<b")).to_be_visible()
            expect(page.locator("pre", has_text="<i> & x")).to_be_visible()
            expect(page.get_by_text("Thinking")).to_be_visible()
            assert page.title() == "laguna-lab"

            say(page, "long " * 200)
            expect(page.get_by_text("maximum context length is 600 tokens").first).to_be_visible()
            expect(page.get_by_role("textbox")).to_have_value("long " * 200)
            say(page, "Short")
            expect(page.get_by_test_id("bot").last).to_contain_text("Second answer.")
        other_site.setblocking(False)
        with pytest.raises(BlockingIOError):
            other_site.accept()


def test_a_busy_port_is_one_line(container):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        command = [sys.executable, "app.py", "--model", container(), "--port", str(busy.getsockname()[1])]
        done = subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "Give another --port" in done.stderr
