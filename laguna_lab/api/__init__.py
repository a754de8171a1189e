"""The Python API: `convert`, `load`, and the `Model` that `load` returns. The apps and the lab use only this."""
