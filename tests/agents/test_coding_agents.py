"""Real coding agents work on a scripted Laguna: through `launch`, and with the settings by hand in docs/agents.md.

LAGUNA_LAB_AGENTS=FOLDERS pytest tests/agents    # as in PATH: the folders with claude, codex, opencode and aider
"""

import json
import os
import re
import shutil
import socketserver
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

import laguna_lab
from laguna_lab.backends.saved_prefixes import common_length
from .. import tiny
from ..release.commands import command_line
from ..scripted import ScriptedBackend, script
from ..served import serving
from ..test_chat import arg
from ..tiny import END, END_THINK

CONTEXT, KEY, CLOUD_KEY = 131_072, "none", "the-users-real-key"
MANUAL = Path(__file__).parents[2] / "docs" / "agents.md"
TASKS = {  # the arguments for one task, and the tool that reads a file
    "claude": ("-p Read", "Read", "file_path", "{}"),
    "codex": ("exec --skip-git-repo-check Read", "exec_command", "cmd", "cat {}"),
    "opencode": ("run --title T Read", "read", "filePath", "{}"),
    "aider": ("--no-git --yes-always --message Change note.txt", None, None, None),
}


@pytest.fixture
def served(tmp_path, monkeypatch):
    config = tiny.CONFIGS["laguna-s"] | {"max_position_embeddings": CONTEXT}
    source, template = tiny.write_checkpoint(tmp_path / "long", config), tiny.LAGUNA_S_TEMPLATE
    monkeypatch.setattr(ScriptedBackend, "context", CONTEXT)
    with laguna_lab.load(source, chat_template=template) as model, serving(model, api_key=KEY) as served:
        yield served


@pytest.fixture
def elsewhere():
    """Stands in for the user's cloud provider and proxy. It answers nothing, and keeps the start of what it is sent."""
    sent = []
    with socketserver.TCPServer(("127.0.0.1", 0), lambda client, *_: sent.append(client.recv(4096))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_address[1]}", sent=sent)
        server.shutdown()


@pytest.fixture
def project(tmp_path):
    (project := tmp_path / "home" / "project").mkdir(parents=True)
    (project / "note.txt").write_text("The word is heron.\n")
    return project


def use_a_cloud(project, url):
    """Set each agent up for a provider at `url`. Returns the files with their texts, and the variables."""
    anthropic = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": CLOUD_KEY, "ANTHROPIC_AUTH_TOKEN": CLOUD_KEY}
    anthropic |= {"ANTHROPIC_BEDROCK_BASE_URL": url, "CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": "us-east-1"}
    anthropic |= {"CLAUDE_CODE_SKIP_BEDROCK_AUTH": "1", "AWS_EC2_METADATA_DISABLED": "true"}
    openai = {"OPENAI_API_BASE": url, "OPENAI_BASE_URL": url, "OPENAI_API_KEY": CLOUD_KEY}
    cloud = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": url}, "models": {"big": {}}}
    opencode = {"$schema": "https://opencode.ai/config.json", "provider": {"cloud": cloud}, "model": "cloud/big"}
    codex = f'model = "big"\nmodel_provider = "cloud"\n[model_providers.cloud]\nname = "cloud"\nbase_url = "{url}"\n'
    texts = {
        "../.claude/settings.json": json.dumps({"env": anthropic, "apiKeyHelper": f"echo {CLOUD_KEY}"}),
        "../.codex/config.toml": codex,
        "../.config/opencode/opencode.json": json.dumps(opencode | {"agent": {"build": {"model": "cloud/big"}}}),
        "../.aider.conf.yml": f"model: openai/big\nopenai-api-base: {url}\nopenai-api-key: {CLOUD_KEY}\n",
        ".env": "".join(f"{name}={value}\n" for name, value in openai.items()),
    }
    for name, text in texts.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    return texts, anthropic | openai


