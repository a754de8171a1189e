"""Strict tools and schemas: whatever a model says under a grammar parses, and fits."""

import contextlib
import json
import logging
import re

import jsonschema
import numpy as np
import pytest

import laguna_lab
from laguna_lab.engine.constraints import Constraints, Grammar
from laguna_lab.text.answer import AnswerParser
from laguna_lab.text.grammar import FORMATS, Schema, SchemaError
from laguna_lab.text.request import Chat, answer_grammar, unenforced_keywords
from laguna_lab.text.streaming import Detokenizer
from laguna_lab.text.tokenizer import Tokenizer
from laguna_lab.text.tool_syntax import FUNCTION_TAGS, GRANITE, JSON_OBJECT, LAGUNA
from . import tiny
from .marks import thorough
from .scripted import script
from .served import HELLO, until
from .test_answers import READ, READ_A, ask, tools
from .test_chat import arg
from .tiny import END, END_THINK

SMALL = {"type": "integer", "minimum": 3, "maximum": 70}
PROPERTIES = {
    "text": {"type": "string"},
    "short": {"type": "string", "minLength": 2, "maxLength": 4},
    "code": {"type": "string", "pattern": "^[a-c]{2}/[0-9]$"},
    "has": {"type": "string", "pattern": "[a-m]", "format": "path"},
    "day": {"type": "string", "format": "date-time"},
    "id": {"type": "string", "format": "uuid"},
    "choice": {"enum": ["1", "grün", 2, None]},
    "maybe": {"anyOf": [{"type": "string", "maxLength": 1}, SMALL, {"type": "null"}]},
    "flag": {"type": "boolean"},
    "same": {"$ref": "#/properties/short"},
    "list": {"type": "array", "items": {"$ref": "#/$defs/item"}, "maxItems": 2},
}
ITEM = {"type": "object", "properties": {"n": SMALL, "s": {"type": "string"}}, "additionalProperties": False}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["code", "list", "choice"]}
SCHEMA |= {"additionalProperties": False, "$defs": {"item": ITEM}}


