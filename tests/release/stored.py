"""Unpacks what the release stored, as if it had been stored in the test's own folder, and on this CPU.

Some files name a folder or a CPU, and a hash covers that name. The functions here make those hashes as 41dbc83 and
466a682 did. They describe the formats of those releases, so they never change along with laguna_lab.
"""

import hashlib
import json
import os
import re
import zipfile
from pathlib import Path

from . import RELEASE

PLACEHOLDER = "/stored"  # stands in the archives for the folder that they are unpacked into
HUB_ID = "owner/tiny"
LONG_AGO = 1_700_000_000 * 10**9  # the modification time of every unpacked file, in nanoseconds
KERNEL_FORMS = "vnni", "avx2", "sdot", "portable"
PROMPT = [(7 * n * n + 3 * n) % 251 for n in range(400)]  # long enough to wrap a sliding layer's ring


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def unpack(name, root, release=RELEASE):
    with zipfile.ZipFile(release / name) as archive:
        archive.extractall(root)
    relocate(root, PLACEHOLDER, str(root.resolve()))
    set_back(root)
    return root


def set_back(root):
    for path in root.rglob("*"):
        os.utime(path, ns=(LONG_AGO, LONG_AGO))


def is_untouched(path):
    return path.stat().st_mtime_ns == LONG_AGO


def relocate(root, old, new):
    """Replace a folder's name in every manifest and journal under `root`."""
    for path in root.rglob("*.recipe"):  # it holds paths as this system prints them
        recipe = path.read_text("ascii")
        recipe = re.sub(rf"PosixPath\('{re.escape(old)}(.*?)'\)", lambda m: ascii(Path(new + m[1])), recipe)
        path.write_text(recipe, "ascii")
    for name in ("manifest.json", "export.json", ".exporting", ".converting"):
        for path in root.rglob(name):
            text = path.read_text("utf-8")
            fields = json.loads(re.sub(f'"{re.escape(old)}(.*?)"', lambda m: json.dumps(str(Path(new + m[1]))), text))
            if name == "manifest.json":
                del fields["sha256"]
                fields["sha256"] = sha256(json.dumps(fields, sort_keys=True).encode())
            if name == ".converting":  # its key is the hash of a text that holds the folder, and is kept beside it
                fields["key"] = sha256(path.parent.with_suffix(".recipe").read_bytes())
                path.write_text(json.dumps(fields), "utf-8")
            else:
                path.write_text(json.dumps(fields, indent=1) + "\n", "utf-8")


def converted_name(checkpoint):
    """The name in the models folder of a checkpoint folder's container."""
    files = [path for path in sorted(checkpoint.iterdir()) if path.suffix in (".json", ".jinja", ".safetensors")]
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return f"{checkpoint.name}-{sha256(ascii((checkpoint.resolve(), stamps)).encode())[:12]}"


def read_prefix(path):
    """A saved prefix's header, its tokens' bytes, and those of its keys and values. See docs/reuse.md."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    end = start + 4 * header["length"]
    return header, data[start:end], data[end:]


def write_prefix(folder, header, tokens, state, form):
    """The same prefix, as that form of the kernels would have saved it."""
    owner = header["owner"] | {"isa": form}
    text = json.dumps(header | {"owner": owner}).encode()
    data = len(text).to_bytes(8, "little") + text + tokens + state
    path = folder / f"{sha256(json.dumps(owner, sort_keys=True).encode())[:16]}-{sha256(data)}.prefix"
    path.write_bytes(data)
    return path
