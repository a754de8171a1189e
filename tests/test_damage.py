"""Damage to a stored file gives an error that names it, or changes nothing."""

import json
import random
import shutil
from pathlib import Path

import pytest

import laguna_export
import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.kernels import code_cache
from laguna_lab.model.needs import decoder_kernels
from laguna_lab.weights.container import checksums
from laguna_lab.weights.container.checksums import FileHasher
from . import exports, tiny
from .editing import as_version_2, flip
from .marks import thorough
from .test_load import python
from .test_precompile import lacking  # noqa: F401
from .tiny import forced_logits

FILE = "experts-002.safetensors"
CHAT = [{"role": "user", "content": "Hello, wörld"}]


def answer(folder, **options):
    """It depends on the weights, the tokenizer, the template and the generation defaults."""
    with laguna_lab.load(folder, profile=False, **options) as model:
        model.cache.read_all_if_they_fit()
        return model.logits(tiny.PROMPT[:60]).tobytes(), list(model.chat(CHAT, max_tokens=3))


def damage(data, chance):
    """One bit, anywhere or in the header; a block of zeros, as an interrupted copy leaves; or the end cut off."""
    data, kind = bytearray(data), chance.choice(["bit", "bit", "bit", "header", "zeros", "cut"])
    at = chance.randrange(min(len(data), 200) if kind == "header" else len(data))
    if kind == "zeros":
        data[at : at + 4096] = bytes(len(data[at : at + 4096]))
    elif kind == "cut":
        del data[at:]
    else:
        data[at] ^= 1 << chance.randrange(8)
    return data


def refusals(folder, files, chance, rounds):
    """Damages each file in turn. Returns the share of loads that were refused; the others gave the right answer."""
    expected, refused = answer(folder), []
    for path in files * rounds:
        sound = path.read_bytes()
        path.write_bytes(damage(sound, chance))
        try:
            assert answer(folder, direct_io=chance.random() < 0.5) == expected, path
        except LagunaError as error:
            refused.append((path.name, str(error)))
        path.write_bytes(sound)
    assert [(name, message) for name, message in refused if name not in message] == []
    assert answer(folder) == expected
    return len(refused) / (rounds * len(files))


@pytest.mark.parametrize("seed", [0, *thorough(range(1, 6))])
@pytest.mark.parametrize("version", [2, 3])
def test_any_damage_to_a_container_is_refused_or_harmless(own_container, version, seed):
    folder = as_version_2(own_container) if version == 2 else own_container
    assert refusals(folder, sorted(folder.iterdir()), random.Random(seed), rounds=3) > 0.7


@pytest.mark.parametrize("seed", [0, *thorough(range(1, 4))])
def test_any_damage_to_an_export_is_refused_or_harmless(own_container, tmp_path, seed):
    folder = exports.export(own_container, tmp_path / "hot")
    files = [*sorted(folder.glob("[!.]*")), own_container / "manifest.json", own_container / FILE]
    assert refusals(folder, files, random.Random(seed), rounds=1) > 0.7


def test_any_damage_to_a_compiled_kernel_is_noticed(model, tmp_path, monkeypatch):
    chance = random.Random(0)
    sound = {each: each.kernel.code_cache._path(each.arguments) for each in decoder_kernels(model.plan.manifest, "f16")}
    sound = {variant: path.read_bytes() for variant, path in sound.items() if path.exists()}
    monkeypatch.setattr(code_cache, "cache_folder", lambda: tmp_path)
    assert len(sound) > 20
    for (kernel, arguments), data in sound.items():
        path = kernel.code_cache._path(arguments)
        path.write_bytes(data)
        assert kernel.code_cache.has(arguments)
        another = next(other for other in sound.values() if other != data)
        for damaged in (another, *(damage(data, chance) for _ in range(8))):
            path.write_bytes(damaged)
            if damaged != data:
                assert not kernel.code_cache.has(arguments)
                assert kernel.code_cache.load_overload(arguments, kernel.targetctx) is None


