"""A stand-in for the Hugging Face hub, on this machine. It serves the folders under root/OWNER."""

import contextlib
import functools
import hashlib
import json
import os
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

REVISION = "a" * 40
WEIGHTS = ".safetensors", ".gguf"
PAGE = 5  # entries in one answer about a repository's files

INVALID_TOKEN, NARROW_TOKEN = "invalid", "narrow"  # the second is valid, but not for gated models


class Clock:
    """Stands in for the `time` module. A sleep takes next to no time, and moves the clock on."""

    def __init__(self):
        self.now, self._lock = 0.0, threading.Lock()

    def monotonic(self):
        return self.now

    def time(self):
        return 1_800_000_000 + self.now

    def sleep(self, seconds):
        with self._lock:
            self.now += max(seconds, 1e-3)


@functools.cache
def checksum(path, *_):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, address = self.server.hub, urlsplit(self.path)
        query = dict(parse_qsl(address.query))
        parts = [unquote(part) for part in address.path.removeprefix("/api/models").strip("/").split("/")]
        folder, route = hub.root.joinpath(*parts[:2]), parts[2] if len(parts) > 2 else "revision"
        if address.path.startswith("/api/") and not address.path.startswith("/api/models/"):  # the library's own
            return self.reply(404, b"{}")
        hub.requests.append((hub.clock.monotonic(), self.server is hub, self.headers["Authorization"]))
        if parts[0] in hub.unreachable or (trouble := hub.trouble(self)) == "drop":
            return None
        if trouble:
            return self.reply(*trouble)
        if self.token == INVALID_TOKEN:
            return self.refuse(401, "Invalid credentials in Authorization header")
        if len(parts) < 2 or not folder.is_dir():
            if not self.token:  # an anonymous client cannot tell a missing model from a private one
                return self.refuse(401, "Invalid username or password.")
            return self.refuse(404, "Repository not found", "RepoNotFound")
        commit = {"main": hub.revision, **hub.tags}.get(asked := parts[3] if len(parts) > 3 else "main", asked)
        if not re.fullmatch("[0-9a-f]{40}", commit):
            return self.refuse(404, f"Invalid rev id: {asked}", "RevisionNotFound")
        folder = hub.older.get(commit, folder)
        if route == "resolve":
            path = folder.joinpath(*parts[4:])
            return self.resolve(path, commit) if self.server is hub else self.send_signed(path, commit, query)
        if route == "tree":
            return self.send_tree(folder, query)
        return self.reply(200, json.dumps({"id": "/".join(parts[:2]), "sha": commit}).encode())

    do_HEAD = do_GET

    @property
    def token(self):
        return (self.headers["Authorization"] or "").removeprefix("Bearer ")

    def send_tree(self, folder, query):
        tree, first = [], int(query.get("cursor", 0))
        for path in sorted(folder.rglob("*") if query.get("recursive") == "true" else folder.iterdir()):
            kind, stat = "file" if path.is_file() else "directory", path.stat()
            tree.append({"type": kind, "path": path.relative_to(folder).as_posix(), "size": stat.st_size, "oid": "0"})
            if path.suffix in WEIGHTS:
                tree[-1]["lfs"] = {"oid": checksum(path, stat.st_mtime_ns, stat.st_size), "size": 0, "pointerSize": 0}
        more = f"{self.server.url}{self.path.split('?')[0]}?recursive={query.get('recursive')}&cursor={first + PAGE}"
        link = {"Link": f'<{more}>; rel="next"'} if first + PAGE < len(tree) else {}
        return self.reply(200, json.dumps(tree[first : first + PAGE]).encode(), link)

    def resolve(self, path, revision):
        """The hub sends small files itself, and redirects to a signed address for weights."""
        hub = self.server.hub
        if hub.token and self.token != hub.token:
            if self.token == NARROW_TOKEN:
                return self.refuse(403, "Please enable access to public gated repositories in your token settings.")
            if self.token:
                return self.refuse(403, "You are not in the authorized list.", "GatedRepo")
            return self.refuse(401, "Access to this model is restricted. Please log in.", "GatedRepo")
        if hub.lifetime is None or path.suffix not in WEIGHTS:
            return self.send_file(path, revision)
        hub.resolved.append(path.name)
        if self.headers["Accept"] == "application/vnd.xet-fileinfo+json":  # metadata, and no address
            return self.reply(200, b"{}")
        policy = urlencode({"expires": hub.clock.monotonic() + hub.lifetime(), "range": self.headers["Range"] or ""})
        return self.reply(302, b"", {"Location": f"{hub.file_server.url}{urlsplit(self.path).path}?{policy}"})

    def send_signed(self, path, revision, policy):
        """An address that was asked for with a Range is valid for that range alone."""
        hub, asked = self.server.hub, self.headers["Range"]
        if hub.clock.monotonic() >= float(policy["expires"]):
            return self.reply(403, b"<Error>Request has expired</Error>")
        if policy.get("range", asked) != asked:
            return self.reply(403, b"Auth failed: invalid range")
        if not asked and path.stat().st_size > hub.largest_without_range:
            return self.reply(400, b"")
        return self.send_file(path, revision)

    def send_file(self, path, revision):
        hub, size = self.server.hub, path.stat().st_size
        if self.command == "HEAD":
            return self.reply(200, b"")
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "") if hub.ranges else None
        start, stop = (int(span[1]), int(span[2]) + 1) if span else (0, size)
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(stop - start)
        is_weights = path.suffix == ".safetensors" and stop == size  # and not a header
        hub.revisions.add(revision)
        hub.fetched.add(path.name)
        sent = hub.send_weights(path.name, start, body) if is_weights else hub.send(body)
        headers = {"Content-Range": f"bytes {start}-{stop - 1}/{size}"} if span else {}
        return self.reply(206 if span else 200, body, headers, sent)

    def refuse(self, status, message, code=None):
        headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
        return self.reply(status, json.dumps({"error": message}).encode(), headers)

    def reply(self, status, body, headers=None, sent=None):
        with contextlib.suppress(OSError):  # a cancelled download
            self.send_response(status)
            for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "HEAD":
                return
            for piece in [body] if sent is None else sent:
                self.wfile.write(piece)

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    block_on_close, request_queue_size = False, 64

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), Handler)
        self.hub, self.url = hub, f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class Hub(Server):
    """A test may replace `send_weights` or `send`, to cut a download short, stall it or damage it; and `trouble`.

    Weights come from a second server, by signed addresses that last `lifetime()` seconds. With `lifetime = None` the
    hub sends them itself, as a mirror may. With a `token`, every model is gated, and only that token has access.
    """

    def __init__(self, root):
        self.root, self.revision, self.clock = root, REVISION, Clock()
        self.token, self.ranges, self.unreachable = None, True, set()
        self.lifetime, self.largest_without_range = lambda: 3600, 50 * 10**9
        self.tags, self.older = {}, {}  # the commit of each tag; the folder of each commit that has its own
        self.fetched, self.revisions, self.downloads = set(), set(), []
        self.resolved = []  # the name in each request to resolve a weights file
        self.requests = []  # of each: its time, whether it came to the hub itself, and its token
        self.file_server = Server(self)
        super().__init__(self)

    def trouble(self, request):
        """None; "drop"; or the status, body and headers to answer with."""

    def send(self, body):
        return [body]

    def send_weights(self, name, start, body):
        self.downloads.append((name, start))
        return self.send(body)

    def in_real_time(self):
        """For a client in another process."""
        self.clock = time
        return self

    def environment(self):
        ours = {"HF_ENDPOINT": self.url, "HF_HOME": str(self.root / ".home")}
        return {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | ours

    def __exit__(self, *exception):
        self.file_server.__exit__()
        super().__exit__()
