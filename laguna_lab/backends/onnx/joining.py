"""Joins graphs that follow one another into one, in memory. The weights stay in their files."""

from collections.abc import Sequence
from pathlib import Path

RESIDUAL = "x", "residual"  # the output that the next graph takes as its `x`: the embedding's, or a layer's


def join(paths: Sequence[Path]) -> bytes:
    """The first graph keeps its names. Those of each later one get its file's stem as a prefix: layer-003/keys."""
    import onnx  # takes half a second, which a run on numba must not pay

    whole, *others = (onnx.load(path, load_external_data=False) for path in paths)
    graph = whole.graph
    for path, model in zip(paths[1:], others, strict=True):
        prefix = f"{path.stem}/"
        part = onnx.compose.add_prefix_graph(model.graph, prefix, inplace=True)
        for value in (*part.input, *part.output):
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_param not in ("", "tokens"):  # layers differ in their other sizes, such as a cache's
                    dim.dim_param = prefix + dim.dim_param
        residual = next(value for value in graph.output if value.name.rpartition("/")[2] in RESIDUAL)
        for node in part.node:
            node.input[:] = [residual.name if name == f"{prefix}x" else name for name in node.input]
        graph.output.remove(residual)
        graph.node.extend(part.node)
        graph.initializer.extend(part.initializer)
        graph.input.extend(value for value in part.input if value.name != f"{prefix}x")
        graph.output.extend(part.output)
    return whole.SerializeToString()
