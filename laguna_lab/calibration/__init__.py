"""Calibrated quantization, in the style of GPTQ: `convert --calibrate`, and the dense matrices of `--fast`."""
