"""What a server keeps on the disk by default, and its notice of that at start-up."""

from laguna_lab.backends.saved_prefixes import CONVERSATIONS, SYSTEM_PROMPTS
from laguna_lab.plan.sizes import parse_size
from laguna_lab.weights.container.library import models_folder
from .flags import SYSTEM_PROMPT_CACHE, Options
from .terminal import note

CACHES = {  # by flag: what it holds, and its folder
    "system_prompt_cache": ("Tools and system prompts", SYSTEM_PROMPTS),
    "prefix_cache": ("Whole conversations", CONVERSATIONS),
}


def with_server_defaults(loading: Options) -> Options:
    return {"system_prompt_cache": SYSTEM_PROMPT_CACHE} | loading


def say_what_is_kept(loading: Options) -> None:
    if "hook" in loading:  # `load` says that nothing is kept
        return
    for flag, (what, folder) in CACHES.items():
        if parse_size(flag, size := loading.get(flag, "0")):
            off = f"--{flag.replace('_', '-')} 0 turns that off"
            note(f"{what} are kept across restarts in {models_folder() / folder}, up to {size}; {off}.")
