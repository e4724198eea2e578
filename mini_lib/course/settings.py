"""One training run, described by names and numbers."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any, NamedTuple

from torch import nn
from torch.optim import SGD, Adam, AdamW, NAdam, Optimizer

from mini_lib.course.arguments import require_integers
from mini_lib.course.device import sized
from mini_lib.optim import ErrorFeedback, GapAware, Muon, StalenessAware, SutskeverSGD

OPTIMIZERS: dict[str, Any] = {
    "sgd": SGD,
    "sutskever": SutskeverSGD,
    "adam": Adam,
    "adamw": AdamW,
    "nadam": NAdam,
    "muon": Muon,
}
STEPS = sized(400, rehearsal=10)

OwnOptimizer = Callable[..., Optimizer]  # from the parameters, the learning rate, and what it asks for
OwnRemedy = Callable[[Optimizer], Optimizer]


class Method(NamedTuple):
    """What a method does: whether the pipeline flushes, and if it does not, how it mitigates staleness."""

    wrap: OwnRemedy | None = None  # wraps the optimizer in a `Remedy`
    predict: bool = False
    flush: bool = False


METHODS = {
    "synchronous": Method(flush=True),
    "stale": Method(),
    "staleness-aware": Method(StalenessAware),
    "gap-aware": Method(GapAware),
    "gap-aware-update": Method(partial(GapAware, penalize="update")),
    "prediction": Method(predict=True),
    "prediction+gap-aware": Method(GapAware, predict=True),
    "error-feedback": Method(ErrorFeedback),
}


@dataclasses.dataclass(frozen=True)  # `ledger.py` stores these fields under their names
class Settings:
    """The settings of one training run.

    `rate` is the peak learning rate of the schedule in `lr_factor`, and `momentum` is beta1 for the Adam
    family. `optimizer` may be your own function (params, lr) -> optimizer, which can ask for more: see
    `asked_for`. `method` may be your own `Remedy` class, or a function that wraps an optimizer in one.

    >>> Settings(method="stale", stages=3).layers_per_stage(8)
    [2, 3, 3]
    """

    optimizer: str | OwnOptimizer = "sgd"
    method: str | OwnRemedy = "gap-aware"
    stages: int = 8
    rate: float = 0.03
    momentum: float = 0.9
    steps: int = STEPS
    seed: int = 0
    microbatches: int = 1

    def __post_init__(self) -> None:
        for name, value, names in [
            ("optimizer", self.optimizer, OPTIMIZERS),
            ("method", self.method, METHODS),
        ]:
            if not callable(value) and value not in tuple(names):
                raise ValueError(
                    f"{name} must be one of {', '.join(names)}, or a function, not {value!r:.60}."
                )
        require_integers(1, stages=self.stages, steps=self.steps, microbatches=self.microbatches)
        require_integers(0, seed=self.seed)
        if not (isinstance(self.rate, Real) and 0 < self.rate < math.inf):
            raise ValueError(f"rate must be a number above 0, not {self.rate!r}.")
        if not (isinstance(self.momentum, Real) and 0 <= self.momentum < 1):
            raise ValueError(f"momentum must be at least 0 and below 1, not {self.momentum!r}.")

    @property
    def does(self) -> Method:
        """What the method does. With the reader's own `Remedy`, the pipeline does nothing else about staleness."""
        return METHODS[self.method] if isinstance(self.method, str) else Method(self.method)

    @property
    def built_in(self) -> bool:
        """Whether both the optimizer and the method are the library's own."""
        return isinstance(self.optimizer, str) and isinstance(self.method, str)

    def layers_per_stage(self, layers: int) -> list[int]:
        """Near-equal numbers of layers, with the fewest on the first stage."""
        if self.stages > layers:
            raise ValueError(f"stages must be at most the model's {layers} layers, not {self.stages}.")
        return [(layers + stage) // self.stages for stage in range(self.stages)]

    def split(self, model: nn.Sequential) -> list[nn.Module]:
        """Each stage's layers, which keep the names that they have in `model`."""
        ends = accumulate(self.layers_per_stage(len(model)), initial=0)
        return [model[start:end] for start, end in pairwise(ends)]


def asked_for(optimizer: OwnOptimizer) -> list[str]:
    """Those of `stage`, `delay` and `momentum` that the reader's optimizer function requires after (params, lr).

    A parameter that has a default, such as `momentum` in torch's classes, is the function's own choice.

    >>> asked_for(lambda params, lr, delay, momentum=0.5: None)
    ['delay']
    """
    further = list(inspect.signature(optimizer).parameters.values())[2:]
    required = [parameter.name for parameter in further if parameter.default is parameter.empty]
    return [name for name in required if name in ("stage", "delay", "momentum")]


def lr_factor(step: int, steps: int) -> float:
    """The fraction of the peak learning rate at `step`: linear warm-up for a twentieth of the run, then cosine.

    >>> [round(lr_factor(step, 400), 2) for step in (0, 19, 210, 400)]
    [0.05, 1.0, 0.5, 0.0]
    """
    warm_up = steps // 20
    if step < warm_up:
        return (step + 1) / warm_up
    return (1 + math.cos(math.pi * min(1, (step - warm_up) / (steps - warm_up)))) / 2
