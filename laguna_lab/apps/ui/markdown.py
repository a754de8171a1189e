"""A model's Markdown, as HTML that shows all that it wrote, and that runs and fetches nothing.

markdown-it parses and escapes. Where CommonMark would hide or change characters that a programmer means, we depart from
it: tags, entities, images, link definitions, underscores, backslashes, indentation, list numbers, and the stars of
products and patterns stay as written.
"""

import html
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from markdown_it import MarkdownIt, rules_block, rules_inline
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from pygments.lexers import get_lexer_by_name  # type: ignore[import-untyped]
from pygments.token import Comment, Keyword, Name, Number, String  # type: ignore[import-untyped]
from pygments.util import ClassNotFound  # type: ignore[import-untyped]

MOST_NESTING = 40  # markdown-it drops what lies deeper
COLOURED = {Comment: "comment", Keyword: "keyword", Name.Tag: "keyword", String: "string", Number: "number"}

_LITERAL = re.compile(
    r"(?<!\S)\\\*(?P<escaped>\w(?:[\w ]*\w)?)\\\*(?!\.?\w)"  # \*words\* is the only place where backslashes are dropped
    r"|\\[!-/:-@\[-`{-~]"  # \( and \\ are LaTeX, and \* and \_ are parts of a path or a pattern
    r"|_+"  # __init__
    r"|!\["  # an image
)
# Stars make emphasis only where prose has them. These match the text around a run of stars, with the run in the middle.
_OPENS_EMPHASIS = re.compile(
    r"[\s~]\*[^*./\\,;=?)\]}]"  # after a space, but not *.py
    r"|[\s~]\*{2,}[^*/\\,;)\]}]"  # **.env** is bold, but not **/*.py
    r"""|[(\["'“‘«—–]\*+[\w`\[]"""  # after an opening bracket or quote, but not COUNT(*) or "*"
    r"|[:;,/-]\*{2,}[^\W_]"  # **this**/**that**
)
_CLOSES_EMPHASIS = re.compile(
    r"[^/\\(\[{]\*(?![\w*(/\\]|\.\w)"  # not src/*, b*(c+d) or test*.py
    r"|[^/\\(\[{]\*{2,}(?![^\W_]|\*)"
)
_STARS_AS_TEXT = re.compile(r"\* +\*(?! +\*$)[ /]")  # a crontab's line is no list, and only three stars make a rule
_ADDRESS = re.compile(r"""(https?://(?:[\w~:/?#@!$&*+,;=%.-]|\([\w.-]*\))*(?:[\w/=#-]|\([\w.-]*\)))""", re.ASCII)
_ELSEWHERE = 'target="_blank" rel="noopener noreferrer"'

Tokens = Sequence[Token]
BlockRule = Callable[[StateBlock, int, int, bool], bool]


def as_html(text: str, colours: bool = True) -> str:
    """`colours` highlights code, which takes too long to repeat for every token of an answer."""
    tokens = _PARSER.parse(text)
    if any(token.level >= MOST_NESTING - 1 for token in tokens):
        return _code(text, "", False)
    return _PARSER.renderer.render(tokens, _PARSER.options, {"colours": colours, "heading": 1})


class _Parser(MarkdownIt):
    """CommonMark with tables, whose links lead only to the web or to mail."""

    def __init__(self) -> None:
        super().__init__("js-default", {"maxNesting": MOST_NESTING}, renderer_cls=_Renderer)
        self.disable(["entity", "escape", "image", "newline", "reference"])
        self.inline.ruler.after("text", "literal", _literal)
        self.block.ruler.at("table", _whole_table, {"alt": ["paragraph"]})
        self.inline.ruler.at("emphasis", _emphasis)
        self.block.ruler.at("hr", _unless_stars_are_text(rules_block.hr), {"alt": ["paragraph", "blockquote", "list"]})
        self.block.ruler.at(
            "list", _unless_stars_are_text(rules_block.list_block), {"alt": ["paragraph", "blockquote"]}
        )

    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))

    def normalizeLinkText(self, link: str) -> str:
        return link  # by default %41 and punycode are decoded, so that one address could pass for another


