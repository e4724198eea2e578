"""What a worker does about errors. An error in the user's code is a result to report, and ends no process.

The worker drops the batch at hand and all later ones, finishes the earlier ones, and returns the error in its report.
Another worker that waits for a message of the dropped batch gets `PeerStoppedError`, and does the same.
"""

from collections import deque
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mini_lib.comm.base import Comm, PeerLostError, PeerStoppedError, Task, Topic
from mini_lib.comm.collectives import broadcast
from mini_lib.pipeline.audit import compare_replicas
from mini_lib.pipeline.batches.microbatch import BatchPart
from mini_lib.pipeline.config import Config, RunOptions
from mini_lib.pipeline.engine.worker import NextBatch, Worker
from mini_lib.pipeline.loss.joined import JoinedLoss, ProbedLoss
from mini_lib.pipeline.loss.objective import BatchLoss
from mini_lib.pipeline.loss.paths import LossPath, NeedsPathError
from mini_lib.pipeline.loss.watched import WatchedLoss
from mini_lib.pipeline.monitoring import MonitoredStage, Recorder
from mini_lib.pipeline.trace import Report
from mini_lib.scalars import read_all
from mini_lib.schedule import Kind
from mini_lib.schedule.unroll import Instruction

# The updates between two comparisons of the replicas' weights, for each stage that has to read its own from a GPU.
COMPARE_EVERY = 4
LOSSES = {
    LossPath.COUNTED: BatchLoss,
    LossPath.WATCHED: WatchedLoss,
    LossPath.PROBING: ProbedLoss,
    LossPath.JOINED: JoinedLoss,
}


class SupervisedWorker(Worker):
    """The worker that the backends use."""

    stages: Mapping[int, MonitoredStage]
    is_previewing = False  # whether a forward pass is running that the trace does not record

    def __init__(
        self, config: Config, comm: Comm, stages: Mapping[int, MonitoredStage], run: RunOptions
    ) -> None:
        super().__init__(config, comm, stages, run)
        self.recorder = Recorder(self.worker_index, self.replica, stages, run)
        # The kind of loss that has been found to add up, by the sizes of the micro-batches that it was tried on.
        self.tried_losses: dict[tuple[int, ...], Any] = {}
        self.error: Exception | None = None
        self.place_of_error = ""

    def work_and_report(self, next_batch: NextBatch, until: float) -> Task[Report]:
        while True:
            try:
                yield from self.work(next_batch, until)
                break
            except PeerLostError:
                raise
            except Exception as error:
                self._drop_batch(error)
        return self.recorder.take_report(self.steps, self.error)

    def make_loss(self, number: int, part: BatchPart) -> BatchLoss:
        return LOSSES[part.path](self, number, part)

    def step(self, instruction: Instruction) -> Task[None]:
        if self.config.replicas > 1 and instruction.batch % (COMPARE_EVERY * len(self.config.devices)) == 0:
            for index, stage in self.stages.items():
                weights = {
                    name: weight for name, weight in stage.weights.owned.items() if weight.requires_grad
                }
                norms = read_all(weight.detach().norm() for weight in weights.values())
                label = self.channel.label(Topic.WEIGHT_NORMS, index, instruction.batch)
                compare_replicas(
                    weights,
                    norms,
                    (yield from broadcast(self.comm, self.config.ranks_of(index), label, norms)),
                )
        yield from super().step(instruction)

    def update_weights(self, step: Instruction, squared_norms: dict[int, Tensor | None]) -> Task[None]:
        if not self.run.checking:
            yield from super().update_weights(step, squared_norms)

    def is_in_a_pass(self) -> bool:
        """Whether a forward or a backward pass is running, so that an error would break off no message and no step."""
        return self.is_previewing or any(
            last.end is None and last.instruction.kind != Kind.STEP for last in self.recorder.unread[-1:]
        )

    def _drop_batch(self, error: Exception) -> None:
        if isinstance(error, NeedsPathError):
            error = NeedsPathError(*error.args)  # without its traceback, whose frames hold tensors
        if not isinstance(error, PeerStoppedError):
            error.add_note(f"This happened in {self}.")
            self.error, self.place_of_error = error, str(self)
        if self.comm.rank == 0 and self.has_more_batches:
            self.scatter(None)
        failed, self.has_more_batches = self.current, False
        dropped = failed.batch if failed else self.program.batches
        remaining = [*self.todo, *self.program.flush()]
        self.todo = deque(instruction for instruction in remaining if instruction.batch < dropped)
        if failed and failed.kind == Kind.FORWARD and failed.stage < self.last_stage:
            # The next stage must stop waiting for these activations, to send the gradients of the earlier batches.
            self.channel.send(Topic.ACTIVATIONS, failed.microbatch, None, failed.stage, to=failed.stage + 1)

    def __str__(self) -> str:
        """How far the worker has got, for the message about a failure or a time-out."""
        index = self.current.stage if self.current else min(self.stages)
        where = f"stage {index} of replica {self.replica}" if self.replica else f"stage {index}"
        if self.current is None:
            return where
        work = "evaluation" if self.run.evaluating else self.current.kind
        return f"{where}, {work} of micro-batch {self.current.microbatch}"
