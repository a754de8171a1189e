"""Trains a layer of multi-token prediction (MTP) for nano, whose weights stay as they are. Needs the `dev` extra.

python -m data.train_nano_mtp data/nano-mtp
"""

import argparse
import copy
import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import nn
from transformers import LagunaConfig, LagunaForCausalLM

from .train_nano import CONFIG, LONG, code_and_chat, read_library, save_weights, stream, train, windows

NANO = Path(__file__).parent / "nano"
BATCH_TOKENS = 2048


class MtpLayer(nn.Module):
    """From nano's last hidden state at t and the embedding of token t+1, a guess of its hidden state at t+1."""

    def __init__(self, nano: Any) -> None:
        super().__init__()
        hidden, eps = nano.config.hidden_size, nano.config.rms_norm_eps
        self.enorm, self.hnorm = nn.RMSNorm(hidden, eps), nn.RMSNorm(hidden, eps)
        self.eh_proj = nn.Linear(2 * hidden, hidden, bias=False)
        # Training starts from nano's last layer, which is global, and from its final norm.
        self.layer = copy.deepcopy(nano.model.layers[-1]).train()
        self.shared_head = nn.ModuleDict({"norm": copy.deepcopy(nano.model.norm)})
        self.rope = nano.model.rotary_emb

    def forward(self, embeddings: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """Both are [count, T, D], and so is the result."""
        x = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(hidden)], dim=-1))
        turns = self.rope(x, torch.arange(x.shape[1])[None], "full_attention")
        return self.shared_head["norm"](self.layer(x, position_embeddings=turns))  # with no mask, sdpa is causal


def predictions(nano: Any, mtp: MtpLayer, batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The MTP layer's logits for each token t+2, and nano's own: [count * (T - 1), V] each."""
    with torch.no_grad():
        hidden = nano.model(batch, use_cache=False).last_hidden_state  # after the final norm
        embeddings, target = nano.model.embed_tokens(batch[:, 1:]), nano.lm_head(hidden[:, 1:])
    return nano.lm_head(mtp(embeddings, hidden[:, :-1])).flatten(0, 1), target.flatten(0, 1)


def distillation_loss(nano: Any, mtp: MtpLayer, batch: torch.Tensor) -> torch.Tensor:
    """A draft is accepted if nano says the same. So the target is nano's distribution, and not the text's token."""
    draft, target = predictions(nano, mtp, batch)
    return nn.functional.cross_entropy(draft, target.softmax(dim=-1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1400)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)

    nano: Any = LagunaForCausalLM(LagunaConfig.from_pretrained(NANO, attn_implementation="sdpa"))
    nano.load_state_dict(load_file(NANO / "model.safetensors"))
    nano.set_experts_implementation("grouped_mm")
    mtp = MtpLayer(nano.eval())
    nano.requires_grad_(False)

    tokenizer, (modules, held_out) = Tokenizer.from_file(str(NANO / "tokenizer.json")), read_library()
    code, chat = code_and_chat(tokenizer, modules)
    train(mtp, partial(distillation_loss, nano, mtp), code, chat, arguments.steps, BATCH_TOKENS)
    prefix = f"model.layers.{nano.config.num_hidden_layers}."
    weights = {prefix + name.removeprefix("layer."): w for name, w in mtp.eval().state_dict().items()}
    save_weights(weights, arguments.folder / "mtp.safetensors")
    config = CONFIG | {"num_nextn_predict_layers": 1}
    (arguments.folder / "config.json").write_text(json.dumps(config, indent=1) + "\n", "utf-8")

    with torch.no_grad():
        pairs = (predictions(nano, mtp, row) for row in windows(stream(tokenizer, held_out), 32, LONG).split(1))
        same = torch.cat([draft.argmax(dim=-1) == target.argmax(dim=-1) for draft, target in pairs])
    print(f"On {len(held_out)} held-out modules, {same.float().mean():.1%} of its guesses are nano's likeliest token")


if __name__ == "__main__":
    main()
