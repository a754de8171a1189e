"""Loads the app's models with the flags of its command line: which flags apply to which model, in what memory."""

from contextlib import ExitStack, suppress
from typing import Any

from laguna_lab.api import Experiment, Model, load
from laguna_lab.errors import LagunaError, reading, whole_number
from laguna_lab.experts.lookup import DEFAULT_POLICY, POLICIES, find_policy, policy_name
from laguna_lab.plan.sizes import parse_ram, parse_rams
from laguna_lab.weights.container.library import folder_for

# Options of `load` that apply to every model, and not only to the first.
MACHINE_OPTIONS = "ram", "threads", "prefetch", "profile", "direct_io", "cluster", "stages"
DISK_OPTIONS = "prefix_cache", "system_prompt_cache"
PLAN_OPTIONS = "threads", "context", "kv", "expert_slots", "drives", "devices", "vram"  # these affect a memory plan


class Loader:
    """The keywords of `load` that the app was started with. They are checked at once, so the terminal shows errors."""

    def __init__(self, first: str, options: dict[str, Any]) -> None:
        with reading(first):
            folder_for(first, options.get("fast", False))
        if options.get("expert_slots") is not None:
            whole_number("expert_slots", options["expert_slots"], 1)
        if options.get("hook") is not None:
            Experiment.find(options["hook"])
        self.policies = dict(POLICIES)
        if options.get("policy", DEFAULT_POLICY) != DEFAULT_POLICY:  # it may be the user's own
            options = {**options, "policy": (policy := find_policy(options["policy"]))}
            self.policies[policy_name(policy)] = policy
        # The budget is fixed now: later, the old model's memory would not count as available.
        self.on_cluster = options.get("cluster") is not None
        self.ram = sum(parse_rams(options.get("ram"), several=self.on_cluster)) or parse_ram()
        self.first, self._options = first, options if self.on_cluster else {**options, "ram": self.ram}

    def options_for(self, name: str) -> dict[str, Any]:
        is_first, shared = name == self.first, {*MACHINE_OPTIONS, *DISK_OPTIONS}
        with suppress(LagunaError, OSError):
            folder = folder_for(name)
            is_first |= folder.resolve() == folder_for(self.first).resolve()  # it may be another name of that model
        return {key: value for key, value in self._options.items() if is_first or key in shared}

    def plan_options(self, name: str) -> dict[str, Any]:
        """The keywords that `name` would be loaded with, as far as they shape its plan."""
        return {"ram": self.ram} | {key: value for key, value in self.options_for(name).items() if key in PLAN_OPTIONS}

    def load(self, name: str, fast: bool) -> Model:
        options: dict[str, Any] = self.options_for(name) | {"fast": fast}
        slots = options.pop("expert_slots", None)  # set afterwards, so that the slider can raise it too
        if slots is not None and not self.on_cluster:
            options["ram"] = int(self.ram)  # no longer a DefaultRam, so the cache keeps the size that was asked for
        with ExitStack() as on_error:
            model = on_error.enter_context(load(name, **options))
            if slots is not None and model.plan.manifest.records:
                model.cache.retune(min(slots, model.plan.most_slots), model.cache.policy)
            on_error.pop_all()
        return model
