"""Show the library's real source in a notebook, folded."""

import dataclasses
import html
import inspect
import textwrap
from typing import Any

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer
from pygments.style import Style
from pygments.token import Comment, Keyword, Name, String


class MidTones(Style):
    """Colours that can be read on a light page and on a dark one, since a stored cell cannot know which it is on."""

    styles = {Keyword: "#B358B3", String: "#2A9470", Comment: "#858585", Name.Function: "#2F86D0"}  # noqa: RUF012


@dataclasses.dataclass(frozen=True, repr=False)
class Source:
    """A piece of source that shows as one line until it is clicked."""

    name: str
    code: str

    def __repr__(self) -> str:
        return f"<source of {self.name}>"

    def _repr_html_(self) -> str:
        code = highlight(self.code, PythonLexer(), HtmlFormatter(style=MidTones, noclasses=True, nowrap=True))
        return (
            f'<details><summary style="cursor: pointer">Source of <code>{html.escape(self.name)}</code> '
            f"({len(self.code.splitlines())} lines)</summary>"
            f'<pre style="overflow-x: auto; white-space: pre">{code}</pre></details>'
        )


def show_source(obj: Any) -> Source:
    """The source of a function, method, property, class or module, as the last expression of a cell.

    >>> show_source(show_source)
    <source of mini_lib.course.source.show_source>
    """
    target: Any = obj.fget if isinstance(obj, property) else obj
    try:
        code = textwrap.dedent(inspect.getsource(target))
    except (OSError, TypeError):
        raise ValueError(
            f"obj must be a function, class or module from a Python file, and {obj!r:.80} is not."
        ) from None
    name = target.__name__ if inspect.ismodule(target) else f"{target.__module__}.{target.__qualname__}"
    return Source(name, code)
