"""From a stage's gradients to its next weights: remedy, unscale, clip, step."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from mini_lib.lean import NO_CONTEXT, lean_step
from mini_lib.optim import WeightPredictor
from mini_lib.optim.remedy import Remedy, parameters_of
from mini_lib.pipeline.guards import LossScale, StaleNorms, clip, squared_norm
from mini_lib.pipeline.plan import Plan
from mini_lib.pipeline.weights import Version
from mini_lib.tree import map_tensors

News = tuple[Any, float]  # a sum of squared norms, and a loss scale


class Updater:
    def __init__(self, parameters: list[Tensor], device: torch.device, plan: Plan) -> None:
        self.parameters = parameters
        self.device = device
        self.plan = plan
        self.optimizer = _make_optimizer(plan, parameters) if parameters else None
        self.remedy = self.optimizer if isinstance(self.optimizer, Remedy) else None
        self.scheduler = _make_scheduler(plan, self.optimizer) if self.optimizer else None
        predicts = plan.predict and plan.schedule.asynchronous
        self.predictor = (
            WeightPredictor(self.optimizer, self.scheduler) if predicts and self.optimizer else None
        )
        self.scale = LossScale() if plan.autocast == torch.float16 else None
        self.norms = StaleNorms()

    @property
    def needs_forward_weights(self) -> bool:
        return self.remedy is not None and self.remedy.needs_forward_weights

    def predict(self, delay: int) -> Version:
        return self.predictor.predict(delay) if self.predictor else {}

    def loss_scale(self) -> float:
        return self.scale.in_force() if self.scale else 1.0

    def arriving(self, forward_weights: Version, delay: int, share: float) -> AbstractContextManager[None]:
        """Surrounds a backward pass, so that a remedy sees each micro-batch's gradient on its own."""
        if self.remedy is None or not delay:
            return NO_CONTEXT
        return self.remedy.stale(
            forward_weights or None, delay=delay, share=share, loss_scale=self.loss_scale()
        )

    def news_for_next(self) -> News:
        return self.norms.before + self.norms.own, self.scale.lowest_wish if self.scale else 1.0

    def news_for_previous(self) -> News:
        return self.norms.after + self.norms.own, self.loss_scale()

    def hear_from_previous(self, news: News) -> None:
        self.norms.before = self._here(news[0])
        if self.scale:
            self.scale.wish_before = news[1]

    def hear_from_next(self, news: News) -> None:
        self.norms.after = self._here(news[0])
        if self.scale:
            self.scale.current = news[1]

    def measure(self) -> Tensor:
        """Unscale the gradients, and return their squared norm for the guards. Overflow makes it infinite."""
        gradients = self._gradients()
        if self.scale and gradients:
            torch._foreach_div_(gradients, self.scale.in_force())
        return squared_norm(gradients, self.device)

    def step(self, own_norm: Tensor | None, agreed_norm: Tensor | None) -> bool:
        """Update the weights, given squared norms: this stage's, and the model's if the stages have agreed on it.

        Returns whether an overflow made it skip the update.
        """
        overflowed = False
        if own_norm is not None:
            known = own_norm if agreed_norm is None else agreed_norm
            if self.scale:
                overflowed = not known.isfinite()  # waits for the device, as GradScaler does
                self.scale.update(overflowed)
            if overflowed:
                self.zero_grad()  # the step below then moves nothing, and the scheduler goes on
            elif self.plan.clip_norm:
                clip(self._gradients(), self._clipping_norm(own_norm, known), self.plan.clip_norm)
        if self.predictor:
            self.predictor.step()
        elif self.optimizer:
            lean_step(self.optimizer)
        if self.scheduler:
            self.scheduler.step()
        self.zero_grad()
        return overflowed

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        if self.remedy:
            self.remedy.penalties.clear()

    def state_dict(self) -> dict[str, Any]:
        state = {name: part.state_dict() for name, part in self._torch_parts().items()}
        guards = {"norms": dict(vars(self.norms)), "scale": self.scale and dict(vars(self.scale))}
        return {"setup": self._setup(), **state, **guards}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = map_tensors(
            Tensor.clone, state
        )  # torch would adopt the tensors, and replicas would share them
        for name, part in self._torch_parts().items():
            part.load_state_dict(state[name])
        self.norms = StaleNorms(**{name: self._here(norm) for name, norm in state["norms"].items()})
        self.scale = state["scale"] and LossScale(**state["scale"])

    def _setup(self) -> dict[str, Any]:
        """What a saved state must share with this updater to be loaded into it."""
        optimizer = type(self.optimizer).__name__
        groups = self.optimizer.param_groups if self.optimizer else []
        return {
            "optimizer": f"{optimizer}({type(self.remedy.inner).__name__})" if self.remedy else optimizer,
            "parameter groups": [len(group["params"]) for group in groups],
            "lr_scheduler": self.scheduler and type(self.scheduler).__name__,
            "predict": self.predictor is not None,
            "float16": self.scale is not None,
        }

    def _torch_parts(self) -> dict[str, Any]:
        parts = {"optimizer": self.optimizer, "scheduler": self.scheduler, "predictor": self.predictor}
        return {name: part for name, part in parts.items() if part is not None}

    def _clipping_norm(self, own: Tensor, agreed: Tensor) -> Tensor:
        if self.plan.clip_mode == "stale":
            self.norms.own = own
            return self.norms.before + own + self.norms.after
        return agreed if self.plan.clip_mode == "global" else own

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def _here(self, norm: Any) -> Any:
        return norm.to(self.device) if isinstance(norm, Tensor) else norm


def _make_optimizer(plan: Plan, parameters: list[Tensor]) -> Optimizer:
    optimizer = plan.optimizer(list(parameters))
    if not isinstance(optimizer, Optimizer) or not set(parameters_of(optimizer)) <= set(parameters):
        raise TypeError(
            "optimizer must return a torch optimizer over the parameters that it is given, and no others, "
            "as in lambda params: torch.optim.SGD(params, lr=0.1)."
        )
    if isinstance(getattr(optimizer, "inner", optimizer), torch.optim.LBFGS):
        raise TypeError(
            "optimizer returned LBFGS, which must run the whole model again in its step. Use another."
        )
    return optimizer


def _make_scheduler(plan: Plan, optimizer: Optimizer) -> LRScheduler | None:
    if plan.lr_scheduler is None:
        return None
    scheduler = plan.lr_scheduler(optimizer)
    if not isinstance(scheduler, LRScheduler) or isinstance(scheduler, ReduceLROnPlateau):
        raise TypeError(
            "lr_scheduler must return a torch scheduler that steps without a metric, as in "
            f"lambda optimizer: StepLR(optimizer, 100); got a {type(scheduler).__name__}."
        )
    return scheduler
