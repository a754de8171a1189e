"""The GPU check: the first time that an export meets a GPU and driver, its logits are compared with the numba engine's.

gpu_reference.py has the engine's side, and gpu_trial.py the GPU's. This file acts on the result, and records it.
"""

import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import cast

from laguna_lab.backends.onnx.cards import Card, usable_cards
from laguna_lab.backends.onnx.decoder import OnnxDecoder
from laguna_lab.backends.onnx.device import CUDA_SETTINGS
from laguna_lab.backends.onnx.export_folder import REFERENCE, Export
from laguna_lab.backends.onnx.providers import runtime
from laguna_lab.backends.onnx.targets import Target
from laguna_lab.engine.engine import Engine
from laguna_lab.errors import GpuCheckFailed, LagunaError
from laguna_lab.plan.budget import Plan
from laguna_lab.system.files import atomic_write
from laguna_lab.weights.container.container import Container
from laguna_lab.weights.container.library import models_folder
from laguna_lab.weights.container.manifest import json_sha256, read_manifest, with_checksum
from .environment import machine
from .gpu_reference import Reference, compute_reference, text_length
from .gpu_trial import FEWEST_TOKENS, Trial, error_limit, run_trial

log = logging.getLogger(__name__)

SWITCH = "LAGUNA_LAB_GPU_CHECK"  # set to 0, this variable turns the check off
RECORDS, FORMAT, VERSION = ".gpu-checks", "laguna-lab GPU check", 1
_postponed = ContextVar("postponed", default=False)


def is_checked(target: Target) -> bool:
    return target.name != "cpu" and os.environ.get(SWITCH) != "0"


@contextmanager
def postponed() -> Iterator[None]:
    """In this block `load` leaves the check to its caller: `laguna-export --check` must open an export that fails."""
    token = _postponed.set(True)
    try:
        yield
    finally:
        _postponed.reset(token)


@dataclass(frozen=True)
class GpuSetup:
    """An export on certain GPUs: all that decides which kernels run, and on what weights."""

    export: Export
    layers: dict[Card, int]  # how many each takes, in order

    @classmethod
    def of(cls, export: Export, split: dict[int, int]) -> "GpuSetup":
        return cls(export, dict(zip(usable_cards(export.target, list(split)), split.values(), strict=True)))

    @property
    def onnxruntime(self) -> str:
        return runtime(self.export.target).__version__

    @property
    def record_path(self) -> Path:
        """It is outside the export, which may be read-only. Copies of an export share it."""
        graphs = {name: self.export.files[name]["sha256"] for name in self.export.checked_files}
        cards = [(asdict(card), count) for card, count in self.layers.items()]
        variables = {name: value for name, value in (CUDA_SETTINGS | os.environ).items() if name.startswith("ORT_")}
        key = json_sha256([self.export.settings, graphs, cards, self.onnxruntime, variables, version("laguna-lab")])
        return models_folder() / RECORDS / f"{key[:32]}.json"

    def read_record(self) -> tuple[int, bool]:
        """How many tokens have passed here, and whether the CUDA graph was wrong. A damaged record counts as none."""
        with suppress(LagunaError):
            match read_manifest(self.record_path, FORMAT, VERSION, "", lambda fields: True):
                case {"tokens": int(tokens), "graph_is_wrong": bool(graph_is_wrong)}:
                    return tokens, graph_is_wrong
        return 0, False

    def write_record(self, tokens: int, graph_is_wrong: bool) -> None:
        path, fields = self.record_path, {"tokens": tokens, "graph_is_wrong": graph_is_wrong}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path, durable=False) as file:
                file.write(json.dumps(with_checksum({"format": FORMAT, "version": VERSION, **fields})).encode())
        except OSError as error:
            log.warning("The GPU check passed, but it will run again: %s cannot be written (%s).", path, error.strerror)

    def report(self, trials: Sequence[Trial]) -> str:
        """A block for a bug report. It has no path, and so no exception's message either."""
        export, spec = self.export, self.export.model.spec
        rows = [("GPU check", str(trial)) for trial in trials]
        rows += [("Model", f"{export.model.name}: {len(spec.layers)} layers, hidden size {spec.hidden_size}")]
        rows += [("Matrices", ", ".join(sorted(export.model.formats)))]
        rows += [("Export", f"target {export.target.name}, experts {export.experts}")]
        rows += [(f"GPU {card.number}", f"{card.details}; {count} layers") for card, count in self.layers.items()]
        rows += [("onnxruntime", self.onnxruntime), ("Machine", machine())]
        return "\n".join(["```", *(f"{title:13}{text}" for title, text in rows), "```"])


