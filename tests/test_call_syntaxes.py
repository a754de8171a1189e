"""Calls as one JSON object and in <function=NAME> tags: what is read, and what their grammars allow."""

import pytest

from laguna_lab.text.grammar import SchemaError
from laguna_lab.text.request import Chat, answer_grammar
from laguna_lab.text.tool_syntax import FUNCTION_TAGS, JSON_OBJECT, LAGUNA
from .served import HELLO
from .styles import function_call, json_call, parameter
from .test_chat import parsed
from .test_grammars import SCHEMA, function, grammar_of, tokenizer  # noqa: F401

READ = "<tool_call>\n<function=read>\n"
A, B = function_call("read", path="a"), function_call("read", path="b")
BOTH = [{"path": "a"}, {"path": "b"}]
TAGS = "</parameter> x\n</function>\n</tool_call> <parameter=path>"


@pytest.mark.parametrize(
    ("syntax", "said", "text", "calls"),
    [
        (JSON_OBJECT, f"So.\n{json_call('read', path='a')}\n{json_call('read', path='b')}", "So.", BOTH),
        (JSON_OBJECT, f"So.\n\n{json_call('read', path='</tool_call>')}", "So.\n", [{"path": "</tool_call>"}]),
        (JSON_OBJECT, json_call("read", count=1).removesuffix("}\n</tool_call>"), "", [{"count": 1}]),
        (FUNCTION_TAGS, f"So.\n\n{A}\n{B}\n", "So.", BOTH),
        (FUNCTION_TAGS, function_call("read"), "", [{}]),
        (FUNCTION_TAGS, json_call("read", path="a"), "", BOTH[:1]),
        # One line break on each side is markup, and the schema gives the type.
        (FUNCTION_TAGS, function_call("read", path="\n a\n", note=""), "", [{"path": "\n a\n", "note": ""}]),
        (FUNCTION_TAGS, function_call("read", path=5, count=5, size=2), "", [{"path": "5", "count": 5, "size": 2}]),
        (FUNCTION_TAGS, function_call("read", options='{"a": [true]}'), "", [{"options": {"a": [True]}}]),
        (
            FUNCTION_TAGS,
            function_call("read", path=None, note=None, size=True, new=False, newer="true"),
            "",
            [{"path": "None", "note": None, "size": "True", "new": False, "newer": True}],
        ),
        (FUNCTION_TAGS, function_call("read", path=TAGS), "", [{"path": TAGS}]),
        # Line breaks or closing tags are missing.
        (FUNCTION_TAGS, (A + B).replace("\n", ""), "", BOTH),
        *((FUNCTION_TAGS, f"{A}\n{B}".replace(tag, ""), "", BOTH) for tag in ("</parameter>\n", "</function>\n")),
        (FUNCTION_TAGS, f"{A}\n{B}".replace("\n</tool_call>", ""), "", BOTH),
        (FUNCTION_TAGS, f"{A}\n{B}".replace("</parameter>\n</function>\n", ""), "", BOTH),
        (FUNCTION_TAGS, f"{READ}<parameter=path>\na\n{parameter('count', 1)}", "", [{"path": "a", "count": 1}]),
        (LAGUNA, "<tool_call>read<arg_key>path<arg_value>a</tool_call>", "", BOTH[:1]),
    ],
)
def test_calls_are_found_however_the_stream_is_cut(syntax, said, text, calls):
    assert parsed(syntax, said) == (text, [("read", arguments) for arguments in calls])


@pytest.mark.parametrize("syntax", [JSON_OBJECT, FUNCTION_TAGS])
@pytest.mark.parametrize(
    "said",
    [
        "A line.\n\n",
        "Write\n\n<tool_call> or <function=read>",
        function_call("delete"),
        function_call("read_some"),
        f"So.\n\n{json_call('delete')}",
        f"{READ}the file</function>",
        f"{READ}<parameter=path>\n/ho",
        f"{READ}{parameter('count', 1)}<parameter=pa",
    ],
)
def test_what_is_not_clearly_a_call_stays_text(syntax, said):
    assert parsed(syntax, said) == (said, [])


def test_a_call_that_was_cut_off_stays_text():
    said = READ + parameter("count", 1)
    assert parsed(FUNCTION_TAGS, said, model_stopped=False) == (said, [])


def in_order(arguments):
    """In JSON, llguidance wants the keys in the order of the schema."""
    return {key: arguments[key] for key in [*SCHEMA["properties"], "other"] if key in arguments}


@pytest.mark.parametrize(("syntax", "call"), [(JSON_OBJECT, json_call), (FUNCTION_TAGS, function_call)])
def test_what_the_grammars_allow(tokenizer, syntax, call):  # noqa: F811
    tools, least = [function(SCHEMA), function({}, "free")], {"code": "ab/1", "choice": 2, "list": []}
    strict = grammar_of(Chat(HELLO, tools, strict=["f"]), syntax, tokenizer)
    required = grammar_of(Chat(HELLO, tools, required=["f"]), syntax, tokenizer)
    for fitting in ({}, {"text": '\na <b>"\n'}, {"maybe": None}, {"maybe": 70}, {"flag": True}):
        good = call("f", **in_order(least | fitting))
        assert strict.allows(f"So.\n\n{good}\n{call('free', any='thing')}"), good
        assert required.allows(f"{good}\n{good}")
        assert not required.allows(f"So.{good}")
        assert not required.allows(good.removesuffix("\n</tool_call>"))
    assert strict.allows("No call.")
    for wrong in ({"maybe": 100}, {"choice": 3}, {"flag": "yes"}, {"other": 1}):
        assert not strict.allows(call("f", **in_order(least | wrong)))
    assert not strict.allows(call("f", code="ab/1"))


def test_a_string_in_function_tags_cannot_look_like_a_tag_or_another_type(tokenizer):  # noqa: F811
    parameters = {"properties": {"v": {"type": ["string", "null"]}}}
    grammar = grammar_of(Chat(HELLO, [function(parameters)], strict=["f"]), FUNCTION_TAGS, tokenizer)
    values = {"null": True, "None": True, "Nonesuch": True, " None": False, "a</function>": False}
    assert {value: grammar.allows(function_call("f", v=value)) for value in values} == values
    with pytest.raises(SchemaError, match="no < or > in their names"):
        answer_grammar(Chat(HELLO, [function({"properties": {"a>b": {}}})], strict=["f"]), FUNCTION_TAGS)