LOGITS = """
import hashlib, sys, laguna_lab
with laguna_lab.load(sys.argv[1], profile=False, threads=1) as model:
    print(hashlib.sha256(model.logits(range(50))).hexdigest())
"""


@pytest.mark.thorough
def test_damaged_kernels_are_compiled_again_and_give_the_same_logits(container, lacking):  # noqa: F811
    cache, chance = lacking(), random.Random(0)
    expected = python(LOGITS, container(), NUMBA_CACHE_DIR=cache).stdout
    files = [path for name in ("_softplus", "_add", "_rms_norm") for path in Path(cache).rglob(f"{name}-*")]
    for path in files:
        flip(path, chance.randrange(path.stat().st_size), chance.randrange(8))
    healing, healed = (python(LOGITS, container(), NUMBA_CACHE_DIR=cache) for _ in range(2))
    assert (healing.stdout, healed.stdout, healed.stderr) == (expected, expected, "")
    assert healing.stderr.count("is damaged, and is compiled again") == len(files) == 3


def test_another_rope_base_in_the_manifest_is_refused(own_container):
    path = own_container / "manifest.json"
    path.write_text(path.read_text().replace("500000", "10000"))
    with pytest.raises(LagunaError, match="manifest.json is damaged.*Copy that file again"):
        laguna_lab.load(own_container)


def test_the_hashes_of_blocks_do_not_depend_on_how_a_file_is_cut_into_pieces():
    chance, starts = random.Random(0), [7, 8, 300, 900]
    data = chance.randbytes(1000)
    blocks = (data[first:end] for first, end in zip(starts, [*starts[1:], None], strict=True))
    expected = "".join(map(checksums.xxhash.xxh3_64_hexdigest, blocks))
    for _ in range(20):
        hasher, cuts = FileHasher(starts), sorted(chance.choices([*starts, *range(0, 1000, 50)], k=5))
        for first, end in zip([0, *cuts], [*cuts, None], strict=True):
            hasher.update(data[first:end])
        assert hasher.entry()["xxh3"] == expected


def test_an_expert_is_hashed_only_on_its_first_read(container, monkeypatch):
    hashed, real = [], checksums.xxhash.xxh3_64_hexdigest
    with laguna_lab.load(container(), expert_slots=2, prefetch=False, profile=False) as model:
        monkeypatch.setattr("xxhash.xxh3_64_hexdigest", lambda data: hashed.append(real(data)) or real(data))
        forced_logits(model)
        assert model.stats.misses > 2 * len(hashed) == 2 * len(set(hashed)) > 0


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("name", [FILE, "dense.safetensors", "tokenizer.json"])
def test_a_sound_copy_on_another_drive_is_used(own_container, tmp_path, caplog, name, version):
    expected, path = answer(own_container), own_container / name
    mirror = shutil.copytree(as_version_2(own_container) if version == 2 else own_container, tmp_path / "mirror")
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 4].ljust(len(data), b"\0"))
    assert answer(own_container, drives=[mirror]) == expected
    assert f"instead. {path} is damaged" in caplog.text


def test_an_older_container_is_checked_once_and_never_written_to(own_container, models_folder, expected, caplog):
    before = {path: path.stat().st_mtime_ns for path in as_version_2(own_container).iterdir()}

    def passes():
        caplog.clear()
        with laguna_lab.load(own_container) as model:
            assert forced_logits(model) == expected
        return caplog.text.count("is from an earlier release")

    assert [passes(), passes()] == [1, 0]
    for kept in sorted((models_folder / ".checksums").iterdir())[:2]:
        flip(kept, kept.read_text().index('"xxh3"') + 12)  # our own record is damaged, and the container is not
        assert [passes(), passes()] == [1, 0]
    assert before == {path: path.stat().st_mtime_ns for path in own_container.iterdir()}


def test_an_older_container_that_is_already_damaged_is_refused(own_container):
    flip(as_version_2(own_container) / FILE, -1)
    with pytest.raises(LagunaError, match=f"{FILE} is damaged"):
        laguna_lab.load(own_container)


