"""Real coding agents, with the settings in docs/server.md, read a file through a scripted Laguna.

LAGUNA_LAB_AGENTS=FOLDER pytest tests/agents    # the folder has the programs claude, codex and opencode
"""

import os
import re
import subprocess
from pathlib import Path

import pytest

import laguna_lab
from .. import tiny
from ..scripted import ScriptedBackend, script
from ..served import serving
from ..test_chat import arg
from ..tiny import END, END_THINK

CONTEXT = 131_072
MANUAL = (Path(__file__).parents[2] / "docs" / "server.md").read_text("utf-8")


@pytest.fixture
def served(tmp_path, published, monkeypatch):
    config = tiny.CONFIGS["laguna-s"] | {"max_position_embeddings": CONTEXT}
    source, template = tiny.write_checkpoint(tmp_path / "long", config), published / "Laguna-S-2.1/chat_template.jinja"
    monkeypatch.setattr(ScriptedBackend, "context", CONTEXT)
    with laguna_lab.load(source, chat_template=template) as model, serving(model) as served:
        yield served


@pytest.mark.parametrize(
    ("heading", "command", "tool", "key", "value"),
    [
        ("Claude Code", "claude -p Read", "Read", "file_path", "{}"),
        ("Codex", "codex exec --skip-git-repo-check Read", "exec_command", "cmd", "cat {}"),
        ("OpenCode", "opencode run --title T Read", "read", "filePath", "{}"),
    ],
)
def test_a_loop_with_a_call(served, tmp_path, heading, command, tool, key, value):
    (home := tmp_path / "home").mkdir()
    (file := home / "note.txt").write_text("The word is heron.\n")
    settings = re.search(f"### {heading}\n.*?```sh\n(.*?)```", MANUAL, re.DOTALL)[1].replace(":8000", f":{served.port}")
    call = f"<tool_call>{tool}{arg(key, value.format(file))}</tool_call>"
    script(served.model, "Look.", END_THINK, call, END, "Seen.", END_THINK, "It is a bird.", END)
    path = os.pathsep.join([os.environ["LAGUNA_LAB_AGENTS"], os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-ec", settings + command],
        cwd=home,
        env={"HOME": str(home), "PATH": path, "OPENCODE_DISABLE_MODELS_FETCH": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert "It is a bird." in done.stdout, done.stdout + done.stderr
    latest, stats = tiny.latest(served.model), served.model.stats
    prompt = served.model.tokenizer.decode(latest.tokens[: latest.prompt_length])
    assert f"<think>Look.</think>{call}" in prompt
    assert "The word is heron." in prompt.rpartition("<tool_response>")[2]
    assert stats.prefill_tokens < latest.prompt_length  # nothing was computed twice
