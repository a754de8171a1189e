"""`convert`, `load` and `Model`: the public API, which wires the other packages together."""

import os
import reprlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from .checkpoints.checkpoint import Checkpoint
from .checkpoints.hub import download
from .errors import ContextError, LagunaError, reading, whole_number
from .experts.cache import ExpertCache
from .experts.policy import POLICIES
from .experts.reader import ExpertReader
from .generation.loop import Token, chat_events, generate
from .generation.session import Session
from .generation.settings import Settings, read_defaults
from .kernels.jit import compile_kernels, default_threads, max_threads
from .kernels.memory import keep_scratch_memory
from .model.decoder import Decoder
from .model.weights import Weights
from .plan import Plan, make_plan, parse_ram
from .probes import Probes
from .store.container import Container
from .store.convert import choose_precision, write_container
from .store.library import container_for, locate
from .store.manifest import check_precision, is_container
from .store.writer import ContainerExists, claim
from .text.reasoning import ChatEvent
from .text.template import ChatTemplate, special_tokens
from .text.tokenizer import Tokenizer

PathLike = str | os.PathLike[str]


def convert(source: PathLike, dest: PathLike, experts: str = "int4", dense: str = "int8") -> Path:
    """Convert a checkpoint (a folder, a hub id or a short name) into a container in the new or empty folder `dest`."""
    check_precision("experts", experts)
    check_precision("dense", dense)
    with reading(source):
        found, folder = locate(source), Path(os.path.expanduser(dest))
    if isinstance(found, Path) and is_container(found):
        raise LagunaError(f"{found} is already a container. Convert from the original checkpoint.")
    with claim(folder):
        path, revision = download(found) if isinstance(found, str) else (found, None)
        checkpoint = Checkpoint(path)
        _read_text_files(path, checkpoint.spec.vocab_size)  # find a damaged one before the long part
        origin = {"name": found if isinstance(found, str) else found.resolve().name, "revision": revision}
        write_container(checkpoint, folder, choose_precision(checkpoint.spec, experts, dense), origin)
    return folder


def load(
    name_or_path: PathLike,
    *,
    ram: str | int | None = None,
    expert_slots: int | None = None,
    policy: str = "lru",
    prefetch: bool = True,
    threads: int | None = None,
    context: int | None = None,
) -> "Model":
    """Open a container. A short name, a hub id or a checkpoint is first converted, once, into the cache folder."""
    parse_ram(ram)  # these checks come before what may be a long download
    for name, value in (("expert_slots", expert_slots), ("context", context)):
        if value is not None:
            whole_number(name, value, 1)
    threads = default_threads() if threads is None else whole_number("threads", threads, 1)
    if threads > max_threads():
        raise LagunaError(f"threads is {threads}, but numba has {max_threads()}. Lower it, or set NUMBA_NUM_THREADS.")
    if not isinstance(policy, str) or policy not in POLICIES:
        raise LagunaError(f"Unknown cache policy {reprlib.repr(policy)}; supported: {', '.join(POLICIES)}.")

    with reading(name_or_path):
        folder = container_for(locate(name_or_path))
        if not is_container(folder):
            with suppress(ContainerExists):  # another process got there first
                convert(name_or_path, folder)
        container = Container(folder)
    return Model(container, make_plan(container, parse_ram(ram), expert_slots, context), policy, prefetch, threads)


def _read_text_files(folder: Path, vocab_size: int) -> tuple[Tokenizer | None, ChatTemplate, Settings]:
    settings, variables = read_defaults(folder, vocab_size)
    tokenizer = Tokenizer(folder / "tokenizer.json") if (folder / "tokenizer.json").exists() else None
    return tokenizer, ChatTemplate(folder, variables), settings


@dataclass(frozen=True)
class Stats:
    """Totals since the model was loaded. Subtract an earlier value to get those of one call."""

    prefill_tokens: int
    prefill_seconds: float
    decode_tokens: int
    decode_seconds: float
    reused_tokens: int  # prompt tokens that did not have to be prefilled
    hits: int
    misses: int
    bytes_read: int
    stall_seconds: float  # spent waiting for experts to be read

    @property
    def prefill_tok_s(self) -> float:
        return self.prefill_tokens / self.prefill_seconds if self.prefill_seconds else 0.0

    @property
    def decode_tok_s(self) -> float:
        return self.decode_tokens / self.decode_seconds if self.decode_seconds else 0.0

    @property
    def hit_rate(self) -> float:
        return self.hits / (self.hits + self.misses) if self.hits else 0.0

    def __sub__(self, earlier: "Stats") -> "Stats":
        return Stats(*(now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)))


