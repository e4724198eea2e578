import asyncio
import contextlib
import gc
import itertools
import re
import weakref
from functools import partial

import ipywidgets
import pytest
import torch
import traitlets

from mini_lib.viz.controls import (
    Control,
    choice,
    log_slider,
    multi_choice,
    option_slider,
    slider,
    text,
    toggle,
)
from mini_lib.viz.style import CourseFigure, to_png
from mini_lib.viz.widget import RUN_AT_ONCE, RunWidget, Widget
from tests.widgets import apply, drive


def picture_of(value):
    figure = CourseFigure((1, 0.3))
    figure.text(0, 0, str(value), parse_math=False)
    return figure


def shows(widget, value):
    return bytes(widget.picture.value) == to_png(picture_of(value), widget.result.caption)


def dimmed(widget):
    return "mini-lib-outdated" in widget._latest._dom_classes


@pytest.mark.parametrize(
    ("control", "bad"),
    [
        (lambda: slider("", 2, 1, 3), 3),
        (lambda: slider("", 0.5, 0, 1, 0.1), 0.0),
        (lambda: log_slider("", 0.03, 1e-3, 1), 1e-3),
        (lambda: option_slider("", [1, 2, 4], 2), 4),
        (lambda: choice("", {"SGD": "a", "Adam": "b", "Muon": "c"}), "b"),
        (lambda: multi_choice("", ["a", "b"], ["a"]), ("b",)),
        (lambda: toggle(""), True),
        (lambda: text("", "F0", rows=2), ""),
    ],
)
@pytest.mark.parametrize("shell", [Widget, RunWidget])
def test_driving_reaches_every_control_and_fails_when_a_callback_raises(control, bad, shell):
    def make(error):
        def draw(first, second):
            if error and second == bad:
                raise error
            figure = picture_of((first, second))
            figure.numbers = lambda: [{"hash": hash((first, second))}]
            return figure

        def run(**settings):
            yield draw(**settings)

        return shell(draw if shell is Widget else run, first=toggle(""), second=control())

    drive(make(None))
    widget = make(ValueError("too deep"))
    with contextlib.nullcontext() if bad is not True else pytest.raises(AssertionError, match="do nothing"):
        drive(widget, refusals="deep")  # a switch that can only be refused is dead
    for error in (KeyError("deep"), ValueError("another")):
        with pytest.raises(AssertionError, match=type(error).__name__):
            drive(make(error), refusals="deep")


def test_an_error_shows_as_text_until_it_is_fixed():
    widget = Widget(lambda typed: picture_of(int(typed)), typed=text("<i>", "1"))
    widget.controls["typed"].value = "<b>"
    assert "&lt;b&gt;" in widget.status.value
    assert shows(widget, 1) and dimmed(widget)
    assert widget.result.caption == ["<i>: 1"]
    apply(widget, typed="2")
    assert widget.status.value == ""
    assert shows(widget, 2) and not dimmed(widget)


@pytest.mark.parametrize("shell", [Widget, RunWidget])
def test_a_failure_keeps_its_message_and_its_line_but_none_of_its_tensors(shell):
    tensors = []

    def run_out_of_memory():
        held = {"tensor": torch.ones(1)}
        held["itself"] = held  # a pipeline has such cycles too
        tensors.append(weakref.ref(held["tensor"]))
        raise torch.OutOfMemoryError("out of memory")

    def draw(large):
        try:
            return run_out_of_memory() if large else picture_of(large)
        except torch.OutOfMemoryError as error:
            raise RuntimeError("stage 0 failed") from error

    def steps(large):
        yield picture_of(None)
        yield draw(large)

    widget = shell(draw if shell is Widget else steps, large=toggle(""))
    widget.controls["large"].value = True
    if shell is RunWidget:
        widget.run()
    assert [tensor() for tensor in tensors] == [None]
    assert "stage 0 failed" in widget.status.value
    assert "raise torch.OutOfMemoryError" in widget.error.__cause__.__notes__[0]


def test_an_error_with_the_first_settings_is_raised():
    with pytest.raises(ZeroDivisionError):
        Widget(lambda n: 1 / n, n=slider("", 0, 0, 1))


