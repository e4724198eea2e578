import math

import pytest
import torch
import torch.nn.functional as F

from mini_lib import Pipeline
from mini_lib.memory import MemoryLog
from mini_lib.pipeline import Trace
from mini_lib.schedule import make_schedule, simulate
from mini_lib.viz.style import to_png
from mini_lib.viz.trace import meter_times
from tests.pipeline.plain import data, mlp, sgd

pytestmark = pytest.mark.filterwarnings("error")


def drawn(trace):
    """The panels by the first word of their titles."""
    figure = trace.plot()
    to_png(figure)
    return {axes.get_title("left").split()[0].strip(",:"): axes for axes in figure.axes}


def test_it_draws_the_traces_own_numbers_and_names_the_device():
    trace = Pipeline(mlp(3), 3, F.cross_entropy, sgd, schedule="async").fit(data([8] * 6), memory=True)
    panels = drawn(trace)
    assert list(panels["Loss"].lines[0].get_ydata()) == trace.losses
    assert [list(line.get_ydata()) for line in panels["Gap"].lines] == [trace.gaps(0), trace.gaps(1)]
    peaks = [trace.memory[stage].peak / 2**20 for stage in range(3)]
    assert [max(line.get_ydata()) for line in panels["Memory"].lines] == peaks
    assert [
        sum(bar.get_height() for bar in bars) for bars in zip(*panels["Each"].containers, strict=True)
    ] == peaks
    assert trace.plot().device == "CPU"


def test_one_synchronous_batch_on_replicas_has_a_row_for_each_worker_and_no_gap():
    panels = drawn(Pipeline(mlp(), 2, F.cross_entropy, sgd, schedule="1f1b", replicas=2).fit(data([8])))
    assert set(panels) == {"Loss", "Gap", "Timeline"} and len(panels["Timeline"].get_yticks()) == 4
    assert "no gradient was stale" in panels["Gap"].texts[0].get_text()


def test_without_a_stash_it_says_that_the_gap_was_not_measured():
    panels = drawn(Pipeline(mlp(), 2, F.cross_entropy, sgd, stash=False, schedule="async").fit(data([8] * 3)))
    assert "Not measured" in panels["Gap"].texts[0].get_text()


def test_a_long_run_shows_every_loss_and_the_last_batches():
    events = simulate(make_schedule("gpipe", 2, 1), batches=2000).events  # six actions in six seconds each
    panels = drawn(Trace([1.0] * 2000, events))
    assert len(panels["Loss"].lines[0].get_xdata()) == 2000
    assert panels["Timeline"].get_title("left") == "Timeline, from batch 1980 on"
    assert panels["Timeline"].get_xlim()[0] == 1980 * 6000


@pytest.mark.parametrize("losses", [[2.0, 1e300, math.inf, math.nan], [math.nan], [-1.0, 0.0, -math.inf]])
def test_a_diverged_run_says_where(losses):
    first = [math.isfinite(loss) for loss in losses].index(False)
    assert drawn(Trace(losses))["Loss"].get_title("left") == f"Loss: diverged at batch {first}"


def test_an_empty_trace_says_so():
    assert drawn(Trace())["Loss"].texts[0].get_text() == "Nothing has been trained."


@pytest.mark.parametrize(("cuda_events", "words"), [(True, "CUDA events"), (False, "launches only")])
def test_on_a_gpu_it_says_what_was_timed(monkeypatch, cuda_events, words):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Mock GPU")
    trace = Trace(
        devices=[torch.device(name) for name in ("cuda:0", "cpu", "cuda:1")], cuda_events=cuda_events
    )
    assert words in drawn(trace)["Timeline"].get_title("left") and trace.plot().device == "Mock GPU and CPU"


def test_a_meter_starts_with_the_first_action_of_replica_0():
    first, *_ = simulate(make_schedule("gpipe", 1, 1)).events
    events = [first._replace(replica=1, start=1.0), first._replace(start=2.0)]
    assert list(meter_times(Trace([1.0], events, {0: MemoryLog([7.0, 8.0], {})}), 0)) == [2, 3]
