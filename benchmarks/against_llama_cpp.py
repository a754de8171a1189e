"""The whole table: laguna-lab and a host-built llama.cpp on the same Q4_0 files. Linux only; needs 22 GB of free RAM.

python benchmarks/against_llama_cpp.py LLAMA_CPP_BIN WORK_FOLDER

docs/performance.md gives the method.
"""

import argparse
import json
import resource
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from limits import multiply_adds, peak_speed
from peer import PROSE, checkpoint_of, gguf_of, output_of
from synthetic import drop_from_page_cache, write_gguf

import laguna_lab
from laguna_lab.kernels.jit import default_threads
from laguna_lab.store.folder_lock import ContainerExists
from laguna_lab.store.manifest import Manifest
from laguna_lab.system.memory import mapped_zeros

OURS = sys.executable, "-c", "from laguna_lab.cli import main; main()"
WORKS = "decode", "prefill"
Figures = dict[str, float]


@dataclass(frozen=True)
class Case:
    title: str
    model: str
    prompt: int
    new: int
    targets: tuple[float, float]  # for decode and prefill
    depth: int = 0  # tokens that come before the prompt
    memory: int | None = None  # all that either engine may have, page cache included
    rounds: int = 3


CASES = {
    "granite": Case("Granite", "granite", 512, 64, (1.3, 2), rounds=7),  # short rounds are the noisiest
    "deep": Case("Granite at a depth of 8,192", "granite", 512, 64, (1.2, 1.2), depth=8192),
    "xs": Case("XS shape in RAM", "laguna-xs", 256, 32, (1.25, 2)),
    "xs-6gib": Case("XS shape with 6 GiB", "laguna-xs", 256, 64, (6, 2), memory=6 << 30),
}


def converted(source: Path, dest: Path, *precision: str | None) -> Path:
    with suppress(ContainerExists):
        laguna_lab.convert(source, dest, *precision)
    return dest


def prepare(model: str, binaries: Path, work: Path) -> tuple[Path, dict[str, Path]]:
    """The GGUF file, and our models: from that file, in the default precision, and exported. All are kept."""
    if model == "granite":
        gguf, default = (
            gguf_of(binaries, work, model, "Q4_0"),
            converted(checkpoint_of(model), work / "granite-default"),
        )
        more = {"default": default, "onnx": work / "granite-device"}
        output_of(sys.executable, "-c", "from laguna_export.cli import main; main()", default, more["onnx"])
    else:
        gguf = work / f"{model}-q4_0.gguf"
        gguf = gguf if gguf.exists() else write_gguf(gguf, model)
        more = {"default": converted(gguf, work / f"{model}-default", None, "int8")}
    return gguf, {"ours": converted(gguf, gguf.with_suffix("")), **more}


@contextmanager
def leaving(nbytes: int | None) -> Iterator[None]:
    """Hold all other memory, so that the page cache cannot have it either."""
    if nbytes and psutil.swap_memory().total:
        sys.exit("Switch swap off: it would let the engines push the ballast out.")
    ballast = mapped_zeros((max(psutil.virtual_memory().available - nbytes, 0) if nbytes else 0,))
    ballast[::4096] = 1
    yield


def measure_ours(case: Case, model: Path, threads: int, peaks: tuple[float, float]) -> Figures:
    flags = ["--prompt-tokens", case.depth or case.prompt, "--new-tokens", case.new, "--threads", threads, "--json"]
    flags += ["--follow-up-tokens", case.prompt, "--no-warm-up"] if case.depth else []
    ram = int(0.97 * (case.memory or psutil.virtual_memory().available))
    run = json.loads(output_of(*OURS, "bench", model, "--ram", ram, *flags))
    prefill = case.prompt / run["follow_up_seconds"] if case.depth else run["prefill_tok_s"]
    figures = {"decode": run["decode_tok_s"], "prefill": prefill}
    if run["backend"] == "numba":
        work = multiply_adds(Manifest.read(model).spec, case.depth, case.prompt)
        reading = (
            run["follow_up_bytes_read" if case.depth else "prefill_bytes_read"] / run["disk_bytes_s"] / case.prompt
        )
        figures["prefill limit"] = 1 / max(work[0] / peaks[0] + work[1] / peaks[1], reading)
        figures["decode limit"] = run["limit_tok_s"]
        figures |= {"disk": run["disk_bytes_s"] / 1e9, "memory": run["memory_bytes_s"] / 1e9}
    return figures


