"""The installed commands, as a user's script meets them."""

import io
import os
import re
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.metadata import entry_points
from unittest.mock import patch


def entry_point(program):
    return entry_points(group="console_scripts")[program]


def run(program, *arguments):
    """The standard output of a command that must succeed. It runs in this process, which is much faster."""
    output, errors, code = io.StringIO(), io.StringIO(), 0
    with patch.object(sys, "argv", [program, *map(str, arguments)]), redirect_stdout(output), redirect_stderr(errors):
        try:
            entry_point(program).load()()
        except SystemExit as stopped:
            code = stopped.code
    assert not code, f"{program} {' '.join(map(str, arguments))} failed: {errors.getvalue()}"
    return output.getvalue()


def command_line(program, *arguments):
    """For a subprocess. The script itself need not be on the PATH."""
    entry = entry_point(program)
    return [sys.executable, "-c", f"from {entry.module} import {entry.attr}; {entry.attr}()", *map(str, arguments)]


@contextmanager
def listening(command, **variables):
    """Start a server on loopback, and give the address that it prints."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8", "errors": "replace"}
    with subprocess.Popen(command, env=os.environ | variables, **pipes) as server:
        try:
            printed = ""
            while not (address := re.search(r"http://127\.0\.0\.1:\d+", printed)):
                line = server.stdout.readline()
                assert line, f"The server ended: {printed}"
                printed += line
            yield address[0]
        finally:
            server.terminate()
            try:
                server.communicate(timeout=60)
            finally:
                server.kill()
