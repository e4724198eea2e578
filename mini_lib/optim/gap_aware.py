"""Gap-Aware (Barkai, Hakimi and Schuster, ICLR 2020): trust a gradient less the further its weight has moved.

Chapter 8 builds it from scratch. For each element of each weight, after update t:

    u = (weights before - weights after) / lr          the inner optimizer's step
    r = 0.999 r + 0.001 u^2                            its mean square
    C = lr_max (sqrt(r / (1 - 0.999^t)) + 1e-8)        a typical step
    G = 1 + |weights now - weights at forward| / C     the penalty: 1 + the gap, counted in typical steps

Each update adds to r, and each stale gradient is divided by its G. A `torch._foreach_` op is the plain op on
every tensor of a list. A complex number counts by its modulus.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, SGD, Adam, Optimizer

from mini_lib.checks import check_choice
from mini_lib.lean import lean_step
from mini_lib.optim.remedy import Group, Remedy, Staleness, check_learning_rates, weights_before
from mini_lib.optim.sutskever import SutskeverSGD

BETA = 0.999
EPSILON = 1e-8
TINY_LR = 1e-18  # the square of a smaller one is out of float32's range
STATE_VERSION = 1


@dataclass  # `GapAware.state_dict` stores these fields under their names
class StepHistory:
    """The running statistics of one parameter group's steps, from which the typical step C is computed."""

    mean_squares: list[Tensor]  # r, in the order and the shapes of the group's parameters
    updates: int = 0  # t
    lr_max: float = 0.0

    def record(self, moves: list[Tensor], group: Group) -> None:
        """Add an update to the history. `moves` are the weights before it minus the weights after it: lr u."""
        lr = float(group["lr"])
        moves = _as_real(moves)
        self.updates += 1
        self.lr_max = max(self.lr_max, lr, float(group.get("initial_lr", 0)))
        torch._foreach_sub_(self.mean_squares, self.mean_squares, alpha=1 - BETA)
        torch._foreach_addcmul_(self.mean_squares, moves, moves, (1 - BETA) / max(lr, TINY_LR) ** 2)

    def inverse_penalties(self, positions: list[int], gaps: list[Tensor]) -> list[Tensor]:
        """1 / G = C / (C + gap), for the parameters at these positions in the group."""
        # C = (sqrt(r) + epsilon bias) lr_max / bias. The last factor is cheaper to take off the gap.
        bias = (1 - BETA**self.updates) ** 0.5
        typical = list(torch._foreach_sqrt([self.mean_squares[position] for position in positions]))
        torch._foreach_add_(typical, EPSILON * bias)
        typical_plus_gap = torch._foreach_add(typical, gaps, alpha=bias / max(self.lr_max, TINY_LR))
        torch._foreach_div_(typical, typical_plus_gap)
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
        check_learning_rates(optimizer, "GapAware")
        if gap == "estimated" and not isinstance(optimizer, (SGD, SutskeverSGD, Adam)):
            name = type(optimizer).__name__
            raise ValueError(f'gap="estimated" knows the steps of SGD and Adam. For {name}, use "measured".')
        self.penalize = penalize
        self.needs_forward_weights = gap == "measured"
        self.histories: dict[int, StepHistory] = {}  # by the position of the parameter group

    def _penalize(self, staleness: Staleness) -> None:
        """Divide the gradients that have just arrived by G, and record the penalties that `step` must apply."""
        for index, history in self.histories.items():
            group = self.param_groups[index]
            positions = [
                position for position, weight in enumerate(group["params"]) if weight.grad is not None
            ]
            if not positions:
                continue
            parameters = [group["params"][position] for position in positions]
            inverses = history.inverse_penalties(positions, self._gaps(parameters, group, staleness))
            if self.penalize == "gradient":
                torch._foreach_mul_([parameter.grad for parameter in parameters], inverses)
            if self.penalize == "update" or group.get("weight_decay"):
                for parameter, inverse in zip(parameters, inverses, strict=True):
                    self._add_penalty(parameter, (1 - inverse).mul_(staleness.loss_weight))

    def _gaps(self, parameters: list[Tensor], group: Group, staleness: Staleness) -> list[Tensor]:
        """The gap of each parameter: |weights now - weights at forward|, measured or estimated."""
        if self.needs_forward_weights:
            gaps = list(torch._foreach_sub(parameters, [staleness.forward_weights[p] for p in parameters]))
        else:
            distance = float(group["lr"]) * staleness.delay
            gaps = [distance * self._estimated_step(parameter, group, staleness) for parameter in parameters]
        gaps = _as_real(gaps)
        torch._foreach_abs_(gaps)
        return gaps

    def _estimated_step(self, parameter: Any, group: Group, staleness: Staleness) -> Tensor:
        """Estimate the step u: from this gradient under SGD, and from the moments under Adam."""
        if not isinstance(self.inner, Adam):
            return parameter.grad.to_dense() / staleness.scale
        state = self.state.get(parameter)
        if not state:
            return torch.zeros_like(parameter)
        bias1, bias2 = (1 - beta ** state["step"].item() for beta in group["betas"])
        mean_square = state.get("max_exp_avg_sq", state["exp_avg_sq"])
        mean = state["exp_avg"]
        if mean.is_complex():  # Adam takes each for a pair of real numbers
            mean, mean_square = torch.view_as_real(mean), torch.view_as_real(mean_square)
        step = mean / bias1 / ((mean_square / bias2).sqrt() + group["eps"])
        return torch.view_as_complex(step) if parameter.is_complex() else step

    @torch.no_grad()
    def step(
        self, closure: Callable[[], Any] | None = None, *, steps_out: dict[Tensor, Tensor] | None = None
    ) -> Any:
        """Take the inner optimizer's step, reduced by the penalties. `steps_out` receives each parameter's u."""
        with torch.enable_grad():
            loss = closure() if closure else None
        before = weights_before(self)
        for index, weights in before.items():
            self._penalize_decay(self.param_groups[index], weights, decoupled=False)
        if isinstance(self.inner, LBFGS):
            self.inner.step(closure)
        else:
            lean_step(self.inner)
        for index, weights in before.items():
            group = self.param_groups[index]
            self._penalize_decay(group, weights, decoupled=True)
            moves = weights  # the copies' memory is reused
            torch._foreach_sub_(moves, group["params"])  # lr u
            self._history(index).record(moves, group)
            for parameter, move in zip(group["params"], moves, strict=True):
                if self.penalize == "update" and parameter in self.penalties:
                    parameter.addcmul_(move, self.penalties[parameter])  # back by 1 - 1 / G of the way
                if steps_out is not None:
                    steps_out[parameter] = move.div_(float(group["lr"]))
        self.penalties.clear()
        return loss

    def _penalize_decay(self, group: Group, before: list[Tensor], decoupled: bool) -> None:
        """Divide the weight decay by G. The inner optimizer applies all of it, so this takes back 1 - 1 / G of it.

        Coupled decay is part of the gradient, so it is corrected before the step. Decoupled decay is
        corrected after it.
        """
        decay = group.get("weight_decay")
        if self.penalize == "update" or not decay:
            return
        always_decoupled = isinstance(self.inner, (torch.optim.Adafactor, torch.optim.Muon))
        if group.get("decoupled_weight_decay", always_decoupled) != decoupled:
            return
        for parameter, weight in zip(group["params"], before, strict=True):
            penalty = self.penalties.get(parameter)
            if penalty is None or parameter.grad is None:
                continue
            if decoupled:
                parameter.addcmul_(weight, penalty, value=float(group["lr"]) * decay)
            else:
                parameter.grad.addcmul_(weight, penalty, value=decay if group.get("maximize") else -decay)

    def _history(self, index: int) -> StepHistory:
        if index not in self.histories:
            zeros = [  # In float16, the squares and the epsilon would round to zero.
                torch.zeros_like(parameter, dtype=torch.promote_types(parameter.real.dtype, torch.float32))
                for parameter in self.param_groups[index]["params"]
            ]
            self.histories[index] = StepHistory(zeros)
        return self.histories[index]

    def state_dict(self) -> dict[str, Any]:
        histories = {index: dict(vars(history)) for index, history in self.histories.items()}
        return {**super().state_dict(), "gap_aware": {"version": STATE_VERSION, "histories": histories}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of this class, or of the inner optimizer alone, which starts the history afresh."""
        state_dict = dict(state_dict)
        own = state_dict.pop("gap_aware", {"version": STATE_VERSION, "histories": {}})
        if own["version"] > STATE_VERSION:
            raise ValueError("This Gap-Aware state is from a newer mini_lib. Upgrade mini_lib to load it.")
        super().load_state_dict(state_dict)
        self.histories = {}
        for index, saved in own["histories"].items():
            history = self._history(index)
            history.updates, history.lr_max = saved["updates"], saved["lr_max"]
            torch._foreach_copy_(history.mean_squares, _as_real(saved["mean_squares"]))


def _as_real(tensors: list[Tensor]) -> list[Tensor]:
    """Replace each complex tensor with its modulus."""
    return [tensor.abs() if tensor.is_complex() else tensor for tensor in tensors]
