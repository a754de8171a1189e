import itertools
import random
from pathlib import Path

import pytest
from tokenizers import Tokenizer as LibraryTokenizer
from tokenizers import decoders, models, pre_tokenizers

from laguna_lab import LagunaError
from laguna_lab.text import tokenizer as tokenizer_module
from laguna_lab.text.reasoning import ReasoningParser
from laguna_lab.text.streaming import Detokenizer, MarkerSearch
from laguna_lab.text.template import ChatTemplate
from laguna_lab.text.tokenizer import Tokenizer
from . import tiny

HELLO = [{"role": "user", "content": "Hello"}]


def cuts(text):
    """Every way to cut a text in three, and a character at a time."""
    pairs = itertools.combinations_with_replacement(range(len(text) + 1), 2)
    return [list(text), *([text[:a], text[a:b], text[b:]] for a, b in pairs)]


def test_any_bytes_stream_to_what_they_decode_to(model):
    chance, decode = random.Random(0), model.tokenizer.decode
    for _ in range(300):
        ids = model.tokenizer.encode("".join(chance.choices("aé漢🙂 \ufffd", k=8)))
        ids.insert(chance.randrange(len(ids)), chance.randrange(tiny.VOCAB))
        stream = Detokenizer(model.tokenizer, [])
        assert "".join(map(stream.add, ids)) + stream.rest() == decode(ids)


def test_a_long_run_of_bad_bytes_streams_to_what_it_decodes_to(model):
    chance = random.Random(0)
    lead, *rest = model.tokenizer.encode("漢")
    for _ in range(30):
        ids = [each for _ in range(6) for each in [lead] * chance.randrange(40) + rest[: chance.randrange(3)]]
        stream = Detokenizer(model.tokenizer, [])
        assert "".join(map(stream.add, ids)) + stream.rest() == model.tokenizer.decode(ids)


@pytest.mark.parametrize("kind", ["nano", "prefix space", "one word"])
def test_a_long_text_gives_the_same_tokens_window_by_window(tmp_path, monkeypatch, kind):
    whole = LibraryTokenizer.from_file(str(Path(__file__).parents[1] / "data/nano/tokenizer.json"))
    if kind != "nano":
        whole.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True, use_regex=kind != "one word")
    whole.save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setattr(tokenizer_module, "WINDOW", 500)
    ours, chance = Tokenizer(tmp_path / "tokenizer.json"), random.Random(0)
    words = ["def", " return", "\n", "    ", "'s", "🙂", "漢", "<think>", "1234", "a" * 300, " " * 300, "(", "self."]
    for _ in range(20):
        text = "".join(chance.choices(words, [9] * 9 + [0.1, 0.1, 9, 9], k=2000))
        assert ours.encode(text) == (ids := whole.encode(text, add_special_tokens=False).ids)
        assert ours.encode(text, len(ids)) == ids
        word = "".join(chance.choices(chance.choice(["a", " ", "ab", "self", "-=", "漢é"]), k=9000)) + "x"
        assert ours.encode(word) == whole.encode(word, add_special_tokens=False).ids
    with pytest.raises(LagunaError, match="more than 100 tokens"):
        ours.encode(text, 100)


def small_tokenizer(folder, words, decoder):
    tokenizer = LibraryTokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, words[0]))
    tokenizer.decoder = decoder
    tokenizer.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder / "tokenizer.json")


def test_a_bad_byte_after_a_character_in_fallback_bytes_does_not_end_the_stream(tmp_path):
    stream = Detokenizer(small_tokenizer(tmp_path, ["a", "<0xC3>", "<0xA9>"], decoders.ByteFallback()), [0])
    assert [*map(stream.add, [1, 2, 1, 0, 1, 2, 1]), stream.rest()] == ["", "é", "", "\ufffda", "", "é", "", "\ufffd"]


def test_the_first_token_keeps_its_leading_space(tmp_path):
    stream = Detokenizer(small_tokenizer(tmp_path, ["▁Hello", "▁world"], decoders.Metaspace()), [0])
    assert [stream.add(1), stream.add(1)] == [" world", " world"]


