"""The recorder's use of CUDA events, against a mock GPU that runs behind its host."""

import pytest
import torch
import torch.nn.functional as F

from mini_lib import Pipeline
from mini_lib.pipeline import event_clock, recorder
from mini_lib.pipeline.recorder import Recorder
from mini_lib.schedule import Action, Event, Kind
from tests.pipeline.plain import data, mlp, sgd

GPU, CPU = torch.device("cuda", 1), torch.device("cpu")


class MockGpu:
    def __init__(self):
        self.queued = self.done = 5000.0  # milliseconds on its own clock
        self.waits = 0

    def event(self, enable_timing):
        assert enable_timing
        return MockEvent(self)


class MockEvent:
    def __init__(self, gpu):
        self.gpu = gpu

    def record(self, stream):
        assert stream == f"stream of {GPU}"
        self.time = self.gpu.queued

    def query(self):
        return self.time <= self.gpu.done

    def synchronize(self):
        self.gpu.waits += not self.query()
        self.gpu.done = max(self.gpu.done, self.time)

    def elapsed_time(self, end):
        assert self.query() and end.query(), "CUDA refuses an event that has not happened"
        return end.time - self.time


@pytest.fixture
def gpu(monkeypatch):
    gpu = MockGpu()
    monkeypatch.setattr(torch.cuda, "Event", gpu.event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: f"stream of {device}")
    for module in (event_clock, recorder):
        monkeypatch.setattr(module, "perf_counter", lambda: 101.0)
    return gpu


def act(record, gpu, stage, milliseconds):
    start = record.now(stage)
    gpu.queued += milliseconds
    record.add(Action(Kind.FORWARD, 0, stage), start, version=0)


def spans(record):
    return [(event.start, event.end) for event in map(Event._make, record.report(0, {}).rows)]


def test_times_are_the_gpus_and_count_from_the_start_of_the_fit(gpu):
    record = Recorder(0, 0, 100.0, {0: GPU, 1: CPU}, cuda_events=True)
    act(record, gpu, 0, 250)
    act(record, gpu, 1, 500)
    act(record, gpu, 0, 125)
    assert gpu.waits == 0
    assert spans(record) == [(1.0, 1.25), (1.0, 1.0), (1.75, 1.875)]
    act(record, gpu, 0, 125)
    assert spans(record) == [(1.875, 2.0)]


def test_a_long_run_reads_what_has_finished_and_never_waits(gpu, monkeypatch):
    monkeypatch.setattr(recorder, "MOST_UNREAD", 4)
    record = Recorder(0, 0, 101.0, {0: GPU}, cuda_events=True)
    for _ in range(50):
        gpu.done = max(gpu.done, gpu.queued - 2000)
        act(record, gpu, 0, 1000)
    assert gpu.waits == 0 and len(record._untimed) <= 4
    assert spans(record) == [(second, second + 1) for second in range(50)]


def test_events_are_made_only_on_request(gpu):
    record = Recorder(0, 0, 100.0, {0: GPU}, cuda_events=False)
    act(record, gpu, 0, 250)
    assert spans(record) == [(1.0, 1.0)]


def test_on_the_cpu_the_keyword_changes_nothing():
    pipe = Pipeline(mlp(), 2, F.cross_entropy, sgd)
    for trace in (pipe.fit(data(), cuda_events=True), *pipe.iter_fit(data(), cuda_events=True)):
        assert trace.cuda_events and trace.devices == [CPU, CPU]
        assert all(0 < event.start < event.end for event in trace.events)