class Model:
    """A loaded model; `load` makes one. Only what docs/api.md lists is promised to stay."""

    def __init__(self, container: Container, plan: Plan, policy: str, prefetch: bool, threads: int) -> None:
        manifest = container.manifest
        self.name = str(manifest.source.get("name"))
        self.vocab_size, self.context = manifest.spec.vocab_size, plan.context
        self.expert_slots, self.threads = plan.expert_slots, threads
        self.tokenizer, self._template, self._defaults = _read_text_files(container.folder, self.vocab_size)
        self._end_of_turn = special_tokens(container.folder).get("eos_token")
        compile_kernels()
        keep_scratch_memory()

        self.probes = Probes()
        reader = ExpertReader(container, helpers=min(max(threads - 1, 1), 7) if prefetch else 0)
        self._close_files = weakref.finalize(self, reader.close)
        sizes = {layer: record.nbytes for layer, record in manifest.records.items()}
        self._experts = ExpertCache(reader, sizes, plan.expert_slots, POLICIES[policy], self.probes)
        weights = Weights(container.read_dense(), manifest.matrices)
        limits = {"context": plan.context, "chunk": plan.chunk, "threads": threads}
        self.session = Session(Decoder(manifest, weights, self._experts, self.probes, **limits))

    def logits(self, prompt: str | Sequence[int] | np.ndarray) -> np.ndarray:
        """The logits after each token: float32 [tokens, vocabulary]."""
        return self.session.all_logits(self._prompt_ids(prompt))

    def generate(self, prompt: str | Sequence[int] | np.ndarray, **options: Any) -> Iterator[Token]:
        """Continue text or token ids. The options are the fields of `Settings`; unset ones are the model's own."""
        return self._generate(self._prompt_ids(prompt), self._defaults.updated(options, self.vocab_size))

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[dict[str, Any]] | None = None,
        *,
        thinking: bool | None = None,
        **options: Any,
    ) -> Iterator[ChatEvent]:
        """Stream the assistant's next turn, as reasoning and text events and a last one that says why it ended."""
        settings = self._defaults.updated(options, self.vocab_size)
        tokenizer = self.require_tokenizer()
        prompt = self._template.render(messages, tools, thinking)
        if not any(message.get("content") for message in messages):
            raise LagunaError("The prompt is empty: no message has any content.")
        ends = self._defaults.stop_ids | settings.stop_ids
        if self._end_of_turn and (end := tokenizer.token_id(self._end_of_turn)) is not None:
            ends |= {end}
        # A model may also spell out an end marker that is not special, in ordinary tokens.
        settings = replace(settings, stop_ids=ends, stop=(*settings.stop, *tokenizer.plain_markers(ends)))
        ids = self._prompt_ids(tokenizer.encode(prompt, self.context))  # BOS is the template's to write
        return chat_events(self._generate(ids, settings), prompt)

    @property
    def stats(self) -> Stats:
        prefill, decode, cache = self.session.prefill, self.session.decode, self._experts
        work = prefill.tokens, prefill.seconds, decode.tokens, decode.seconds, self.session.reused_tokens
        return Stats(*work, cache.hits, cache.misses, cache.bytes_read, cache.stall_seconds)

    def close(self) -> None:
        """Free the model's memory and files."""
        self.session.close()
        self._experts.close()
        self._close_files()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise LagunaError(f"{self.name} came with no tokenizer.json, so it works on token ids only, not on text.")
        return self.tokenizer

    def _generate(self, ids: list[int], settings: Settings) -> Iterator[Token]:
        if settings.stop:
            self.require_tokenizer()

        def tokens() -> Iterator[Token]:  # holds on to the model, whose files close when it is collected
            yield from generate(self.session, self.tokenizer, ids, settings, self.context)

        return tokens()

    def _prompt_ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, np.ndarray):
            prompt = prompt.tolist()
        if not isinstance(prompt, str | list | tuple | range):
            raise LagunaError(f"A prompt is text or a list of token ids, not {reprlib.repr(prompt)}.")
        if isinstance(prompt, str) and prompt:
            tokenizer = self.require_tokenizer()
            prompt = tokenizer.with_start(tokenizer.encode(prompt, self.context))
        if not prompt:
            raise LagunaError("The prompt is empty. Give some text, or at least one token id.")
        if len(prompt) > self.context:
            raise ContextError(len(prompt), self.context)
        return [whole_number("A token id", token, 0, self.vocab_size - 1) for token in prompt]
