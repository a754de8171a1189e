"""A backend that says what it is told to, for testing all that stands above the seam."""

import numpy as np

from laguna_lab.generation.session import Session

from . import tiny


class ScriptedState:
    length = room = 0

    def cut_back(self, length):
        self.length = length
        return True

    def save(self):
        return None


class ScriptedBackend:
    vocab_size, context, chunk = tiny.VOCAB, 2048, 2048

    def __init__(self, script):
        self.script = iter(script)

    def new_state(self):
        return ScriptedState()

    def forward(self, ids, state, all_logits=False):
        state.length += len(ids)
        return np.eye(self.vocab_size, dtype=np.float32)[[next(self.script, tiny.END)]] * 100


def spelled(text):
    """Ordinary tokens, even for text that looks like an added token."""
    tokenizer = tiny.byte_tokenizer()
    return [token for char in text for token in tokenizer.encode(char, add_special_tokens=False).ids]


def script(model, *parts):
    """Make `model` say these strings and token ids, then end its turn."""
    ids = [token for part in parts for token in (spelled(part) if isinstance(part, str) else [part])]
    model.session = Session(ScriptedBackend(ids))
    return model
