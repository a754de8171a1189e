"""The chats and settings that the apps of 41dbc83 and 466a682 kept in a browser open whole, and can be continued."""

import json

import pytest
from playwright.sync_api import expect

from laguna_lab.apps.ui.settings_panel import chat_options
from ..release import DATA, RELEASE
from ..release.browser import app_page, ask
from ..release.stored import read_json

STORAGE = read_json(RELEASE / "local-storage.json")
CHATS = sorted(map(json.loads, STORAGE.values()), key=lambda chat: -chat["time"])


@pytest.fixture(scope="module")
def page():
    with app_page("nano") as opened:
        yield opened


def restore(page, storage):
    page.evaluate("storage => { localStorage.clear(); Object.assign(localStorage, storage) }", storage)
    page.reload()
    page.get_by_text("System prompt, thinking and sampling").click()
    expect(page.locator("#cache input[type=range][max='128']")).to_be_visible()  # the controls have the model's values


def open_and_check(page, chat, later_questions=()):
    questions = [exchange["question"] for exchange in chat["exchanges"]]
    page.get_by_label("Saved chats").select_option(label=questions[0])
    expect(page.get_by_test_id("user")).to_have_text([*questions, *later_questions])
    expect(page.get_by_label("System prompt", exact=True)).to_have_value(chat["system"])
    for thought in page.locator("#chat").get_by_role("button", name="Thinking").all():  # folded ones hold no text
        thought.click()
    for exchange in chat["exchanges"]:
        code = exchange["answer"].removeprefix("```python").removesuffix("```")
        for text in filter(None, (exchange["reasoning"], code, exchange["note"])):
            expect(page.locator("#chat")).to_contain_text(text)


def test_saved_chats_open_and_go_on(page):
    newer, older = CHATS
    restore(page, STORAGE)
    options = page.get_by_label("Saved chats").locator("option")
    expect(options).to_contain_text([chat["exchanges"][0]["question"] for chat in CHATS])
    open_and_check(page, newer)
    open_and_check(page, older)

    page.get_by_label("Most new tokens").fill("8")
    ask(page, "And a third?")
    page.reload()
    page.get_by_text("System prompt, thinking and sampling").click()
    expect(page.get_by_test_id("user")).to_have_count(3)
    open_and_check(page, newer)
    open_and_check(page, older, ["And a third?"])


def test_the_settings_and_the_chat_of_466a682_open_and_are_used(page):
    storage = read_json(DATA / "release-466a682" / "local-storage.json")
    (chat,) = (json.loads(text) for key, text in storage.items() if key.startswith("laguna-lab chat "))
    restore(page, storage)
    sliders = {
        "Temperature": 1.25,
        "Top-k": 7,
        "Top-p": 0.9,
        "Min-p": 0.05,
        "Repetition penalty": 1.1,
        "Presence penalty": 0.5,
    }
    for label, value in sliders.items():
        expect(page.get_by_label(f"number input for {label}")).to_have_value(str(value))
    for label, value in {"Thinking budget": 6, "Most new tokens": 24, "Seed": 1}.items():
        expect(page.get_by_label(label)).to_have_value(str(value))
    expect(page.get_by_label("Think before answering")).to_be_checked()
    open_and_check(page, chat)
    assert page.evaluate("({...localStorage})") == storage

    with page.expect_request("**/chat/answers/*") as sent:
        ask(page, "And again?")
    kept = json.loads(storage["laguna-lab settings"])["models"]["nano"]
    assert chat_options(sent.value.post_data_json["settings"]) == chat_options(kept)
    assert sent.value.post_data_json["settings"]["thinking"] is True
