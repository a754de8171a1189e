"""Weights on disk: other people's checkpoints, their download from the hub, and our container."""
