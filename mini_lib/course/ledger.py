"""Read the ledger of a long study, which has a line of JSON for each run. `benchmarks/resumable.py` writes them."""

import json
from pathlib import Path
from typing import Any

from mini_lib.course.experiment import Progress
from mini_lib.course.settings import Settings

VERSION = 1
STUDIES = Path(__file__).with_name("studies")  # the ledgers that ship with the course


def read_runs(path: Path, task: str) -> list[Progress]:
    """Read the runs on `task` from a ledger. It has their scores, but not their training losses or gaps."""
    runs = []
    for entry in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        if entry["version"] > VERSION:
            raise ValueError(f"{path} is from a newer mini_lib. Upgrade mini_lib to read it.")
        if entry["task"] == task:
            series: dict[str, Any] = {
                name: tuple(entry[name]) for name in ("steps", "accuracies", "scored_losses")
            }
            runs.append(Progress(Settings(**entry["settings"]), **series))
    return runs


def recorded_study(name: str, task: str = "test") -> list[Progress]:
    """The runs on `task` in one of the ledgers that ship with the course."""
    return read_runs(STUDIES / f"{name}.jsonl", task)
