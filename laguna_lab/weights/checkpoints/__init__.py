"""The Checkpoint seam: other people's files in; a ModelSpec and tensors under our own names out."""
