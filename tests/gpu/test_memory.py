import copy

import pytest
import torch
from torch import nn

from mini_lib.memory import MemoryMeter, allocate_storage, enable_checkpointing, free_storage, reference_peak

pytestmark = pytest.mark.gpu


def blocks(count=8, width=256):
    layers = [nn.Linear(width, width), nn.BatchNorm1d(width), nn.GELU(), nn.Dropout()]
    return nn.Sequential(*(nn.Sequential(*copy.deepcopy(layers)) for _ in range(count))).cuda()


def metered_step(model, x):
    def step():
        model(x).square().mean().backward()
        model.zero_grad()

    step()  # cuBLAS takes its workspace at the first call
    with MemoryMeter.of(model) as meter:
        step()
    return meter.log(), step


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_replay_has_the_same_masks_dtypes_and_statistics(offload, autocast):
    plain, x = blocks(2), torch.randn(64, 256, device="cuda")
    model = copy.deepcopy(plain)
    for block in model:
        enable_checkpointing(block, offload)
    results = []
    for net in (plain, model):
        torch.manual_seed(1)
        with torch.autocast("cuda", torch.float16, enabled=autocast):
            loss = net(x).float().square().mean()
        loss.backward()
        results.append(([p.grad for p in net.parameters()], net.state_dict(), torch.rand(3, device="cuda")))
    torch.testing.assert_close(*results)


def test_offloaded_inputs_wait_in_pinned_host_memory():
    model, saved = blocks(1), []
    enable_checkpointing(model, offload=True)
    x = torch.randn(64, 256, device="cuda")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(x)
    inputs = [tensor for tensor in saved if tensor.shape == x.shape]
    assert inputs
    assert all(tensor.is_pinned() for tensor in inputs)


def test_offloading_takes_the_inputs_off_the_device():
    x, peaks = torch.randn(8192, 256, device="cuda"), {}
    for offload in (False, True):
        model = blocks(16)
        for block in model:
            enable_checkpointing(block, offload)
        peaks[offload] = metered_step(model, x)[0].peak_of("activations")
    assert peaks[False] - peaks[True] > 12 * x.nbytes


def test_the_peak_agrees_with_the_allocator():
    log, step = metered_step(blocks(), torch.randn(8192, 256, device="cuda"))
    assert log.peak - log.total[0] == pytest.approx(reference_peak(step, "cuda"), rel=0.02)


def test_the_allocators_bytes_lie_above_the_meters_and_rise_with_them():
    log, _ = metered_step(blocks(), torch.randn(8192, 256, device="cuda"))
    assert all(a <= b <= c for a, b, c in zip(log.total, log.allocated, log.reserved, strict=True))
    assert max(log.allocated) - log.allocated[0] == pytest.approx(log.peak - log.total[0], rel=0.05)
    assert log.reserved[-1] == torch.cuda.memory_reserved()


def test_the_view_shows_that_recomputation_lowers_what_is_allocated():
    pytest.importorskip("ipywidgets")
    from mini_lib.viz.recomputation import memory_view

    x = torch.randn(8192, 256)
    widget = memory_view(blocks().cpu(), (x, x), nn.functional.mse_loss, device="cuda")
    widget.run()
    assert widget.error is None and widget.figure.device == torch.cuda.get_device_name()
    plain, recomputed = widget.figure.table
    assert recomputed["allocated"] < plain["allocated"] <= plain["reserved"]


def test_a_freed_storage_goes_back_to_the_allocator():
    x = torch.ones(1 << 18, device="cuda")
    before = torch.cuda.memory_allocated()
    free_storage(x)
    assert before - torch.cuda.memory_allocated() >= 1 << 20
    allocate_storage(x)
    assert x.fill_(1).sum() == 1 << 18
