"""The chats that the app of 41dbc83 kept in a browser open whole, and can be continued."""

import json

from playwright.sync_api import expect

from ..release import RELEASE
from ..release.browser import app_page, ask
from ..release.stored import read_json

STORAGE = read_json(RELEASE / "local-storage.json")
CHATS = sorted(map(json.loads, STORAGE.values()), key=lambda chat: -chat["time"])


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


def test_saved_chats_open_and_go_on():
    newer, older = CHATS
    with app_page("nano") as page:
        page.evaluate("storage => Object.assign(localStorage, storage)", STORAGE)
        page.reload()
        options = page.get_by_label("Saved chats").locator("option")
        expect(options).to_contain_text([chat["exchanges"][0]["question"] for chat in CHATS])
        page.get_by_text("System prompt, thinking and sampling").click()
        open_and_check(page, newer)
        open_and_check(page, older)

        page.get_by_label("Most new tokens").fill("8")
        ask(page, "And a third?")
        page.reload()
        page.get_by_text("System prompt, thinking and sampling").click()
        expect(page.get_by_test_id("user")).to_have_count(3)
        open_and_check(page, newer)
        open_and_check(page, older, ["And a third?"])
