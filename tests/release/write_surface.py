"""Writes surface.json: those facts of surface.py that the installed release's user docs show.

python -m tests.release.write_surface DOCS FILE
"""

import json
import os
import re
import sys
import tempfile
from pathlib import Path

from . import surface

# A subject's docs are the paragraphs and table rows that name it, and the sections under these headings.
HEADINGS = {
    r"laguna_lab\.convert|laguna-lab (pull|plan)": ["convert"],
    r"laguna_lab\.load|laguna-lab (app|serve|run|chat|bench|trace|ab|eval)": ["load"],
    r"laguna-lab (serve|run|chat)": ["Generation options"],
    r"laguna-lab serve": ["The server"],
    r"laguna-lab app": ["The app"],
    r"laguna-lab eval.*": ["eval"],
    r"laguna-lab bench --json": ["bench"],
    r"laguna-lab (show|pull) --json": ["show"],
    r"laguna-lab plan --json": ["Before you download", "The memory plan", "Where the experts are"],
    r"laguna_lab\.lab\.ab|laguna-lab ab.*": ["Live comparisons"],
    r"laguna_lab\.lab\.(simulate|sweep)": ["Simulating"],
    r"lab\.(simulate|sweep)\(\)|laguna-lab simulate --json": ["Simulating", "Policies"],
    r"lab\.(token_losses|logit_lens)\(\)": ["Tokens and quality"],
    r"lab\.activations\(\)": ["Probes"],
    r"laguna-export": ["Hot experts"],
    r"laguna_export\.check\(\)|laguna-export --check --json": ["From Python"],
    r"GET /profile": ["stats"],
    r"GET /metrics": ["Watching it"],
}
# surface.py lists the documented members of these by hand. The routes under /v1 follow OpenAI's and Anthropic's docs.
WHOLLY_SHOWN = r"model.*|token|event.*|a .*|\w+ /v1/.*"
# Keys that the docs do not show, though the same word stands there with another meaning.
COINCIDENCES = r"laguna-lab (plan --json has (kv|chunk)|ab --json has (rounds|.*(runs\.|slots|threads|route_bias))).*"


def paragraphs(docs):
    """Each paragraph, table row and line of code in the user docs, with the heading above it."""

    def as_spans(block):
        return "".join(f"`{line}`\n\n" for line in block[1].splitlines() if line)

    for page in sorted(set(docs.glob("*.md")) - {docs / "architecture.md"}):
        heading, whole = "", re.sub(r"```\w*\n(.*?)```", as_spans, page.read_text("utf-8"), flags=re.S)
        for text in re.split(r"\n\n+|\n(?=\|)", whole):
            heading = text.lstrip("# ") if text.startswith("#") else heading
            yield heading, text


def docs_of(subject, manual):
    headings = [each for pattern in HEADINGS if re.fullmatch(pattern, subject) for each in HEADINGS[pattern]]
    name = subject.removesuffix(" --json").removesuffix("()")
    last = re.split(r"[ .]", name)[-1]
    if name.startswith("laguna-"):
        mention = f"`{name} " + f"|`{last}[ `]" * (name == subject)
    else:
        mention = f"{last}`" if "/" in name else rf"[.`]{last}\("
    return [text for heading, text in manual if heading in headings or re.search(mention, text)]


def word(name):
    """A pattern for a name. The docs may show a flag as the keyword that it stands for."""
    keyword = name.removeprefix("--no-").removeprefix("--").replace("-", "_") if name.startswith("--") else name
    return rf"(?<![\w-])({re.escape(name)}|{re.escape(keyword)})(?![\w-]|\.\d)"


def is_shown(fact, docs):
    """Whether the docs have each of the fact's names as code. A default value must stand beside its name."""
    if re.fullmatch(WHOLLY_SHOWN, fact.subject):
        return True
    names = [word(name.removeprefix("layers.1.")) for name in fact.names]
    if "default" in fact.text:  # as in `a=1`, in `a` (1), or in a table's second column
        beside = rf'{names[0]}(="?|` \(){names[1]}|^\|[^|]*{names[0]}[^|]*\|[^|]*{names[1]}'
        return any(re.search(beside, text) for text in docs)
    code = " ".join(span for text in docs for span in re.findall("`(.*?)`", text, re.S))
    is_coincidence = re.match(COINCIDENCES, f"{fact.subject} {fact.text}")
    return not is_coincidence and all(name == word("*") or re.search(name, code) for name in names)


def shown(facts, manual):
    """The texts of the documented facts, by subject. A fact that a longer one implies is left out."""
    found = {}
    for subject in dict.fromkeys(fact.subject for fact in facts):
        docs = docs_of(subject, manual)
        texts = dict.fromkeys(fact.text for fact in facts if fact.subject == subject and is_shown(fact, docs))
        found[subject] = [a for a in texts if not any(b.startswith((f"{a} as ", f"{a}.")) for b in texts)]
    return found


if __name__ == "__main__":
    manual, sections = list(paragraphs(Path(sys.argv[1]))), {}
    for section in (*surface.QUICK, surface.measurements):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["LAGUNA_LAB_MODELS"] = f"{folder}/models"
            sections[section.__name__] = shown(list(section(Path(folder))), manual)
    with open(sys.argv[2], "x", encoding="utf-8") as file:
        print(json.dumps(sections, indent=1), file=file)
