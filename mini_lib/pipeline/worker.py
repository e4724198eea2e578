"""The one executor: a worker walks its row of the schedule, on every backend.

Its commands are tasks (see `comm.base`): at `yield` it waits for a message, and gets it.
"""

from collections import deque
from collections.abc import Callable, Generator, Mapping
from dataclasses import astuple
from time import perf_counter
from typing import Any, NamedTuple

from torch import nn

from mini_lib.comm.base import Comm, Label, T, Task
from mini_lib.memory import MemoryMeter
from mini_lib.optim.remedy import add_gradient
from mini_lib.pipeline.batches import Microbatch
from mini_lib.pipeline.dealing import Source, deal
from mini_lib.pipeline.evaluation import Metric, Score, evaluate
from mini_lib.pipeline.peers import Activity, Peers
from mini_lib.pipeline.plan import Plan
from mini_lib.pipeline.recorder import Recorder, Report
from mini_lib.pipeline.stage import Activations, Flight, Objective, Stage
from mini_lib.pipeline.weights import LayerState
from mini_lib.schedule import Action, Kind


class Start(NamedTuple):
    """How a `fit` begins."""

    seed: int
    updates: int  # before this fit
    clock: float | None  # the time that counts as 0, or None for a worker's own clock
    memory: bool
    cuda_events: bool
    read_ahead: bool  # whether a batch may be taken before the one ahead of it has been learnt


