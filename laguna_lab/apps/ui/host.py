"""The one model that all visitors share: lending it to one job at a time, tuning its cache, and replacing it."""

import gc
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from laguna_lab.api import Model, fast_cost, load
from laguna_lab.backends.onnx.dependents import dependent_exports
from laguna_lab.errors import LagunaError, reading, whole_number
from laguna_lab.experts.lookup import DEFAULT_POLICY, POLICIES, find_policy, policy_name
from laguna_lab.plan.budget import TooLittleMemory
from laguna_lab.plan.sizes import parse_ram, parse_rams
from laguna_lab.probes import Report
from laguna_lab.system.consent import LargeDownload
from laguna_lab.weights.checkpoints.bundled import BUNDLED
from laguna_lab.weights.container.catalog import CatalogEntry, find_entry, remove_model
from laguna_lab.weights.container.container import folder_list
from laguna_lab.weights.container.fast import ready_folder
from laguna_lab.weights.container.library import folder_for, is_export, models_folder
from laguna_lab.weights.container.precision import Choice
from laguna_lab.weights.container.preview import preview
from laguna_lab.weights.hub.names import hub_id
from .catalog import ListedModel, catalog
from .fetch import WantedModel, fetch
from .fitting import DEFAULT_PRECISION, budget_of, memory_shortage
from .live import LiveView
from .markup import size, time_left

log = logging.getLogger(__name__)

# Options of `load` that apply to every model, and not only to the first; and those that affect a memory plan.
MACHINE_OPTIONS = "ram", "threads", "prefetch", "profile", "direct_io", "cluster", "stages"
PLAN_OPTIONS = "threads", "context", "kv", "expert_slots", "drives", "devices", "vram"


class Stopped(Exception):
    """The visitor no longer wants this work."""


class FastNeedsConsent(Exception):
    """Making a fast container would take the model from all visitors. The argument says for how long."""


class StopFlag(threading.Event):
    """A flag by which a visitor ends a job, and which the job checks as it goes."""

    def check(self) -> None:
        if self.is_set():
            raise Stopped


@dataclass(frozen=True)
class LoadStatus:
    """What the page shows of a model that is being fetched, converted or loaded."""

    text: str = ""
    share: float | None = None  # of the work, where that is known
    busy: bool = False
    failed: bool = False
    asks: str | None = None  # the model whose large download, or fast container, awaits the visitor's consent
    agree_label: str = "Download it"
    times: int = 1  # how many switches in a row have ended with this text


class Loaded(NamedTuple):
    """What it takes to load a model again. The name is empty for no model."""

    name: str
    fast: bool


