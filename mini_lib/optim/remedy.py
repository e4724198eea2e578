"""What the optimizers that correct for staleness have in common."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer


class Arrival(NamedTuple):
    """How the gradient that has just been computed came about."""

    forward_weights: Mapping[Tensor, Tensor] | None
    delay: int
    share: float
    loss_scale: float


class Remedy(Optimizer):
    """Wraps an optimizer to deal with stale gradients. To write one, subclass this and define `correct`.

    It shares the optimizer's parameter groups and state, so that schedulers reach both.

    >>> class Halve(Remedy):
    ...     def correct(self, gradient, weight, forward_weight, delay):
    ...         return gradient / 2**delay
    >>> weight = torch.nn.Parameter(torch.zeros(1))
    >>> optimizer = Halve(torch.optim.SGD([weight], lr=0.1))
    >>> with optimizer.stale([weight.detach().clone()], delay=2):
    ...     weight.sum().backward()
    >>> weight.grad
    tensor([0.2500])
    """

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, Remedy):
            name = type(self).__name__
            raise TypeError(
                f"optimizer must be a plain torch optimizer, as in {name}(torch.optim.SGD(params, lr=0.1)); "
                f"got a {type(optimizer).__name__}."
            )
        self.inner = optimizer
        # The part of the coming update that its stale gradients lose, by parameter. A fresh gradient
        # adds nothing, so micro-batches and replicas combine by a plain sum.
        self.penalties: dict[Tensor, Any] = {}
        super().__setstate__({})  # torch's hooks, without a second set of parameter groups

    param_groups = property(lambda self: self.inner.param_groups)
    state = property(lambda self: self.inner.state)
    defaults = property(lambda self: self.inner.defaults)

    @cached_property
    def needs_forward_weights(self) -> bool:
        """Whether a pipeline must keep a copy of each forward's weights. A subclass may set it."""
        return self._corrects

    @property
    def _corrects(self) -> bool:
        return type(self).correct is not Remedy.correct

    def correct(self, gradient: Tensor, weight: Tensor, forward_weight: Any, delay: int) -> Tensor:
        """What to use in place of one parameter's `gradient`, which was taken `delay` updates ago.

        Since then the parameter has moved from `forward_weight` to `weight`. Change neither. The gradient is
        that of one micro-batch's mean loss, with no loss scale on it.
        """
        return gradient

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self.penalties.clear()
        return self.inner.step(closure) if closure else self.inner.step()  # a short optimizer may take none

    @contextmanager
    def stale(
        self,
        forward_weights: Iterable[Tensor] | Mapping[Tensor, Tensor] | None = None,
        *,
        delay: int = 1,
        share: float = 1.0,
        loss_scale: float = 1.0,
    ) -> Iterator[None]:
        """Treat the gradients that arrive inside this block as stale, and add them to those already there.

        Args:
            forward_weights: Copies of the weights that the forward pass used: in the order of the
                optimizer's parameters, or as a dict from parameter to copy.
            delay: The number of updates since that forward pass.
            share: The weight of this micro-batch's loss in its batch.
            loss_scale: The factor on the loss, under float16.
        """
        parameters = parameters_of(self)
        arrival = Arrival(self._by_parameter(forward_weights, parameters), delay, share, loss_scale)
        earlier = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        try:
            yield
            with torch.no_grad():
                self._penalize(arrival)
                if self._corrects and share:
                    self._correct_each(parameters, arrival)
        finally:
            for parameter, gradient in zip(parameters, earlier, strict=True):
                add_gradient(parameter, gradient)

    def _by_parameter(self, weights: Any, parameters: list[Tensor]) -> Mapping[Tensor, Tensor] | None:
        if weights is None and not self.needs_forward_weights:
            return None
        if not isinstance(weights, Mapping):
            copies = list(() if weights is None else weights)
            weights = dict(zip(parameters, copies, strict=True)) if len(copies) == len(parameters) else {}
        if any(p not in weights or not _is_copy(weights[p], p) for p in parameters):
            raise ValueError(
                "forward_weights needs a copy of each of the optimizer's parameters, such as "
                "[p.detach().clone() for p in params] taken at the forward pass."
            )
        return weights

    def _penalize(self, arrival: Arrival) -> None:
        """The hook of the built-in remedies, which handle all of a stage's gradients at once."""
        if not self._corrects:
            name = type(self).__name__
            raise NotImplementedError(
                f"{name} must define correct(self, gradient, weight, forward_weight, delay)."
            )

    def _correct_each(self, parameters: list[Tensor], arrival: Arrival) -> None:
        scale, forward_weights = arrival.share * arrival.loss_scale, arrival.forward_weights or {}
        for weight in parameters:
            if weight.grad is None:
                continue
            corrected = self.correct(weight.grad / scale, weight, forward_weights.get(weight), arrival.delay)
            if not isinstance(corrected, Tensor) or corrected.shape != weight.shape:
                raise TypeError(
                    f"{type(self).__name__}.correct must return a tensor of the gradient's shape."
                )
            # A remedy that clips or masks must not hide an overflow from the loss scaling.
            weight.grad = (
                corrected * scale if arrival.loss_scale == 1 else corrected * scale + 0 * weight.grad
            )

    def _add_penalty(self, parameter: Tensor, part: Tensor | float) -> None:
        self.penalties[parameter] = self.penalties[parameter] + part if parameter in self.penalties else part

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.penalties.clear()
        self.inner.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.inner.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.inner.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        # A scheduler plants a `step` here that is bound to this very object.
        return {name: value for name, value in vars(self).items() if name != "step"}


def _is_copy(weight: Tensor, parameter: Tensor) -> bool:
    """A mere reference to the live parameter would silently make the gap zero."""
    return weight.shape == parameter.shape and weight.untyped_storage() is not parameter.untyped_storage()


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def weights_before(optimizer: Optimizer) -> list[tuple[dict[str, Any], list[Tensor]]]:
    """Each group that the coming update can move, with a copy of its weights to measure that move by."""
    return [
        (group, [parameter.data.clone() for parameter in group["params"]])
        for group in optimizer.param_groups
        if group["lr"] > 0 and any(parameter.grad is not None for parameter in group["params"])
    ]


def add_gradient(parameter: Tensor, gradient: Tensor | None) -> None:
    """Accumulate into `parameter.grad` as autograd does."""
    if gradient is not None:
        parameter.grad = gradient if parameter.grad is None else gradient + parameter.grad
