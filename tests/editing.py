"""Changes to stored files: damage, edits with checksums that agree, and the form that earlier releases wrote."""

import json
import os

from laguna_lab.weights.container.checksums import hash_file
from laguna_lab.weights.container.manifest import Manifest, block_starts, data_bytes, with_checksum
from .tiny import write_json


def flip(path, position, bit=0):
    with path.open("r+b") as file:
        file.seek(position, os.SEEK_SET if position >= 0 else os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1 << bit]))
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))  # a file system's clock may be coarser than a test


def write_manifest(path, fields):
    """Model files are untrusted: whoever writes a wrong manifest can give it a right checksum."""
    write_json(path, with_checksum(fields))


def edit_layers(folder, layers, path, value):
    """Set a field of these layers' specs, such as "moe.scale"."""
    manifest = json.loads((folder / "manifest.json").read_text())
    *parents, field = path.split(".")
    for number in layers:
        table = manifest["spec"]["layers"][number]
        for parent in parents:
            table = table[parent]
        table[field] = value
    write_manifest(folder / "manifest.json", manifest)


def rehash(folder):
    """Make a container's manifest agree with its files as they are."""
    fields, entries = json.loads((folder / "manifest.json").read_text()), Manifest.read(folder).entries()
    for name in fields["files"]:
        path, tensors = folder / name, entries.get(name)
        starts = block_starts(tensors, path.stat().st_size - data_bytes(tensors)) if tensors else ()
        fields["files"][name] = hash_file(path, starts)
    write_manifest(folder / "manifest.json", fields)


def as_version_2(folder):
    """The manifest that 466a682 wrote for the same weights."""
    fields = json.loads((folder / "manifest.json").read_text())
    for entry in fields["files"].values():
        entry.pop("xxh3", None)
    write_manifest(folder / "manifest.json", fields | {"version": 2})
    return folder
