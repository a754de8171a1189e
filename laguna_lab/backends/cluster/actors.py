"""Starts the stages' Ray actors, calls them, and notices when one dies. The driver is the user's own process."""

import logging
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from statistics import harmonic_mean
from typing import Any

import ray

from laguna_lab.backends.worker import WorkerOptions
from laguna_lab.errors import LagunaError, StageLost
from laguna_lab.stats import Speeds
from .machines import Machine, StageAssignment, error_text, on_node
from .stage import Order, Reply, Stage

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2  # Windows delivers Ctrl-C only between waits

OnReply = Callable[[Reply, Any], None]  # gets the reply, and Ray's reference to the call's output rows


@dataclass
class Call:
    """A call that a stage is working on."""

    reply: Any  # Ray's references
    rows: Any
    on_reply: OnReply
    states: Collection[int]  # the ids of the states that it changes


class Actors:
    """The stages' actors. Each has at most one call at a time, so that the driver, not Ray, decides what runs next.

    An *order* is a call that needs no reply. It travels with each stage's next call, and so costs no round trip.
    """

    def __init__(self, assignment: StageAssignment, options: WorkerOptions) -> None:
        self.assignment, self._options, self.count = assignment, options, len(assignment.machines)
        self.pids: list[int | None] = [None] * self.count
        self.direct_io = True
        self.calls: dict[int, Call] = {}  # by stage
        self.on_reply: list[Callable[[int, Reply], None]] = []  # callbacks, given the stage and its reply
        self.on_reset: list[Callable[[StageLost], None]] = []  # callbacks for when the stages lose all states
        self._actors: list[Any] = [None] * self.count
        self._posted: deque[Order] = deque()
        self._orders: list[list[Order]] = [[] for _ in range(self.count)]
        self._lost: StageLost | None = None  # until the stage has started again
        self._interrupted = False  # true while `calls` and the orders change, so it stays true after Ctrl-C
        self._start(dict(enumerate(assignment.machines)))

    def post(self, *order: Any) -> None:
        """Queue an order for all stages. Any thread may call this at any time, as finalizers do."""
        self._posted.append(order)

    def send(
        self, stage: int, request: Order, on_reply: OnReply, rows: Any = None, states: Collection[int] = ()
    ) -> None:
        """Call an idle stage. `rows` is a reference, which Ray turns into the array on the stage."""
        if self._lost or not ray.is_initialized():  # Ray would start a cluster of its own
            raise StageLost(str(self._lost or "This process has left the Ray cluster. Load the model again."))
        with self._changing():
            while self._posted:
                order = self._posted.popleft()
                for orders in self._orders:
                    orders.append(order)
            orders, self._orders[stage] = self._orders[stage], []
            reply, output = self._actors[stage].call.options(num_returns=2).remote(orders, request, rows)
            self.calls[stage] = Call(reply, output, on_reply, states)

    def wait(self) -> None:
        """Wait for one reply, and run its callbacks."""
        stages = {call.reply: stage for stage, call in self.calls.items()}
        while not (ready := ray.wait(list(stages), timeout=POLL_SECONDS)[0]):
            pass
        stage = stages[ready[0]]
        try:
            with self._changing():
                reply, call = ray.get(ready[0]), self.calls.pop(stage)
                for warning in reply.warnings:
                    log.warning("Stage %d: %s", stage + 1, warning)
                for callback in self.on_reply:
                    callback(stage, reply)
                call.on_reply(reply, call.rows)
        except ray.exceptions.RayError as error:
            raise self._lose(stage, error) from error

    def ask(self, request: Order, stages: range | None = None) -> list[Any]:
        """Send a request to these stages, or to all, and wait for their results."""
        self.recover()
        stages, results = stages or range(self.count), dict[int, Any]()
        for stage in stages:
            while stage in self.calls:
                self.wait()
            self.send(stage, request, lambda reply, _, stage=stage: results.update({stage: reply.result}))  # type: ignore[misc]
        while len(results) < len(stages):
            self.wait()
        return [results[stage] for stage in stages]

    def recover(self) -> None:
        """If Ctrl-C interrupted a change, an order may have been lost. Then clear all states on the stages."""
        if self._interrupted:
            self._reset(StageLost("This generation was interrupted, together with another. Start it again."))

    def revive(self) -> None:
        """Start the stages that have died."""
        if self._lost:
            self._start({n: self.assignment.machine_again(n) for n, actor in enumerate(self._actors) if not actor})
            self._lost = None

    def speeds(self) -> Speeds:
        """Harmonic means, as a token moves about as many bytes in each stage. Any thread may ask."""
        with suppress(ray.exceptions.RayError):
            if all(actors := list(self._actors)) and ray.is_initialized():
                measured = [ray.get(actor.speeds.remote()) for actor in actors]  # in turn: some may share a machine
                disks = [each.disk for each in measured if each.disk]  # a stage without experts has no disk speed
                return Speeds(harmonic_mean(disks or [0]), harmonic_mean([each.memory for each in measured]))
        raise LagunaError("The machines' speeds can be measured only while all stages run.")

    def close(self) -> None:
        self.on_reply, self.on_reset = [], []
        for stage in range(self.count):
            self._kill(stage)

    def _start(self, machines: dict[int, Machine]) -> None:
        """Start these stages. If one fails to load, all of them are ended."""
        for factory in self._options.policy, self._options.predictor:
            send_by_value(factory)
        if self.assignment.plan.manifest.version < 3:  # a stage's own warnings arrive only once it has loaded
            log.warning("This container is from an earlier release. Each machine checks all of its files once.")
        actors, opening = {}, {}
        for stage, machine in machines.items():
            plan = self.assignment.plan.stages[stage]
            options = replace(self._options, threads=self.assignment.threads[stage])
            log.warning("%s is loading, into %.1f GB.", self.assignment.name(stage), plan.ram / 1e9)
            sizes = {each.name: getattr(plan, each.name) for each in fields(plan) if each.name != "manifest"}
            actors[stage] = ray.remote(Stage).options(**on_node(machine.node)).remote()
            opening[stage] = actors[stage].open.remote(stage, machine, plan.manifest.layers, sizes, options)
        opened = {}
        for stage, answer in opening.items():
            try:
                opened[stage] = ray.get(answer)
            except ray.exceptions.RayError as error:
                for actor in actors.values():
                    ray.kill(actor)
                raise LagunaError(f"{self.assignment.name(stage)} could not load: {error_text(error)}") from error
        for stage, (pid, direct_io) in opened.items():
            self._actors[stage], self.pids[stage], self.direct_io = actors[stage], pid, self.direct_io and direct_io

    def _lose(self, stage: int, cause: Exception) -> StageLost:
        self._kill(stage)
        if isinstance(cause, ray.exceptions.RayActorError):
            why = "its process was ended, perhaps for want of memory, or its machine is out of reach."
        else:
            why = error_text(cause)
        self._lost = StageLost(f"{self.assignment.name(stage)} has died: {why} The next request starts it again.")
        self._reset(self._lost)
        return self._lost

    def _kill(self, stage: int) -> None:
        actor, self._actors[stage], self.pids[stage] = self._actors[stage], None, None
        if actor and ray.is_initialized():
            with suppress(Exception):  # it belongs to a cluster that this process has left
                ray.kill(actor)

    def _reset(self, error: StageLost) -> None:
        self._interrupted = True
        self.calls, self._orders = {}, [[] for _ in range(self.count)]
        self._posted.clear()
        self.post("clear")
        for callback in self.on_reset:
            callback(error)
        self._interrupted = False

    @contextmanager
    def _changing(self) -> Iterator[None]:
        self._interrupted = True
        yield
        self._interrupted = False


def send_by_value(factory: Any) -> None:
    """Have Ray send the code of a user's own policy or predictor, whose file the other machines lack."""
    module = getattr(factory, "func", factory).__module__ if factory else "laguna_lab."
    if not module.startswith("laguna_lab.") and module in sys.modules:
        ray.cloudpickle.register_pickle_by_value(sys.modules[module])