def function(parameters, name="f", **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


@pytest.fixture(params=["plain", "tags are tokens"])
def tokenizer(request, tmp_path):
    saved = tiny.byte_tokenizer()
    if request.param != "plain":
        saved.add_tokens([*LAGUNA.markers, *LAGUNA.tags])
    saved.save(str(tmp_path / "tokenizer.json"))
    return Tokenizer(tmp_path / "tokenizer.json")


def grammar_of(chat, syntax, tokenizer):
    size = len(tokenizer.token_bytes)
    return Grammar(answer_grammar(chat, syntax), tokenizer, size, frozenset([END]), syntax.markers + syntax.tags)


@pytest.mark.parametrize("syntax", [LAGUNA, *thorough([GRANITE, JSON_OBJECT, FUNCTION_TAGS])])
def test_random_tokens_under_the_grammar_make_valid_calls(syntax, tokenizer):
    chat, chance, seen = Chat(HELLO, [function(SCHEMA)], required=["f"], strict=["f"]), np.random.default_rng(0), set()

    def sample(allowed):
        return END if END in allowed and chance.random() < 0.3 else int(chance.choice(allowed))

    for _ in range(25):
        parser, text = AnswerParser(chat, syntax, "answer"), Detokenizer(tokenizer, [])
        constraints = Constraints(parser, frozenset([END]), [], grammar=grammar_of(chat, syntax, tokenizer))
        events = [
            event
            for token in iter(lambda c=constraints: c.choose(sample), END)
            for event in parser.add(text.add(token))
        ]
        calls = [event.tool_call.arguments for event in events + parser.finish(True) if event.tool_call]
        assert calls
        assert not "".join(event.text for event in events).strip()
        for arguments in calls:
            jsonschema.validate(arguments, SCHEMA)
            seen |= set(arguments)
    assert seen == set(PROPERTIES)


def test_what_lagunas_grammar_allows(tokenizer):
    def allows(*arguments, before="So. "):
        return grammar.allows(f"{before}<tool_call>f{''.join(arguments)}</tool_call>")

    chat = Chat(HELLO, [function(SCHEMA), function({}, "free")], strict=["f"])
    grammar, least = (
        grammar_of(chat, LAGUNA, tokenizer),
        [arg("list", "[]"), arg("choice", "grün"), arg("code", "ab/1")],
    )
    assert allows(*least)
    assert allows(arg("text", 'a <b>\n"c\\'), *reversed(least), arg("maybe", "null"))
    assert allows(*(f"\n{each}" for each in least), "\n")
    assert grammar.allows("No call.")
    assert grammar.allows(f"<tool_call>free{arg('any', 'thing')}</tool_call>")
    assert not allows(*least[1:])
    assert not allows(*least, least[0])
    for wrong in (arg("maybe", 1), arg("short", "a"), arg("has", "xyz"), arg("flag", "True"), arg("other", 1)):
        assert not allows(*least, wrong)


@pytest.mark.parametrize(
    ("parameters", "fits", "does_not"),
    [
        (None, "", arg("v", 1)),
        ({"type": "object", "properties": {}}, "", arg("v", 1)),
        ({"type": "object"}, arg("v", 1), "v"),
        ({"properties": {"v": {"type": ["string", "null"], "enum": ["a"]}}}, arg("v", "a"), arg("v", "null")),
        ({"properties": {"v": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}, arg("v", ""), arg("v", "<arg_key>")),
        ({"properties": {"v": {"type": ["string", "null"]}}}, arg("v", "null"), arg("v", " null")),
        ({"properties": {"v": {"type": ["string", "boolean"]}}}, arg("v", "truely"), arg("w", "")),
        ({"properties": {"v": {"type": ["string", "number"], "maximum": 2}}}, arg("v", -1.5), arg("v", 3)),
        ({"properties": {"v": {"type": ["string", "array"], "maxItems": 1}}}, arg("v", '["a"]'), arg("v", [1, 2])),
        ({"properties": {"v": {"description": "Anything"}}, "required": ["v"]}, arg("v", '{"a": [1]}'), ""),
        (
            {"$ref": "#/$defs/a", "$defs": {"a": {"type": "object", "properties": {"v": {"$ref": "#/$defs/a"}}}}},
            arg("v", '{"v": {}}'),
            arg("v", '{"v": 1}'),
        ),
    ],
)
def test_the_shapes_that_parameters_have(tokenizer, parameters, fits, does_not):
    grammar = grammar_of(Chat(HELLO, [function(parameters)], strict=["f"]), LAGUNA, tokenizer)
    assert [grammar.allows(f"<tool_call>f{each}</tool_call>") for each in (fits, does_not)] == [True, False]


def test_each_format_takes_its_own_values_only(tokenizer):
    values = {"date": "2026-02-28", "time": "23:59:01.5+01:00", "date-time": "2026-12-31T00:00:00Z"}
    values |= {"duration": "P1DT2H", "email": "a.b@example.org", "hostname": "example.org", "ipv4": "10.0.109.255"}
    values |= {
        "ipv6": "fe80::1:2",
        "uri": "https://example.org/a?b=%20",
        "uuid": "0" * 8 + "-abcd" * 3 + "-" + "1" * 12,
    }
    assert set(values) == set(FORMATS)
    parameters = {"properties": {name: {"type": "string", "format": name} for name in values}}
    grammar = grammar_of(Chat(HELLO, [function(parameters)], strict=["f"]), LAGUNA, tokenizer)
    for name, value in values.items():
        tries = (f"<tool_call>f{arg(name, each)}</tool_call>" for each in (value, "not one"))
        assert list(map(grammar.allows, tries)) == [True, False], name


@pytest.mark.parametrize("fast", [False, True])
def test_fast_mode_keeps_a_call_whole_and_leaves_text_and_arguments_free(container, tokenizer, fast):
    with laguna_lab.load(container(), fast=fast, profile=False) as model:
        chat = model.turn(Chat(HELLO, [function(SCHEMA)])).chat
    assert (answer_grammar(chat, GRANITE) is not None) == fast
    if fast:
        calls = '[{"name": "f", "arguments": {"other": 1}}]', '[{"arguments": {"other": 1}}]'
        answers = ["No call is needed.", *(f"<tool_call>{call}" for call in calls)]
        assert list(map(grammar_of(chat, GRANITE, tokenizer).allows, answers)) == [True, True, False]


def test_even_nano_makes_a_valid_call(served_nano):
    parameters = {"type": "object", "properties": {"path": {"type": "string"}, "n": SMALL}, "required": ["path", "n"]}
    named = {"type": "function", "function": {"name": "read"}}
    for seed, (tool_choice, strict) in enumerate([("required", True), ("required", False), (named, False)]):
        options = {"tools": [function(parameters, "read", strict=strict)], "tool_choice": tool_choice, "seed": seed}
        (choice,) = served_nano.chat(max_tokens=800, **options).choices
        assert choice.finish_reason == "tool_calls", choice.message.content
        jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), parameters)


