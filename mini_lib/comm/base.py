"""The interface between workers."""

import os
from collections.abc import Callable, Generator
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

CORES = os.cpu_count() or 1
SPIN_SECONDS = 0.002


class Label(NamedTuple):
    """Names a message, so that none can be taken for another."""

    topic: str
    stage: int  # whose message it is
    number: int  # of the micro-batch, batch or update


class Wait(NamedTuple):
    """A message that a worker needs before it can go on."""

    source: int
    label: Label

    def __str__(self) -> str:
        return f"the {self.label.topic} from stage {self.label.stage} (number {self.label.number})"


T = TypeVar("T")
# Work that needs messages is a generator: `value = yield Wait(...)`. A process can then block at each
# wait, while workers that share a process take turns, and the work itself is written once.
# It may also yield the name of the work that it does next, which only says that this is a good place to switch.
Task = Generator[Wait | str, Any, T]


class Comm:
    """One worker's end of the network. Sends do not block, and messages can be taken in any order."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.inbox: dict[Any, Any] = {}  # by Wait
        self.waiting_for: Wait | None = None

    def send(self, to: int, label: Label, value: Any) -> None:
        if to == self.rank:
            self.inbox[to, label] = value
        else:
            self._post(to, label, value)

    def receive(self, wait: Wait) -> Any:
        self.waiting_for = wait
        while wait not in self.inbox:
            label, value = self._take(wait.source)
            self.inbox[wait.source, label] = value
        self.waiting_for = None
        return self.inbox.pop(wait)

    def run(self, task: Task[T]) -> T:
        """Run a task to its end, blocking wherever it waits."""
        message = None
        while True:
            try:
                wait = task.send(message)
            except StopIteration as end:
                return end.value
            message = self.receive(wait) if isinstance(wait, Wait) else None

    def drain(self) -> None:
        """Finish all traffic. Every worker calls this, once it has received all that was sent to it."""

    def _post(self, to: int, label: Label, value: Any) -> None:
        raise NotImplementedError

    def _take(self, source: int) -> tuple[Label, Any]:
        """The next message from `source`, in the order of sending."""
        raise NotImplementedError


def stay_awake(arrived: Callable[[], Any], workers: int) -> None:
    """Poll for a while before blocking: to wake a sleeping core takes longer than a small stage's pass."""
    if os.name == "posix" and workers <= CORES:
        until = perf_counter() + SPIN_SECONDS
        while not arrived() and perf_counter() < until:
            os.sched_yield()


class PeerLostError(ConnectionError):
    """The worker at the other end has gone, or has been silent for too long."""
