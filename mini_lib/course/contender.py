"""One configuration in a comparison of optimizers and staleness mitigations, and its result."""

import dataclasses
import functools
from collections.abc import Sequence

from mini_lib.course.experiment import Progress
from mini_lib.course.metrics import ACCURACY, Metric
from mini_lib.course.names import method_name, optimizer_name
from mini_lib.course.settings import OwnOptimizer, OwnRemedy, Settings, asked_for
from mini_lib.course.tuning import HIGHEST_LR, LOWEST_LR, MOMENTA, Trial

USUAL_MOMENTUM = 0.9
# The numeric fields of a configuration, and the word for each.
NUMBERS = {"rate": "lr", "momentum": "momentum", "stages": "stages", "microbatches": "micro-batches"}


@dataclasses.dataclass(frozen=True)
class Contender:
    """An optimizer, a staleness mitigation and a pipeline's shape, to be compared with others.

    It is like `Settings`, but a learning rate of None is to be tuned, and bad values are refused only when it
    runs. A momentum of None is tuned along with the learning rate, and is 0.9 where that is given.

    >>> print(Contender("adam", "gap-aware-update", name="mine"))
    mine: Adam, Gap-Aware (update), lr tuned, momentum tuned, stages 8, micro-batches 1
    """

    optimizer: str | OwnOptimizer = "sgd"
    remedy: str | OwnRemedy = "stale"
    rate: float | None = None
    momentum: float | None = None
    stages: int = 8
    microbatches: int = 1
    name: str = ""
    colour: str = ""

    @functools.cached_property  # to name the reader's own optimizer, it has to be made
    def kind(self) -> str:
        """The optimizer and the method, in words."""
        return f"{optimizer_name(self.optimizer)}, {method_name(self.remedy)}"

    @functools.cached_property
    def takes_momentum(self) -> bool:
        """Whether the optimizer is given a momentum. The reader's own is not, unless it asks for one."""
        return not callable(self.optimizer) or "momentum" in asked_for(self.optimizer)

    @property
    def momenta(self) -> tuple[float, ...]:
        """The values that the momentum may take: several if it is to be tuned."""
        if self.momentum is None:
            return MOMENTA if self.rate is None and self.takes_momentum else (USUAL_MOMENTUM,)
        return (self.momentum,)

    def shown(self, field: str) -> object:
        """A numeric field as a name or a caption gives it."""
        value = self.momenta[0] if field == "momentum" else getattr(self, field)
        return "tuned" if value is None or (field == "momentum" and len(self.momenta) > 1) else value

    def settings(self, steps: int, rate: float, momentum: float | None = None, seed: int = 0) -> Settings:
        """The settings of one run, by default at the highest momentum. Raises a `ValueError` if a field is bad."""
        momentum = self.momenta[-1] if momentum is None else momentum
        made = Settings(
            self.optimizer, self.remedy, self.stages, rate, momentum, steps, seed, self.microbatches
        )
        if not LOWEST_LR <= rate <= HIGHEST_LR:
            raise ValueError(f"rate must be from {LOWEST_LR:g} to {HIGHEST_LR:g}, not {rate:g}.")
        return made

    def __str__(self) -> str:
        name = f"{self.name}: " if self.name else ""
        fields = [field for field in NUMBERS if field != "momentum" or self.takes_momentum]
        return name + ", ".join([self.kind, *(f"{NUMBERS[field]} {self.shown(field)}" for field in fields)])


@dataclasses.dataclass
class ContenderResult:
    """How one configuration has done so far."""

    contender: Contender
    name: str  # unique within the comparison
    runs: Sequence[Progress] = ()  # one for each seed, once the learning rate is known
    # Each trial's held-out metric, times the metric's sign, so that higher is always better.
    trials: dict[Trial, float] = dataclasses.field(default_factory=dict)
    trial_errors: dict[Trial, str] = dataclasses.field(default_factory=dict)
    problem: str = ""  # why it cannot run
    metric: Metric = ACCURACY
    # The runs that it rests on so far, with the trials and those that raised.
    all_runs: tuple[Progress, ...] = ()

    @property
    def finished(self) -> bool:
        return bool(self.runs) and all(run.finished for run in self.runs)

    @property
    def scores(self) -> list[float]:
        """Each seed's latest value of the metric."""
        return list(map(self.metric.final, self.runs))

    @property
    def diverged_seeds(self) -> int:
        return sum(run.diverged for run in self.runs)


def names_of(contenders: Sequence[Contender]) -> list[str]:
    """A unique name for each configuration: its own, or else its kind and how it differs from others of that kind.

    >>> names_of([Contender(rate=0.1), Contender(rate=0.2), Contender("adam"), Contender("adam")])
    ['SGD, stale, lr 0.1', 'SGD, stale, lr 0.2', 'Adam, stale', 'Adam, stale (2)']
    """
    names: list[str] = []
    for contender in contenders:
        alike = [other for other in contenders if other.kind == contender.kind and not other.name]
        words = [contender.kind]
        for field, word in NUMBERS.items():
            if any(other.shown(field) != contender.shown(field) for other in alike):
                words.append(f"{word} {contender.shown(field)}")
        name = unique = contender.name.strip() or ", ".join(words)
        number = 1
        while unique in names:
            number += 1
            unique = f"{name} ({number})"
        names.append(unique)
    return names
