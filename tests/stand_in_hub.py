"""A stand-in for the Hugging Face hub, on this machine. It serves the folders under root/OWNER."""

import contextlib
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REVISION = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, self.path.split("?")[0].removeprefix("/api/models").strip("/").split("/")
        folder = hub.root.joinpath(*parts[:2])
        if parts[0] in hub.unreachable:
            return None
        if len(parts) < 2 or not folder.is_dir():
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if parts[2:3] == ["resolve"]:
            return self.send_file(folder / parts[-1], parts[3])
        tree = []
        for path in folder.iterdir():
            tree.append({"type": "file", "path": path.name, "size": path.stat().st_size, "oid": "0"})
            if path.suffix == ".safetensors":
                tree[-1]["lfs"] = {"oid": hashlib.sha256(path.read_bytes()).hexdigest(), "size": 0, "pointerSize": 0}
        info = {"id": "/".join(parts[:2]), "sha": hub.revision}
        return self.reply(200, json.dumps(tree if parts[2:3] == ["tree"] else info).encode())

    def send_file(self, path, revision):
        hub, body = self.server, path.read_bytes()
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, b"{}", {"X-Error-Code": "GatedRepo"})
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "") if hub.ranges else None
        start, stop = (int(span[1]), int(span[2]) + 1) if span else (0, len(body))
        is_weights = path.suffix == ".safetensors" and stop == len(body)  # and not a header
        hub.revisions.add(revision)
        hub.fetched.add(path.name)
        sent = hub.send_weights(path.name, start, body[start:stop]) if is_weights else [body[start:stop]]
        return self.reply(206 if span else 200, body[start:stop], sent=sent)

    def reply(self, status, body, headers=None, sent=None):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(OSError):  # a cancelled download
            for piece in [body] if sent is None else sent:
                self.wfile.write(piece)

    def log_message(self, *args):
        pass


class Hub(ThreadingHTTPServer):
    """A test may replace `send_weights`, to cut a download short, stall it or damage it."""

    block_on_close = False

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.url, self.revision = root, f"http://127.0.0.1:{self.server_port}", REVISION
        self.token, self.ranges, self.unreachable = None, True, set()
        self.fetched, self.revisions, self.downloads = set(), set(), []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def send_weights(self, name, start, body):
        self.downloads.append((name, start))
        return [body]

    def environment(self):
        ours = {"HF_ENDPOINT": self.url, "HF_HOME": str(self.root / ".home")}
        return {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | ours

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