def start_checked(
    new_engine: Callable[[], Engine],
    export: Export,
    split: dict[int, int],
    plan: Plan,
    drives: Sequence[Path],
    threads: int,
) -> Engine:
    """An export's engine. The check runs first, unless its record says that it has passed on these GPUs."""
    if export.target.name == "cpu":
        return new_engine()
    setup = GpuSetup.of(export, split)
    (passed_tokens, graph_is_wrong), tokens = setup.read_record(), min(text_length(export.model.spec), plan.context)
    is_due = passed_tokens < tokens and is_checked(export.target) and not _postponed.get()
    # Before the export is opened, since an older one needs the numba engine, and `ram` may not hold both.
    reference = find_reference(export, tokens, drives, plan.ram, threads) if is_due else None
    with ExitStack() as on_error:
        on_error.callback((engine := new_engine()).close)
        if graph_is_wrong:
            _decoder(engine).set_cuda_graphs(False)
        if reference:
            trials = run_trials(engine, reference)
            _say_or_raise(setup, trials)
            setup.write_record(tokens, graph_is_wrong or len(trials) > 1)
        on_error.pop_all()
    return engine


def find_reference(
    export: Export, tokens: int, drives: Sequence[Path], ram: str | int | None, threads: int | None
) -> Reference | None:
    """The export's own, or else one from its container. None, with a notice, if there can be no check."""
    path, vocab_size = export.folder / REFERENCE, export.model.spec.vocab_size
    reference = Reference.read(path, vocab_size) if REFERENCE in export.files else None
    try:
        if min(tokens, len(reference.ids) if reference else tokens) < FEWEST_TOKENS:
            raise LagunaError(f"The check needs a context of {FEWEST_TOKENS} tokens or more.")
        reference = reference or compute_reference(_container(export, drives), ram, threads)
        error_limit(reference)
    except LagunaError as error:
        log.warning("This export has not been checked on this GPU. %s", error)
        return None
    return reference


def run_trials(engine: Engine, reference: Reference) -> list[Trial]:
    """One trial; and if only its decode was wrong, a second without the CUDA graph. The last one decides."""
    decoder = _decoder(engine)
    trials = [run_trial(decoder, engine.memory, reference, decoder.cuda_graphs)]
    if trials[0].graph_is_suspect:
        decoder.set_cuda_graphs(False)
        trials.append(run_trial(decoder, engine.memory, reference, decoder.cuda_graphs))
    engine.start_over()
    return trials


def _say_or_raise(setup: GpuSetup, trials: list[Trial]) -> None:
    ask, last = f"Please paste this into a bug report:\n{setup.report(trials)}", trials[-1]
    if last.stopped_by:
        raise GpuCheckFailed(f"The GPU check could not finish. {last.stopped_by}\n{ask}")
    if not last.passed:
        raise GpuCheckFailed(
            f"On this GPU, the export does not give the numba engine's results. `laguna-export --check "
            f"{setup.export.folder}` shows which layers are wrong, and {SWITCH}=0 loads it all the same. {ask}"
        )
    if len(trials) > 1:
        fault = f"failed ({trials[0].stopped_by})" if trials[0].stopped_by else "gave wrong results"
        log.warning(
            "The CUDA graph %s, so it stays off on this GPU. Decode is right without it, but slower. To try it again, "
            "delete %s. %s",
            *(fault, setup.record_path, ask),
        )


def _container(export: Export, drives: Sequence[Path]) -> Container:
    try:
        return export.container(drives)
    except (LagunaError, OSError) as error:
        raise LagunaError(
            "It holds no reference, and its container is gone or has changed. Export it again."
        ) from error


def _decoder(engine: Engine) -> OnnxDecoder:
    return cast(OnnxDecoder, engine.scheduler.backend)
