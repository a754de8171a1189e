"""The four targets: what each provider can run, and so how its graphs are built."""

from dataclasses import dataclass

from laguna_lab.errors import LagunaError, one_of

PLACEMENTS = "device", "host", "hot"  # which routed experts are on the device: all, none, or the most used
NOT_CHOSEN = -1e4  # stands for log(0) in the routing logits that QMoE gets
_EXTRA = 'the {0} extra: pip install "laguna-lab[{0}]"'


@dataclass(frozen=True)
class Target:
    """A kind of device that graphs are exported for, with its onnxruntime provider and what that can run."""

    name: str
    provider: str
    install: str
    step: int = 256  # the most tokens in one run of a graph
    bf16: bool = False  # the products, attention and the KV cache. The residual stream and the router stay float32
    sm80: bool = False  # experts are packed for NVIDIA's tensor cores
    # MIGraphX compiles a program for each shape, has no QMoE, and its GroupQueryAttention gets chunks and windows
    # wrong. It would also expand constant int8 weights to float32, in every program, so weights are graph inputs.
    compiled: bool = False
    caps_scores: bool = True  # WebGPU's GroupQueryAttention takes a `softcap`, and silently ignores it


TARGETS = {
    target.name: target
    for target in (
        Target("cpu", "CPUExecutionProvider", _EXTRA.format("cpu")),
        Target("cuda", "CUDAExecutionProvider", _EXTRA.format("cuda"), bf16=True, sm80=True),
        Target("webgpu", "WebGpuExecutionProvider", _EXTRA.format("webgpu"), caps_scores=False),
        Target("rocm", "MIGraphXExecutionProvider", "ROCm and AMD's onnxruntime-migraphx wheel", 64, compiled=True),
    )
}


def find_target(name: object) -> Target:
    return TARGETS[one_of("The target", name, TARGETS)]


def check_placement(target: Target, experts: object) -> str:
    experts = one_of("The experts' place", experts, PLACEMENTS)
    if target.compiled and experts != "host":
        raise LagunaError("MIGraphX has no operator for experts, so the rocm target needs --experts host.")
    return experts
