"""Names of models on the Hugging Face hub: `owner/name@revision:QUANT`, short names, and pasted addresses."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

from laguna_lab.errors import LagunaError
from laguna_lab.weights.checkpoints.bundled import BUNDLED
from laguna_lab.weights.checkpoints.gguf.header import parts_of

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


class HubName(NamedTuple):
    """A model on the hub. As text, it is the same however the user spelled it."""

    repo: str
    revision: str | None = None  # a branch, a tag or a commit; None is the latest
    quant: str | None = None  # which of its GGUF models: by a type such as Q4_K_M, or by a file's path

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
    """The hub id that `name` stands for, with any revision and quant, given that it is not a path."""
    return str(HubName.parse(name))


def short_name(name: str) -> str:
    """The reverse: `laguna-s@v2` for `poolside/Laguna-S-2.1-INT4@v2`."""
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
