"""Runs another program in this terminal, as a shell would."""

import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from .process import ignoring

GRACE_SECONDS = 5  # between asking the program to end and killing it


def run_in_foreground(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """The program's exit status, or 128 plus the signal that ended it. Ctrl-C and Ctrl-\\ are left to the program.

    If this process is asked to end (see `interrupt_on_termination`), it ends the program first.
    """
    typed = [signal.SIGINT] if sys.platform == "win32" else [signal.SIGINT, signal.SIGQUIT]
    with ignoring(*typed), subprocess.Popen(command, env=environment) as program, ThreadPoolExecutor(1) as other:
        try:
            other.submit(program.wait).result()  # interrupted on this thread, `wait` could lose the status that it took
        except KeyboardInterrupt:
            program.terminate()
            with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                program.wait(GRACE_SECONDS)
            program.kill()
    return program.returncode if program.returncode >= 0 else 128 - program.returncode
