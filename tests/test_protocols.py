"""The three protocols, through their official clients, and checked against those clients' own types."""

import contextlib
import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from prometheus_client.parser import text_string_to_metric_families

import laguna_lab
from laguna_lab.apps.server import sending, workers
from laguna_lab.apps.server import serving as serving_module
from laguna_lab.apps.server.protocols import response_store
from . import tiny, tool_loops
from .editing import rehash
from .scripted import script, spelled
from .served import HELLO, serving, until
from .test_answers import OPEN_A, READ, B, tools
from .tiny import END, END_THINK

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
PATH |= {"additionalProperties": False}
TASK = tool_loops.Task("Be brief.", "Compare them.", "read", "Read a file", PATH, lambda given: f"in {given['path']}")
TWO_CALLS = "Look.", END_THINK, f"Reading.{READ}<tool_call>read{B}</tool_call>", END
LOOP = *TWO_CALLS, "Once more.", END_THINK, READ, END, "Same.", END_THINK, "They match.", END
THINK = {"thinking": {"type": "adaptive"}}
BODIES = {
    CHAT: {"messages": HELLO, "tools": tools()},
    RESPONSES: {"input": "Hello", "tools": [{"type": "function", "name": "read", "parameters": PATH}]},
    MESSAGES: {"messages": HELLO, "tools": [{"name": "read", "input_schema": PATH}], **THINK},
}


def prompt_of(served):
    latest = tiny.latest(served.model)
    return served.model.tokenizer.decode(latest.tokens[: latest.prompt_length])


def stream_of(served, path, body):
    """Each event's data. Where events are named, the name is their type."""
    with contextlib.closing(served.send(path, body | {"stream": True})) as connection:
        response = connection.getresponse()
        text = response.read().decode()
    assert response.status == 200, text
    events = [dict(line.split(": ", 1) for line in event.split("\n")) for event in text.split("\n\n")[:-1]]
    data = [json.loads(event["data"]) for event in events if event.get("data", "[DONE]") != "[DONE]"]
    assert path == CHAT or [event["event"] for event in events] == [each["type"] for each in data]
    return data


@pytest.mark.parametrize("stream", [False, True])
def test_a_loop_of_calls_is_the_same_on_every_protocol_and_reuses_its_prefix(served_laguna, stream):
    served, prompts = served_laguna, []
    for loop in (
        tool_loops.chat_completions(served.client, TASK, stream),
        tool_loops.chat_completions(served.client, TASK, stream, extra_body={"tool_stream": True}),
        tool_loops.responses(served.client, TASK, stream),
        tool_loops.responses(served.client, TASK, stream, by_id=True),
        tool_loops.messages(served.anthropic, TASK, stream, **THINK),
    ):
        script(served.model, *LOOP)
        first, second, third = loop
        assert first[:3] == ("Look.", "Reading.", [{"path": "a.py"}, {"path": "b.py"}])
        assert (second[:3], third[:3]) == (("Once more.", "", [{"path": "a.py"}]), ("Same.", "They match.", []))
        answer = sum(len(part) if isinstance(part, str) else 1 for part in TWO_CALLS)
        assert (first.reused_tokens, second.reused_tokens) == (0, first.prompt_tokens + answer - 1)
        assert third.reused_tokens > second.prompt_tokens
        prompts.append(prompt_of(served).replace(', "strict": true', ""))
    assert len(set(prompts)) == 1
    assert "<tool_response>in a.py</tool_response>\n<tool_response>in b.py</tool_response>" in prompts[0]


