"""The server's API inside the app. It follows the loaded model, and is a 503 while there is none."""

import re
import time
from collections.abc import Callable

from fastapi.dependencies import models as fastapi_models
from starlette.types import Receive, Scope, Send

from laguna_lab.api import Model
from laguna_lab.apps.server.errors import Refusal
from laguna_lab.apps.server.guard import Access
from laguna_lab.apps.server.model_api import ModelApi, api_without_model
from laguna_lab.apps.server.prompts import check_defaults
from laguna_lab.apps.server.request import Json
from laguna_lab.apps.server.workers import Borrow, QueuedRequest

# All other paths are the page's.
API_PATH = re.compile(r"/(v1|health|props|experts|profile|metrics|tokenize|tokenizer_info|detokenize)(/|$)")
SENDING_SECONDS = 2.0  # how long a switch waits for the requests that it has ended to send their errors


def replacing_model() -> Refusal:
    return Refusal(503, "The app is loading a model. Try again shortly.", "model_loading")


class AppApi:
    """An ASGI app that passes each request to the `ModelApi` of the model that is loaded when it arrives."""

    def __init__(self, defaults: Json, password: str | None, borrow: Borrow, is_loading: Callable[[], bool]) -> None:
        # The password is the API's key. As for the page, it makes a check of the Host needless.
        self._access = Access(password, None if password else ())
        self._defaults, self._borrow, self._is_loading = defaults, borrow, is_loading
        self.current: ModelApi | None = None
        self._without_model, self._in_flight = api_without_model(self._access, self._why_no_model), 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (api := self.current):
            await self._without_model(scope, receive, send)
            return
        self._in_flight += 1
        try:
            # Starlette puts the app into the scope, and uvicorn keeps a scope for as long as its connection is open.
            await api.app(dict(scope), receive, send)
        finally:
            self._in_flight -= 1

    def requests(self) -> list[QueuedRequest]:
        """The running and the waiting ones."""
        return [*api.workers.running, *api.workers.waiting] if (api := self.current) else []

    def open(self, model: Model) -> None:
        if self._defaults:
            check_defaults(model, self._defaults)
        self.current = ModelApi(model, self._defaults, self._access, borrow=self._borrow)

    def close(self, why: Callable[[], Refusal] = replacing_model) -> None:
        """End the requests for the present model. Not to be called on the event loop."""
        api, self.current = self.current, None
        if api:
            api.close(why)
        deadline = time.monotonic() + SENDING_SECONDS
        while self._in_flight and time.monotonic() < deadline:
            time.sleep(0.01)
        _clear_fastapi_caches()

    def _why_no_model(self) -> Refusal:
        if self._is_loading():
            return replacing_model()
        return Refusal(503, "No model is loaded. Choose one in the app's Models tab.", "no_model")


def _clear_fastapi_caches() -> None:
    """FastAPI memoizes facts about every route's function, for the whole process. Ours would keep their model alive."""
    for function in vars(fastapi_models).values():
        if hasattr(function, "cache_clear"):
            function.cache_clear()
