"""Compare every built-in method under four optimizers, with the tuning of chapter 9's widget."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.harness import Row
from benchmarks.resumable import add_run
from mini_lib.course.contender import Contender
from mini_lib.course.contest import Contest
from mini_lib.course.settings import METHODS
from mini_lib.course.tasks import fashion_task

LEDGER = Path("results/optimizers.jsonl")
OPTIMIZERS = ("sgd", "adam", "nadam", "muon")
STEPS, SEEDS = 400, 5


def run(device: torch.device) -> Iterator[Row]:
    LEDGER.parent.mkdir(exist_ok=True)
    LEDGER.write_text("")
    for optimizer in OPTIMIZERS:
        contenders = [Contender(optimizer, method) for method in METHODS if "+" not in method]
        contest = Contest(contenders, fashion_task(device=device), STEPS, SEEDS)
        deque(contest.train(), maxlen=0)
        for result in contest.results():
            for trained in result.runs:
                add_run(LEDGER, "test", trained)
            settings = result.runs[0].settings
            name = f"{result.name}, learning rate {settings.rate:g}, momentum {settings.momentum:g}"
            yield Row(name, result.scores, "%")
