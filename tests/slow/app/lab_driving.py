"""What the tests of the Lab tab share."""

import psutil
from playwright.sync_api import expect

from .driving import tab


def download(page, kind, folder):
    with page.expect_download() as started:
        page.get_by_text(f"Download the {kind}").click()
    started.value.save_as(path := folder / started.value.suggested_filename)
    return path


def upload(page, path):
    tab(page, "Lab")
    page.get_by_label("An upload").check()
    page.locator("#upload input[type=file]").set_input_files(path)
    expect(page.locator("#upload .file-preview")).to_contain_text(path.stem)


def server_process(url):
    """The app that this test run started on that port."""
    port = url.rpartition(":")[2]
    return next(child for child in psutil.Process().children() if {"app.py", port} <= set(child.cmdline()))