def measure_peer(case: Case, binaries: Path, gguf: Path, threads: int, flash: list[str]) -> Figures:
    """The better speed among the settings of flash attention. `flash` is narrowed to those that won."""
    command = [binaries / "llama-bench", "-m", gguf, "-t", threads, "-fa", ",".join(flash), "-r", 1, "-o", "json"]
    command += ["--repack", 0] if case.memory else []  # repacking would copy the whole file into memory
    # Like ours, it decodes with the prompt in its context; but where the disk sets the pace, that only costs minutes.
    depths = [case.depth] if case.depth or case.memory else [0, case.prompt]
    runs = json.loads(output_of(*command, "-p", case.prompt, "-n", case.new, "-d", ",".join(map(str, depths))))
    decodes = [run for run in runs if run["n_gen"] and run["n_depth"] == depths[-1]]
    prefills = [run for run in runs if run["n_prompt"] and run["n_depth"] == depths[0]]
    best = {
        work: max(each, key=lambda run: run["avg_ts"]) for work, each in zip(WORKS, (decodes, prefills), strict=True)
    }
    flash[:] = sorted({"on" if run["flash_attn"] else "off" for run in best.values()})
    return {work: run["avg_ts"] for work, run in best.items()}


def with_bytes_read(measure: Callable[..., Figures], *args: Any) -> Figures:
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock
    figures = measure(*args)
    return figures | {"read": (resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock - before) * 512 / 1e9}


def spread(values: list[float]) -> str:
    digits = 0 if max(values, default=0) >= 100 else 1 if max(values, default=0) >= 10 else 2
    return (
        "{:.{n}f} ({:.{n}f}-{:.{n}f})".format(statistics.median(values), min(values), max(values), n=digits)
        if values
        else ""
    )


def run_case(
    case: Case, binaries: Path, work: Path, threads: int, rounds: int, peaks: tuple[float, float]
) -> list[str]:
    gguf, models = prepare(case.model, binaries, work)
    runs: dict[tuple[str, str], list[float]] = defaultdict(list)
    flash = ["off", "on"]
    with leaving(case.memory):
        for number in range(rounds):  # in turns, so that a slow spell of the machine falls on all of them
            turn = {"peer": with_bytes_read(measure_peer, case, binaries, gguf, threads, flash)}
            drop_from_page_cache(gguf)
            for name, model in models.items():
                if name == "ours" or not case.depth or (name == "default" and not number):  # these take minutes
                    turn[name] = with_bytes_read(measure_ours, case, model, threads, peaks)
            print(time.strftime("%X"), case.title, json.dumps(turn), file=sys.stderr, flush=True)
            for name, figures in turn.items():
                for key, value in figures.items():
                    runs[name, key].append(value)

    rows, median = [], {key: statistics.median(values) for key, values in runs.items()}
    for kind, target in zip(WORKS, case.targets, strict=True):
        ratio, limit = median["ours", kind] / median["peer", kind], median["ours", f"{kind} limit"]
        met = ratio >= target or (case.memory and median["ours", kind] >= 0.85 * limit)
        cells = [f"{case.title}, {kind}", spread(runs["peer", kind]), spread(runs["ours", kind]), f"**{ratio:.2f}**"]
        cells += [
            f"{target:g}, {'met' if met else 'missed'}",
            f"{limit:,.{limit < 100:d}f}, {median['ours', kind] / limit:.0%}",
        ]
        rows.append(f"| {' | '.join([*cells, spread(runs['default', kind]), spread(runs['onnx', kind])])} |")
    speeds = f"disk {spread(runs['ours', 'disk'])} GB/s, memory {spread(runs['ours', 'memory'])} GB/s"
    read = f"{min(runs['peer', 'read']):.1f} GB by llama.cpp and {median['ours', 'read']:.1f} GB by us"
    print(f"{case.title}: {speeds}; flash attention {' and '.join(flash)}; read in a round, {read}", flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path, help="the folder of llama-bench and llama-quantize, in their build tree")
    parser.add_argument("work", type=Path, help="a folder for the models, which are kept: 70 GB, or 12 without XS")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, help="default: 7 for granite, 3 for the others")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    peaks = peak_speed(True, args.threads), peak_speed(False, args.threads)
    print(f"{args.threads} threads; G multiply-adds/s: {peaks[0] / 1e9:.0f} of bytes, {peaks[1] / 1e9:.0f} of float32")
    rows = [
        row
        for name in args.only
        for row in run_case(
            CASES[name], args.binaries, args.work, args.threads, args.rounds or CASES[name].rounds, peaks
        )
    ]
    print("\nTokens/s: median (range) of the rounds\n")
    print("| Work | llama.cpp | laguna-lab | Ratio | Target | Limit, and our share | Default precision | ONNX CPU |")
    print("|---" * 8 + "|", *rows, sep="\n", flush=True)

    if "granite" in args.only:
        exact = converted(checkpoint_of("granite"), args.work / "granite-f32", "f32", "f32")
        for model in prepare("granite", args.binaries, args.work)[1].values():
            result = output_of(*OURS, "eval", model, PROSE, "--reference", exact, "--max-windows", 4, "--json")
            print(f"KL of {model.name}: {json.loads(result)['kl']:.3f}")


if __name__ == "__main__":
    main()
