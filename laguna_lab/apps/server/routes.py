"""The app, and the routes that answer. None of them touches the model's lock, so all answer during a long prefill."""

from collections.abc import Awaitable, Callable, Collection
from functools import partial

from fastapi import APIRouter, FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.routing import Route

from laguna_lab.api import Model
from laguna_lab.errors import LagunaError
from .about import about_routes
from .answer import Answer
from .errors import Refusal, error_response
from .guard import ServerAccessMiddleware
from .intake import Intake
from .monitor import Monitor, MonitorMiddleware
from .protocols import PROTOCOLS, Protocol
from .protocols.protocol import Shared
from .request import Json
from .sending import EventStream, send_whole
from .workers import QueuedRequest, Workers

UNENFORCED_HEADER = "X-Unenforced-Keywords"


def build_app(
    model: Model,
    workers: Workers,
    intake: Intake,
    shared: Shared,
    api_key: str | None,
    hosts: Collection[str],
    origins: Collection[str],
) -> FastAPI:
    app, monitor = FastAPI(openapi_url=None), Monitor(model, workers)
    routers = _answer_routes(model, workers, intake, shared), about_routes(model, workers, intake, shared)
    routers[1].add_api_route("/metrics", monitor.metrics)
    routes = [route for router in routers for route in router.routes if isinstance(route, Route)]
    for router in routers:
        app.include_router(router)
    app.add_middleware(ServerAccessMiddleware, api_key=api_key, hosts=hosts, origins=origins)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=list(origins),
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[UNENFORCED_HEADER],
        )
    app.add_middleware(MonitorMiddleware, monitor=monitor, routes=routes)

    @app.exception_handler(LagunaError)
    async def refused(request: Request, error: LagunaError) -> Response:
        return error_response(error, request.scope)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        known = ", ".join(f"{method} {route.path_format}" for route in routes for method in route.methods or ())
        message = f"There is no route {request.method} {request.url.path[:100]}. The routes are: {known}."
        return error_response(Refusal(error.status_code, message), request.scope)

    return app


def _answer_routes(model: Model, workers: Workers, intake: Intake, shared: Shared) -> APIRouter:
    router = APIRouter()

    def endpoint(kind: type[Protocol]) -> Callable[[Request], Awaitable[Response]]:
        def prepare(body: Json) -> tuple[Protocol, Answer]:
            protocol = kind(body, shared)
            return protocol, Answer(model, protocol.request, shared.defaults)

        async def respond(request: Request) -> Response:
            protocol, answer = await intake.take(request, prepare)  # first, so that errors keep their status
            client = f"{request.client and request.client.host} {answer.request.user}"
            workers.submit(job := QueuedRequest(client, answer, request.state.body_bytes))
            request.state.job, ended = job, partial(workers.cancel, job)
            response: Response
            if answer.request.stream:
                response = EventStream(protocol, job, ended)
            else:
                response = await send_whole(request, protocol, job, ended)
            if answer.unenforced:
                response.headers[UNENFORCED_HEADER] = ", ".join(answer.unenforced)
            return response

        return respond

    for path, kind in PROTOCOLS.items():
        router.add_api_route(path, endpoint(kind), methods=["POST"])

    @router.get("/v1/responses/{id}")
    async def stored_response(id: str) -> Json:
        if (response := shared.responses.get(f"response {id}")) is None:
            raise Refusal(404, "There is no such response. Only recent ones are kept.")
        return response

    @router.delete("/v1/responses/{id}")
    async def delete_response(id: str) -> Json:
        items = (await stored_response(id))["output"]
        for key in (f"response {id}", f"input of response {id}", *(f"item {item['id']}" for item in items)):
            shared.responses.drop(key)
        return {"id": id, "object": "response", "deleted": True}

    return router
