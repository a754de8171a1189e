"""Building blocks for kernels: vectors of sixteen lanes, register blocks and atomics."""
