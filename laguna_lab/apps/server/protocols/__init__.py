"""The wire formats. Each translates a body to a `ClientRequest`, and `AnswerEvent`s to its own events."""

from .chat_completions import ChatCompletions
from .completions import Completions
from .messages import AnthropicMessages
from .protocol import WireProtocol
from .responses import Responses

PROTOCOLS: dict[str, type[WireProtocol]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": AnthropicMessages,
}
