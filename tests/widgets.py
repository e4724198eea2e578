"""Drive a widget as a reader would. nbmake moves no control, and passes a notebook whose callback raises."""

import contextlib
import io
import itertools
import re
import tempfile
from collections import defaultdict
from numbers import Real
from pathlib import Path

import ipywidgets
from PIL import Image

from mini_lib.viz.controls import Checkboxes
from mini_lib.viz.saving import numbers_of
from mini_lib.viz.style import to_png
from mini_lib.viz.widget import RunWidget

TYPED = ["", "<b>$\\nonsense{$</b>"]


def apply(widget, **settings):
    """Move these controls and press Run, if there is one. Fails if the widget then shows an error."""
    move(widget, **settings)
    if isinstance(widget, RunWidget):
        widget.run_button.click()
    if widget.error:
        raise AssertionError(f"With {widget.settings}, the widget shows {widget.error!r}") from widget.error
    return widget.figure


def move(widget, **settings):
    for name, value in settings.items():
        field = widget.controls[name]
        if isinstance(field, Checkboxes):
            assert set(value) <= set(field.choices), f"{name} offers only {field.choices}"
            for option, box in zip(field.choices, field.children, strict=True):
                box.value = option in value
        else:
            field.value = value


def drive(widget, *, refusals=None, values=None, under=None, pictures=None, timed=(), also=None):
    """Move each control in turn, and fail if the widget shows an error or if a control does nothing.

    A control does something if one of its values changes both the picture and the numbers behind it.
    Words do not count, since a title or a label may repeat a setting that reaches nothing else.

    values:   for some controls, what to try. Otherwise sliders go to both ends, menus and checkboxes to
              every option, and text boxes get nothing and nonsense.
    under:    for a control that matters only under other settings, those settings.
    refusals: a pattern for the `ValueError`s with which the widget turns down bad settings.
    pictures: stops each run after that many.
    timed:    the headings of measured times, which change whatever is moved.
    also:     a function of the figure, for an effect that shows in no number but those times.

    The first result stays pinned while the first control moves, and is then saved.
    """

    def look(**settings):
        figure = apply(widget, **settings)
        numbers = _columns(figure, timed) | {"also": [repr(also and also(figure))]}
        return numbers, pixels_of(widget.result)

    if isinstance(widget, RunWidget):
        _draw_only_the_last(widget, pictures)
    start, opening = widget.settings, look()
    _forget(widget)
    unsteady = _changed(opening[0], look()[0])
    assert not unsteady, f"{unsteady} change when nothing moves, which would hide a dead control."
    widget.pin()
    pinned, dead = widget.result, []
    for name, field in widget.controls.items():
        others = (under or {}).get(name, {})
        numbers, pixels = look(**others) if others else opening
        alive = False
        for value in (values or {}).get(name) or _values_of(field):
            if value == start[name]:
                continue
            try:
                new_numbers, new_pixels = look(**{name: value})
            except AssertionError:
                refused = isinstance(widget.error, ValueError) and refusals
                if not (refused and re.search(refusals, str(widget.error))):
                    raise
            else:
                alive |= new_pixels != pixels and bool(_changed(numbers, new_numbers, (start[name], value)))
        if not alive:
            dead.append(name)
        move(widget, **{each: start[each] for each in (name, *others)})
        if pinned:
            _save_and_unpin(widget, pinned)
            pinned = None
    assert not dead, f"These controls do nothing: {dead}"


def pixels_of(result):
    """The picture without its caption, which lists the settings."""
    picture = Image.open(io.BytesIO(result.png))
    return picture.crop((0, 0, picture.width, round(result.figure.bbox.height))).tobytes()


def _columns(figure, timed):
    columns = defaultdict(list)
    for row in [*numbers_of(figure), *getattr(figure, "table", ())]:
        for heading, cell in row.items():
            if isinstance(cell, Real) and heading not in timed:
                columns[heading].append(str(float(cell)))  # so that NaN equals NaN
    return dict(columns)


def _changed(before, after, move=()):
    """The headings of the columns that differ, but for those that only repeat the control's `move`."""
    echo = [{str(float(value))} for value in move if isinstance(value, Real)]
    pairs = {heading: (before.get(heading, []), after.get(heading, [])) for heading in before | after}
    return [h for h, (old, new) in pairs.items() if old != new and [set(old), set(new)] != echo]


def _forget(widget):
    if isinstance(widget, RunWidget):
        widget._finished.clear()
    widget._refresh()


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


def _draw_only_the_last(widget, pictures):
    """Of a run's pictures, or of the first few. Drawing is most of the cost."""
    draw = widget._draw

    def last(**settings):
        with contextlib.closing(draw(**settings)) as drawings:
            *_, drawing = itertools.islice(filter(None, drawings), pictures)
        yield drawing

    widget._draw = last
