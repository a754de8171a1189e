"""numba kernels: arrays in, arrays out. They know nothing of models or files.

No result here depends on the batch size or the thread count: tasks write whole outputs, and each output is
summed in one fixed order. Nothing is compiled with fastmath, which would let LLVM reorder those sums.
"""