def _literal(state: StateInline, silent: bool) -> bool:
    """An inline rule that takes some markup as plain text, before another rule can interpret it."""
    if not (match := _LITERAL.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += f"*{match['escaped']}*" if match["escaped"] else match[0]
    state.pos = match.end()
    return True


def _emphasis(state: StateInline, silent: bool) -> bool:
    """The inline rule for a run of stars, which may open or close emphasis in fewer places than CommonMark allows."""
    start, first = state.pos, len(state.delimiters)
    if not rules_inline.emphasis.tokenize(state, silent):
        return False
    around = f"{state.src[start - 1] if start else ' '}{state.src[start : state.pos + 2]} "
    # Chinese and Japanese put no spaces between words, so their characters count as spaces here, as emoji do.
    around = "".join(" " if unicodedata.east_asian_width(each) in "WF" else each for each in around)
    # In (char*), a bracket opened after the last star, so this star cannot close what that star opened.
    last = {mark: state.src.rfind(mark, 0, start) for mark in "*()"}
    in_brackets = state.pos == start + 1 and last["("] > max(last["*"], last[")"])
    for delimiter in state.delimiters[first:]:
        delimiter.open &= bool(_OPENS_EMPHASIS.match(around))
        delimiter.close &= bool(_CLOSES_EMPHASIS.match(around)) and not in_brackets
    # A lone star that is text suggests that the one before it is text too, as in *test*.py.
    if state.pos == start + 1 and first and not (state.delimiters[-1].open or state.delimiters[-1].close):
        state.delimiters[first - 1].open &= state.delimiters[first - 1].length > 1
    return True


def _unless_stars_are_text(rule: BlockRule) -> BlockRule:
    def guarded(state: StateBlock, start: int, end: int, silent: bool) -> bool:
        line = state.src[state.bMarks[start] + state.tShift[start] : state.eMarks[start]].rstrip()
        return not _STARS_AS_TEXT.match(line) and rule(state, start, end, silent)

    return guarded


def _whole_table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """The block rule for tables. A table with more cells than its header would lose those, so it is shown as source."""
    first = len(state.tokens)
    found = rules_block.table(state, start, end, silent)
    if found and not silent:
        source = state.getLines(start, state.line, state.blkIndent, False)
        header, _, *rows = source.split("\n")
        cells = [token.content for token in state.tokens[first:]]
        if re.sub(r"[\s|\\]", "", "".join([header, *rows])) != re.sub(r"[\s|\\]", "", "".join(cells)):
            del state.tokens[first:]
            state.push("code_block", "code", 0).content = source
    return found


class _Renderer(RendererHTML):
    """Writes the tokens as HTML. markdown-it calls the method that is named after a token's type."""

    def renderInline(self, tokens: Tokens, options: Any, env: Any) -> str:
        return f'<span class="text">{super().renderInline(tokens, options, env)}</span>'  # app.css keeps its spaces

    def text(self, tokens: Tokens, at: int, options: Any, env: Any) -> str:
        if env.get("in_link"):
            return html.escape(tokens[at].content)
        parts = map(html.escape, _ADDRESS.split(tokens[at].content))
        return "".join(f'<a href="{part}" {_ELSEWHERE}>{part}</a>' if n % 2 else part for n, part in enumerate(parts))

    def link_open(self, tokens: Tokens, at: int, options: Any, env: Any) -> str:
        env["in_link"] = True
        address = html.escape(str(tokens[at].attrs["href"]))
        unnamed = tokens[at + 1].type == "link_close"
        return f"<a{self.renderAttrs(tokens[at])} {_ELSEWHERE}>{address if unnamed else ''}"

    def link_close(self, tokens: Tokens, at: int, options: Any, env: Any) -> str:
        env["in_link"] = False
        return "</a>"

    def heading_open(self, tokens: Tokens, at: int, options: Any, env: Any) -> str:
        """The class keeps the written level's look. The tag, for screen readers, starts at h2 and skips no level."""
        if not tokens[at + 1].content:  # so far, only its marks have arrived
            tokens[at + 2].tag = "p"
            return f"<p>{tokens[at].markup}"
        env["heading"] = min(int(tokens[at].tag[1]) + 1, env["heading"] + 1, 6)
        tokens[at + 2].tag = tag = f"h{env['heading']}"
        return f'<{tag} class="{tokens[at].tag}">'

    def list_item_open(self, tokens: Tokens, at: int, options: Any, env: Any) -> str:
        return f'<li value="{int(tokens[at].info)}">' if tokens[at].info else "<li>"

    def table_open(self, tokens: Tokens, at: int, options: Any, env: Any) -> str:
        return '<table tabindex="0">'  # a keyboard can then scroll it

    def th_open(self, tokens: Tokens, at: int, options: Any, env: Any) -> str:
        if not tokens[at + 1].content:  # an empty corner is no header
            tokens[at].tag = tokens[at + 2].tag = "td"
        return self.renderToken(tokens, at, options, env)

    def fence(self, tokens: Tokens, at: int, options: Any, env: Any) -> str:
        return _code(tokens[at].content.removesuffix("\n"), tokens[at].info.strip(), env["colours"])

    def code_block(self, tokens: Tokens, at: int, options: Any, env: Any) -> str:
        return self.fence(tokens, at, options, env)


def _code(code: str, info: str, colours: bool) -> str:
    """A block of code, with its fence's info string as a caption."""
    body = _highlighted(code, info.split()[0]) if info and colours else html.escape(code)
    caption = f'<div class="caption"><span>{html.escape(info)}</span><button class="copy">Copy</button></div>'
    return f'<div class="code">{caption}<pre tabindex="0"><code>{body}</code></pre></div>'


def _highlighted(code: str, language: str) -> str:
    try:
        pieces = list(get_lexer_by_name(language, stripnl=False, ensurenl=False).get_tokens(code))
    except ClassNotFound:
        pieces = []
    if "".join(text for _, text in pieces) != code:  # some lexers drop what they do not expect
        return html.escape(code)

    def span(kind: Any, text: str) -> str:
        name = next((name for family, name in COLOURED.items() if kind in family), None)
        return f'<span class="{name}">{html.escape(text)}</span>' if name else html.escape(text)

    return "".join(span(*piece) for piece in pieces)


_PARSER = _Parser()
