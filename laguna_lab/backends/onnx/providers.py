"""Finds onnxruntime and a target's provider, or says what to install."""

import contextlib
import functools
import importlib.util
import io
import os
from typing import Any

from laguna_lab.errors import LagunaError
from .targets import Target

OLDEST = 1, 32
OLDEST_COMPILED = 1, 27  # AMD's builds follow later, and the rocm graphs need nothing new


def unavailable(target: Target, why: str) -> LagunaError:
    other = "" if target.platform == "cpu" else ", or export for another target"
    return LagunaError(
        f"This environment is not ready for the {target.name} target: {why}. Install {target.install}, in an "
        f"environment with no other onnxruntime wheel{other}."
    )


@functools.cache
def runtime(target: Target) -> Any:
    """The onnxruntime module, with the target's provider loaded."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime as ort
    except ImportError as error:
        raise unavailable(target, f"onnxruntime cannot be imported ({error})") from error
    if tuple(map(int, ort.__version__.split(".")[:2])) < (OLDEST_COMPILED if target.compiled else OLDEST):
        raise unavailable(target, f"onnxruntime {ort.__version__} is too old for it")
    ort.set_default_logger_severity(3)  # errors only: it warns of harmless things, once for each graph
    if target.platform == "webgpu":
        if not plugin_devices(ort, target):
            _register_webgpu(ort, target)
    elif target.provider not in ort.get_available_providers():
        raise unavailable(target, f"this onnxruntime has no {target.provider}")
    if target.platform == "cuda":
        with contextlib.redirect_stdout(io.StringIO()):  # it complains of libraries that we do not use
            ort.preload_dlls()
    return ort


def installed_providers() -> list[str]:
    """Those that are built into the installed onnxruntime, if there is one."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime as ort
    except ImportError:
        return []
    return list(ort.get_available_providers())


def has_webgpu_plugin() -> bool:
    return importlib.util.find_spec("onnxruntime_ep_webgpu") is not None


def plugin_devices(ort: Any, target: Target) -> list[Any]:
    return [device for device in ort.get_ep_devices() if device.ep_name == target.provider]


def _register_webgpu(ort: Any, target: Target) -> None:
    try:
        import onnxruntime_ep_webgpu as plugin
    except ImportError as error:
        raise unavailable(target, "the WebGPU provider is not installed") from error
    with contextlib.suppress(Exception):  # it may be registered already; what counts is that a device appears
        ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    if not plugin_devices(ort, target):
        raise LagunaError(
            "The WebGPU provider finds no GPU. Install your GPU's driver, and on Linux the Vulkan loader (libvulkan1)."
        )


def safe_step(target: Target, has_qmoe: bool) -> int:
    """The most tokens at once that the provider gets right. Both limits are faults of onnxruntime-ep-webgpu 0.4."""
    if target.platform != "webgpu":
        return target.step
    if has_qmoe:  # one workgroup zeroes the experts' counters while others already count, and tokens get lost
        return 1
    ort = runtime(target)
    # From 32 tokens on, its attention needs subgroups of 8 lanes or more. A software adapter may have 4.
    return 16 if plugin_devices(ort, target)[0].device.type == ort.OrtHardwareDeviceType.CPU else target.step
