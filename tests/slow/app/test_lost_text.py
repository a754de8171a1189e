"""No chat, answer or draft is lost, however quick the visitor is, and however slow or absent the server."""

import json
import re

from playwright.sync_api import expect

from .driving import OLD, answered, limit, note, open_saved, press, questions, say, stored

KEEP_PRESSING_ENTER = """box => {
  const press = () => box.dispatchEvent(new KeyboardEvent("keydown", {key: "Enter"}));
  new MutationObserver(press).observe(document.querySelector("#chat .exchanges"), {subtree: true, childList: true});
}"""


def hold_requests(page):
    """The page's POST requests wait until the returned function is called."""
    held = []
    page.route("**/*", lambda route: held.append(route) if route.request.method == "POST" else route.continue_())

    def release():
        while held:
            held.pop(0).continue_()
        page.unroute("**/*")

    return release


def asked(page):
    return [[each["question"] for each in chat] for chat in stored(page)]


def test_delete_with_the_server_down_deletes_the_chosen_chat(visit):
    page, confirmations = visit(), []
    open_saved(page, OLD | {"question": "A", "answer": "**Of A**"})
    open_saved(page, OLD | {"question": "B"})
    page.route("**/*", lambda route: route.abort())
    page.get_by_label("Saved chats").select_option(label="A")
    shown = page.locator("#chat .answer").all_inner_texts()
    page.on("dialog", lambda dialog: (confirmations.append(dialog.message), dialog.accept()))
    press(page, "Delete")
    assert asked(page) == [["B"]]
    assert (shown, confirmations) == (["**Of A**"], ["Delete the chat “A”?"])


def test_enter_at_once_goes_to_the_chosen_chat_and_typing_goes_on(visit):
    page = visit()
    limit(page, 2)
    open_saved(page, OLD | {"question": "A"})
    open_saved(page, OLD | {"question": "B"})
    box = page.locator("#box textarea")
    box.fill("For A")
    release = hold_requests(page)
    page.get_by_label("Saved chats").select_option(label="A")
    box.press("Enter")
    page.keyboard.type("And then")
    release()
    answered(page, 1)
    assert asked(page) == [["B"], ["A", "For A"]]
    expect(box).to_have_value("And then")


def test_enter_just_as_an_answer_ends_leaves_it_whole(visit, app):
    page = visit()
    limit(page, 20)
    page.get_by_label("number input for Temperature").fill("0")
    say(page, "Add two numbers.")
    answered(page, 0)
    whole = stored(page)[0][0]["answer"]
    with app.held() as wait_for_the_model:
        press(page, "Retry")
        wait_for_the_model()
        page.keyboard.type("Next")
        page.keyboard.press("Enter")
        expect(page.locator("#chat-problem")).to_contain_text("still being written")
        page.locator("#box textarea").evaluate(KEEP_PRESSING_ENTER)
    answered(page, 1)
    first, second = stored(page)[0]
    assert (first["answer"], second["question"]) == (whole, "Next")
    assert first["note"].startswith("Reached the limit of new tokens · 20 tokens")


def test_a_question_that_was_stopped_early_leaves_no_empty_turn(visit, app):
    page = visit()
    limit(page, 2)
    with app.held() as wait_for_the_model:
        say(page, "One")
        wait_for_the_model()
        expect(note(page, 0)).to_contain_text("Reading")
        with page.expect_response("**/stop"):
            press(page, "Stop the answer")
    expect(note(page, 0)).to_have_text("Stopped before the answer began")

    page.route("**/chat/answers/*", lambda route: None)  # this one never reaches the server
    say(page, "Two")
    press(page, "Stop the answer")
    expect(note(page, 1)).to_have_text("Stopped before the answer began")
    page.unroute("**/chat/answers/*")

    say(page, "Three")
    prompt = re.search(r"prompt of \d+ ", answered(page, 2))[0]
    press(page, "New chat")
    say(page, "One\n\nTwo\n\nThree")
    assert prompt in answered(page, 0)


def test_drafts_outlast_a_refusal_a_lost_connection_and_a_reload(visit):
    page = visit()
    limit(page, 2)
    box, system = page.locator("#box textarea"), page.get_by_label("System prompt", exact=True)
    problem, long = page.locator("#chat-problem"), "long " * 2000
    system.fill("Be brief.")
    release = hold_requests(page)
    say(page, long)
    page.keyboard.type("Meanwhile")
    release()
    expect(problem).to_contain_text("the context holds")
    expect(box).to_have_value(f"{long}\n\nMeanwhile")
    expect(system).to_have_value("Be brief.")

    page.route("**/chat/answers/*", lambda route: route.abort())
    say(page, "Unsent")
    expect(problem).to_contain_text("was not sent")
    page.reload()
    expect(box).to_have_value("Unsent")
    expect(system).to_have_value("Be brief.")
    assert stored(page) == []
    drafts = json.loads(page.evaluate("sessionStorage['laguna-lab drafts']"))
    assert drafts == {"version": 1, "message": "Unsent", "systems": {"": "Be brief."}}

    update = {
        "texts": {"reasoning": "", "answer": "Half", "note": "Writing"},
        "html": {"reasoning": "", "answer": "Half"},
    }
    page.route(
        "**/chat/answers/*", lambda route: route.fulfill(body=json.dumps(update) + "\n")
    )  # and then it breaks off
    box.press("Enter")
    expect(problem).to_contain_text("connection to the app was lost")
    interrupted = [{"question": "Unsent", "reasoning": "", "answer": "Half", "note": "Interrupted"}]
    assert stored(page) == [interrupted]

    # Each chat has its own draft of the system prompt. An edit whose answer has not begun goes into the box.
    limit(page, 2)
    system.fill("Be briefer.")
    press(page, "New chat")
    expect(system).to_have_value("")
    page.get_by_label("Saved chats").select_option(label="Unsent")
    page.route("**/chat/answers/*", lambda route: None)
    press(page, "Edit")
    page.get_by_role("textbox", name="The question").fill("Edited")
    press(page, "Submit")
    expect(questions(page)).to_have_text(["Edited"])
    page.reload()
    expect(box).to_have_value("Edited")
    expect(system).to_have_value("Be briefer.")
    assert stored(page) == [interrupted]


def test_a_damaged_chat_is_refused_and_left_as_it_is(visit):
    page = visit()
    text = json.dumps({"id": "a", "time": 1, "system": "", "exchanges": [OLD | {"answer": 5}]})
    page.evaluate("text => { localStorage['laguna-lab chat a'] = text; dispatchEvent(new Event('storage')) }", text)
    page.get_by_label("Saved chats").select_option("a")
    expect(page.locator("#chat-problem")).to_contain_text("damaged")
    expect(page.get_by_role("button", name="Delete")).to_be_disabled()
    assert page.evaluate("localStorage['laguna-lab chat a']") == text
