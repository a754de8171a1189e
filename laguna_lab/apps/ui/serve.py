"""Serves the page."""

import time
from contextlib import suppress

import gradio as gr
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from laguna_lab.apps.addresses import is_loopback
from laguna_lab.errors import LagunaError
from .guard import AppAccessMiddleware, check_address
from .host import Host
from .page import Page, news
from .parts import static

LARGEST_UPLOAD = "200mb"
SCRIPTS = "settings.js", "numbers.js", "storage.js", "conversation.js", "access.js"  # they run before any widget's


def serve(host: Host, address: str = "127.0.0.1", port: int | None = None, password: str | None = None) -> None:
    """Open the page in the user's browser, load the first model behind it, and serve until Ctrl-C."""
    check_address(address, password)

    async def poll(request: Request) -> Response:  # a plain route: a Gradio event costs the model far more time
        body = news(host, request.query_params.get("seen"))
        return Response(body, media_type="application/json", headers={"Cache-Control": "no-store"})

    page = Page(host)
    try:
        _, url, _ = page.blocks.launch(
            server_name=f"[{address.strip('[]')}]" if ":" in address else address,
            server_port=port,
            inbrowser=is_loopback(address),
            share=False,
            quiet=True,
            prevent_thread_lock=True,
            ssr_mode=False,
            mcp_server=False,
            enable_monitoring=False,
            run_history=False,
            footer_links=[],
            max_file_size=LARGEST_UPLOAD,
            theme=_theme(),
            css=static("app.css") + static("chat.css"),
            head=f"<script>{''.join(map(static, SCRIPTS))}</script>",
            app_kwargs={
                "middleware": [Middleware(AppAccessMiddleware, password)],
                "routes": [Route("/news/poll", poll), *page.chat.routes.all],
            },
        )
    except OSError as error:
        where = f"{address}, port {port or '7860 or those after it'}"
        raise LagunaError(f"Cannot listen on {where}. Give another --port or --host.") from error
    host.switch(host.first)
    print(f"The app is at {url} (Ctrl-C ends it).", flush=True)
    with suppress(KeyboardInterrupt):
        while True:
            time.sleep(1)
    page.stop_all()
    host.close()
    page.blocks.close(verbose=False)


def _theme() -> gr.themes.Base:
    """Gradio's default with the system's fonts, and with colours that give text a contrast of 4.5 to 1."""
    fonts = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}
    return gr.themes.Default(primary_hue="sky", neutral_hue="slate", **fonts).set(  # type: ignore[arg-type]
        body_text_color_subdued="*neutral_600",
        body_text_color_subdued_dark="*neutral_400",
        input_placeholder_color="*neutral_500",
        input_placeholder_color_dark="*neutral_400",
        color_accent="*primary_700",
        slider_color_dark="*primary_500",
        checkbox_border_color="*neutral_500",
        checkbox_border_color_dark="*neutral_400",
        button_primary_background_fill="*primary_700",
        button_primary_background_fill_dark="*primary_700",
        button_primary_background_fill_hover="*primary_800",
        button_primary_background_fill_hover_dark="*primary_800",
        button_cancel_background_fill="#b91c1c",
        button_cancel_background_fill_dark="#b91c1c",
        button_cancel_background_fill_hover="#991b1b",
        button_cancel_background_fill_hover_dark="#991b1b",
    )
