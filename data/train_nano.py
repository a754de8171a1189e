"""Trains laguna-nano on the standard library of the Python that runs it. Needs the `dev` extra.

python data/train_nano.py data/nano
"""

import argparse
import ast
import json
import math
import random
import sysconfig
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import LagunaConfig, LagunaForCausalLM
from transformers.models.laguna.modeling_laguna import LagunaTopKRouter

START = "<|start|>"
TAGS = ["<system>", "</system>", "<user>", "</user>", "<assistant>", "</assistant>", "<think>", "</think>"]
SKIPPED = {"test", "tests", "idle_test", "site-packages", "encodings", "pydoc_data", "lib2to3"}
BATCH_TOKENS, SHORT, LONG = 4096, 256, 1024  # the last tenth of the steps is on long sequences

CONFIG: dict[str, Any] = {
    "model_type": "laguna",
    "architectures": ["LagunaForCausalLM"],
    "vocab_size": 2048,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 5,
    "layer_types": ["full_attention", *["sliding_attention"] * 3, "full_attention"],
    "mlp_layer_types": ["dense", *["sparse"] * 4],
    "head_dim": 32,
    "num_attention_heads": 4,
    "num_attention_heads_per_layer": [4, 6, 6, 6, 4],
    "num_key_value_heads": 2,
    "sliding_window": 64,
    "gating": "per-head",
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "moe_routed_scaling_factor": 2.5,
    "max_position_embeddings": LONG,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "rope_parameters": {
        "full_attention": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.5,
            "factor": LONG / SHORT,
            "original_max_position_embeddings": SHORT,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 1.0},
    },
}

TEMPLATE = (Path(__file__).parent / "nano" / "chat_template.jinja").read_text("utf-8")


def read_library() -> tuple[list[str], list[str]]:
    """The modules to train on, and one in twenty that is held out."""
    root, train, held_out = Path(sysconfig.get_path("stdlib")), list[str](), list[str]()
    for path in sorted(root.rglob("*.py")):
        name = path.relative_to(root)
        # _sysconfigdata and config-3.x describe the machine that Python was built on.
        if not SKIPPED & set(name.parts) and not name.parts[0].startswith(("_sysconfigdata", "config-")):
            (train if zlib.crc32(name.as_posix().encode()) % 20 else held_out).append(path.read_text("utf-8"))
    return train, held_out


def turns(module: str, rng: random.Random) -> Iterator[str]:
    """Chat, made from short functions: the user says a docstring's first line, and the answer is the code."""
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(module)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and (doc := ast.get_docstring(node)) and len(node.body) > 1:
            function = ast.FunctionDef(**{**vars(node), "body": node.body[1:], "decorator_list": []})
            if len(code := ast.unparse(function)) < 400:
                takes = ", ".join(argument.arg for argument in node.args.args) or "nothing"
                thought = f"<think>A function {node.name} that takes {takes}." if rng.random() < 0.5 else ""
                answer = f"{thought}</think>```python\n{code}\n```"
                yield f"<user>{doc.splitlines()[0]}</user>\n<assistant>{answer}</assistant>\n"


