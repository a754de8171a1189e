"""Makes text safe to show. Nothing that a model or a user wrote becomes live HTML."""

import html
import re
from collections.abc import Sequence

_FENCED = re.compile(
    r"^(?P<indent> *)(?P<fence>`{3,}(?=[^`\n]*$)|~{3,}) *(?P<language>[\w+#-]*).*\n?"
    r"(?P<code>(?s:.*?))(?:^ *(?P=fence)[`~]* *$|\Z)",
    re.MULTILINE,
)
_LIVE = re.compile(r"<(?=[A-Za-z/!?])|!(?=\[)")  # how a tag begins, and how an image does
_SPAN_OR_LIVE = re.compile(rf"(?<!`)(`+)(?!`)([^\n]+?)(?<!`)\1(?!`)|{_LIVE.pattern}")


def as_markdown(text: str) -> str:
    """Markdown whose tags and images are shown as they were written.

    The browser's parser may disagree with ours on what is code. So each block is written anew in a form that leaves no
    doubt, and outside the blocks no tag is left at all.
    """
    text, parts, end = re.sub(r"\r\n?", "\n", text), [], 0
    for block in _FENCED.finditer(text):
        code = re.sub(rf"(?m)^ {{0,{len(block['indent'])}}}", "", block["code"]).removesuffix("\n")
        parts += [_prose(text[end : block.start()]), fenced(code, block["language"])]
        end = block.end()
    return "\n".join([*parts, _prose(text[end:])]).strip("\n")


def fenced(code: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{'' if 'mermaid' in language.lower() else language}\n{code}\n{fence}"  # Gradio would draw that one


def unfenced(text: str) -> str:
    match = re.fullmatch(r"(`{3,})verbatim\n(.*)\n\1", text, re.DOTALL)
    return match[2] if match else text


def literal(text: str) -> str:
    """With every mark that Markdown or HTML could obey spelled as an entity."""
    return re.sub(r"[!-/:-@\[-`{-~\n]", lambda match: f"&#{ord(match[0])};", text)


def table(rows: Sequence[Sequence[str]], header: Sequence[str] = ()) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>" if cells else ""

    return f"<table>{row(header, 'th')}{''.join(row(cells, 'td') for cells in rows)}</table>"


def problem(message: str) -> str:
    return f'<p class="problem" role="alert">{html.escape(message)}</p>'


def _prose(text: str) -> str:
    def defuse(match: re.Match[str]) -> str:
        if not match[1]:
            return literal(match[0])
        return f"<code>{literal(match[2])}</code>" if _LIVE.search(match[2]) else match[0]

    return re.sub(r"(?i)(```|~~~) *mermaid", r"\1", _SPAN_OR_LIVE.sub(defuse, text))
