"""`launch`, with a stand-in for the agent. tests/agents has the real ones."""

import http.server
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import laguna_export
from laguna_lab.apps.cli import first_prompt, launch
from laguna_lab.apps.cli.agents import AGENTS, Connection
from laguna_lab.apps.cli.launch_server import Server
from laguna_lab.system import consent, ports
from .marks import WINDOWS, thorough
from .release.commands import command_line
from .served import serving, until
from .test_hub import NAME, hub  # noqa: F401


def process_test(test):
    return pytest.mark.thorough(pytest.mark.skipif(WINDOWS, reason="It needs a shell script and signals")(test))


@pytest.fixture(autouse=True)
def usual_ports(tmp_path, monkeypatch):
    """usual_ports(serve=N, app=N) saves where `launch` looks. By default, at a port that this test holds."""
    monkeypatch.setenv("LAGUNA_LAB_SETTINGS", str(path := tmp_path / "settings.toml"))
    monkeypatch.delenv("LAGUNA_LAB_API_KEY", raising=False)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))

        def save(first="", serve=held.getsockname()[1], app=held.getsockname()[1], last=""):  # noqa: B008
            path.write_text(f"{first}\n[app]\nport = {app}\n[serve]\nport = {serve}\n{last}")

        save()
        yield save


@pytest.fixture
def ran(monkeypatch):
    """Every agent is installed, and is recorded in place of being run."""
    runs = []
    monkeypatch.setattr(launch.shutil, "which", lambda name: name)
    monkeypatch.setattr(launch, "interrupt_on_termination", lambda: None)
    monkeypatch.setattr(launch, "run_in_foreground", lambda *run: runs.append(run) or 7)
    return runs


@contextmanager
def answering(*answers):
    """Another program's server. It gives these statuses and bodies in turn, and records each request's headers."""
    seen, answers = [], list(answers)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(str(self.headers))
            status, body = answers.pop(0) if len(answers) > 1 else answers[0]
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode() if isinstance(body, dict) else body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(port=server.server_port, seen=seen)
        server.shutdown()


def test_a_missing_agent_gets_its_install_command_before_any_model_is_converted(cli, monkeypatch, models_folder):
    monkeypatch.setenv("PATH", "")
    code, _, err = cli("launch", "Codex", "nano")
    assert (code, err.endswith("Install it with: npm install -g @openai/codex\n")) == (1, True)
    assert not models_folder.exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cursor nano", "one of claude, codex, opencode, aider"),
        ("claude -- nano", "Name a model"),
        ("claude nano -p", "No such option"),
        ("claude nano --server ftp://x", "an address such as"),
        ("claude nano --ram 1MB", "Set ram to"),
    ],
)
def test_a_mistake_is_one_line(cli, ran, line, message):
    code, _, err = cli("launch", *line.split())
    assert (code > 0, err.count("\n"), message in err, ran) == (True, 1, True, [])


@pytest.mark.parametrize("command", ["serve", *thorough(["app"])])
def test_the_running_server_is_used(cli, ran, model, usual_ports, monkeypatch, command):
    for name in ("ANTHROPIC_API_KEY", "CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_OAUTH_TOKEN", "OPENAI_API_KEY", "EDITOR"):
        monkeypatch.setenv(name, "the user's")
    monkeypatch.setenv("no_proxy", "intranet")
    with serving(model, api_key="secret") as served:
        usual_ports(**{command: served.port})
        assert "needs its key" in cli("launch", "claude")[2]
        usual_ports("api_key = 'secret'" * (command == "app"), **{command: served.port}, last="api_key = 'secret'")
        code, out, err = cli("launch", "claude", "--lean", "--ram", "1GB", "--", "-p", "--", "--lean")
    [(arguments, variables)] = ran
    assert (code, out, arguments[-4:]) == (7, "", ["--bare", "-p", "--", "--lean"])
    assert [name for name, value in variables.items() if value == "the user's"] == ["EDITOR"]
    assert variables["ANTHROPIC_BASE_URL"] == f"http://127.0.0.1:{served.port}"
    assert (variables["ANTHROPIC_AUTH_TOKEN"], variables["NO_PROXY"]) == ("secret", "intranet,127.0.0.1")
    assert variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == str(model.context)
    assert "no effect without `--server new`: ram." in err
    assert "secret" not in err


