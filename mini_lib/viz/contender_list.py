"""The control in which the reader edits the list of configurations to compare."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import ipywidgets
import traitlets
from matplotlib.colors import is_color_like

from mini_lib.course.contender import NUMBERS, Contender
from mini_lib.course.names import METHOD_LABELS, OPTIMIZER_LABELS, method_name, optimizer_name
from mini_lib.course.options import convert
from mini_lib.viz.controls import button
from mini_lib.viz.curves import colours_of

MOST_CONTENDERS = 10
# Each field's heading, and its width in pixels.
COLUMNS = {
    "colour": ("", 28),
    "name": ("Name", 120),
    "optimizer": ("Optimizer", 120),
    "remedy": ("Method", 170),
    "rate": ("Learning rate", 90),
    "momentum": ("Momentum", 76),
    "stages": ("Stages", 52),
    "microbatches": ("Micro-batches", 92),
}


class ContenderList(ipywidgets.VBox):
    """A row of fields for each configuration. The menus offer the built-in choices, and any others in `initial`."""

    value = traitlets.Tuple()

    def __init__(self, initial: Sequence[Contender]) -> None:
        super().__init__(layout={"overflow": "auto", "flex": "1 1 100%", "margin": "0 0 6px"})
        _check(initial)
        self._menus = {
            "optimizer": _menu(
                OPTIMIZER_LABELS, (contender.optimizer for contender in initial), optimizer_name
            ),
            "remedy": _menu(METHOD_LABELS, (contender.remedy for contender in initial), method_name),
        }
        self._headings = _in_columns(
            {name: ipywidgets.Label(heading) for name, (heading, _) in COLUMNS.items()}
        )
        self.add_button = button("Add a contender", self._add_another, width="148px")
        self.reset_button = button("Reset the list", lambda: self.show(initial), width="148px")
        self._buttons = _line([self.add_button, self.reset_button])
        self.show(initial)

    def show(self, contenders: Sequence[Contender]) -> None:
        """Replace all the rows."""
        self.rows = [*map(self._row, contenders, colours_of(contenders))]
        self._collect()

    def add(self, contender: Contender) -> None:
        _check([*self.value, contender])
        self.rows.append(self._row(contender, colours_of([*self.value, contender])[-1]))
        self._collect()

    def clear_tunable(self) -> None:
        """Empty every learning rate and momentum."""
        with self.hold_trait_notifications():
            for row in self.rows:
                row.fields["rate"].value = row.fields["momentum"].value = ""

    def _add_another(self) -> None:
        """Add a configuration like the last in the list, with its learning rate and momentum left to be tuned."""
        last = self.value[-1] if self.value else Contender()
        self.add(dataclasses.replace(last, rate=None, momentum=None, name="", colour=""))

    def _row(self, contender: Contender, colour: str) -> Any:
        fields = {"colour": ipywidgets.ColorPicker(value=colour, concise=True)}
        for name, menu in self._menus.items():
            fields[name] = ipywidgets.Dropdown(options=menu, value=getattr(contender, name))
        for name in ("name", *NUMBERS):
            value = getattr(contender, name)
            fields[name] = ipywidgets.Text("" if value is None else str(value), continuous_update=False)
        fields["name"].placeholder, fields["rate"].placeholder = "automatic", "tuned"
        for field in fields.values():
            field.observe(self._collect, "value")
        remove = button("Remove", lambda: self._remove(row), width="76px")
        row = _in_columns(fields, remove).add_class("mini-lib-contender")
        row.fields, row.remove_button = fields, remove
        return row

    def _remove(self, row: Any) -> None:
        self.rows = [other for other in self.rows if other is not row]
        self._collect()

    def _collect(self, _change: object = None) -> None:
        """Bring the view and `value` in line with the rows."""
        contenders = []
        for row in self.rows:
            contender, momentum = _read(row.fields), row.fields["momentum"]
            momentum.layout.visibility = None if contender.takes_momentum else "hidden"
            momentum.placeholder = str(contender.shown("momentum"))
            contenders.append(contender)
        self.children = [self._headings, *self.rows, self._buttons]
        self.add_button.disabled = len(self.rows) == MOST_CONTENDERS
        self.value = tuple(contenders)


def _check(contenders: Sequence[Contender]) -> None:
    if len(contenders) > MOST_CONTENDERS:
        raise ValueError(f"At most {MOST_CONTENDERS} contenders can be told apart, not {len(contenders)}.")
    for contender in contenders:
        if not isinstance(contender, Contender):
            raise TypeError(f'Give each as a Contender, such as Contender("adam"); got {contender!r:.60}.')
        if contender.colour and not is_color_like(contender.colour):
            raise ValueError(
                f'colour must be a name such as "teal", or like "#008080", not {contender.colour!r}.'
            )


def _read(fields: dict[str, Any]) -> Contender:
    """Read a row's fields. Text that should be a number and is not stays as it is, for `Contest` to refuse."""
    values = {name: field.value for name, field in fields.items()}
    for name in NUMBERS:
        number = convert(values[name])
        values[name] = number if type(number) in (int, float) else values[name].strip()
    values |= {name: None for name in ("rate", "momentum") if values[name] in ("", "tuned")}
    contender = Contender(**values)
    return contender if contender.takes_momentum else dataclasses.replace(contender, momentum=None)


def _menu(
    built_in: Iterable[str], given: Iterable[Any], name_of: Callable[[Any], str]
) -> list[tuple[str, Any]]:
    """A dropdown's (label, option) pairs. A label that is taken gets a number."""
    options: dict[str, Any] = {}
    for option in dict.fromkeys([*built_in, *given]):
        name = name_of(option)
        options[f"{name} ({len(options) + 1})" if name in options else name] = option
    return list(options.items())


def _in_columns(cells: Mapping[str, Any], *after: Any) -> Any:
    """A line with a cell for each of `COLUMNS`, at that column's width, and then any other widgets."""
    for name, (_, width) in COLUMNS.items():
        cells[name].layout.width = f"{width}px"
    return _line([*map(cells.get, COLUMNS), *after])


def _line(children: list[Any]) -> Any:
    return ipywidgets.HBox(children, layout={"flex": "none", "width": "max-content", "overflow": "hidden"})
