"""Builds one ONNX graph. A value has the name of the node that makes it, so both read well in Netron.

The builder knows each value's float type, and adds a Cast only where one is needed. As in numpy, a node with inputs of
two float types works in float32. Otherwise its outputs have the type of its inputs.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

from laguna_lab.backends.onnx.targets import Target
from laguna_lab.weights.container.manifest import PAGE
from laguna_lab.weights.container.writer import safetensors_header

OPSET = 19  # the latest that MIGraphX documents
CONTRIB = {"GatherBlockQuantized", "GroupQueryAttention", "MatMulNBits", "QMoE", "RotaryEmbedding"}
CONTRIB |= {"CausalConvWithState", "GatedRMSNorm", "LinearAttention", "LinearAttentionGate"}  # a delta net's
CONTRIB |= {"FastGelu", "QuickGelu"}
_FILE_TYPES = {np.dtype(np.uint8): "U8", np.dtype(np.float32): "F32", np.dtype(ml_dtypes.bfloat16): "BF16"}
_FLOATS = np.dtype(np.float32), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)

Shape = Sequence[int | str]


@dataclass(frozen=True)
class Weight:
    """A tensor of a graph's weights file, whose values are made piece by piece as the file is written."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    pieces: Callable[[], Iterable[np.ndarray]]  # called when the file is written, and not before

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Builder:
    """An ONNX graph under construction, for one target. It yields the graph's file and its weights file."""

    def __init__(self, target: Target, accuracy_level: int) -> None:
        self.target, self.accuracy_level = target, accuracy_level
        self.compute: Any = target.dtype  # of attention and the KV cache
        self.types: dict[str, np.dtype] = {}  # of inputs, weights, constants, and what nodes make of floats
        self._nodes: dict[str, onnx.NodeProto] = {}
        self._inputs: dict[str, onnx.ValueInfoProto] = {}
        self._outputs: list[onnx.ValueInfoProto] = []
        self._constants: dict[str, onnx.TensorProto] = {}
        self._weights: list[Weight] = []

    def input(self, name: str, dtype: Any, shape: Shape) -> str:
        self._inputs[name], self.types[name] = _describe(name, dtype, shape), np.dtype(dtype)
        return name

    def output(self, name: str, value: str, dtype: Any, shape: Shape) -> None:
        """Cast and rename `value`, and make it an output. No node may use it afterwards."""
        value = self.cast(value, dtype)
        for node in self._nodes.values():
            for names in (node.input, node.output):
                names[:] = [name if each == value else each for each in names]
        self._outputs.append(_describe(name, dtype, shape))

    def node(self, op: str, name: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any) -> str:
        if len(self._floats(inputs)) > 1:
            inputs = tuple(self.widen(each) if self._floats([each]) else each for each in inputs)
        domain = "com.microsoft" if op in CONTRIB else ""
        node = helper.make_node(op, inputs, outputs or [name], name, domain=domain, **attributes)
        assert self._nodes.setdefault(name, node) == node, f"two nodes are named {name}"
        types = {helper.tensor_dtype_to_np_dtype(attributes["to"])} if op == "Cast" else self._floats(inputs)
        self.types |= {output: dtype for output in node.output for dtype in types}
        return node.output[0]

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        name = f"{np.dtype(dtype).name} {json.dumps(value)}"
        self._constants[name], self.types[name] = numpy_helper.from_array(np.array(value, dtype), name), np.dtype(dtype)
        return name

    def weight(self, name: str, dtype: Any, shape: Sequence[int], pieces: Callable[[], Iterable[np.ndarray]]) -> str:
        self._weights.append(Weight(name, np.dtype(dtype), tuple(shape), pieces))
        self._weights.sort(key=lambda weight: -math.gcd(weight.nbytes, PAGE))  # see `weights_file`
        self.types[name] = np.dtype(dtype)
        return name

    def reshape(self, x: str, *shape: int) -> str:
        return self.node("Reshape", f"{x}/as {list(shape)}", x, self.constant(shape))

    def scale(self, x: str, factor: float) -> str:
        return x if factor == 1 else self.node("Mul", f"{x}/scaled", x, self.constant(factor, np.float32))

    def resize(self, x: str, width: int, wanted: int) -> str:
        """Cut the last axis down, or pad it with zeros."""
        last = self.constant([-1]) if wanted != width else ""
        if wanted < width:
            return self.node("Slice", f"{x}/cut", x, self.constant([0]), self.constant([wanted]), last)
        return self.node("Pad", f"{x}/padded", x, self.constant([0, wanted - width]), "", last) if last else x

    def cast(self, x: str, dtype: Any) -> str:
        """`x` in this float type. All who ask for the same share one Cast."""
        if self.types[x] == (dtype := np.dtype(dtype)):
            return x
        return self.node("Cast", f"{x}/{dtype.name}", x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def narrow(self, x: str) -> str:
        return self.cast(x, self.compute)

    def widen(self, x: str) -> str:
        return self.cast(x, np.float32)

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self._weights)

    def weights_file(self) -> Iterator[Any]:
        """The pieces of a safetensors file, which the graph's external data points into.

        The format allows no gaps. So tensors of whole pages come first, and start on a page, as expert offload wants.
        """
        yield self._header()
        for weight in self._weights:
            for piece in weight.pieces():
                yield np.ascontiguousarray(piece, weight.dtype).reshape(-1).view(np.uint8)

    def graph_file(self, weights_file: str) -> bytes:
        inputs, tensors, offset = list(self._inputs.values()), list(self._constants.values()), len(self._header())
        for weight in self._weights:
            if self.target.compiled:
                inputs.append(_describe(weight.name, weight.dtype, weight.shape))
                continue
            kind = helper.np_dtype_to_tensor_dtype(weight.dtype)
            tensor = onnx.TensorProto(name=weight.name, data_type=kind, dims=weight.shape, data_location="EXTERNAL")
            for key, value in (("location", weights_file), ("offset", offset), ("length", weight.nbytes)):
                tensor.external_data.add(key=key, value=str(value))
            tensors.append(tensor)
            offset += weight.nbytes
        graph = helper.make_graph(list(self._nodes.values()), "laguna-lab", inputs, self._outputs, tensors)
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=9, producer_name="laguna-export")
        return model.SerializeToString()

    def _floats(self, values: Sequence[str]) -> set[np.dtype]:
        """The float types among these values."""
        return {self.types[value] for value in values if value in self.types}.intersection(_FLOATS)

    def _header(self) -> bytes:
        entries = {weight.name: (_FILE_TYPES[weight.dtype], weight.shape) for weight in self._weights}
        return safetensors_header(entries, "laguna_lab_export")


def _describe(name: str, dtype: Any, shape: Shape) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
