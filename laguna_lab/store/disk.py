# TEMPORARY: for onnx_backend/export_folder.py and tests/test_faults.py
from ..system.direct_io import DiskFile

__all__ = ["DiskFile"]
