"""A run of Qi et al. 2024 (tables 3, 4 and 9).

The paper gives the time of each pass, so its runs can be simulated with nothing fitted.
"""

from functools import partial
from typing import NamedTuple

from mini_lib.checks import check_choice
from mini_lib.schedule import Costs, Timeline, named, simulate
from mini_lib.schedule.unroll import schedule_of

SCHEDULES = ("1f1b", "interleaved", "zero-bubble")  # the paper's 1F1B, 1F1B-I and ZB-1p


class ProfiledRun(NamedTuple):
    """A published run. Its times are those of one GPU on one micro-batch, in milliseconds."""

    name: str
    blocks: int
    gpus: int
    microbatch_size: int
    microbatches: int
    forward: float
    backward: float  # the input's gradient alone
    weight: float
    transfer: float
    measured: tuple[float, float, float]  # samples per second for each GPU, under each of SCHEDULES

    def timeline(self, schedule: str, blocking: bool = False) -> Timeline:
        """Simulate the run under `schedule`.

        With `blocking`, a GPU waits for each send and each receive to finish, as in Megatron-LM's schedules.
        """
        check_choice("schedule", schedule, SCHEDULES)
        # A chunk is one block, or the embedding, or the head.
        chunks = (self.blocks + 2) // self.gpus if schedule == "interleaved" else 1
        waits, transfer = (2 * self.transfer, 0) if blocking else (0, self.transfer)
        both = self.backward + self.weight
        costs = Costs(self.forward / chunks + waits, both / chunks + waits, 0, transfer, self.weight / both)
        make_actions = partial(named.interleaved, chunks=chunks) if chunks > 1 else named.SCHEDULES[schedule]
        # `make_schedule` would check these actions by simulating them, and so double the wait.
        return simulate(schedule_of(make_actions(chunks * self.gpus, self.microbatches)), costs=costs)

    def error(self, schedule: str, blocking: bool = False) -> float:
        """Return the relative error of the simulated throughput against the measured one."""
        return (
            self.throughput(self.timeline(schedule, blocking)) / self.measured[SCHEDULES.index(schedule)] - 1
        )

    def throughput(self, timeline: Timeline) -> float:
        """Return the samples per second for each GPU that `timeline` implies."""
        return 1000 * self.microbatches * self.microbatch_size / self.gpus / timeline.duration


PROFILED_RUN = ProfiledRun(
    name="14.6B",
    blocks=46,
    gpus=16,
    microbatch_size=1,
    microbatches=48,
    forward=11.347,
    backward=11.248,
    weight=8.132,
    transfer=0.377,
    measured=(1.40, 1.54, 1.61),
)
