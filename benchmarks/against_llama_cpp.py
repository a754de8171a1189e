"""laguna-lab, llama.cpp and ik_llama.cpp on the same GGUF files. Linux only; needs 22 GB of free RAM.

python benchmarks/against_llama_cpp.py LLAMA_CPP_BIN WORK_FOLDER --ik IK_LLAMA_CPP_BIN

Both peers must be built for the host. docs/performance.md gives the method.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from limits import multiply_adds, peak_speed
from peer import gguf_of, output_of
from synthetic import drop_from_page_cache, write_gguf

import laguna_lab
from laguna_lab.api import machine
from laguna_lab.kernels.jit import default_threads
from laguna_lab.lab.intervals import confidence_interval
from laguna_lab.system.memory import mapped_zeros
from laguna_lab.weights.container.folder_lock import ContainerExists
from laguna_lab.weights.container.manifest import Manifest

OURS = sys.executable, "-c", "from laguna_lab.apps.cli import main; main()"
WORKS = "decode", "prefill"
Figures = dict[str, float]
FLAGS = {
    "llama.cpp": ["-fa on", "-fa off"],
    "ik_llama.cpp": ["-rtr 1", "-rtr 1 -fa 0", "-rtr 1 -thp 1 -mqkv 1 -muge 1", "-rtr 0"],
}
IN_LITTLE_MEMORY = {"llama.cpp": "--repack 0 -fa on", "ik_llama.cpp": "-rtr 0"}  # repacking would copy the whole file


@dataclass(frozen=True)
class Case:
    """A file, and the work to time on it."""

    title: str
    model: str
    prompt: int
    new: int
    rounds: int
    kind: str = "Q4_0"  # of every matrix of a synthetic file
    layers: int | None = None
    depth: int = 0  # tokens that come before the prompt
    memory: int | None = None  # all that an engine may have, page cache included


CASES = {
    "granite": Case("Granite", "granite", 512, 128, rounds=7),
    "deep": Case("Granite at a depth of 4,096", "granite", 512, 64, rounds=3, depth=4096),
    "xs": Case("XS in RAM", "laguna-xs", 256, 32, rounds=4),
    **{
        kind.lower(): Case(f"Eight layers of XS, {kind}", "laguna-xs", 256, 48, rounds=6, kind=kind, layers=8)
        for kind in ("Q3_K", "IQ2_XS", "IQ3_XXS")
    },
    "xs-6gib": Case("XS in 6 GiB", "laguna-xs", 256, 32, rounds=3, memory=6 << 30),
    "qwen3.6-8gb": Case("Qwen3.6 in 8 GB", "qwen3.6", 256, 32, rounds=3, memory=8 * 10**9),
}


class Peer:
    """A build of llama-bench, with the flags that suit it best for decode, and those for prefill."""

    def __init__(self, name: str, binaries: Path, case: Case, gguf: Path, threads: int) -> None:
        self.name, self._case = name, case
        self._command = [str(binaries / "llama-bench"), "-m", str(gguf), *f"-t {threads} -r 1 -o json".split()]
        choices = [IN_LITTLE_MEMORY[name]] if case.memory else FLAGS[name]
        trials: dict[str, Figures] = {}  # these do not count: the best of several is better than it should be
        for flags in choices if len(choices) > 1 else ():
            with suppress(subprocess.CalledProcessError):  # not every flag suits every model
                trials[flags] = self._run(flags, WORKS)
        print(name, "trials:", json.dumps(trials), file=sys.stderr, flush=True)
        self.flags = {work: max(trials, key=lambda f: trials[f][work], default=choices[0]) for work in WORKS}

    def measure(self) -> Figures:
        if self.flags["decode"] == self.flags["prefill"]:
            return self._run(self.flags["decode"], WORKS)
        return {work: self._run(self.flags[work], (work,))[work] for work in WORKS}

    def _run(self, flags: str, works: tuple[str, ...]) -> Figures:
        """Like ours, it decodes with the prompt in its context, unless the disk sets the pace."""
        case, figures = self._case, {"prefill": math.nan}
        context = 0 if case.memory else case.depth or case.prompt
        if self.name == "llama.cpp":
            by_work = {
                "prefill": f"-n 0 -p {case.prompt} -d {case.depth}",
                "decode": f"-p 0 -n {case.new} -d {context}",
            }
            commands = [by_work[work] for work in works]
        else:  # it cannot start a prompt at a depth
            prompt = case.prompt if "prefill" in works and not case.depth else 0
            commands = [f"-p {prompt} -n 0" + f" -gp {context},{case.new}" * ("decode" in works)] * bool(
                prompt or "decode" in works
            )
        for tests in commands:
            command = [*self._command, *tests.split(), *flags.split()]
            printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            for run in json.loads(printed[printed.index("[\n") :]):
                figures["decode" if run["n_gen"] else "prefill"] = (
                    (run["n_gen"] or run["n_prompt"]) / run["avg_ns"] * 1e9
                )
        return figures


def prepare(case: Case, binaries: Path, work: Path) -> Path:
    """The GGUF file. Our container lies beside it, under the same name. Both are kept."""
    if case.model == "granite":
        gguf = gguf_of(binaries, work, case.model, case.kind)
    else:
        gguf = work / f"{case.model}{f'-{case.layers}' if case.layers else ''}-{case.kind.lower()}.gguf"
        gguf = gguf if gguf.exists() else write_gguf(gguf, case.model, case.layers, case.kind)
    with suppress(ContainerExists):
        laguna_lab.convert(gguf, gguf.with_suffix(""))
    return gguf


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
    work = multiply_adds(Manifest.read(model).spec, case.depth, case.prompt)
    reading = run["follow_up_bytes_read" if case.depth else "prefill_bytes_read"] / run["disk_bytes_s"] / case.prompt
    return {
        "decode": run["decode_tok_s"],
        "prefill": case.prompt / run["follow_up_seconds"] if case.depth else run["prefill_tok_s"],
        "decode limit": run["limit_tok_s"],
        "prefill limit": 1 / max(work[0] / peaks[0] + work[1] / peaks[1], reading),
        "disk": run["disk_bytes_s"] / 1e9,
        "memory": run["memory_bytes_s"] / 1e9,
    }


def peer_cells(ours: list[float], theirs: list[float]) -> list[str]:
    """A peer's median speed, and our ratio to it, which is bold if its whole interval is a gain."""
    if not np.isfinite(theirs).all():
        return ["", ""]
    ratio, low, high = np.exp(confidence_interval(np.log(ours) - np.log(theirs)))
    bold = "**" if low > 1 else ""
    return [f"{statistics.median(theirs):.3g}", f"{bold}{ratio:.2f}{bold} ({low:.2f}-{high:.2f})"]


