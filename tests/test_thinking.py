"""The server's ceiling on thinking, and the effort that a template gets."""

import json

import pytest

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.text.template import ChatTemplate
from . import tiny
from .scripted import script
from .served import HELLO, serving
from .test_answers import OPEN_A, tools
from .test_protocols import CHAT, MESSAGES, RESPONSES, prompt_of

CLAUDE_CODE = {"thinking": {"type": "adaptive", "display": "omitted"}, "output_config": {"effort": "high"}}
CONTINUED = {"continue_final_message": True}
ASKS_FOR_MORE = [
    (CHAT, {}),
    (CHAT, {"reasoning_effort": "max"}),
    (CHAT, {"reasoning": {"max_tokens": 999}}),
    (CHAT, {"enable_thinking": True, "thinking_budget": 999, "max_thinking": 999}),
    (CHAT, {"thinking": {"type": "enabled", "budget_tokens": 999}}),
    (CHAT, {"chat_template_kwargs": {"enable_thinking": True, "max_thinking": 999}}),
    (CHAT, {"messages": [*HELLO, {"role": "assistant", "reasoning_content": "So"}], **CONTINUED}),
    (CHAT, {"messages": [*HELLO, {"role": "assistant", "content": "<think>So"}], **CONTINUED}),
    (RESPONSES, {"reasoning": {"effort": "xhigh"}}),
    (MESSAGES, CLAUDE_CODE),
    (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 999}}),
    (MESSAGES, {"messages": [*HELLO, {"role": "assistant", "content": "<think>"}]}),
]


def written(served, path, fields, said="abcdefgh"):
    """The prompt's last tag and all after it."""
    script(served.model, said)
    status, reply = served.ask(path, ({"input": "Hello"} if path == RESPONSES else {"messages": HELLO}) | fields)
    assert status == 200, reply
    return served.model.tokenizer.decode(tiny.latest(served.model).tokens).rpartition("<assistant>")[2]


@pytest.mark.parametrize(("ceiling", "expected"), [(3, "<think>abc</think>efgh"), (0, "</think>abcdefgh")])
def test_no_request_raises_the_ceiling(laguna, ceiling, expected):
    with serving(laguna, {"max_thinking": ceiling, "thinking": True, "thinking_budget": 999}) as served:
        for path, fields in ASKS_FOR_MORE:
            is_begun = ceiling and "So" in json.dumps(fields)
            assert written(served, path, fields) == (expected.replace("abc", "Soabc") if is_begun else expected), fields


def test_a_request_may_think_less_and_a_call_does_not_pass_the_ceiling(laguna):
    with serving(laguna, {"max_thinking": 20}) as served:
        assert written(served, CHAT, {"thinking_budget": 1}) == "<think>a</think>cdefgh"
        assert written(served, CHAT, {"reasoning_effort": "none"}) == "</think>abcdefgh"
        assert written(served, MESSAGES, {}) == "</think>abcdefgh"
        assert written(served, CHAT, {"tools": tools()}, OPEN_A).startswith(f"<think>{OPEN_A[:20]}</think>")
        assert served.ask("/v1/completions", {"prompt": "Hello", "max_tokens": 1})[0] == 200
    with pytest.raises(LagunaError, match="max_thinking must be a whole number"), serving(laguna, {"max_thinking": -1}):
        pass


HIGH_OR_MAX = "Effort: {{ 'High' if reasoning_effort == 'high' else 'Max' }}. "  # as GLM-5.2's
THREE = """{% set effort = reasoning_effort | default('xhigh') %}
{{- raise_exception('No') if effort not in ('low', 'medium', 'xhigh') else effort }}"""


@pytest.mark.parametrize(
    ("source", "levels"),
    [
        (HIGH_OR_MAX, "high high high high high max max"),
        (THREE, "low low low medium xhigh xhigh xhigh"),
        ("{{ 'Be quick.' if reasoning_effort == 'low' }}", "low low low max max max max"),
        ("{{ reasoning_effort }}", "none minimal low medium high xhigh max"),
    ],
)
def test_a_template_gets_the_next_effort_up_that_it_knows(tmp_path, source, levels):
    efforts = ChatTemplate(tmp_path, {}, source + " {{ messages[0].content }}").conventions.efforts
    assert [efforts[each] for each in ("none", "minimal", "low", "medium", "high", "xhigh", "max")] == levels.split()


@pytest.mark.thorough
def test_the_effort_reaches_the_template_on_every_protocol(container, tmp_path):
    (template := tmp_path / "effort.jinja").write_text(HIGH_OR_MAX + tiny.TEMPLATE)
    with laguna_lab.load(container(), chat_template=template, profile=False) as model, serving(model) as served:
        for path, fields, expected in [
            (CHAT, {}, "Max"),
            (CHAT, {"reasoning_effort": "high"}, "High"),
            (CHAT, {"reasoning_effort": "max"}, "Max"),
            (CHAT, {"reasoning": {"effort": "low"}}, "High"),
            (CHAT, {"reasoning_effort": "high", "chat_template_kwargs": {"reasoning_effort": "max"}}, "Max"),
            (RESPONSES, {"reasoning": {"effort": "high"}}, "High"),
            (MESSAGES, CLAUDE_CODE, "High"),
        ]:
            written(served, path, fields)
            assert prompt_of(served).startswith(f"Effort: {expected}."), fields
