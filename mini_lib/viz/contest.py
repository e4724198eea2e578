"""The widget of chapter 07, in which the reader races a list of contenders."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import ipywidgets
from matplotlib.figure import Figure

from mini_lib.course.contender import Contender, Standing
from mini_lib.course.contest import Contest
from mini_lib.course.device import Device, pick_device, sized
from mini_lib.course.settings import STEPS
from mini_lib.course.standings import conclusions, ranked_table
from mini_lib.course.tasks import Task, default_seeds, fashion_task, text_task
from mini_lib.viz.contender_list import ContenderList
from mini_lib.viz.controls import Control, choice, option_slider, slider
from mini_lib.viz.curves import curves_figure
from mini_lib.viz.widget import Drawing, RunWidget

SECONDS_BETWEEN_LOOKS = 0.2  # for a click on Stop


def contest_figure(standings: Sequence[Standing], steps: int) -> Figure:
    figure = curves_figure(standings, steps)
    figure.table, figure.notes = ranked_table(standings), conclusions(standings)
    return figure


class ContestWidget(RunWidget):
    """Run tunes each contender that has no rate, and then races them all over seeds."""

    remembers = False  # The contests do, run by run.

    def __init__(self, contenders: Sequence[Contender], device: Device = None) -> None:
        device = pick_device(device)
        tasks: dict[str, Callable[..., Task]] = {
            "Fashion-MNIST": partial(fashion_task, device=device),
            "character transformer": partial(
                text_task, device=device, width=sized(32, gpu=64, device=device)
            ),
        }
        self._contest = functools.cache(lambda task, steps: Contest(tasks[task], steps))
        self._going = False  # from Run to Stop, even if a touch of a control has broken the run off
        self.contenders = ContenderList(list(contenders))
        super().__init__(
            self._race,
            device,
            contenders=Control(self.contenders, self.contenders, "Contenders"),
            task=choice("Task", list(tasks)),
            steps=option_slider("Updates", [STEPS * 2**power // 4 for power in range(5)], STEPS),
            seeds=slider("Seeds", default_seeds(device), 1, 10),
        )

    def tune(self) -> None:
        """Forget the rates that were typed in, and run."""
        self._going = False
        self.contenders.clear_rates()
        self.run()

    def run(self) -> None:
        self._going = True
        super().run()

    def _open(self) -> None:
        super()._open()
        self.tune_button = ipywidgets.Button(description="Tune rates", layout={"width": "100px"})
        self.tune_button.on_click(lambda _button: self.tune())
        self.stop_button.on_click(lambda _button: setattr(self, "_going", False))
        run, *rest = self._footer.children
        self._footer.children = [run, self.tune_button, *rest]

    def _refresh(self) -> None:
        """A name, a colour or a synchronous run's cuts change the picture alone, so they cost no training."""
        super()._refresh()
        contenders, task, steps, seeds = self.settings.values()
        with self._errors_shown():
            contest = self._contest(task, steps)
            standings = contest.standings(contenders, seeds)
            if self._going and contest.can_resume(contenders, seeds):
                self.run()
            elif standings and all(each.finished or each.problem for each in standings):
                self._show(contest_figure(standings, steps))
                self._say("Finished. These runs are remembered.")

    def _race(
        self, contenders: Sequence[Contender], task: str, steps: int, seeds: int
    ) -> Iterator[Drawing | None]:
        contest = self._contest(task, steps)

        def picture() -> Figure:
            return contest_figure(contest.standings(contenders, seeds), steps)

        yield picture
        if not contenders:
            raise ValueError("Add a contender.")
        looked = time.monotonic()
        with contextlib.closing(contest.train(contenders, seeds)) as work:
            for news in work:
                if news or time.monotonic() > looked + SECONDS_BETWEEN_LOOKS:
                    yield picture if news else None
                    looked = time.monotonic()
        yield picture
