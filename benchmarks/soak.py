"""500 mixed requests from 16 clients, with disconnects and malformed bodies. Fails on a 5xx, a hang, a crossed answer
or growing memory.

python benchmarks/soak.py
"""

import http.client
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import psutil
from serving import server

import laguna_lab

CLIENTS, REQUESTS, NEW_TOKENS = 16, 500, 12
JUNK: list[Any] = [None, -1, 1e400, "", "\ud800", [], [[]], {}, {"type": 5}, [{"role": "user"}], True, 10**30]
FIELDS = "messages tools tool_choice stop seed temperature response_format max_tokens top_k stream_options".split()  # noqa: SIM905


def messages(number: int) -> list[dict[str, str]]:
    """Conversations that share a start, and are longer than nano's window."""
    system = "import os\nimport sys\n" * 20 * (number % 2)
    return [{"role": "system", "content": system}, {"role": "user", "content": f"Return item {number}. " * number}]


def main() -> None:
    with laguna_lab.load("nano") as model:
        answers = (model.chat(messages(n), seed=n, max_tokens=NEW_TOKENS, speculate=False) for n in range(1, 41))
        expected = {n: "".join(event.text for event in events) for n, events in enumerate(answers, 1)}
    memory: list[int] = []

    def request(index: int) -> str:
        chance = random.Random(index)
        number, kind = chance.randint(1, 40), chance.choice(["plain", "stream"] * 2 + ["leave", "junk", "cut"])
        stream = kind == "stream" or (kind != "plain" and chance.random() < 0.5)
        body = {"messages": messages(number), "seed": number, "max_tokens": NEW_TOKENS, "stream": stream}
        body |= {
            "user": str(index % CLIENTS),
            **({chance.choice(FIELDS): chance.choice(JUNK)} if kind == "junk" else {}),
        }
        text = json.dumps(body)[: chance.randrange(99) if kind == "cut" else None]
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            connection.request("POST", "/v1/chat/completions", text)
            if kind == "leave":
                time.sleep(chance.random())
                return kind
            response = connection.getresponse()
            data = response.read().decode()
        memory.append(psutil.Process(pid).memory_info().rss)
        assert response.status < 500, data
        assert "server_error" not in data
        if kind in ("plain", "stream"):
            chunks = [json.loads(line[6:]) for line in data.split("\n\n") if line.startswith("data: {")]
            parts = [chunk["choices"][0]["delta"] for chunk in chunks] or [json.loads(data)["choices"][0]["message"]]
            assert "".join(part.get("content", "") for part in parts) == expected[number]
        return f"{kind} {response.status}"

    with server("nano", "--parallel", "4") as (port, pid), ThreadPoolExecutor(CLIENTS) as pool:
        print(dict(sorted(Counter(pool.map(request, range(REQUESTS))).items())))
    early, late = max(memory[: len(memory) // 3]), max(memory)
    print(f"Memory: {early / 1e6:.0f} MB in the first third, {late / 1e6:.0f} MB in all")
    assert late < 1.05 * early


if __name__ == "__main__":
    main()
