"""What a command sets up for its whole process: its standard streams, and its signals."""

import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

if sys.platform == "win32":
    from . import windows


def use_utf8_streams() -> None:
    """On Windows, read and write pipes and files as UTF-8, as the console is, unless PYTHONIOENCODING says otherwise.

    Python would use the ANSI code page, which lacks most characters, and reads UTF-8 as other letters with no error.
    """
    if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING"):
        # PowerShell and Notepad may put a byte-order mark first.
        for stream, encoding in ((sys.stdin, "utf-8-sig"), (sys.stdout, "utf-8"), (sys.stderr, "utf-8")):
            if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
                stream.reconfigure(encoding=encoding, errors="strict" if stream is sys.stdin else stream.errors)


def can_edit_lines() -> bool:
    """Is someone typing, at a terminal where a line editor can draw?

    On Windows the editor needs the console as standard output too, and `isatty` is no guide: it is true of NUL.
    """
    if sys.platform == "win32":
        return windows.is_console(windows.STD_INPUT_HANDLE) and windows.is_console(windows.STD_OUTPUT_HANDLE)
    return sys.stdin.isatty()


def interrupt_on_termination() -> None:
    """Make a termination request raise KeyboardInterrupt, as Ctrl-C does, so that cleanup runs.

    That request is SIGTERM, or a closed terminal. On Windows, where no process can send another SIGTERM, it is
    Ctrl-Break.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    terminate_on_hangup()
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, signal.default_int_handler)


@contextmanager
def ignoring(*signals: int) -> Iterator[None]:
    """These signals do nothing during the block. A child still gets them, which it would not after SIG_IGN."""
    before = {number: signal.signal(number, lambda *_: None) for number in signals}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def terminate_on_hangup() -> None:
    """Pass a closed terminal's SIGHUP on to whatever handles SIGTERM. Under nohup, it stays ignored."""
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:

        def terminate(*_: object) -> None:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the shell sends a second one, which would interrupt cleanup
            signal.raise_signal(signal.SIGTERM)

        signal.signal(signal.SIGHUP, terminate)