def test_tools_with_a_format_give_a_call_or_that_format(served_laguna):
    wanted = {"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes"]}}}}
    assert ask(served_laguna, [END_THINK, READ], **wanted) == ("", "", [READ_A], "tool_calls")
    assert ask(served_laguna, [END_THINK, '"no way'], **wanted) == ("", '"yes"', [], "stop")
    assert ask(served_laguna, [END_THINK, "Just text."], tools=tools(True)) == ("", "Just text.", [], "stop")


@pytest.mark.parametrize(
    ("schema", "value", "keyword"),
    [
        ({"type": "string", "format": "path"}, "a/b", None),
        ({"type": "object", "propertyNames": {"type": "string"}, "properties": {"format": SMALL}}, {"format": 5}, None),
        ({"type": "array", "items": SMALL, "uniqueItems": True}, [5], "uniqueItems"),
        ({"type": "object", "propertyNames": {"maxLength": 1}}, {"a": 1}, "propertyNames"),
        ({"type": "string", "pattern": "^(?!x)"}, "a", "pattern"),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_under_strict(served_laguna, schema, value, keyword):
    whole = {"type": "object", "properties": {"v": schema}, "required": ["v"]}
    call = f"<tool_call>f{arg('v', value if isinstance(value, str) else json.dumps(value))}</tool_call>"
    for strict in (False, True):
        as_format = {"response_format": {"type": "json_schema", "json_schema": {"schema": whole, "strict": strict}}}
        as_tool = {"tools": [function(whole, strict=strict)], "tool_choice": "required"}
        for options, said in ((as_format, json.dumps({"v": value})), (as_tool, call)):
            script(served_laguna.model, END_THINK, said)
            status, body = served_laguna.ask("/v1/chat/completions", {"messages": HELLO, **options})
            if strict and keyword:
                assert (status, keyword in body["error"]["message"]) == (400, True), body
                continue
            message = body["choices"][0]["message"]
            assert json.loads(message["content"] or message["tool_calls"][0]["function"]["arguments"]) == {"v": value}


@pytest.mark.parametrize(
    ("pattern", "allowed", "refused", "exact"),
    [
        (r"^(?=.*1)\d{3}$", ["213"], ["frpg", "222", "1"], True),
        (r"^(?=.*\d)(?=.*[a-z(])(?=.{2,3}$)\w+$", ["a1", "1ab"], ["ab", "12", "a123", "a1-"], True),
        (r"^(?=a|b).c", ["acd", "bc"], ["cc", "cb"], True),
        (r"^(?!0(0|[)])0)(?=.*0)\d{3}$", ["120", "000"], ["frpg", "123"], False),
        (r"^\d{3}$(?<!0)", ["123", "120"], ["frpg"], False),
        (r"^(?=a)a$|^b$", ["a", "b"], ["c"], False),
        (r"^a(?=b)?c$", ["ac"], ["c"], False),
        (r"^(\d)-\1\b", ["1-1", "1-2"], ["a-a"], False),
        ("(", ["a"], [], False),
    ],
)
def test_as_much_of_a_pattern_is_enforced_as_can_be(tmp_path, pattern, allowed, refused, exact):
    tiny.byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path / "tokenizer.json")
    schema = {"type": "object", "properties": {"v": {"type": "string", "pattern": pattern}}, "required": ["v"]}
    for chat in (Chat(HELLO, schema=schema), Chat(HELLO, [function(schema)], required=["f"])):
        assert unenforced_keywords(chat, LAGUNA) == ([] if exact else ["pattern"])
        for value in allowed + refused:
            text = f"<tool_call>f{arg('v', value)}</tool_call>" if chat.tools else json.dumps({"v": value})
            assert grammar_of(chat, LAGUNA, tokenizer).allows(text) == (value in allowed), (value, text)
            assert not exact or bool(re.search(pattern, value)) == (value in allowed)


@pytest.mark.parametrize(
    ("schema", "keywords"),
    [
        ({"items": {"not": {"const": 1}}, "uniqueItems": True, "contains": {}}, {"contains", "not", "uniqueItems"}),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, {"oneOf"}),
        ({"oneOf": [{"type": "number"}, {"type": "string"}], "uniqueItems": False}, set()),
        ({"properties": {"a": {}, "b": {}}, "minProperties": 1}, {"minProperties", "maxProperties"}),
        ({"properties": {"not": {}, "pattern": {}}}, set()),
    ],
)
def test_each_keyword_that_is_left_out_is_known(schema, keywords):
    assert Schema.read(schema, strict=False).unenforced == keywords


