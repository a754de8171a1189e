"""One graph of an export, run through an IOBinding so that tensors can stay on the device."""

from collections.abc import Mapping

import numpy as np

from laguna_lab.errors import LagunaError
from laguna_lab.weights.checkpoints.safetensors_file import read_header
from laguna_lab.weights.checkpoints.tensors import as_array, read_rows
from .device import Device, Session, Tensor
from .export_folder import AGAIN, MOVE, Export

GraphValue = Tensor  # or a numpy array, in RAM


class OnnxGraph:
    """One of an export's ONNX files, opened on a device."""

    def __init__(self, export: Export, name: str, device: Device) -> None:
        self.name, self.device, self.path = name, device, export.folder / f"{name}.onnx"
        self._checksum = export.files[self.path.name]["sha256"]
        self._weights: dict[str, Tensor] = {}
        self._seen: set[int] = set()
        self.session: Session = None  # for a target that compiles a session for each shape, the latest
        if not export.target.compiled:
            self.session = device.open(self.path)
        elif name != MOVE:
            for weight, tensor in read_header(self.path.with_suffix(".safetensors")).items():
                if tensor.dtype not in ("F32", "U8"):
                    raise LagunaError(f"{tensor.path} is damaged: {weight} is {tensor.dtype}. {AGAIN}")
                self._weights[weight] = device.upload(as_array(tensor, read_rows(tensor)))

    def __call__(
        self, inputs: Mapping[str, GraphValue], outputs: Mapping[str, GraphValue | None], **sizes: int
    ) -> list[GraphValue]:
        """Run the graph. Each output is written to the array or tensor given for it; None allocates a new one."""
        device = self.device
        if device.target.compiled:
            key = self._checksum, *sizes.values()
            if key not in device.programs:
                device.programs[key] = device.open(self.path, sizes)
            self.session = device.programs[key]
        with device.errors(f"running {self.name}"):
            binding = self.session.io_binding()
            for name, value in (*inputs.items(), *self._weights.items()):
                if isinstance(value, np.ndarray):
                    binding.bind_cpu_input(name, value)
                else:
                    binding.bind_ortvalue_input(name, value)
            for name, value in outputs.items():
                if value is None:
                    binding.bind_output(name, *device.place)
                elif isinstance(value, np.ndarray):
                    binding.bind_output(name, "cpu", 0, value.dtype.type, value.shape, value.ctypes.data)
                else:
                    binding.bind_ortvalue_output(name, value)
            binding.synchronize_inputs()
            # For each power of two of tokens, CUDA's QMoE first autotunes on a layer's worth of dummy experts.
            # The arena would keep those allocations, so it is shrunk after the first run of each size.
            size_class = (sizes.get("tokens", 1) - 1).bit_length()
            self.session.run_with_iobinding(binding, None if size_class in self._seen else device.shrinking)
            self._seen.add(size_class)
            if all(value is not None for value in outputs.values()):
                return list(outputs.values())
            made = binding.get_outputs()
            return [made[i] if value is None else value for i, value in enumerate(outputs.values())]
