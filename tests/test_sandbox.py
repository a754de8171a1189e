"""Chat templates that would hang or fill the memory, and honest ones that must not be taken for those."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from types import MappingProxyType

import pytest

from laguna_lab import LagunaError, load
from laguna_lab.apps.ui.host import Host
from laguna_lab.system.limited import LimitedChild
from laguna_lab.text import renderer, sandbox
from laguna_lab.text.template import ChatTemplate
from .marks import WINDOWS, thorough
from .served import HELLO, serving
from .test_chat import TEMPLATES
from .test_ui import answer

LOOP = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"


def allow(monkeypatch, **limits):
    monkeypatch.setattr(sandbox, "BASE", sandbox.BASE._replace(**limits))


def render(folder, source, messages=HELLO, **options):
    return ChatTemplate(folder, {}, source).render(messages, **options)


def doubling(start, step):
    return f"{{% set ns = namespace(s={start}) %}}{{% for i in range(30) %}}{{% set ns.s = {step} %}}{{% endfor %}}"


@pytest.mark.parametrize(
    "case",
    [
        (LOOP, "still runs"),
        ("{{ 9 ** (9 ** 9) }}", "still runs"),  # one operation, and while the template is compiled
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "calls itself"),
        ("a{% include 'default' %}", "calls itself"),
        ("{{ ('%1500000000s' % 'a') | length }}", "needs more than 64 MB"),
        ("{% set s = 'x' * 3000000 %}{{ ([s] * 400) | join | length }}", "needs more than 64 MB"),
        ("{{ ('x' * 10 ** 18) | length }}", "needs more memory than there is"),
        ("{{ 'x' * (5000000 + messages | length) }}", "writes more than 4 MB"),
        *thorough(
            [
                ("{% macro f(n) %}{% if n and (f(n - 1) or f(n - 1)) %}{% endif %}{% endmacro %}{{ f(60) }}", "still"),
                ("{% for m in messages recursive %}{{ loop(messages) }}{% endfor %}", "calls itself"),
                (doubling(3, "ns.s * ns.s"), "still runs"),
                ("{{ '{:1500000000}'.format('a') | length }}", "needs more"),
                ("{{ 'x' | center(1500000000) | length }}", "needs more"),
                ("{% set s = 'x' * 30000 %}{{ s.replace('x', s) | length }}", "needs more"),
                ("{{ ([['x' * 3000000] * 20] * 20) | tojson | length }}", "needs more"),
                (doubling("'x'", "ns.s ~ ns.s"), "needs more"),
                ("{{ raise_exception('x' * 5000000) }}", "writes more"),
            ]
        ),
    ],
    ids=lambda case: case[0][:40],
)
def test_a_runaway_template_is_stopped_on_any_thread(tmp_path, monkeypatch, case):
    source, why = case
    allow(monkeypatch, cpu_seconds=0.1 if "still" in why else 60)
    with ThreadPoolExecutor(1) as thread, pytest.raises(LagunaError, match=f"was stopped: it {why}"):
        thread.submit(render, tmp_path, source, HELLO).result()


def test_a_long_conversation_gets_more_time_memory_and_text(tmp_path, monkeypatch):
    allow(monkeypatch, cpu_seconds=0, memory_bytes=0)
    source = (
        "{% set ns = namespace(all='') %}{% for m in messages %}{% set ns.all = ns.all ~ m.content %}"
        "{% for later in messages[loop.index:] if later.role == 'tool' %}{% endfor %}{% endfor %}{{ ns.all }}"
    )
    content = "x" * 250_000 + "😀"  # with which Python takes four bytes for each character
    conversation = {"messages": [{"role": "user", "content": content}] * 20}
    assert sandbox.render({"a": source}, "a", {}, conversation, date.today()) == content * 20


def test_a_large_model_file_earns_no_more(tmp_path):
    padded = ChatTemplate(tmp_path, {"padding": "x" * 1_000_000}, "{{ padding * 5 }}")
    with pytest.raises(LagunaError, match="writes more than 4 MB"):
        padded.render(HELLO)


def test_threads_share_one_process_and_get_their_own_text(tmp_path):
    template = ChatTemplate(tmp_path, {}, "{{ messages[0].content }}")
    template.render(HELLO)
    first, texts = sandbox._child._process, [f"{n}\r\n\0é\ud800\u2028" * n for n in range(1, 200)]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda text: template.render([{"role": "user", "content": text}]), texts)) == texts
    assert sandbox._child._process is first


def test_a_message_may_hold_more_than_json(tmp_path):
    message = HELLO[0] | {"day": date(2026, 1, 2), "more": MappingProxyType({"a": 1})}
    assert render(tmp_path, "{{ messages[0].day }} {{ messages[0].more.a }}", [message]) == "2026-01-02 1"


def test_an_interrupted_request_leaves_no_reply_for_the_next(tmp_path, monkeypatch):
    def interrupt(limit):
        raise KeyboardInterrupt

    render(tmp_path, "started")
    with monkeypatch.context() as patched:
        patched.setattr(sandbox._child._child.stdout, "readline", interrupt)
        with pytest.raises(KeyboardInterrupt):
            render(tmp_path, "first")
    assert render(tmp_path, "second") == "second"


def test_a_process_that_has_died_is_replaced_and_one_that_cannot_start_is_named(tmp_path, monkeypatch):
    render(tmp_path, "started")
    sandbox._child._child.kill()
    sandbox._child._child.wait()
    assert render(tmp_path, "again") == "again"
    monkeypatch.setattr(sandbox, "_child", LimitedChild(tmp_path / "absent.py"))
    with pytest.raises(LagunaError, match="Cannot run the model's chat template: .* could not run .*absent.py"):
        render(tmp_path, "never")


def test_the_process_outlives_ctrl_c_and_ends_with_its_input():
    with subprocess.Popen(
        [sys.executable, "-P", renderer.__file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        pid = int(child.stdout.readline())
        if not WINDOWS:
            os.kill(pid, signal.SIGINT)
        reply, _ = child.communicate(b'[1, [{"a": "{{ x }}"}, "a", {}, "2026-01-02"], {"x": 5}]\n', 30)
    assert (reply, child.returncode) == (b'{"text": "5"}\n', 0)


FEATURES = """{% macro box(text) %}[{{ text | trim | replace('a', 'b') }}{{ caller() if caller }}]{% endmacro %}
{% for m in messages if m.content %}{{ loop.revindex * '-' }}{{ box(m.content) }}
{% if loop.index > 2 %}{% break %}{% endif %}
{% else %}none{% endfor %}{% call box(' a ') %}{{ nothing }}{{ nothing | default(2 ** 5 % 7) }}{% endcall %}
{% filter upper | indent(2, first=true) %}a{{ '\\n' ~ [1, none] }}{% endfilter %}
{% set s | center(5) %}x{% endset %}{{ s }}
{{ messages | map(attribute='role') | join(', ') }}{{ '/'.join(['a', 'b']).zfill(5) }}{{ [1, 2] | join(0) }}
{% autoescape true %}<b>{{ '<' }}{{ '<' | safe }}{% endautoescape %}"""


@pytest.mark.parametrize("file", [*TEMPLATES, None])
def test_the_process_changes_no_character(file):
    sources = {"default": file.read_text("utf-8") if file else FEATURES}
    call = {"function": {"name": "read", "arguments": {"path": "a.py", "n": [1]}}}
    turn = [*HELLO, {"role": "assistant", "content": "a", "tool_calls": [call]}, {"role": "tool", "content": "<b>"}]
    variables = {"messages": turn * 2, "tools": [call], "add_generation_prompt": True}
    expected = renderer.environment(sources).get_template("default").render(variables)
    assert sandbox.render(sources, "default", {}, variables, date.today()) == expected


def test_every_front_names_the_template_and_goes_on(cli, container, tmp_path, monkeypatch):
    allow(monkeypatch, cpu_seconds=0.2)
    (file := tmp_path / "loop.jinja").write_text("{% if messages[0].content == 'Hello' %}" + LOOP + "{% endif %}a")
    code, _, err = cli("chat", container(), "--chat-template", file, typed="Hello\n")
    assert (code, err.count("\n"), "template was stopped" in err) == (1, 1, True)

    with load(container(), chat_template=file) as model, serving(model, {"max_tokens": 1}) as served:
        status, body = served.ask("/v1/chat/completions", {"messages": HELLO})
        assert (status, "template was stopped" in body["error"]["message"]) == (400, True)
        assert served.chat([{"role": "user", "content": "Hi"}]).usage.completion_tokens == 1

    host = Host(str(container()), {"chat_template": file, "profile": False})
    host.switch(host.first).join()
    assert "template was stopped" in answer(host).error
    host.close()
