"""What users stored with 41dbc83 opens whole. Only the documented API is used, so that the internals may change."""

import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import laguna_export
import laguna_lab
from laguna_lab import lab
from laguna_lab.lab import plots
from .release import RELEASE, stored
from .release.commands import run
from .release.stored import HUB_ID, PROMPT, is_untouched, read_json
from .stand_in_hub import Hub

pytestmark = pytest.mark.thorough

FAMILIES = "laguna-xs-2.1", "laguna-m.1", "granite", "olmoe", "qwen3-moe", "llama-linear", "llama-yarn", "llama-3"


@pytest.fixture(scope="module")
def containers(tmp_path_factory):
    return stored.unpack("containers.zip", tmp_path_factory.mktemp("containers"))


@pytest.fixture
def exports(tmp_path):
    return stored.unpack("exports.zip", tmp_path)


@pytest.fixture
def conversions(tmp_path):
    return stored.unpack("conversions.zip", tmp_path)


@pytest.fixture
def models(tmp_path, models_folder):
    stored.unpack("models.zip", tmp_path)
    return models_folder


def assert_logits(folder, expected, **options):
    """To 2% of their range, since a CPU's last bit can flip an int8 rounding."""
    with laguna_lab.load(folder, profile=False, **options) as model:
        logits = model.logits(PROMPT[:40])[4::5]
    expected = np.load(expected)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=0.02 * np.ptp(expected))


def weights(folder):
    return {path.name: stored.sha256(path.read_bytes()) for path in folder.glob("*.safetensors")}


def assert_sound(folder):
    assert "are sound" in run("laguna-lab", "verify", folder)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_container_gives_its_logits(containers, name):
    assert_logits(containers / name, containers / f"{name}.npy")
    assert_sound(containers / name)


@pytest.mark.parametrize("slots", [None, 1])
def test_a_container_with_offsets_on_two_drives_gives_its_logits(containers, slots):
    folder = containers / "spread"
    assert set(read_json(folder / "manifest.json")["precision"].values()) == {"int4", "int4+offset", "int8", "f32"}
    assert not (folder / "experts-000.safetensors").exists()
    assert_logits(folder, containers / "spread.npy", expert_slots=slots)
    assert_sound(folder)


@pytest.mark.parametrize("name", ["cpu-device", "cpu-host"])
def test_an_export_gives_its_logits(exports, name):
    assert_logits(exports / name, exports / f"{name}.npy")
    assert_sound(exports / name)


@pytest.mark.parametrize("target", ["cuda", "webgpu"])
def test_an_export_for_a_gpu_is_read_and_checked(exports, target):
    """Running these takes the GPU. Exporting again must find nothing left to do."""
    assert_sound(exports / target)
    laguna_export.export(exports / "container", exports / target, target)
    assert all(map(is_untouched, (exports / target).glob("[!.]*")))


def test_an_interrupted_export_goes_on(exports):
    folder = exports / "unfinished"
    whole = list(read_json(folder / ".exporting")["files"])
    assert "layer-000.onnx" in whole
    assert not (folder / "layer-001.onnx").exists()
    laguna_export.export(exports / "container", folder)
    assert [name for name in whole if not is_untouched(folder / name)] == []
    assert_logits(folder, exports / "cpu-device.npy")
    assert_sound(folder)


def test_an_interrupted_conversion_goes_on(conversions):
    folder = conversions / "from-disk"
    whole = list(read_json(folder / ".converting")["files"])
    assert whole
    assert weights(folder) != weights(conversions / "whole")
    laguna_lab.convert(conversions / "hub" / HUB_ID, folder)
    assert [name for name in whole if not is_untouched(folder / name)] == [], "it started again"
    assert weights(folder) == weights(conversions / "whole")
    assert_sound(folder)


