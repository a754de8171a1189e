"""A real coding agent, aider, edits a file through the server, with the settings that docs/server.md gives.

python benchmarks/agent.py PATH_TO_AIDER
"""

import json
import os
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from serving import server

FLAGS = "--no-analytics --no-check-update --no-show-release-notes --no-show-model-warnings --no-git --yes-always"
# With this, aider does not look the model up on the web.
METADATA = {"openai/laguna": {"max_input_tokens": 8192, "litellm_provider": "openai", "mode": "chat"}}


def main() -> None:
    with tempfile.TemporaryDirectory() as work, server("granite", "--max-tokens", "300") as (port, _):
        (file := Path(work, "greet.py")).write_text('def greet():\n    print("hello")\n')
        Path(work, ".aider.model.metadata.json").write_text(json.dumps(METADATA))
        settings = {"OPENAI_API_BASE": f"http://127.0.0.1:{port}/v1", "OPENAI_API_KEY": "none"}
        settings |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HOME": work, "PATH": os.environ["PATH"]}
        task = ["--model", "openai/laguna", "--message", "Print goodbye in place of hello.", file.name]
        subprocess.run([sys.argv[1], *FLAGS.split(), *task], cwd=work, env=settings, check=True, timeout=600)
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/profile") as response:
            profile = json.load(response)
        print(f"{profile['prefill_tokens']} read, {profile['decode_tokens']} written. The file:\n{file.read_text()}")
        assert profile["decode_tokens"] > 0


if __name__ == "__main__":
    main()
