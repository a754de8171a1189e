"""Work in a process of its own, which can be stopped whatever it waits for, and which keeps out of the budget.

The parent calls `run_child`, and the child's module calls `serve_parent`. The child reads its arguments as a line of
JSON, since other users could see them on its command line. It prints a line of JSON for each thing that it has to say,
and ends when its standard input closes.
"""

import json
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from laguna_lab.errors import LagunaError
from laguna_lab.system.children import child_environment, interrupted_when_input_ends
from laguna_lab.system.consent import LargeDownload

TIDY_SECONDS = 2  # that a stopped child has, to remove its temporary files


def run_child(
    module: str,
    arguments: Sequence[object],
    check: Callable[[], None],
    warn: Callable[[str], None],
    report: Callable[..., None] = lambda *step: None,
) -> Any:
    """What the work of `module` returns for these arguments, or None if it broke off. Its errors are raised here.

    `check` is called often, and cancels by raising. `warn` hears the child's warnings, and `report` its progress.
    """
    outcome: dict[str, Any] = {}

    def read() -> None:
        for line in child.stdout or ():
            with suppress(ValueError):  # a library's own output
                match json.loads(line):
                    case {"step": step}:
                        report(*step)
                    case {"warning": warning}:
                        warn(warning)
                    case dict(last):
                        outcome.update(last)

    command, pipe = [sys.executable, "-P", "-m", module], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=child_environment()) as child:
        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        assert child.stdin
        try:
            with suppress(OSError):  # the child has ended already
                child.stdin.write(json.dumps(arguments, default=os.fspath).encode() + b"\n")
                child.stdin.flush()
            while reader.is_alive():
                check()
                reader.join(0.1)
        finally:
            with suppress(OSError):
                child.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                child.wait(TIDY_SECONDS)
            child.kill()
            child.wait()
            reader.join()
    if "ask" in outcome:
        raise LargeDownload(outcome["ask"])
    if "error" in outcome:
        raise LagunaError(outcome["error"])
    return outcome.get("result")


def serve_parent(work: Callable[..., object]) -> None:
    """Call `work` with the parent's arguments, and tell the parent how it goes."""

    for handler in (_WarningsToParent(logging.WARNING), logging.StreamHandler()):
        logging.getLogger("laguna_lab").addHandler(handler)
    try:
        arguments = json.loads(sys.stdin.readline())
        with interrupted_when_input_ends(TIDY_SECONDS):
            _say(result=work(*arguments))
    except LargeDownload as question:
        _say(ask=question.args[0])
    except LagunaError as error:
        _say(error=str(error))
    except KeyboardInterrupt:
        pass  # it was cancelled, or the app is ending


def report_to_parent(*step: object) -> None:
    _say(step=step)


class _WarningsToParent(logging.Handler):
    """Passes the child's warnings on, which say what it is waiting for."""

    def emit(self, record: logging.LogRecord) -> None:
        _say(warning=record.getMessage())


def _say(**message: object) -> None:
    sys.stdout.write(json.dumps(message) + "\n")  # in one write, since several threads may speak
    sys.stdout.flush()
