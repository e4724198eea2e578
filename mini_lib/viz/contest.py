"""The widget of chapter 9, in which the reader compares a list of configurations."""

import dataclasses
import functools
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from matplotlib.figure import Figure

from mini_lib.course.contender import Contender
from mini_lib.course.contest import Contest, Work
from mini_lib.course.device import Device, pick_device, sized
from mini_lib.course.readers_code import edited_definitions
from mini_lib.course.results import conclusions, ranked_table
from mini_lib.course.settings import STEPS
from mini_lib.course.tasks import Task, fashion_task, text_task
from mini_lib.viz.contender_list import ContenderList
from mini_lib.viz.controls import Control, button, choice, option_slider, slider
from mini_lib.viz.curves import curves_figure
from mini_lib.viz.widget import Drawing, RunWidget

SECONDS_BETWEEN_CHECKS = 0.2  # for a click on Stop

# By the list that a cell gives to its widget: the code in that list, and the settings as the reader left them.
LAST_STATES: dict[Hashable, tuple[list[Any], dict[str, Any]]] = {}


def contest_figure(contest: Contest) -> Figure:
    """The curves, the ranked table and the conclusions, as far as the contest has run."""
    results = contest.results()
    figure = curves_figure(results, contest.steps)
    figure.table, figure.notes = ranked_table(results), conclusions(results)
    return figure


class ContestWidget(RunWidget):
    """Its Run button tunes each configuration that has no learning rate, and then trains all on several seeds."""

    remembers = False  # `Contest` remembers the single runs instead

    def __init__(
        self, contenders: Sequence[Contender], device: Device = None, task: Task | None = None
    ) -> None:
        device = task.device if task else pick_device(device)
        self._tasks = _tasks_on(device, task)
        self._wants_run = False  # true from Run to Stop, even if a control has interrupted the run
        self._paused: tuple[object, Work] | None = None  # an interrupted contest's request, and its work
        contenders = list(contenders)  # a copy, for "Reset the list"
        self.contenders = ContenderList(contenders)
        self._own_code = [
            code for row in contenders for code in (row.optimizer, row.remedy) if callable(code)
        ]
        # A cell is recognised by its list. Its code is new each time, so only its names and its pattern count.
        numbers = {code: number for number, code in enumerate(self._own_code)}
        pattern = [(contender.kind, _with_code(contender, numbers)) for contender in contenders]
        self._cell = repr(pattern), *self._tasks
        controls = {
            "contenders": Control(self.contenders, self.contenders, "Contenders"),
            "task": choice("Task", list(self._tasks)),
            "steps": option_slider("Updates", [STEPS * 2**power // 4 for power in range(5)], STEPS),
            # Seeds are batched, so on a GPU more of them take hardly longer.
            "seeds": slider("Seeds", sized(3, gpu=8, rehearsal=2, device=device), 1, 10),
        }
        if self._cell in LAST_STATES:
            self._restore(controls, *LAST_STATES[self._cell])
        super().__init__(self._race, device, **controls)
        self._show_or_resume()

    def tune(self) -> None:
        """Clear the learning rates and the momenta that were typed in, and run, which tunes them."""
        self._wants_run = False
        self.contenders.clear_tunable()
        self.run()

    def run(self) -> None:
        self._wants_run = True
        super().run()

    def _restore(
        self, controls: Mapping[str, Control], old_code: list[Any], settings: dict[str, Any]
    ) -> None:
        """Take over the settings from the cell's previous widget, with this cell's code in place of the old."""
        new_code = dict(zip(old_code, self._own_code, strict=True))
        self.contenders.show([_with_code(contender, new_code) for contender in settings["contenders"]])
        for name in ("task", "steps", "seeds"):
            controls[name].field.value = settings[name]

    def _open(self) -> None:
        super()._open()
        self.tune_button = button("Tune all", self.tune)
        self.stop_button.on_click(lambda _button: setattr(self, "_wants_run", False))
        self._footer.children = [self.run_button, self.tune_button, self.stop_button, self.status]

    def _refresh(self) -> None:
        LAST_STATES[self._cell] = self._own_code, self.settings
        super()._refresh()
        self._show_or_resume()

    def _show_or_resume(self) -> None:
        """Redraw or continue if the settings need no new training, as after a change of a name or a colour."""
        contest = self._contest(**self.settings)
        if self._wants_run and self._paused_work(contest):
            self.run()
        elif contest.contenders and all(result.finished or result.problem for result in contest.results()):
            self._show(contest_figure(contest), self.settings)
            self._set_status("Finished. These runs are remembered.")

    def _contest(self, contenders: Sequence[Contender], task: str, steps: int, seeds: int) -> Contest:
        """The comparison that the settings describe, with the latest definitions of the reader's code."""
        chosen_task, edited = self._tasks[task](), edited_definitions(self._own_code)
        latest = {code: _latest_form(code, edited) for code in self._own_code}
        # What lies deeper, such as a base class or a task's model, cannot be replaced from here.
        outdated = list(edited_definitions([*latest.values(), chosen_task.definition]))
        if outdated:
            raise ValueError(
                f"{outdated[0].__name__} has been edited, and its old form is still in use. Run the cells that "
                "use it again, and then this widget's cell."
            )
        return Contest([_with_code(contender, latest) for contender in contenders], chosen_task, steps, seeds)

    def _paused_work(self, contest: Contest) -> Work | None:
        """The work that was interrupted, if `contest` needs the very same runs."""
        return self._paused[1] if self._paused and self._paused[0] == contest.request else None

    def _race(self, **settings: Any) -> Iterator[Drawing | None]:
        contest = self._contest(**settings)
        picture = functools.partial(contest_figure, contest)
        yield picture
        if not contest.contenders:
            raise ValueError("Add a contender.")
        work = self._paused_work(contest) or contest.train()
        self._paused, checked_at = None, time.monotonic()
        for has_news in work:
            if has_news or time.monotonic() > checked_at + SECONDS_BETWEEN_CHECKS:
                self._paused = contest.request, work  # only here can the work be left and taken up again
                yield picture if has_news else None
                self._paused, checked_at = None, time.monotonic()
        yield picture


def _tasks_on(device: torch.device, own: Task | None) -> dict[str, Callable[[], Task]]:
    """The tasks that the widget offers, by name. Each is made when it is first chosen."""
    if own:
        return {"your own": lambda: own}
    width = sized(32, gpu=64, device=device)
    return {
        "Fashion-MNIST": functools.cache(lambda: fashion_task(device=device)),
        "character transformer": functools.cache(lambda: text_task(device=device, width=width)),
    }


def _latest_form(code: Any, edited: Mapping[Any, Any]) -> Any:
    if isinstance(code, functools.partial):
        return functools.partial(_latest_form(code.func, edited), *code.args, **code.keywords)
    return edited.get(code, code)


def _with_code(contender: Contender, new_code: Mapping[Any, Any]) -> Contender:
    """The same configuration, with its optimizer and its method replaced as `new_code` says."""
    optimizer, remedy = (new_code.get(code, code) for code in (contender.optimizer, contender.remedy))
    return dataclasses.replace(contender, optimizer=optimizer, remedy=remedy)