def test_a_server_with_another_model_is_named(cli, ran, model, usual_ports):
    with serving(model) as served:
        usual_ports(serve=served.port)
        code, _, err = cli("launch", "aider", "nano")
        assert (code, ran, f"serves {model.name}, not nano. Leave" in err) == (1, [], True)
        usual_ports("model = 'nano'", serve=served.port)
        code, _, err = cli("launch", "aider")
        assert (code, f"which serves {model.name}, not nano.\n" in err) == (7, True)


@pytest.mark.thorough
def test_the_wait_is_that_of_the_forecast(cli, ran, model, monkeypatch):
    asked, report = [], first_prompt.plan_report

    def slow(plan, *arguments, prompt_tokens, **options):
        asked.append((plan.slots(prompt_tokens), prompt_tokens))
        figures = report(plan, *arguments, prompt_tokens=prompt_tokens, **options)
        return figures | {"first_answer_seconds": figures["first_answer_seconds"] + 600}

    monkeypatch.setattr(first_prompt, "plan_report", slow)
    model.cache.retune(5, model.cache.policy)
    with serving(model) as served:
        err = cli("launch", "aider", model.folder, "--server", f"localhost:{served.port}/v1/", "--lean")[2]
    assert asked == [(5, 700)]
    assert "aider has no small prompt of its own" in err
    assert "about 700 tokens, which take about 10 min here.\nThat is paid once" in err


@pytest.mark.parametrize(
    "answer",
    [
        (200, {"data": [{"owned_by": "llamacpp"}]}),
        (401, {"error": {"message": "Invalid API Key", "code": "invalid_api_key"}}),
        (200, b"<html>"),
    ],
)
def test_another_program_gets_neither_the_key_nor_the_agent(cli, ran, usual_ports, answer):
    with answering(answer) as other:
        assert (
            "No laguna-lab server"
            in cli("launch", "claude", "--server", f"127.0.0.1:{other.port}", "--api-key", "k9")[2]
        )
        usual_ports(serve=other.port)
        assert "Name a model" in cli("launch", "claude", "--api-key", "k9")[2]
    assert (ran, len(other.seen), "k9" in "".join(other.seen)) == ([], 2, False)


def test_another_users_port_is_not_asked(cli, ran, usual_ports, monkeypatch):
    with answering((200, {"data": [{"owned_by": "laguna-lab"}]})) as other:
        assert ports.is_own_port(other.port)
        theirs = SimpleNamespace(username=lambda: "another", net_connections=psutil.Process().net_connections)
        monkeypatch.setattr(psutil, "process_iter", lambda: [theirs])
        usual_ports(serve=other.port)
        assert "Name a model" in cli("launch", "claude")[2]
    assert other.seen == []


def test_an_app_that_is_loading_is_waited_for():
    loading = 503, {"error": {"code": "model_loading"}}
    with answering(loading, loading, (200, {"context": 9})) as app:
        server = Server.at(f"127.0.0.1:{app.port}", None)
        assert (server.is_laguna_lab(), server.get("/props")) == (True, {"context": 9})


@pytest.mark.parametrize("name", AGENTS)
def test_every_agent_gets_the_address_and_the_context_and_no_key_as_an_argument(name, tmp_path):
    (folder := tmp_path / "private").mkdir()
    arguments, variables = AGENTS[name].set_up(Connection("http://here:1", "k9k9", 54321, False, folder))
    everything = str([arguments, variables, *(file.read_text() for file in folder.iterdir())])
    assert [each in everything for each in ("http://here:1", "54321", "k9k9")] == [True] * 3
    assert "k9k9" not in str(arguments)


@pytest.mark.thorough
def test_a_large_download_is_asked_about_before_the_server_starts(cli, ran, hub, monkeypatch):  # noqa: F811
    monkeypatch.setattr(consent, "LARGE_BYTES", 100_000)
    code, _, err = cli("launch", "aider", NAME)
    assert (code, ran, hub.downloads) == (1, [], [])
    assert err.index("which take about") < err.index("add --yes")


