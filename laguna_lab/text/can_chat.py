"""Whether a model can chat, from its text files alone."""

from pathlib import Path

from laguna_lab.errors import LagunaError
from .template import ChatTemplate


def check_can_chat(name: str, texts: Path, template_given: bool) -> None:
    """`texts` is the folder with the model's tokenizer and chat template."""
    if not (texts / "tokenizer.json").exists():
        raise LagunaError(f"{name} cannot chat: it has no tokenizer.json.")
    if not template_given and not ChatTemplate(texts, {}).exists:
        raise LagunaError(
            f"{name} cannot chat: it has no chat template. "
            "Choose a chat or instruct model, or name this one on the command line with --chat-template."
        )
