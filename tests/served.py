"""A server on loopback, in a thread of this process, with the official clients."""

import contextlib
import functools
import http.client
import json
import threading
import time

import anthropic
import httpx2
import openai

from laguna_lab.apps.server.serving import open_port, server_for
from .marks import WINE

HELLO = [{"role": "user", "content": "Hello"}]


class Served:
    def __init__(self, model, port):
        self.model, self.port = model, port
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="key", max_retries=0)

    @functools.cached_property
    def anthropic(self):
        plain = {"http_client": httpx2.Client()} if WINE else {}  # Wine 8 lacks the SDK's keep-alive options
        return anthropic.Anthropic(base_url=f"http://127.0.0.1:{self.port}", api_key="key", max_retries=0, **plain)

    def send(self, path, body=None, method=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def ask(self, *arguments, **headers):
        with contextlib.closing(self.send(*arguments, **headers)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(model="any", messages=messages, **options)


@contextlib.contextmanager
def running(server, listener, model=None):
    served = Served(model, listener.getsockname()[1])
    served.server = server
    (thread := threading.Thread(target=server.run, args=([listener],))).start()
    try:
        yield served
    finally:
        served.client.close()
        server.should_exit = True
        thread.join()


@contextlib.contextmanager
def serving(model, defaults=None, **options):
    with (
        open_port("127.0.0.1", 0, None) as listener,
        server_for(model, defaults or {}, **options) as server,
        running(server, listener, model) as served,
    ):
        yield served


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
