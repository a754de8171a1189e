"""A server in a process of its own, for the other benchmarks."""

import re
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def server(*arguments: str) -> Iterator[tuple[int, int]]:
    """Its port and its process id."""
    command = ["laguna-lab", "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, ThreadPoolExecutor(1) as reader:
        assert process.stderr
        log = None
        try:
            for line in process.stderr:
                if match := re.search(r":(\d+)/v1", line):
                    log = reader.submit(process.stderr.read)
                    yield int(match[1]), process.pid
                    return
            raise SystemExit(f"The server did not start: {line}")
        finally:
            process.terminate()
            if log and "Traceback" in log.result():
                raise SystemExit(log.result())
