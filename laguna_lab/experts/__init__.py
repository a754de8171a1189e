"""Routed experts live on disk, and pass through a bounded cache on their way to the kernels."""
