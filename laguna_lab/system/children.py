"""Child processes that run Python for this one, and do not outlive it. They talk in lines, over pipes.

multiprocessing is not used, because it would run the user's script again in the child wherever there is no fork.
"""

import json
import logging
import os
import pkgutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import psutil

from laguna_lab.errors import LagunaError
from .consent import LargeDownload
from .process import ignoring, terminate_on_hangup

CLEANUP_SECONDS = 2  # for a cancelled child to remove its temporary files


@contextmanager
def python_process(*arguments: str, environment: dict[str, str] | None = None, **options: Any) -> Iterator[Any]:
    """A new Python, with pipes to its input and output. `options` go to Popen. Leaving the block kills the child.

    It imports from where this process does, and nothing from the working folder.
    """
    search = [str(Path(__file__).parents[2]), *filter(os.path.isabs, map(str, sys.path))]
    options["env"] = {**os.environ, "PYTHONPATH": os.pathsep.join(search), **(environment or {})}
    options.setdefault("stdout", subprocess.PIPE)
    child = subprocess.Popen([sys.executable, "-P", *arguments], stdin=subprocess.PIPE, **options)
    try:
        yield child
    finally:
        child.kill()
        with suppress(OSError), child:  # this closes the pipes, which fails if the child left some input unread
            child.wait()


def python_child(code: str, **environment: str) -> AbstractContextManager[subprocess.Popen[str]]:
    """Run `code`, and drop what it prints as errors. The child ends even if this process is killed."""
    code = f"import {__name__}; {__name__}.end_with({os.getpid()}); {code}"
    return python_process("-c", code, environment=environment, text=True, stderr=subprocess.DEVNULL)


def end_with(pid: int) -> None:
    """End this process as soon as the process `pid` has ended."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(pid).wait()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def call_in_child(
    what: str,
    function: Callable[..., object],
    arguments: Sequence[object],
    check: Callable[[], None],
    warn: Callable[[str], None],
    report: Callable[..., None] = lambda *step: None,
) -> Any:
    """Call a module's function in a child, which can be cancelled whatever it waits for, and has memory of its own.

    Arguments and result travel as JSON, and a LagunaError is raised here. `what` names the work, should the child die.
    `check` is called often, and cancels by raising. `warn` gets the child's warnings, and `report` its progress.
    """
    outcome: dict[str, Any] = {"error": f"{what} broke off. The terminal may say why."}

    def read() -> None:
        for line in child.stdout:
            with suppress(ValueError):  # a library's own output
                match json.loads(line):
                    case {"step": step}:
                        report(*step)
                    case {"warning": warning}:
                        warn(warning)
                    case dict(last):
                        outcome.update(last)

    code = f"import {__name__}; {__name__}._answer_parent('{function.__module__}:{function.__name__}')"
    with python_process("-c", code, text=True) as child:
        (reader := threading.Thread(target=read, daemon=True)).start()
        try:
            _send_arguments(child, arguments)
            while reader.is_alive():
                check()
                reader.join(0.1)
        finally:
            _ask_to_end(child, CLEANUP_SECONDS)
            child.kill()
            reader.join()
    if "result" not in outcome:
        raise LargeDownload(outcome["ask"]) if "ask" in outcome else LagunaError(outcome["error"])
    return outcome["result"]


@contextmanager
def call_in_background(
    function: Callable[..., object], arguments: Sequence[object], log: IO[bytes], cleanup_seconds: float
) -> Iterator[subprocess.Popen[str]]:
    """Call a module's function in a child that is apart from the terminal: it prints to `log`, and gets no Ctrl-C.

    When the block ends, or this process dies in any way, the function gets a KeyboardInterrupt and time to clean up.
    """
    apart: dict[str, Any] = {"start_new_session": True}
    if sys.platform == "win32":
        apart = {"creationflags": subprocess.CREATE_NO_WINDOW}  # a hidden console of its own
    name = f"{function.__module__}:{function.__name__}"
    code = f"import {__name__}; {__name__}._work_for_parent('{name}', {cleanup_seconds})"
    with python_process("-c", code, text=True, stdout=log, stderr=log, **apart) as child:
        try:
            _send_arguments(child, arguments)
            yield child
        finally:
            with ignoring(signal.SIGINT, signal.SIGTERM):  # an interrupted wait would kill the child
                _ask_to_end(child, cleanup_seconds)


def _send_arguments(child: Any, arguments: Sequence[object]) -> None:
    with suppress(OSError):  # the child has ended already. On its command line, other users could see these
        print(json.dumps(arguments, default=os.fspath), file=child.stdin, flush=True)


def _ask_to_end(child: Any, cleanup_seconds: float) -> None:
    with suppress(OSError, subprocess.TimeoutExpired):
        child.stdin.close()  # asks the child to clean up and end, which no signal can do on Windows
        child.wait(cleanup_seconds)


def _work_for_parent(function: str, cleanup_seconds: float) -> None:
    """The child's side of `call_in_background`."""
    with suppress(KeyboardInterrupt):
        arguments = json.loads(sys.stdin.readline())
        _interrupt_when_input_ends(cleanup_seconds)
        pkgutil.resolve_name(function)(*arguments)


def report_to_parent(*step: object) -> None:
    _send(step=step)


def _answer_parent(function: str) -> None:
    """The child's side of `call_in_child`."""
    for handler in (_WarningsToParent(logging.WARNING), logging.StreamHandler()):
        logging.getLogger("laguna_lab").addHandler(handler)
    try:
        arguments = json.loads(sys.stdin.readline())
        _interrupt_when_input_ends(CLEANUP_SECONDS)
        _send(result=pkgutil.resolve_name(function)(*arguments))
    except LargeDownload as question:
        _send(ask=question.args[0])
    except LagunaError as error:
        _send(error=str(error))
    except KeyboardInterrupt:
        pass  # the work was cancelled, or the parent is ending
    finally:
        _on_stop_signals(signal.SIG_IGN)


def _interrupt_when_input_ends(cleanup_seconds: float) -> None:
    """Once standard input closes, raise KeyboardInterrupt, and end the process after `cleanup_seconds` at most."""
    pipe = os.dup(sys.stdin.fileno())
    with open(os.devnull) as nothing:  # on Windows, a library may hang as it loads, if standard input is being read
        os.dup2(nothing.fileno(), sys.stdin.fileno())

    def watch() -> None:
        os.read(pipe, 1)
        if sys.platform == "win32":
            signal.raise_signal(signal.SIGINT)
        else:
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(cleanup_seconds)
        os._exit(1)

    def unwind(*_: object) -> None:
        _on_stop_signals(signal.SIG_IGN)  # a second signal would interrupt the cleanup
        raise KeyboardInterrupt

    _on_stop_signals(unwind)
    terminate_on_hangup()
    threading.Thread(target=watch, daemon=True).start()


def _on_stop_signals(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


class _WarningsToParent(logging.Handler):
    """Passes on the child's warnings, which say what it is waiting for."""

    def emit(self, record: logging.LogRecord) -> None:
        _send(warning=record.getMessage())


def _send(**message: object) -> None:
    sys.stdout.write(json.dumps(message) + "\n")  # in one write, since several threads may send
    sys.stdout.flush()
