"""How a session's inputs and outputs get to a device and back. A `Tensor` stays there; a numpy array travels."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from laguna_lab.kernels.formats.tiles import round_up
from .device import ONNX_TYPES, Device, Session, Tensor
from .stream import TO_DEVICE, TO_HOST, Stream

Values = Mapping[str, Tensor | np.ndarray]
ALIGNMENT = 256  # that of cudaMalloc, which kernels rely on
WARM_UP_RUNS = 2  # before a capture, during which kernels may not allocate or tune


def signature(inputs: Values, outputs: Values) -> Hashable:
    """Runs with equal signatures can share a `FixedBinding`: they differ only in what their arrays hold."""
    first_name: dict[int, str] = {}  # an array that feeds several inputs travels once
    return tuple(
        (value.address, value.shape)
        if isinstance(value, Tensor)
        else (first_name.setdefault(id(value), name), value.shape or value.item())
        for values in (inputs, outputs)
        for name, value in values.items()
    )


class FixedBinding:
    """A session whose inputs and outputs are bound to fixed addresses. It keeps no tensor alive.

    The arrays lie end to end in the device's staging buffer. So a run is one copy up, the kernels, one copy down, and
    one wait. A scalar input stays in RAM: onnxruntime reads it on the host, to choose how to launch a kernel.
    A binding that is used again and again becomes a CUDA graph: one launch, in place of one for each kernel.
    """

    def __init__(self, session: Session, device: Device, stream: Stream, inputs: Values, outputs: Values) -> None:
        self._session, self._device, self._stream, self._binding = session, device, stream, session.io_binding()
        offsets, self._inputs_end = _lay_out(inputs, 0)
        output_offsets, self._end = _lay_out(outputs, self._inputs_end)
        self._in_ram, self._on_device = device.staging(self._end)
        self._inputs = self._bind(self._binding.bind_input, inputs, offsets)
        self._outputs = self._bind(self._binding.bind_output, outputs, output_offsets)
        self._replay: Callable[[], None] | None = None
        self._runs = 0

    def __call__(self, inputs: Values, outputs: Mapping[str, Any]) -> None:
        for name, staged in self._inputs.items():
            staged[...] = inputs[name]
        if self._runs == WARM_UP_RUNS:
            self._replay = self._stream.capture(self._enqueue)
        try:
            (self._replay or self._enqueue)()
        finally:
            self._stream.wait()  # after Ctrl-C too, or the device might still write where the next run's inputs go
        for name, staged in self._outputs.items():
            outputs[name][...] = staged
        self._runs += 1

    def _enqueue(self) -> None:
        in_ram, on_device, middle = self._in_ram.ctypes.data, self._on_device, self._inputs_end
        self._stream.copy(on_device, in_ram, middle, TO_DEVICE)
        self._session.run_with_iobinding(self._binding, self._device.without_waiting)
        self._stream.copy(in_ram + middle, on_device + middle, self._end - middle, TO_HOST)

    def _bind(self, bind: Callable[..., None], values: Values, offsets: dict[int, int]) -> dict[str, np.ndarray]:
        """Returns each array's place in the staging buffer's RAM, by the array's first name."""
        staged: dict[int, tuple[str, np.ndarray]] = {}
        for name, value in values.items():
            place, kind = self._device.place, ONNX_TYPES[value.dtype.name]
            if isinstance(value, Tensor):
                bind(name, *place, kind, value.shape, value.address)
                continue
            view = np.ndarray(value.shape, value.dtype, self._in_ram, offset := offsets[id(value)])
            staged.setdefault(offset, (name, view))
            if value.shape:
                bind(name, *place, kind, value.shape, self._on_device + offset)
            else:
                bind(name, "cpu", 0, kind, (), view.ctypes.data)
        return dict(staged.values())


def _lay_out(values: Values, start: int) -> tuple[dict[int, int], int]:
    """The offset of each array, by its `id`, and where the last one ends."""
    offsets = {}
    for value in values.values():
        if isinstance(value, np.ndarray) and id(value) not in offsets:
            offsets[id(value)], start = start, start + round_up(value.nbytes, ALIGNMENT)
    return offsets, start


def bind_and_run(session: Session, device: Device, inputs: Values, outputs: Values) -> None:
    """One run on a device that has no stream. onnxruntime copies the outputs back, and waits."""
    binding, arrays = session.io_binding(), {id(each): each for each in inputs.values() if isinstance(each, np.ndarray)}
    uploaded = {key: device.upload(array) for key, array in arrays.items() if array.shape}
    for name, value in inputs.items():
        if isinstance(value := uploaded.get(id(value), value), Tensor):
            binding.bind_ortvalue_input(name, value.memory)
        else:
            binding.bind_cpu_input(name, value)
    for name, value in outputs.items():
        if isinstance(value, Tensor):
            binding.bind_ortvalue_output(name, value.memory)
        else:
            binding.bind_output(name, "cpu", 0, value.dtype.type, value.shape, value.ctypes.data)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
