"""Python processes that work for this one, and do not outlive it."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from .process import terminate_on_hangup


def child_environment() -> dict[str, str]:
    """With this, `python -P` imports from where this process does, and nothing from the working folder."""
    search = [str(Path(__file__).parents[2]), *filter(os.path.isabs, map(str, sys.path))]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(search)}


@contextmanager
def python_child(code: str, **environment: str) -> Iterator[subprocess.Popen[str]]:
    """Run `code` in a new Python, with pipes to its input and output. Leaving the block kills it.

    What it prints as errors is dropped. multiprocessing would run the user's script again in the child, wherever there
    is no fork.
    """
    code = f"import {__name__}; {__name__}.end_with({os.getpid()}); {code}"
    child = subprocess.Popen(
        [sys.executable, "-P", "-c", code],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env=child_environment() | environment,
    )
    try:
        yield child
    finally:
        child.kill()
        with suppress(OSError), child:  # this closes the pipes, which fails if it left some input unread
            child.wait()


def end_with(pid: int) -> None:
    """End this process as soon as that one has ended, even if it was killed."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(pid).wait()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def interrupted_when_input_ends(seconds: float) -> Iterator[None]:
    """Once standard input closes, raise KeyboardInterrupt in the block, and end the process after `seconds` at most.

    A parent can so ask its child to tidy up and end, which no signal does on Windows.
    """
    pipe = os.dup(sys.stdin.fileno())
    with open(os.devnull) as nothing:  # on Windows, a library may hang as it loads, if standard input is being read
        os.dup2(nothing.fileno(), sys.stdin.fileno())

    def watch() -> None:
        os.read(pipe, 1)
        if sys.platform == "win32":
            signal.raise_signal(signal.SIGINT)
        else:
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(seconds)
        os._exit(1)

    def handle(handler: Any) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, handler)

    def unwind(*_: object) -> None:
        handle(signal.SIG_IGN)  # a second one would interrupt the tidying
        raise KeyboardInterrupt

    handle(unwind)
    terminate_on_hangup()
    try:
        threading.Thread(target=watch, daemon=True).start()
        yield
    finally:
        handle(signal.SIG_IGN)
