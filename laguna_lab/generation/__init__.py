"""The generation loop, over any backend: sampling, stopping and prefix reuse."""
