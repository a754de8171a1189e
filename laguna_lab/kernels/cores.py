# TEMPORARY: for kernels/jit.py
from ..system.cores import fast_cores

__all__ = ["fast_cores"]
