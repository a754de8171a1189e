"""Each form of a model's name on the hub."""

import json
import random
import shutil

import pytest

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.weights.container.journal import Journal
from laguna_lab.weights.container.library import container_for, locate
from laguna_lab.weights.hub import retries
from laguna_lab.weights.hub.names import HubName, choose_gguf, hub_id
from . import tiny
from .gguf_files import write_gguf
from .stand_in_hub import REVISION
from .test_convert import manifest_of, weights_of
from .test_hub import NAME, SHARDS, hub  # noqa: F401

PAGE = "https://huggingface.co/owner/name"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("owner/name@v1.5", "owner/name@v1.5"),
        ("owner/name@main", "owner/name"),
        ("owner/name@refs/pr/3:q4_k_m", "owner/name@refs/pr/3:Q4_K_M"),
        ("owner/name:UD-Q2_K_XL@v2", "owner/name@v2:UD-Q2_K_XL"),
        ("owner/name.gguf:Q4_0", "owner/name.gguf:Q4_0"),
        ("Laguna-S@v2", "poolside/Laguna-S-2.1-INT4@v2"),
        (PAGE, "owner/name"),
        (f" {PAGE}/?library=transformers#usage\n", "owner/name"),
        (f"{PAGE}/tree/main", "owner/name"),
        (f"{PAGE}/tree/refs%2Fpr%2F3", "owner/name@refs/pr/3"),
        (f"{PAGE}/blob/v2/config.json", "owner/name@v2"),
        (f"{PAGE}/tree/main/UD-Q2_K_XL", "owner/name:UD-Q2_K_XL"),
        (f"{PAGE}/resolve/main/a/m-00002-of-00003.gguf?download=true", "owner/name:a/m-00001-of-00003.gguf"),
        (f"{PAGE}?show_file_info=m-Q4_0.gguf", "owner/name:m-Q4_0.gguf"),
        ("huggingface.co/owner/name", "owner/name"),
        ("hf.co/owner/name:q4_0", "owner/name:Q4_0"),
        ("hf://owner/name@v2", "owner/name@v2"),
    ],
)
def test_a_name_means_one_model_however_it_is_spelled(typed, meant):
    assert locate(typed) == hub_id(meant) == meant


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        *((name, "is not a folder, a file, a hub id") for name in ("o/n@", "o/n:", "o/n@../x", "o/n:a/../b", "n@v1")),
        *((name, "is not a folder, a file, a hub id") for name in ("o/n.gguf", "o/n@a@b", "C:\\n", "o/" + "n" * 300)),
        ("https://example.org/owner/name", "not the address of a model on the hub"),
        ("https://huggingface.co/owner", "not the address of a model on the hub"),
        ("https://huggingface.co/datasets/owner/name", "address of a dataset"),
    ],
)
def test_a_bad_name_is_refused(typed, message):
    with pytest.raises(LagunaError, match=message):
        locate(typed)


def test_any_name_is_refused_or_has_a_plain_folder_of_its_own(models_folder):
    chance, pieces = random.Random(0), [*"/@:.-", "..", "a", "B", "v1", "main", ".gguf", "\\", " ", "%2F"]
    names = {}
    for _ in range(3000):
        typed = chance.choice(["o/n", "o/n@", "o/n:", PAGE + "/tree/"]) + "".join(chance.choices(pieces, k=3))
        try:
            name = hub_id(typed)
        except LagunaError:
            continue
        folder = container_for(name)
        assert (hub_id(name), folder.parent, set(folder.name) & set(':\\ "')) == (name, models_folder, set())
        assert names.setdefault(folder, name) == name or "--" in name + names[folder]
    assert len(names) > 200


