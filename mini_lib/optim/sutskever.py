"""SGD with the learning rate inside the momentum buffer, one of the optimizers that chapter 7 can race."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT


class SutskeverSGD(Optimizer):
    """v = momentum v + lr g, then weights -= v (Sutskever et al., ICML 2013).

    torch's SGD keeps lr outside v, so the two part ways when the rate changes. `momentum_correction`
    (Goyal et al., 2017) rescales v by lr / previous lr, which makes them equal again.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        momentum_correction: bool = False,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        for name, value in defaults.items():
            if not value >= 0:
                raise ValueError(f"{name} must be 0 or more; got {value!r}.")
        super().__init__(params, {**defaults, "momentum_correction": momentum_correction})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                self._step_group(parameters, group)
        return loss

    def _step_group(self, parameters: list[Any], group: dict[str, Any]) -> None:
        rate = float(group["lr"])
        # A rate of 0 cannot be divided out again, so a corrected v then stays at a rate of 1, unapplied.
        rate_in_buffer = (rate or 1.0) if group["momentum_correction"] else rate
        velocities, carried = [], []
        for parameter in parameters:
            state = self.state[parameter]
            if not state:
                state.update(velocity=torch.zeros_like(parameter), rate=rate_in_buffer)
            correction = rate_in_buffer / state["rate"] if group["momentum_correction"] else 1.0
            state["rate"] = rate_in_buffer
            velocities.append(state["velocity"])
            carried.append(group["momentum"] * correction)
        torch._foreach_mul_(velocities, carried)
        torch._foreach_add_(velocities, [parameter.grad for parameter in parameters], alpha=rate_in_buffer)
        if group["weight_decay"]:
            torch._foreach_add_(velocities, parameters, alpha=rate_in_buffer * group["weight_decay"])
        if rate == rate_in_buffer:
            torch._foreach_sub_(parameters, velocities)
