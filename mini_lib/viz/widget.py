"""The frame of every widget: controls above a picture, which a pure function draws from the settings."""

import contextlib
import gc
import inspect
import os
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

import ipywidgets
import torch
from IPython.display import display
from matplotlib.figure import Figure

from mini_lib.course.readers_code import explain_error
from mini_lib.viz.controls import Control, button, describe
from mini_lib.viz.inbox import message_waits, model_ids_under, readable_kernel, running_loop
from mini_lib.viz.isolation import Isolation
from mini_lib.viz.layout import Pane, message_html, row
from mini_lib.viz.outputs import Output
from mini_lib.viz.pinning import Pin
from mini_lib.viz.result import Result, State
from mini_lib.viz.saving import save_results
from mini_lib.viz.style import FOR_LIGHT_THEMES, RUN_AT_ONCE, ran_on

REMEMBERED_RUNS = 64
SECONDS_BETWEEN_PICTURES = 0.3
WORK_PER_DRAWING = 6  # a run works at least this many times as long as it draws

Steps = Generator[None, None, None]
Drawing = Figure | Callable[[], Figure]


class Widget:
    """Shows `draw(**settings)`, and draws it again whenever a control moves.

    Each keyword names a setting and gives its control. What `draw` raises for the first settings is raised
    here. Later it is shown in the widget, and kept in `error`. A widget that trains or measures gives its `device`.

    >>> from mini_lib.viz.controls import slider
    >>> from mini_lib.viz.style import new_figure
    >>> widget = Widget(lambda rows: new_figure(rows)[0], rows=slider("Rows", 1, low=1, high=3))
    >>> widget.controls["rows"].value = 2
    >>> len(widget.figure.axes), widget.result.caption
    (2, ['Rows: 2'])
    """

    result: Result  # the one that is shown

    def __init__(
        self, draw: Callable[..., Any], device: torch.device | None = None, /, **controls: Control
    ) -> None:
        self.device, self._draw, self._controls = device, draw, controls
        self.controls = {name: control.field for name, control in controls.items()}
        self.error: Exception | None = None
        self._pin: Pin | None = None
        self._build_view()
        try:
            self._open()
        except Exception as error:
            _drop_frames(error)  # a notebook keeps the last error that a cell has raised
            gc.collect()
            raise
        for field in self.controls.values():
            field.observe(self._on_change, "value")

    @property
    def settings(self) -> dict[str, Any]:
        return {name: field.value for name, field in self.controls.items()}

    @property
    def figure(self) -> Figure:
        return self.result.figure

    def pin(self) -> None:
        """Keep the present result in view, and draw the next ones on the same scales."""
        self._pin = Pin(self._require_result())
        self._present(self.result)
        self._button_message.value = message_html("Pinned. The next result will be drawn on the same scales.")

    def unpin(self) -> None:
        self._pin = None
        self._present(self.result)

    def save(self, name: str | os.PathLike[str] = "results/result") -> list[Path]:
        """Write what is shown to `name`-1.png, .svg and .csv, or under the next number that is free."""
        results = {"latest": self._require_result()}
        if self._pin and self._pin.result is not self.result:
            results["pinned"] = self._pin.result
        pictures = [pane.picture.value for pane in self._panes.children]
        paths = save_results(Path(name).expanduser().absolute(), results, pictures)
        self._button_message.value = message_html(
            f"Saved in {paths[0].parent}: {', '.join(path.name for path in paths)}"
        )
        return paths

    def _ipython_display_(self) -> None:
        if not os.environ.get(RUN_AT_ONCE):
            self._output.show("<widget>")
            return
        display(self._repr_mimebundle_(), raw=True, metadata=FOR_LIGHT_THEMES)
        if self.table.value:
            display({"text/html": self.table.value, "text/plain": "<table>"}, raw=True)

    def _repr_mimebundle_(self, **_options: object) -> dict[str, Any]:
        """The static picture that is shown where no kernel runs, as on GitHub."""
        return {"image/png": bytes(self.picture.value), "text/plain": "<widget>"}

    def _build_view(self) -> None:
        self.status, self._button_message = ipywidgets.HTML(), ipywidgets.HTML()
        self.pin_button = button("Pin", lambda: self._press(self.unpin if self._pin else self.pin))
        self.save_button = button("Save", lambda: self._press(self.save))
        self._latest, self._pinned = Pane(), Pane()
        self.picture, self.table = self._latest.picture, self._latest.table
        self._footer = row([self.status], flex="1 1 300px")
        self._panes = row([], align_items="flex-start")
        self.view = ipywidgets.VBox().add_class("mini-lib-widget")
        self._output = Output(self.view.model_id)
        self.view.children = [
            ipywidgets.HTML(self._output.style, layout={"display": "none"}),
            row(control.view for control in self._controls.values()),
            row([self._footer, row([self.pin_button, self.save_button])], align_items="flex-start"),
            self._button_message,
            self._panes,
        ]

    def _open(self) -> None:
        """Show the first picture."""
        self._refresh()

    def _on_change(self, _change: object) -> None:
        with self._errors_shown():
            self._refresh()
        self._free_failed_work()

    def _refresh(self) -> None:
        """Respond to a change of the settings."""
        with Isolation(self.device).in_use():
            self._show(self._draw(**self.settings), self.settings)
        self._set_status("")

    def _show(self, drawing: Drawing, settings: Mapping[str, Any], state: State = State.FINISHED) -> None:
        """Show a drawing as the result of `settings`."""
        figure = drawing() if callable(drawing) else drawing
        if self.device is not None:
            ran_on(figure, self.device)
        self._present(Result(figure, describe(self._controls, settings), repr(settings), state))

    def _present(self, result: Result) -> None:
        """Put a result in view, beside the pinned one if there is one."""
        if self._pin and self._pin.result is not result:
            png, pinned_png = self._pin.beside(result)
            self._pinned.show(pinned_png, self._pin.result.html)
            self._panes.children = [self._latest, self._pinned]
        else:
            png = result.png
            self._panes.children = [self._latest]
        self.result, self._button_message.value = result, ""
        self._latest.show(png, result.html)
        self._output.keep((pane.picture.value, pane.table.value) for pane in self._panes.children)
        self._update_controls()

    def _set_status(self, message: str, error: Exception | None = None) -> None:
        self.error, self.status.value = error, message_html(message, error)
        self._update_controls()

    def _update_controls(self) -> None:
        """Dim the picture if it does not match the settings, and name the button that pins and unpins."""
        is_outdated = self.error or self.result.key != repr(self.settings)
        (self._latest.add_class if is_outdated else self._latest.remove_class)("mini-lib-outdated")
        self.pin_button.description = "Unpin" if self._pin else "Pin"

    def _require_result(self) -> Result:
        if self.result.state == State.NOT_RUN:
            raise ValueError("The widget has no result yet. Press Run, or call run(), first.")
        return self.result

    def _press(self, action: Callable[[], object]) -> None:
        """Run a button's action. An error, such as a full disk, is shown without touching the result."""
        try:
            action()
        except Exception as error:
            self._button_message.value = message_html(_explain(error), error)

    @contextlib.contextmanager
    def _errors_shown(self) -> Iterator[None]:
        # ipywidgets would send the traceback to a log that the reader never sees.
        try:
            yield
        except Exception as error:
            self._set_status(_explain(error), error)
            _drop_frames(error)

    def _free_failed_work(self) -> None:
        """Collect garbage after an error. Reference cycles keep a failed run's tensors, which may fill the GPU."""
        if self.error:
            gc.collect()