@pytest.mark.parametrize(
    ("path", "whole", "event"),
    [
        (CHAT, ChatCompletion, ChatCompletionChunk),
        (RESPONSES, Response, ResponseStreamEvent),
        (MESSAGES, Message, RawMessageStreamEvent),
    ],
)
def test_answers_fit_the_clients_own_types(served_laguna, path, whole, event):
    for said in (TWO_CALLS, (END_THINK, OPEN_A)):
        script(served_laguna.model, *said)
        whole.model_validate(served_laguna.ask(path, BODIES[path])[1])
        script(served_laguna.model, *said)
        events = stream_of(served_laguna, path, BODIES[path])
        pydantic.TypeAdapter(list[event]).validate_python(events)
    if path == RESPONSES:  # the arguments streamed, and a call that broke off is marked
        assert [each["sequence_number"] for each in events] == list(range(len(events)))
        assert [each["delta"] for each in events if "delta" in each] == ['{"path": ', '"', *"a.py"]
        assert (events[-1]["type"], events[-2]["item"]["status"]) == ("response.incomplete", "incomplete")
    if path == MESSAGES:
        assert [each["delta"]["partial_json"] for each in events[2:-3]] == ['{"path": ', '"', *"a.py"]
        assert events[-2]["delta"]["stop_reason"] == "max_tokens"


def test_responses_are_stored_within_a_bound(served_laguna, monkeypatch):
    client = served_laguna.client.responses

    def create(**options):
        script(served_laguna.model, "Hm.", END_THINK, "One")
        return client.create(**{"model": "any", "input": "Hello"} | options)

    first = create(instructions="Old.")
    assert client.retrieve(first.id) == first
    assert first.usage.output_tokens_details.reasoning_tokens == 4
    create(previous_response_id=first.id, input="Next", instructions="New.")
    by_id = prompt_of(served_laguna)
    assert by_id.endswith(
        "New.</system>\n<user>Hello</user>\n"
        + (turn := "<assistant><think>")
        + f"Hm.</think>One</assistant>\n<user>Next</user>\n{turn}"
    )
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    create(input=[*HELLO, *references, {"role": "user", "content": "Next"}], instructions="New.")
    assert prompt_of(served_laguna) == by_id

    assert served_laguna.ask(RESPONSES, {"input": references * 40_000})[0] == 413

    client.delete((deleted := create()).id)
    unstored = create(store=False)
    monkeypatch.setattr(response_store, "MOST_BYTES", 3000)
    last = [create() for _ in range(3)][-1]
    for gone in (first, deleted, unstored):
        with pytest.raises(openai.BadRequestError, match="no stored response") as error:
            create(previous_response_id=gone.id)
        assert error.value.code == "previous_response_not_found"
    assert create(previous_response_id=last.id).output_text == "One"


def test_formats_namespaces_and_logprobs_of_responses(served_laguna):
    class Answer(pydantic.BaseModel):
        n: int

    client = served_laguna.client.responses
    script(served_laguna.model, END_THINK, '{"n": 5}')
    reply = client.parse(model="any", input="Hello", text_format=Answer, top_logprobs=2)
    assert reply.output_parsed == Answer(n=5)
    assert [(each.token, len(each.top_logprobs)) for each in reply.output[0].content[0].logprobs][-1] == ("}", 2)

    script(served_laguna.model, END_THINK, "<tool_call>fs.ls</tool_call>")
    namespace = {"type": "namespace", "name": "fs", "description": "", "tools": [{"type": "function", "name": "ls"}]}
    (call,) = (reply := client.create(model="any", input="Hello", tools=[namespace])).output
    assert (call.namespace, call.name) == ("fs", "ls")
    client.create(model="any", input="Go on", tools=[namespace], previous_response_id=reply.id, max_output_tokens=1)
    assert "<tool_call>fs.ls</tool_call>" in prompt_of(served_laguna)