@pytest.mark.thorough
def test_an_export_is_served_with_a_prefix_cache(cli, ran, container, tmp_path):
    code, _, err = cli("launch", "aider", laguna_export.export(container(), tmp_path / "export"))
    assert (code, "Whole conversations are kept across restarts" in err) == (7, True)


@pytest.mark.thorough
def test_the_servers_error_is_shown_with_the_line_of_its_setting(cli, ran, container, usual_ports):
    usual_ports("\ntop_p = 2")
    code, _, err = cli("launch", "claude", container(), "--route-bias", 0.1)
    *_, notice, error = err.splitlines()
    assert (code, ran, "the output depends on" in notice) == (1, [], True)
    assert error.startswith("Error: top_p must be")
    assert error.endswith("settings.toml, line 2.)")


@pytest.fixture
def start(container, tmp_path):
    """start(last): `launch` as a terminal's foreground job, and what its stand-in agent has seen."""
    (program := tmp_path / "claude").write_text(
        f'#!/bin/sh\nexec "{sys.executable}" "{Path(__file__).with_name("stand_in_agent.py")}" "$@"\n'
    )
    program.chmod(0o755)
    started = []

    def start(last):
        command = command_line("laguna-lab", "launch", "claude", container(), "--threads", 1, "--", last)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        variables = os.environ | {"PATH": str(tmp_path), "TMPDIR": str(tmp_path)}
        job = subprocess.Popen(command, env=variables, start_new_session=True, **pipes)
        started.append(job)
        line = job.stdout.readline()
        assert line, job.stderr.read()
        return job, json.loads(line)

    yield start
    for job in started:
        with job, suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    return True


@process_test
def test_a_private_server_is_quiet_and_keeps_the_conversation(start, tmp_path):
    job, first = start(3)
    out, err = job.communicate(timeout=60)
    assert (job.returncode, out, "POST" in err, ".prefixes, up to 10GB" in err) == (3, "", False, True)
    assert not Server(first["variables"]["ANTHROPIC_BASE_URL"]).is_laguna_lab()
    assert list(tmp_path.glob("laguna-lab-*")) == []
    job, second = start(0)
    assert job.wait(60) == 0
    assert (first["usage"]["cache_read_input_tokens"], second["usage"]["cache_read_input_tokens"] > 400) == (0, True)
    assert first["variables"]["ANTHROPIC_AUTH_TOKEN"] != second["variables"]["ANTHROPIC_AUTH_TOKEN"]


@process_test
@pytest.mark.parametrize(
    ("whom", "number", "status"),
    [("launch", "SIGTERM", 143), ("launch", "SIGKILL", -9), ("terminal", "SIGHUP", 129), ("agent", "SIGKILL", 137)],
)
def test_a_private_server_survives_ctrl_c_and_ends_cleanly(start, tmp_path, whom, number, status):
    job, seen = start("wait")
    [server] = [each for each in psutil.Process(job.pid).children() if each.pid != seen["pid"]]
    url, key = (seen["variables"][name] for name in ("ANTHROPIC_BASE_URL", "ANTHROPIC_AUTH_TOKEN"))
    assert Server(url, "guess")._request("/props")[0] == 401
    assert key not in str([each.cmdline() for each in psutil.Process(job.pid).children()])
    [folder] = tmp_path.glob("laguna-lab-*")
    assert folder.stat().st_mode & 0o777 == 0o700
    with (folder / "server.log").open() as log:
        os.killpg(job.pid, signal.SIGINT)
        assert json.loads(job.stdout.readline())["usage"]["cache_read_input_tokens"] > 400
        os.kill({"launch": job.pid, "terminal": -job.pid, "agent": seen["pid"]}[whom], getattr(signal, number))
        assert job.wait(60) == status
        until(lambda: has_ended(server))
        assert "Traceback" not in log.read()
    assert list((tmp_path / "models" / ".profiles").glob("*.json"))  # it is written when the model is closed
    assert folder.exists() == (status == -9)


@process_test
def test_a_server_that_has_died_is_reported(start):
    job, seen = start("wait")
    [server] = [each for each in psutil.Process(job.pid).children() if each.pid != seen["pid"]]
    server.kill()
    until(lambda: has_ended(server))
    os.kill(seen["pid"], signal.SIGTERM)
    assert "The server ended before the agent did, with status -9." in job.communicate(timeout=60)[1]
