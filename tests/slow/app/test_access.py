"""The app for those who use a keyboard or a screen reader, or need contrast."""

import os
from pathlib import Path

import pytest
from playwright.sync_api import expect

from .driving import answered, limit, name_model, open_saved, press, questions, say, tab

ANSWER = f"""### Steps
1. Read `a.py`, at <https://example.org>.
> A **quote**

| | Size |
|---|---|
| One | 1 |

```python
def long(line="that scrolls"):  # {"and on " * 40}
    return 1
```
"""


@pytest.fixture
def axe():
    """The script of Deque's axe-core, which checks a page against the rules of accessibility."""
    if not (folder := os.environ.get("LAGUNA_LAB_AXE")):
        pytest.skip("LAGUNA_LAB_AXE must name the folder of the npm package axe-core; see docs/app.md")
    return Path(folder, "axe.min.js").read_text(encoding="utf-8")


def violations(page, view):
    found = []
    for theme in ("light", "dark"):
        page.emulate_media(color_scheme=theme)
        page.wait_for_function("dark => document.body.classList.contains('dark') === dark", arg=theme == "dark")
        page.evaluate("document.getAnimations().forEach(each => each instanceof CSSTransition && each.finish())")
        for rule in page.evaluate("axe.run({resultTypes: ['violations']}).then(results => results.violations)"):
            found += [(view, theme, rule["id"], node["html"][:200], node["failureSummary"]) for node in rule["nodes"]]
    return found


def test_every_tab_passes_axe_in_both_themes(axe, visit):
    page = visit()
    page.evaluate(axe)
    name_model(page, "nano")
    press(page, "Show the plan")
    tab(page, "Chat")
    limit(page, 4)
    open_saved(page, {"question": "How?", "reasoning": "Hm, `so`.", "answer": ANSWER, "note": "A note"}, system="Hi")
    say(page, "And then?")
    answered(page, 1)
    tab(page, "Lab")
    page.get_by_label("Cache sizes").fill("16")
    press(page, "Compare")
    expect(page.locator("#report table")).to_be_visible()
    page.get_by_label("Cache sizes").fill("none")
    press(page, "Compare")
    expect(page.locator("#lab .problem")).to_be_visible()
    found = violations(page, "Lab")
    page.get_by_label("An upload").check()
    expect(page.locator("#upload")).to_be_visible()
    expect(page.locator("#report table")).to_be_hidden()
    found += violations(page, "Upload")

    tab(page, "Models")
    expect(page.locator("#plan table")).to_have_count(2)
    found += violations(page, "Models")

    tab(page, "Chat")
    page.set_viewport_size({"width": 1300, "height": 1300})  # axe judges only the contrast of what is in sight
    page.get_by_role("button", name="Thinking", exact=True).first.click()
    page.get_by_role("button", name="Edit").last.click()
    found += violations(page, "Chat")
    assert not found, "\n".join(map(str, found))


def test_a_keyboard_is_enough(visit):
    page = visit()
    limit(page, 2)
    open_saved(page, {"question": "How?", "reasoning": "Hm.", "answer": "So."})
    page.get_by_role("tab", name="Chat").focus()
    reached = []
    while not any("Route bias" in each for each in reached):
        page.keyboard.press("Tab")
        focused = page.locator(":focus")
        reached.append(focused.aria_snapshot().splitlines()[0])
        assert '"' in reached[-1], "It has no name"
        assert focused.evaluate("node => getComputedStyle(node).outlineStyle") != "none", reached[-1]
    for name in ("Saved chats", "New chat", "Edit", "Thinking", "Retry", "Message", "Send", "Temperature", "Policy"):
        assert any(name in each for each in reached), reached
    expect(page.get_by_role("button", name="System prompt, thinking", expanded=True)).to_be_visible()

    page.get_by_role("button", name="Edit").press("Enter")
    page.keyboard.type(" Why?")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(questions(page)).to_have_text(["How? Why?"])
    answered(page, 0)
    expect(page.locator("#box textarea")).to_be_focused()

    page.locator("#live .map").focus()
    for key in ("ArrowRight", "ArrowRight", "ArrowDown"):
        page.keyboard.press(key)
    expect(page.locator("#live .pointed")).to_contain_text("Layer 2, expert 2: ")