def test_anthropics_stops_prefill_thinking_and_counts(served_laguna):
    client = served_laguna.anthropic.messages

    def create(*said, messages=HELLO, **options):
        script(served_laguna.model, *said)
        return client.create(model="any", messages=messages, **{"max_tokens": 99} | options)

    reply = create("One. Two", stop_sequences=["Two"])  # thinking is off, unasked
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("One. ", "stop_sequence", "Two")
    assert client.count_tokens(model="any", messages=HELLO).input_tokens == reply.usage.input_tokens
    long = [{"role": "user", "content": "a" * 50_000}]
    assert client.count_tokens(model="any", messages=long).input_tokens == reply.usage.input_tokens + 49_995
    assert create("One", max_tokens=2).stop_reason == "max_tokens"

    reply = create(" 4.", messages=[*HELLO, {"role": "assistant", "content": "It is"}])
    assert (reply.content[0].text, prompt_of(served_laguna).endswith("<assistant></think>It is")) == (" 4.", True)
    reply = create("abc?d", thinking={"type": "enabled", "budget_tokens": 3})
    assert (reply.content[0].thinking, reply.content[1].text) == ("abc", "d")
    reply = create("Hm.", END_THINK, "Yes", thinking={"type": "adaptive", "display": "omitted"})
    create("x", messages=[*HELLO, {"role": "assistant", "content": reply.content}, *HELLO], **THINK)
    assert (len(reply.content), "<think>Hm.</think>Yes" in prompt_of(served_laguna)) == (1, True)

    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1", "A.", "B.")]
    wanted = {"format": {"type": "json_schema", "schema": {"const": 7}}}
    assert create("x", system=system, output_config=wanted).content[0].text == "7"
    assert "<system>A.\n\nB.</system>" in prompt_of(served_laguna)
    reply = create("x" * 11, tools=[{"name": "ls", "input_schema": {}}], tool_choice={"type": "any"})
    assert (reply.content[0].name, reply.stop_reason) == ("ls", "tool_use")
    assert served_laguna.anthropic.models.list().data[0] == served_laguna.anthropic.models.retrieve("any")


def test_what_cannot_be_honoured_is_refused_by_name_in_the_protocols_shape(served_laguna):
    def user(block):
        return [{"role": "user", "content": [block]}]

    for path, change, words in [
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "web_search is not supported"),
        (RESPONSES, {"background": True}, "background is not supported"),
        (RESPONSES, {"conversation": "c"}, "conversation is not supported"),
        (RESPONSES, {"input": user({"type": "input_image"})}, "input_image is not supported"),
        (RESPONSES, {"input": [{"type": "computer_call"}]}, "computer_call is not supported"),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, "no stored item msg_1"),
        (RESPONSES, {"input": "a" * 3000}, "context_length_exceeded"),
        (RESPONSES, {"tool_choice": {"type": "function", "name": "other"}}, "tool_choice must name"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "web_search_20250305 is not supported"),
        (MESSAGES, {"messages": user({"type": "image"})}, "image is not supported"),
        (MESSAGES, {"container": "c"}, "container is not supported"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact"}]}}, "compact is not supported"),
        (MESSAGES, {"system": "a" * 3000}, "prompt is too long: 3"),
        (MESSAGES + "/other", {}, "The routes are"),
    ]:
        status, body = served_laguna.ask(path, BODIES.get(path, {}) | change)
        assert (status, words in json.dumps(body)) == (400 if path in BODIES else 404, True), body
        assert (body.get("type") == "error") == (path != RESPONSES)
        if path != RESPONSES:
            ErrorResponse.model_validate(body)
    with serving(served_laguna.model, api_key="other") as locked, pytest.raises(anthropic.AuthenticationError) as error:
        locked.anthropic.models.list()
    assert error.value.body["error"]["type"] == "authentication_error"


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


