"""This machine's GPUs, and whether a target can run on them. Nothing here needs a model."""

import ctypes
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from laguna_lab.errors import LagunaError
from laguna_lab.system import gpu_runtimes
from laguna_lab.system.cuda_binaries import compiled_only_for
from .providers import plugin_devices, runtime, unavailable
from .targets import TARGETS, Target

TURING, AMPERE = (7, 5), (8, 0)  # CUDA 13 runs on nothing older; bfloat16 came with the second
CUDA_13 = 13000  # as the driver numbers its versions
_MAJOR, _MINOR = 75, 76  # cudaDevAttrComputeCapabilityMajor and Minor
_WEBGPU = 'use WebGPU: pip install "laguna-lab[webgpu]" in an environment without onnxruntime-gpu'


@dataclass(frozen=True)
class Card:
    """One GPU; or the CPU, for the cpu target."""

    platform: str
    number: int
    name: str
    capability: tuple[int, int] | None = None  # NVIDIA's compute capability
    driver: str = ""  # its version, as far as it is known
    software: bool = False  # a WebGPU adapter that is emulated on the CPU

    def __str__(self) -> str:
        return f"GPU {self.number} ({self.name})"

    @property
    def details(self) -> str:
        """For a report."""
        capability = f", compute capability {_dotted(self.capability)}" if self.capability else ""
        return f"{self.name}{capability}; driver {self.driver}"

    def free_bytes(self) -> int | None:
        """The memory that can be used now, or None if the provider cannot tell.

        This is no field, since asking makes a context on the GPU, which itself takes memory.
        """
        if self.platform not in gpu_runtimes.GPU_RUNTIMES:
            return None
        target, free, total = TARGETS[self.platform], ctypes.c_size_t(), ctypes.c_size_t()
        sizes = ctypes.byref(free), ctypes.byref(total)
        if status := _call(target, "SetDevice", self.number) or _call(target, "MemGetInfo", *sizes):
            raise LagunaError(f"{self} does not answer (status {status}). Another program may have all its memory.")
        return max(free.value - int(gpu_runtimes.SPILL_RESERVE * total.value), 0)


def cards(target: Target) -> list[Card]:
    """The devices of the target's platform: at least one, or an error that says what to install.

    WebGPU has one, since it picks its own adapter. `obstacle` says whether the target suits a card.
    """
    ort = runtime(target)
    if target.platform == "cpu":
        return [Card("cpu", 0, "CPU")]
    if target.platform == "webgpu":
        return [_webgpu_card(ort, plugin_devices(ort, target)[0])]
    driver, (status, count) = _driver(target), _ask(target, "GetDeviceCount")
    if status or not count:
        raise LagunaError(f"No {target.platform} GPU answers (status {status}). Install or update the GPU's driver.")
    if target.platform == "cuda":
        for library in gpu_runtimes.CUDA_LIBRARIES:
            if not gpu_runtimes.can_load(library):
                raise unavailable(target, f"{library} cannot be loaded")
    return [_card(target, number, driver) for number in range(count)]


def obstacle(card: Card, target: Target) -> str | None:
    """Why the target cannot run on this card, with the remedy. None if it can."""
    if card.capability is None:
        return None
    has = f"{card} has compute capability {_dotted(card.capability)}"
    if card.capability < TURING:
        return f"{has}, but CUDA 13 needs 7.5 (Turing) or later. Instead, {_WEBGPU}."
    if target.compute == "bf16" and card.capability < AMPERE:
        return f"{has}, but the {target.name} target needs bfloat16, which came with 8.0. Export with --target cuda75."
    for library in Path(runtime(target).__file__).parent.glob("capi/*onnxruntime_providers_cuda.*"):
        if others := compiled_only_for(library, card.capability):
            return (
                f"{has}, but this onnxruntime-gpu has kernels only for {', '.join(map(_dotted, others))}. "
                f"Build onnxruntime for this GPU, or {_WEBGPU}."
            )
    return None


def usable_cards(target: Target, numbers: list[int] | None = None) -> list[Card]:
    """The cards with these numbers, all of which must suit the target; or else every card that suits it."""
    found = cards(target)
    if missing := [number for number in numbers or () if number >= len(found)]:
        raise LagunaError(
            f"There is no {target.name} device {missing[0]}: this machine has {len(found)}, numbered from 0."
        )
    chosen = [found[number] for number in numbers] if numbers else found
    usable = [card for card in chosen if not obstacle(card, target)]
    if not usable or (numbers and usable != chosen):
        raise LagunaError(next(filter(None, (obstacle(card, target) for card in chosen))))
    return usable


def _driver(target: Target) -> str:
    version = _ask(target, "DriverGetVersion")[1]
    if target.platform != "cuda":
        return f"HIP {version}"
    if not version:
        raise LagunaError("No NVIDIA driver is installed. The cuda targets need release 580 or later, for CUDA 13.")
    cuda, release = f"CUDA {version // 1000}.{version % 1000 // 10}", gpu_runtimes.nvidia_driver_release()
    if version < CUDA_13:
        raise LagunaError(
            f"NVIDIA's driver here is for {cuda}, but onnxruntime-gpu needs CUDA 13. Install release 580 or later of "
            f"the driver, or {_WEBGPU}."
        )
    return f"{release}, {cuda}" if release else cuda


def _card(target: Target, number: int, driver: str) -> Card:
    properties = ctypes.create_string_buffer(1 << 14)  # a struct that grows with each release, and starts with the name
    with suppress(AttributeError):  # HIP has renamed this function before
        _call(target, "GetDeviceProperties", properties, number)
    capability = None
    if target.platform == "cuda":
        major, minor = (_ask(target, "DeviceGetAttribute", part, number)[1] for part in (_MAJOR, _MINOR))
        capability = major, minor
    return Card(target.platform, number, properties.value.decode(errors="replace") or "unnamed", capability, driver)


def _webgpu_card(ort: Any, adapter: Any) -> Card:
    """onnxruntime does not tell the driver's version, so the plugin's stands in: it compiles the shaders."""
    hardware, driver = adapter.device, f"WebGPU plugin {adapter.ep_metadata.get('version', '')}".strip()
    if hardware.type == ort.OrtHardwareDeviceType.CPU:
        return Card("webgpu", 0, "a software adapter", None, driver, software=True)
    ids = f"{hardware.vendor} {hardware.vendor_id:04x}:{hardware.device_id:04x}".strip()
    return Card("webgpu", 0, hardware.metadata.get("Description") or ids, None, driver)


def _ask(target: Target, function: str, *arguments: int) -> tuple[int, int]:
    """The status of a function that gives an int, and that int."""
    answer = ctypes.c_int()
    return _call(target, function, ctypes.byref(answer), *arguments), answer.value


def _call(target: Target, function: str, *arguments: Any) -> int:
    """Call the CUDA or HIP runtime directly, since onnxruntime does not describe a GPU."""
    try:
        return gpu_runtimes.call_gpu_runtime(target.platform, function, *arguments)
    except OSError as error:
        raise unavailable(target, str(error)) from error


def _dotted(capability: tuple[int, int]) -> str:
    return "{}.{}".format(*capability)
