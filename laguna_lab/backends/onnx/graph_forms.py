"""How a graph holds a matrix of each weight format. Codes are widened to 4 or 8 bits, and never rounded again."""

from typing import NamedTuple

from laguna_lab.kernels.formats.block import BLOCK_TYPES
from laguna_lab.kernels.formats.integer import INT4_OFFSET
from laguna_lab.kernels.formats.tiles import Layout, Stack
from laguna_lab.kernels.formats.weight_format import GROUP
from laguna_lab.weights.container.manifest import Record


class GraphForm(NamedTuple):
    """weight = value * scale - minimum, with a scale and any minimum for each group of columns."""

    bits: int  # of a value: 4 or 8; or 32 for plain floats
    group: int
    minimums: bool  # no operator has them, so they take a small product of their own


def graph_form(matrix: Layout | Stack) -> GraphForm:
    """The narrowest that holds all of the matrix's sections."""
    bits, groups, minimums = zip(*(_form(section.layout) for section in matrix.sections), strict=True)
    return GraphForm(max(bits), min(groups), any(minimums))


def uses_qmoe(record: Record) -> bool:
    """That operator takes no float weights."""
    return all(graph_form(layout).bits < 32 for layout in (record.gate_up, record.down))


def _form(layout: Layout) -> GraphForm:
    if kind := BLOCK_TYPES.get(layout.precision):
        linear = not kind.levels and not kind.grid
        return GraphForm(4 if linear and kind.code_bits <= 4 else 8, kind.sub_block, kind.minimum_bits > 0)
    return GraphForm(layout.format.bits, GROUP, layout.format is INT4_OFFSET)
