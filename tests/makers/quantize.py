"""Quantizes a checkpoint with its maker's own tool: `python -m tests.makers.quantize FORM SOURCE DEST`.

Each tool patches torch or transformers as it is imported, so each runs in a process of its own.
"""

import os
import shutil
import sys
from functools import partial
from pathlib import Path

PROSE = Path(__file__).parent.parent / "data" / "prose.txt"


def calibration(source, count):
    """Token ids [count, 64]."""
    from tokenizers import Tokenizer

    ids = Tokenizer.from_file(str(source / "tokenizer.json")).encode(PROSE.read_text("utf-8")).ids
    return [ids[start : start + 64] for start in range(0, 64 * count, 64)]


def mlx(source, dest, **settings):
    from mlx_lm import convert

    convert(str(source), str(dest), quantize=True, **settings)


def modelopt(source, dest, recipe):
    import modelopt.torch.quantization as quantization
    import torch
    from modelopt.torch.export import export_hf_checkpoint
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    ids = torch.tensor(calibration(source, 4))
    quantization.quantize(model, getattr(quantization, recipe), lambda model: model(ids))
    export_hf_checkpoint(model, export_dir=dest)


def gptqmodel(source, dest, sequences=16, **settings):
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # on two cores, its default is fewer than it needs
    from gptqmodel import GPTQModel, QuantizeConfig

    model = GPTQModel.load(str(source), QuantizeConfig(device="cpu", offload_to_disk=False, **settings))
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in calibration(source, sequences)])
    model.save(str(dest))


FORMS = {
    "mlx-4bit": partial(mlx, q_bits=4),
    "mlx-8bit": partial(mlx, q_bits=8),
    "mlx-mixed": partial(mlx, quant_predicate="mixed_4_6"),
    "mlx-nvfp4": partial(mlx, q_mode="nvfp4"),
    "modelopt-nvfp4": partial(modelopt, recipe="NVFP4_DEFAULT_CFG"),
    "modelopt-fp8": partial(modelopt, recipe="FP8_DEFAULT_CFG"),
    "gptq-4bit": partial(gptqmodel, bits=4, group_size=64, sym=True, desc_act=False),
    "gptq-act-order": partial(
        gptqmodel,
        **{"bits": 4, "group_size": 64, "sym": False, "desc_act": True, "act_group_aware": False},
        dynamic={r"+:.*\.down_proj": {"bits": 8, "group_size": 32}, r"-:.*\.k_proj": {}},
    ),
    "awq": partial(gptqmodel, sequences=1, quant_method="awq", format="gemm", bits=4, group_size=64, sym=False),
}

if __name__ == "__main__":
    form, source, dest = sys.argv[1], *map(Path, sys.argv[2:])
    FORMS[form](source, dest)
    for path in source.iterdir():  # ModelOpt leaves the tokenizer to its caller
        if path.name.startswith(("tokenizer", "chat_template")) and not (dest / path.name).exists():
            shutil.copyfile(path, dest / path.name)
