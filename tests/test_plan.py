import json
import random
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.plan import speeds
from laguna_lab.plan.budget import make_plan
from laguna_lab.plan.forecast import Forecast
from laguna_lab.plan.report import BUSY_NOTE, SHARE_TITLES
from laguna_lab.system import cores
from laguna_lab.system.available import available_memory
from laguna_lab.system.text_files import read_json
from laguna_lab.weights.checkpoints.families import spec_from_config
from laguna_lab.weights.checkpoints.shapes import shape_spec
from laguna_lab.weights.container.precision import Choice
from laguna_lab.weights.container.preview import shape_manifest
from . import tiny

pytestmark = pytest.mark.thorough


def test_a_plan_never_spends_more_than_its_budget():
    chance, planned = random.Random(0), 0
    manifests = [
        shape_manifest(name, Choice(experts))
        for name in ("laguna-s", "laguna-xs", "qwen3.6", "glm-5.2")
        for experts in ("int4", "int8")
    ]
    for _ in range(150):
        manifest, ram = chance.choice(manifests), int(10 ** chance.uniform(9.3, 11.2))
        slots, context = (chance.choice([None, None, int(10 ** chance.uniform(0, top))]) for top in (4.2, 5.4))
        kv = chance.choice([None, "int8"])
        try:
            plan = make_plan(manifest, ram, slots, context, kv)
        except LagunaError as refusal:
            least = round(float(re.search(r"Set ram to (\S+)GB", str(refusal))[1]) * 1e9)
            with pytest.raises(LagunaError, match="too little"):
                make_plan(manifest, least - 10**7, slots, context, kv)
            plan = make_plan(manifest, least, slots, context, kv)
        else:
            planned += 1
        for tokens in (1, plan.context // 2, plan.context):
            cached = plan.slots(tokens, plan.chunk)
            assert cached == plan.most_slots if slots else cached >= 1
            lent = plan.kv_bytes(tokens) + plan.chunk_bytes(plan.chunk)
            assert plan.fixed_bytes + lent + cached * plan.slot_bytes <= plan.ram
    assert 50 < planned < 140


def test_the_plans_of_the_real_shapes():
    s, xs = (shape_manifest(name) for name in ("laguna-s", "laguna-xs"))
    assert make_plan(xs, 6 * 10**9).chunk >= 2048
    plan, int8 = make_plan(s, 20 * 10**9), make_plan(s, 20 * 10**9, kv="int8")
    assert plan.slots(0) > 2700 > plan.slots(plan.context) > 2 * 470  # still more than two tokens' experts
    assert 100_000 < plan.context < int8.context / 1.9
    assert make_plan(s, 10**12).context == 2**20


def test_the_built_in_shape_is_the_published_one(published):
    theirs, xs = (
        spec_from_config(read_json(published / n / "config.json")) for n in ("Laguna-S-2.1", "Laguna-XS.2-FP8")
    )
    assert shape_spec("laguna-s") == theirs
    assert shape_spec("laguna-s", 5) == replace(theirs, layers=theirs.layers[:5])
    assert [*shape_spec("laguna-xs").dense_shapes()] == [*xs.dense_shapes()]


def test_the_cache_gives_way_to_the_kv_cache_and_takes_the_room_back(tmp_path):
    config = {**tiny.CONFIGS["granite"], "max_position_embeddings": 10**6, "num_local_experts": 64, "head_dim": 256}
    folder = laguna_lab.convert(tiny.write_checkpoint(tmp_path / "wide", config), tmp_path / "out", experts="f32")
    prompt = (tiny.PROMPT * 3)[:1000]
    with laguna_lab.load(folder) as roomy:
        expected = roomy.logits(prompt)
        ram = roomy.engine.plan.fixed_bytes + roomy.engine.plan.kv_bytes(1024) + 10 * roomy.engine.plan.slot_bytes
    with laguna_lab.load(folder, ram=ram, context=1024) as model:
        (pool,) = model.engine.cache._slots.pools.values()
        model.logits(prompt[:200])
        assert model.expert_slots == 128 < pool.resident_bytes / pool.size * 2
        np.testing.assert_array_equal(model.logits(prompt), expected)
        assert model.expert_slots == 10 == pool.resident_bytes / pool.size - 16
        np.testing.assert_array_equal(model.logits(prompt[:200]), expected[:200])
        assert model.expert_slots == 128


def test_an_int8_kv_cache_is_half_the_size_and_close(container):
    with laguna_lab.load(container("llama", "f32", "f32"), kv="int8") as model:
        assert 1e-4 < tiny.error(model.logits(tiny.PROMPT)[tiny.KEPT], tiny.reference_logits("llama")) < 0.02
        assert tiny.backend_of(model).attended_bytes(450) == 450 * 2 * 2 * 2 * (16 + 4)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {
                "cgroup": "0::/",
                "memory.max": "900",
                "memory.current": "500",
                "memory.stat": "anon 9\ninactive_file 300",
            },
            700,
        ),
        ({"cgroup": "0::/a/b", "a/b/memory.max": "max", "a/memory.high": "800", "a/memory.current": "100"}, 700),
        ({"cgroup": "5:cpu:/\n4:memory:/docker/x", "memory/memory.limit_in_bytes": "700\n"}, 700),
        ({"cgroup": "0::/", "memory.max": "max"}, 5000),
        ({}, 5000),
    ],
)
def test_container_limits(tmp_path, monkeypatch, files, expected):
    memory = psutil.virtual_memory()._replace(available=5000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    for name, text in files.items():
        path = tmp_path / ("proc/self" if name == "cgroup" else "sys/fs/cgroup") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert available_memory(tmp_path) == expected


def test_the_forecast_by_hand():
    plan = make_plan(shape_manifest("laguna-s"), 20 * 10**9)
    instant = dict.fromkeys(("int4", "int8", "f32"), 1e30)
    disk_bound = Forecast(plan, 1e9, 1e30, instant, 1e30)
    assert disk_bound.decode_tok_s(0.5, 100) == pytest.approx([1e9 / (235 * 5_308_416)] * 2)
    assert disk_bound.prefill_seconds(0, 2048, warm=False) == pytest.approx(47 * 256 * 5_308_416 / 1e9)
    assert disk_bound.prefill_seconds(2048, 1, warm=True) == pytest.approx(470 * 0.0053 * (1 - 2750 / 12032), rel=0.01)
    compute_bound = Forecast(plan, 1e30, 1e30, dict.fromkeys(instant, 1e9), 1e30)
    assert compute_bound.prefill_seconds(0, 1, warm=False) == pytest.approx(8, rel=0.05)  # 8B parameters a token


@pytest.fixture
def clock(monkeypatch):
    """The clock by which speeds are measured. It moves only when the test adds to `now`."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(speeds, "time", clock)
    return clock


@pytest.mark.parametrize("fastest", ["scan", "int4", "int8"])
def test_memory_speed_is_that_of_the_fastest_way_to_read(monkeypatch, clock, fastest):
    def timed(way, trial):
        def work():
            trial.work()
            clock.now += 1 if way == fastest else 2

        return trial._replace(work=work)

    trials = speeds._memory_trials
    monkeypatch.setattr(speeds, "_memory_trials", lambda *given: {k: timed(k, v) for k, v in trials(*given).items()})
    nbytes = 9 * 17 * 4096  # whole blocks of 16 rows in both formats
    assert speeds.memory_speed(speeds.filled_memory(nbytes), 2) == nbytes


@pytest.mark.parametrize("busy_from", [0, 5, 20])
def test_a_busy_spell_changes_no_speed(clock, busy_from):
    """The spell is as long as seven runs of one trial within it."""

    def trial(seconds):
        def work():
            clock.now += seconds * (4 if busy_from <= clock.now < busy_from + 28 else 1)

        return speeds.Trial(12, work)

    assert speeds.best_speeds({"int6": trial(1), "int8": trial(2), "f32": trial(3)}, 1) == {
        "int6": 12,
        "int8": 6,
        "f32": 4,
    }


@pytest.mark.parametrize(("idle_seconds", "busy"), [(2, True), (9, False)])
def test_plan_says_when_the_machine_was_busy(cli, container, monkeypatch, idle_seconds, busy):
    """In ten seconds, of which `plan` computes for one on its only thread."""
    wall, own, idle = iter([0, 10]), iter([0, 1]), iter([0, idle_seconds])
    monkeypatch.setattr(cores, "time", SimpleNamespace(perf_counter=wall.__next__, process_time=own.__next__))
    monkeypatch.setattr(psutil, "cpu_times", lambda: SimpleNamespace(idle=next(idle)))
    monkeypatch.setattr(speeds, "best_speeds", lambda trials, threads: dict.fromkeys(trials, 1e9))
    monkeypatch.setattr(speeds, "filled_memory", lambda nbytes: np.ones(1 << 20, np.uint8))
    code, out, _ = cli("plan", container(), "--disk-speed", 1, "--threads", 1)
    assert (code, BUSY_NOTE in out) == (0, busy)


def test_plan_from_a_config_alone_is_that_of_the_converted_model(cli, checkpoint, container, tmp_path, monkeypatch):
    monkeypatch.setattr(speeds, "TRIAL_FILE_BYTES", 1 << 20)
    monkeypatch.setattr(speeds, "filled_memory", lambda nbytes: np.ones(1 << 20, np.uint8))
    config = tmp_path / "alone" / "config.json"
    config.parent.mkdir()
    tiny.write_json(config, {**tiny.CONFIGS["laguna-s"], "quantization_config": {"quant_method": "fp8"}})
    flags = "--ram", "1GB", "--context", 1000
    real, early = (json.loads(cli("plan", name, *flags, "--json")[1]) for name in (container(), config.parent))
    for key in ("disk_bytes", "dense_bytes", "scratch_bytes", "growth", "chunk", "prompt_tokens"):
        assert real[key] == early[key]
    assert (real["on_disk"], early["on_disk"]) == (True, False)
    assert 0 < sum(f.stat().st_size for f in container().glob("*.safetensors")) - real["disk_bytes"] < 40_000
    assert min(early["disk_bytes_s"], real["disk_bytes_s"], real["first_answer_seconds"], real["follow_up_seconds"]) > 0
    assert [path.name for path in tmp_path.iterdir()] == ["alone"]  # the trial file is gone
    assert "the disk reads 3.00 GB/s (as given)" in cli("plan", config, *flags, "--disk-speed", 3)[1]


@pytest.mark.parametrize(("ram", "tokens", "running"), [(20, 2048, 4), (6, 2048, 1)])
def test_plan_names_every_byte_of_ram(cli, offline, monkeypatch, ram, tokens, running):
    monkeypatch.setattr(speeds, "filled_memory", lambda nbytes: np.ones(1 << 20, np.uint8))
    flags = "--ram", f"{ram}GB", "--prompt-tokens", tokens, "--disk-speed", 1
    decode, prefill, busiest = json.loads(cli("plan", "laguna-s", *flags, "--json")[1])["memory"].values()
    for shares in decode, prefill, busiest:
        assert list(shares) == list(SHARE_TITLES)
        assert sum(shares.values()) == ram * 10**9
        assert min(shares.values()) >= 0
    assert decode["expert_cache"] > prefill["expert_cache"] > busiest["expert_cache"]
    assert busiest["kv"] == running * decode["kv"]
    assert re.search(rf"Dense weights( +{decode['weights'] / 1e9:.2f} GB){{3}}\n", cli("plan", "laguna-s", *flags)[1])