def test_a_revision_is_fetched_and_kept_beside_the_latest(hub, cli, container, tmp_path):  # noqa: F811
    hub.tags = {"v1": "c" * 40, "refs/pr/3": "c" * 40}
    hub.older = {"c" * 40: tiny.write_checkpoint(tmp_path / "older", tiny.CONFIGS["granite"])}
    for name in (f"{NAME}@v1", f"{NAME}@{'c' * 40}", f"{hub.url}/{NAME}/tree/refs%2Fpr%2F3"):
        about = json.loads(cli("pull", name, "--json")[1])
        assert (about["revision"], about["fetched"]) == ("c" * 40, True)
        assert weights_of(container_for(locate(name))) == weights_of(container("granite"))
    assert json.loads(cli("pull", f"{hub.url}/{NAME}", "--json")[1])["revision"] == REVISION
    names = {each["name"] for each in json.loads(cli("list", "--json")[1])}
    assert names == {NAME, f"{NAME}@v1", f"{NAME}@{'c' * 40}", f"{NAME}@refs/pr/3"}
    assert cli("remove", f"{NAME}@v1")[0] == 0
    assert f"{NAME}@v9 is not on the hub: it has no such branch, tag or commit" in cli("pull", f"{NAME}@v9")[2]


@pytest.fixture
def ggufs(hub):  # noqa: F811
    """A repository as Unsloth lays one out: a config, a small type in one file, and a large one split in a folder."""
    (folder := hub.root / "owner" / "tiny-GGUF" / "Q8_0").mkdir(parents=True)
    config = tiny.CONFIGS["llama-3"]  # whose rope is a tensor
    write_gguf(folder / "tiny-Q8_0.gguf", config, lambda name: "Q8_0", split_max_tensors=8)
    write_gguf(folder.parent / "tiny-Q4_0.gguf", config, lambda name: "Q4_0")
    for other in ("mmproj-F16.gguf", "imatrix_unsloth.gguf", "config.json"):
        (folder.parent / other).write_text("{}")
    assert len(list(folder.iterdir())) > 2
    return folder.parent


def test_a_gguf_on_the_hub_gives_the_container_of_the_file(hub, ggufs, cli, tmp_path):  # noqa: F811
    last = max((ggufs / "Q8_0").iterdir())
    for number, (name, path) in enumerate(
        [
            ("owner/tiny-GGUF:q4_0", ggufs / "tiny-Q4_0.gguf"),
            ("owner/tiny-GGUF:Q8_0", last),
            (f"{hub.url}/owner/tiny-GGUF/blob/main/Q8_0/{last.name}", last),
        ]
    ):
        hub.fetched.clear()
        assert cli("pull", name)[0] == 0
        ours, theirs = container_for(locate(name)), laguna_lab.convert(path, tmp_path / str(number))
        assert manifest_of(ours)["files"] == manifest_of(theirs)["files"]
        assert manifest_of(ours)["spec"] == manifest_of(theirs)["spec"]
        assert hub.fetched == {each.name for each in path.parent.glob(f"{path.name[:9]}*")}
    assert cli("run", "owner/tiny-GGUF:Q4_0", "--ids", "1,2", "--max-tokens", 2)[0] == 0


def test_the_choices_are_listed(hub, ggufs, cli):  # noqa: F811
    choices = "There are: Q4_0 (0.0 GB), Q8_0 (0.0 GB)."
    assert f"any of 2 GGUF models. Name one, as in owner/tiny-GGUF:Q8_0. {choices}" in cli("pull", "owner/tiny-GGUF")[2]
    assert "has no Q4. Name one" in cli("plan", "owner/tiny-GGUF:q4")[2]
    assert "holds no GGUF files" in cli("pull", f"{NAME}:Q4_0")[2]
    assert not hub.fetched
    (missing := max((ggufs / "Q8_0").iterdir())).unlink()
    assert f"{missing.name} is missing" in cli("pull", "owner/tiny-GGUF:Q8_0")[2]
    shutil.rmtree(ggufs / "Q8_0")
    assert cli("pull", "owner/tiny-GGUF")[0] == 0
    (ggufs / "tiny-Q4_0.gguf").write_bytes(b"<!DOCTYPE html>" * 9)
    assert "is not a GGUF file" in cli("pull", "owner/tiny-GGUF:Q4_0")[2]


