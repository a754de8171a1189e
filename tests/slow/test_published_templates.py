"""The published chat templates of our families, of which the trl package has copies."""

import json
import re
from importlib.metadata import distribution
from pathlib import Path

import pytest
import transformers

from laguna_lab.text.template import ChatTemplate
from laguna_lab.text.tool_syntax import FUNCTION_TAGS, JSON_OBJECT, LAGUNA
from .. import tiny
from ..test_chat import TOOLS, parsed

FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
OUR_FAMILIES = r"laguna|glm5|gemma$|llama3|smollm2|tinyllama|deepseek_r1_distill|qwen[23]"
# Those for training are trl's own edits. Qwen's vision models and Qwen3-Next are other architectures.
NAMES = sorted(
    file.stem
    for file in FOLDER.glob("*.jinja")
    if re.match(OUR_FAMILIES, file.stem) and not re.search("_training|_vl|_next", file.stem)
)
SYNTAXES = {  # the first pattern that fits. The others have no tools, or a syntax that we do not parse
    "laguna|glm5": LAGUNA,
    "qwen3_(5|6|8|coder)": FUNCTION_TAGS,
    "qwen2_5|qwen3": JSON_OBJECT,
}
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}

ARGUMENTS = {"path": 'a <b> "é"\n', "count": 3, "all": True, "options": {"a": [1.5, None, True, "é"]}}
QUESTION, SYSTEM = {"role": "user", "content": "Read é."}, {"role": "system", "content": "Be brief."}
RESULT = {"role": "tool", "tool_call_id": "call00001", "content": "<3>"}


def call_with(arguments):
    return {"id": "call00001", "type": "function", "function": {"name": "read", "arguments": arguments}}


def answer(content, **more):
    return {"role": "assistant", "content": content, "reasoning": "Hm.", "reasoning_content": "Hm.", **more}


CHATS = [[QUESTION], [QUESTION, answer("Done."), QUESTION]]
WITH_SYSTEM = [[SYSTEM, *each] for each in CHATS]
WITH_CALLS = [
    [SYSTEM, QUESTION, answer("", tool_calls=[call_with(ARGUMENTS)]), RESULT],
    [QUESTION, answer("So.", tool_calls=[call_with(ARGUMENTS)]), RESULT, answer("Done."), QUESTION],
]


@pytest.fixture
def ours(tmp_path, name):
    tiny.write_json(tmp_path / "tokenizer_config.json", SPECIAL)
    return ChatTemplate(tmp_path, {}, source_of(name))


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text("utf-8")


def theirs(name, messages, tools=None, thinking=None):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tiny.byte_tokenizer(), **SPECIAL)
    switch = {} if thinking is None else {"enable_thinking": thinking}
    options = {"chat_template": source_of(name), "add_generation_prompt": True, "tokenize": False}
    return tokenizer.apply_chat_template(messages, tools, **options, **switch)


def as_clients_send(message):
    """Arguments are JSON text, and the reasoning is under one name."""
    sent = {key: value for key, value in message.items() if key != "reasoning"}
    return sent | {"tool_calls": [call_with(json.dumps(ARGUMENTS))]} if "tool_calls" in sent else sent


def syntax_of(name):
    return next((syntax for pattern, syntax in SYNTAXES.items() if re.match(pattern, name)), None)


def test_every_family_is_there():
    assert {"laguna", "laguna_v4", "glm5_2", "gemma", "llama3_2", "smollm2", "qwen2_5", "qwen3", "qwen3_6"} < set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_it_renders_as_in_transformers(ours, name):
    cases = [(messages, None) for messages in CHATS + (WITH_SYSTEM if name != "gemma" else [])]
    if "tools" in source_of(name):
        cases += [(messages, TOOLS) for messages in CHATS + WITH_CALLS]
    for messages, tools in cases:
        for thinking in (None, True, False) if "enable_thinking" in source_of(name) else (None,):
            expected = theirs(name, messages, tools, thinking)
            assert ours.render([as_clients_send(each) for each in messages], tools, thinking) == expected


@pytest.mark.parametrize("name", ["gemma"])
def test_a_system_message_that_gemma_refuses_joins_the_question(ours, name):
    assert ours.render([SYSTEM, QUESTION]) == theirs(name, [QUESTION | {"content": "Be brief.\n\nRead é."}])


@pytest.mark.parametrize("name", NAMES)
def test_the_calls_that_it_writes_are_read_back(ours, name):
    assert ours.tool_syntax is syntax_of(name)
    if ours.tool_syntax:
        # The first template of Qwen3-Coder, since corrected, writes an object as Python would. That is read as text.
        arguments = ARGUMENTS | {"options": {}} if name == "qwen3_coder_v2" else ARGUMENTS
        prompt = theirs(name, [QUESTION, answer("So.", tool_calls=[call_with(arguments)] * 2)], TOOLS)
        said = prompt[prompt.index("So.") : prompt.rindex("</tool_call>") + len("</tool_call>")]
        text, calls = parsed(ours.tool_syntax, said)
        assert (text.strip(), calls) == ("So.", [("read", arguments)] * 2)


@pytest.mark.parametrize(("name", "file"), [("laguna_v4", tiny.LAGUNA_S_TEMPLATE), ("laguna", tiny.LAGUNA_XS_TEMPLATE)])
def test_the_templates_of_the_other_tests_have_poolsides_markup(tmp_path, name, file):
    """They differ only in the text that they add to the system prompt."""
    stand_in, messages = ChatTemplate(tmp_path, {}, file.read_text("utf-8")), [SYSTEM, *WITH_CALLS[1], SYSTEM]
    for thinking in (None, True, False):
        assert stand_in.render(messages, None, thinking) == theirs(name, messages, None, thinking)
