"""Checkpoint readers. Each turns safetensors or GGUF files into a ModelSpec and tensors under our own names."""