def test_an_older_container_opens_where_nothing_can_be_kept(own_container, models_folder, expected, caplog):
    models_folder.write_text("not a folder")
    with laguna_lab.load(as_version_2(own_container), profile=False) as model:
        assert forced_logits(model) == expected
    assert caplog.text.count("Cannot keep checksums") == 1


def test_planning_does_not_read_a_whole_older_container(cli, own_container, models_folder):
    assert cli("show", as_version_2(own_container))[0] == 0
    assert not (models_folder / ".checksums").exists()


def reused_tokens(folder):
    with laguna_lab.load(folder, prefix_cache="9MB", profile=False) as model:
        list(model.generate(tiny.PROMPT[:300], max_tokens=1))
        return model.stats.reused_tokens


def test_no_prefix_is_saved_from_damaged_weights(own_container, models_folder):
    data = (own_container / FILE).read_bytes()
    (own_container / FILE).write_bytes(data[:4096].ljust(len(data), b"\1"))
    with pytest.raises(LagunaError, match=f"{FILE} is damaged: expert"):
        reused_tokens(own_container)
    assert not list(models_folder.glob(".prefixes/*"))


@pytest.mark.parametrize("cure", ["converted again", "copied again"])
def test_an_earlier_releases_prefix_is_not_reused_after_a_cure(own_container, container, models_folder, cure):
    assert [reused_tokens(as_version_2(own_container)) for _ in range(2)] == [0, 299]
    if cure == "copied again":
        shutil.rmtree(models_folder / ".checksums")
        flip(own_container / FILE, -1)
        with pytest.raises(LagunaError, match="is damaged"):
            laguna_lab.load(own_container)
        flip(own_container / FILE, -1)
    cured = own_container if cure == "copied again" else container()
    assert [reused_tokens(cured) for _ in range(2)] == [0, 299]


@pytest.mark.parametrize("name", [FILE, "dense.safetensors", "tokenizer.json"])
def test_no_export_is_made_of_a_damaged_container(own_container, tmp_path, name):
    flip(own_container / name, -100)
    with pytest.raises(LagunaError, match=f"{name} is damaged"):
        laguna_export.export(own_container, tmp_path / "out")
    assert not (tmp_path / "out" / "export.json").exists()


def test_an_interrupted_export_writes_a_damaged_graph_again(container, tmp_path):
    folder = laguna_export.export(container(), tmp_path / "out")
    expected = answer(folder)
    (folder / "export.json").rename(folder / ".exporting")
    flip(folder / "layer-001.safetensors", -100)
    assert answer(laguna_export.export(container(), folder)) == expected


@pytest.mark.parametrize("kind", ["container", "older container", "export"])
def test_an_edited_template_is_kept_once_the_user_says_so(cli, own_container, tmp_path, kind):
    folder = as_version_2(own_container) if kind == "older container" else own_container
    folder = laguna_export.export(folder, tmp_path / "out") if kind == "export" else folder
    (template := folder / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    with pytest.raises(LagunaError, match="chat_template.jinja is damaged.*verify --accept-edits"):
        laguna_lab.load(folder)
    expected = answer(folder, chat_template=template)
    code, out, err = cli("verify", folder, "--accept-edits")
    assert (code, "are sound" in out, err.count("Accepted")) == (0, True, 1)
    assert answer(folder) == expected


def test_accepting_edits_accepts_no_damage_to_the_manifest_or_the_weights(cli, own_container):
    (own_container / "generation_config.json").write_text("{}")
    flip(own_container / FILE, -1)
    assert f"{FILE} is damaged" in cli("verify", own_container, "--accept-edits")[2]
    (own_container / "generation_config.json").write_text("{ }")
    fields = json.loads((path := own_container / "manifest.json").read_text())
    tiny.write_json(path, fields | {"source": {}})
    for _ in range(2):
        assert "manifest.json is damaged" in cli("verify", own_container, "--accept-edits")[2]
