"""The installed command as a process of its own: its pipes, and the signals that end it."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import laguna_lab
from .marks import WINDOWS
from .served import HELLO, Served

pytestmark = pytest.mark.thorough

COMMAND = Path(sysconfig.get_path("scripts")) / "laguna-lab"


def test_nano_chats_through_pipes_in_utf8(tmp_path):
    """The template sends the question back in its error, so what was read can be seen."""
    (template := tmp_path / "echo.jinja").write_text(
        "{% if 'é' in messages[-1].content or 'Ã' in messages[-1].content %}"
        "{{ raise_exception(messages[-1].content) }}{% endif %}{{ messages[0].content }}",
        "utf-8",
    )
    with laguna_lab.load("nano", chat_template=template) as model:
        events = model.chat([{"role": "user", "content": "def main"}], temperature=0, max_tokens=8)
        expected = "".join(event.text for event in events if event.kind == "text")
    flags = "--chat-template", template, "--temperature", "0", "--max-tokens", "8"
    typed = "\ufeffdef main\r\ncafé 湖\r\n" if WINDOWS else "def main\ncafé 湖\n"
    done = subprocess.run([COMMAND, "chat", "nano", *flags], input=typed.encode(), capture_output=True, timeout=300)
    assert expected.strip()
    assert done.stdout.decode().splitlines() == (expected + "\n").splitlines()
    assert "café 湖" in done.stderr.decode()


NO_ROOM = """
import resource
from laguna_lab.apps.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # no file can grow
main()
"""


@pytest.mark.skipif(WINDOWS, reason="Windows cannot limit a file's size")
def test_nano_chats_on_a_full_disk(tmp_path):
    """Its log, its usage profile and its prefix all fail to be written."""
    with laguna_lab.load("nano", profile=False) as model:
        expected = "".join(event.text for event in model.chat(HELLO, temperature=0, max_tokens=8))
    command = [sys.executable, "-c", NO_ROOM, "chat", "nano", "--temperature", "0", "--max-tokens", "8"]
    with (tmp_path / "log").open("w") as log:
        done = subprocess.run(
            [*command, "--prefix-cache", "1GB"],
            input=b"Hello\nHello\n",
            stdout=subprocess.PIPE,
            stderr=log,
            timeout=300,
        )
    assert (done.returncode, (tmp_path / "log").read_text()) == (0, "")
    assert done.stdout.decode().startswith(expected + "\n")


# Windows sends Ctrl-Break only within a console, which a test may lack. So the server raises it, once a file appears.
BREAK_ON_CUE = """
import os, signal, sys, threading, time
from laguna_lab.apps.cli import main
def watch(cue):
    while not os.path.exists(cue):
        time.sleep(0.05)
    signal.raise_signal(signal.SIGBREAK)
threading.Thread(target=watch, args=[sys.argv.pop(1)], daemon=True).start()
main()
"""


def test_nano_serves_and_saves_its_profile_when_told_to_end(tmp_path, models_folder):
    command = [sys.executable, "-c", BREAK_ON_CUE, tmp_path / "cue"] if WINDOWS else [COMMAND]
    with subprocess.Popen(
        [*command, "serve", "nano", "--port", "0"], stderr=subprocess.PIPE, encoding="utf-8"
    ) as server:
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r":(\d+)/v1", line)))
            status, answer = Served(None, port).ask("/v1/chat/completions", {"messages": HELLO, "max_tokens": 3})
            assert (status, answer["usage"]["completion_tokens"]) == (200, 3)
            (tmp_path / "cue").touch() if WINDOWS else server.terminate()
            assert server.wait(60) == 0
        finally:
            server.kill()
    assert len(list(models_folder.glob(".profiles/*.json"))) == 1


HANG_UP = """
import signal, sys
from laguna_lab.system.process import interrupt_on_termination
signal.signal(signal.SIGHUP, getattr(signal, sys.argv[1]))
interrupt_on_termination()
try:
    signal.raise_signal(signal.SIGHUP)
    print("goes on")
except KeyboardInterrupt:
    signal.raise_signal(signal.SIGHUP)
    print("cleans up")
"""


@pytest.mark.skipif(WINDOWS, reason="Windows has no SIGHUP")
@pytest.mark.parametrize(("inherited", "outcome"), [("SIG_DFL", "cleans up"), ("SIG_IGN", "goes on")])
def test_a_hangup_interrupts_once_unless_it_is_ignored_as_under_nohup(inherited, outcome):
    assert subprocess.check_output([sys.executable, "-c", HANG_UP, inherited], text=True).strip() == outcome
