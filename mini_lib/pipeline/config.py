"""Everything about a pipeline that its workers must agree on.

A *stage* is some consecutive layers. A *worker* runs one stage or several, in the order that the schedule gives it. A
*replica* is a copy of the whole pipeline, and a *rank* is one worker of one replica. With "interleaved":

                 worker 0       worker 1
                 stages 0, 2    stages 1, 3
    replica 0    rank 0         rank 1
    replica 1    rank 2         rank 3
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from mini_lib.checks import check_callable, check_choice, check_positive
from mini_lib.pipeline.checkpoint.tensor_files import Sources
from mini_lib.pipeline.optimizers import MakeOptimizer, make_optimizer
from mini_lib.schedule import Schedule

Metric = Callable[[Any, Any], Any]  # (output, target) -> a number


class Tie(NamedTuple):
    """A weight that two stages use."""

    owner: int
    name: str  # by which the owner knows the weight
    borrower: int
    alias: str  # by which the borrower knows it

    def __str__(self) -> str:
        """This goes into the labels of messages. It names the stage, since one worker may run two borrowers."""
        return f"{self.alias} in stage {self.borrower}"


class RunOptions(NamedTuple):
    """What every worker is told at the start of a run, which is one fit, evaluation, inference or check."""

    seed: int
    earlier_updates: int = 0  # or, for an inference, the batches of earlier inferences
    evaluating: bool = False
    inferring: bool = False  # whether an evaluation returns the model's outputs in place of a score
    checking: bool = False  # whether the run leaves the gradients in place, and makes no optimizer step
    # What an evaluation scores each whole batch with, by name. None stands for the loss.
    metrics: dict[str, Metric | None] | None = None
    is_retry: bool = False  # whether the run continues, on another loss path, from a batch that was dropped
    first_batch: int = 0  # the number of that batch
    start_time: float | None = None  # the time that counts as 0. By default each worker takes its own start.
    memory: bool = False  # whether to meter each stage's memory
    cuda_events: bool = False  # whether a GPU times its own work


@dataclass(frozen=True)
class Config:
    """The arguments of `Pipeline`, resolved and checked."""

    schedule: Schedule
    replicas: int
    devices: list[torch.device]  # of each stage, replica by replica
    ties: list[Tie]
    shared_buffers: set[str]  # the names of those that several stages use
    loss_fn: Callable[[Any, Any], Tensor] | None
    optimizer: MakeOptimizer
    trainable: list[Tensor]  # the parameters of the whole model
    lr_scheduler: Callable[[Optimizer], LRScheduler] | None
    stash: bool
    recompute: bool
    predict: bool
    autocast: torch.dtype | None
    master_weights: bool
    first_loss_scale: float | None  # None unless the passes run in float16
    clip_norm: float | None
    clip_mode: str
    timeout: float
    deferred_batchnorm: bool
    sources: Sources  # where the workers read the weights that stay on the meta device in the user's model
    base: Sources  # where the frozen weights have come from

    def __post_init__(self) -> None:
        if self.loss_fn is not None:
            check_callable("loss_fn", self.loss_fn, "torch.nn.functional.cross_entropy")
        if isinstance(self.loss_fn, nn.Module) and any(
            weight.requires_grad for weight in self.loss_fn.parameters()
        ):
            raise ValueError(
                "loss_fn has trainable parameters, which no stage would train. Put them in the model."
            )
        check_callable("optimizer", self.optimizer, "lambda params: torch.optim.SGD(params, lr=0.1)")
        if self.lr_scheduler is not None:
            check_callable("lr_scheduler", self.lr_scheduler, "lambda optimizer: StepLR(optimizer, 100)")
        for flag in ("stash", "recompute", "predict", "master_weights", "deferred_batchnorm"):
            check_choice(flag, getattr(self, flag), (True, False))
        if self.schedule.double_buffered and not self.stash:
            raise ValueError('schedule="2bw" runs both passes on a stashed version. Leave out stash=False.')
        check_choice("autocast", self.autocast, (None, torch.bfloat16, torch.float16))
        if self.clip_norm is not None:
            check_positive("clip_norm", self.clip_norm)
        check_choice("clip_mode", self.clip_mode, ("global", "local", "stale"))
        check_positive("timeout", self.timeout)

    def __getstate__(self) -> dict[str, Any]:
        """A worker process is sent its optimizers ready made. The functions that made them may hold the whole model."""
        return vars(self) | {"optimizer": None, "lr_scheduler": None, "trainable": []}

    def make_optimizer(self, parameters: list[Tensor]) -> tuple[Optimizer | None, LRScheduler | None]:
        """Call the user's functions for one stage's optimizer and scheduler, and check what they return."""
        optimizer = make_optimizer(self.optimizer, parameters, self.trainable)
        if optimizer is None or self.lr_scheduler is None:
            return optimizer, None
        scheduler = self.lr_scheduler(optimizer)
        if not isinstance(scheduler, LRScheduler):
            raise TypeError(
                "lr_scheduler must return a torch scheduler, as in "
                f"lambda optimizer: StepLR(optimizer, 100); got a {type(scheduler).__name__}."
            )
        return optimizer, scheduler

    @cached_property
    def world(self) -> int:
        """The number of ranks."""
        return self.schedule.workers * self.replicas

    @cached_property
    def model_is_on_meta(self) -> bool:
        """Whether the user's model stays on the meta device, so that the state of the run is in the workers alone."""
        return bool(self.sources)

    @cached_property
    def splits_batches(self) -> bool:
        return self.schedule.microbatches * self.replicas > 1

    @cached_property
    def steps_together(self) -> bool:
        """Whether the stages can wait for each other before a step. The other schedules fill that time with work."""
        return not self.schedule.asynchronous and not self.schedule.splits

    @cached_property
    def needs_total_norm(self) -> bool:
        """Whether a step waits for every stage's gradient norm: to clip by it, or to skip an overflow together."""
        clips_globally = self.clip_norm is not None and self.clip_mode == "global"
        return clips_globally or (self.first_loss_scale is not None and not self.schedule.asynchronous)

    @cached_property
    def stashes_differ_from_live(self) -> bool:
        """Whether stashes are predicted or out of date, so that what a forward pass writes to one cannot be kept."""
        return self.predict or self.schedule.double_buffered

    @cached_property
    def ranks(self) -> list[list[int]]:
        """`ranks[replica][stage]` is the rank that runs that stage."""
        firsts = range(0, self.world, self.schedule.workers)
        return [[first + worker for worker in self.schedule.worker_of.values()] for first in firsts]

    def ranks_of(self, stage: int) -> list[int]:
        """The ranks that run the replicas of one stage."""
        return [ranks[stage] for ranks in self.ranks]

    def stages_of(self, rank: int) -> dict[int, torch.device]:
        """A rank's stages, each with its device."""
        replica, worker = divmod(rank, self.schedule.workers)
        devices = self.devices[replica * self.schedule.stages :]
        return {stage: devices[stage] for stage in self.schedule.stages_of(worker)}

    def device_of(self, rank: int) -> torch.device:
        """The device of a rank's first stage."""
        return next(iter(self.stages_of(rank).values()))

    def name_of(self, rank: int) -> str:
        name = " and ".join(f"stage {stage}" for stage in self.stages_of(rank))
        return f"{name} of replica {rank // self.schedule.workers}" if self.replicas > 1 else name

    def borrowed_by(self, stage: int) -> list[str]:
        """The names of the tied weights that this stage uses and an earlier one owns."""
        return [tie.alias for tie in self.ties if tie.borrower == stage]
