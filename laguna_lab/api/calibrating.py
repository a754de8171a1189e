"""The calibration of a conversion: which text it runs, in how much memory, and how long a fast container takes."""

import reprlib
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from rich.filesize import decimal

from laguna_lab.calibration.cost import calibration_seconds
from laguna_lab.calibration.layerwise import LayerwiseCalibrator
from laguna_lab.calibration.text import CalibrationText
from laguna_lab.errors import LagunaError
from laguna_lab.plan.sizes import parse_ram
from laguna_lab.weights.container.footprint import Footprint
from laguna_lab.weights.container.manifest import Manifest, weights_bytes
from laguna_lab.weights.container.running import Scope
from laguna_lab.weights.container.sources import ModelSource
from .text_files import read_text_files

RANDOM_TOKENS = 55, 512  # sequences and their length, for a synthetic model: about as many as the bundled text has
CHECKED_BYTES_S = 1e9  # roughly how fast a source is read and hashed


@dataclass(frozen=True)
class Calibration:
    """The calibration that a user asked for, checked."""

    text: CalibrationText
    scope: Scope
    ram: int
    template: str | None  # replaces the model's chat template

    @classmethod
    def asked_for(
        cls, calibrate: object, text: object, ram: str | int | None, fast: bool, template: str | None, ranks: bool
    ) -> "Calibration | None":
        """A text implies `calibrate`, unless pruning `ranks` on it. `fast` alone calibrates only dense matrices."""
        if not isinstance(calibrate, bool | np.bool_):
            raise LagunaError(
                f"calibrate must be True or False, not {reprlib.repr(calibrate)}. A file is calibration_text."
            )
        if calibrate or (text is not None and not ranks):
            return cls(CalibrationText.read(text), "all", parse_ram(ram), template)
        if fast:
            return cls(CalibrationText.read(text), "dense", parse_ram(ram), template)
        return None

    def new_calibrator(self, source: ModelSource, manifest: Manifest, matrices: Collection[str]) -> LayerwiseCalibrator:
        return LayerwiseCalibrator(manifest, matrices, *sequences_for(self.text, source, self.template), self.ram)


def sequences_for(text: CalibrationText, source: ModelSource, template: str | None) -> tuple[list[list[int]], str]:
    """The text in the source's tokens, and its name."""
    spec = source.checkpoint.spec
    tokenizer, chat, _ = read_text_files(source.texts, spec.vocab_size, template)
    if tokenizer:
        sequences = text.sequences(tokenizer, chat, spec.max_positions)
        if (highest := max(map(max, sequences))) >= spec.vocab_size:
            raise LagunaError(f"The tokenizer gives the id {highest}, which the model's vocabulary lacks.")
        return sequences, text.name
    if source.parent and source.parent.manifest.synthetic:  # no gain, but it shows the time and the memory
        ids = np.random.RandomState(0).randint(spec.vocab_size, size=RANDOM_TOKENS)
        return ids[:, : spec.max_positions].tolist(), "random tokens"
    raise LagunaError(f"{source.checkpoint.name} has no tokenizer, so it cannot be calibrated on a text.")


def fast_cost(manifest: Manifest, footprint: Footprint, calibrate: bool = False) -> str:
    """A sentence with the time and the disk space that making this fast container takes, apart from any download.

    With `calibrate`, the manifest must be that of the planned conversion, which has counted its text's tokens.
    """
    parent = footprint.parent
    seconds = weights_bytes(parent or manifest) / CHECKED_BYTES_S
    if calibrate:
        new_experts = not parent or parent.records != manifest.records
        seconds += calibration_seconds(manifest, new_experts, manifest.source["calibration"]["tokens"])
    elif not manifest.synthetic:
        seconds += calibration_seconds(manifest)
    minutes = round(seconds / 60)
    time = "a minute or less" if minutes < 2 else f"about {minutes} minutes"
    return (
        f"Making the fast container of {manifest.name} takes {time}, "
        f"and {decimal(footprint.new_bytes(manifest))} of disk."
    )
