"""What of a cluster needs no Ray: the cuts, the plans, and a model's parts. slow/test_cluster.py has the rest."""

import random
import shutil
import sys
from contextlib import closing

import numpy as np
import pytest

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.backends.saved_prefixes import DiskSpace
from laguna_lab.backends.worker import Worker, WorkerOptions
from laguna_lab.experts.policies import Due
from laguna_lab.experts.prefetch import Lookahead
from laguna_lab.kernels.jit import using_threads
from laguna_lab.model.batch import Batch, Phase, Span
from laguna_lab.plan.split import plan_split, split_layers
from laguna_lab.weights.container.container import Container
from laguna_lab.weights.container.manifest import (
    DENSE_FILE,
    MANIFEST,
    Manifest,
    StageManifest,
    experts_file,
    weights_bytes,
)
from laguna_lab.weights.container.preview import shape_manifest
from . import tiny


def copy_part(source, dest, layers):
    dest.mkdir(parents=True)
    for name in (MANIFEST, DENSE_FILE, *map(experts_file, layers)):
        if (source / name).exists():
            shutil.copy(source / name, dest)
    return dest


@pytest.mark.parametrize("name", ["laguna-s", "granite", "gemma2", "qwen3.5-moe", "glm"])
def test_the_parts_in_turn_give_the_bits_of_the_whole(container, tmp_path, name):
    folder, ids = container(name), tiny.PROMPT[:303]
    manifest, steps = Manifest.read(folder), [ids[:1], ids[1:300], ids[300:301], ids[301:302], ids[302:]]
    with laguna_lab.load(folder) as model:
        expected = model.logits(ids)
    ranges = split_layers(manifest, [1] * (3 if len(manifest.spec.layers) > 2 and name != "glm" else 2))
    rows = [None] * len(steps)
    for layers, plan in zip(ranges, plan_split(manifest, ranges, [10**9] * len(ranges), 6).stages, strict=True):
        own = Container(copy_part(folder, tmp_path / str(layers.start), layers), layers=layers)
        with (
            closing(Worker(own, plan, WorkerOptions(2, Due, Lookahead, True, DiskSpace(0, 0)))) as worker,
            using_threads(2),
        ):
            decoder = worker.start()
            (state := decoder.new_state()).resize(512)
            for number, step in enumerate(steps):
                span = Span(state, state.length, step, Phase.PREFILL if number < 2 else Phase.DECODE, len(step))
                width = tiny.VOCAB if own.manifest.is_last else manifest.spec.hidden_size
                batch = Batch([span], np.empty((len(step), width), np.float32), rows[number])
                rows[number] = batch.logits
                list(decoder.forward(batch))
            assert decoder.graphs._recorded
    assert np.concatenate(rows).tobytes() == expected.tobytes()


def test_cuts_follow_the_shares_and_keep_an_indexer_with_its_layers():
    laguna, glm = shape_manifest("laguna-s"), shape_manifest("glm-5.2")
    for shares in ([1, 1], [1, 1, 1, 1], [3, 1], [1, 1000], [1000, 1, 1]):
        ranges = split_layers(laguna, shares)
        assert [layer for layers in ranges for layer in layers] == list(range(48))
        sizes = np.array([weights_bytes(StageManifest.of(laguna, layers)) for layers in ranges])
        assert sizes / weights_bytes(laguna) == pytest.approx(np.divide(shares, sum(shares)), abs=0.05)
    assert split_layers(laguna, [1] * 48) == [range(n, n + 1) for n in range(48)]
    assert all(glm.spec.layers[layers.start].attention.indexer for layers in split_layers(glm, [1] * 7))
    with pytest.raises(LagunaError, match="at most 48 stages, not 49"):
        split_layers(laguna, [1] * 49)


def test_what_fits_the_whole_plan_fits_every_stage():
    chance = random.Random(0)
    for name in ("laguna-s", "qwen3.6"):
        manifest = shape_manifest(name)
        rams = [chance.randint(4, 30) * 10**9 for _ in range(3)]
        plan = plan_split(manifest, split_layers(manifest, [1, 2, 1]), rams)
        for _ in range(40):
            running = [chance.randint(1, plan.context) for _ in range(chance.randint(1, 4))]
            while plan.spare_kv_bytes(running) < 0:
                running.pop()
            by_stage = plan.shares_by_stage(running, plan.chunk, plan.spare_kv_bytes(running))
            assert all(shares.free >= 0 and sum(shares) == ram for shares, ram in zip(by_stage, rams, strict=True))
    with pytest.raises(LagunaError, match="Stage 2 of 2: 1.00GB of memory is too little"):
        plan_split(manifest, split_layers(manifest, [1, 1]), [10**10, 10**9])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": 2}, "Give cluster too"),
        ({"ram": "4GB,4GB"}, "ram must be a size"),
        ({"cluster": "auto", "stages": 0}, "stages must be"),
        ({"cluster": "auto", "ram": "4GB,lots"}, "ram must be a size"),
        *(({"cluster": wrong}, 'cluster is "auto", or an address') for wrong in ("", True, "ray://a:1", "a:b")),
        ({"cluster": "auto"}, r"pip install \"laguna-lab\[cluster\]\""),
    ],
)
def test_mistakes_are_named_before_any_download(monkeypatch, offline, options, message):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(LagunaError, match=message):
        laguna_lab.load("granite", **options)
