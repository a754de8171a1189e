"""A model's text files: its tokenizer, its chat template and its default settings."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from laguna_lab.backends.onnx.export_folder import AGAIN, Export
from laguna_lab.engine.settings import Settings, read_defaults
from laguna_lab.errors import LagunaError
from laguna_lab.text.template import ChatTemplate
from laguna_lab.text.tokenizer import Tokenizer
from laguna_lab.weights.container.container import all_folders
from laguna_lab.weights.container.manifest import CURE, Manifest
from laguna_lab.weights.container.precision import AS_FOUND, Choice
from laguna_lab.weights.container.preview import Preview, preview
from laguna_lab.weights.container.verify import TEMPLATE_FILES, sound_text_folder


def read_text_files(
    folder: Path, vocab_size: int, template: str | None = None
) -> tuple[Tokenizer | None, ChatTemplate, Settings]:
    """`template` replaces the model's own."""
    settings, variables = read_defaults(folder, vocab_size)
    tokenizer = Tokenizer(folder / "tokenizer.json") if (folder / "tokenizer.json").exists() else None
    return tokenizer, ChatTemplate(folder, variables, template), settings


@contextmanager
def checked_preview(name: str, choice: Choice = AS_FOUND, drives: Sequence[Path] = ()) -> Iterator[Preview]:
    """A `preview` that also refuses the text files that a conversion would."""
    with preview(name, choice, drives) as seen:
        if seen.texts and not seen.container:
            read_text_files(seen.texts, seen.manifest.spec.vocab_size)
        yield seen


def verified_text_folder(folder: Path, model: Manifest | Export, drives: Sequence[Path], template_given: bool) -> Path:
    """The folder whose text files match their checksums: the model's own, or else a copy on another drive."""
    unused = TEMPLATE_FILES if template_given else ()
    if isinstance(model, Export):
        return sound_text_folder([folder], model.files, AGAIN, unused)
    return sound_text_folder(all_folders(folder, model, drives), model.files, CURE, unused)


def check_can_chat(name: str, folder: Path, template_given: bool) -> None:
    if not (folder / "tokenizer.json").exists():
        raise LagunaError(f"{name} cannot chat: it has no tokenizer.json.")
    if not template_given and not ChatTemplate(folder, {}).exists:
        raise LagunaError(
            f"{name} cannot chat: it has no chat template. "
            "Choose a chat or instruct model, or name this one on the command line with --chat-template."
        )
