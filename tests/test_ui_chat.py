"""The server's side of the Chat tab."""

import asyncio
import json
import threading

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from laguna_lab import LagunaError
from laguna_lab.apps.ui.answering import Answering
from laguna_lab.apps.ui.chat_routes import ChatRoutes
from laguna_lab.apps.ui.conversation import Conversation, Exchange
from laguna_lab.apps.ui.host import Host
from laguna_lab.apps.ui.settings_panel import chat_options


def request_body(question, system=""):
    conversation = {"id": "", "system": system, "exchanges": [{"question": question}]}
    return json.dumps({"conversation": json.dumps(conversation), "settings": {}})


def test_an_unanswered_question_is_joined_to_the_next():
    exchanges = [Exchange("a"), Exchange("b", "cut off", " "), Exchange("c", "hm", "C"), Exchange("d"), Exchange("e")]
    assert Conversation(system="s", exchanges=exchanges).messages(4) == [
        {"role": "system", "content": "s"},
        {"role": "user", "content": "a\n\nb\n\nc"},
        {"role": "assistant", "content": "C", "reasoning": "hm"},
        {"role": "user", "content": "d\n\ne"},
    ]


def test_the_controls_texts_become_options():
    settings = {"thinking": True, "temperature": "0.5", "top_k": "3", "max_tokens": " 12 ", "seed": ""}
    assert chat_options(settings) == {"temperature": 0.5, "top_k": 3, "max_tokens": 12}


@pytest.mark.parametrize(
    ("name", "text", "label"),
    [
        ("top_k", "2.5", "Top-k"),
        ("top_p", "", "Top-p"),
        ("thinking_budget", "-1", "Thinking budget"),
        ("seed", "x", "Seed"),
    ],
)
def test_a_bad_setting_is_named_by_its_label(name, text, label):
    with pytest.raises(LagunaError, match=f"^{label} takes a"):
        chat_options({name: text})


@pytest.mark.parametrize(
    ("question", "system", "message"),
    [
        (" ", "", "The message is empty"),
        ("a\ud800", "", "The message holds a lone surrogate"),
        ("a", "\ud800", "The system prompt holds a lone surrogate"),
        (5, "", "damaged"),
        ("a", "", "No model is loaded"),
    ],
)
def test_a_refusal_is_the_last_update(question, system, message):
    client = TestClient(FastAPI(routes=ChatRoutes(Host("nano", {})).all))
    reply = client.post(
        "/chat/answers/1", content=request_body(question, system), headers={"content-type": "application/json"}
    )
    assert message in json.loads(reply.text.splitlines()[-1])["end"]["error"]


def test_a_body_that_a_plain_form_could_send_is_refused():
    client = TestClient(FastAPI(routes=ChatRoutes(Host("nano", {})).all))
    assert (
        client.post("/chat/answers/1", content=request_body("a"), headers={"content-type": "text/plain"}).status_code
        == 422
    )


def test_a_closed_tab_stops_its_answer():
    host, waiting = Host("nano", {}), []
    scope = {"type": "http", "method": "POST", "path": "/chat/answers/1", "query_string": b""}
    scope["headers"] = [(b"content-type", b"application/json")]

    async def visit():
        incoming = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": request_body("a").encode()})

        async def send(message):
            if message.get("body"):
                waiting.extend(thread for thread in threading.enumerate() if isinstance(thread, Answering))
                incoming.put_nowait({"type": "http.disconnect"})

        await FastAPI(routes=ChatRoutes(host).all)(scope, incoming.get, send)

    with host.alone():  # so the answer waits for the model until it is stopped
        asyncio.run(visit())
        waiting[0].join(60)
        assert waiting[0].stopped
