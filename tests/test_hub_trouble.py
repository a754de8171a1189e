"""A download through rate limits, outages, expired addresses and dropped connections. The clock is a stand-in too."""

import itertools
import random
import re
from email.utils import formatdate

import pytest

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.system import consent
from laguna_lab.weights.hub import retries
from .test_convert import weights_of
from .test_hub import NAME, SHARDS, hub  # noqa: F401

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("hub")]
MIDWAY = f"{SHARDS[2]}.* bytes=[1-9][0-9]{{4}}"  # the request that resumes the third shard


@pytest.fixture
def calm(container):
    return weights_of(container())


@pytest.fixture
def server(hub):  # noqa: F811
    """Every response breaks off after 40,000 bytes, so each shard takes several requests."""
    hub.send = lambda body: [body[:40_000]]
    assert (hub.source / SHARDS[0]).stat().st_size > 4 * 40_000
    return hub


def for_a_while(hub, first_request, seconds, answer):  # noqa: F811
    """From the first request that matches a pattern, for so long, each one gets `answer(the seconds left)`."""
    span = []  # its start and end, and the number of requests until it began

    def trouble(request):
        if not span and re.search(first_request, f"{request.path} {request.headers['Range']}"):
            span.extend([hub.clock.now, hub.clock.now + seconds, len(hub.requests)])
        return answer(span[1] - hub.clock.now) if span and hub.clock.now < span[1] else None

    hub.trouble = trouble
    return span


def test_a_stormy_night_gives_the_bytes_of_a_calm_one(server, calm, cli, models_folder, caplog):
    chance, lives = random.Random(0), itertools.cycle([0, 0.3, 1e9, 0.3])
    server.lifetime = lambda: next(lives)
    server.send = lambda body: [body[: chance.randrange(len(body) + 1)] if chance.random() < 0.4 else body[:40_000]]
    for_a_while(server, MIDWAY, 60, lambda left: (429, b"", {"Retry-After": int(left) + 1}))
    assert cli("pull", NAME)[0] == 0
    assert weights_of(models_folder / "owner--tiny") == calm
    assert "as it asks: the hub limits the rate of requests" in caplog.text
    tokens = {to_hub: {token for _, same, token in server.requests if same == to_hub} for to_hub in (True, False)}
    assert tokens == {True: {"Bearer anyone"}, False: {None}}


@pytest.mark.parametrize(
    ("first_request", "header"),
    [
        ("api/models", "seconds"),
        ("/tree/", "date"),
        ("config.json", "the hub's own"),
        ("bytes=0-", "seconds"),
        (f"{SHARDS[1]} None", "the hub's own"),
        (f"{SHARDS[1]}.* bytes=0-[0-9]{{5}}", "the hub's own"),
    ],
)
def test_no_request_is_made_while_the_hub_asks_for_a_pause(hub, calm, caplog, first_request, header):  # noqa: F811
    def headers(left):
        return {
            "seconds": {"Retry-After": int(left), "RateLimit": '"api";r=400;t=1'},
            "date": {"Retry-After": formatdate(hub.clock.time() + left + 1, usegmt=True)},
            "the hub's own": {"RateLimit": f'"resolvers";r=0;t={int(left)}'},
        }[header]

    span = for_a_while(hub, first_request, 60, lambda left: (429, b"", headers(left)))
    assert weights_of(laguna_lab.convert(NAME)) == calm
    assert sum(span[0] <= time < span[1] for time, _, _ in hub.requests[span[2] :]) < len(SHARDS)  # under way already
    assert "as it asks: the hub limits the rate of requests" in caplog.text


@pytest.mark.parametrize(
    ("answer", "first_request", "said"),
    [
        ("drop", MIDWAY, "there is no connection to the hub"),
        ((503, b""), "api/models", "the hub is not available (HTTP 503)"),
        ((200, b"<html>Sign in to our Wi-Fi</html>" * 9), MIDWAY, "something else was sent"),
    ],
)
def test_an_hours_outage_is_waited_out(server, calm, caplog, answer, first_request, said):
    for_a_while(server, first_request, 3600, lambda left: answer)
    assert weights_of(laguna_lab.convert(NAME)) == calm
    waits = [record.message for record in caplog.records if record.message.startswith("Waiting for up to 12 h")]
    assert 2 <= len(waits) <= 8
    assert all(said in wait for wait in waits)
    assert "The hub answers again" in caplog.text


def test_waiting_has_an_end(hub, cli):  # noqa: F811
    hub.trouble = lambda request: "drop"
    with pytest.raises(LagunaError, match="no connection.*Check the connection"):
        laguna_lab.convert(NAME)
    assert hub.clock.now <= retries.OFFLINE_RETRY_SECONDS

    hub.trouble = lambda request: (429, b"", {"Retry-After": 86400})
    with pytest.raises(LagunaError, match="It asks for a pause of 24 h"):
        laguna_lab.convert(NAME)
    hub.trouble = lambda request: (503, b"")
    assert "HTTP 503" in cli("plan", NAME)[2]
    assert hub.clock.now <= retries.OFFLINE_RETRY_SECONDS + retries.QUERY_RETRY_SECONDS

    hub.trouble, hub.lifetime = lambda request: None, lambda: 0
    with pytest.raises(LagunaError, match=r"127.0.0.1 refuses the hub's address for it \(HTTP 403\)") as refused:
        laguna_lab.convert(NAME)
    assert "expires" not in str(refused.value)


def test_it_resumes_within_a_shard_after_giving_up(server, calm, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "DOWNLOAD_RETRY_SECONDS", 100)
    whole = server.send_weights
    server.send_weights = lambda name, start, body: [] if name == SHARDS[1] and start >= 80_000 else server.send(body)
    with pytest.raises(LagunaError, match=f"Cannot download {NAME}/{SHARDS[1]}"):
        laguna_lab.convert(NAME, tmp_path / "out")
    had = next(tmp_path.glob("out/*/1.shard")).stat().st_size
    server.send_weights, server.downloads = whole, []
    assert weights_of(laguna_lab.convert(NAME, tmp_path / "out")) == calm
    assert server.downloads[0] == (SHARDS[1], had)
    assert had == 80_000


def test_other_settings_do_not_undo_a_large_download_unasked(hub, monkeypatch, cli):  # noqa: F811
    monkeypatch.setattr(retries, "DOWNLOAD_RETRY_SECONDS", 100)
    monkeypatch.setattr(consent, "LARGE_BYTES", 100_000)
    whole = hub.send_weights
    hub.send_weights = lambda name, start, body: [] if name == SHARDS[4] else [body]
    assert cli("pull", NAME, "--experts", "int8", "--yes")[0] == 1
    hub.send_weights = whole
    assert "add --yes" in cli("chat", NAME)[2]
    assert cli("pull", NAME, "--experts", "int8")[0] == 0
    assert hub.downloads == [(SHARDS[4], 0)]
