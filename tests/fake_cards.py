"""A machine with NVIDIA GPUs, as far as `cards` asks. Exports can be chosen and made on it, but not run."""

import ctypes
from types import SimpleNamespace

from laguna_lab.backends.onnx import cards, finding
from laguna_lab.system import gpu_runtimes

GB = 10**9


def install(monkeypatch, *capabilities, free=12 * GB, driver=13000, folder="nowhere"):
    """Returns the machine, whose `free` and `driver` a test may change. `folder` stands for onnxruntime's."""
    machine = SimpleNamespace(free=free, driver=driver, asked=[])

    def call(platform, function, *arguments):
        match function, arguments:
            case "DriverGetVersion", [version]:
                version._obj.value = machine.driver
            case "GetDeviceCount", [count]:
                count._obj.value = len(capabilities)
                return 0 if capabilities else 100
            case "GetDeviceProperties", [properties, number]:
                ctypes.memmove(properties, b"Fake %d" % number, 6)
            case "DeviceGetAttribute", [value, which, number]:
                value._obj.value = capabilities[number][which - 75]
            case "SetDevice", [number]:
                machine.asked.append(number)
            case "MemGetInfo", [now, total]:
                now._obj.value, total._obj.value = machine.free, free
        return 0

    monkeypatch.setattr(gpu_runtimes, "call_gpu_runtime", call)
    monkeypatch.setattr(gpu_runtimes, "can_load", lambda library: True)
    monkeypatch.setattr(gpu_runtimes, "nvidia_driver_release", lambda: "580.1")
    monkeypatch.setattr(cards, "runtime", lambda target: SimpleNamespace(__file__=f"{folder}/__init__.py"))
    monkeypatch.setattr(finding, "installed_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(finding, "has_webgpu_plugin", lambda: False)
    return machine
