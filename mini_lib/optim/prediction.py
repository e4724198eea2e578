"""Weight prediction (chapter 9): run the forward pass on the weights that its gradient is expected to meet."""

import copy
import warnings
from collections import deque
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from mini_lib.lean import lean_step
from mini_lib.optim.error_feedback import ErrorFeedback
from mini_lib.optim.gap_aware import GapAware
from mini_lib.optim.remedy import Group, check_learning_rates, parameters_of, weights_before

MOMENTUM_KEYS = ("betas", "momentum", "beta1")  # where a parameter group may have it


class WeightPredictor:
    """Predicts where momentum alone carries the weights in the next n updates:

        weights - u (lr_1 b + lr_2 b^2 + ... + lr_n b^n)

    u is the last step divided by its learning rate, and b the momentum (beta1 for Adam). Call this object's
    `step` in place of the optimizer's, and step the scheduler after it as usual.
    """

    def __init__(self, optimizer: Optimizer, scheduler: LRScheduler | None = None) -> None:
        check_learning_rates(optimizer, "Weight prediction")
        if isinstance(optimizer, ErrorFeedback):
            raise ValueError(
                "ErrorFeedback already moves the weights ahead, so weight prediction would go twice as far. "
                "Leave out one of the two."
            )
        if not all(group.keys() & MOMENTUM_KEYS for group in optimizer.param_groups):
            name = type(getattr(optimizer, "inner", optimizer)).__name__
            warnings.warn(
                f"Weight prediction finds no momentum in {name}, so it predicts no move. If there is one, "
                'put it in each parameter group as "momentum". Otherwise leave out predict=True.',
                stacklevel=2,
            )
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.steps: dict[Tensor, Tensor] = {}  # u, by parameter
        self._lrs: deque[list[float]] = deque()  # for each coming update, each group's learning rate
        self._scheduler_copy: LRScheduler  # runs ahead to fill `_lrs`, and is made when that is first needed

    @torch.no_grad()
    def step(self) -> None:
        """Step the optimizer, and remember the step that it took."""
        if isinstance(self.optimizer, GapAware):
            lean_step(self.optimizer, steps_out=self.steps)  # it knows the step before its penalty
        else:
            before = weights_before(self.optimizer)
            lean_step(self.optimizer)
            for index, weights in before.items():
                group = self.optimizer.param_groups[index]
                torch._foreach_sub_(weights, group["params"])
                torch._foreach_div_(weights, float(group["lr"]))
                self.steps.update(zip(group["params"], weights, strict=True))
        if self._lrs:
            self._lrs.popleft()

    def predict(self, delay: int) -> dict[Tensor, Tensor]:
        """A copy of each parameter as it should be `delay` updates from now."""
        lrs = self._coming_lrs(delay)
        predicted = {}
        for index, group in enumerate(self.optimizer.param_groups):
            momentum = momentum_of(group)
            distance = sum(lr[index] * momentum**ahead for ahead, lr in enumerate(lrs, start=1))
            for parameter in group["params"]:
                weight, step = parameter.detach(), self.steps.get(parameter)
                moved = weight.clone() if step is None else weight.sub(step, alpha=distance)
                predicted[parameter] = moved.to(weight.dtype)  # a master weight's step is float32
        return predicted

    def _coming_lrs(self, count: int) -> list[list[float]]:
        """Each group's learning rate in each of the next `count` updates.

        A scheduler reveals them only by being stepped, so a copy of it runs ahead, on copies of the groups.
        """
        now = _lrs_of(self.optimizer)
        if self.scheduler is None or isinstance(self.scheduler, ReduceLROnPlateau):  # it cannot be foreseen
            return [now] * count
        if not self._lrs or self._lrs[0] != now:
            groups = [{**group, "lr": float(group["lr"])} for group in self.optimizer.param_groups]
            dummy_optimizer = SimpleNamespace(param_groups=groups, step=self.optimizer.step, _opt_called=True)
            self._scheduler_copy = copy.deepcopy(self.scheduler, {id(self.optimizer): dummy_optimizer})
            self._lrs = deque([now])
        while len(self._lrs) < count:
            self._scheduler_copy.step()
            self._lrs.append(_lrs_of(self._scheduler_copy.optimizer))
        return list(self._lrs)[:count]

    def state_dict(self) -> dict[str, Any]:
        return {"steps": [self.steps.get(parameter) for parameter in parameters_of(self.optimizer)]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pairs = zip(parameters_of(self.optimizer), state["steps"], strict=True)
        self.steps = {
            parameter: step.to(parameter, copy=True) for parameter, step in pairs if step is not None
        }
        self._lrs.clear()


def momentum_of(group: Group) -> float:
    """A parameter group's momentum or beta1, and 0 if it has none."""
    momentum = group["betas"][0] if "betas" in group else group.get("momentum", group.get("beta1"))
    return float(momentum or 0)


def _lrs_of(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]
