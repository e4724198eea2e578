"""The shell of every widget: controls above a picture, round a pure function from settings to a figure."""

import asyncio
import contextlib
import gc
import html
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import ipywidgets
import torch
from matplotlib.figure import Figure

from mini_lib.viz.controls import Control
from mini_lib.viz.inbox import message_waits, readable_kernel
from mini_lib.viz.style import VERMILION, ran_on, to_png

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
# Set while a notebook is executed for its stored pictures, when nobody is there to press Run.
RUN_AT_ONCE = "MINI_LIB_RUN_WIDGETS"
REMEMBERED_RUNS = 64
SECONDS_BETWEEN_PICTURES = 0.3
WORK_PER_DRAWING = 6  # a run works at least this many times as long as it draws

Steps = Generator[bool, None, None]
Drawing = Figure | Callable[[], Figure]


class Widget:
    """Shows `draw(**settings)`, and draws it again whenever a control moves.

    Each keyword names a setting and gives its control. What `draw` raises for the first settings is raised
    here. Later it is shown in the widget, and kept in `error`. A widget that trains or measures gives its `device`.

    >>> from mini_lib.viz.controls import slider
    >>> from mini_lib.viz.style import new_figure
    >>> widget = Widget(lambda rows: new_figure(rows)[0], rows=slider("Rows", 1, low=1, high=3))
    >>> widget.controls["rows"].value = 2
    >>> len(widget.figure.axes)
    2
    """

    def __init__(
        self, draw: Callable[..., Any], device: torch.device | None = None, /, **controls: Control
    ) -> None:
        self.device = device
        self.controls = {name: control.field for name, control in controls.items()}
        self.figure: Figure | None = None
        self.error: Exception | None = None
        self.status = ipywidgets.HTML()
        layout = {"max_width": "100%", "align_self": "flex-start", "margin": "6px 0 0"}
        self.picture = ipywidgets.Image(format="png", layout=layout)
        self._draw = draw
        self._footer = _row([self.status])
        self.view = ipywidgets.VBox(
            [_row(control.view for control in controls.values()), self._footer, self.picture]
        )
        self.view.add_class("mini-lib-widget")  # the classes are for finding things in a browser
        self._open()
        if self.error:
            raise self.error
        for field in self.controls.values():
            field.observe(lambda _change: self._refresh(), "value")

    @property
    def settings(self) -> dict[str, Any]:
        return {name: field.value for name, field in self.controls.items()}

    def _repr_mimebundle_(self, **_options: object) -> dict[str, Any]:
        # A live notebook shows the view. Where no kernel runs, as on GitHub, the picture stands in for it.
        view = {"version_major": 2, "version_minor": 0, "model_id": self.view.model_id}
        return {WIDGET_VIEW: view, "image/png": bytes(self.picture.value), "text/plain": "<widget>"}

    def _open(self) -> None:
        self._refresh()

    def _refresh(self) -> None:
        with self._errors_shown(), _Randomness().in_use(), _collector_paused():
            self._show(self._draw(**self.settings))
            self._say("")

    def _show(self, drawing: Drawing) -> None:
        figure = drawing() if callable(drawing) else drawing
        if self.device is not None:
            ran_on(figure, self.device)
        self.figure, self.picture.value = figure, to_png(figure)

    def _say(self, message: str, error: Exception | None = None) -> None:
        self.error = error
        kind, style = "mini-lib-note", "line-height: 1.3; white-space: pre-wrap; margin: 4px"
        if error:
            kind, style = "mini-lib-error", f"{style}; border-left: 4px solid {VERMILION}; padding: 4px 10px"
        self.status.value = message and f'<div class="{kind}" style="{style}">{html.escape(message)}</div>'

    @contextlib.contextmanager
    def _errors_shown(self) -> Iterator[None]:
        # ipywidgets would send the traceback to a log that the reader never sees.
        try:
            yield
        except ValueError as error:
            self._say(str(error), error)
        except Exception as error:
            self._say(f"That did not work. {type(error).__name__}: {error}", error)


