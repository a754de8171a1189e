"""`Trace.from_arrays` on torch's tensors, and the lines of docs/traces.md that record a transformers model."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import laguna_lab
from laguna_lab import LagunaError, lab
from ..test_trace_arrays import CHOSEN, WEIGHTS

PAGE = (Path(__file__).parents[2] / "docs" / "traces.md").read_text("utf-8")


def picks(trace):
    """Each pick's token, layer and expert [picks, 3], sorted; and its weight."""
    keys = np.column_stack([trace.pick_tokens, trace.of_picks("layer"), trace["experts"]])
    order = np.lexsort(keys.T[::-1])
    return keys[order], trace["weights"][order].astype(float)


@pytest.mark.parametrize("name", ["granite", "laguna-s", "glm", "olmoe", "qwen3-moe", "qwen3.5-moe"])
def test_the_docs_lines_record_what_our_engine_does(checkpoint, container, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    if name in ("glm", "qwen3.5-moe"):  # torch's grouped_mm, the default, refuses the odd widths of these tiny experts
        eager = functools.partial(AutoModelForCausalLM.from_pretrained, experts_implementation="eager")
        monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", eager)
    (code,) = re.findall(r"### Record a transformers model\s+```python\n(.*?)```", PAGE, re.DOTALL)
    code, replaced = re.subn(r'(?m)^name = ".*"$', "", code)
    assert replaced == 1
    exec(code, variables := {"name": checkpoint(name)})
    theirs, prompt = lab.read_trace(tmp_path / "run.trace"), variables["prompt"][0].tolist()

    with laguna_lab.load(container(name, "f32", "f32")) as model, lab.record(model) as recording:
        list(model.forced_logits(prompt, theirs["tokens"][len(prompt) :].tolist()))
    ours = recording.trace
    assert not ours["prefill"].all()
    for column in ("layer", "first_token", "token_count", "prefill", "tokens"):
        np.testing.assert_array_equal(theirs[column], ours[column], column)
    (their_experts, their_weights), (our_experts, our_weights) = picks(theirs), picks(ours)
    np.testing.assert_array_equal(their_experts, our_experts)
    assert name == "glm" or theirs["experts"].tolist() == ours["experts"].tolist()  # best first
    scale = getattr(variables["model"].config, "moe_routed_scaling_factor", 1)
    np.testing.assert_allclose(their_weights * scale, our_weights, rtol=2e-3, atol=1e-6)  # two roundings to float16


@pytest.mark.parametrize("nest", [lambda tensor: tensor, list, lambda tensor: [list(token) for token in tensor]])
def test_tensors_of_bfloat16_that_need_a_gradient(nest):
    weights = torch.tensor(WEIGHTS, dtype=torch.bfloat16, requires_grad=True)
    more = {"token_ids": torch.arange(40), "layers": torch.tensor([1, 2, 4])}
    trace = lab.Trace.from_arrays(nest(torch.tensor(CHOSEN)), nest(weights), torch.tensor([5, 6, 7]), **more)
    assert (trace["experts"].tolist(), trace["weights"].tolist()) == (CHOSEN.ravel().tolist(), WEIGHTS.ravel().tolist())
    assert (trace.sizes, trace["tokens"].tolist()) == ({1: 5, 2: 6, 4: 7}, [*range(40)])


def test_what_torch_saves_is_no_trace(tmp_path):
    torch.save(torch.tensor(CHOSEN), tmp_path / "routes.pt")
    with pytest.raises(LagunaError, match="torch.save.*from_arrays"):
        lab.read_trace(tmp_path / "routes.pt")
