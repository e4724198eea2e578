"""Predict a plan's memory and time, and search for the fastest plan within a budget."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import accumulate, pairwise, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mini_lib.checks import check_choice, check_count, check_positive
from mini_lib.memory import KINDS
from mini_lib.pipeline.backends.placement import BACKENDS
from mini_lib.planner.moments import moments, recomputed_forwards
from mini_lib.planner.parts import Parts, Setting
from mini_lib.planner.profile import Profile
from mini_lib.schedule import SCHEDULES, Costs, Schedule, make_schedule, simulate
from mini_lib.schedule.named import read_name, stages_for

SYNCHRONOUS = ("gpipe", "1f1b", "interleaved", "zero-bubble", "zb-v", "v-half")
SIMPLE = ("sequential", "gpipe", "1f1b")  # these win a tie: no stale weights, split backward or shared device
BANDWIDTH = 1e10  # bytes a second across a cut
TIE = 1 + 1e-9  # times within this factor differ by rounding alone
MIB = 2**20


class Plan(NamedTuple):
    """Keyword `arguments` for `Pipeline`, and what they are predicted to cost."""

    arguments: dict[str, Any]
    memory: list[dict[str, int]]  # each stage's peak, divided into kinds
    seconds: float  # for an update, simulated with a device for each worker

    @property
    def peaks(self) -> list[int]:
        """The most bytes that each stage holds at once."""
        return [sum(kinds.values()) for kinds in self.memory]


def predict_plan(
    profile: Profile,
    stages: Sequence[int],
    schedule: str = "async",
    microbatches: int = 1,
    recompute: bool = False,
    autocast: torch.dtype | None = None,
    *,
    bandwidth: float = BANDWIDTH,
    backend: str = "local",
) -> Plan:
    """Predict the memory and time of a `Pipeline` with these arguments. `stages` lists each stage's layer count."""
    layer_count, setting = len(profile.layers), (microbatches, autocast)
    for layers in stages if isinstance(stages, Sequence) else ():
        check_count("Each entry of stages", layers)
    if not isinstance(stages, Sequence) or sum(stages) != layer_count:
        raise ValueError(f"stages must list the layers in each stage, {layer_count} in all; got {stages!r}.")
    read_name(schedule)
    check_choice("(microbatches, autocast) for this profile:", setting, profile.settings)
    candidate = _Candidate(profile, schedule, len(stages), setting, recompute, backend, bandwidth)
    return candidate.plan(cuts=[0, *accumulate(stages)])


def pick_plan(
    profile: Profile,
    workers: int,
    budget: float = math.inf,
    *,
    schedules: Sequence[str] = SYNCHRONOUS,
    bandwidth: float = BANDWIDTH,
    backend: str = "local",
) -> Plan:
    """The fastest plan found for `workers` devices that have `budget` bytes each.

    "async" and "2bw" change the result of training, so they are tried only if `schedules` names them.

    >>> from mini_lib.planner import profile_model
    >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    >>> batch, loss_fn = (torch.ones(4, 8), torch.ones(4, 8)), torch.nn.functional.mse_loss
    >>> plan = pick_plan(profile_model(model, batch, loss_fn, torch.optim.Adam), workers=2, budget=3000)
    >>> plan.arguments["stages"], max(plan.peaks) <= 3000
    ([1, 1], True)
    """
    check_count("workers", workers)
    check_positive("budget", budget)
    if isinstance(schedules, str) or not schedules:
        raise ValueError(f'schedules must be a list of names, such as ["1f1b"]; got {schedules!r}.')
    # The simplest come first, and so win a tie, in whichever order they were given.
    names = sorted(
        schedules, key=lambda name: (list(SCHEDULES).index(read_name(name, "schedules entry")[0]), name)
    )
    candidates = [
        _Candidate(profile, name, stages_for(name, workers), setting, recompute, backend, bandwidth)
        for name, setting, recompute in product(names, profile.settings, (False, True))
        if stages_for(name, workers) <= len(profile.layers)
    ]
    if not candidates:
        raise ValueError(
            f"workers={workers} needs more stages than the model has layers, {len(profile.layers)}. Use fewer."
        )

    ranked, fastest = [], math.inf
    # The later candidates tend to be faster, and a fast plan that is found early spares many simulations.
    for position, candidate in reversed(list(enumerate(candidates))):
        for cuts, times in candidate.fitting_cuts(budget):
            if max(times) > fastest * TIE:  # the slowest stage only gets slower from here on
                break
            if max(candidate.on_same_device(times)) > fastest * TIE:  # no plan beats its busiest worker
                continue
            plan = candidate.plan(cuts)
            fastest = min(fastest, plan.seconds)
            is_complex = plan.arguments["schedule"] not in SIMPLE
            ranked.append((is_complex, max(candidate.on_same_device(plan.peaks)), position, cuts, plan))
    if not ranked:
        raise ValueError(_explain_too_big(profile, candidates, budget))
    return next(plan for *_, plan in sorted(ranked) if plan.seconds <= fastest * TIE)


