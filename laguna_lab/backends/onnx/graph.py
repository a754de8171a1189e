"""A session: one of an export's graphs, or several joined, opened on a device."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence

from laguna_lab.errors import LagunaError
from laguna_lab.weights.checkpoints.safetensors_file import read_header
from laguna_lab.weights.checkpoints.tensors import as_array, read_rows
from .binding import FixedBinding, Values, bind_and_run, signature
from .device import Device, Session, Tensor
from .export_folder import AGAIN, MOVE, Export
from .joining import join
from .stream import Stream

MOST_BINDINGS = 8  # each sequence that decodes has one, since a binding holds the addresses of its KV cache


class OnnxGraph:
    """These graphs of an export, which follow one another, as one session. joining.py says how values are named."""

    def __init__(
        self, export: Export, names: Sequence[str], device: Device, settings: Mapping[str, str] | None = None
    ) -> None:
        """`settings` are further entries of the session's configuration."""
        paths = [export.folder / f"{name}.onnx" for name in names]
        self.name, self.device, self.path = " to ".join(dict.fromkeys((names[0], names[-1]))), device, paths[0]
        self._checksum = export.files[self.path.name]["sha256"]
        self._weights: dict[str, Tensor] = {}
        self._bindings: OrderedDict[Hashable, FixedBinding] = OrderedDict()  # of decode, least recently used first
        self._epoch, self._widths = -1, set[int]()
        self.session: Session = None  # for a target that compiles a session for each shape, the latest
        if not export.target.compiled:
            with device.errors(f"loading {self.name}"):
                self.session = device.open(join(paths), export.folder, self.name, settings)
            return
        self._dimensions = _named_dimensions(self.path.read_bytes())
        if names[0] != MOVE:
            for weight, tensor in read_header(self.path.with_suffix(".safetensors")).items():
                if tensor.dtype not in ("F32", "U8"):
                    raise LagunaError(f"{tensor.path} is damaged: {weight} is {tensor.dtype}. {AGAIN}")
                self._weights[weight] = device.upload(as_array(tensor, read_rows(tensor)))

    def __call__(self, inputs: Values, outputs: Values, tokens: int = 0) -> None:
        """Run the graph on this many tokens, if it takes any, and write each output to its array or tensor."""
        device, stream = self.device, self.device.stream
        if device.target.compiled:
            self.session, inputs = self._program(inputs), {**inputs, **self._weights}
        with device.errors(f"running {self.name}"):
            if not stream:
                return bind_and_run(self.session, device, inputs, outputs)
            stream.select()
            # For a new number of tokens, a kernel may keep arena memory that a CUDA graph uses as its scratch.
            if tokens not in self._widths:
                self._widths.add(tokens)
                stream.epoch += 1
            if tokens == 1 and device.replays:
                self._decode_binding(stream, inputs, outputs)(inputs, outputs)
            else:
                FixedBinding(self.session, device, stream, inputs, outputs)(inputs, outputs)

    def _decode_binding(self, stream: Stream, inputs: Values, outputs: Values) -> FixedBinding:
        """The binding of the last run with these tensors."""
        if self._epoch != stream.epoch:
            self._epoch = stream.epoch
            self._bindings.clear()
        if (key := signature(inputs, outputs)) not in self._bindings:
            if len(self._bindings) == MOST_BINDINGS:
                self._bindings.popitem(last=False)
            self._bindings[key] = FixedBinding(self.session, self.device, stream, inputs, outputs)
        self._bindings.move_to_end(key)
        return self._bindings[key]

    def _program(self, inputs: Values) -> Session:
        """The session that is compiled for these inputs' shapes. All layers of a kind share it."""
        sizes = {dimension: inputs[name].shape[axis] for dimension, (name, axis) in self._dimensions.items()}
        if (key := (self._checksum, *sizes.values())) not in self.device.programs:
            self.device.programs[key] = self.device.open(join([self.path]), self.path.parent, self.name, sizes=sizes)
        return self.device.programs[key]


def _named_dimensions(graph_file: bytes) -> dict[str, tuple[str, int]]:
    """For each size that a graph leaves open, an input and an axis that have it."""
    import onnx

    shapes = {value.name: value.type.tensor_type.shape.dim for value in onnx.load_from_string(graph_file).graph.input}
    return {dim.dim_param: (name, axis) for name in shapes for axis, dim in enumerate(shapes[name]) if dim.dim_param}
