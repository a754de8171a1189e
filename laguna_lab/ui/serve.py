"""Serves the page, on this machine only."""

import gradio as gr
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..api import Model
from ..errors import LagunaError
from .chat import build_page


class _NothingFromOutside:
    """Tells the browser to fetch nothing from another site, whatever an answer's Markdown asks for."""

    POLICY = b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", []), (b"content-security-policy", self.POLICY)]
            await send(message)

        await self.app(scope, receive, send_with_policy)


def serve(model: Model, port: int | None) -> None:
    """Open the page in the user's browser, and serve it until Ctrl-C."""
    model.chat([{"role": "user", "content": "?"}])  # not run: a model that cannot chat is refused before the page is up

    page = build_page(model)
    try:
        _, url, _ = page.launch(
            server_name="127.0.0.1",
            server_port=port,
            inbrowser=True,
            share=False,
            quiet=True,
            prevent_thread_lock=True,
            ssr_mode=False,
            footer_links=[],
            theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]),
            app_kwargs={"middleware": [Middleware(_NothingFromOutside)]},
        )
    except OSError as error:
        raise LagunaError(f"Cannot listen on port {port or '7860 or those after it'}. Give another --port.") from error
    print(f"The chat is at {url} (Ctrl-C ends it).", flush=True)
    page.block_thread()
