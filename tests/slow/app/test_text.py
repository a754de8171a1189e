"""What a model or a user writes is shown exactly, and never runs or fetches anything."""

import socket

import pytest
from playwright.sync_api import expect

from .driving import open_saved, questions

BLOCKS = {  # Markdown around a text, and where it is then shown
    "{}": "p",
    "# {}": ".h1",
    "- {}": "ul li",
    "3. {}": "ol li[value='3']",
    "> {}": "blockquote",
    "**{}**": "strong",
    "| a |\n|---|\n| {} |": "td",
    "`{}`": "p code",
    "    {}": "pre",
    "```html\n{}\n```": "pre",
    "```mermaid\n{}\n```": "pre",
    "> - ~~~\n>   {}": "blockquote li pre",  # cut off, as while it streams
}


def test_every_kind_of_block_shows_its_text_and_fetches_nothing(visit):
    page = visit()
    with socket.create_server(("127.0.0.1", 0)) as other_site:
        url = f"http://127.0.0.1:{other_site.getsockname()[1]}/x.png"
        text = (
            f"<b>a</b>  <img src={url} onerror='document.title=1'> ![x]({url}) &lt; &#60; & <!-- c --> __init__ 2*3*4 "
            r"\(x\) \\host $$y$$ ${1+1} {{value}} __i18n__z [j](javascript:alert(1)) <script>a</script> end"
        )
        written = [block.format(text) for block in BLOCKS]
        exchanges = ({"question": each, "reasoning": each, "answer": each, "note": text} for each in written)
        open_saved(page, *exchanges, system=text)
        page.evaluate("document.querySelectorAll('#chat .fold').forEach(fold => fold.click())")
        assert questions(page).all_inner_texts() == written
        assert page.locator("#chat .system").inner_text() == f"System prompt: {text}"
        assert page.locator("#chat .note").all_text_contents() == [text] * len(BLOCKS)
        for number, where in enumerate(BLOCKS.values()):
            shown = page.get_by_test_id("bot").nth(number).locator(f".markdown {where}")
            assert shown.all_inner_texts() == [text, text], written[number]
        expect(page.locator("#chat").locator("b, img, script, em, svg, a:not([href^='http://'])")).to_have_count(0)
        assert page.title() == "laguna-lab"

        # Were an image to slip through, neither the browser nor the server would fetch it.
        fetch = "url => new Promise(done => Object.assign(new Image(), {onerror: done, onload: done, src: url}))"
        page.evaluate(fetch, url)
        assert page.evaluate("url => fetch('/gradio_api/file=' + url).then(reply => reply.status)", url) == 403
        other_site.setblocking(False)
        with pytest.raises(BlockingIOError):
            other_site.accept()

    markup, code = "<ul>\n    <li>a</li>\n</ul>", "if a < b:\n\treturn '&amp;'"
    answer = f"{markup}\n\n<https://example.org> and https://example.org/a_b?c&d.\n\n```python\n{code}\n```"
    title = "<b>&amp;</b>" + "x" * 57 + "👩‍🔬"
    open_saved(page, {"question": f"{title} and more", "answer": answer})
    assert page.locator("#chat .answer p").first.inner_text() == markup
    links = page.locator("#chat a").evaluate_all("links => links.map(a => [a.getAttribute('href'), a.textContent])")
    assert links == [["https://example.org"] * 2, ["https://example.org/a_b?c&d"] * 2]
    assert page.get_by_label("Saved chats").locator("option:checked").text_content() == f"{title}…"
    page.get_by_role("button", name="Copy", exact=True).click()
    assert page.evaluate("navigator.clipboard.readText()") == code


def test_stars_and_backslashes_are_shown_and_an_answer_is_copied_as_its_source(visit):
    page = visit()
    lines = ["(a+b)*(c+d)*(e+f)", "COUNT(*) and COUNT(*)", "src/*/test/*.py", r"C:\dir\*.txt"]
    source = "\n\n".join([*lines, "**Bold** and `code`\n"])
    open_saved(page, {"question": "One", "answer": source}, {"question": "Two", "answer": "# <b>Other</b>"})
    assert page.locator("#chat .answer").first.locator("p").all_inner_texts() == [*lines, "Bold and code"]
    first, second = page.get_by_role("button", name="Copy the answer").all()
    first.click()
    assert page.evaluate("navigator.clipboard.readText()") == source

    hide = "window.clipboard = navigator.clipboard; Object.defineProperty(navigator, 'clipboard', {value: undefined})"
    page.evaluate(hide)  # as over plain HTTP from another machine
    second.click()
    assert page.evaluate("clipboard.readText()") == "# <b>Other</b>"
