"""Drive a widget as a reader would. nbmake moves no control, and passes a notebook whose callback raises."""

import re
import tempfile
from pathlib import Path

import ipywidgets

from mini_lib.viz.controls import Checkboxes
from mini_lib.viz.style import to_png
from mini_lib.viz.widget import RunWidget

TYPED = ["", "<b>$\\nonsense{$</b>"]


def apply(widget, **settings):
    """Move these controls and press Run, if there is one. Fails if the widget then shows an error."""
    for name, value in settings.items():
        field = widget.controls[name]
        if isinstance(field, Checkboxes):
            assert set(value) <= set(field.choices), f"{name} offers only {field.choices}"
            for option, box in zip(field.choices, field.children, strict=True):
                box.value = option in value
        else:
            field.value = value
    if isinstance(widget, RunWidget):
        widget.run_button.click()
    if widget.error:
        raise AssertionError(f"With {widget.settings}, the widget shows {widget.error!r}") from widget.error
    return widget.figure


def drive(widget, *, refusals=None, values=None, pictures=None):
    """Move each control in turn through its values, and fail if the widget shows an error.

    Sliders go to both ends, menus and checkboxes to every option, and text boxes get nothing and nonsense.
    `values` replaces that list for the controls it names. A `ValueError` that matches the pattern `refusals`
    is the widget turning down bad settings, and passes. `pictures` stops each run after that many.
    The first result stays pinned while the first control moves, and is then saved.
    """
    start = widget.settings
    if pictures:
        _stop_after(widget, pictures)
    apply(widget)
    widget.pin()
    pinned = widget.result
    for name, field in widget.controls.items():
        for value in values[name] if name in (values or {}) else _values_of(field):
            if value == start[name]:
                continue
            try:
                apply(widget, **{name: value})
            except AssertionError:
                refused = isinstance(widget.error, ValueError) and refusals
                if not (refused and re.search(refusals, str(widget.error))):
                    raise
        apply(widget, **{name: start[name]})
        if pinned:
            _save_and_unpin(widget, pinned)
            pinned = None


def _save_and_unpin(widget, pinned):
    with tempfile.TemporaryDirectory() as folder:
        widget.save(Path(folder, "driven"))
    widget.unpin()
    # matplotlib's own layout may settle a pixel away on each drawing.
    if pinned.figure.get_layout_engine() is None:
        assert to_png(pinned.figure, pinned.caption) == pinned.png, "Pinning has changed the pinned figure."


def _values_of(field):
    if isinstance(field, Checkboxes):
        return [(), *((option,) for option in field.choices)]
    if isinstance(field, ipywidgets.Checkbox):
        return [False, True]
    if isinstance(field, ipywidgets.Dropdown):
        return [value for _, value in field.options]
    if isinstance(field, ipywidgets.SelectionSlider):
        return [field.options[0][1], field.options[-1][1]]
    if isinstance(field, (ipywidgets.Text, ipywidgets.Textarea)):
        return TYPED
    return [field.min, field.max]


def _stop_after(widget, pictures):
    draw = widget._draw

    def limited(**settings):
        shown = 0
        for figure in draw(**settings):
            yield figure
            shown += figure is not None
            if shown == pictures:
                return

    widget._draw = limited
