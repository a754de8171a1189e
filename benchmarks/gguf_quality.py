"""GGUF files that llama.cpp made: do they chat, tokenize as the originals do, and keep llama.cpp's quality?

python benchmarks/gguf_quality.py LLAMA_CPP_BIN WORK_FOLDER
"""

import argparse
import random
import re
import sys
import tempfile
from pathlib import Path

from peer import MIXES, PROSE, checkpoint_of, gguf_of, output_of

import laguna_lab
from laguna_lab import api
from laguna_lab.lab.quality import evaluate
from laguna_lab.weights.container.manifest import Manifest

CODE = PROSE.parents[2] / "notebooks" / "sample.txt"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
KINDS = {"smollm2": ["Q4_0", "Q4_K_M", "Q8_0"]}
KINDS["granite"] = [*KINDS["smollm2"], "Q2_K", "Q3_K_M", "Q5_K_M", "IQ4_XS", *MIXES]
KINDS["granite"] += ["Q4_1", "Q5_0", "Q5_1", "MXFP4_MOE", "IQ3_XXS", "IQ2_XXS", "IQ1_M", "IQ1_S"]
PIECES = [*" \t\n\r'.,-_{}é€字🙂", "  ", "\n\n", "'ll", "a", "Word", "7", "2024", "٣", "<|end_of_text|>", "<|im_end|>"]


def same_text(ours: laguna_lab.Model, original: laguna_lab.Model, text: str) -> bool:
    chance = random.Random(0)
    samples = [text, *("".join(chance.choices(PIECES, k=20)) for _ in range(2000))]
    same_ids = all(ours.prompt_ids(sample) == original.prompt_ids(sample) for sample in samples)
    return same_ids and ours.template.render(QUESTION) == original.template.render(QUESTION)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path, help="the folder of llama-perplexity and llama-quantize")
    parser.add_argument("work", type=Path, help="a folder for the GGUF files, which are kept; 20 GB at its peak")
    parser.add_argument("--only", nargs="+", choices=KINDS["granite"], help="only these files of Granite")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    text, faults = PROSE.read_text("utf-8") + CODE.read_text("utf-8"), []
    print("| File | Size, GGUF and ours | KL, llama.cpp | KL, ours | Self-check |\n|---|---|---|---|---|")
    for name in ["granite"] if args.only else KINDS:
        with tempfile.TemporaryDirectory(dir=args.work) as folder:
            scratch = Path(folder)
            (scratch / "text").write_text(text, "utf-8")
            peer = (
                args.binaries / "llama-perplexity",
                "-c",
                512,
                "--no-escape",
                "--kl-divergence-base",
                scratch / "base",
            )
            output_of(*peer, "-m", gguf_of(args.binaries, args.work, name, "F16"), "-f", scratch / "text")
            exact = laguna_lab.load(
                laguna_lab.convert(checkpoint_of(name), scratch / "f32", "f32", "f32"), profile=False
            )
            windows = len(exact.prompt_ids(text)) // 512
            for kind in args.only or KINDS[name]:
                gguf = gguf_of(args.binaries, args.work, name, kind)
                theirs = float(re.findall(r"Mean +KLD: +([\d.]+)", output_of(*peer, "-m", gguf, "--kl-divergence"))[0])
                with laguna_lab.load(laguna_lab.convert(gguf, scratch / kind), profile=False) as model:
                    ours = evaluate(model, text, exact, max_windows=windows)["kl"]
                    answer = "".join(event.text for event in model.chat(QUESTION, max_tokens=30, temperature=0))
                    checks = {"tokens": same_text(model, exact, text)}
                score = Manifest.read(scratch / kind).self_check
                assert score
                if not kind.startswith("IQ1"):  # one bit ruins so small a model
                    checks["self-check"] = api.passes(score)
                if not kind.startswith(("IQ1", "IQ2")):  # at Q2_K, Granite knows only the topic, and below it not that
                    checks["chat"] = ("France" if kind == "Q2_K" else "Paris") in answer
                checks["KL"] = ours <= (theirs + 0.005 if kind == "Q8_0" else theirs * 1.05)
                nbytes = sum(path.stat().st_size for path in (scratch / kind).iterdir())
                checks["size"] = nbytes <= 1.07 * gguf.stat().st_size
                faults += [f"{gguf.name}: {check}" for check, passed in checks.items() if not passed]
                sizes = f"{gguf.stat().st_size / 1e6:,.0f} and {nbytes / 1e6:,.0f} MB"
                print(f"| {name} {kind} | {sizes} | {theirs:.4f} | {ours:.4f} | {score.loss} |", flush=True)
            exact.close()
    sys.exit(f"Failed: {', '.join(faults)}" if faults else 0)


if __name__ == "__main__":
    main()
