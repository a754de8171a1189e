"""Names of models on the Hugging Face hub: `owner/name@revision:QUANT`, short names, and pasted addresses.

QUANT selects one of a repository's GGUF models.
"""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

from laguna_lab.errors import LagunaError
from laguna_lab.weights.checkpoints.bundled import BUNDLED
from laguna_lab.weights.checkpoints.gguf.header import models_among, parts_of, stem_of

SHORT_NAMES = {
    "laguna-s": "poolside/Laguna-S-2.1-INT4",
    "laguna-xs": "poolside/Laguna-XS-2.1-INT4",
    "laguna-xs.2": "poolside/Laguna-XS.2-INT4",
    "laguna-m": "poolside/Laguna-M.1-FP8",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "olmoe": "allenai/OLMoE-1B-7B-0125-Instruct",
    "qwen2.5": "Qwen/Qwen2.5-0.5B-Instruct",
    "qwen3": "Qwen/Qwen3-0.6B",
    "qwen3-moe": "Qwen/Qwen3-30B-A3B",
    "qwen3.5": "Qwen/Qwen3.5-0.8B",
    "qwen3.6": "Qwen/Qwen3.6-35B-A3B",
    "gemma2": "google/gemma-2-2b-it",  # gated: it needs HF_TOKEN
    "glm-5.2": "zai-org/GLM-5.2",
}
MAX_NAME = 240  # characters, since a name becomes a folder's

_PATH = r"\w[\w.+-]*(?:/\w[\w.+-]*)*"  # no part of it can be ".."
_NAME = re.compile(
    rf"(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>{_PATH}))?(?::(?P<quant>{_PATH}))?", flags=re.ASCII
)
_ADDRESS = re.compile(r"\w+://|(hf|huggingface)\.co/[^/]+/", flags=re.IGNORECASE)
_TYPE = re.compile(r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d|B?F16|F32|MXFP4|NVFP4)\w*)$", flags=re.IGNORECASE)


class HubName(NamedTuple):
    """A model on the hub. `str()` gives one canonical spelling."""

    repo: str
    revision: str | None = None  # a branch, a tag or a commit; None is the latest
    quant: str | None = None  # selects a GGUF model, by a type such as Q4_K_M or by a file's path

    def __str__(self) -> str:
        return self.repo + (f"@{self.revision}" if self.revision else "") + (f":{self.quant}" if self.quant else "")

    @classmethod
    def parse(cls, text: str) -> "HubName":
        """`text` is known not to be a path."""
        name = _from_address(text.strip()) if _ADDRESS.match(text.strip()) else text
        match = len(name) <= MAX_NAME and _NAME.fullmatch(re.sub(r"(:[^@:]*)(@[^@:]*)$", r"\2\1", name))
        repo = SHORT_NAMES.get(match["repo"].lower(), match["repo"]) if match else ""
        if not match or "/" not in repo or name.lower() == f"{repo.lower().removesuffix('.gguf')}.gguf":
            raise LagunaError(
                f"{text[: 2 * MAX_NAME]!r} is not a folder, a file, a hub id (owner/name, perhaps with @revision or "
                f":QUANT) or one of: {', '.join([*SHORT_NAMES, *BUNDLED])}."
            )
        revision, quant = match["revision"], match["quant"]
        if quant:
            quant = parts_of(PurePosixPath(quant))[0].as_posix() if quant.lower().endswith(".gguf") else quant.upper()
        return cls(repo, None if revision == "main" else revision, quant)


def hub_id(name: str) -> str:
    """The canonical hub id of a name that is not a path, with any revision and quant."""
    return str(HubName.parse(name))


def short_name(name: str) -> str:
    """The inverse of `hub_id`: `laguna-s@v2` for `poolside/Laguna-S-2.1-INT4@v2`."""
    repo = re.split("[@:]", name)[0]
    short = next((short for short, full in SHORT_NAMES.items() if full.lower() == repo.lower()), repo)
    return short + name[len(repo) :]


def _from_address(address: str) -> str:
    """Only the name is taken from an address. Requests always go to the hub that HF_ENDPOINT names."""
    from huggingface_hub import constants  # slow to import, and a converted model never needs it
    from huggingface_hub.utils import parse_hf_uri

    quant = re.search(r"/[^/:]+(:[\w.+-]+)$", address.split("://")[-1])  # as Ollama writes it: hf.co/owner/name:Q4_0
    try:
        uri = parse_hf_uri(address.removesuffix(quant[1]) if quant else address, endpoint=constants.ENDPOINT)
    except ValueError as error:
        raise LagunaError(f"{address} is not the address of a model on the hub. {error}") from error
    if uri.type != "model":
        raise LagunaError(f"{address} is the address of a {uri.type}, not of a model.")
    path = parse_qs(urlsplit(address).query).get("show_file_info", [uri.path_in_repo])[0]
    if re.search(r"\.(json|md|txt|jinja|safetensors|py)$", path):  # a file of the model that is in this folder
        path = path.rpartition("/")[0]
    return str(HubName(uri.id, uri.revision, quant[1][1:] if quant else path))


def gguf_models(sizes: Mapping[str, int]) -> dict[str, int]:
    """Given every file's size, the total size of each GGUF model, keyed by the path of its first part."""
    models: dict[str, int] = {}
    files = {path: nbytes for file, nbytes in sizes.items() if (path := PurePosixPath(file)).suffix.lower() == ".gguf"}
    for path in models_among(files):
        first = str(parts_of(path)[0])
        models[first] = models.get(first, 0) + files[path]
    return models


def choose_gguf(name: HubName, sizes: Mapping[str, int]) -> str:
    """The path of the first part of the GGUF model that `name` selects. If not exactly one, the error lists them."""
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
    """A label for each model: its quantization type, or its path if two share a type."""
    types = [match[1].upper() if (match := _TYPE.search(stem_of(PurePosixPath(path)))) else "" for path in paths]
    return {path: kind if kind and types.count(kind) == 1 else path for path, kind in zip(paths, types, strict=True)}
