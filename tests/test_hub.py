"""Downloading, from a stand-in hub on this machine."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from . import tiny

REVISION = "a" * 40


@pytest.fixture
def hub(tmp_path):
    """Serves the checkpoints under tmp_path/hub/owner, and notes the files that are fetched."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            parts = self.path.split("?")[0].removeprefix("/api/models").strip("/").split("/")
            folder = tmp_path.joinpath("hub", *parts[:2])
            if len(parts) < 2 or not folder.is_dir():
                return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
            files = {path.name: path.read_bytes() for path in folder.iterdir()}
            if parts[2:3] == ["resolve"]:
                server.fetched.add(parts[-1])
                return self.reply(200, files[parts[-1]], {"ETag": hashlib.sha1(files[parts[-1]]).hexdigest()})
            tree = [
                {"type": "file", "path": n, "size": len(b), "oid": hashlib.sha1(b).hexdigest()}
                for n, b in files.items()
            ]
            info = {"id": "/".join(parts[:2]), "sha": REVISION, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(tree if parts[2:3] == ["tree"] else info).encode(), {})

        do_HEAD = do_GET

        def reply(self, status, body, headers):
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body), "X-Repo-Commit": REVISION}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *args):
            pass

    def run(*args, **more):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            **more,
        }
        command = [sys.executable, "-c", "from laguna_lab.cli import main; main()", *args]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fetched, server.run = set(), run
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_hub_id_is_fetched_and_converted(hub, tmp_path, models_folder):
    source = tiny.write_checkpoint(tmp_path / "hub/owner/tiny", tiny.CONFIGS["granite"], shards=2)
    for unwanted in ("modeling_remote.py", "pytorch_model.bin", "consolidated.safetensors"):
        (source / unwanted).write_text("unwanted")
    done = hub.run("run", "owner/tiny", "--ids", "1,2", "--max-tokens", "3")
    assert len(done.stdout.split()) == 3, done.stderr
    assert hub.fetched == {path.name for path in source.iterdir() if path.read_bytes() != b"unwanted"}
    manifest = json.loads((models_folder / "owner--tiny" / "manifest.json").read_text())
    assert manifest["source"] == {"name": "owner/tiny", "revision": REVISION}


@pytest.mark.parametrize(
    ("name", "environment", "message"),
    [
        ("owner/absent", {}, "neither a folder nor a model"),
        ("owner/other", {}, "Unknown architecture 'mamba'"),
        ("owner/other", {"HF_HUB_OFFLINE": "1"}, "Cannot download owner/other"),
    ],
)
def test_a_failed_download_is_explained(hub, tmp_path, name, environment, message):
    tiny.write_checkpoint(tmp_path / "hub/owner/other", {**tiny.CONFIGS["llama"], "model_type": "mamba"})
    done = hub.run("convert", name, tmp_path / "out", **environment)
    assert message in done.stderr.splitlines()[-1]
    assert (done.returncode, "Traceback" in done.stderr, (tmp_path / "out").exists()) == (1, False, False)
    assert "model.safetensors" not in hub.fetched