def test_the_caption_gives_each_setting_as_its_control_does():
    lines = traitlets.HasTraits()
    lines.add_traits(value=traitlets.Tuple(("a" * 200, "b" * 60)))
    widget = Widget(
        lambda **_: picture_of(0),
        torch.device("cpu"),
        cap=option_slider("Cap", {"1": 1, "none": float("inf")}, float("inf")),
        family=choice("Family", {"both": ("a", "b")}),
        methods=multi_choice("Methods", {"SGD": "s", "Adam": "a"}, ["s", "a"]),
        share=slider("Share", 0.1 + 0.2, 0, 1, 0.1),
        again=toggle("Share"),
        typed=text("Typed", "F0\nB0", rows=2),
        racers=Control(lines, ipywidgets.Box()),
    )
    *short, first, second = widget.result.caption
    assert short == [
        "Cap: none",
        "Family: both",
        "Methods: SGD, Adam",
        "Share: 0.3",
        "again: no",
        "Typed: F0 / B0",
    ]
    assert (first, second) == ("racers: " + "a" * 101 + "…", "b" * 60)
    assert widget.figure.device == "CPU"


def test_a_table_and_notes_follow_a_run_and_stay_text(monkeypatch):
    monkeypatch.setattr("mini_lib.viz.widget.SECONDS_BETWEEN_PICTURES", 0)
    monkeypatch.setattr("mini_lib.viz.widget.WORK_PER_DRAWING", 0)

    def run():
        for step in range(3):
            figure = picture_of(step)
            figure.table, figure.notes = [{"<h>": "<i>", "step": step}, {"loss": 1 / 3}], ["a < b"]
            yield figure

    widget, seen = RunWidget(run), []
    widget.table.observe(lambda change: seen.append(re.findall("<t[hd]>(.*?)</t", change.new)), "value")
    widget.run()
    assert seen == [["&lt;h&gt;", "step", "loss", "&lt;i&gt;", step, "", "", "", "0.3333"] for step in "12"]
    assert "<p>a &lt; b</p>" in widget.table.value


@pytest.fixture
def counter():
    """A widget that counts to n, and the log of what its runs have done."""
    log = []

    def count(n):
        try:
            for step in range(n + 1):
                log.append((step, torch.rand(1).item(), torch.is_grad_enabled()))
                yield picture_of(step)
                yield None
        finally:
            log.append("closed")

    widget = RunWidget(count, n=slider("", 3, 0, 50))
    assert len(log) == 2
    log.clear()
    return widget, log


def test_a_run_starts_from_the_button_and_is_remembered(counter):
    widget, log = counter
    widget._repr_mimebundle_()
    assert shows(widget, 0)
    apply(widget)
    assert shows(widget, 3)
    apply(widget, n=5)
    assert shows(widget, 5)
    log.clear()
    widget.controls["n"].value = 3
    assert shows(widget, 3)
    apply(widget)
    assert not log


def test_a_stored_notebook_gets_the_finished_picture(counter, monkeypatch):
    monkeypatch.setenv(RUN_AT_ONCE, "1")
    assert counter[0]._repr_mimebundle_()["image/png"] == to_png(picture_of(3), ["n: 3"])


def test_a_picture_is_dimmed_while_the_settings_are_not_its_own(counter):
    widget, _ = counter
    assert widget.result.caption == ["NOT RUN YET", "n: 3"]
    apply(widget)
    widget.controls["n"].value = 4
    assert dimmed(widget) and widget.result.caption == ["n: 3"]
    widget.controls["n"].value = 3
    assert not dimmed(widget)


def test_a_widget_that_does_not_remember_measures_anew(counter):
    widget, log = counter
    widget.remembers = False
    apply(widget)
    apply(widget)
    assert log.count("closed") == 2 and "Finished in" in widget.status.value


@pytest.mark.parametrize("error", [None, OSError("a worker will not end")])
def test_it_says_that_it_is_stopping_until_the_run_has_cleaned_up(error):
    said = []

    def run():
        yield picture_of(0)
        try:
            yield from itertools.repeat(None)
        finally:
            said.append(widget.status.value)
            if error:
                raise error

    async def notebook():
        widget.run()
        await asyncio.sleep(0.03)
        widget.stop()

    widget = RunWidget(run)
    asyncio.run(notebook())
    assert "Stopping…" in said[0]
    assert str(error or "Stopped.") in widget.status.value and not widget.run_button.disabled


