"""Train only the runs that a study's ledger lacks, so that a long study can be stopped and continued."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from mini_lib.course.experiment import Progress
from mini_lib.course.ledger import VERSION, read_runs
from mini_lib.course.settings import Settings

Trainer = Callable[[list[Settings]], Iterable[Progress]]


def recorded_runs(ledger: Path, task_name: str, wanted: Sequence[Settings], train: Trainer) -> list[Progress]:
    """The `wanted` runs, from the ledger. Those that it lacks are first trained and added to it."""
    ledger.parent.mkdir(exist_ok=True)
    ledger.touch()
    known = {run.settings for run in read_runs(ledger, task_name)}
    missing = [settings for settings in dict.fromkeys(wanted) if settings not in known]
    if missing:
        for run in train(missing):
            add_run(ledger, task_name, run)
    recorded = {run.settings: run for run in read_runs(ledger, task_name)}
    return [recorded[settings] for settings in wanted]


def add_run(ledger: Path, task_name: str, run: Progress) -> None:
    """Append a finished run to a ledger."""
    entry = {
        "version": VERSION,
        "task": task_name,
        "settings": dataclasses.asdict(run.settings),
        "steps": run.steps,
        "accuracies": [round(accuracy, 4) for accuracy in run.accuracies],
        "scored_losses": [round(loss, 4) for loss in run.scored_losses],
    }
    with ledger.open("a", encoding="utf-8") as file:
        print(json.dumps(entry, separators=(",", ":")), file=file)