class Host:
    """The owner of the app's one loaded model. It switches models, and lends the model to one job at a time."""

    def __init__(self, first: str, options: dict[str, Any], allow_paths: bool = True) -> None:
        """`options` are the keywords of `load`. Nothing is loaded until `switch` is called."""
        with reading(first):
            folder_for(first, options.get("fast", False))  # so that a bad name is reported in the terminal
        if options.get("expert_slots") is not None:
            whole_number("expert_slots", options["expert_slots"], 1)
        self.policies = dict(POLICIES)
        if options.get("policy", DEFAULT_POLICY) != DEFAULT_POLICY:  # it may be the user's own
            options = {**options, "policy": (policy := find_policy(options["policy"]))}
            self.policies[policy_name(policy)] = policy
        # The budget is fixed now: later, the old model's memory would not count as available.
        self._on_cluster = options.get("cluster") is not None
        self.ram = sum(parse_rams(options.get("ram"), several=self._on_cluster)) or parse_ram()
        self.first, self._options = first, options if self._on_cluster else {**options, "ram": self.ram}
        self.allow_paths = allow_paths
        self.model: Model | None = None
        self.name, self.loads = "", 0  # the name given to `load`; the number of loads so far
        self.status, self.live = LoadStatus(), LiveView()
        self.catalog_changes = 0  # a page lists the models again when this grows
        self._opened = [first]
        self._precision, self._fast = DEFAULT_PRECISION, False  # of the latest switch
        self._loading = threading.Lock()  # no model is removed while one is being loaded
        self._model_lock, self._switching, self._cancel = threading.Lock(), threading.Lock(), StopFlag()

    @contextmanager
    def alone(self, check: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Wait until nobody else computes. `check` ends the wait by raising."""
        while not self._model_lock.acquire(timeout=0.05):
            check()
        try:
            yield
        finally:
            self._model_lock.release()

    @contextmanager
    def using(self, check: Callable[[], None] = lambda: None) -> Iterator[Model]:
        with self.alone(check):
            if self.model is None:
                remedy = "Wait for it" if self.status.busy else "Choose one in the Models tab"
                raise LagunaError(f"No model is loaded yet. {remedy}.")
            yield self.model

    @property
    def is_busy(self) -> bool:
        """Whether a model is computing, or being fetched."""
        return self._model_lock.locked() or self.status.busy

    def tuning(self) -> dict[str, Any]:
        """The settings that visitors can change, by name. It is empty while no model is loaded."""
        if not (model := self.model):
            return {}
        cache = model.cache
        return {
            "slots": max(cache.slot_limit, 1),
            "policy": policy_name(cache.policy),
            "route_bias": cache.route_bias,
            "fast": cache.fast if model.plan.records else model.plan.manifest.fast,
        }

    def tune(self, name: str, value: Any) -> None:
        """Change one setting of `tuning`, once no answer is running. Only "fast" changes others too."""
        if name == "policy" and value not in self.policies:
            raise LagunaError(f"Choose one of these policies: {', '.join(self.policies)}.")
        with self.using() as model:
            if (wanted := self.tuning() | {name: value}) == self.tuning():
                return
            if name == "fast":
                self._set_fast(model, bool(value))
            elif name == "route_bias":
                model.cache.set_route_bias(value)
                self.live.mark(f"bias {value:g}")
            else:
                model.cache.retune(wanted["slots"], self.policies[value] if name == "policy" else model.cache.policy)
                self.live.mark("{policy}, {slots:,}".format_map(wanted))
                self.live.draw(model)

    def _set_fast(self, model: Model, fast: bool) -> None:
        """Switch to the model's other container. If it has only one, change the routing in place."""
        with reading(self.name):
            folder = ready_folder(self.name, Choice(fast=fast))
        if folder != model.folder:
            self.switch(self.name, fast=fast)
            return
        model.cache.require("only its weights can be fast, and those of a folder stay as they are")
        model.cache.set_fast(fast)
        self.live.mark("fast" if fast else "exact")

    def catalog(self) -> list[ListedModel]:
        return catalog(self._opened)

    def permitted(self, name: str | None) -> str:
        """The model name that a visitor typed. Raises if it is a path, and paths are not allowed."""
        name = (name or "").strip()
        if not name or "\0" in name:
            raise LagunaError("Name a model first.")
        if self.allow_paths or name in (*BUNDLED, self.first) or any(name == each.name for each in self.catalog()):
            return name
        with suppress(LagunaError):
            hub_id(name)
            if not os.path.lexists(name):  # owner/name may be a path too, and a folder would win
                return name
        raise LagunaError(
            "Visitors cannot name paths on the server. Choose from the list, or give a hub id or address."
        )

    def explain(self, error: Exception) -> str:
        """An error's message for a visitor."""
        if isinstance(error, TooLittleMemory):
            return memory_shortage(error)
        if not isinstance(error, LagunaError):
            log.error("Unexpected error", exc_info=error)
            return f"Something went wrong ({type(error).__name__}). The server's terminal has the details."
        return self.for_visitors(str(error))

    def for_visitors(self, message: str) -> str:
        """Hide the models folder's path from visitors who may not name paths."""
        return message if self.allow_paths else message.replace(str(models_folder()), "models")

    def switch(
        self, name: str, yes: bool = False, precision: str = DEFAULT_PRECISION, fast: bool | None = None
    ) -> threading.Thread:
        """Fetch and load a model in the background. The old one serves until the new one is on disk.

        Unless `fast` is given, only the first model is fast, and only if the app was started so.
        """
        fast = bool(self._options_for(name).get("fast")) if fast is None else fast
        if not self._switching.acquire(blocking=False):
            raise LagunaError("Another model is being fetched. Wait for it, or cancel it.")
        self._cancel.clear()
        last, self._precision, self._fast = self.status, precision, fast
        self.status = LoadStatus(f"Looking for {name}", busy=True)
        thread = threading.Thread(target=self._switch, args=[name, yes, precision, fast, last], daemon=True)
        thread.start()
        return thread

    def agree(self) -> threading.Thread | None:
        """Start the work that the status asks about."""
        return self.switch(name, True, self._precision, self._fast) if (name := self.status.asks) else None

    def folders_in_use(self) -> set[Path]:
        """The loaded model's folder, resolved, and that of the container which holds its experts."""
        if not (model := self.model):
            return set()
        folder = model.folder.resolve()
        containers = models_folder().glob("[!.]*/") if is_export(folder) else ()
        return {folder, *(each.resolve() for each in containers if folder in dependent_exports(each))}

    def removable(self, name: str) -> CatalogEntry:
        """The entry of the models folder that `remove` would delete."""
        if not self.allow_paths:
            raise LagunaError("Visitors cannot remove models.")
        entry = find_entry(name)
        if entry.folder.resolve() in self.folders_in_use():
            raise LagunaError(f"{name} is in use by the loaded model, {self.name}. Load another model first.")
        return entry

    def remove(self, name: str) -> str:
        """Delete a model from the models folder, and say what was done."""
        with self._loading:
            freed = remove_model(entry := self.removable(name))
        self.catalog_changes += 1
        return f"Removed {entry.name}, which frees {size(freed)}."

    def plan_options(self, name: str) -> dict[str, Any]:
        """The keywords that `name` would be loaded with, as far as they shape its plan."""
        return {
            "ram": self.ram,
            **{key: value for key, value in self._options_for(name).items() if key in PLAN_OPTIONS},
        }

    def cancel(self) -> None:
        self._cancel.set()

    @property
    def cancelling(self) -> bool:
        """Whether a cancelled switch has yet to end. A model that is loading cannot be interrupted."""
        return self.status.busy and self._cancel.is_set()

    def close(self) -> None:
        self.cancel()
        if self._model_lock.acquire(timeout=5):  # a model that is still loading has nothing to save
            self._free()
            self._model_lock.release()

    def _switch(self, name: str, yes: bool, precision: str, fast: bool, last: LoadStatus) -> None:
        outcome = LoadStatus()
        try:
            options, old = self._options_for(name), Loaded(self.name, self.tuning().get("fast", False))
            budget = None if self._on_cluster else budget_of(options)
            wanted = WantedModel(name, precision, budget, bool(options.get("chat_template")), fast)
            try:
                self._prepare(wanted, yes or options.get("yes", False), folder_list(options.get("drives")))
            except Exception:
                if self.name != old.name:  # it was freed, to make the fast container
                    with self.alone(), self._loading:
                        self._load(*old)
                        self.loads += 1
                raise
            self.status = LoadStatus(f"{name} is next, once the model at work has finished", busy=True)
            # If the old model is freed already, a cancel is left to `_replace`, which loads that model again.
            with self.alone(self._cancel.check if self.model else lambda: None), self._loading:
                self.status = LoadStatus(f"Loading {name}. The first time, kernels may have to be compiled", busy=True)
                self._replace(Loaded(name, fast), old)
        except FastNeedsConsent as question:
            outcome = LoadStatus(question.args[0], asks=name, agree_label="Make it fast")
        except Stopped:
            outcome = LoadStatus(f"Cancelled: {name} was not loaded.")
        except LargeDownload as question:
            outcome = LoadStatus(self.for_visitors(question.args[0]), asks=name)
        except Exception as error:
            outcome = LoadStatus(self.explain(error), failed=True)
            log.warning("%s", outcome.text)
        finally:
            repeated = outcome.text and outcome.text == last.text
            self.status = replace(outcome, times=last.times + 1) if repeated else outcome
            self.catalog_changes += 1
            self._switching.release()

    def _prepare(self, wanted: WantedModel, yes: bool, drives: list[Path]) -> None:
        """Put the model on the disk, and check it. The loaded model stays, unless a fast container has to be made."""
        name, show_progress = wanted.name, self._progress_of(wanted.name)

        def ready(fast: bool) -> Path | None:
            with reading(name):
                return ready_folder(name, Choice(fast=fast))

        def fetched(fast: bool) -> Path:
            if not ready(fast):
                step = wanted._replace(fast=fast)
                fetch(step, folder_for(name, fast), yes, show_progress, self._warn, self._cancel.check)
            return ready(fast) or folder_for(name)

        def show_or_cancel(verb: str, done: int, total: int) -> None:
            self._cancel.check()
            show_progress(verb, done, total)

        if wanted.fast and self.model and not ready(fast=True):
            fetched(fast=False)
            if not yes:
                with preview(name, Choice(fast=True), drives) as fast:
                    cost = fast_cost(fast.manifest, fast.footprint)
                raise FastNeedsConsent(f"{cost} It needs the app's memory, so no model answers meanwhile.")
            with self.alone(self._cancel.check):  # calibration and a model do not fit one budget
                self._free()
                self.loads += 1
        folder = fetched(wanted.fast)
        with reading(name):
            wanted.check_folder(folder, drives, show_or_cancel)

    def _warn(self, message: str) -> None:
        self.status = LoadStatus(self.for_visitors(message), self.status.share, busy=True)

    def _progress_of(self, name: str) -> Report:
        """A function that shows the progress of the work on this model, in the status."""
        began: dict[str, tuple[float, int]] = {}
        reached: dict[str, int] = {}

        def report(verb: str, done: int, total: int) -> None:
            if reached.get(verb) == done:  # no progress, so a warning stays
                return
            reached[verb] = done
            since, first = began.setdefault(verb, (time.monotonic(), done))
            seconds, text = time.monotonic() - since, f"{verb} {name}: {done / 1e6:,.0f} of {total / 1e6:,.0f} MB"
            if seconds > 1 and done > first:
                text += f", {time_left(seconds * (total - done) / (done - first))}"
            self.status = LoadStatus(text, done / max(total, 1), busy=True)

        return report

    def _replace(self, new: Loaded, old: Loaded) -> None:
        """Two models do not fit one budget, so the old one is freed first. It is reloaded if the new one fails."""
        self._free()
        try:
            self._load(*new)
            self._cancel.check()
        except Exception:
            self._free()
            if old.name:
                self._load(*old)
            raise
        finally:
            self.loads += 1

    def _options_for(self, name: str) -> dict[str, Any]:
        is_first = name == self.first
        with suppress(LagunaError, OSError):  # it may be another name of the same model
            is_first |= folder_for(name).resolve() == folder_for(self.first).resolve()
        return {key: value for key, value in self._options.items() if is_first or key in MACHINE_OPTIONS}

    def _load(self, name: str, fast: bool) -> None:
        options: dict[str, Any] = self._options_for(name) | {"fast": fast}
        slots = options.pop("expert_slots", None)  # set afterwards, so that the slider can raise it too
        if slots is not None and not self._on_cluster:
            options["ram"] = int(self.ram)  # no longer a DefaultRam, so the cache keeps the size that was asked for
        self.model = model = load(name, **options)
        if slots is not None and model.plan.manifest.records:
            model.cache.retune(min(slots, model.plan.most_slots), model.cache.policy)
        self.name = name
        self._opened.append(name)
        self.live.start(model)

    def _free(self) -> None:
        if self.model:
            self.model.close()
        self.model, self.name = None, ""
        self.live.start(None)
        gc.collect()
