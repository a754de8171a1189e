"""A Ray cluster of several nodes on this machine's loopback addresses, started as docs/cluster.md says.

`python -m tests.ray_cluster COMMAND...` runs a command beside one with two nodes.
"""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

from laguna_lab.kernels.code_cache import CACHE_ROOT

HEAD, OTHERS = "127.0.0.2", "127.0.0.3"  # Ray would turn 127.0.0.1 into an address that other machines can reach


class RayCluster:
    """Its nodes are child processes, each with a models folder of its own."""

    def __init__(self, home):
        with socket.socket() as free:
            free.bind((HEAD, 0))
            self.port = free.getsockname()[1]
        self.home, self.address, self.nodes, self._started = home, f"{HEAD}:{self.port}", [], 0

    def add_node(self, models=None):
        role = (
            [f"--address={self.address}"] if self.nodes else ["--head", f"--port={self.port}", "--include-dashboard=0"]
        )
        self._started += 1
        first = 10_000 + 200 * self._started  # nodes on one machine need ports of their own
        flags = [f"--min-worker-port={first}", f"--max-worker-port={first + 199}", "--dashboard-agent-listen-port=0"]
        flags += ["--block", "--num-cpus=0", f"--object-store-memory={500 << 20}", "--disable-usage-stats"]
        settings = {"HOME": str(self.home), "NUMBA_CACHE_DIR": str(CACHE_ROOT), "PYTHONUNBUFFERED": "1"}
        settings["LAGUNA_LAB_MODELS"] = str(models or self.home / "models")
        flags.append(f"--node-ip-address={OTHERS if self.nodes else HEAD}")
        with (log := self.home / f"node-{self._started}.log").open("w") as file:
            command = [Path(sys.executable).with_name("ray"), "start", *role, *flags]
            self.nodes.append(node := subprocess.Popen(command, env=os.environ | settings, stdout=file, stderr=file))
        deadline = time.monotonic() + 60
        while "Ray runtime started" not in log.read_text():
            assert node.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        return node

    def kill_node(self, node):
        """With all that runs on it, at once, as a power cut would."""
        started = psutil.Process(node.pid) if node.poll() is None else None
        for process in [started, *started.children(recursive=True)] if started else ():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        node.wait()
        self.nodes.remove(node)


@contextmanager
def ray_cluster():
    """One with a head, which this process has not yet joined. Ray must not have been imported."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        # Without this file, a head asks the clouds' metadata addresses where it is, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_TMPDIR": home}
        settings["RAY_USAGE_STATS_REPORT_URL"] = ""  # or the head tells Ray's server that the statistics are off
        with mock.patch.dict(os.environ, settings):
            cluster = RayCluster(Path(home))
            try:
                cluster.add_node()
                yield cluster
            finally:
                if ray := sys.modules.get("ray"):
                    ray.shutdown()
                for node in cluster.nodes[::-1]:
                    cluster.kill_node(node)


if __name__ == "__main__":
    with ray_cluster() as started:
        started.add_node()
        sys.exit(subprocess.run(sys.argv[1:]).returncode)
