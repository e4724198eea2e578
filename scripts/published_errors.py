"""Print the tables of errors in docs/clusters.md."""

from mini_lib.course.published import A100, FITTED, H100, RUNS
from scripts.zero_bubble_runs import PROFILED_RUNS

WAYS = {
    "1F1B": ("1f1b", False),
    "1F1B, blocking": ("1f1b", True),
    "Interleaved": ("interleaved", False),
    "Interleaved, blocking": ("interleaved", True),
    "ZB-1p": ("zero-bubble", False),
}


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    lines = [f"| {' | '.join(row)} |" for row in [headings, *rows]]
    print(lines[0], "|---" * len(headings) + "|", *lines[1:], "", sep="\n")


def main() -> None:
    print(f"Efficiency: A100 {A100.efficiency:.3f}, H100 {H100.efficiency:.3f}\n")
    rows = []
    for name, run in RUNS.items():
        times = [f"{run.seconds:.2f}", f"{run.prediction.seconds:.2f}"]
        error = f"{run.error:+.1%}" + " (fitted)" * (name in FITTED)
        rows.append([name, f"{run.strategy.gpus:,}", *times, error])
    print_table(["Run", "GPUs", "Published (s)", "Predicted (s)", "Error"], rows)
    rows = [
        [each.name, str(each.microbatches), *(f"{each.error(*way):+.1%}" for way in WAYS.values())]
        for each in PROFILED_RUNS
    ]
    print_table(["Model", "Micro-batches", *WAYS], rows)


if __name__ == "__main__":
    main()
