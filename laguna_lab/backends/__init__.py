"""What runs a batch: the protocol, a worker on numba or onnxruntime in this process, or a cluster of workers."""