def test_an_interrupted_download_goes_on_from_its_byte(conversions):
    folder = conversions / "from-hub"
    script = f"import laguna_lab; laguna_lab.convert({HUB_ID!r}, {str(folder)!r})"
    with Hub(conversions / "hub") as hub:  # in a new process, since huggingface_hub reads its address on import
        done = subprocess.run([sys.executable, "-c", script], env=hub.environment(), capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
    assert hub.downloads == [("model-00003-of-00003.safetensors", 5000)]
    assert weights(folder) == weights(conversions / "whole")
    assert_sound(folder)


def test_a_converted_folder_is_not_converted_again(conversions, models_folder):
    source = conversions / "hub" / HUB_ID
    kept = shutil.copytree(conversions / "whole", models_folder / stored.converted_name(source))
    with laguna_lab.load(source, profile=False) as model:
        assert model.vocab_size == 267
    assert list(models_folder.glob("[!.]*")) == [kept]
    assert all(map(is_untouched, kept.glob("[!.]*")))


def test_the_models_folder_is_listed(models, tmp_path):
    shutil.move(stored.unpack("conversions.zip", tmp_path / "conversions") / "from-hub", models / "half")
    shutil.move(stored.unpack("exports.zip", tmp_path / "exports") / "cuda", models / "cuda")
    listed = {row["name"]: (row["source"], row["state"]) for row in json.loads(run("laguna-lab", "list", "--json"))}
    assert listed[HUB_ID] == (HUB_ID, "ready")
    assert listed["half"] == (HUB_ID, "unfinished")
    assert listed["cuda"][1] == "export"


def about(path):
    with np.load(path) as arrays:
        return json.loads(arrays["about"].tobytes())


def test_a_usage_profile_picks_the_pinned_experts_and_is_added_to(models, tmp_path):
    (path,) = (models / ".profiles").glob("*.json")
    uses = np.array(read_json(path)["uses"])
    with laguna_lab.load(HUB_ID, expert_slots=6, pin=3) as model, lab.record(model) as recording:
        model.logits(PROMPT[:10])
    lab.write_trace(recording.trace, tmp_path / "run.trace")
    *_, pinned = about(tmp_path / "run.trace")["starts"][0]
    assert sorted(pinned) == np.argwhere(uses >= np.sort(uses, axis=None)[-3]).tolist()
    added = np.array(read_json(path)["uses"]) - uses
    assert added.min() >= 0
    assert added.sum(axis=1).tolist() == [0, 20, 20]  # ten tokens, two experts each; the first layer is dense


def continuation(**options):
    with laguna_lab.load(HUB_ID, profile=False, **options) as model:
        tokens = model.generate([*PROMPT, 5], max_tokens=16, temperature=0, stop_ids=[])
        return [token.id for token in tokens], model.stats.reused_tokens


def save_for_every_cpu(folder, change=bytes):
    """A prefix is used only by the form of kernels that saved it."""
    for path in list(folder.iterdir()):
        header, tokens, state = stored.read_prefix(path)
        path.unlink()
        for form in stored.KERNEL_FORMS:
            stored.write_prefix(folder, header, tokens, change(state), form)


@pytest.mark.parametrize("kv", ["f32", "f16", "int8"])
def test_a_saved_prefix_is_reused(models, kv):
    save_for_every_cpu(models / ".prefixes")
    expected, _ = continuation(kv=kv)
    assert continuation(kv=kv, prefix_cache="9MB") == (expected, len(PROMPT))


def test_a_prefix_that_is_read_wrongly_would_be_noticed(models):
    save_for_every_cpu(models / ".prefixes", lambda state: state[64:] + state[:64])
    tokens, reused = continuation(kv="f32", prefix_cache="9MB")
    assert reused == len(PROMPT)
    assert tokens != continuation(kv="f32")[0]


def test_a_trace_keeps_every_array_and_field(tmp_path):
    trace = lab.read_trace(RELEASE / "nano.trace")
    lab.write_trace(trace, tmp_path / "again.trace")
    with np.load(RELEASE / "nano.trace") as released, np.load(tmp_path / "again.trace") as again:
        for name in set(released) - {"about", "routing_emas"}:
            assert released[name].size, name
            np.testing.assert_array_equal(trace[name], released[name], name)
        np.testing.assert_array_equal(again["routing_emas"], released["routing_emas"])
    released, again = about(RELEASE / "nano.trace"), about(tmp_path / "again.trace")
    del released["version"]
    assert {name: again[name] for name in released} == released


def test_a_trace_replays_from_its_recorded_start():
    replay = lab.simulate(RELEASE / "nano.trace", "lru")
    assert (replay.hits, replay.misses, round(replay.bytes_per_token)) == (160, 263, 157_468)  # as in the release


@pytest.mark.parametrize("name", ["nano.csv", "nano.csv.gz"])
def test_a_csv_trace_keeps_every_pick(name):
    trace = lab.read_trace(RELEASE / name)
    rows = list(csv.DictReader((RELEASE / "nano.csv").read_text("utf-8").splitlines()))
    assert trace["experts"].tolist() == [int(row["expert"]) for row in rows]
    np.testing.assert_allclose(trace["weights"], [float(row["weight"]) for row in rows], rtol=1e-3)
    with np.load(RELEASE / "nano.trace") as recorded:  # of the same run
        for array in ("layer", "prefill", "first_token", "token_count", "pick_count"):
            np.testing.assert_array_equal(trace[array], recorded[array], array)
    replay = lab.simulate(trace, "lru", slots=40)
    assert (replay.hits, replay.misses) == (130, 293)  # as in the release


def test_the_result_of_a_comparison_is_plotted():
    result = read_json(RELEASE / "ab-report.json")
    figure = plots.speeds(result)
    texts = " ".join(text.get_text() for text in figure.findobj(lambda artist: hasattr(artist, "get_text")))
    assert [setting["name"] in texts for setting in result["settings"]] == [True, True]