def train_tokenizer(texts: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    pieces = Regex(r" ?[A-Za-z_]+| ?[0-9]| ?[^\sA-Za-z_0-9]+|\n *| +|\s")  # a line break keeps its indent
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(pieces, "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    size, alphabet = CONFIG["vocab_size"] - len(TAGS), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=[START], initial_alphabet=alphabet)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_tokens([AddedToken(tag) for tag in TAGS])
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{START} $A", special_tokens=[(START, 0)])
    return tokenizer


def stream(tokenizer: Tokenizer, texts: list[str]) -> torch.Tensor:
    return torch.tensor([token for encoding in tokenizer.encode_batch(texts) for token in encoding.ids])


def code_and_chat(tokenizer: Tokenizer, modules: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens of the modules, and those of the chats that are made from them."""
    rng = random.Random(0)
    asked = [turn for module in modules for turn in turns(module, rng)]
    rng.shuffle(asked)
    code = stream(tokenizer, modules)
    chat = stream(tokenizer, ["".join(asked[i : i + 2]) for i in range(0, len(asked), 2)])
    print(f"{len(modules)} modules, {len(code):,} tokens; {len(asked)} turns of chat, {len(chat):,} tokens")
    return code, chat


def windows(tokens: torch.Tensor, count: int, length: int) -> torch.Tensor:
    """Random stretches [count, length]. Each begins with the start token, as a prompt does."""
    batch = tokens[torch.randint(len(tokens) - length, (count, 1)) + torch.arange(length)]
    batch[:, 0] = 0
    return batch


def train(
    model: torch.nn.Module,
    loss_of: Callable[[torch.Tensor], torch.Tensor],
    code: torch.Tensor,
    chat: torch.Tensor,
    steps: int,
    batch_tokens: int = BATCH_TOKENS,
) -> None:
    """Lowers `loss_of` a batch of tokens [count, length] by changing the weights of `model`."""
    matrices = [p for p in model.parameters() if p.requires_grad and p.ndim > 1]
    vectors = [p for p in model.parameters() if p.requires_grad and p.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: min((s + 1) / 100, 1, (steps - s) / steps / 0.4))

    def balance(router: Any, _: Any, output: tuple[torch.Tensor, ...]) -> None:
        """No auxiliary loss: the selection bias of an idle expert rises, and that of a busy one falls."""
        if router.training:
            load = torch.bincount(output[2].flatten(), minlength=router.num_experts).float()
            router.e_score_correction_bias.data += 2e-3 * torch.sign(load.mean() - load)

    for module in model.modules():
        if isinstance(module, LagunaTopKRouter):
            module.register_forward_hook(balance)
    began = time.monotonic()
    for step in range(steps):
        length = SHORT if step < 0.9 * steps else LONG
        batch = windows(code, batch_tokens // length, length)
        if length == SHORT or step % 4 == 0:  # SHORT tokens of a batch are chat, on average
            batch[0] = windows(chat, 1, length)
        loss = loss_of(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 50 == 0 or step == steps - 1:
            print(f"step {step}: loss {loss.item():.3f}, {(time.monotonic() - began) / 60:.1f} min", flush=True)


def save_weights(weights: dict[str, torch.Tensor], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: w if "bias" in name else w.bfloat16() for name, w in weights.items()}, path, {"format": "pt"})


def save(model: Any, tokenizer: Tokenizer, folder: Path) -> None:
    save_weights(model.state_dict(), folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "chat_template.jinja").write_text(TEMPLATE, "utf-8")
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 20, "tool_call_patience": 12}
    for name, fields in {
        "config.json": CONFIG,
        "tokenizer_config.json": {"bos_token": START, "eos_token": START},
        "generation_config.json": {"eos_token_id": [0, tokenizer.token_to_id("</assistant>")], **sampling},
    }.items():
        (folder / name).write_text(json.dumps(fields, indent=1) + "\n", "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1600)
    arguments = parser.parse_args()
    torch.manual_seed(0)

    modules, held_out = read_library()
    tokenizer = train_tokenizer(modules)
    code, chat = code_and_chat(tokenizer, modules)

    model = LagunaForCausalLM(LagunaConfig(**json.loads(json.dumps(CONFIG))))
    model.set_experts_implementation("grouped_mm")
    train(model, lambda batch: model(batch, labels=batch, use_cache=False).loss, code, chat, arguments.steps)
    save(model.eval(), tokenizer, arguments.folder)
    with torch.no_grad():
        batch = windows(stream(tokenizer, held_out), 32, LONG)
        loss = sum(model(row, labels=row).loss.item() for row in batch.split(1)) / len(batch)
    print(f"Perplexity on {len(held_out)} held-out modules: {math.exp(loss):.1f}")


if __name__ == "__main__":
    main()
