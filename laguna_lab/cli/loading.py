"""From the loading flags to a model."""

from .. import api
from ..errors import LagunaError, real_number
from .flags import Options


def load(model: str, flags: Options, **fixed: object) -> api.Model:
    options = {**flags, **fixed}
    if "confidence" in options:
        if options.get("prefetch") is False:
            raise LagunaError("--confidence has no meaning with --no-prefetch.")
        options["prefetch"] = real_number("--confidence", options.pop("confidence"), 0.01, 0.99)
    return api.load(model, **options)
