"""The app's Markdown: nothing that a model writes is lost, and none of it becomes live HTML."""

import random
import re
from html.parser import HTMLParser

import pytest

from laguna_lab.apps.ui.markdown import as_html

TAGS = re.compile(r"p|h[2-6]|[uo]l|li|blockquote|hr|table|thead|tbody|t[rhd]|div|span|pre|code|button|a|em|strong|s")
ATTRIBUTES = {"class", "href", "title", "target", "rel", "start", "value", "tabindex", "style"}


class Shown(HTMLParser):
    """What a browser would make of some Markdown: its text, and its links. All else must be harmless."""

    def __init__(self, markdown):
        super().__init__()
        self.text, self.links, self.linked = "", [], ""
        self.feed(as_html(markdown).replace('<button class="copy">Copy</button>', ""))
        self.close()

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        assert TAGS.fullmatch(tag)
        assert set(attributes) <= ATTRIBUTES
        assert re.fullmatch("(text-align:[a-z]+)?", attributes.get("style", ""))
        if tag == "a":
            assert re.match("(?i)https?://|mailto:", attributes["href"])
            self.links.append(attributes["href"])
            self.linked += f"{attributes['href']} {attributes.get('title')}"

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    "text",
    [
        "<div>\n    <p>a  b</p>\n</div>",
        "&lt; &#60; &amp;amp; &copy AT&T",
        "__init__.py, _private_, 2*3*4 and 2**3**4",
        r"\(a\) \[b\] \\host\share C:\.git \d+\. end \ ".strip() + "\nnext",
        "![a](b.png) [z]: target",
        "[z]: target",
        "[a](javascript:alert(1)) [b](/gradio_api/x) [c](data:image/png;base64,AA) <file:///x>",
        "| a |\n|---|\n| b | one cell too many |",
        ">" * 60 + " deep",
        "**half [a link](http `and code",
        "##",
        "(a+b)*(c+d)*(e+f), x[i]**2 + y[i]**(n), π*r*(r+h) and a*-b*-c",
        "SELECT COUNT(*) FROM a UNION SELECT COUNT(*) FROM b",
        "src/*/test/*.py, **/*.js, **/tests/**, *.tar.*, *test*.py and *.*",
        r"C:\dir\*.txt, C:\dir\_build\*\*, dir\*.py, \*.txt or \*.py, a\*b and \`",
        r"/* a */ and /** b **/, ^.*foo.*$, [a-z]*[0-9]*, '*' or '*'",
        "char *p = (char*)q; f(*args, **kwargs); (*p)++ + (*q)",
        "* * * * * /bin/job",
        "* * * * *",
        "* */2 * * * job",
    ],
)
def test_what_commonmark_would_change_or_hide_is_shown_as_written(text):
    shown = Shown(text)
    assert (shown.text.strip(), shown.links) == (text, [])


@pytest.mark.parametrize(
    ("text", "shown", "links"),
    [
        ("<https://example.org>", "https://example.org", ["https://example.org"]),
        ("<https://xn--e1a.org/%41>", "https://xn--e1a.org/%41", ["https://xn--e1a.org/%41"]),
        ("(See https://a.org/b_(c)?d&e.)", "(See https://a.org/b_(c)?d&e.)", ["https://a.org/b_(c)?d&e"]),
        ("[https://a.org](https://b.org)", "https://a.org", ["https://b.org"]),
        ("[](https://a.org)", "https://a.org", ["https://a.org"]),
        (r"**a** *b* ~~c~~ \*d\* `\*`", r"a b c *d* \*", []),
        ("    <ul>\n      <li>", "<ul>\n  <li>", []),
        ("```python file=<a>\n\ufeffx = '<'\n\n\ty\n```", "python file=<a>\ufeffx = '<'\n\n\ty", []),
    ],
)
def test_marks_are_obeyed(text, shown, links):
    found = Shown(text)
    assert (found.text.strip(), found.links) == (shown, links)


@pytest.mark.parametrize(
    ("text", "marked"),
    [
        ("*a*, (*b c*) and “*d*”.", "<em>a</em>, (<em>b c</em>) and “<em>d</em>”."),
        ("**Note:** a **(b)** **$5** **.env**", "<b>Note:</b> a <b>(b)</b> <b>$5</b> <b>.env</b>"),
        ("**1) Step** and **a**/**b**-**c**", "<b>1) Step</b> and <b>a</b>/<b>b</b>-<b>c</b>"),
        ("***a*** **b *c*** *d (e)* ~~*f*~~", "<em><b>a</b></em> <b>b <em>c</em></b> <em>d (e)</em> <s><em>f</em></s>"),
        ("**`a`** and **COUNT(*) of 2*3**", "<b><code>a</code></b> and <b>COUNT(*) of 2*3</b>"),
        ("这是**重点**内容 ✅**Done**", "这是<b>重点</b>内容 ✅<b>Done</b>"),
        ("* *a*\n* **b**", "<ul><li><em>a</em></li><li><b>b</b></li></ul>"),
        ("a\n* * *\nb", "a<hr>b"),
    ],
)
def test_the_stars_of_prose_are_obeyed(text, marked):
    assert re.sub(r"</?(p|span)\b[^>]*>|\n", "", as_html(text)).replace("strong>", "b>") == marked


def test_lists_keep_their_numbers_and_headings_skip_no_level():
    assert re.findall(r'<li value="(\d+)"', as_html("1. a\n1. b\n7. c")) == ["1", "1", "7"]
    assert re.findall(r'<(h\d) class="(h\d)"', as_html("### a\n##### b\n# c")) == [
        ("h2", "h3"),
        ("h3", "h5"),
        ("h2", "h1"),
    ]


def test_no_mixture_of_marks_loses_a_word_or_comes_alive():
    marks = r"""# > - 1. | |-| * ** _ ~~ ` ``` ~~~ ```html [ ] ( ) ]( ]: ! < > </ <!-- & ; \ " ' = --- https://a.b/"""
    pieces = [*marks.split(), "<img src=x onerror=", "<script>", "\n|-|-|\n", "](https://a.b ", "\t", "    ", "\r"]
    pieces += [" ", "\n", "\n\n", None] * 5
    rng = random.Random(0)
    for _ in range(1500):  # most end in the middle of something, as an answer does while it streams
        text = "".join(rng.choice(pieces) or f"w{number}w" for number in range(rng.randrange(30)))
        shown = Shown(text)
        assert all(word in shown.text + shown.linked for word in re.findall(r"w\d+w", text)), text
