"""The message box stays in view, the sliders can be seen, and a bad number gets a message."""

import io
import json
import re

from PIL import Image
from playwright.sync_api import expect

from .driving import OLD, answered, limit, open_saved, say


def test_send_and_an_error_stay_in_view(visit):
    page = visit()
    open_saved(page, *[OLD] * 8)
    box, send, problem = (
        page.locator("#box textarea"),
        page.locator("#box .submit-button"),
        page.locator("#chat-problem"),
    )
    for width, height in ((1300, 700), (375, 667), (667, 375)):
        page.set_viewport_size({"width": width, "height": height})
        box.fill("")
        page.evaluate("scrollTo(0, 0)")
        page.keyboard.insert_text("\n".join("12345678"))
        expect(send).to_be_in_viewport(ratio=1)
        if height > 600:
            assert box.evaluate("box => box.scrollHeight <= box.clientHeight + 1"), "All eight lines show"
        say(page, "long " * 2000)
        expect(box).to_have_value("long " * 2000)
        expect(problem).to_be_in_viewport(ratio=0.99)
        expect(send).to_be_in_viewport(ratio=1)


def test_an_emptied_number_box_gets_a_message_and_keeps_its_value(visit):
    page = visit()
    limit(page, 2)
    for label, typed, key, message in (
        ("Top-k", "", "Tab", "Top-k takes a number from 0 to 200, so it stays at 20."),
        ("Temperature", "3", "Enter", "Temperature takes a number from 0 to 2, so it stays at 0.7."),
        ("Cache size", "", "Enter", "Cache size takes a number from 1 to 128, so it stays at 128."),
        ("Route bias", "", "Tab", "Route bias takes a number from 0 to 0.5, so it stays at 0."),
    ):
        box = page.get_by_label(f"number input for {label}")
        before = box.input_value()
        box.fill(typed)
        box.click(position={"x": 4, "y": 4})
        box.press(key)
        expect(page.get_by_text(message)).to_be_visible()
        expect(box).to_have_value(before)
    say(page, "Hello")
    answered(page, 0)
    expect(page.locator("#live .cached")).to_contain_text("· 128 slots")
    expect(page.locator(".toast-body")).to_have_count(0)

    def emptied(route):  # an event that waits its turn reads the box later, when it may be empty
        event = route.request.post_data_json
        route.continue_(post_data=json.dumps(event | {"data": [None, *event["data"][1:]]}))

    page.route("**/queue/join*", emptied, times=1)
    page.get_by_label("number input for Route bias").click()
    expect(page.locator(".toast-body")).to_contain_text("Route bias takes a number")


def test_errors_name_the_label_and_count_the_tokens(visit):
    page = visit()
    problem = page.locator("#chat-problem")
    for typed in ("many", "-1"):
        limit(page, typed)
        say(page, "Hello")
        expect(problem).to_have_text(f"Most new tokens takes a whole number from 0, not '{typed}'.")
    limit(page, 2)
    say(page, "long " * 50_000)
    expect(problem).to_have_text(re.compile(r"This message needs about 100,000 tokens, but the context holds 1,024"))


def test_a_sliders_thumb_stands_out_in_both_themes(visit):
    page = visit()
    slider = page.get_by_label("range slider for Route bias")  # at 0, so the thumb is at the left end
    for theme in ("light", "dark"):
        page.emulate_media(color_scheme=theme)
        page.wait_for_function("dark => document.body.classList.contains('dark') === dark", arg=theme == "dark")
        box = slider.bounding_box()
        clip = {"x": box["x"] - 4, "y": box["y"] + box["height"] / 2, "width": 13, "height": 1}
        row = Image.open(io.BytesIO(page.screenshot(clip=clip, animations="disabled"))).convert("L")
        background, thumb = row.getpixel((0, 0)), row.getpixel((12, 0))
        assert abs(thumb - background) > 80, theme
