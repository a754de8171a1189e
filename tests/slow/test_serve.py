"""The official client against `laguna-lab serve` on Granite."""

import json

import openai
import pytest

from benchmarks.serving import server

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
def chat(real):
    with (
        server(str(real("granite")), "--max-tokens", "80") as (port, _),
        openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none") as client,
    ):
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