def run_case(case: Case, gguf: Path, peers: list[Peer], threads: int, rounds: int) -> None:
    runs: dict[tuple[str, str], list[float]] = defaultdict(list)
    peaks = peak_speed(True, threads), peak_speed(False, threads)
    with leaving(case.memory):
        for _ in range(rounds):  # in turns, so that a slow spell of the machine falls on all of them
            turn = {peer.name: peer.measure() for peer in peers}
            drop_from_page_cache(gguf)
            turn["ours"] = measure_ours(case, gguf.with_suffix(""), threads, peaks)
            print(time.strftime("%X"), case.title, json.dumps(turn), file=sys.stderr, flush=True)
            for name, figures in turn.items():
                for key, value in figures.items():
                    runs[name, key].append(value)

    median = {key: statistics.median(values) for key, values in runs.items()}
    for work in WORKS:
        ours, limit = median["ours", work], median["ours", f"{work} limit"]
        cells = [f"{case.title}, {work}", f"{ours:.3g}", f"{ours / limit:.0%}"]
        for peer in peers:
            cells += peer_cells(runs["ours", work], runs[peer.name, work])
        print(f"| {' | '.join(cells)} |")
    flags = "; ".join(f"{peer.name} {peer.flags}" for peer in peers)
    print(f"Disk {median['ours', 'disk']:.1f} GB/s, memory {median['ours', 'memory']:.0f} GB/s; {flags}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path, help="the folder of llama-bench and llama-quantize, in their build tree")
    parser.add_argument("work", type=Path, help="a folder for the models, which are kept: 55 GB, or 5 for Granite")
    parser.add_argument("--ik", type=Path, help="the folder of ik_llama.cpp's llama-bench")
    parser.add_argument("--only-ik", action="store_true", help="leave out llama.cpp, which takes most of the time")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=CASES,
        default=[name for name in CASES if name != "qwen3.6-8gb"],
        help="Default: all but qwen3.6-8gb, which needs 40 GB more",
    )
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, help="at least 2. Default: from 3 to 7, by their length")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    print(f"{machine()}; {args.threads} threads")
    builds = {"llama.cpp": None if args.only_ik else args.binaries, "ik_llama.cpp": args.ik}
    print("| Tokens/s | laguna-lab | Of the limit |", *(f"{name} | Ratio |" for name in builds if builds[name]))
    for case in (CASES[name] for name in args.only):
        gguf = prepare(case, args.binaries, args.work)
        peers = [Peer(name, folder, case, gguf, args.threads) for name, folder in builds.items() if folder]
        run_case(case, gguf, peers, args.threads, args.rounds or case.rounds)


if __name__ == "__main__":
    main()