def test_a_stopped_run_is_closed_and_not_remembered(counter):
    widget, log = counter
    apply(widget, n=2)
    widget.controls["n"].value = 3
    log.clear()

    def press_stop(_change):
        widget.stop_button.click()

    widget.picture.observe(press_stop, "value")
    apply(widget)
    assert log[2:] == ["closed"]
    assert widget.result.caption == ["UNFINISHED RUN", "n: 3"]
    assert (widget.run_button.disabled, widget.stop_button.disabled) == (False, True)
    widget.picture.unobserve(press_stop, "value")
    apply(widget)
    assert shows(widget, 3)


def test_a_run_skips_its_opening_and_makes_only_the_figures_that_it_shows(monkeypatch):
    monkeypatch.setattr("mini_lib.viz.widget.SECONDS_BETWEEN_PICTURES", float("inf"))
    made = []

    def make(step):
        made.append(step)
        return picture_of(step)

    widget = RunWidget(lambda n: (partial(make, step) for step in range(n + 1)), n=slider("", 3, 0, 9))
    apply(widget, n=5)
    assert made == [0, 1, 5]
    assert shows(widget, 5)
    apply(widget, n=0)
    assert shows(widget, 0)


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("shell", [Widget, RunWidget])
def test_the_collector_waits_for_a_drawing_and_is_left_as_it_was(shell, enabled):
    seen = []

    def draw(n):
        seen.append(gc.isenabled())
        return picture_of(1 / n)

    widget = shell(draw if shell is Widget else lambda n: (draw(x) for x in [n]), n=slider("", 1, 0, 1))
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(AssertionError, match="ZeroDivisionError"):
            apply(widget, n=0)
        assert (seen[-1], gc.isenabled()) == (False, enabled)
    finally:
        gc.enable()


def test_an_interrupt_stops_a_run():
    def run():
        yield picture_of(0)
        raise KeyboardInterrupt

    widget = RunWidget(run)
    widget.run()
    assert "Stopped" in widget.status.value
    assert not widget.run_button.disabled


def test_in_an_event_loop_a_run_and_the_readers_cells_take_turns_undisturbed(counter):
    widget, log = counter
    readers = []

    async def notebook():
        widget.controls["n"].value = 50
        widget.run_button.click()
        while len(log) < 3:
            readers.append(torch.rand(1).item())
            assert not torch.is_grad_enabled()
            await asyncio.sleep(0.005)
        widget.stop_button.click()
        while log[-1] != "closed":
            await asyncio.sleep(0.005)

    torch.manual_seed(7)
    with torch.no_grad():
        asyncio.run(notebook())
    own, theirs = torch.Generator().manual_seed(0), torch.Generator().manual_seed(7)
    assert log == [*((step, torch.rand(1, generator=own).item(), True) for step in range(3)), "closed"]
    assert readers == [torch.rand(1, generator=theirs).item() for _ in readers]


@pytest.mark.parametrize("shell", [Widget, RunWidget])
def test_an_error_at_the_opening_keeps_its_line_but_none_of_its_tensors(shell):
    tensors = []

    def draw():
        held = {"tensor": torch.ones(1)}
        held["itself"] = held
        tensors.append(weakref.ref(held["tensor"]))
        raise torch.OutOfMemoryError("out of memory")

    def steps():
        yield draw()

    with pytest.raises(torch.OutOfMemoryError) as caught:
        shell(draw if shell is Widget else steps)
    assert [tensor() for tensor in tensors] == [None]
    assert "raise torch.OutOfMemoryError" in caught.value.__notes__[0]


def test_a_control_may_hold_an_ipywidget_whose_options_have_no_labels():
    field = ipywidgets.RadioButtons(options=["SGD", "Adam"])
    widget = Widget(picture_of, value=Control(field, field, "Optimizer"))
    assert widget.result.caption == ["Optimizer: SGD"]