class _Candidate:
    """All the choices of a plan except its cuts.

    Its tables are indexed by [stage, start, end]: the value for that stage if it had the layers start to end - 1.
    A list of `cuts` has the first layer of each stage, and then the number of layers.
    """

    def __init__(
        self,
        profile: Profile,
        name: str,
        stages: int,
        setting: Setting,
        recompute: bool,
        backend: str,
        bandwidth: float,
    ) -> None:
        check_positive("bandwidth", bandwidth)
        check_choice("backend", backend, BACKENDS)
        microbatches, autocast = setting
        self.arguments: dict[str, Any] = {
            "schedule": name,
            "microbatches": microbatches,
            "recompute": recompute,
            "autocast": autocast,
        }
        if backend != "local":  # the default is left out, so that a caller can still add a backend
            self.arguments["backend"] = backend
        if not profile.master_weights:
            self.arguments["master_weights"] = False
        self.bandwidth, self.sizes = bandwidth, profile.tables[setting]
        self.schedule, self.counts, self.recomputed = _walk_schedule(
            name, stages, microbatches, recompute, backend == "local"
        )

    def times(self) -> Tensor:
        """The table of the seconds that a stage works in each update."""
        parts = Parts(*self.sizes)
        per_microbatch = (1 + self.recomputed[:, None, None]) * parts.forward_seconds + parts.backward_seconds
        return self.schedule.microbatches * per_microbatch + parts.step_seconds

    def budgets(self) -> Tensor:
        """The table of the memory budget that a stage's device needs.

        Stages on one device divide its budget in proportion to their peaks at the fastest cuts. An even division
        would not do: under a V-shaped schedule, one of them holds far more than the other.
        """
        peaks = torch.stack([torch.tensordot(counts, self.sizes, 1).amax(0) for counts in self.counts])
        if self.schedule.workers < self.schedule.stages:
            _, cuts = _best_cuts(self.times())
            own = [max(peak, 1) for peak in _entries(peaks, cuts)]
            for stage, total in enumerate(self.on_same_device(own)):
                peaks[stage] *= total / own[stage]
        return peaks

    def fitting_cuts(self, budget: float) -> Iterator[tuple[list[int], list[float]]]:
        """Yield the best cuts within `budget`, and then those within ever smaller budgets, with their stages' times.

        The best cuts are those whose slowest stage takes the least time. Later ones may still win in the simulator,
        and if they were left out, a larger budget could give a slower plan.
        """
        times, budgets = self.times(), self.budgets()
        slowest_stage, cuts = _best_cuts(times.masked_fill(budgets > budget, math.inf))
        while slowest_stage < math.inf:
            yield cuts, _entries(times, cuts)
            needed = max(_entries(budgets, cuts))
            slowest_stage, cuts = _best_cuts(times.masked_fill(budgets >= needed, math.inf))

    def on_same_device(self, by_stage: Sequence[float]) -> list[float]:
        """For each stage, the sum of its value and those of the other stages on its device."""
        neighbours = map(self.schedule.stages_of, self.schedule.worker_of.values())
        return [sum(by_stage[stage] for stage in stages) for stages in neighbours]

    def plan(self, cuts: list[int]) -> Plan:
        """The plan that has these cuts."""
        sizes = self.sizes[:, cuts[:-1], cuts[1:]]  # by [part, stage]
        parts = Parts(*sizes)
        # A stage that trains nothing has nothing to defer, and stage 0 has no input gradient to compute.
        weight_share = 0.5 * (parts.largest_gradient > 0)
        weight_share[0] = 1
        costs = Costs(
            forward=parts.forward_seconds,
            backward=parts.backward_seconds + self.recomputed * parts.forward_seconds,
            step=parts.step_seconds,
            transfer=parts.output / self.bandwidth,
            weight_share=weight_share,
        )
        return Plan(
            {"stages": [end - start for start, end in pairwise(cuts)], **self.arguments},
            list(map(_peak_by_kind, self.counts, sizes.T)),
            _seconds_per_update(self.schedule, costs),
        )


