"""Rounding experts with knowledge of real activations: `convert --calibrate`."""
