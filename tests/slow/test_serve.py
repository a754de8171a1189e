"""The official clients against `laguna-lab serve` on Granite."""

import itertools
import json

import anthropic
import openai
import pytest

from benchmarks.serving import server
from .. import tool_loops

# Granite's own system prompt has the date in it. With this one, the answers are the same every day.
SYSTEM = {
    "role": "system",
    "content": "You are a helpful AI assistant with access to the following tools. When a tool is required to answer "
    "the user's query, respond with <|tool_call|> followed by a JSON list of tools used.",
}
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def address(real):
    with server(str(real("granite")), "--max-tokens", "80") as (port, _):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def chat(address):
    with openai.OpenAI(base_url=f"{address}/v1", api_key="none") as client:
        yield lambda *messages, **options: client.chat.completions.create(model="granite", messages=messages, **options)


def test_plain_streamed_and_json(chat):
    messages = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of France?"}
    text = chat(*messages).choices[0].message.content
    assert "Paris" in text
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chat(*messages, stream=True)) == text
    answer = chat(*messages, response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}})
    assert json.loads(answer.choices[0].message.content) == {"city": "Paris"}


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_tool_loop(chat, tool_choice):
    function = {"name": "get_weather", "description": "The current weather in a city", "parameters": CITY}
    tools, question = (
        [{"type": "function", "function": function}],
        {"role": "user", "content": "What is the weather in Oslo?"},
    )
    first = chat(SYSTEM, question, tools=tools, tool_choice=tool_choice)
    (choice,) = first.choices
    assert choice.finish_reason == "tool_calls", choice.message.content
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "clear"}'}
    second = chat(SYSTEM, question, choice.message, result, tools=tools)
    assert "17" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("loop", [tool_loops.chat_completions, tool_loops.responses, tool_loops.messages])
def test_a_real_call_on_each_protocol(address, loop, stream):
    about = "What is the weather in Oslo?", "get_weather", "The current weather in a city"
    task = tool_loops.Task(SYSTEM["content"], *about, CITY, lambda _: '{"celsius": 17, "sky": "clear"}')
    new_client, path = (anthropic.Anthropic, "") if loop is tool_loops.messages else (openai.OpenAI, "/v1")
    with new_client(base_url=address + path, api_key="none") as client:
        first, second = itertools.islice(loop(client, task, stream), 2)
    assert (first.calls, "17" in second.text) == ([{"city": "Oslo"}], True)
    assert second.reused_tokens >= first.prompt_tokens
