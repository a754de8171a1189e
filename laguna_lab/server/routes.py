"""The routes. None of them touches the model's lock, so all answer during a long prefill."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import fields
from typing import Any

from fastapi import FastAPI, Request
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ..api import Model
from ..errors import LagunaError
from .answers import Answer, Chat, Completion, Json
from .errors import Refusal, as_refusal, error_body, error_response
from .guard import ServerAccessMiddleware, read_body
from .requests import ChatRequest, CompletionRequest
from .workers import Job, Workers

KEEP_ALIVE_SECONDS = 10.0  # agents give up on a silent connection, and a prefill can take minutes


def build_app(
    model: Model,
    workers: Workers,
    defaults: Json,
    api_key: str | None,
    hosts: Collection[str],
    origins: Collection[str],
) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(ServerAccessMiddleware, api_key=api_key, hosts=hosts, origins=origins)
    if origins:
        app.add_middleware(CORSMiddleware, allow_origins=list(origins), allow_methods=["*"], allow_headers=["*"])

    @app.exception_handler(LagunaError)
    async def refused(request: Request, error: LagunaError) -> Response:
        return error_response(as_refusal(error))

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        return error_response(Refusal(error.status_code, f"{error.detail}. The API is under /v1."))

    async def answer(request: Request, prepare: Callable[[Json], Answer]) -> Response:
        made = await run_in_threadpool(prepare, await read_body(request))  # first, so that errors keep their status
        job = Job(f"{request.client and request.client.host} {made.request.user}", made)
        workers.submit(job)
        if made.request.stream:
            return _Stream(_events(made, job), lambda: workers.cancel(job))
        gone = asyncio.ensure_future(request.receive())  # all that can still arrive is a disconnect
        gone.add_done_callback(lambda _: job.results.put_nowait(Refusal(400, "The client has gone.")))
        try:
            choices = []
            while isinstance(result := await job.results.get(), dict):
                choices.append(result)
            return (
                error_response(result)
                if result
                else Response(json.dumps(made.whole(choices)), media_type="application/json")
            )
        finally:
            gone.cancel()
            workers.cancel(job)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, lambda body: Chat(model, ChatRequest.read(body), defaults))

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await answer(request, lambda body: Completion(model, CompletionRequest.read(body), defaults))

    @app.get("/v1/models")
    async def models() -> Json:
        entry = {"id": model.name, "object": "model", "created": 0, "owned_by": "laguna-lab"}
        return {"object": "list", "data": [entry | dict.fromkeys(("context_length", "max_model_len"), model.context)]}

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/props")
    async def props() -> Json:
        manifest = model.plan.manifest
        kinds = {name: ".experts." in name for name in manifest.precision if not name.endswith(".router")}
        experts, dense = ({manifest.precision[name] for name in kinds if kinds[name] == kind} for kind in (True, False))
        return {
            "model": model.name,
            "revision": manifest.source.get("revision"),
            "synthetic": manifest.synthetic,
            "checksum": manifest.identity,
            "precision": {"experts": sorted(experts), "dense": sorted(dense), "kv": model.plan.kv},
            "backend": model.backend,
            "context": model.context,
            "route_bias": model.cache.route_bias,
        }

    @app.get("/experts")
    async def experts() -> Json:
        cache = model.cache
        figures = {"uses": cache.uses.tolist(), "routing_ema": cache.routing_ema().round(4).tolist()}
        return {"slots": model.expert_slots, "cached": sorted(cache.cached()), **figures}

    @app.get("/profile")
    async def profile() -> Json:
        stats = model.stats
        names = [*(each.name for each in fields(stats) if each.repr), "prefill_tok_s", "decode_tok_s", "hit_rate"]
        return {name: getattr(stats, name) for name in names} | {
            "busy": bool(workers.running),
            "running": len(workers.running),
            "waiting": workers.waiting,
        }

    return app


async def _events(answer: Answer, job: Job) -> AsyncIterator[str]:
    def event(data: Json) -> str:
        return f"data: {json.dumps(data)}\n\n"

    while True:
        try:
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                result = await job.results.get()
        except TimeoutError:
            yield ": keep-alive\n\n"
            continue
        if not isinstance(result, dict):
            break
        yield event(answer.chunk(result))
    if result:
        yield event(error_body(result))
    elif answer.request.stream_options.include_usage:
        yield event(answer.chunk(None))
    yield "data: [DONE]\n\n"


class _Stream(StreamingResponse):
    """Calls `ended` however the stream ends, even if it never began."""

    def __init__(self, events: AsyncIterator[str], ended: Callable[[], Any]) -> None:
        super().__init__(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")
        self._ended = ended

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._ended()