def test_a_marker_is_found_however_the_text_is_cut():
    for pieces in cuts("x aab aabcd"):
        search, out = MarkerSearch(["aabcd", "bc"]), ""
        for piece in pieces:
            text, after = search.add(piece)
            out += text
            if after is not None:
                break
        assert out == "x aab aa"


@pytest.mark.parametrize(
    ("place", "said", "reasoning", "text"),
    [
        ("reasoning", "a < b</think>Yes </think>", "a < b", "Yes </think>"),
        ("reasoning", "</think>\nYes", "", "\nYes"),
        ("reasoning", "Hm.</think></think>\n</think>Done.", "Hm.", "Done."),
        ("reasoning", "cut off </thi", "cut off </thi", ""),
        ("start", "Use <think>a</think>", "", "Use <think>a</think>"),
        ("start", "\n<think>a</think>b", "a", "b"),
        ("start", "</think>b", "", "b"),
        ("start", " <thin", "", " <thin"),
        ("answer", "<think>a</think>", "", "<think>a</think>"),
    ],
)
def test_reasoning_is_told_from_the_answer(place, said, reasoning, text):
    for pieces in cuts(said):
        parser = ReasoningParser(place)
        parts = [*map(parser.add, pieces), parser.finish()]
        assert ["".join(each) for each in zip(*parts, strict=True)] == [reasoning, text]


def test_a_tokenizers_own_truncation_and_padding_are_off(tmp_path):
    saved = tiny.byte_tokenizer()
    saved.enable_truncation(4)
    saved.enable_padding(length=50)
    saved.save(str(tmp_path / "tokenizer.json"))
    assert len(Tokenizer(tmp_path / "tokenizer.json").encode("a" * 20)) == 20


def template(folder, source):
    (folder / "chat_template.jinja").write_text(source)
    return ChatTemplate(folder, {})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("a{% include 'tokenizer.json' %}", "TemplateNotFound"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "TemplateSyntaxError"),
    ],
)
def test_a_template_runs_in_the_sandbox(tmp_path, source, message):
    with pytest.raises(LagunaError, match=message):
        template(tmp_path, source).render(HELLO)


def test_what_a_template_would_drop_is_converted_or_refused(tmp_path):
    chat = template(
        tmp_path, "{% for m in messages %}{{ m.role }}:{{ m.reasoning_content }}:{{ m.content }};{% endfor %}"
    )
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}, {"role": "assistant", "content": None, "reasoning": "r"}]
    assert chat.render(messages) == "system::ab;assistant:r:;"
    image = [{"type": "image_url", "image_url": {}}]
    for bad in ([], "Hello", ["Hello"], [{"role": "robot", "content": "a"}], [{"role": "user", "content": image}]):
        with pytest.raises(LagunaError, match="[Mm]essage"):
            chat.render(bad)
    with pytest.raises(LagunaError, match="no place for tools"):
        chat.render(HELLO, tools=[{"name": "f"}])
    with pytest.raises(LagunaError, match="no switch for thinking"):
        chat.render(HELLO, thinking=True)


def test_where_a_template_is_found(tmp_path):
    with pytest.raises(LagunaError, match="no chat template"):
        ChatTemplate(tmp_path, {}).render(HELLO)
    named = [
        {"name": "default", "template": "{{ bos_token }}"},
        {"name": "tool_use", "template": "{{ tools | tojson }}"},
    ]
    tiny.write_json(tmp_path / "tokenizer_config.json", {"chat_template": named, "bos_token": {"content": "<s>"}})
    assert ChatTemplate(tmp_path, {}).render(HELLO) == "<s>"
    assert ChatTemplate(tmp_path, {}).render(HELLO, [{"z": "<é>", "a": 1}]) == '[{"z": "<é>", "a": 1}]'
    assert template(tmp_path, "the file wins").render(HELLO) == "the file wins"
