"""A backend that says what it is told to, for testing all that stands above the seam."""

import numpy as np

from . import tiny


class ScriptedBackend:
    """Keeps the real backend's states, and leaves their keys and values empty."""

    vocab_size, context, chunk, threads, batch_invariant, mtp = tiny.VOCAB, 2048, 2048, 1, False, None
    stages, cuts_back_snapshots, resets = 1, True, 0

    def __init__(self, script):
        self.script = iter(script)

    def check(self):
        pass

    def forward(self, batch):
        for span in batch.spans:
            span.state.length += len(span.ids)
        for row in batch.logits:
            row[:] = 100 * (np.arange(self.vocab_size) == next(self.script, tiny.END))
        yield from ()


def spelled(text):
    """Ordinary tokens, even for text that looks like an added token."""
    tokenizer = tiny.byte_tokenizer()
    return [token for char in text for token in tokenizer.encode(char, add_special_tokens=False).ids]


def script(model, *parts):
    """Make `model` say these strings and token ids, then end its turn."""
    ids = [token for part in parts for token in (spelled(part) if isinstance(part, str) else [part])]
    model.forget()
    model.engine.scheduler.backend = ScriptedBackend(ids)
    return model