class RunWidget(Widget):
    """A widget for long work, which starts from a button and can be stopped.

    `draw(**settings)` is a generator. It yields a figure when it has more to show, or None just to let Stop
    act. In place of a figure it may yield a function that makes one, which is called only if a picture is due.

    The first figure, usually empty axes, should come at once. The widget opens with it, and a run goes
    straight on to the second. The last picture of a finished run is remembered, and comes back with its settings.
    """

    def _open(self) -> None:
        self.run_button = ipywidgets.Button(
            description="Run", button_style="primary", layout={"width": "80px"}
        )
        self.stop_button = ipywidgets.Button(description="Stop", disabled=True, layout={"width": "80px"})
        self.run_button.on_click(lambda _button: self.run())
        self.stop_button.on_click(lambda _button: self.stop())
        self._footer.children = [self.run_button, self.stop_button, self.status]
        self._finished: dict[str, tuple[Figure | None, bytes]] = {}
        self._steps: Steps | None = None
        with _Randomness().in_use(), contextlib.closing(self._draw(**self.settings)) as drawings:
            self._show(next(drawing for drawing in drawings if drawing is not None))
        self._say("Press Run.")

    def _repr_mimebundle_(self, **options: object) -> dict[str, Any]:
        if os.environ.get(RUN_AT_ONCE):
            self.run()
            if self.error:
                raise self.error
        return super()._repr_mimebundle_(**options)

    def run(self) -> None:
        """Run with the current settings, unless their result is remembered."""
        if self._steps is None and not self._recall():
            self._say("Running…")
            steps = self._run_steps(self.settings)
            self._set_steps(steps)
            self._advance(steps)

    def stop(self) -> None:
        """End the run, and keep what it has drawn so far."""
        if self._steps is not None:
            self._set_steps(None)
            self._say("Stopped.")

    def _refresh(self) -> None:
        self.stop()
        if not self._recall():
            self._say("The settings have changed. Press Run.")

    def _recall(self) -> bool:
        if remembered := self._finished.get(repr(self.settings)):
            self.figure, self.picture.value = remembered
            self._say("Finished. This run is remembered.")
        return remembered is not None

    def _set_steps(self, steps: Steps | None) -> None:
        self._steps = steps
        self.run_button.disabled = steps is not None
        self.stop_button.disabled = steps is None

    def _advance(self, steps: Steps) -> None:
        """Take steps until the run ends, or the reader touches this widget."""
        kernel, model_ids = readable_kernel(), _model_ids(self.view) - {self.run_button.model_id}
        loop = None if kernel or os.environ.get(RUN_AT_ONCE) else _running_loop()
        with contextlib.suppress(KeyboardInterrupt):
            while self._steps is steps and next(steps, False):
                if kernel and message_waits(kernel, model_ids):
                    break
                if loop:
                    # Other kernels hear a click only while idle, so hand control back between steps.
                    loop.call_later(0.02, self._advance, steps)
                    return
        if self._steps is steps:
            self.stop()
        steps.close()

    def _run_steps(self, settings: dict[str, Any]) -> Steps:
        randomness, started = _Randomness(), time.monotonic()
        unshown: Drawing | None = None
        received, next_at = 0, started
        with self._errors_shown(), contextlib.closing(self._draw(**settings)) as drawings:
            while True:
                with randomness.in_use(), _collector_paused():
                    drawing = next(drawings, ...)
                    if drawing is ...:
                        break
                    if drawing is not None:
                        unshown, received = drawing, received + 1
                    if unshown is not None and received > 1 and time.monotonic() >= next_at:
                        next_at = self._show_and_rest(unshown)
                        unshown = None
                yield True
            if unshown is not None:
                self._show(unshown)
            self._finished[repr(settings)] = self.figure, self.picture.value
            if len(self._finished) > REMEMBERED_RUNS:
                del self._finished[next(iter(self._finished))]
            self._say(f"Finished in {time.monotonic() - started:.1f} s.")
        self._set_steps(None)

    def _show_and_rest(self, drawing: Drawing) -> float:
        """Returns when the next picture is due."""
        began = time.monotonic()
        self._show(drawing)
        now = time.monotonic()
        return now + max(SECONDS_BETWEEN_PICTURES, WORK_PER_DRAWING * (now - began))


class _Randomness:
    """A widget's own stream of random numbers, so that it and the reader's cells never disturb each other."""

    def __init__(self) -> None:
        self._state = torch.Generator().manual_seed(0).get_state()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        # Gradients are on even if one of the reader's cells has turned them off.
        with torch.random.fork_rng(gpus), torch.enable_grad():
            torch.set_rng_state(self._state)
            yield
            self._state = torch.get_rng_state()


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Put off garbage collection, as `timeit` does.

    A figure is thousands of objects. Collections made while it is drawn would age them, and that soon brings
    on a full collection, which stalls the widget for as long as it takes to walk all of torch's objects.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _row(children: Iterable[Any]) -> Any:
    return ipywidgets.Box(list(children), layout={"flex_flow": "row wrap", "align_items": "flex-end"})


def _model_ids(widget: Any) -> set[str]:
    return {widget.model_id}.union(*map(_model_ids, getattr(widget, "children", ())))


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