CALL = {"id": "1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
FULL = {
    CHAT: {
        "messages": [
            *HELLO,
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "a", "images": ["a"]},
        ],
        "tools": [{"type": "function", "function": {"name": "read", "parameters": {}, "strict": True}}],
        "tool_choice": {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "read"}}]},
        },
        "chat_template_kwargs": {"enable_thinking": True},
        "max_tokens": 1,
    },
    RESPONSES: {
        "input": [
            {"type": "message", "role": "user", "content": [{"text": "a"}]},
            {"type": "reasoning", "summary": [{"text": "a"}]},
            {"type": "function_call", "call_id": "1", "namespace": "n", "name": "read", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image", "text": "a"}]},
            {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "a"},
            {"type": "custom_tool_call_output", "call_id": "2", "output": "a"},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "read", "strict": True}]},
            {
                "type": "namespace",
                "name": "m",
                "tools": [{"type": "custom", "name": "a", "format": {"type": "grammar"}}],
            },
        ],
        "tool_choice": {"type": "function", "namespace": "n", "name": "read"},
        "text": {"format": {"type": "json_schema", "schema": {}}},
        "max_output_tokens": 1,
    },
    MESSAGES: {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "a"},
                    {"type": "tool_use", "id": "1", "name": "read", "input": {}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [{"text": "a"}]}]},
            {"role": "user", "content": [{"type": "document", "source": {"type": "base64"}}]},
        ],
        "tools": [{"name": "read", "input_schema": {}, "strict": True}],
        "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
        "output_config": {"format": {"schema": {}}},
        "max_tokens": 1,
    },
}


@pytest.mark.thorough
@pytest.mark.parametrize("path", FULL)
def test_junk_in_any_place_is_never_the_servers_error(served_laguna, path):
    script(served_laguna.model)
    body = json.loads(json.dumps(FULL[path]))
    assert served_laguna.ask(path, body)[0] == 200
    for holder, key in list(places_in(body)):
        kept = holder[key]
        for holder[key] in (None, 5, "\ud800", [[]], {"a": {}}):
            assert served_laguna.ask(path, body)[0] in (200, 400), body
        holder[key] = kept


def test_what_clients_send_in_a_history(served_laguna):
    def prompt(*messages, **options):
        script(served_laguna.model, "x")
        status, body = served_laguna.ask(CHAT, {"messages": [*HELLO, *messages], "max_tokens": 1, **options})
        assert status == 200, body
        return prompt_of(served_laguna).partition("Hello</user>\n")[2]

    def calls(*arguments):
        made = [{"id": f"c{n}", "function": {"name": "read", "arguments": each}} for n, each in enumerate(arguments)]
        return {"role": "assistant", "tool_calls": made}

    def results(*numbers):
        return [{"role": "tool", "tool_call_id": f"c{n}", "content": f"r{n}"} for n in numbers]

    three = calls("", "", "")
    assert prompt(three, *results(2, 0, 1)) == prompt(three, *results(0, 1, 2))
    assert "<tool_response></tool_response>\n<tool_response>r1<" in prompt(three, *results(1))
    assert "r7</tool_response>\n<tool_response>r0" in prompt(three, *results(7, 0))
    assert f"{OPEN_A}</arg_value>" in prompt(calls('{"path": "a.py'), *results(0))
    assert "<arg_value>not JSON</arg_value>" in prompt(calls("not JSON"), *results(0))
    assert (
        prompt(calls('{"path": "\\ud83d"}', '{"a": "\\ud83d'), {"role": "user", "content": "a\ud83d"}).count("\ufffd")
        >= 2
    )

    begun = {"role": "assistant", "reasoning_content": "Hm", "content": "It is "}
    assert prompt(begun).endswith("</assistant>\n<assistant><think>")
    assert prompt(begun, continue_final_message=True) == "<assistant><think>Hm</think>It is "
    assert prompt(begun | {"content": ""}, continue_final_message=True) == "<assistant><think>Hm"
    script(served_laguna.model, "2, 3]")
    wanted = {"type": "json_schema", "json_schema": {"schema": {"const": [12]}}}
    messages = [*HELLO, {"role": "assistant", "content": "[1"}]
    reply = served_laguna.chat(messages, response_format=wanted, extra_body={"continue_final_message": True})
    assert json.loads("[1" + reply.choices[0].message.content) == [12]


