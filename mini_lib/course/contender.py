"""One entry in a comparison of optimizers and remedies."""

import dataclasses
from collections.abc import Sequence

from mini_lib.course.experiment import Progress
from mini_lib.course.names import method_name, optimizer_name
from mini_lib.course.settings import OwnOptimizer, OwnRemedy, Settings

LOWEST_RATE, HIGHEST_RATE = 1e-8, 1e3


@dataclasses.dataclass(frozen=True)
class Contender:
    """Like `Settings`, but a `rate` of None is to be tuned, and bad values wait until the contender is run.

    >>> print(Contender("adam", "gap-aware-update", name="mine"))
    mine: Adam, Gap-Aware (update), rate tuned, momentum 0.9, stages 8, micro-batches 1
    """

    optimizer: str | OwnOptimizer = "sgd"
    remedy: str | OwnRemedy = "stale"
    rate: float | None = None
    momentum: float = 0.9
    stages: int = 8
    microbatches: int = 1
    name: str = ""
    colour: str = ""

    @property
    def kind(self) -> str:
        return f"{optimizer_name(self.optimizer)}, {method_name(self.remedy)}"

    def settings(self, steps: int, rate: float, seed: int = 0) -> Settings:
        made = Settings(
            self.optimizer, self.remedy, self.stages, rate, self.momentum, steps, seed, self.microbatches
        )
        if not LOWEST_RATE <= rate <= HIGHEST_RATE:
            raise ValueError(f"rate must be from {LOWEST_RATE:g} to {HIGHEST_RATE:g}, not {rate:g}.")
        return made

    def as_trained(self) -> "Contender":
        """Without what changes only the picture. A synchronous run learns the same however it is cut."""
        bare = dataclasses.replace(self, name="", colour="")
        if self.remedy != "synchronous":
            return bare
        # The reader's optimizer sees a stage's weights together, so its depth may matter.
        return dataclasses.replace(
            bare, microbatches=1, stages=self.stages if callable(self.optimizer) else 1
        )

    def __str__(self) -> str:
        name = f"{self.name}: " if self.name else ""
        momentum = "" if callable(self.optimizer) else f"momentum {self.momentum}, "
        cut = f"stages {self.stages}, micro-batches {self.microbatches}"
        return f"{name}{self.kind}, rate {'tuned' if self.rate is None else self.rate}, {momentum}{cut}"


@dataclasses.dataclass(frozen=True)
class Standing:
    """How a contender has done so far, under a name that no other has."""

    contender: Contender
    name: str
    runs: Sequence[Progress] = ()  # one for each seed, once its rate is known
    trials: dict[float, float] = dataclasses.field(default_factory=dict)  # held-out accuracy by rate
    problem: str = ""

    @property
    def finished(self) -> bool:
        return bool(self.runs) and all(run.finished for run in self.runs)


def names_of(contenders: Sequence[Contender]) -> list[str]:
    """Each one's name, or else what it is and how it differs from others of its kind.

    >>> names_of([Contender(rate=0.1), Contender(rate=0.2), Contender("adam"), Contender("adam")])
    ['SGD, stale, rate 0.1', 'SGD, stale, rate 0.2', 'Adam, stale', 'Adam, stale (2)']
    """
    kinds, names = [each.kind for each in contenders], list[str]()
    for contender, kind in zip(contenders, kinds, strict=True):
        alike = [
            other for other, its in zip(contenders, kinds, strict=True) if its == kind and not other.name
        ]
        words = [kind]
        for field in ("rate", "momentum", "stages", "microbatches"):
            if any(getattr(other, field) != (value := getattr(contender, field)) for other in alike):
                words.append(f"{field} {'tuned' if value is None else value}")
        name = free = contender.name.strip() or ", ".join(words)
        for number in range(2, len(contenders) + 1):
            free = f"{name} ({number})" if free in names else free
        names.append(free)
    return names
