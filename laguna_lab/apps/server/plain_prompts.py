"""The prompts of plain completions: their tokens, and their text for `echo`."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from laguna_lab.api import Model
from laguna_lab.text.streaming import Detokenizer
from laguna_lab.text.tokenizer import Tokenizer
from .errors import Refusal

MOST_TOKENS = 1 << 15  # in all of a request's prompts, unless the context is longer. Their logprobs stay in memory


class PlainPrompt(NamedTuple):
    """A prompt as the client gave it, and as the model sees it."""

    given: str | list[int]
    ids: list[int]

    def echo(self, tokenizer: Tokenizer) -> tuple[str, list[int]]:
        """The prompt's text, and where each token starts in it. A BOS that the server has added has no text."""
        if isinstance(self.given, str):
            offsets = list(tokenizer.token_offsets(self.given))
            return self.given, [0] * (len(self.ids) - len(offsets)) + offsets
        detokenizer = Detokenizer(tokenizer, [])
        pieces = [detokenizer.add(token) for token in self.ids]
        return "".join(pieces) + detokenizer.rest(), [0, *itertools.accumulate(map(len, pieces[:-1]))]

    def shared_with(self, other: "PlainPrompt") -> int:
        """The number of tokens that both begin with."""
        differences = (at for at, (a, b) in enumerate(zip(self.ids, other.ids, strict=False)) if a != b)
        return next(differences, min(len(self.ids), len(other.ids)))


def read_prompts(model: Model, given: Sequence[str | list[int]]) -> list[PlainPrompt]:
    prompts, tokens, limit = [], 0, max(MOST_TOKENS, model.context)
    for each in given:
        prompts.append(PlainPrompt(each, ids := model.prompt_ids(each)))
        if (tokens := tokens + len(ids)) > limit:
            message = f"prompt: a request's prompts may have {limit:,} tokens in all. Send fewer at a time."
            raise Refusal(400, message, param="prompt")
    return prompts
