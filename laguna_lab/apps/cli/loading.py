"""From the loading flags to a model."""

from laguna_lab import api
from laguna_lab.errors import LagunaError, real_number
from .flags import Options


def load_options(flags: Options) -> Options:
    """The keywords of `load`."""
    options = dict(flags)
    if "confidence" in options:
        if options.get("prefetch") is False:
            raise LagunaError("--confidence has no meaning with --no-prefetch.")
        options["prefetch"] = real_number("--confidence", options.pop("confidence"), 0.01, 0.99)
    return options


def load(model: str, flags: Options, **fixed: object) -> api.Model:
    return api.load(model, **load_options(flags | fixed))
