"""Calibrated quantization of experts, in the style of GPTQ: `convert --calibrate`."""
