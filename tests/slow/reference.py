"""transformers, the reference. `python -m tests.slow.reference` writes tests/data/reference_logits.npz again."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from .. import tiny


def load_reference(source):
    model, report = AutoModelForCausalLM.from_pretrained(
        source,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    mtp = f"model.layers.{model.config.num_hidden_layers}."  # it knows to skip only the real GLM's number
    report["unexpected_keys"] = [key for key in report["unexpected_keys"] if not key.startswith(mtp)]
    assert not any(report.values()), report  # it used every other tensor, and invented none
    return model.eval()


def logits_of(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: tiny.write_checkpoint(Path(scratch, name), config) for name, config in tiny.CONFIGS.items()}
        logits = {name: logits_of(load_reference(folder), tiny.PROMPT)[tiny.KEPT] for name, folder in folders.items()}
    np.savez(tiny.DATA / "reference_logits.npz", **logits)
