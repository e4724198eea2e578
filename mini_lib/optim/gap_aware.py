"""Gap-Aware (Barkai, Hakimi and Schuster, ICLR 2020): trust a gradient less the further its weight has moved.

For each element of each weight, after update t:

    u = (weights before - weights after) / lr      the inner optimizer's step
    r = 0.999 r + 0.001 u^2
    C = lr_max (sqrt(r / (1 - 0.999^t)) + 1e-8)    a typical step
    G = 1 + |weights now - weights at forward| / C
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from mini_lib.checks import check_choice
from mini_lib.lean import lean_step
from mini_lib.optim.remedy import Arrival, Remedy, weights_before
from mini_lib.optim.sutskever import SutskeverSGD

DECAY = 0.999
EPSILON = 1e-8
TINY_RATE = 1e-18  # the square of a smaller one is out of float32's range
STATE_VERSION = 1

# A parameter group, those of its parameters that have a gradient, and 1 / G for each.
Trust = tuple[dict[str, Any], list[Any], list[Any]]


@dataclass
class StepHistory:
    """How large the steps of one parameter group have been."""

    mean_squares: list[Tensor]
    updates: int = 0
    lr_max: float = 0.0

    def record(self, moves: list[Tensor], group: dict[str, Any]) -> None:
        """Count an update that moved the weights by lr u."""
        rate = float(group["lr"])
        self.updates += 1
        self.lr_max = max(self.lr_max, rate, float(group.get("initial_lr", 0)))
        torch._foreach_sub_(self.mean_squares, self.mean_squares, alpha=1 - DECAY)
        torch._foreach_addcmul_(self.mean_squares, moves, moves, (1 - DECAY) / max(rate, TINY_RATE) ** 2)

    def trust(self, places: list[int], gaps: list[Tensor]) -> list[Tensor]:
        """1 / G = C / (C + gap) for some of the parameters, with C's constant factor moved onto the gap."""
        bias = (1 - DECAY**self.updates) ** 0.5
        typical = list(torch._foreach_sqrt([self.mean_squares[place] for place in places]))
        torch._foreach_add_(typical, EPSILON * bias)
        torch._foreach_div_(
            typical, torch._foreach_add(typical, gaps, alpha=bias / max(self.lr_max, TINY_RATE))
        )
        return typical


