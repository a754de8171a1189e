"""Run mixture-of-experts models that are larger than your RAM. docs/api.md describes these names."""

from .api import Model, convert, load
from .errors import LagunaError

__all__ = ["LagunaError", "Model", "convert", "load"]
