# TEMPORARY: for engine.py, experts/slots.py, kernels/attention.py and benchmarks/against_llama_cpp.py
from ..system.memory import give_back, keep_scratch_memory, map_memory, mapped_zeros, return_scratch_memory

__all__ = ["give_back", "keep_scratch_memory", "map_memory", "mapped_zeros", "return_scratch_memory"]