class Worker:
    def __init__(self, plan: Plan, comm: Comm, parts: Mapping[int, nn.Module]) -> None:
        self.plan = plan
        self.comm = comm
        self.replica, self.row_number = divmod(comm.rank, plan.schedule.workers)
        self.last_stage = plan.schedule.stages - 1
        self.stages: dict[int, Stage] = {}
        for index, layers in parts.items():
            borrowed = [tie.alias for tie in plan.ties if tie.borrower == index]
            self.stages[index] = Stage(layers, plan.device_of(index, self.replica), plan, borrowed)
        self.activity = Activity(self.row_number)
        self.peers = {i: Peers(stage, i, comm, self.activity) for i, stage in self.stages.items()}
        self.version = 0  # updates in this fit

    def perform(self, command: str, *arguments: Any) -> Task[Any]:
        """Run one of the public methods below as a task, and say in any error where it happened."""
        self.activity.begin(self.row_number, command)
        try:
            result = getattr(self, command)(*arguments)
            return (yield from result) if isinstance(result, Generator) else result
        except Exception as error:
            error.add_note(f"This happened in {self.doing}.")
            raise

    @property
    def doing(self) -> str:
        stage, work, number, _ = astuple(self.activity)
        where = f"stage {stage} of replica {self.replica}" if self.replica else f"stage {stage}"
        return f"{where}, {work}" if number is None else f"{where}, {work} of micro-batch {number}"

    def begin(self, start: Start) -> None:
        self.start = start
        self.row = self.plan.schedule.unroll(self.row_number)
        self.todo: deque[Action] = deque()
        self.more_batches = True
        self.deals_early = start.read_ahead and self.comm.rank == 0 and not self.plan.schedule.asynchronous
        self.version = 0
        self.batches: dict[int, tuple[int, list[Microbatch]]] = {}  # each with its first micro-batch's number
        clock, devices = start.clock or perf_counter(), {i: stage.device for i, stage in self.stages.items()}
        self.recorder = Recorder(self.row_number, self.replica, clock, devices, start.cuda_events)
        metered = self.stages if start.memory and self.replica == 0 else {}
        self.meters = {index: MemoryMeter(stage.holdings, stage.device) for index, stage in metered.items()}
        self.reset()

    def reset(self) -> None:
        for index, stage in self.stages.items():
            stage.reset()
            self.peers[index].last_lent = None

    def train(self, source: Source, until: float) -> Task[Report]:
        """Walk the row until this fit has made `until` updates, or has run out of batches."""
        while self.version < until and (self.todo or self.more_batches):
            if not self.todo or (self.deals_early and self._awaits_last_gradient(until)):
                yield from self._extend_row(source)
                continue
            action = self.todo.popleft()
            self.activity.begin(action.stage, action.kind, action.microbatch)
            yield action.kind
            if action.kind == Kind.FORWARD:
                yield from self._forward(action)
            elif action.kind == Kind.BACKWARD:
                yield from self._backward(action)
            elif action.kind == Kind.WEIGHT:
                self._weight(action)
            else:
                yield from self._step(action)
        return self.recorder.report(self.version, {i: meter.log() for i, meter in self.meters.items()})

    def evaluate(self, source: Source, metric: Metric | None, seed: int) -> Task[Score]:
        return evaluate(list(self.peers.values()), source, metric, seed)

    def finish(self) -> None:
        self.comm.drain()
        self.version = 0
        self.reset()

    def tensors(self) -> dict[int, Any]:
        return {index: stage.tensors() for index, stage in self.stages.items() if self.replica == 0}

    def updaters(self) -> dict[int, Any]:
        return {
            index: stage.updater.state_dict() for index, stage in self.stages.items() if self.replica == 0
        }

    def load_updaters(self, states: Mapping[int, dict[str, Any]]) -> None:
        for index, state in states.items():
            self.stages[index].updater.load_state_dict(state)

    def load_layers(self, states: Mapping[int, LayerState]) -> None:
        for index, state in states.items():
            state.apply(self.stages[index].layers)

    def _awaits_last_gradient(self, until: float) -> bool:
        """With only a backward and the step to go, rank 0 is idle, and can deal the next batch for free."""
        return len(self.todo) == 2 and self.more_batches and self.version + 1 < until

    def _extend_row(self, source: Source) -> Task[None]:
        batch = source() if self.comm.rank == 0 else None
        parts = yield from deal(batch, Label("batch", 0, self.row.batches), self.plan, self.comm)
        if parts is None:
            self.more_batches = False
            self.todo += self.row.flush()
        else:
            self.batches[self.row.batches] = self.row.microbatches, parts
            self.todo += self.row.add_batch(len(parts))

    def _forward(self, action: Action) -> Task[None]:
        _, number, index, batch = action
        plan, stage, peers = self.plan, self.stages[index], self.peers[index]
        first, parts = self.batches[batch]
        part, delay = parts[number - first], batch - self.version
        if index == 0:
            inputs = Activations.of_data(part.inputs)
        else:
            inputs, news = yield peers.message(index - 1, "activations", number)
            if news:
                stage.updater.hear_from_previous(news)
        if plan.ties:
            turn = number if plan.schedule.asynchronous else batch
            yield from peers.share_tied_weights(turn, delay, version=(self.version, delay))

        began = self.recorder.now(index)
        # Nothing else goes into the seed, so neither the schedule nor the backend can change a dropout mask.
        seed = hash((self.start.seed, self.replica, index, self.start.updates + batch, number - first))
        flight = Flight(seed, part.share, delay)
        if index == self.last_stage:
            flight.objective = Objective(plan.loss_fn, part.target)
        # Where the backward comes next, a replay would save no memory.
        replay = plan.recompute and not (self.todo and self.todo[0] == action._replace(kind=Kind.BACKWARD))
        outputs = self._metered(index, stage.forward, number, flight, inputs, replay)
        if index == self.last_stage:
            if part.share:
                self.recorder.add_loss(batch, outputs.tensors[0], part.share)
            self.recorder.add(action, began, self.version, delay)
        else:
            self.recorder.add(action, began, self.version, delay, outputs.tensors)
            news = plan.guarded and stage.updater.news_for_next()
            peers.send(index + 1, "activations", number, (outputs, news))

    def _backward(self, action: Action) -> Task[None]:
        _, number, index, _ = action
        plan, stage, peers = self.plan, self.stages[index], self.peers[index]
        gradients = None
        if index != self.last_stage:
            gradients, news = yield peers.message(index + 1, "gradients", number)
            if news:
                stage.updater.hear_from_next(news)
        # A remedy needs a tied weight's gradient micro-batch by micro-batch. Otherwise once a batch will do.
        tied_now = plan.ties and plan.schedule.asynchronous
        lent = (yield from peers.collect_tied_gradients(number)) if tied_now else {}

        began, defer = self.recorder.now(index), index in plan.schedule.split_stages
        delay, version = stage.flights[number].delay, stage.flights[number].graph_weights
        gap = self._metered(index, stage.gap, number)
        gradients = self._metered(index, stage.backward, number, gradients, lent, defer)
        self.recorder.add(action, began, self.version, delay, gradients, gap)
        if tied_now:
            peers.return_tied_gradients(number, version)
        if index > 0:
            news = plan.guarded and stage.updater.news_for_previous()
            peers.send(index - 1, "gradients", number, (gradients, news))

    def _weight(self, action: Action) -> None:
        began = self.recorder.now(action.stage)
        self._metered(action.stage, self.stages[action.stage].finish, action.microbatch)
        self.recorder.add(action, began, self.version)

    def _step(self, action: Action) -> Task[None]:
        """All of this worker's stages go through each exchange together, since they may wait for each other."""
        plan, batch = self.plan, action.batch
        if plan.ties and not plan.schedule.asynchronous:
            for peers in self.peers.values():
                peers.return_tied_gradients(batch, peers.stage.borrowed)
            for peers in self.peers.values():
                for parameter, gradient in (yield from peers.collect_tied_gradients(batch)).items():
                    if parameter.grad is None or parameter.grad.is_sparse:
                        add_gradient(parameter, gradient)
                    else:
                        parameter.grad += gradient  # in place, since a tied weight is often the largest
        if plan.replicas > 1:
            for peers in self.peers.values():
                yield from peers.join_replicas(batch)
        norms = {i: stage.updater.measure() for i, stage in self.stages.items()} if plan.guarded else {}
        if plan.agrees_on_norm:
            for index, peers in self.peers.items():
                peers.publish_norm(batch, norms[index])
        for index, stage in self.stages.items():
            self.activity.stage = index
            agreed = (yield from self.peers[index].total_norm(batch)) if plan.agrees_on_norm else None
            began = self.recorder.now(index)
            skipped = self._metered(index, stage.step, norms.get(index), agreed)
            own = action if index == action.stage else action._replace(stage=index)
            self.recorder.add(own, began, self.version, skipped=skipped)
        self.version += 1
        del self.batches[batch]

    def _metered(self, stage: int, function: Callable[..., T], *arguments: Any) -> T:
        if not self.meters:
            return function(*arguments)
        with self.meters[stage]:
            return function(*arguments)
