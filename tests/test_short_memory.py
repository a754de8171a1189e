"""With the default `ram`, a model gives way when other programs take the memory."""

import pytest

import laguna_lab
from laguna_lab import LagunaError
from laguna_lab.model.weights import BLOCK
from laguna_lab.plan import memory_budget, memory_watch
from laguna_lab.plan.budget import make_plan
from laguna_lab.plan.memory_budget import MemoryBudget
from laguna_lab.weights.checkpoints.shapes import shape_spec
from laguna_lab.weights.container.manifest import Manifest
from laguna_lab.weights.container.precision import Choice, choose_precision
from .served import until
from .tiny import forced_logits

GB = 10**9


@pytest.fixture
def machine(monkeypatch):
    """Its `free` bytes are the test's to set. The process is as large as the model's own account says."""

    class Machine:
        free = 100 * GB

    for module in (memory_watch, memory_budget):
        monkeypatch.setattr(module, "available_memory", lambda: Machine.free)
    monkeypatch.setattr(memory_watch, "rss_bytes", lambda: 1000 * GB)
    monkeypatch.setattr(memory_watch, "LOOK_SECONDS", 0)
    return Machine


def test_the_cache_shrinks_says_so_once_and_grows_again(container, expected, machine, caplog):
    with laguna_lab.load(container(), profile=False) as model:
        assert forced_logits(model) == expected
        for _ in range(2):
            assert model.cache.slots == 48
            machine.free = GB // 10
            assert (forced_logits(model), model.cache.slots, len(model.cache.cached())) == (expected, 1, 1)
            machine.free = 100 * GB
            assert forced_logits(model) == expected
    assert caplog.text.count("Memory is short") == 1


def test_an_idle_model_gives_way_too(container, machine):
    with laguna_lab.load(container(), profile=False) as model:
        model.cache.read_all_if_they_fit()
        machine.free = 0
        until(lambda: len(model.cache.cached()) == 1)


@pytest.mark.parametrize("options", [{"ram": "2GB"}, {"expert_slots": 48}])
def test_a_size_that_the_user_gave_is_kept(container, machine, options):
    with laguna_lab.load(container(), profile=False, **options) as model:
        machine.free = 0
        forced_logits(model)
        assert model.cache.slots == 48


@pytest.fixture
def laguna_s(machine):
    """The budget of Laguna S in 20 GB, whose cache has filled 2 GB; and the sizes that its cache is given."""
    spec, sizes = shape_spec("laguna-s", None), []
    plan = make_plan(Manifest(spec, choose_precision(spec, Choice()), {}, {}), 20 * GB)
    return MemoryBudget(plan, sizes.append, lambda: 2 * GB), sizes


def test_the_cache_may_grow_only_into_what_is_free_and_chunks_shrink_with_it(machine, laguna_s):
    budget, sizes = laguna_s
    assert not budget.must_adapt()
    machine.free = 3 * GB // 2
    assert budget.must_adapt()
    budget.adapt()
    assert 3 * GB - budget.plan.slot_bytes <= sizes[-1] <= 3 * GB  # half a gigabyte stays free
    chunk = budget.longest_chunk(budget.plan.chunk)
    assert BLOCK < chunk < budget.plan.chunk
    budget.reserve_scratch(chunk)
    assert sizes[-1] + budget.plan.chunk_bytes(chunk) <= 3 * GB
    assert budget.spare_kv_bytes([0]) < 2 * GB < budget.plan.spare_kv_bytes([0])


def test_free_memory_that_only_wavers_changes_nothing(machine, laguna_s):
    budget, _ = laguna_s
    machine.free = 2 * GB
    assert budget.must_adapt()
    budget.adapt()
    for machine.free in (2.1 * GB, 1.9 * GB):
        assert not budget.must_adapt()


def test_a_conversation_that_cannot_fit_is_refused_with_the_sizes(machine, laguna_s):
    budget, _ = laguna_s
    machine.free = GB
    assert budget.must_adapt()
    budget.adapt()
    for _ in range(2):
        with pytest.raises(LagunaError, match=r"needs 5.52 GB more memory, and other programs have left 1.00 GB"):
            budget.hold_states([100_000], 0)
    budget.hold_states([1000], 0)
    assert budget.shares.expert_cache > 2 * GB
