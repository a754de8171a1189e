"""A conversion trusts no source: not a download cache, and not that a file stays the same."""

import hashlib
import os
import shutil

import pytest

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.weights.container.output import Output
from . import gguf_files, tiny
from .stand_in_hub import REVISION
from .test_convert import weights_of
from .test_hub import NAME, SHARDS, hub  # noqa: F401


@pytest.fixture
def snapshot(hub, tmp_path):  # noqa: F811
    """The model in Hugging Face's cache, where each file is a link to a blob that is named after its hash."""
    root = tmp_path / "cache" / "models--owner--tiny"
    for folder in ("blobs", "refs", f"snapshots/{REVISION}"):
        (root / folder).mkdir(parents=True)
    (root / "refs" / "main").write_text(REVISION)
    for path in hub.source.iterdir():
        data = path.read_bytes()
        digest = hashlib.sha256(data) if path.name in SHARDS else hashlib.sha1(b"blob %d\0" % len(data) + data)
        (root / "blobs" / digest.hexdigest()).write_bytes(data)
        (root / "snapshots" / REVISION / path.name).symlink_to(f"../../blobs/{digest.hexdigest()}")
    return root / "snapshots" / REVISION


def zero_the_last_quarter(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) * 3 // 4].ljust(len(data), b"\0"))


def change_the_rope_base(folder):
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("500000", "400000"))


def test_damage_in_the_download_cache_is_fetched_again(hub, snapshot, tmp_path, container, caplog):  # noqa: F811
    zero_the_last_quarter(snapshot / SHARDS[1])
    (snapshot / SHARDS[3]).write_bytes(bytes((snapshot / SHARDS[3]).stat().st_size))  # its header too
    change_the_rope_base(snapshot)
    before = weights_of(snapshot)
    folder = laguna_lab.convert(NAME, tmp_path / "out")
    assert weights_of(folder) == weights_of(container())
    assert (folder / "config.json").read_bytes() == (hub.source / "config.json").read_bytes()
    assert (hub.downloads, weights_of(snapshot)) == ([(SHARDS[1], 0), (SHARDS[3], 0)], before)
    assert f"{snapshot / SHARDS[1]} is damaged" in caplog.text


@pytest.mark.parametrize("by", ["name", "path"])
def test_offline_a_damaged_download_cache_is_refused(hub, snapshot, tmp_path, container, by):  # noqa: F811
    hub.unreachable, source = {"owner"}, NAME if by == "name" else snapshot
    assert weights_of(laguna_lab.convert(source, tmp_path / "sound")) == weights_of(container())
    change_the_rope_base(snapshot)
    if by == "name":
        with pytest.raises(LagunaError, match="config.json is damaged"):
            laguna_lab.convert(source, tmp_path / "edited")
        shutil.copyfile(hub.source / "config.json", snapshot / "config.json")
    else:  # whoever names the folder may have edited it
        assert "400000" in (laguna_lab.convert(source, tmp_path / "edited") / "manifest.json").read_text()
    zero_the_last_quarter(snapshot / SHARDS[1])
    with pytest.raises(LagunaError, match=f"{SHARDS[1]} is damaged.*download it again"):
        laguna_lab.convert(source, tmp_path / "out")
    assert not (tmp_path / "out" / "manifest.json").exists()


def test_a_damaged_blob_of_ollamas_is_refused(tmp_path):
    gguf_files.write_gguf(path := tmp_path / "model.gguf", tiny.CONFIGS["granite"])
    (tmp_path / "blobs").mkdir()
    blob = path.rename(tmp_path / "blobs" / f"sha256-{hashlib.sha256(path.read_bytes()).hexdigest()}")
    assert laguna_lab.convert(blob, tmp_path / "sound").is_dir()
    zero_the_last_quarter(blob)
    with pytest.raises(LagunaError, match=f"{blob.name} is damaged"):
        laguna_lab.convert(blob, tmp_path / "out")


def after_the_first_write(monkeypatch, action):
    write, actions = Output.write, [action]

    def write_and_act(*arguments):
        write(*arguments)
        while actions:
            actions.pop()()

    monkeypatch.setattr(Output, "write", write_and_act)


@pytest.mark.parametrize("how", ["renamed", "in place, keeping its time", "cut short", "only the config"])
def test_a_source_that_changes_meanwhile_is_an_error(tmp_path, monkeypatch, how):
    config = tiny.CONFIGS["laguna-s"]
    source = tiny.write_checkpoint(tmp_path / "source", config)
    other = tiny.write_checkpoint(tmp_path / "other", config, {k: -v for k, v in tiny.random_tensors(config).items()})
    path, new = source / "model.safetensors", other / "model.safetensors"
    expected = weights_of(laguna_lab.convert(other, tmp_path / "expected"))

    def change():
        if how == "renamed":
            new.replace(path)
        elif how == "cut short":
            os.truncate(path, 9000)
        elif how == "only the config":
            change_the_rope_base(source)
        else:
            status = path.stat()
            path.write_bytes(new.read_bytes())
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    after_the_first_write(monkeypatch, change)
    with pytest.raises(LagunaError, match=r"(model.safetensors|config.json) changed during the conversion"):
        laguna_lab.convert(source, tmp_path / "out")
    if how in ("renamed", "in place, keeping its time"):  # nothing of the first model is left to go on from
        assert weights_of(laguna_lab.convert(source, tmp_path / "out")) == expected


def test_a_cached_shard_that_changes_after_its_check_is_an_error(snapshot, tmp_path, monkeypatch, container):
    after_the_first_write(monkeypatch, lambda: [zero_the_last_quarter(snapshot / name) for name in SHARDS])
    with pytest.raises(LagunaError, match="changed during the conversion"):
        laguna_lab.convert(NAME, tmp_path / "out")
    assert weights_of(laguna_lab.convert(NAME, tmp_path / "out")) == weights_of(container())
