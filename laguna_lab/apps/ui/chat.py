"""The Chat tab: the conversation and its settings, and beside them the live view and the cache's controls.

The browser owns the open chat (static/conversation.js). It asks for answers through chat_routes.py.
"""

import gradio as gr

from .cache_panel import CachePanel
from .chat_routes import ChatRoutes
from .host import Host
from .parts import DIRECT, widget
from .settings_panel import SettingsPanel


class ChatTab:
    """The tab with the conversation, its settings, and the live map of the experts."""

    def __init__(self, host: Host) -> None:
        self.routes = ChatRoutes(host)
        with gr.Row():
            with gr.Column(scale=3, min_width=340, elem_id="talk"):
                with gr.Column(elem_id="conversation"):
                    self.saved = widget("history")  # its value is the open conversation, as JSON
                    widget("chat")
                    widget("box")
                # A closed gr.Accordion leaves its controls out of the page, where static/settings.js reads them.
                with gr.Column(elem_id="options"):
                    widget("system")
                    with gr.Column(elem_id="settings"):
                        self.settings = SettingsPanel()
            with gr.Column(scale=2, min_width=340):
                widget("live")
                self.cache = CachePanel(host)
        self.settings.reset.click(lambda: self.settings.shown(host.model), None, self.settings.outputs, **DIRECT)
