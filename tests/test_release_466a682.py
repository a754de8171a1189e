"""What 466a682 could store, and 41dbc83 could not, opens whole. Only the documented API is used."""

import numpy as np
import pytest

import laguna_export
import laguna_lab
from laguna_lab import lab
from .release import DATA, stored
from .release.stored import PROMPT, is_untouched, read_json
from .test_release_stored import about, assert_logits, assert_sound, save_for_every_cpu

pytestmark = pytest.mark.thorough

RELEASE = DATA / "release-466a682"
BLOCK_FORMATS = "q2_k int3 q4_k q5_k int6 iq4_nl iq4_xs nvfp4 iq3_xxs iq3_s iq2_xxs iq2_xs iq2_s"


@pytest.fixture
def hot(tmp_path):
    return stored.unpack("hot.zip", tmp_path, RELEASE)


def test_a_container_with_every_block_format_gives_its_logits(tmp_path):
    folder = stored.unpack("block-formats.zip", tmp_path, RELEASE) / "blocks"
    manifest = read_json(folder / "manifest.json")
    assert manifest["version"] == 2
    assert set(",".join(manifest["precision"].values()).split(",")) == {"f32", *BLOCK_FORMATS.split()}
    assert_logits(folder, tmp_path / "blocks.npy")
    assert_sound(folder)
    assert all(map(is_untouched, folder.iterdir()))


@pytest.mark.parametrize("sound", [True, False], ids=["as stored", "read wrongly"])
def test_a_delta_net_gives_its_logits_and_reuses_its_saved_prefix(tmp_path, models_folder, sound):
    def continuation(**options):
        with laguna_lab.load(folder, profile=False, **options) as model:
            tokens = model.generate(PROMPT[:261], max_tokens=8, temperature=0, stop_ids=[])
            return [token.id for token in tokens], model.stats.reused_tokens

    folder = stored.unpack("delta-net.zip", tmp_path, RELEASE) / "delta-net"
    assert_logits(folder, tmp_path / "delta-net.npy")
    save_for_every_cpu(models_folder / ".prefixes", bytes if sound else lambda state: bytes(len(state)))
    tokens, reused = continuation(prefix_cache="9MB")
    assert (tokens == continuation()[0], reused) == (sound, 260)


def test_a_hot_export_gives_its_logits(hot):
    assert read_json(hot / "hot" / "export.json")["version"] == 2
    assert_logits(hot / "hot", hot / "hot.npy")
    assert_sound(hot / "hot")
    laguna_export.export(hot / "container", hot / "hot", "cpu", "hot", device_experts=3)  # nothing is left to do
    assert all(map(is_untouched, (hot / "hot").glob("[!.]*")))


def test_a_version_2_trace_keeps_every_array_and_field(hot):
    lab.write_trace(trace := lab.read_trace(hot / "hot.trace"), hot / "again.trace")
    with np.load(hot / "hot.trace") as released:
        for name in set(released) - {"about", "routing_emas"}:
            np.testing.assert_array_equal(trace[name], released[name], name)
    released, again = about(hot / "hot.trace"), about(hot / "again.trace")
    assert (released.pop("version"), len(released["on_device"]), released["live"]["route_bias"]) == (2, 3, 0.1)
    assert {name: again[name] for name in released} == released
    replay = lab.simulate(trace, "lru")
    assert {"hits": replay.hits, "misses": replay.misses} == read_json(hot / "hot-replay.json")
