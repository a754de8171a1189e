"""Measurements of a model: its speed and its quality."""
