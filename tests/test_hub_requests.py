"""How the hub is asked: signed addresses and ranges, who gets the token, what a refusal says, and proxies."""

import re
import subprocess
import sys
from collections import Counter

import pytest
from huggingface_hub import close_session

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.weights.hub import repository, retries
from laguna_lab.weights.hub.names import HubName
from laguna_lab.weights.hub.repository import Repository
from . import tiny
from .gguf_files import write_gguf
from .socks_proxy import socks_proxy
from .stand_in_hub import INVALID_TOKEN, NARROW_TOKEN, PAGE, Server
from .test_convert import weights_of
from .test_hub import NAME, SHARDS, hub  # noqa: F401

pytestmark = pytest.mark.thorough


@pytest.fixture
def server(hub):  # noqa: F811
    return hub


def read_shard(server):
    """Lists the repository and reads its first shard, which must arrive whole."""
    whole = (server.source / SHARDS[0]).read_bytes()
    assert Repository(HubName.parse(NAME), retries.RetryPolicy(100)).read(SHARDS[0], 0, len(whole)) == whole


def tokens_sent(server):
    """The Authorization headers that came to the hub, and those that came to any other server."""
    return [{token for _, to_hub, token in server.requests if to_hub == wanted} for wanted in (True, False)]


def test_a_resumed_download_resolves_each_shard_once(server, container, tmp_path, monkeypatch):
    """Every response breaks off early, and the first run gives up in the second shard."""
    monkeypatch.setattr(retries, "DOWNLOAD_RETRY_SECONDS", 100)
    server.send, recording = lambda body: [body[:40_000]], server.send_weights
    server.send_weights = lambda name, start, body: [] if (name, start) == (SHARDS[1], 80_000) else server.send(body)
    with pytest.raises(LagunaError, match=f"Cannot download {NAME}/{SHARDS[1]}"):
        laguna_lab.convert(NAME, tmp_path / "out")
    server.send_weights, server.resolved = recording, []
    assert weights_of(laguna_lab.convert(NAME, tmp_path / "out")) == weights_of(container())
    assert server.downloads[:2] == [(SHARDS[1], 80_000), (SHARDS[1], 120_000)]
    assert Counter(server.resolved) == Counter(SHARDS)
    assert tokens_sent(server) == [{"Bearer anyone"}, {None}]


def test_a_ggufs_headers_and_weights_share_one_address_for_each_part(server, monkeypatch):
    monkeypatch.setattr("laguna_lab.weights.hub.checkpoint.GGUF_READ_BYTES", 256)
    (folder := server.root / "owner" / "tiny-GGUF").mkdir()
    write_gguf(folder / "tiny-Q8_0.gguf", tiny.CONFIGS["llama-3"], lambda name: "Q8_0", split_max_tensors=8)
    laguna_lab.convert("owner/tiny-GGUF")
    assert Counter(server.resolved) == Counter(path.name for path in folder.iterdir())


def test_a_very_large_file_comes_in_bounded_ranges(server, monkeypatch):
    server.largest_without_range, asked = 50_000, []
    monkeypatch.setattr(repository, "RANGE_BYTES", 50_000)
    server.trouble = lambda request: asked.append(request.headers["Range"])
    read_shard(server)
    size = (server.source / SHARDS[0]).stat().st_size
    assert [*filter(None, asked)] == [f"bytes={at}-{min(at + 50_000, size) - 1}" for at in range(0, size, 50_000)]
    assert (server.resolved, server.clock.now) == (SHARDS[:1], 0)


def test_a_mirror_that_ignores_ranges_sends_a_file_once(server, monkeypatch):
    server.lifetime, server.ranges = None, False
    monkeypatch.setattr(repository, "RANGE_BYTES", 50_000)
    read_shard(server)
    assert server.downloads == [(SHARDS[0], 0)]


def test_a_renamed_repository_is_followed_to_its_signed_address(server):
    def moved(request):
        return (307, b"", {"Location": request.path.replace(NAME, "owner/new")}) if NAME in request.path else None

    server.source = server.source.rename(server.root / "owner" / "new")
    server.trouble, server.token, server.send = moved, "anyone", lambda body: [body[:40_000]]
    read_shard(server)
    assert (server.resolved, tokens_sent(server)) == (SHARDS[:1], [{"Bearer anyone"}, {None}])


def test_a_file_server_that_is_down_is_left_for_another(server):
    def fail_over(request):
        if request.server is first and server.downloads:
            server.file_server = second
            return 503, b""
        return None

    with server.file_server as first:
        second = Server(server)
        server.trouble, server.send = fail_over, lambda body: [body[:40_000]]
        read_shard(server)
    assert server.resolved == SHARDS[:1] * 2


