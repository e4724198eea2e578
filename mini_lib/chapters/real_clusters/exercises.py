"""Checkers for the exercises on real clusters."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain

import torch

from mini_lib.chapters.real_clusters.figures import TIME_LABELS
from mini_lib.course.cluster import Cluster, Strategy
from mini_lib.course.cost_model import Prediction, predict
from mini_lib.course.exercise import checker, require
from mini_lib.course.published import RUNS, Run

TARGET_MFU = 0.39
TRIALS, NOISE = 3, 0.02

Measure = Callable[[Strategy], float]


def _checked_prediction(run: Run, strategy: Strategy, cluster: Cluster) -> Prediction:
    """Predict a run under the reader's strategy, and require that the strategy is valid and fits."""
    require(isinstance(strategy, Strategy), f"A plan should be a Strategy, and is {strategy!r:.80}.")
    reason = strategy.refusal(run.model, run.batch_size)
    require(not reason, str(reason))
    plan = predict(run.model, run.batch_size, strategy, cluster)
    kind = max(plan.memory, key=plan.memory.__getitem__)
    require(
        plan.fits,
        f"That needs {plan.total_memory / 1e9:,.0f} GB on a GPU of {cluster.memory / 1e9:.0f}. "
        f"The largest part is the {kind}, at {plan.memory[kind] / 1e9:,.0f} GB.",
    )
    return plan


@checker
def check_llama_plan(strategy: Strategy) -> str:
    """Check that the strategy uses all of Llama 3's GPUs, and is predicted to reach the target MFU."""
    run = RUNS["Llama 3, 16K GPUs"]
    plan = _checked_prediction(run, strategy, run.cluster)
    require(strategy.gpus == run.strategy.gpus, f"That uses {strategy.gpus:,} GPUs of {run.strategy.gpus:,}.")
    worst = max(plan.time.keys() - {"arithmetic"}, key=plan.time.__getitem__)
    require(
        plan.mfu >= TARGET_MFU,
        f"That fits, but reaches only {plan.mfu:.1%} MFU. After arithmetic, the largest cost is "
        f"{TIME_LABELS.get(worst, worst)!r}, at {plan.time[worst] / plan.seconds:.0%} of the time.",
    )
    return (
        f"Yours is predicted at {plan.mfu:.1%} MFU. Meta's is predicted at {run.prediction.mfu:.1%}, "
        f"and reached {run.mfu:.1%}: {run.strategy}."
    )


@checker
def check_find_fault(find_fault: Callable[[Measure], str | None]) -> str:
    """Slow down one part of a simulated cluster at a time, and check that the answer names that part."""
    run = RUNS["Megatron 1.7B"]
    for fraction in (0.5, 0.2, *(0.05 + 0.45 * torch.rand(4)).tolist()):
        for fault in (None, "network", "flops", "nvlink"):
            slowed = {fault: fraction * getattr(run.cluster, fault)} if fault else {}
            answer = find_fault(_stopwatch(run, replace(run.cluster, **slowed)))
            case = f"With {fault!r} at {fraction:.0%} of its speed" if fault else "On a healthy cluster"
            require(answer == fault, f"{case}, you answered {answer!r}.")
    return "Each fault is found, and a healthy cluster passes."


def _stopwatch(run: Run, cluster: Cluster) -> Measure:
    """Return a function that times a strategy on `cluster`, using the cost model with added noise."""
    errors = (NOISE * (2 * torch.rand(TRIALS) - 1)).tolist()

    def measure(strategy: Strategy) -> float:
        require(errors, f"You have only {TRIALS} trials on each cluster.")
        plan = _checked_prediction(run, strategy, cluster)
        require(strategy.gpus <= run.strategy.gpus, f"The cluster has only {run.strategy.gpus} GPUs.")
        return plan.seconds * (1 + errors.pop())

    return measure


@checker
def check_assign_tokens(assign_tokens: Callable[[int, int], Iterable[Iterable[int]]]) -> str:
    """Check that the tokens are divided so that all ranks have equal work in the MLP and in attention."""
    for ranks in (2, 3, 1, 7, 16):
        tokens = 2 * ranks * int(torch.randint(50, 200, ()))
        answer, case = assign_tokens(tokens, ranks), f"With {tokens} tokens on {ranks} ranks,"
        parts = [list(map(int, part)) for part in (answer.values() if isinstance(answer, dict) else answer)]
        require(len(parts) == ranks, f"{case} each rank should have a list, and there are {len(parts)}.")
        assigned = sorted(chain(*parts))
        require(assigned == list(range(tokens)), f"{case} each position from 0 should appear exactly once.")
        require(len(set(map(len, parts))) == 1, f"{case} some ranks hold more tokens than others.")
        scores = [sum(part) + len(part) for part in parts]
        excess = max(scores) * ranks / sum(scores) - 1
        require(excess <= 0.01, f"{case} the busiest computes {excess:.1%} more scores than the mean.")
    return "Every rank has the same work in the MLP, and in attention too."