class GapAware(Remedy):
    """Wrap any torch optimizer so that it divides each stale gradient by its penalty G.

    Args:
        optimizer: The optimizer that takes the steps.
        penalize: "gradient" divides the gradient and the weight decay. "update" divides the step, which
            suits optimizers such as Adam, where a divided gradient is mostly normalised back.
        gap: "measured" compares with a copy of the forward's weights. "estimated" needs no copy: it takes
            the size of one step of SGD or Adam, times the delay.

    A `Pipeline` says which gradients are stale. In a loop of your own, run their backward in `stale`:

    >>> weight = torch.nn.Parameter(torch.zeros(1))
    >>> optimizer = GapAware(torch.optim.SGD([weight], lr=0.5))
    >>> forward_weights = [weight.detach().clone()]
    >>> fresh, late = weight.sum(), weight.sum()
    >>> fresh.backward(); optimizer.step(); optimizer.zero_grad()
    >>> with optimizer.stale(forward_weights):
    ...     late.backward()
    >>> weight.grad  # the weight is one typical step away, so G = 2
    tensor([0.5000])
    """

    def __init__(self, optimizer: Optimizer, penalize: str = "gradient", *, gap: str = "measured") -> None:
        check_choice("penalize", penalize, ("gradient", "update"))
        check_choice("gap", gap, ("measured", "estimated"))
        super().__init__(optimizer)
        if gap == "estimated" and not isinstance(optimizer, (SGD, SutskeverSGD, Adam)):
            name = type(optimizer).__name__
            raise ValueError(f'gap="estimated" knows the steps of SGD and Adam. For {name}, use "measured".')
        self.penalize = penalize
        self.needs_forward_weights = gap == "measured"
        self.histories: dict[int, StepHistory] = {}  # by the position of the parameter group

    def _penalize(self, arrival: Arrival) -> None:
        for group, parameters, trust in self._trust(arrival):
            if self.penalize == "gradient":
                torch._foreach_mul_([parameter.grad for parameter in parameters], trust)
            if self.penalize == "update" or group.get("weight_decay"):
                for parameter, kept in zip(parameters, trust, strict=True):
                    self._add_penalty(parameter, (1 - kept).mul_(arrival.share))

    def _trust(self, arrival: Arrival) -> list[Trust]:
        found = []
        for index, history in self.histories.items():
            group = self.param_groups[index]
            if arrived := [place for place, p in enumerate(group["params"]) if p.grad is not None]:
                parameters = [group["params"][place] for place in arrived]
                found.append(
                    (group, parameters, history.trust(arrived, self._gaps(parameters, group, arrival)))
                )
        return found

    def _gaps(self, parameters: list[Tensor], group: dict[str, Any], arrival: Arrival) -> list[Tensor]:
        if self.needs_forward_weights and arrival.forward_weights:
            moves = list(torch._foreach_sub(parameters, [arrival.forward_weights[p] for p in parameters]))
        else:
            rate = float(group["lr"]) * arrival.delay
            moves = [rate * self._estimated_step(parameter, group, arrival) for parameter in parameters]
        torch._foreach_abs_(moves)
        return moves

    def _estimated_step(self, parameter: Any, group: dict[str, Any], arrival: Arrival) -> Tensor:
        if not isinstance(self.inner, Adam):
            return parameter.grad.to_dense() / (arrival.share * arrival.loss_scale or 1)
        if not (state := self.state.get(parameter)):
            return torch.zeros_like(parameter)
        first, second = (1 - beta ** state["step"].item() for beta in group["betas"])
        mean_square = state.get("max_exp_avg_sq", state["exp_avg_sq"])
        return state["exp_avg"] / first / ((mean_square / second).sqrt() + group["eps"])

    @torch.no_grad()
    def step(
        self, closure: Callable[[], Any] | None = None, *, steps_out: dict[Tensor, Tensor] | None = None
    ) -> Any:
        """Take the inner optimizer's step, less the penalties. `steps_out` receives u by parameter."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        moving = weights_before(self)
        for group, _ in moving:
            self._reduce_coupled_decay(group)
        if isinstance(self.inner, torch.optim.LBFGS):
            self.inner.step(closure)
        else:
            lean_step(self.inner)
        for group, before in moving:
            self._restore_decoupled_decay(group, before)
            moves = before
            torch._foreach_sub_(moves, group["params"])
            self._history(group).record(moves, group)
            for parameter, move in zip(group["params"], moves, strict=True):
                if self.penalize == "update" and parameter in self.penalties:
                    parameter.addcmul_(move, self.penalties[parameter])
                if steps_out is not None:
                    steps_out[parameter] = move.div_(float(group["lr"]))
        self.penalties.clear()
        return loss

    # The inner optimizer applies the whole weight decay. These two take back the penalized part, which
    # leaves decay / G, and exactly the inner optimizer's result where G = 1.

    def _reduce_coupled_decay(self, group: dict[str, Any]) -> None:
        if decay := self._decay(group, decoupled=False):
            for parameter in group["params"]:
                if parameter in self.penalties and parameter.grad is not None:
                    sign = 1 if group.get("maximize") else -1
                    parameter.grad.addcmul_(parameter, self.penalties[parameter], value=sign * decay)

    def _restore_decoupled_decay(self, group: dict[str, Any], before: list[Tensor]) -> None:
        if decay := self._decay(group, decoupled=True):
            for parameter, weight in zip(group["params"], before, strict=True):
                if parameter in self.penalties and parameter.grad is not None:
                    parameter.addcmul_(weight, self.penalties[parameter], value=float(group["lr"]) * decay)

    def _decay(self, group: dict[str, Any], decoupled: bool) -> float:
        always_decoupled = isinstance(self.inner, (torch.optim.Adafactor, torch.optim.Muon))
        applies = (
            self.penalize == "gradient" and group.get("decoupled_weight_decay", always_decoupled) == decoupled
        )
        return group.get("weight_decay", 0) if applies else 0

    def _history(self, group: dict[str, Any]) -> StepHistory:
        index = next(index for index, other in enumerate(self.param_groups) if other is group)
        if index not in self.histories:
            # In float16, the squares and the epsilon would round to zero.
            zeros = [
                torch.zeros_like(p, dtype=torch.promote_types(p.dtype, torch.float32))
                for p in group["params"]
            ]
            self.histories[index] = StepHistory(zeros)
        return self.histories[index]

    def state_dict(self) -> dict[str, Any]:
        histories = {index: dict(vars(history)) for index, history in self.histories.items()}
        return {**super().state_dict(), "gap_aware": {"version": STATE_VERSION, "histories": histories}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of this class, or of the inner optimizer alone, which starts the history afresh."""
        own = state_dict.get("gap_aware", {"version": STATE_VERSION, "histories": {}})
        if own["version"] > STATE_VERSION:
            raise ValueError("This Gap-Aware state is from a newer mini_lib. Upgrade mini_lib to load it.")
        super().load_state_dict({key: value for key, value in state_dict.items() if key != "gap_aware"})
        self.histories = {}
        for index, saved in own["histories"].items():
            history = self._history(self.param_groups[index])
            history.updates, history.lr_max = saved["updates"], saved["lr_max"]
            for mean_square, value in zip(history.mean_squares, saved["mean_squares"], strict=True):
                mean_square.copy_(value)