class RunWidget(Widget):
    """A widget for long work, which starts from a button and can be stopped.

    `draw(**settings)` is a generator. It yields a figure when it has more to show, or None just to let Stop
    act. In place of a figure it may yield a function that makes one, which is called only if a picture is due.

    The first figure, usually empty axes, should come at once. The widget opens with it, and a run does not
    show it again. The last picture of a finished run is remembered, and comes back with its settings.
    """

    remembers = True  # False where Run should measure anew each time
    _steps: Steps | None = None  # of the run that is under way

    def _open(self) -> None:
        self.run_button = button("Run", self.run, style="primary")
        self.stop_button = button("Stop", self.stop)
        self._footer.children = [self.run_button, self.stop_button, self.status]
        self._finished: dict[str, Result] = {}
        with Isolation(self.device).in_use(), contextlib.closing(self._draw(**self.settings)) as drawings:
            self._show(next(filter(None, drawings)), self.settings, State.NOT_RUN)
        self._set_status("Press Run.")

    def _repr_mimebundle_(self, **_options: object) -> dict[str, Any]:
        if os.environ.get(RUN_AT_ONCE):
            self.run()
            if self.error:
                raise self.error
        return super()._repr_mimebundle_()

    def run(self) -> None:
        """Run with the current settings, unless their result is remembered."""
        if not self._steps and not self._recall():
            self._steps = self._run_steps(self.settings)
            self._set_status("Running…")
            self._advance(self._steps, Isolation(self.device))

    def stop(self) -> None:
        """End the run, and keep what it has drawn so far."""
        if self._steps:
            self._set_status("Stopping…")  # worker processes take a while to end
            steps, self._steps = self._steps, None
            if inspect.getgeneratorstate(steps) != inspect.GEN_RUNNING:  # else `_advance` closes it
                with contextlib.suppress(KeyboardInterrupt):
                    steps.close()
            if not self.error:
                self._set_status("Stopped.")

    def _refresh(self) -> None:
        self.stop()
        if not self._recall():
            self._set_status("The settings have changed. Press Run.")

    def _recall(self) -> bool:
        """Show the remembered result for the present settings. Returns whether there is one."""
        key = repr(self.settings)
        if not self.remembers or key not in self._finished:
            return False
        self._present(self._finished[key])
        self._set_status("Finished. This run is remembered.")
        return True

    def _update_controls(self) -> None:
        """Also enable only the buttons that can act. Any click would end a run, so during one there is only Stop."""
        super()._update_controls()
        running = self._steps is not None
        self.run_button.disabled, self.stop_button.disabled = running, not running
        self.pin_button.disabled = self.save_button.disabled = running or self.result.state == State.NOT_RUN

    def _advance(self, steps: Steps, isolation: Isolation) -> None:
        """Take steps until the run ends, or the reader touches this widget."""
        kernel = readable_kernel()
        loop = None if kernel or os.environ.get(RUN_AT_ONCE) else running_loop()
        with contextlib.suppress(KeyboardInterrupt):
            while self._steps is steps:
                with isolation.in_use():
                    next(steps, None)
                if kernel and message_waits(kernel, model_ids_under(self.view) - {self.run_button.model_id}):
                    break
                if loop:
                    # Other kernels hear a click only while idle, so hand control back between steps.
                    loop.call_later(0.02, self._advance, steps, isolation)
                    return
        if self._steps is steps:
            self.stop()
        steps.close()
        self._free_failed_work()

    def _run_steps(self, settings: dict[str, Any]) -> Steps:
        """The run, as a generator that yields whenever it can be stopped. It shows a picture whenever one is due."""
        started = due = time.monotonic()
        with self._errors_shown(), contextlib.closing(self._draw(**settings)) as drawings:
            latest, is_new = next(filter(None, drawings)), False  # the opening one, which is not shown again
            for drawing in drawings:
                if drawing:
                    latest, is_new = drawing, True
                now = time.monotonic()
                if is_new and now >= due:
                    self._show(latest, settings, State.UNFINISHED)
                    latest, is_new = self.figure, False
                    drawing_time = time.monotonic() - now
                    due = now + drawing_time + max(SECONDS_BETWEEN_PICTURES, WORK_PER_DRAWING * drawing_time)
                yield
            self._show(latest, settings)
            self._remember()
            self._set_status(f"Finished in {time.monotonic() - started:.1f} s.")
        self._steps = None
        self._update_controls()

    def _remember(self) -> None:
        if self.remembers:
            self._finished[self.result.key] = self.result
        if len(self._finished) > REMEMBERED_RUNS:
            del self._finished[next(iter(self._finished))]


def _drop_frames(error: BaseException) -> None:
    """Turn the traceback of `error`, and of its causes, into a note. Its frames hold all the failed run's tensors."""
    if error.__traceback__ is not None:
        error.add_note("".join(["It was raised at:\n", *traceback.format_tb(error.__traceback__)]))
        error.__traceback__ = None
        for earlier in filter(None, (error.__cause__, error.__context__)):
            _drop_frames(earlier)


def _explain(error: Exception) -> str:
    if isinstance(error, ValueError):  # as a widget raises for bad settings
        return str(error)
    return f"That did not work. {explain_error(error) or f'{type(error).__name__}: {error}'}"
