"""Decode in the app with its live view over decode without.

python benchmarks/app_overhead.py [--model granite] [--rounds 30]    # 10 rounds take about a minute
python benchmarks/app_overhead.py --browser --threads 1

Answers take turns with the view on and off. Off, nothing polls, as in a hidden tab, so the server builds no frames. The
chat streams in both. By default this script sends the page's requests itself, which sets the browser's own time aside.
With `--browser`, headless Chromium draws the page on the same machine, so leave it a core.
"""

import argparse
import json
import re
import shutil
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
from playwright.sync_api import expect, sync_playwright
from ratios import order, ratio
from serving import LOAD_SECONDS, app, poll

QUESTION = "Write a long story about a lighthouse."
POLL_SECONDS = 0.25  # as in static/status.js
# The server takes a second to notice that nobody polls. Both sides pause, since a machine that has idled starts slower.
PAUSE_SECONDS = 1.1

# Answers once, with the view or without. Returns the line of figures under the answer, and the frames that arrived.
Answer = Callable[[bool], tuple[str, int]]


@contextmanager
def without_browser(port: int, tokens: int) -> Iterator[Answer]:
    conversation = json.dumps({"id": "1", "system": "", "exchanges": [{"question": QUESTION}]})
    body = json.dumps({"conversation": conversation, "settings": {"max_tokens": str(tokens), "seed": "0"}}).encode()
    address = f"http://127.0.0.1:{port}/chat/answers/1"
    request = urllib.request.Request(address, body, {"Content-Type": "application/json"})

    def watch(done: threading.Event, seen: object) -> int:
        frames = 0
        while not done.wait(POLL_SECONDS):
            news = poll(port, seen)
            seen, frames = news["status"]["number"], frames + ("frame" in news)
        return frames

    def answer(watching: bool) -> tuple[str, int]:
        done = threading.Event()
        time.sleep(PAUSE_SECONDS)
        with ThreadPoolExecutor(1) as pool:
            frames = pool.submit(watch, done, poll(port)["status"]["number"]) if watching else None
            try:
                with urllib.request.urlopen(request) as response:
                    last = json.loads(response.readlines()[-1])
            finally:
                done.set()
        if last["end"]["error"]:
            sys.exit(last["end"]["error"])
        return last["texts"]["note"], frames.result() if frames else 0

    yield answer


@contextmanager
def with_browser(port: int, tokens: int) -> Iterator[Answer]:
    def answer(watching: bool) -> tuple[str, int]:
        page.evaluate("on => Object.defineProperty(document, 'hidden', {value: !on, configurable: true})", watching)
        page.get_by_role("button", name="New chat").click()
        page.wait_for_timeout(1000 * (POLL_SECONDS + PAUSE_SECONDS))
        page.locator("#box textarea").fill(QUESTION)
        page.evaluate("window.drawn = 0")
        page.keyboard.press("Enter")
        note = "document.querySelector('#chat .note')?.textContent"
        page.wait_for_function(f"{note}?.includes('context')", polling=250, timeout=1000 * LOAD_SECONDS)
        return page.evaluate(note), page.evaluate("window.drawn")

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(f"http://127.0.0.1:{port}")
        slots = page.get_by_label("number input for Cache size")
        expect(slots).to_have_value(re.compile(r"\d\d"), timeout=60_000)  # the controls have the model's values
        page.get_by_text("System prompt, thinking and sampling").click()
        page.get_by_label("Most new tokens").fill(str(tokens))
        page.get_by_label("Seed").fill("0")
        page.evaluate("addEventListener('laguna-frame', () => window.drawn++)")
        yield answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="granite")
    parser.add_argument("--browser", action="store_true")
    parser.add_argument("--threads")
    parser.add_argument("--rounds", type=int, default=30, choices=range(2, 1001), metavar="N")
    parser.add_argument("--tokens", type=int, default=96)
    args = parser.parse_args()
    flags = ["--model", args.model, *(["--threads", args.threads] if args.threads else [])]
    speeds, frames = np.zeros((args.rounds, 2)), np.zeros((args.rounds, 2))  # [round, without the view or with it]
    client = with_browser if args.browser else without_browser
    with app("--no-profile", *flags) as (port, _), client(port, args.tokens) as answer:
        answer(True)  # every answer has the same seed, so this caches all the experts that they need
        for number in range(args.rounds):
            for watching in order(number):
                note, frames[number, watching] = answer(bool(watching))
                speeds[number, watching] = float(re.findall(r"([\d.,]+) tokens/s", note)[0].replace(",", ""))
    if not frames[:, 1].all():
        sys.exit("The view got no frame during an answer. Give more --tokens.")
    off, on = speeds.T
    print(f"{args.model}: {off.mean():.1f} tokens/s without the view, {on.mean():.1f} with it: {ratio(on, off)}")
    print(f"The view got {frames[:, 1].mean():.1f} frames in each answer.")


if __name__ == "__main__":
    main()
