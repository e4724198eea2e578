import pytest
import torch
from torch import nn

from mini_lib.memory import MemoryMeter


def pretend(monkeypatch, statistics):
    monkeypatch.setattr(torch.cpu, "memory_stats_as_nested_dict", statistics, raising=False)


def test_the_allocator_is_read_as_each_tensor_is_made_and_at_both_ends(monkeypatch):
    now = {"allocated_bytes": {"all": {"current": 1}}, "reserved_bytes": {"all": {"current": 9}}}
    pretend(monkeypatch, lambda device: now)
    model = nn.Linear(1, 1, bias=False)
    with MemoryMeter.of(model) as meter:
        now["allocated_bytes"]["all"]["current"] = 2
        x = torch.empty(100)
        now["allocated_bytes"]["all"]["current"] = 3
        del x
    log = meter.log()
    assert (log.total, log.allocated, log.reserved) == ([4, 404, 4, 4], (1, 2, 2, 3), (9,) * 4)


def refuse(device):
    raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")


@pytest.mark.parametrize("statistics", [None, refuse])
def test_where_no_count_is_kept_the_meter_works_alone(monkeypatch, statistics):
    pretend(monkeypatch, statistics)
    with MemoryMeter.of(nn.Linear(1, 1, bias=False)) as meter:
        torch.empty(100)
    assert (meter.log().peak, meter.log().allocated, meter.log().reserved) == (404, (), ())
