"""Downloads and converts a model in a process of its own, since nothing else can stop the hub's client at once.

The process is `python -m laguna_lab.ui.fetch SOURCE DEST`. It prints a line of JSON for each step.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..api import convert_and_report
from ..errors import LagunaError
from ..probes import Report
from ..store.manifest import is_container
from ..store.writer import ContainerExists, remove_unfinished


def fetch(source: str, dest: Path, report: Report, check: Callable[[], None]) -> None:
    """`check` is called often, and cancels by raising."""
    errors: list[str] = []

    def read() -> None:
        for line in child.stdout or ():
            with suppress(ValueError):  # a library's own output
                match json.loads(line):
                    case [verb, done, total]:
                        report(verb, done, total)
                    case str(error):
                        errors.append(error)

    # The child must import this very package, which need not be installed, and nothing from the working folder.
    search = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    command, pipe = [sys.executable, "-P", "-m", __name__, source, str(dest)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env={**os.environ, "PYTHONPATH": search}) as child:
        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        try:
            while reader.is_alive():
                check()
                reader.join(0.1)
        finally:
            child.kill()
            child.wait()
            reader.join()
            remove_unfinished(dest)
    if not is_container(dest):
        raise LagunaError(errors[0] if errors else f"The conversion of {source} broke off. The terminal may say why.")


def _main(source: str, dest: str) -> None:
    def say(message: object) -> None:
        print(json.dumps(message), flush=True)

    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        with suppress(ContainerExists, KeyboardInterrupt):  # another process got there first; the app is ending
            convert_and_report(source, dest, report=lambda *step: say(step))
    except LagunaError as error:
        say(str(error))


if __name__ == "__main__":
    _main(*sys.argv[1:])
