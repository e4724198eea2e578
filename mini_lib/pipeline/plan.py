"""Everything about a pipeline that its workers must agree on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from mini_lib.checks import check_callable, check_choice, check_positive
from mini_lib.pipeline.ties import Tie
from mini_lib.schedule import Schedule


@dataclass(frozen=True)
class Plan:
    """The arguments of `Pipeline`, resolved. Ranks number the workers replica by replica."""

    schedule: Schedule
    replicas: int
    devices: list[torch.device]
    ties: list[Tie]
    loss_fn: Callable[[Any, Any], Tensor]
    optimizer: Callable[[list[Any]], Optimizer]
    lr_scheduler: Callable[[Optimizer], LRScheduler] | None
    stash: bool
    recompute: bool
    predict: bool
    autocast: torch.dtype | None
    clip_norm: float | None
    clip_mode: str
    timeout: float

    def __post_init__(self) -> None:
        check_callable("loss_fn", self.loss_fn, "torch.nn.functional.cross_entropy")
        if isinstance(self.loss_fn, torch.nn.Module) and any(
            p.requires_grad for p in self.loss_fn.parameters()
        ):
            raise ValueError(
                "loss_fn has trainable parameters, which no stage would train. Put them in the model."
            )
        check_callable("optimizer", self.optimizer, "lambda params: torch.optim.SGD(params, lr=0.1)")
        if self.lr_scheduler is not None:
            check_callable("lr_scheduler", self.lr_scheduler, "lambda optimizer: StepLR(optimizer, 100)")
        for flag in ("stash", "recompute", "predict"):
            check_choice(flag, getattr(self, flag), (True, False))
        check_choice("autocast", self.autocast, (None, torch.bfloat16, torch.float16))
        if self.clip_norm is not None:
            check_positive("clip_norm", self.clip_norm)
        check_choice("clip_mode", self.clip_mode, ("global", "local", "stale"))
        check_positive("timeout", self.timeout)

    @property
    def world(self) -> int:
        return self.schedule.workers * self.replicas

    @cached_property
    def guarded(self) -> bool:
        """Whether a step clips, or watches for overflow."""
        return self.clip_norm is not None or self.autocast == torch.float16

    @cached_property
    def agrees_on_norm(self) -> bool:
        """Whether each step waits for every stage's gradient norm: to clip by it, or to skip an overflow together."""
        clips = self.clip_norm is not None and self.clip_mode == "global"
        return clips or (self.autocast == torch.float16 and not self.schedule.asynchronous)

    def rank_of(self, stage: int, replica: int) -> int:
        return replica * self.schedule.workers + self.schedule.worker_of[stage]

    def stages_of(self, rank: int) -> list[int]:
        return [
            stage
            for stage, worker in self.schedule.worker_of.items()
            if worker == rank % self.schedule.workers
        ]

    def replica_of(self, rank: int) -> int:
        return rank // self.schedule.workers

    def device_of(self, stage: int, replica: int) -> torch.device:
        return self.devices[replica * self.schedule.stages + stage]

    def home_of(self, rank: int) -> torch.device:
        """The device of a worker's first stage."""
        return self.device_of(self.stages_of(rank)[0], self.replica_of(rank))

    def name_of(self, rank: int) -> str:
        name = " and ".join(f"stage {stage}" for stage in self.stages_of(rank))
        return f"{name} of replica {self.replica_of(rank)}" if self.replicas > 1 else name
