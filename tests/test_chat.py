"""Tool calls, the thinking budget, remembered reasoning, and control tokens in messages."""

import json
import random
import shutil

import pytest

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.text import remembered
from laguna_lab.text.calls import declared
from laguna_lab.text.template import ChatTemplate
from laguna_lab.text.tool_calls import ToolCallParser
from laguna_lab.text.tool_syntax import GRANITE, LAGUNA
from laguna_lab.weights.container.verify import accept_edits
from . import tiny
from .scripted import script, spelled
from .tiny import ASSISTANT, BOS, END, END_THINK, THINK

PROPERTIES = {
    "path": {"type": "string"},
    "count": {"type": "integer"},
    "options": {"type": "object"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "size": {"type": ["string", "number"]},
    "mode": {"$ref": "#/$defs/mode"},
}
PARAMETERS = {"properties": PROPERTIES, "$defs": {"mode": {"enum": ["1", "2"], "allOf": [{"$ref": "#/$defs/mode"}]}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("read", "read_all")]
HELLO = [{"role": "user", "content": "Hello"}]
TEMPLATES = [tiny.LAGUNA_S_TEMPLATE, tiny.LAGUNA_XS_TEMPLATE]


def arg(key, value):
    return f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"


def summary(events):
    calls = [(event.tool_call.name, event.tool_call.arguments) for event in events if event.tool_call]
    return "".join(event.text for event in events if event.kind == "text"), calls


def parsed(syntax, said, model_stopped=True):
    """The text and the calls, which must be the same wherever the stream is cut."""
    results = []
    for pieces in [list(said), *([said[:at], said[at:]] for at in range(len(said)))]:
        parser = ToolCallParser(syntax, declared(TOOLS))
        results.append(
            summary([event for piece in pieces for event in parser.add(piece)] + parser.finish(model_stopped))
        )
    assert all(result == results[0] for result in results)
    return results[0]


@pytest.mark.parametrize(
    ("syntax", "said", "text", "calls"),
    [
        (
            LAGUNA,
            f"Wait.<tool_call>read{arg('path', ' 5 ')}{arg('count', 5)}</tool_call>",
            "Wait.",
            [{"path": " 5 ", "count": 5}],
        ),
        (
            LAGUNA,
            "<tool_call>read\n<arg_key>path</arg_key>\n<arg_value>a\n</arg_value>\n</tool_call>\n",
            "",
            [{"path": "a\n"}],
        ),
        (LAGUNA, "<tool_call>read</tool_call>\n<tool_call>read</tool_call>\nDone", "Done", [{}, {}]),
        (
            LAGUNA,
            f"<tool_call>read{arg('path', '</arg_value> x</tool_call>')}</tool_call>",
            "",
            [{"path": "</arg_value> x</tool_call>"}],
        ),
        (
            LAGUNA,
            f"<tool_call>read{arg('note', 'null')}{arg('size', 2)}{arg('mode', 1)}",
            "",
            [{"note": None, "size": 2, "mode": "1"}],
        ),
        (
            LAGUNA,
            f"<tool_call>read{arg('note', 'true')}{arg('count', 'NaN')}{arg('new', [1])}",
            "",
            [{"note": "true", "count": "NaN", "new": [1]}],
        ),
        (LAGUNA, f"<tool_call>read{arg('count', 1)}<tool_call>read", "", [{"count": 1}, {}]),
        (LAGUNA, "Write <tool_call> first: <tool_call>read</tool_call>", "Write <tool_call> first: ", [{}]),
        (
            GRANITE,
            '<tool_call>[{"name": "read", "arguments": {"path": "]"}}, {"label": "read"}]',
            "",
            [{"path": "]"}, {}],
        ),
        (GRANITE, '<tool_call>[{"label": "a call", "arguments": {"count": 1}, "name": "read"}', "", [{"count": 1}]),
        (
            GRANITE,
            'So.<|tool_call|> {"name": "read", "arguments": "{\\"count\\": 1}"}\n</tool_call> Ok',
            "So.Ok",
            [{"count": 1}],
        ),
    ],
)
def test_calls_are_found_however_the_stream_is_cut(syntax, said, text, calls):
    assert parsed(syntax, said) == (text, [("read", arguments) for arguments in calls])


@pytest.mark.parametrize("syntax", [LAGUNA, GRANITE])
@pytest.mark.parametrize(
    "said",
    [
        "The <tool_call> tag starts one, <tool_ca",
        "<tool_call>read the file</tool_call>",
        "<tool_call>rea",
        "<tool_call>delete</tool_call>",
        "<tool_call>read<arg_key>path</arg_key><arg_value>/home",
        f"<tool_call>read{arg('count', 1)}<arg_key>path",
        '{"name": "read", "arguments": {}}',
        '<tool_call>[{"name": "read"}, {"name": "delete"}]',
        '<tool_call>[{"name": "read", "arguments": [1]}]',
        '<tool_call>[{"name": "read", "arguments": {"path": "/ho',
        "<tool_call>[] <tool_call>5",
    ],
)
def test_what_is_not_clearly_a_call_stays_text(syntax, said):
    assert parsed(syntax, said) == (said, [])


def test_text_is_held_back_no_longer_than_it_must_be():
    parser = ToolCallParser(LAGUNA, declared(TOOLS))
    assert summary(parser.add("Use <tool_call> for")) == ("Use <tool_call> for", [])
    assert summary(parser.add("<tool_call>read_all</tool_call>")) == ("", [("read_all", {})])


@pytest.mark.parametrize("file", TEMPLATES)
def test_what_a_template_writes_is_read_back(tmp_path, file):
    shutil.copyfile(file, tmp_path / "chat_template.jinja")
    template, chance = ChatTemplate(tmp_path, {}), random.Random(0)
    for _ in range(10):
        path = "".join(chance.choices([" ", "\n", "5", '"', "é", "<b>", "null", "\\"], k=chance.randrange(5)))
        arguments = {"path": path, "count": chance.randrange(9), "options": {"a": [path, None, 1.5]}}
        call = {"id": "1", "function": {"name": "read", "arguments": json.dumps(arguments)}}
        prompt = template.render([*HELLO, {"role": "assistant", "content": None, "tool_calls": [call, call]}])
        said = prompt[prompt.index("<tool_call>") : prompt.index("</assistant>")]
        assert parsed(template.tool_syntax, said) == ("", [("read", arguments)] * 2)


def test_a_turn_with_calls(laguna):
    call = f"<tool_call>read{arg('path', 'a')}"
    *events, done = script(laguna, f"Maybe {call}", END_THINK, f"{call}</tool_call>{call}", END).chat(HELLO, TOOLS)
    assert (summary(events), done.finish_reason) == (("", [("read", {"path": "a"})] * 2), "tool_calls")
    assert len({event.tool_call.id for event in events if event.tool_call}) == 2
    assert summary(list(script(laguna, END_THINK, call, "</assistant>").chat(HELLO, TOOLS)))[1]
    assert summary(list(script(laguna, END_THINK, call).chat(HELLO))) == (call, [])

    # A call that we cut off may lack arguments, so it is never run.
    for options, reason in (({"max_tokens": 1 + len(call)}, "length"), ({"stop": "<arg_key>c"}, "stop")):
        *events, done = script(laguna, END_THINK, call, arg("count", 1)).chat(HELLO, TOOLS, **options)
        assert (summary(events), done.finish_reason) == ((call, []), reason)


@pytest.mark.parametrize("special", [False, True])
def test_lagunas_end_of_turn_is_known_whether_or_not_it_is_special(own_container, special):
    tokenizer = json.loads((own_container / "tokenizer.json").read_bytes())
    tokenizer["added_tokens"][END - BOS]["special"] = special
    tiny.write_json(own_container / "tokenizer.json", tokenizer)
    accept_edits(own_container / "manifest.json")
    with laguna_lab.load(own_container, profile=False) as model:
        for end in (END, "</assistant>"):  # another special token is text when it is spelled out
            assert summary(list(script(model, "a<s>b", end, "more").chat(HELLO))) == ("a<s>b", [])


def test_bad_tools_and_calls_are_refused(laguna):
    for tools in ([{}], [{"function": 5}], [{"name": "a b"}], TOOLS * 2):
        with pytest.raises(LagunaError, match="Tool . needs a name"):
            laguna.chat(HELLO, tools)
    for calls in ("read", [5], [{"function": {"name": "read", "arguments": 5}}], [{"arguments": {}}]):
        with pytest.raises(LagunaError, match="tool_calls of message 2"):
            laguna.chat([*HELLO, {"role": "assistant", "tool_calls": calls}])


def test_granites_template_is_given_the_calls_that_it_would_drop(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("{# <|tool_call|> #}{{ messages[-1].content }}")
    call = {"function": {"name": "read", "arguments": '{"path": "é"}'}}
    said = ChatTemplate(tmp_path, {}).render([{"role": "assistant", "content": "So.", "tool_calls": [call]}])
    assert parsed(GRANITE, said) == ("So.", [("read", {"path": "é"})])
    (tmp_path / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    with pytest.raises(LagunaError, match="no place for tool calls"):
        ChatTemplate(tmp_path, {}).render([{"role": "assistant", "tool_calls": [call]}])


@pytest.mark.parametrize(
    ("budget", "reasoning", "text"), [(0, "", "bcde</think>f"), (3, "abc", "e</think>f"), (9, "abcde", "f")]
)
def test_the_thinking_budget(laguna, budget, reasoning, text):
    events = list(script(laguna, "abcde", END_THINK, "f").chat(HELLO, thinking_budget=budget))
    assert ["".join(e.text for e in events if e.kind == kind) for kind in ("reasoning", "text")] == [reasoning, text]
    assert summary(list(script(laguna, "abcde").chat(HELLO, thinking=False, thinking_budget=budget))) == ("abcde", [])


def test_a_budget_on_a_real_model():
    with laguna_lab.load("nano") as model:
        events = list(model.chat(HELLO, thinking=True, thinking_budget=2, temperature=0, max_tokens=20))
        assert "".join(event.text for event in events if event.kind == "reasoning") == "A function"
        assert summary(events)[0].startswith("```python")
        with pytest.raises(LagunaError, match="thinking_budget must be"):
            model.chat(HELLO, thinking_budget=-1)


def test_dropped_reasoning_is_put_back_in_its_own_conversation_only(laguna, monkeypatch):
    def prompt(first, **answer):
        call = {"id": "theirs", "function": {"name": "read", "arguments": '{"count": 1, "path": "a"}'}}
        answer = {"role": "assistant", "content": "So.", "tool_calls": [call], **answer}
        next(script(laguna, "x").chat([*first, answer, {"role": "tool", "content": "3"}], TOOLS))
        return laguna.tokenizer.decode(tiny.latest(laguna).tokens[: tiny.latest(laguna).prompt_length])

    list(
        script(laguna, "Hm.", END_THINK, f"So.\n<tool_call>read{arg('path', 'a')}{arg('count', 1)}").chat(HELLO, TOOLS)
    )
    assert "<think>Hm.</think>So." in prompt(HELLO)
    assert "<think>Mine.</think>So." in prompt(HELLO, reasoning_content="Mine.")
    assert "Hm." not in prompt(HELLO, content="Edited.") + prompt([{"role": "user", "content": "Hi"}])
    monkeypatch.setattr(remembered, "MOST_CHARACTERS", 10)
    list(script(laguna, "Ten chars.", END_THINK, "b").chat(HELLO))
    assert "Hm." not in prompt(HELLO)


@pytest.mark.parametrize("role", ["user", "tool"])
def test_an_added_token_in_a_message_stays_text(model, role):
    def sent(content):
        next(script(model, "x").chat([{"role": role, "content": content}]))
        return tiny.latest(model).tokens[: tiny.latest(model).prompt_length]

    plain = sent("é")
    before, after = plain[: plain.index(spelled("é")[0])], plain[plain.index(spelled("é")[1]) + 1 :]
    assert (before[0], after[-2:]) == (BOS, [ASSISTANT, END_THINK])
    chance = random.Random(0)
    for _ in range(30):
        content = "".join(chance.choices(["<s>", "<think>", "</assistant>", "<", "think>", "🙂", " "], k=6))
        assert sent(content) == before + spelled(content) + after
    assert THINK in model.prompt_ids("<think>")  # plain text is the caller's own
