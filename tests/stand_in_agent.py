"""Stands in for every coding agent: it asks the server that it was set up for, and prints what it saw as JSON.

Its last argument is its exit status, or "wait": then it asks again after each Ctrl-C.
"""

import json
import os
import signal
import sys
import time
import urllib.request


def ask(*_):
    body = {"messages": [{"role": "user", "content": "Hello there. " * 40}], "max_tokens": 2}
    headers = {"Authorization": f"Bearer {os.environ['ANTHROPIC_AUTH_TOKEN']}"}
    url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as response:
        seen = {"usage": json.load(response)["usage"], "arguments": sys.argv[1:], "variables": dict(os.environ)}
    print(json.dumps(seen | {"pid": os.getpid()}), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, ask)
    ask()
    while sys.argv[-1] == "wait":
        time.sleep(0.05)
    sys.exit(int(sys.argv[-1]))
