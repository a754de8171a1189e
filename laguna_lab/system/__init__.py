"""Operating system calls, and all that differs between Linux, macOS and Windows. It knows nothing of models.

Other packages do not test the platform, map memory, flush or lock files themselves: ruff's banned-api list checks that.
"""
