"""Small chat templates in the styles of other families, each with its added tokens and what its models write."""

import json
from typing import NamedTuple

from laguna_lab.weights.container.verify import accept_edits
from . import tiny

_JSON_CALL = r"""{{ '<tool_call>\n{"name": "' ~ call.name ~ '", "arguments": ' ~ call.arguments | tojson }}
    {{- '}\n</tool_call>' }}"""
_FUNCTION_CALL = r"""{{ "<tool_call>\n<function=" ~ call.name ~ ">\n" }}
    {%- for key, value in call.arguments.items() -%}
      {{ "<parameter=" ~ key ~ ">\n" ~ (value | tojson if value is mapping else value) ~ "\n</parameter>\n" }}
    {%- endfor -%}
    {{ "</function>\n</tool_call>" }}"""
_NO_REASONING = r'"<think>\n\n</think>\n\n" if enable_thinking is false'


def _chatml(call, gap, opening="", check=""):
    """With an `opening` it reasons, and shows only the reasoning that came after the last question."""
    thought = r"""{{ "<think>\n" ~ m.reasoning_content ~ "\n</think>\n\n"
        if m.reasoning_content and "user" not in messages[loop.index:] | map(attribute="role") }}"""
    return rf"""{{{{ "<|im_start|>system\n" ~ tools | tojson ~ "<|im_end|>\n" if tools }}}}
{{%- for m in messages -%}}
  {check}{{{{ "<|im_start|>" ~ m.role ~ "\n" }}}}{thought if opening else ""}{{{{ m.content }}}}
  {{%- for call in m.tool_calls | map(attribute="function") -%}}
    {{{{ "\n" if not loop.first else "{gap}" if m.content }}}}{call}
  {{%- endfor -%}}
  {{{{ "<|im_end|>\n" }}}}
{{%- endfor -%}}
{{{{ "<|im_start|>assistant\n" ~ ({opening or '""'}) if add_generation_prompt }}}}"""


_SYSTEM_FIRST = """{{ raise_exception("System comes first") if m.role == "system" and not loop.first }}
  {{- raise_exception("No user query") if "user" not in messages | map(attribute="role") }}"""
_ROLE_TOKENS = """{{ "<|system|>" ~ tools | tojson if tools }}
{%- for m in messages -%}
  <|{{ "observation" if m.role == "tool" else m.role }}|>
  {%- if m.role == "assistant" -%}
    {%- set is_past = "user" in messages[loop.index:] | map(attribute="role") -%}
    <think>{{ m.reasoning_content if clear_thinking is false or not is_past }}</think>
  {%- endif -%}
  {{ m.content }}
  {%- for call in m.tool_calls | map(attribute="function") -%}
    <tool_call>{{ call.name }}
    {%- for key, value in call.arguments.items() -%}
      <arg_key>{{ key }}</arg_key><arg_value>{{ value if value is string else value | tojson }}</arg_value>
    {%- endfor -%}
    </tool_call>
  {%- endfor -%}
{%- endfor -%}
<|assistant|><think>{{ "</think>" if enable_thinking is false }}"""
_TWO_ROLES = r"""{%- for m in messages -%}
  {{ raise_exception("Roles must alternate") if m.role != loop.cycle("user", "assistant") -}}
  {{ "<start_of_turn>" ~ loop.cycle("user", "model") ~ "\n" ~ m.content ~ "<end_of_turn>\n" }}
{%- endfor -%}
{{ "<start_of_turn>model\n" }}"""


def json_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def parameter(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>\n"


def function_call(name, **arguments):
    parameters = "".join(parameter(*each) for each in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def arg_call(name, **arguments):
    tagged = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items())
    return f"<tool_call>{name}{tagged}</tool_call>"


class Style(NamedTuple):
    template: str
    added: list
    end: str  # of an answer
    call_end: str = ""  # of an answer with calls
    call: object = None
    gaps: tuple = ("", "")  # before the first call that follows text, and before a further one
    thought: str = ""  # how its model writes the reasoning {}


_CALLS = ["<tool_call>", "</tool_call>"]
_CHATML = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", *_CALLS], "<|im_end|>", "<|im_end|>"
STYLES = {
    "qwen2.5": Style(_chatml(_JSON_CALL, r"\n"), *_CHATML, json_call, ("\n", "\n")),
    "qwen3": Style(
        _chatml(_JSON_CALL, r"\n", _NO_REASONING), *_CHATML, json_call, ("\n", "\n"), "<think>\n{}\n</think>\n\n"
    ),
    "qwen3.5": Style(
        _chatml(_FUNCTION_CALL, r"\n\n", _NO_REASONING + r' else "<think>\n"', _SYSTEM_FIRST),
        *(*_CHATML, function_call, ("\n\n", "\n"), "{}\n</think>\n\n"),
    ),
    "glm": Style(
        _ROLE_TOKENS,
        ["<|user|>", "<|assistant|>", "<|observation|>", "<think>", "</think>", *_CALLS, "<arg_key>", "</arg_value>"],
        *("<|user|>", "<|observation|>", arg_call, ("", ""), "{}</think>"),
    ),
    "gemma2": Style(_TWO_ROLES, ["<start_of_turn>", "<end_of_turn>"], "<end_of_turn>"),
}


def write_style(folder, style):
    """Give a tiny model this style's text files. They name one stop, <|endoftext|>, which is not how its turns end."""
    tokenizer = json.loads(tiny.byte_tokenizer().to_str()) | {"added_tokens": [], "post_processor": None}
    tokenizer = tiny.Tokenizer.from_str(json.dumps(tokenizer))
    tokenizer.add_special_tokens(["<|endoftext|>", *(each for each in style.added if "|" in each or "turn" in each)])
    tokenizer.add_tokens([each for each in style.added if tokenizer.token_to_id(each) is None])
    tokenizer.save(str(folder / "tokenizer.json"))
    tiny.write_json(folder / "tokenizer_config.json", {"eos_token": "<|endoftext|>"})
    tiny.write_json(folder / "generation_config.json", {"eos_token_id": tokenizer.token_to_id("<|endoftext|>")})
    (folder / "chat_template.jinja").write_text(style.template, encoding="utf-8")
    accept_edits(folder / "manifest.json")
    return folder