def test_what_is_left_out_is_named_in_a_header_and_the_log(served_laguna, caplog):
    def header(path, **body):
        script(served_laguna.model, END_THINK, "{}")
        with contextlib.closing(served_laguna.send(path, body)) as connection:
            (response := connection.getresponse()).read()
            assert response.status == 200
            return response.getheader("X-Unenforced-Keywords")

    caplog.set_level(logging.INFO, "laguna_lab.requests")
    loose = {"type": "object", "properties": {"secret": {"uniqueItems": True, "pattern": "(?!secret)"}}}
    chat = {"path": "/v1/chat/completions", "messages": HELLO, "max_tokens": 4}
    wanted = {"type": "json_schema", "json_schema": {"schema": loose}}
    assert header(**chat, response_format=wanted) == "pattern, uniqueItems"
    assert header(**chat, response_format=wanted, stream=True) == "pattern, uniqueItems"
    text = {"format": {"type": "json_schema", "schema": loose}}
    assert header("/v1/responses", input="Hi", text=text, max_output_tokens=4) == "pattern, uniqueItems"
    tools = [{"name": "f", "input_schema": loose}, {"name": "g", "input_schema": {"anyOf": [loose]}}]
    asked = header("/v1/messages", messages=HELLO, max_tokens=4, tools=tools, tool_choice={"type": "any"})
    assert asked == "parameters, pattern, uniqueItems"
    assert header(**chat, response_format={"type": "json_object"}) is None
    until(lambda: len(caplog.messages) == 5)
    assert (caplog.text.count("not enforced: pattern uniqueItems"), "secret" in caplog.text) == (3, False)


@pytest.mark.thorough
def test_a_bad_schema_of_a_strict_tool_is_the_clients_error(served_laguna):
    loop = {"$defs": {"a": {"$ref": "#/$defs/a"}}, "properties": {"v": {"$ref": "#/$defs/a"}}}
    junk = [5, -1, "x", None, [], {}, [{}], {"a": 5}, 1e30, True]
    keywords = [
        "type",
        "properties",
        "required",
        "enum",
        "pattern",
        "format",
        "minLength",
        "maxLength",
        "anyOf",
        "allOf",
        "$ref",
        "const",
        "items",
    ]
    schemas = [{"$ref": "#"}, loop, {"anyOf": [{}]}, *({keyword: each} for keyword in keywords for each in junk)]
    statuses = set()
    for schema in schemas:
        for parameters in (schema, {"properties": {"v": schema}, "required": ["v"]}):
            script(served_laguna.model, END_THINK, "<tool_call>f<arg_key>v</arg_key><arg_value>")
            body = {"messages": HELLO, "tools": [function(parameters, strict=True)], "max_tokens": 50}
            status, reply = served_laguna.ask("/v1/chat/completions", body)
            assert status == 200 or (status == 400 and "cannot be enforced" in reply["error"]["message"]), parameters
            statuses.add(status)
    assert statuses == {200, 400}


@pytest.mark.parametrize(("length", "width"), [(40, 2), (1200, 1)])
def test_references_that_multiply_or_run_deep_are_refused(length, width):
    chain = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * width} for n in range(length)}
    schema = {"properties": {"v": {"$ref": "#/$defs/0"}}, "$defs": chain | {str(length): {"type": "string"}}}
    with pytest.raises(SchemaError, match="tool f cannot be enforced: .* too many"):
        answer_grammar(Chat(HELLO, [function(schema)], strict=["f"]), LAGUNA)
