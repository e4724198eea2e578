"""Workloads, plans of recomputation, and the measurement of a step."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mini_lib.course.measurements import deep_resnet, deep_transformer
from mini_lib.course.models import seeded
from mini_lib.course.recomputation import Plan, make_state, measure_memory, watch_memory

CPU = torch.device("cpu")


def workload(name="transformer", **size):
    with seeded(0):
        return deep_resnet(CPU, **size) if name == "resnet" else deep_transformer(CPU, **size).build(CPU)


@pytest.mark.parametrize(("batch_size", "low", "high"), [(16, 3, 10), (1, 0, 0.5)])
def test_activations_dwarf_the_weights_and_their_state_unless_the_batch_is_tiny(batch_size, low, high):
    work = workload(batch_size=batch_size)
    with_adam = 4 * sum(parameter.nbytes for parameter in work.model.parameters())
    assert low < measure_memory(work).peak_of("activations") / with_adam < high


@pytest.mark.parametrize("plan", [Plan(), Plan(4, 2)])
def test_watching_a_step_does_not_change_its_memory(plan):
    work = plan.apply(workload(batch_size=2, blocks=4))
    optimizer = torch.optim.Adam(work.model.parameters())
    make_state(optimizer)
    forward, whole = watch_memory([work], optimizer)
    weights = sum(parameter.nbytes for parameter in work.model.parameters())
    assert (forward.peak_of("gradients"), whole.peak_of("gradients")) == (0, weights)
    assert forward.by_kind["optimizer state"][0] >= 2 * weights
    assert whole.peak == measure_memory(work, optimizer).peak


def test_torchs_own_checkpoint_counts_a_batch_twice():
    block = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3))
    checkpoint(block, torch.randn(4, 3), use_reentrant=False).sum().backward()
    assert block[0].num_batches_tracked == 2


@pytest.mark.parametrize("name", ["transformer", "resnet"])
def test_a_plan_changes_neither_the_gradients_nor_the_model_it_is_given(name):
    plain, shared = workload(name, batch_size=2, blocks=4), workload(name, batch_size=2, blocks=4)
    Plan(blocks=3, segment=2).apply(shared).backward()
    plain.backward()
    torch.testing.assert_close(shared.model.state_dict(), plain.model.state_dict())
    torch.testing.assert_close(*([p.grad for p in work.model.parameters()] for work in (shared, plain)))
    assert not any("forward" in vars(module) for module in shared.model.modules())


def test_the_time_spent_drawing_is_left_out_of_a_log(monkeypatch):
    ticks, logs = itertools.count(), []

    def clock():
        return next(ticks) / 1e6 + 3600 * len(logs)  # each log takes an hour to draw

    monkeypatch.setattr("time.perf_counter", clock)
    monkeypatch.setattr("mini_lib.memory.meter.perf_counter", clock)
    work = workload(batch_size=1, blocks=1)
    for log in watch_memory([work, work], torch.optim.SGD(work.model.parameters())):
        logs.append(log)
    assert len(logs) == 3
    assert logs[-1].times == sorted(logs[-1].times) and 0 < logs[-1].times[-1] < 1
