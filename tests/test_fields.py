"""A field that takes several types is refused for its real fault, under its own name."""

import pytest

from laguna_lab.apps.server.errors import Refusal
from laguna_lab.apps.server.protocols import PROTOCOLS
from laguna_lab.apps.server.protocols.protocol import ServerState

HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    "chat/completions": {"messages": HELLO},
    "completions": {"prompt": "Hello"},
    "messages": {"messages": HELLO},
    "responses": {"input": "Hello"},
}
CHOICES = "Input should be 'auto', 'none' or 'required', or a valid dictionary."
TEXT_OR_LIST = "Input should be a valid string, or a valid list."
OF_BOTH_COMPLETIONS = [
    ({"stop": ["a"] * 17}, "stop: List should have at most 16 items after validation, not 17."),
    ({"stop": "a" * 257}, "stop: String should have at most 256 characters."),
    ({"stop": ["a", "a" * 257]}, "stop.1: String should have at most 256 characters."),
    ({"stop": ["a", 5]}, "stop.1: Input should be a valid string."),
    ({"stop": 5}, f"stop: {TEXT_OR_LIST}"),
    ({"max_tokens": "5"}, "max_tokens: Input should be a valid integer, or -1."),
    ({"logit_bias": {"a": 1}}, "logit_bias.a: String should match pattern '^[0-9]{1,9}$'."),
]


@pytest.mark.parametrize(
    ("route", "fields", "message"),
    [
        *((route, *case) for route in ("completions", "chat/completions") for case in OF_BOTH_COMPLETIONS),
        ("completions", {"max_tokens": -2}, "max_tokens: Input should be greater than or equal to 0."),
        ("chat/completions", {"max_tokens": 0}, "max_tokens: Input should be greater than or equal to 1."),
        ("completions", {"prompt": ["a"] * 65}, "prompt: the number of prompts times n may be at most 64."),
        ("completions", {"prompt": ["a"] * 5, "n": 13}, "prompt: the number of prompts times n may be at most 64."),
        ("completions", {"prompt": ["a", 5]}, f"prompt.1: {TEXT_OR_LIST}"),
        ("completions", {"prompt": [1, 2.5]}, "prompt.1: Input should be a valid integer."),
        ("completions", {"prompt": [[1, 2, "a"]]}, "prompt.0.2: Input should be a valid integer."),
        ("completions", {"prompt": {"a": 1}}, f"prompt: {TEXT_OR_LIST}"),
        ("completions", {"prompt": None}, "prompt: Field required."),
        ("chat/completions", {"tool_choice": "any"}, f"tool_choice: {CHOICES}"),
        ("chat/completions", {"max_completion_tokens": -2}, "max_completion_tokens: Input should be greater than"),
        ("responses", {"tool_choice": ["auto"]}, f"tool_choice: {CHOICES}"),
        ("responses", {"input": [{}, "a"]}, "input.1: Input should be a valid dictionary."),
        ("responses", {"input": 5}, f"input: {TEXT_OR_LIST}"),
        ("messages", {"stop_sequences": ["a"] * 17}, "stop_sequences: List should have at most 16 items"),
        ("messages", {"system": ["a"]}, "system.0: Input should be a valid dictionary."),
        ("messages", {"messages": [{"role": "user", "content": ["a"]}]}, "messages.0.content.0: Input should be a"),
        ("messages", {"messages": [{"role": "user", "content": 5}]}, f"messages.0.content: {TEXT_OR_LIST}"),
        ("messages", {"messages": [{"role": "user"}]}, "messages.0.content: Field required."),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_union_is_refused_for_its_real_fault(route, fields, message):
    with pytest.raises(Refusal) as raised:
        PROTOCOLS[f"/v1/{route}"](BODIES[route] | fields, ServerState({}))
    assert str(raised.value).startswith(message)
    assert (raised.value.status, raised.value.param) == (400, message.partition(":")[0])


@pytest.mark.parametrize("prompt", ["Hello", [1, 2]])
def test_a_batch_of_one_prompt_is_that_prompt(prompt):
    for given in (prompt, [prompt]):
        assert PROTOCOLS["/v1/completions"]({"prompt": given}, ServerState({})).request.prompt == [prompt]
