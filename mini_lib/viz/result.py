"""A figure with the settings that made it. Captions, pins and saved files read these, and never the live controls."""

import dataclasses
import functools
import html
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum

from matplotlib.figure import Figure

from mini_lib.viz.series import as_text
from mini_lib.viz.style import Rows, to_png

LONGEST_PHRASE = 110  # characters


class State(StrEnum):
    NOT_RUN = "not run yet"
    UNFINISHED = "unfinished run"
    FINISHED = "finished"


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    figure: Figure
    settings: Mapping[str, Sequence[str]]  # under each control's label, its value or its several items
    key: str  # identifies the settings
    state: State

    @property
    def caption(self) -> list[str]:
        phrases = [] if self.state == State.FINISHED else [self.state.upper()]
        for label, items in self.settings.items():
            # Short items share a phrase. Long ones get one each, so that shortening loses none of them.
            joined = f"{label}: {', '.join(items) or 'none'}"
            fits = len(items) < 2 or len(joined) <= LONGEST_PHRASE
            phrases += [joined] if fits else [f"{label}: {items[0]}", *items[1:]]
        return [_shortened(phrase) for phrase in phrases]

    @functools.cached_property
    def png(self) -> bytes:
        return to_png(self.figure, self.caption)

    @property
    def table(self) -> Rows:
        return getattr(self.figure, "table", ())

    @property
    def notes(self) -> Sequence[str]:
        return getattr(self.figure, "notes", ())

    @property
    def html(self) -> str:
        """The table and the notes."""
        body = _table_html(self.table) if self.table else ""
        for note in self.notes:
            body += f"<p>{html.escape(note)}</p>"
        # The other two classes keep MathJax from reading what lies between dollar signs.
        return body and f'<div class="mini-lib-table tex2jax_ignore mathjax_ignore">{body}</div>'


def headings_of(rows: Rows) -> list[str]:
    """Every heading that any of the rows has, in order of first appearance."""
    return list(dict.fromkeys(heading for row in rows for heading in row))


def _table_html(rows: Rows) -> str:
    headings = headings_of(rows)
    body = "".join(_row_html("td", map(row.get, headings)) for row in rows)
    return f"<table><thead>{_row_html('th', headings)}</thead><tbody>{body}</tbody></table>"


def _row_html(tag: str, values: Iterable[object]) -> str:
    cells = "".join(f"<{tag}>{html.escape(as_text(value))}</{tag}>" for value in values)
    return f"<tr>{cells}</tr>"


def _shortened(phrase: str) -> str:
    line = " / ".join(phrase.splitlines())
    return line if len(line) <= LONGEST_PHRASE else line[: LONGEST_PHRASE - 1] + "\N{HORIZONTAL ELLIPSIS}"
