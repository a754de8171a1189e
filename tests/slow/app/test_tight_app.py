"""An app with little memory and a temporary folder of its own. The last test ends it."""

import os
import re
import shutil
import signal
import stat
from types import SimpleNamespace

import psutil
import pytest
from playwright.sync_api import expect

from laguna_lab.plan.budget import TooLittleMemory, make_plan
from laguna_lab.weights.container.preview import preview
from ...stand_in_hub import Hub
from .driving import NANO, name_model, open_saved, press, serving, tab, wait_until
from .lab_driving import download, server_process, upload

CONTEXT = 300  # less than the least that is chosen unasked


@pytest.fixture(scope="module")
def tight(browser, tmp_path_factory):
    """nano fits its memory with that context. With the default context it is one byte short."""
    folder = tmp_path_factory.mktemp("tight")
    shutil.copytree(NANO, folder / "hub/owner/copy")
    (temp := folder / "temp").mkdir()
    with preview(str(NANO)) as nano, pytest.raises(TooLittleMemory) as short:
        make_plan(nano.manifest, 1)
    flags = "--model", "nano", "--context", str(CONTEXT), "--ram", str(short.value.needed - 1)
    with (
        Hub(folder / "hub") as hub,
        serving(folder, *flags, HF_ENDPOINT=hub.url, TMPDIR=str(temp)) as url,
        browser.new_page() as page,
    ):
        page.goto(url)
        expect(page.locator("#status .model")).to_contain_text(f"context of {CONTEXT}", timeout=600_000)
        yield SimpleNamespace(url=url, hub=hub, temp=temp, page=page)


def test_the_plan_has_the_context_of_the_command_line(tight):
    name_model(tight.page, NANO)  # another name of --model
    press(tight.page, "Show the plan")
    expect(tight.page.locator("#plan tr", has_text="Context")).to_contain_text(f"{CONTEXT} tokens")


def test_a_model_that_is_too_large_has_its_sizes_shown(tight):
    page = tight.page
    name_model(page, "glm-5.2")  # the stand-in lacks it, so it is planned from its shape
    press(page, "Show the plan")
    expect(problem := page.locator("#plan .problem")).to_contain_text("GB. If the machine has that much")
    expect(problem).to_contain_text("No smaller precision fits")
    expect(page.locator("#plan tr", has_text="Disk at the peak")).to_contain_text("GB, of")


def test_the_precision_that_is_offered_can_be_chosen_and_loads(tight):
    page, banner = tight.page, tight.page.locator("#status .banner")
    name_model(page, "owner/copy")
    press(page, "Fetch and load")
    expect(banner).to_contain_text("Or choose the precision")
    offer = re.search("“(.*)”", banner.inner_text())[1]
    assert not tight.hub.downloads
    page.get_by_label("Precision").click()
    page.get_by_role("option", name=offer).click()
    press(page, "Fetch and load")
    expect(page.locator("#status .model")).to_contain_text("owner/copy · numba", timeout=240_000)
    expect(page.locator("#catalog tr", has_text="in use")).to_contain_text("owner/copy")
    name_model(page, "nano")
    expect(page.get_by_label("Precision")).to_have_value("Default")


def test_the_labs_files_are_private_expire_with_a_message_and_go_on_a_hangup(tight, tmp_path):
    page, problem = tight.page, tight.page.locator("#lab .problem")
    tab(page, "Chat")
    open_saved(page, {"question": "Secret?", "reasoning": "", "answer": "Yes, it is.", "note": ""})
    tab(page, "Lab")
    page.get_by_label("Cache sizes").fill("16")
    press(page, "Compare")
    trace = download(page, "trace", tmp_path)
    (private,) = tight.temp.iterdir()
    assert stat.S_IMODE(private.stat().st_mode) == 0o700
    results = list(private.rglob("*Secret*"))
    assert len(results) == 2

    for path in results:  # as Gradio does when they are a day old
        path.unlink()
    page.get_by_text("Download the report").click()
    expect(problem).to_have_text("These downloads have expired. Press Compare to make them again.")
    upload(page, trace)
    (uploaded,) = private.rglob(trace.name)
    uploaded.rename(uploaded.with_name("left"))
    press(page, "Compare")
    expect(problem).to_have_text("The upload has expired. Upload the trace again.")

    server = server_process(tight.url)
    server.send_signal(signal.SIGHUP)
    wait_until(lambda: server.status() == psutil.STATUS_ZOMBIE)
    assert not os.listdir(tight.temp)
