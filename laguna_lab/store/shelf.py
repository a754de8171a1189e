# TEMPORARY: for cli/containers.py, ui/host.py and ui/shelf.py
from .catalog import find_entry as find_kept
from .catalog import folder_bytes, remove_model
from .catalog import list_models as kept_models

__all__ = ["find_kept", "folder_bytes", "kept_models", "remove_model"]
