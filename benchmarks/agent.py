"""Counts the tokens of each installed coding agent's first prompt, as `launch` sets it up, with and without --lean.

The agent gets one task on its command line. At a terminal, its prompt is longer: `launch` gives that figure.

python benchmarks/agent.py [MODEL [CHAT_TEMPLATE]]
"""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import laguna_lab
from laguna_lab.apps.cli.agents import AGENTS
from laguna_lab.apps.server.serving import open_port, server_for

QUESTION = "What does greet.py print?"
ONE_QUESTION = {
    "claude": ["-p", QUESTION],
    "codex": ["exec", QUESTION],
    "opencode": ["run", "--title", "T", QUESTION],
    "aider": ["--yes-always", "--message", QUESTION],
}


def ask(agent: str, port: int, lean: bool) -> None:
    """In a project of one file, as a new user."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        (project := Path(home, "project")).mkdir()
        (project / "greet.py").write_text('def greet():\n    print("hello")\n')
        subprocess.run(["git", "init", "-q"], cwd=project, check=True)
        command = ["laguna-lab", "launch", agent, "--server", f"127.0.0.1:{port}", *["--lean"] * lean]
        quiet: dict[str, Any] = {"stdin": subprocess.DEVNULL, "capture_output": True, "timeout": 300}
        environment = {"HOME": home, "PATH": os.environ["PATH"]}
        subprocess.run([*command, "--", *ONE_QUESTION[agent]], cwd=project, env=environment, **quiet)


def main(name: str = "granite", template: str | None = None) -> None:
    lengths: list[int] = []

    def count_and_refuse(turn: Any, *_: object, **__: object) -> Any:
        lengths.append(len(turn.ids))
        raise laguna_lab.LagunaError("Only the prompt's length was wanted.")

    with (
        open_port("127.0.0.1", 0, None) as listener,
        laguna_lab.load(name, context=65536, kv="int8", chat_template=template, profile=False) as model,
        server_for(model, {}) as server,
    ):
        model.answer = count_and_refuse  # type: ignore[method-assign]
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        for agent in filter(shutil.which, AGENTS):
            for lean in (False, True):
                lengths.clear()
                ask(agent, listener.getsockname()[1], lean)
                said = AGENTS[agent].first_tokens(lean)
                print(f"{agent + ' --lean' * lean:16}{lengths[0]:7,} tokens; launch says {said:,}", flush=True)
        server.should_exit = True
        thread.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
