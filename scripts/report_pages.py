"""A report as two files: a summary in Markdown, and one page that holds every log and picture."""

import base64
import html
from collections.abc import Iterator, Sequence
from pathlib import Path

from scripts.jobs import Job
from scripts.run_chapter import PICTURE

MOST_CHARACTERS = 60_000  # of a log
MOST_PICTURE_BYTES = 8 * 2**20  # with the logs and base64, the page stays under 16 MiB
STYLE = "body {font-family: sans-serif; margin: 2em} pre {white-space: pre-wrap} img {max-width: 100%}"


def write_report(folder: Path, notes: Sequence[str], jobs: Sequence[Job]) -> None:
    """Each file is replaced whole, so a report that is killed leaves its last state."""
    summary = "\n".join(_summary(notes, jobs))
    for name, text in [("report.md", summary), ("report.html", "\n".join(_page(summary, jobs)))]:
        (partial := folder / f"{name}.partial").write_text(f"{text}\n", encoding="utf-8")
        partial.replace(folder / name)


def _summary(notes: Sequence[str], jobs: Sequence[Job]) -> Iterator[str]:
    yield "# GPU report"
    yield from (f"\n{note}" for note in notes)
    yield "\n| Job | Status | Seconds | Its last line |\n|---|---|---|---|"
    for job in jobs:
        last = job.output.strip().rpartition("\n")[2].strip("= ")[:150].replace("`", "'").replace("|", r"\|")
        yield f"| {job.name} | {job.status} | {job.seconds:.0f} | {last and f'`{last}`'} |"
    for job in jobs:
        lines = _shortened(job.output).splitlines()
        table = [line for line in lines if line.startswith("|")] if job.name.startswith("benchmark") else []
        trouble = [line for line in lines if line.startswith(("FAILED", "ERROR"))]
        if job.status in ("failed", "out of time") and not trouble:
            trouble = [line for line in lines if line.strip(" ^~") and line not in table][-9:]
        if table or trouble:
            yield f"\n## {job.name}\n"
            yield from [*table, ""] if table else []
            yield from (f"    {line[:300]}" for line in trouble)


def _page(summary: str, jobs: Sequence[Job]) -> Iterator[str]:
    yield f'<!doctype html><meta charset="utf-8"><title>GPU report</title><style>{STYLE}</style>'
    yield f"<pre>{html.escape(summary)}</pre>"
    room = MOST_PICTURE_BYTES
    for job in jobs:
        yield f"<h2>{html.escape(job.name)}: {job.status}</h2><pre>"
        for line in _shortened(job.output).splitlines():
            picture = Path(line.removeprefix(PICTURE))
            if not (line.startswith(PICTURE) and picture.parent == job.log.parent and picture.is_file()):
                yield html.escape(line)
            elif len(png := picture.read_bytes()) > room:
                yield "(A picture is left out, since the page is full.)"
            else:
                room -= len(png)
                yield f'<img src="data:image/png;base64,{base64.b64encode(png).decode()}">'
        yield "</pre>"


def _shortened(log: str) -> str:
    half = MOST_CHARACTERS // 2
    return log if len(log) <= MOST_CHARACTERS else f"{log[:half]}\n(The middle is left out.)\n{log[-half:]}"
