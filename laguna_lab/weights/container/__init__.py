"""Our container: the folder that `convert` writes and the engine reads. docs/container.md gives the format."""