def test_each_clients_words_for_thinking(served_laguna):
    def ask(**options):
        script(served_laguna.model, "abc", END_THINK, "d")
        history = [*HELLO, {"role": "assistant", "reasoning": "Kept.", "content": "Hi"}, *HELLO]
        return served_laguna.ask(CHAT, {"messages": history, **options})[1]["choices"][0]["message"].get(
            "reasoning_content"
        )

    for off in (
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
        {"thinking": {"type": "disabled"}},
        {"enable_thinking": False},
    ):
        assert (ask(**off), "Kept." in prompt_of(served_laguna)) == (None, False)
    for kept in ({"preserve_thinking": True}, {"chat_template_kwargs": {"preserve_thinking": True}}):
        assert (ask(enable_thinking=False, **kept), "Kept." in prompt_of(served_laguna)) == (None, True)
    assert [ask(reasoning_effort="max", keep_alive="5m"), ask(reasoning={"max_tokens": 2})] == ["abc", "ab"]
    assert (ask(reasoning={"exclude": True}), prompt_of(served_laguna).endswith("<think>")) == (None, True)
    ask(verbosity="low")
    assert "Keep your answers short." in prompt_of(served_laguna)


def test_a_model_that_cannot_think_or_call(own_container):
    (own_container / "chat_template.jinja").write_text("{{ messages[0].content }}")
    rehash(own_container)
    with laguna_lab.load(own_container) as model, serving(script(model, "Yes")) as served:
        assert served.chat(reasoning_effort="high").choices[0].message.content == "Yes"
        assert "tools are not supported" in served.ask(CHAT, BODIES[CHAT])[1]["error"]["message"]


def test_sampling_fields_do_what_their_senders_mean(served_nano):
    def text(**options):
        choices = served_nano.ask(CHAT, {"messages": HELLO, "seed": 1} | options)[1]["choices"]
        return [choice["message"]["content"] for choice in choices]

    assert text(n=2) == text() + text(seed=2) != text() * 2
    streamed = ["", ""]
    for (choice,) in (chunk.choices for chunk in served_nano.chat(n=2, seed=1, stream=True)):
        streamed[choice.index] += choice.delta.content or ""
    assert streamed == text(n=2)
    assert text(repeat_penalty=3) == text(repetition_penalty=3) != text()
    (x,) = served_nano.model.tokenizer.encode("x")
    assert text(logit_bias={x: 100}) == ["x" * 24]
    assert len(text(logit_bias={x: 100}, max_tokens=-1)[0]) > 1000  # past the server's default, to the context's end


def test_logprobs_give_the_bytes_of_a_split_character(served_laguna, monkeypatch):
    monkeypatch.setattr(sending, "PIECES", 7)  # so that the body goes out in many parts
    script(served_laguna.model, END_THINK, "é漢")
    entries = served_laguna.chat(logprobs=True, top_logprobs=20).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "</think>é漢</assistant>"
    assert [entry.top_logprobs[0].bytes for entry in entries] == [entry.bytes for entry in entries]


def test_tokenize_and_detokenize(served_laguna):
    def tokens(**body):
        return served_laguna.ask("/tokenize", body)[1]["tokens"]

    ids = spelled("é a")
    assert tokens(content="é a") == tokens(prompt="é a", add_special_tokens=False) == ids
    assert tokens(prompt="é a") == tokens(content="é a", add_special=True) == [tiny.BOS, *ids]
    assert tokens(content="a", with_pieces=True) == [{"id": ids[-1], "piece": "a"}]
    served_laguna.chat(max_tokens=1)
    assert served_laguna.ask("/detokenize", {"tokens": tokens(messages=HELLO)})[1]["content"] == prompt_of(
        served_laguna
    )
    assert [served_laguna.ask(*each)[0] for each in (("/detokenize", {"tokens": [-1]}), ("/tokenize", {}))] == [400] * 2


