"""The controls that a widget is built from. Each behaves the same on ipywidgets 7 and 8."""

import dataclasses
import html
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import ipywidgets
import traitlets

Options = Iterable[Any] | Mapping[str, Any]
Pairs = Sequence[tuple[str, Any]]  # each option after its label


@dataclasses.dataclass(frozen=True)
class Control:
    """The control for one setting. `field` is the ipywidget that has the `value`, and `view` adds its label."""

    field: Any
    view: Any
    label: str = ""  # for captions and saved files, which otherwise use the setting's name


def describe(controls: Mapping[str, Control], settings: Mapping[str, Any]) -> dict[str, list[str]]:
    """Describe settings as their controls show them: for each label, a list of the value or its several items.

    >>> controls = {"cap": choice("Cap on delay", {"none": math.inf}), "fast": toggle("")}
    >>> describe(controls, {"cap": math.inf, "fast": True})
    {'Cap on delay': ['none'], 'fast': ['yes']}
    """
    described: dict[str, list[str]] = {}
    for name, control in controls.items():
        label = control.label if control.label and control.label not in described else name
        # An ipywidget's options may also be bare values, which are their own labels.
        options = [pair for pair in getattr(control.field, "options", ()) if isinstance(pair, tuple)]
        described[label] = _in_words(settings[name], options)
    return described


def _in_words(value: Any, options: Pairs) -> list[str]:
    for label, option in options:
        if option is value or option == value:
            return [label]
    if isinstance(value, tuple | list):
        return [words for item in value for words in _in_words(item, options)]
    if isinstance(value, bool):
        return ["yes" if value else "no"]
    return [f"{value:.12g}" if isinstance(value, float) else str(value)]


def slider(label: str, value: float, low: float, high: float, step: float = 1) -> Control:
    """A slider for a number from `low` to `high`. Its value is an int if all four numbers are."""
    if not low <= value <= high:
        raise ValueError(f"value must lie between low={low} and high={high}, not at {value}.")
    is_whole = all(isinstance(number, int) for number in (value, low, high, step))
    kind = ipywidgets.IntSlider if is_whole else ipywidgets.FloatSlider
    decimals = len(f"{step:f}".rstrip("0").partition(".")[2])
    return _labelled(label, kind(value, min=low, max=high, step=step, readout_format=f".{decimals}f"))


def log_slider(label: str, value: float, low: float, high: float) -> Control:
    """A slider for a positive number, with stops at 1, 1.5, 2, 3, 5 and 7 times each power of ten.

    >>> log_slider("Learning rate", 0.03, 0.02, 0.1).field.options
    (('0.02', 0.02), ('0.03', 0.03), ('0.05', 0.05), ('0.07', 0.07), ('0.1', 0.1))
    """
    if not 0 < low <= value <= high:
        raise ValueError(f"value must lie between low={low} and high={high}, above 0, not at {value}.")
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    stops = {float(f"{digits}e{power}") for power in powers for digits in (1, 1.5, 2, 3, 5, 7)}
    stops |= {low, value, high}
    return option_slider(label, {f"{stop:g}": stop for stop in sorted(stops) if low <= stop <= high}, value)


def option_slider(label: str, options: Options, value: Any) -> Control:
    """A slider over ordered options, such as 1, 2, 4 and 8. A mapping gives each value its own label."""
    # The slider's own read-out can be typed in, and ignores what is typed. So a plain label takes its place.
    pairs = _pairs(options)
    field = ipywidgets.SelectionSlider(options=pairs, value=value, readout=False, layout={"flex": "1 1 auto"})
    readout = ipywidgets.Label(layout={"flex": "none", "min_width": "56px"})
    # The slider's `label` is empty while it stays on its first option, so the read-out follows the index.
    traitlets.dlink((field, "index"), (readout, "value"), lambda index: pairs[index][0])
    return _labelled(label, field, row=ipywidgets.HBox([field, readout]))


def choice(label: str, options: Options, value: Any = None) -> Control:
    """A menu for one option, by default the first. A mapping gives each value its own label."""
    pairs = _pairs(options)
    return _labelled(label, ipywidgets.Dropdown(options=pairs, value=pairs[0][1] if value is None else value))


def multi_choice(label: str, options: Options, value: Iterable[Any] = ()) -> Control:
    """Checkboxes for any number of the options. The value is a tuple, in the options' order."""
    return _labelled(label, Checkboxes(_pairs(options), tuple(value)), wide=True)


def toggle(label: str, value: bool = False) -> Control:
    """A single checkbox."""
    field = _checkbox(label, value)
    return Control(field, ipywidgets.Box([field], layout={"margin": "0 16px 4px 0"}), label)


def text(label: str, value: str = "", rows: int = 1) -> Control:
    """A text field, of one line or several."""
    field = ipywidgets.Text(value) if rows == 1 else ipywidgets.Textarea(value, rows=rows)
    return _labelled(label, field, wide=rows > 1)


def button(label: str, action: Callable[[], object], width: str = "80px", style: str = "") -> Any:
    """A button that calls `action`. It is a plain ipywidget, since it holds no setting."""
    made = ipywidgets.Button(description=label, button_style=style, layout={"width": width})
    made.on_click(lambda _button: action())
    return made


class Checkboxes(ipywidgets.Box):
    """A wrapping row of checkboxes. Unlike ipywidgets' multiple selection, it needs no Ctrl-click."""

    value = traitlets.Tuple()

    def __init__(self, options: Pairs, value: tuple[Any, ...]) -> None:
        self.options, self.choices = options, [option for _, option in options]
        unknown = [chosen for chosen in value if chosen not in self.choices]
        if unknown:
            raise ValueError(f"value must be drawn from the options {self.choices}, unlike {unknown}.")
        boxes = [_checkbox(label, option in value) for label, option in options]
        super().__init__(boxes, layout={"flex_flow": "row wrap"})
        for box in boxes:
            box.observe(self._collect, "value")
        self._collect()

    def _collect(self, _change: object = None) -> None:
        self.value = tuple(itertools.compress(self.choices, (box.value for box in self.children)))


def _checkbox(label: str, value: bool) -> Any:
    layout = {"width": "auto", "margin": "2px 14px 2px 2px"}
    return ipywidgets.Checkbox(value, description=label, indent=False, layout=layout)


def _pairs(options: Options) -> Pairs:
    if isinstance(options, Mapping):
        return list(options.items())
    return [(str(option), option) for option in options]


def _labelled(label: str, field: Any, wide: bool = False, row: Any = None) -> Control:
    """Put a label above the field, or above a `row` of widgets that contains it."""
    # A field's own description has a fixed width that cuts a long label off, so the label goes above.
    heading = ipywidgets.HTML(f'<div style="line-height: 1.3">{html.escape(label)}</div>')
    field.layout.width = "auto"
    layout = {"flex": "1 1 100%" if wide else "0 1 210px", "margin": "0 16px 4px 0"}
    return Control(field, ipywidgets.VBox([heading, row or field], layout=layout), label)
