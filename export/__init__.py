"""Exports a laguna-lab model as ONNX graphs, one for each layer. docs/onnx.md describes these names."""

from .checking import check
from .writer import export

__all__ = ["check", "export"]