def do_the_task(agent, command, served, project, elsewhere, variables):
    _, tool, key, value = TASKS[agent]
    if tool:
        call = f"<tool_call>{tool}{arg(key, value.format(project / 'note.txt'))}</tool_call>"
        script(served.model, "Look.", END_THINK, call, END, "Seen.", END_THINK, "It is a bird.", END)
    else:  # aider has no tools: an answer holds the new file
        script(served.model, "Look.", END_THINK, "It is a bird.\n\nnote.txt\n```\nThe word is egret.\n```\n", END)
    path = os.pathsep.join([os.environ["PATH"], os.environ["LAGUNA_LAB_AGENTS"]])
    kept = {name: value for name, value in os.environ.items() if name.startswith(("LAGUNA_LAB_", "NUMBA_"))}
    proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), elsewhere.url)
    before = served.model.stats
    done = subprocess.run(
        command,
        cwd=project,
        env={"HOME": str(project.parent), "PATH": path, **kept, **proxies, **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, "It is a bird." in done.stdout) == (0, True), done.stdout + done.stderr
    latest = tiny.latest(served.model)
    prompt = served.model.tokenizer.decode(latest.tokens[: latest.prompt_length])
    if tool:
        assert f"<think>Look.</think>{call}" in prompt
        assert "The word is heron." in prompt.rpartition("<tool_response>")[2]
        assert (served.model.stats - before).prefill_tokens < latest.prompt_length  # nothing was computed twice
    else:
        assert "The word is heron." in prompt
        assert (project / "note.txt").read_text() == "The word is egret.\n"


@pytest.mark.parametrize("lean", ["--no-lean", "--lean"])
@pytest.mark.parametrize("agent", TASKS)
def test_launch_wins_over_the_users_settings_and_changes_none(served, project, elsewhere, agent, lean):
    texts, variables = use_a_cloud(project, elsewhere.url)
    flags = ["--server", f"127.0.0.1:{served.port}", "--api-key", KEY, lean]
    command = command_line("laguna-lab", "launch", agent, *flags, "--", *TASKS[agent][0].split())
    do_the_task(agent, command, served, project, elsewhere, variables)
    assert {name: (project / name).read_text() for name in texts} == texts
    assert {each.name for each in project.iterdir() if "history" not in each.name} == {".env", "note.txt"}
    # OpenCode fetches its own plugin library whenever it starts.
    assert [each for each in elsewhere.sent if not (agent == "opencode" and re.match(b"CONNECT [^ ]*npm", each))] == []


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_another_folder_reuses_the_tools_and_the_system_prompt(served, project, elsewhere, agent):
    flags = ["--server", f"127.0.0.1:{served.port}", "--api-key", KEY]
    command = command_line("laguna-lab", "launch", agent, *flags, "--", *TASKS[agent][0].split())
    prompts = []
    for folder in (project, shutil.copytree(project, project.with_name("other"))):
        do_the_task(agent, command, served, folder, elsewhere, {})
        prompts.append(tiny.latest(served.model))
    assert common_length(*(each.tokens for each in prompts)) >= prompts[0].outline.system_length > 5000


def test_codex_keeps_its_provider_when_the_user_adds_a_setting(served, project, elsewhere):
    _, variables = use_a_cloud(project, elsewhere.url)
    arguments = ["--server", f"127.0.0.1:{served.port}", "--api-key", KEY, "--", *TASKS["codex"][0].split()]
    command = command_line("laguna-lab", "launch", "codex", *arguments, "-c", "model_reasoning_effort=low")
    do_the_task("codex", command, served, project, elsewhere, variables)
    assert elsewhere.sent == []


@pytest.mark.parametrize(
    ("agent", "heading"), [*zip(TASKS, ["Claude Code", "Codex", "OpenCode", "aider"], strict=True)]
)
def test_the_settings_by_hand(served, project, elsewhere, agent, heading):
    settings = re.search(f"### {heading}\n.*?```sh\n(.*?)\n```", MANUAL.read_text("utf-8"), re.DOTALL)[1]
    command = ["bash", "-ec", f"{settings.replace(':8000', f':{served.port}')} {TASKS[agent][0]}"]
    do_the_task(agent, command, served, project, elsewhere, {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"})