def test_a_next_page_on_another_host_gets_no_token(server):
    assert len(list(server.source.iterdir())) > PAGE
    server.url = server.file_server.url  # the first page's link is made from this
    Repository(HubName.parse(NAME), retries.RetryPolicy(100))
    assert tokens_sent(server) == [{"Bearer anyone"}, {None}]


@pytest.mark.parametrize("lifetime", [None, lambda: 3600], ids=["mirror", "hub"])
def test_a_gated_model_comes_with_the_right_token(server, container, lifetime):
    server.token, server.lifetime = "anyone", lifetime
    assert weights_of(laguna_lab.convert(NAME)) == weights_of(container())


@pytest.mark.parametrize(
    ("name", "token", "said"),
    [
        (NAME, INVALID_TOKEN, 'HTTP 401: "Invalid credentials in Authorization header".*Check your token'),
        (NAME, NARROW_TOKEN, 'HTTP 403: "Please enable access to public gated repositories.*Check your token'),
        (NAME, "anyone", 'is gated.*HTTP 403: "You are not in the authorized list.*Accept its terms'),
        (NAME, "", "is gated.*Please log in.*set HF_TOKEN"),
        ("owner/none", "anyone", "neither a folder nor a model"),
        ("owner/none", "", "neither a folder nor a model.*set HF_TOKEN"),
        (NAME, "“secret”", "token has a character"),
    ],
)
def test_a_refusal_gives_the_hubs_reason(server, monkeypatch, tmp_path, name, token, said):
    server.token = "secret"
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "no-token"))
    with pytest.raises(LagunaError, match=said) as refusal:
        laguna_lab.convert(name)
    assert ("secret" in str(refusal.value), server.clock.now) == (False, 0)


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ((451, b"", {"X-Error-Message": "Not in \x1b[2Jyour country"}), '(HTTP 451: "Not in [2Jyour country").'),
        ((403, b"<html>Blocked</html>"), "(HTTP 403)."),
    ],
)
def test_another_refusal_is_not_taken_for_a_wrong_name(server, answer, said):
    server.trouble = lambda request: answer if SHARDS[0] in request.path else None
    with pytest.raises(LagunaError, match=re.escape(f"The hub refuses {NAME}/{SHARDS[0]} {said}")):
        read_shard(server)


@pytest.fixture
def all_proxy(monkeypatch):
    """Sets ALL_PROXY, and no other proxy variable. huggingface_hub reads them when it makes its session."""

    def use(url):
        for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
            monkeypatch.delenv(name.upper(), raising=False)
        monkeypatch.setenv("ALL_PROXY", url)
        close_session()

    yield use
    close_session()


@pytest.mark.parametrize("scheme", ["socks5", "socks5h"])
def test_every_request_goes_through_a_socks_proxy(server, container, all_proxy, scheme):
    with socks_proxy(server.server_port, server.file_server.server_port) as proxy:
        all_proxy(f"{scheme}://127.0.0.1:{proxy.port}")
        assert weights_of(laguna_lab.convert(NAME)) == weights_of(container())
    assert proxy.connections.count(server.server_port) >= sum(to_hub for _, to_hub, _ in server.requests)
    assert proxy.connections.count(server.file_server.server_port) == 3 * len(SHARDS)  # a header takes two reads


def test_the_app_can_be_imported_with_a_socks_proxy(all_proxy):
    """Gradio makes an HTTP client on import."""
    with socks_proxy() as proxy:
        all_proxy(f"socks5://127.0.0.1:{proxy.port}")
        subprocess.run([sys.executable, "-c", "import laguna_lab.apps.ui.serve"], check=True)


def test_the_app_names_a_proxy_url_that_cannot_be_used(all_proxy):
    """GNOME's settings write socks://."""
    with socks_proxy() as proxy:
        all_proxy(f"socks://127.0.0.1:{proxy.port}/")
        command = [sys.executable, "-c", "from laguna_lab.apps.cli import main; main()", "app", "--model", "nano"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert "must start with http://" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_kind_of_proxy_that_cannot_be_used_is_named(server, all_proxy):
    with socks_proxy() as proxy:
        all_proxy(f"socks4://me:secret@127.0.0.1:{proxy.port}")
        with pytest.raises(LagunaError, match="proxy.*socks4://") as refusal:
            read_shard(server)
    assert "secret" not in str(refusal.value)