@lru_cache(maxsize=1024)
def _walk_schedule(
    name: str, stages: int, microbatches: int, recompute: bool, local: bool
) -> tuple[Schedule, list[Tensor], Tensor]:
    """Work out all that follows from the schedule, whatever the model.

    Returns the schedule, and two things for each stage: how many of each part it holds at each moment, of shape
    (moments, parts), and the fraction of its forwards that are recomputed.
    """
    schedule = make_schedule(name, stages, microbatches)
    recomputed = [recomputed_forwards(schedule, stage) if recompute else set() for stage in range(stages)]
    tensor = partial(torch.tensor, dtype=torch.float64, device="cpu")
    counts = [tensor(sorted(found)) for found in moments(schedule, recomputed, local)]
    return schedule, counts, tensor(list(map(len, recomputed))) / microbatches


def _best_cuts(costs: Tensor) -> tuple[float, list[int]]:
    """Choose the cuts that minimise the largest of `costs[stage, start, end]`, by dynamic programming.

    Returns that largest cost, and the cuts.
    """
    costs = costs + torch.full_like(costs[0], math.inf).tril()  # no stage may be empty
    best, starts = costs[0, 0], []  # best[end] is for the layers before `end`, in the stages so far
    for cost in costs[1:]:
        best, start = torch.maximum(best[:, None], cost).min(0)
        starts.append(start)
    cuts = [len(best) - 1]
    for start in reversed(starts):
        cuts.insert(0, int(start[cuts[0]]))
    return float(best[-1]), [0, *cuts]


def _entries(table: Tensor, cuts: list[int]) -> list[float]:
    """Look up each stage's entry in a table by [stage, start, end]."""
    return [float(table[stage, start, end]) for stage, (start, end) in enumerate(pairwise(cuts))]


def _seconds_per_update(schedule: Schedule, costs: Costs) -> float:
    if not schedule.asynchronous:
        return simulate(schedule, 1, costs).duration
    # Warm-up and cool-down take equally long in both runs, so the difference gives the steady state's pace.
    batches = math.ceil(schedule.stages / schedule.microbatches)
    short, long = (simulate(schedule, batches * times, costs).duration for times in (2, 3))
    return (long - short) / batches


def _peak_by_kind(counts: Tensor, sizes: Tensor) -> dict[str, int]:
    """Find a stage's peak, and divide it into the memory meter's kinds.

    Gradients get their full size where there is room. All that is left over counts as activations.
    """
    counts_at_peak = counts[(counts @ sizes).argmax()]
    size, held = Parts(*sizes.tolist()), Parts(*(counts_at_peak * sizes).tolist())
    weights = held.weights + held.borrowed_weights
    stash = held.stash + held.borrowed_stash + held.frozen_stash + held.lent_stash
    rest = sum(held) - weights - held.optimizer_state - stash
    gradients = min(rest, size.gradients + max(size.borrowed_gradients, held.borrowed_gradients))
    kinds = [weights, gradients, held.optimizer_state, stash, rest - gradients]
    return dict(zip(KINDS, map(round, kinds), strict=True))


def _explain_too_big(profile: Profile, candidates: list[_Candidate], budget: float) -> str:
    """The message for a budget that nothing fits. It describes the largest stage of the leanest plan."""
    leanest = min(candidates, key=lambda candidate: _best_cuts(candidate.budgets())[0])
    need, cuts = _best_cuts(leanest.budgets())
    plan = leanest.plan(cuts)
    worst = plan.peaks.index(max(plan.peaks))
    first, *others = profile.layers[cuts[worst] : cuts[worst + 1]]
    kinds = Counter(plan.memory[worst]).most_common()
    fix = "use more workers" if others else "break that layer up"
    if kinds[0][0] == "activations":
        fix += ", or try more micro-batches"
    else:
        fix += ", freeze weights, or use an optimizer with less state"
    extent = f"to {others[-1].name}" if others else "alone"
    sizes = ", ".join(f"{kind} {_format_bytes(size)}" for kind, size in kinds if size)
    return (
        f"No plan fits budget={_format_bytes(budget)}. The leanest needs {_format_bytes(need)} a device. "
        f"Too big is stage {worst}, {first.name} {extent}: {sizes}. Raise the budget, {fix}."
    )


def _format_bytes(size: float) -> str:
    return f"{size / MIB:,.1f} MiB" if size >= MIB else f"{size / 1024:,.1f} KiB"
