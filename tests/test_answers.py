"""What models really write, and what must come of it, wherever the tokens split."""

import itertools
import json
import random

import pytest

from laguna_lab.text.answer import AnswerParser
from laguna_lab.text.reasoning import NO_PADDING, Padding
from laguna_lab.text.request import Chat
from laguna_lab.text.tool_syntax import FUNCTION_TAGS, GRANITE, JSON_OBJECT, LAGUNA
from .scripted import script
from .served import HELLO
from .styles import function_call, json_call, parameter
from .test_chat import arg
from .tiny import END, END_THINK


def tool(name, strict=False, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def tools(strict=False):
    return [tool("read", strict, path={"type": "string"}, n={"type": "number"}), tool("ls", strict)]


A, B = arg("path", "a.py"), arg("path", "b.py")
READ, OPEN_A = f"<tool_call>read{A}</tool_call>", "<tool_call>read<arg_key>path</arg_key><arg_value>a.py"
READ_A, READ_B = ("read", {"path": "a.py"}), ("read", {"path": "b.py"})


def no_constant(name):
    raise AssertionError(f"{name} is not JSON")


def ask(served, said, **options):
    """The reasoning, text, calls and ending. They must be the same whole, streamed, and with calls streamed too."""
    script(served.model, *said)
    options = {"tools": tools(), "extra_body": {}} | options
    (choice,) = served.chat(**options).choices
    message = choice.message
    calls = [[call.function.name, call.function.arguments] for call in message.tool_calls or ()]
    results = [[getattr(message, "reasoning_content", ""), message.content or "", calls, choice.finish_reason]]
    for tool_stream in (False, True):
        script(served.model, *said)
        options["extra_body"]["tool_stream"] = tool_stream
        results.append(result := ["", "", [], None])
        for (choice,) in (chunk.choices for chunk in served.chat(stream=True, **options)):
            result[0] += getattr(choice.delta, "reasoning_content", "")
            result[1] += choice.delta.content or ""
            for call in choice.delta.tool_calls or ():
                result[2] += [[call.function.name, ""]] if call.id else []
                result[2][call.index][1] += call.function.arguments
            result[3] = choice.finish_reason
    for result in results:
        result[2] = [(name, json.loads(text, parse_constant=no_constant)) for name, text in result[2]]
    assert results[0] == results[1] == results[2]
    return tuple(results[0])


CASES = [
    # Reasoning that is never closed, or closed twice.
    ([f"I will look.{READ}"], {}, ("I will look.", "", [READ_A], "tool_calls")),
    ([f"So.{READ}\n{READ}\n", "</assistant>"], {}, ("So.", "", [READ_A] * 2, "tool_calls")),
    ([f"I will look.{READ}"], {"tools": tools(True)}, ("I will look.", "", [READ_A], "tool_calls")),
    ([f"Not {READ} but", END_THINK, "No."], {}, (f"Not {READ} but", "No.", [], "stop")),
    ([READ, END_THINK, "No."], {}, (READ, "No.", [], "stop")),
    (["The answer is 4.", END, "4."], {}, ("The answer is 4.", "4.", [], "stop")),
    (["It is 4.</assistant>?4."], {}, ("It is 4.", "4.", [], "stop")),  # </think> takes the place of the ?
    (["Hm.", END, END, "More"], {}, ("Hm.", "", [], "stop")),
    (["Hm.", END_THINK, END_THINK, "Done."], {}, ("Hm.", "Done.", [], "stop")),
    # A call there that breaks a strict schema is only a thought, and the model has to go on.
    (
        [bad := f"<tool_call>read{arg('n', 'x')}</tool_call>", END, READ],
        {"tools": tools(True)},
        (bad, "", [READ_A], "tool_calls"),
    ),
    # Calls in another form, of another tool, or with tags missing.
    (
        [END_THINK, '<tool_call>{"name": "read", "arguments": {"path": "a.py"}}</tool_call>'],
        {},
        ("", "", [READ_A], "tool_calls"),
    ),
    ([END_THINK, f"<tool_call>open{A}</tool_call>"], {}, ("", "", [("open", {"path": "a.py"})], "tool_calls")),
    ([END_THINK, f"{OPEN_A}</tool_call><tool_call>read{B}</tool_call>"], {}, ("", "", [READ_A, READ_B], "tool_calls")),
    ([END_THINK, f"{OPEN_A}</tool_call>"], {}, ("", "", [READ_A], "tool_calls")),
    ([END_THINK, OPEN_A + arg("n", 2)], {}, ("", "", [("read", {"path": "a.py", "n": 2})], "tool_calls")),
    ([END_THINK, f"<tool_call>read{arg('n', '1e999')}"], {}, ("", "", [("read", {"n": "1e999"})], "tool_calls")),
    (
        [END_THINK, '<tool_call>{"name": "read", "arguments": {"n": [-1e999], "path": "a\nb\\"\\u00e9"}}'],
        {},
        ("", "", [("read", {"n": ["-1e999"], "path": 'a\nb"é'})], "tool_calls"),
    ),
    # Stops, the budget, and a named tool.
    (["Observation: none.", END_THINK, "Four."], {"stop": "Observation:"}, ("Observation: none.", "Four.", [], "stop")),
    (["Hm.", END_THINK, "Four. Observation: no"], {"stop": "Observation:"}, ("Hm.", "Four. ", [], "stop")),
    (["Hm.", END_THINK, "Four."], {"stop": "</think>"}, ("Hm.", "", [], "stop")),
    *(
        ([f"Hm.{READ}"], {"extra_body": {"thinking_budget": n}}, ("Hm.", "", [READ_A], "tool_calls"))
        for n in (4, 9, 40)
    ),
    (
        [END_THINK, "<tool_call>ls_dir</tool_call>"],
        {"tool_choice": {"type": "function", "function": {"name": "ls"}}},
        ("", "", [("ls", {})], "tool_calls"),
    ),
    # Under a grammar, a model that ends its turn inside a string closes that.
    ([END_THINK, OPEN_A, END, "x" * 23], {"tools": tools(True)}, ("", "", [READ_A], "tool_calls")),
]


def test_what_a_model_writes(served_laguna):
    for said, options, expected in CASES:
        assert ask(served_laguna, said, **options) == expected, said


def test_the_python_api_keeps_a_call_of_an_unknown_tool_as_text(laguna):
    said = f"<tool_call>open{A}</tool_call>"
    assert "".join(event.text for event in script(laguna, END_THINK, said).chat(HELLO, tools())) == said


def test_arguments_stream_only_when_asked(served_laguna):
    def pieces(*said, **options):
        script(served_laguna.model, END_THINK, *said)
        chunks = [chunk.choices[0] for chunk in served_laguna.chat(tools=tools(), stream=True, extra_body=options)]
        calls = [call.function.arguments for chunk in chunks for call in chunk.delta.tool_calls or ()]
        return calls, chunks[-1].finish_reason

    assert pieces(READ) == (['{"path": "a.py"}'], "tool_calls")
    assert pieces(READ, tool_stream=True) == (["", '{"path": ', '"', *"a.py", '"', "}"], "tool_calls")
    assert pieces(OPEN_A, tool_stream=True) == (["", '{"path": ', '"', *"a.py"], "length")  # it must never be run
    assert pieces(OPEN_A) == ([], "stop")


FRAGMENTS = [
    *[
        "<tool_call>",
        "</tool_call>",
        "<|tool_call|>",
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
        "<think>",
        "</think>",
    ],
    *[
        "read",
        "ls",
        "open",
        "path",
        "n",
        "5",
        "1e999",
        "null",
        "é",
        '"',
        "\\",
        "{",
        "}",
        "[",
        "]",
        ",",
        ":",
        "<",
        "STOP",
        "ST",
        "</assistant>",
    ],
    *(" ", "\n", A, OPEN_A, READ, READ, arg("n", 5), '<tool_call>[{"name": "read", "arguments": {"path": "a'),
    *('"}}]', '<tool_call>{"name": "ls", "arguments": {}}'),
]
LINED_FRAGMENTS = [
    *(each for each in FRAGMENTS if "arg_" not in each),
    *("\n", "\n", "\n\n", "<function=", ">", "<parameter=", "</parameter>", "</function>", "True", "None"),
    *("<tool_call>\n<function=read>\n", "<parameter=path>\n", parameter("n", 5), "</function>\n</tool_call>"),
    *(function_call("read", path="a"), function_call("ls"), json_call("read", n=1), "\n</think>\n"),
]


def events_of(pieces, chat, syntax, place, model_stopped, padding):
    """With neighbours of one kind joined, and without the random ids."""
    parser, events = AnswerParser(chat, syntax, place, ["STOP"], ["</assistant>"], padding=padding), []
    for piece in pieces:
        events += [] if parser.ended else parser.add(piece)
    events += parser.finish(model_stopped and (parser.ended or parser.may_end()))
    joined = []
    for kind, run in itertools.groupby(events, lambda event: event.kind):
        run = list(run)
        calls = [(event.tool_call.name, event.tool_call.arguments) for event in run if event.tool_call]
        joined.append((kind, calls or "".join(event.text for event in run)))
    return joined, parser.stop


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(1, 5))])
@pytest.mark.parametrize(
    ("fragments", "syntaxes", "padding"),
    [
        (FRAGMENTS, [LAGUNA, GRANITE], NO_PADDING),
        (LINED_FRAGMENTS, [FUNCTION_TAGS, FUNCTION_TAGS, JSON_OBJECT], Padding("\n", "\n", "\n\n", before_end="\n")),
    ],
)
def test_output_that_is_cut_at_random_places_gives_the_same_events(seed, fragments, syntaxes, padding):
    chance, calls = random.Random(seed), 0
    for _ in range(1500):
        text = "".join(chance.choices(fragments, k=chance.randrange(1, 12)))
        switches = {name: chance.random() < 0.5 for name in ("one_call", "any_tool", "stream_calls")}
        setting = Chat(HELLO, tools(), **switches), chance.choice(syntaxes)
        setting += chance.choice(["start", "reasoning", "answer"]), chance.random() < 0.7, padding
        events, _ = expected = events_of([text], *setting)
        places = sorted(chance.choices(range(len(text)), k=chance.randrange(1, 9)))
        for pieces in (list(text), [text[a:b] for a, b in itertools.pairwise([0, *places, None])]):
            assert events_of(pieces, *setting) == expected, (text, setting)

        if not any(kind in ("call_start", "tool_call") for kind, _ in events) and "think>" not in text:
            said = "".join(each for _, each in events)
            if padding.after:  # a line break may be padding
                said, text = said.replace("\n", ""), text.replace("\n", "")
            assert text.replace("</assistant>", "").startswith(said)
            assert said == text or "STOP" in text or "</assistant>" in text  # nothing is lost
        for (kind, streamed), (after, whole) in itertools.pairwise(events):
            if (kind, after) == ("arguments", "tool_call"):
                assert json.loads(streamed, parse_constant=no_constant) == whole[0][1]
                calls += 1
    assert calls > 100


@pytest.mark.parametrize(
    ("syntax", "opening", "closing"),
    [
        (LAGUNA, OPEN_A, "</arg_value></tool_call>"),
        (GRANITE, '<tool_call>[{"name": "read", "arguments": {"path": "a.py', '"}}]'),
    ],
)
def test_a_long_argument_is_not_read_again_for_each_token(syntax, opening, closing):
    parser = AnswerParser(Chat(HELLO, tools()), syntax, "answer")
    parser.add(opening)
    for piece in ["if a ", "<", " b:", "</arg_value>", " x", "</tool_call>", " y"] * 300:
        assert parser.add(piece) == []
        assert len(parser._calls._text.unread) < 20
    assert parser.add(closing)[0].tool_call.arguments == {
        "path": "a.py" + "if a < b:</arg_value> x</tool_call> y" * 300
    }
