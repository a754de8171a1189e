"""Asking, editing and retrying; and what the browser keeps."""

import json
import re

from playwright.sync_api import expect

from .driving import OLD, answered, limit, note, open_saved, press, questions, say, stored


def test_thinking_edit_and_history(visit):
    page = visit()
    limit(page, 12)
    page.get_by_label("Think before answering").check()
    page.get_by_label("System prompt", exact=True).fill("Be brief.")
    typed = "  Add <b>two</b>\t__numbers__\n```\n    # ![x](y) &amp;"
    say(page, typed)
    answered(page, 0)
    expect(page.locator("#chat .reasoning")).to_be_hidden()
    press(page, "Thinking")
    expect(page.locator("#chat .reasoning")).to_be_visible()
    expect(page.locator("#chat .system")).to_have_text("System prompt: Be brief.")
    assert questions(page).inner_text() == typed
    say(page, "Second")
    answered(page, 1)

    page.get_by_role("button", name="Edit").first.click()
    expect(editor := page.get_by_role("textbox", name="The question")).to_have_value(typed)
    editor.fill("Edited")
    press(page, "Submit")
    expect(questions(page)).to_have_text(["Edited"])
    answered(page, 0)

    press(page, "New chat")
    expect(questions(page)).to_have_count(0)
    expect(page.get_by_label("System prompt", exact=True)).to_have_value("")
    say(page, "Another")
    answered(page, 0)
    expect(page.locator("#chat .system")).to_be_hidden()
    page.get_by_label("Saved chats").select_option(label="Edited")
    expect(questions(page)).to_have_text(["Edited"])
    expect(page.get_by_label("System prompt", exact=True)).to_have_value("Be brief.")
    page.on("dialog", lambda dialog: dialog.accept())
    press(page, "Delete")
    expect(page.get_by_label("Saved chats").locator("option")).to_have_text([re.compile("1 saved"), "Another"])


def test_enter_twice_and_a_full_context(visit):
    page = visit()
    limit(page, 2)
    box, problem = page.locator("#box textarea"), page.locator("#chat-problem")

    requests = []
    page.on("request", lambda request: "/chat/answers/" in request.url and requests.append(request))
    box.fill("Once")
    box.press("Enter")
    box.press("Enter")
    answered(page, 0)
    box.press("Enter")  # and now the box is empty
    say(page, "Twice")
    answered(page, 1)
    expect(problem).to_be_hidden()
    assert [[each["question"] for each in chat] for chat in stored(page)] == [["Once", "Twice"]]
    assert len(requests) == 2

    say(page, "long " * 2000)
    expect(problem).to_have_text(re.compile(r"This message needs .* the context holds 1,024\. Shorten it\.\s*$"))
    expect(box).to_have_value("long " * 2000)
    box.press("Enter")
    expect(problem).to_contain_text("(2 times)")
    expect(questions(page)).to_have_count(2)

    open_saved(page, OLD | {"answer": "long " * 2000})
    say(page, "Short")
    expect(problem).to_contain_text("Press New chat and send it there")
    press(page, "New chat")
    expect(questions(page)).to_have_count(0)
    box.press("Enter")
    answered(page, 0)
    expect(questions(page)).to_have_text(["Short"])


def test_two_tabs_lose_nothing_and_a_stopped_retry_keeps_the_answer(visit, app):
    one, two = visit(), visit()
    limit(one, 2)
    limit(two, 2)
    open_saved(one, OLD)
    two.get_by_label("Saved chats").select_option(label="First")
    expect(questions(two)).to_have_count(1)

    with app.held() as wait_for_the_model:
        say(one, "From one")
        wait_for_the_model()
        press(two, "Retry")
        expect(note(two, 0)).to_have_text("Waiting for the model")
        assert [chat[0] for chat in stored(two)] == [OLD]  # so closing the tab would lose nothing either
        press(two, "Stop the answer")
        expect(two.locator("#chat-problem")).to_contain_text("the old one is kept")
        expect(two.locator("#chat .answer")).to_have_text(["The old answer"])
        say(two, "From two")
        expect(note(two, 1)).to_have_text("Waiting for the model")
    answered(one, 1)
    answered(two, 1)
    expect(two.locator("#history")).to_contain_text("goes on as a copy", use_inner_text=True)
    say(one, "More")
    answered(one, 2)
    chats = stored(one)
    assert [[each["question"] for each in chat[1:]] for chat in chats] == [["From two"], ["From one", "More"]]
    assert all(chat[0] == OLD and "context" in chat[-1]["note"] for chat in chats)


def test_a_reload_keeps_the_chat_and_the_settings(visit):
    page = visit()
    temperature, top_k = (page.get_by_label(f"number input for {name}") for name in ("Temperature", "Top-k"))
    limit(page, 3)
    temperature.fill("1.25")
    page.get_by_label("range slider for Top-k").press("ArrowRight")
    thinks = page.get_by_label("Think before answering").is_checked()
    page.get_by_label("Think before answering").set_checked(not thinks)
    open_saved(page, OLD)
    changes = {"max_tokens": "3", "temperature": 1.25, "top_k": 21, "thinking": not thinks}
    kept = "localStorage['laguna-lab settings']"
    assert json.loads(page.evaluate(kept)) == {"version": 1, "models": {"nano": changes}}

    page.reload()
    expect(questions(page)).to_have_text(["First"])
    page.get_by_text("System prompt, thinking and sampling").click()
    expect(temperature).to_have_value("1.25")
    expect(top_k).to_have_value("21")
    expect(page.get_by_label("Think before answering")).to_be_checked(checked=not thinks)
    press(page, "Retry")
    expect(note(page, 0)).to_contain_text("Reached the limit of new tokens · 3 tokens")
    assert len(stored(page)) == 1

    press(page, "Back to the model's defaults")
    expect(temperature).to_have_value("0.7")
    expect(page.get_by_label("Most new tokens")).to_have_value("")
    assert json.loads(page.evaluate(kept))["models"] == {}

    later = json.dumps({"version": 2, "models": {"nano": {"temperature": 2}}})
    page.evaluate(f"later => {kept} = later", later)
    temperature.fill("0.1")
    open_saved(page, OLD | {"question": "Other"})
    assert page.evaluate(f"[{kept}, lagunaSettings.read()]") == [later, "{}"]
