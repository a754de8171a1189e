"""The machine and the software, as a benchmark's report or a bug report names them."""

import platform
from importlib.metadata import version

from laguna_lab.system.cores import cpu_name, fast_cores


def machine() -> str:
    software = f"{platform.system()}, Python {platform.python_version()}, laguna-lab {version('laguna-lab')}"
    return f"{cpu_name()} with {fast_cores()} cores; {software}"
