"""Choosing among the GGUF models of one repository, by the QUANT of `owner/name:QUANT`."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from laguna_lab.errors import LagunaError
from laguna_lab.weights.checkpoints.gguf.header import parts_of, stem_of
from .names import HubName

_TYPE = re.compile(r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d|B?F16|F32|MXFP4|NVFP4)\w*)$", flags=re.IGNORECASE)
# A vision tower; statistics for quantizing; an MTP layer by itself.
NO_MODEL = re.compile(r"mmproj|imatrix|^mtp-", flags=re.IGNORECASE)


def gguf_models(sizes: Mapping[str, int]) -> dict[str, int]:
    """From the sizes of all files by path, those of the GGUF models, by the path of each one's first part."""
    models: dict[str, int] = {}
    for file, nbytes in sizes.items():
        if (path := PurePosixPath(file)).suffix.lower() == ".gguf" and not NO_MODEL.search(path.name):
            first = str(parts_of(path)[0])
            models[first] = models.get(first, 0) + nbytes
    return models


def choose_gguf(name: HubName, sizes: Mapping[str, int]) -> str:
    """The first part of the one model that a name stands for. Else the error lists the choices."""
    models, quant = gguf_models(sizes), (name.quant or "").upper()
    labels = _labels(list(models))
    words = re.compile(rf"(^|[-./]){re.escape(quant)}($|[-./])")
    exact = [path for path in models if quant in (path.upper(), PurePosixPath(path).name.upper(), labels[path].upper())]
    found = exact or [path for path in models if not quant or words.search(path.upper())]
    if len(found) == 1:
        return found[0]
    if not models:
        raise LagunaError(f"{name.repo} holds no GGUF files. Leave out :{name.quant}.")
    shown = sorted(found or models, key=models.__getitem__)
    choices = ", ".join(f"{labels[path]} ({models[path] / 1e9:.1f} GB)" for path in shown)
    problem = f"{name} may be any of {len(found)} GGUF models" if found else f"{name.repo} has no {name.quant}"
    raise LagunaError(f"{problem}. Name one, as in {name._replace(quant=labels[shown[-1]])}. There are: {choices}.")


def _labels(paths: list[str]) -> dict[str, str]:
    """What to call each model: its type, unless another has the same."""
    types = [match[1].upper() if (match := _TYPE.search(stem_of(PurePosixPath(path)))) else "" for path in paths]
    return {path: kind if kind and types.count(kind) == 1 else path for path, kind in zip(paths, types, strict=True)}
