"""1,800 mixed requests on three protocols from 16 clients, with disconnects, malformed bodies and pastes of 5 MB.
Fails on a 5xx, a hang, a crossed answer, or memory that passes `ram` or keeps growing.

python benchmarks/soak.py
python benchmarks/soak.py --app    # the app's port: with chats among the requests, and a page that shows the live view
"""

import argparse
import http.client
import json
import random
import statistics
import threading
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import psutil
from serving import app, server

import laguna_lab

CLIENTS, REQUESTS, NEW_TOKENS, RAM = 16, 1800, 12, 620_000_000
CHAT, RESPONSES, MESSAGES = PATHS = "/v1/chat/completions", "/v1/responses", "/v1/messages"
KINDS = {"plain": 8, "stream": 8, "call": 2, "leave": 3, "junk": 3, "cut": 2, "paste": 2}  # and how often
APP_RAM, APP_KINDS = 620_000_000, {"chat": 6, "closed tab": 1}
JUNK: list[Any] = [None, -1, 1e400, "", "\ud800", [], [[]], {}, {"type": 5}, [{"role": "user"}], True, 10**30]
FIELDS = "messages input system tools tool_choice stop seed temperature response_format text thinking max_tokens top_k"
PASTES = "def f(x):\n    return x\n", "a", "<think></assistant>", "é漢🙂 "


def messages(number: int) -> list[dict[str, str]]:
    """Conversations that share a start, and are longer than nano's window."""
    system = "import os\nimport sys\n" * 20 * (number % 2) + "Be brief."
    return [{"role": "system", "content": system}, {"role": "user", "content": f"Return item {number}. " * number}]


def body_for(path: str, chat: list[dict[str, str]], client: str, tool: str | None) -> dict[str, Any]:
    """With a `tool`, the answer must call it."""
    limit, schema = 99 if tool else NEW_TOKENS, {"properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
    function = {"name": tool, "parameters": schema, "strict": True}
    body: dict[str, Any]
    if path == MESSAGES:
        body = {
            "system": chat[0]["content"],
            "messages": chat[1:],
            "max_tokens": limit,
            "metadata": {"user_id": client},
        }
        return body | (
            {"tools": [{"name": tool, "input_schema": schema}], "tool_choice": {"type": "any"}} if tool else {}
        )
    body = {"messages": chat, "max_tokens": limit} if path == CHAT else {"input": chat, "max_output_tokens": limit}
    tools = [{"type": "function", **({"function": function} if path == CHAT else function)}]
    return body | {"user": client} | ({"tools": tools, "tool_choice": "required"} if tool else {})


def text_of(path: str, data: str) -> str:
    events = [json.loads(line[6:]) for line in data.splitlines() if line.startswith("data: {")]
    if path == CHAT:
        parts = [each["choices"][0]["delta"] for each in events] or [json.loads(data)["choices"][0]["message"]]
        return "".join(part.get("content", "") for part in parts)
    if path == RESPONSES and events:
        return "".join(each["delta"] for each in events if each["type"] == "response.output_text.delta")
    if path == RESPONSES:
        return "".join(item["content"][0]["text"] for item in json.loads(data)["output"] if item["type"] == "message")
    parts = [each["delta"] for each in events if "delta" in each] if events else json.loads(data)["content"]
    return "".join(part.get("text", "") for part in parts)


def chat_in_app(port: int, index: int, number: int, leave: bool) -> str | None:
    """Ask as the page does. Returns the answer, unless the tab is closed first."""
    system, question = (message["content"] for message in messages(number))
    conversation = json.dumps({"id": str(index), "system": system, "exchanges": [{"question": question}]})
    body = {"conversation": conversation, "settings": {"max_tokens": str(NEW_TOKENS), "seed": str(number)}}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST", f"/chat/answers/{index}", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        if leave:
            response.readline()
            return None
        last = json.loads(response.readlines()[-1])
    assert last["end"] == {"error": None, "stopped": False}, last
    return str(last["texts"]["answer"])


def answers_alone(thinking: bool | None) -> dict[int, str]:
    with laguna_lab.load("nano") as model:
        options: dict[str, Any] = {"thinking": thinking, "max_tokens": NEW_TOKENS, "speculate": False}
        answers = {n: model.chat(messages(n), seed=n, **options) for n in range(1, 41)}
        return {n: "".join(e.text for e in events if e.kind == "text") for n, events in answers.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--app", action="store_true")
    in_app = parser.parse_args().app
    expected, expected_in_chat = answers_alone(None), answers_alone(False) if in_app else {}
    ram, kinds = (APP_RAM, KINDS | APP_KINDS) if in_app else (RAM, KINDS)
    memory, health, over = list[int](), list[float](), threading.Event()

    def get(path: str) -> Any:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            connection.request("GET", path)
            return json.load(connection.getresponse())

    def watch() -> None:
        while not over.wait(0.05):
            began = time.monotonic()
            get("/health")
            health.append(time.monotonic() - began)
            if in_app:
                get("/news/poll")

    def request(index: int) -> str:
        chance = random.Random(index)
        number, path, (kind,) = chance.randint(1, 40), chance.choice(PATHS), chance.choices([*kinds], [*kinds.values()])
        chat, kind = messages(number), "paste" if index < 6 else kind  # six at once, to begin with
        if kind in APP_KINDS:
            assert chat_in_app(port, index, number, kind == "closed tab") in (expected_in_chat[number], None)
            return kind
        if kind == "paste":
            chat[1]["content"] = (unit := chance.choice(PASTES)) * (5_000_000 // len(unit.encode()))
        body = body_for(path, chat, str(index % CLIENTS), f"tool_{index}" if kind == "call" else None)
        body |= {"seed": number, "stream": kind == "stream" or (kind != "plain" and chance.random() < 0.5)}
        body |= {chance.choice(FIELDS.split()): chance.choice(JUNK)} if kind == "junk" else {}
        text = json.dumps(body, ensure_ascii=kind != "paste")[: chance.randrange(99) if kind == "cut" else None]
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            connection.request("POST", path, text.encode())
            if kind == "leave":
                time.sleep(chance.random())
                return f"{path} {kind}"
            response = connection.getresponse()
            data = response.read().decode()
        memory.append(psutil.Process(pid).memory_info().rss)
        assert response.status < 500, data
        assert "server_error" not in data
        assert "api_error" not in data
        assert kind not in ("plain", "stream") or text_of(path, data) == expected[number]
        assert kind != "call" or f'"name": "tool_{index}"' in data
        assert kind != "paste" or "maximum context length" in data
        return f"{path} {kind} {response.status}"

    process = app("--model", "nano", "--ram", str(ram)) if in_app else server("nano", "--ram", str(ram))
    with process as (port, pid), ThreadPoolExecutor(CLIENTS + 1) as pool:
        if in_app:
            urllib.request.urlopen(f"http://127.0.0.1:{port}/").close()
        watching = pool.submit(watch)
        try:
            print(dict(sorted(Counter(pool.map(request, range(REQUESTS))).items())))
        finally:
            over.set()
        watching.result()
        peak = get("/profile")["peak_rss_bytes"]
    # Through the first third, malloc's heaps grow to hold the pastes, by some 40 MB that are free and used again.
    third = len(memory) // 3
    early, late = statistics.median(memory[third:-third]), statistics.median(memory[-third:])
    print(f"Memory: {early / 1e6:.0f} MB early, {late / 1e6:.0f} MB late, and a peak of {peak / 1e6:.0f} MB")
    print(f"/health took at most {max(health):.2f} s")
    assert peak <= ram
    assert late < 1.05 * early


if __name__ == "__main__":
    main()
