"""`pull` in a process of its own, by the real clock and with the real sizes of blocks."""

import itertools
import random
import subprocess
import sys
import time

from .. import tiny
from ..stand_in_hub import Hub

WIDE = tiny.CONFIGS["granite"] | {"intermediate_size": 8192}  # shards of several blocks


def test_a_minutes_rate_limit_expired_addresses_and_drops_change_no_byte(tmp_path):
    def pull(name):
        command = [sys.executable, "-c", "from laguna_lab.apps.cli import main; main()", "pull", "owner/wide"]
        environment = hub.environment() | {"LAGUNA_LAB_MODELS": str(tmp_path / name)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return {path.name: path.read_bytes() for path in (tmp_path / name / "owner--wide").iterdir()}, done.stderr

    def trouble(request):
        if not limited and len(drops) >= 3:
            limited.append(time.monotonic())
        if limited and (left := limited[0] + 60 - time.monotonic()) > 0:
            return 429, b"", {"Retry-After": round(left + 0.5)}
        return None

    def send(body):
        """Each connection is slow, so that several are used; and two in three break."""
        if len(body) > 1 << 20 and next(turns) % 3:
            drops.append(chance.randrange(len(body)))
            body = body[: drops[-1]]
        for at in range(0, len(body), 1 << 20):
            time.sleep(0.2)
            yield body[at : at + (1 << 20)]

    with Hub(tmp_path / "hub").in_real_time() as hub:
        tiny.write_checkpoint(hub.root / "owner" / "wide", WIDE, shards=3)
        calm, _ = pull("calm")
        chance, turns, limited, drops, signed = random.Random(0), itertools.count(), [], [], []
        hub.trouble, hub.send, hub.lifetime = trouble, send, lambda: signed.append(1) or 0.3
        stormy, said = pull("stormy")
    assert stormy == calm
    assert "Waiting for 60 s, as it asks" in said
    assert time.monotonic() > limited[0] + 60
    assert sum(limited[0] + 5 < when < limited[0] + 59 for when, _, _ in hub.requests) == 0
    assert min(len(drops), len(signed)) > 3