def test_a_gguf_in_the_users_own_cache_is_used_offline(hub, ggufs, tmp_path):  # noqa: F811
    cached = tmp_path / "cache" / "models--owner--tiny-GGUF"
    shutil.copytree(ggufs, cached / "snapshots" / REVISION)
    hub.unreachable = {"owner"}
    name = f"owner/tiny-GGUF@{REVISION}:Q8_0"
    assert manifest_of(laguna_lab.convert(name))["source"]["name"] == name


FILES = ["m-Q4_K.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m.i1-IQ2_XS.gguf", "UD-Q2_K_XL/m-UD-Q2_K_XL.gguf"]
FILES += ["old/m.Q8_0.gguf", "new/m.Q8_0.gguf", "m-bf16.gguf", "m-f16.gguf", "plain.gguf"]


@pytest.mark.parametrize(
    ("quant", "index"),
    [("Q4_K", 0), ("Q4_K_M", 1), ("ud-q4_k_m", 2), ("iq2_xs", 3), ("Q2_K_XL", 4), ("new", 6), ("F16", 8), ("plain", 9)],
)
def test_a_type_is_matched_whole(quant, index):
    assert choose_gguf(HubName.parse(f"o/n:{quant}"), dict.fromkeys(FILES, 1)) == FILES[index]


def test_every_choice_that_is_listed_can_be_given():
    with pytest.raises(LagunaError, match=r"any of 2 .* old/m.Q8_0.gguf \(0.0 GB\), new/m.Q8_0.gguf"):
        choose_gguf(HubName.parse("o/n:Q8_0"), sizes := dict.fromkeys(FILES, 1))
    with pytest.raises(LagunaError) as listed:
        choose_gguf(HubName("o/n"), sizes)
    labels = [each.split()[0] for each in str(listed.value).split("There are: ")[1].split(", ")]
    assert [choose_gguf(HubName.parse(f"o/n:{label}"), sizes) for label in labels] == FILES


def test_a_name_in_another_letter_case_is_not_downloaded_again(hub, cli, models_folder):  # noqa: F811
    hub.tags = {"v1": REVISION}
    laguna_lab.convert(f"{NAME}@v1")
    hub.requests.clear()
    assert not json.loads(cli("pull", "OWNER/Tiny@v1", "--json")[1])["fetched"]
    with laguna_lab.load("Owner/TINY@v1", profile=False) as model:
        assert model.folder == models_folder / "owner--tiny@v1"
    assert not hub.requests
    assert locate("OWNER/Tiny@V1") == "OWNER/Tiny@V1"  # another tag
    assert cli("remove", "OWNER/Tiny@v1")[0] == 0
    assert not list(models_folder.glob("owner*"))


def test_a_download_goes_on_under_another_letter_case(hub, cli, monkeypatch):  # noqa: F811
    monkeypatch.setattr(retries, "DOWNLOAD_RETRY_SECONDS", 100)
    hub.send_weights, whole = (lambda name, start, body: [] if name == SHARDS[3] else [body]), hub.send_weights
    assert cli("pull", NAME)[0] == 1
    hub.send_weights = whole
    assert cli("pull", NAME.upper())[0] == 0
    assert SHARDS[0] not in dict(hub.downloads)
    assert [(each["name"], each["state"]) for each in json.loads(cli("list", "--json")[1])] == [(NAME, "ready")]


def test_copies_that_differ_only_in_letter_case_keep_their_own_names(hub, cli, models_folder):  # noqa: F811
    """Earlier releases made such copies, where the file system tells them apart."""
    finished, unfinished = laguna_lab.convert(NAME), models_folder / "OWNER--tiny"
    if not unfinished.exists():
        unfinished.mkdir()
        Journal("OWNER/tiny", REVISION, "", {}).save([unfinished])
        assert [each["name"] for each in json.loads(cli("list", "--json")[1])] == ["OWNER--tiny", NAME]
        assert cli("remove", "OWNER--tiny")[0] == 0
    assert (locate("OWNER/tiny"), list(models_folder.glob("[!.]*"))) == (NAME, [finished])
