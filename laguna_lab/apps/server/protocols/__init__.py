"""The wire formats. Each maps a body to the one `Request`, and the one stream of `Event`s to its own."""

from .chat_completions import ChatCompletions
from .completions import Completions
from .messages import AnthropicMessages
from .protocol import Protocol
from .responses import Responses

PROTOCOLS: dict[str, type[Protocol]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": AnthropicMessages,
}
