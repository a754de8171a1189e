"""The app, in Chromium."""

import shutil
import socket
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from .commands import command_line, listening

expect.set_options(timeout=60_000)


@contextmanager
def app_page(model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = command_line("laguna-lab", "app", "--model", model, "--port", port, "--threads", 1)
    with listening(command, BROWSER="true", HF_HUB_OFFLINE="1") as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1300, "height": 1200})
        page.goto(address)
        expect(page.locator("#status .model")).to_contain_text("numba", timeout=240_000)  # kernels may be compiled
        yield page


def ask(page, question):
    """Returns once the answer is whole, and saved."""
    page.locator("#box textarea").fill(question)
    page.keyboard.press("Enter")
    page.wait_for_function(
        """question => Object.values(localStorage).some(
            text => text.includes(question) && text.split(question).pop().includes("context"))""",
        arg=question,
    )
    expect(page.locator("#box .submit-button")).to_be_visible()
