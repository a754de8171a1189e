"""What the app's live view costs decode, and how fast a browser draws it at 48 x 256.

python benchmarks/app_overhead.py WORK_FOLDER [--model granite] [--threads 1]
python benchmarks/app_overhead.py WORK_FOLDER --model wide --slots 4000    # writes 1.7 GB

Chromium runs on the same machine, so leave it a core. Answers take turns with the view on and off, in one page. Off,
the page stops polling, as in a hidden tab, so the server builds no frames. The chat streams in both.
"""

import argparse
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Page, expect, sync_playwright

from laguna_lab.system.text_files import read_json
from laguna_lab.weights.checkpoints.families import spec_from_config
from laguna_lab.weights.container.precision import Choice
from laguna_lab.weights.container.synth import synthesize

ROOT = Path(__file__).parents[1]
NANO = ROOT / "data" / "nano"
DRAW = """() => Array.from({length: 50}, () => {
  const began = performance.now();
  window.dispatchEvent(new Event("laguna-frame"));
  document.querySelector("#live .map").getContext("2d").getImageData(0, 0, 1, 1); // waits for the drawing
  return performance.now() - began;
})"""


def wide_model(folder: Path) -> Path:
    """48 layers of 256 small experts with random weights, and nano's tokenizer."""
    if not folder.exists():
        config = read_json(NANO / "config.json")
        per_layer = {
            key: value[:1] + value[1:2] * 48
            for key, value in config.items()
            if "layer" in key and isinstance(value, list)
        }
        config |= {**per_layer, "num_hidden_layers": 49, "num_experts": 256, "num_experts_per_tok": 10}
        config |= {
            "hidden_size": 2048,
            "head_dim": 128,
            "moe_intermediate_size": 32,
        }  # synth needs room for its routing
        synthesize(spec_from_config(config), "48 x 256", [folder], Choice(), 0)
        for name in ("tokenizer.json", "chat_template.jinja"):
            shutil.copy(NANO / name, folder)
    return folder


@contextmanager
def opened(model: str, slots: int, threads: int, tokens: int) -> Iterator[Page]:
    flags = ["--model", model, "--expert-slots", str(slots), "--threads", str(threads), "--no-profile"]
    command, environment = [sys.executable, str(ROOT / "app.py"), *flags], {**os.environ, "BROWSER": "true"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            with sync_playwright() as playwright:
                page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
                page.goto(re.findall(r"http\S+", server.stdout.readline() if server.stdout else "")[0])
                expect(page.get_by_label("number input for Cache size")).to_have_value(str(slots), timeout=300_000)
                page.get_by_text("System prompt, thinking and sampling").click()
                page.get_by_label("Most new tokens").fill(str(tokens))
                page.evaluate("window.drawn = 0; addEventListener('laguna-frame', () => window.drawn++)")
                yield page
        finally:
            server.terminate()


def answer(page: Page, watching: bool) -> tuple[float, float]:
    """Tokens/s by the clock, which counts the work between tokens too; and the frames drawn in a second."""
    page.evaluate("off => Object.defineProperty(document, 'hidden', {value: off, configurable: true})", not watching)
    page.get_by_role("button", name="New chat").click()
    page.wait_for_timeout(300 if watching else 1200)  # the server takes a second to notice
    page.locator("#box textarea").fill("Write a long story about a lighthouse.")
    page.keyboard.press("Enter")
    drawn, began = page.evaluate("[window.drawn, performance.now()]")
    note = "document.querySelector('#chat .note')?.textContent"
    page.wait_for_function(f"{note}?.includes('context')", polling=250, timeout=300_000)
    frames, ended = page.evaluate("[window.drawn, performance.now()]")
    return float(re.findall(r"([\d.]+) tokens/s", page.evaluate(note))[0]), 1000 * (frames - drawn) / (ended - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="granite", help="or `wide`, for the synthetic 48 x 256")
    for name, default in (("--slots", 768), ("--threads", 1), ("--rounds", 8), ("--tokens", 64)):
        parser.add_argument(name, type=int, default=default)
    given = parser.parse_args()
    model = str(wide_model(given.work / "wide")) if given.model == "wide" else given.model
    with opened(model, given.slots, given.threads, given.tokens) as page:
        answer(page, True)  # warms the cache
        runs = [{on: answer(page, on) for on in (n % 2 == 0, n % 2 == 1)} for n in range(given.rounds)]
        milliseconds = statistics.median(page.evaluate(DRAW))
    logs = [math.log(run[True][0] / run[False][0]) for run in runs]
    on, off = (statistics.geometric_mean(run[watching][0] for run in runs) for watching in (True, False))
    error = statistics.stdev(logs) / math.sqrt(len(logs))
    print(f"{given.model}: {on:.1f} tokens/s with the view, {off:.1f} without")
    print(f"ratio {on / off:.3f}, standard error {error:.3f}, over {given.rounds} rounds")
    print(f"{statistics.mean(run[True][1] for run in runs):.1f} frames a second, drawn in {milliseconds:.1f} ms each")


if __name__ == "__main__":
    main()