def test_the_log_and_the_metrics_count_requests_and_hold_no_text(model, caplog):
    caplog.set_level(logging.INFO, "laguna_lab.requests")
    with serving(model, {"max_tokens": 5, "stop_ids": []}) as served:
        for stream in (False, True):
            with contextlib.closing(served.send("/v1/completions", {"prompt": "secret", "stream": stream})) as sent:
                sent.getresponse().read()
        served.ask("/secret")
        served.ask(MESSAGES, {"messages": HELLO, "max_tokens": "secret"})
        until(lambda: len(caplog.messages) == 4)
        with contextlib.closing(served.send("/metrics")) as connection:
            text = connection.getresponse().read().decode()
    assert "secret" not in caplog.text + text
    parts = [part.split()[0] for part in caplog.messages[1].split(", ")]
    assert parts == ["POST", "prompt", "reused", "wrote", "waited", "first", parts[6], "hit", "length"]
    assert "POST /v1/completions 200" in caplog.messages[1]
    assert "prompt 7, reused 6, wrote 5" in caplog.messages[1]
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert values["laguna_requests_total", "POST /v1/completions", "200"] == 2
    assert values["laguna_requests_total", "POST /v1/messages", "400"] == 1
    assert (values["laguna_reused_tokens_total",], values["laguna_first_token_seconds_count",]) == (6, 2)


def test_the_queue_is_bounded_in_bytes(model, monkeypatch):
    monkeypatch.setattr(workers, "WAITING_BYTES", 150_000)
    body = {"prompt": [5] * 2000, "max_tokens": 1}
    with serving(model, parallel=1) as served, ThreadPoolExecutor(2) as pool:

        def third_is_refused():
            answers = [pool.submit(served.ask, "/v1/completions", body) for _ in range(2)]
            until(lambda: served.ask("/profile")[1]["waiting"] == 1)
            assert served.ask("/v1/completions", body)[0] == 429
            return answers

        assert [answer.result()[0] for answer in model.probes.while_quiet(third_is_refused)] == [200, 200]


def test_a_shutdown_ends_open_requests_in_their_protocols_shape(laguna, monkeypatch, caplog):
    monkeypatch.setattr(serving_module, "DRAIN_SECONDS", 0.1)
    monkeypatch.setattr(sending, "KEEP_ALIVE_SECONDS", 0.01)
    with serving(laguna, parallel=2) as served, ThreadPoolExecutor(6) as pool:

        def shut_down():
            streams = [pool.submit(stream_of, served, path, body) for path, body in BODIES.items()]
            wholes = [pool.submit(served.ask, path, body) for path, body in BODIES.items()]
            until(lambda: served.ask("/profile")[1]["waiting"] == 4)
            threading.Event().wait(0.05)
            served.server.should_exit = True
            return [each.result() for each in streams], [each.result() for each in wholes]

        (chat, responses, messages), wholes = laguna.probes.while_quiet(shut_down)
    assert chat[-1]["error"]["code"] == "shutting_down"
    assert (responses[-2]["type"], responses[-1]["type"]) == ("response.in_progress", "response.failed")
    assert (messages[-2]["type"], messages[-1]["error"]["type"]) == ("ping", "overloaded_error")
    assert [(status, body["error"]["type"]) for status, body in wholes] == [(503, "server_error")] * 2 + [
        (503, "overloaded_error")
    ]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_shutdown_lets_a_running_answer_finish(model):
    with serving(model, {"max_tokens": 50, "stop_ids": []}) as served, ThreadPoolExecutor(1) as pool:

        def shut_down():
            answer = pool.submit(served.ask, "/v1/completions", {"prompt": [1]})
            until(lambda: served.ask("/profile")[1]["running"])
            served.server.should_exit = True
            until(lambda: served.server._workers._closing)
            assert served.ask("/v1/completions", {"prompt": [1]})[0] == 503
            return answer

        assert model.probes.while_quiet(shut_down).result()[1]["usage"]["completion_tokens"] == 50
