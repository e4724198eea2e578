import gc
import pickle
import subprocess
import sys
import weakref
from time import perf_counter

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from mini_lib.memory import MemoryMeter, allocate_storage, enable_checkpointing, free_storage, reference_peak


def block(size):
    return torch.empty(size, dtype=torch.uint8)


def levels(meter, kind="activations"):
    """The sizes that a kind went through, without repeats."""
    sizes = meter.log().by_kind[kind]
    return [size for i, size in enumerate(sizes) if i == 0 or size != sizes[i - 1]]


def test_a_storage_counts_once_from_its_birth_to_its_death():
    older = block(7)
    start = perf_counter()
    with MemoryMeter(dict) as meter:
        a = block(100)
        view = a[:10].add_(1)
        older.view(7, 1).zero_()
        b = torch.tensor([1.0, 2.0])
        del a, b
    storage = weakref.ref(view.untyped_storage())
    del view
    assert storage() is None
    assert levels(meter) == [0, 100, 108, 100, 0]
    log = pickle.loads(pickle.dumps(meter.log()))
    assert log == meter.log()
    assert log.times == sorted(log.times)
    assert start <= log.times[0] <= log.times[-1] <= perf_counter()


def test_a_kind_holds_from_birth_and_then_follows_the_holdings():
    held = {}
    meter = MemoryMeter(lambda: held)
    with meter:
        held["parameters"] = held["stashed weights"] = [block(100)]
    assert meter.log().peak_of("stashed weights") == 0
    with meter:
        held["parameters"] = [block(30)]
    held.clear()
    assert levels(meter, "parameters") == [0, 100, 130, 30, 0]
    assert levels(meter, "stashed weights") == [0, 100, 0]
    assert meter.log().peak_of("activations") == 0
    assert meter.log().peak == 130


def test_slices_of_a_data_set_count_for_their_own_bytes_while_they_are_held():
    data, held = block(1000), []
    meter = MemoryMeter(lambda: {"activations": held})
    for action in (lambda: held.append(data[:10]), lambda: held.append(data[10:30]), held.pop, held.pop):
        with meter:
            action()
    assert levels(meter) == [10, 30, 10, 0]


def test_meters_that_take_turns_count_their_own():
    first, second = MemoryMeter(dict), MemoryMeter(dict)
    with first:
        a = block(10)
    with second:
        b = a.repeat(2)
        del a
    with first:
        del b
    assert (levels(first), levels(second)) == ([0, 10, 0], [0, 20, 0])


def test_resizing_is_seen():
    with MemoryMeter(dict) as meter:
        x = block(10).resize_(50)
        free_storage(x)
        allocate_storage(x)
    assert levels(meter) == [0, 10, 50, 0, 50]


def test_the_host_does_not_count_against_another_device():
    with FakeTensorMode(), MemoryMeter(dict) as meter, MemoryMeter(dict, device="cpu") as host:
        torch.empty(10, device="cuda"), torch.empty(20, device="meta"), block(1000)
    assert (meter.log().peak, host.log().peak) == (40, 1000)


def test_the_kinds_of_a_plain_training_step():
    model = nn.Linear(30, 20, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    with MemoryMeter.of(model, optimizer) as meter:
        model(torch.ones(30)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    log, weights = meter.log(), 30 * 20 * 4
    assert log.peak_of("parameters") == log.peak_of("gradients") == weights
    assert log.peak_of("optimizer state") == 2 * weights + 4  # two moments and the step count
    assert log.total[-1] == 3 * weights + 4


def test_sparse_gradients_are_counted():
    model = nn.Embedding(1000, 10, sparse=True)
    with MemoryMeter.of(model) as meter:
        model(torch.tensor([1, 2])).sin().sum().backward()
    assert meter.log().peak_of("gradients") == 2 * (10 * 4 + 8)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("kind", ["mlp", "transformer"])
def test_the_peak_agrees_with_the_profiler_and_metering_changes_no_gradient(kind, recompute):
    def layer():
        if kind == "mlp":
            return nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))
        return nn.TransformerEncoderLayer(32, 2, 128, dropout=0.0, batch_first=True)

    model, x, results = nn.Sequential(*(layer() for _ in range(4))), torch.randn(32, 32, 32), []
    for module in model if recompute else []:
        enable_checkpointing(module)

    def step():
        model(x).sin().mean().backward()
        results.append(next(model.parameters()).grad.tolist())
        model.zero_grad()

    with MemoryMeter.of(model) as meter:
        step()
    log = meter.log()
    assert log.peak - log.total[0] == pytest.approx(reference_peak(step), rel=0.02)
    torch.testing.assert_close(*results)


def test_what_it_misses_of_a_convolution_is_the_scratch_inside_the_op():
    weight, x = torch.randn(32, 32, 3, 3), torch.randn(16, 32, 14, 14)

    def convolve(x):
        return torch.conv2d(x, weight, padding=1)

    def three():
        first = convolve(x)
        second = convolve(first)
        convolve(second)

    with MemoryMeter(dict) as meter:
        three()
    scratch = reference_peak(lambda: convolve(x)) - x.nbytes
    assert meter.log().peak == 3 * x.nbytes == reference_peak(three) - scratch


def test_the_reference_is_a_peak_and_prints_nothing():
    code = (
        "import torch; from mini_lib.memory import reference_peak\n"
        "print(reference_peak(lambda: [len(torch.empty(n)) for n in (10, 500, 20)]))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (result.stdout.strip(), result.stderr) == ("2000", "")


def test_the_first_measurement_of_a_process_keeps_nothing_alive():
    code = (
        "import gc, torch; from mini_lib.memory import MemoryMeter\n"
        "def work(): local = torch.empty(100)\n"
        "gc.disable()\n"
        "with MemoryMeter(dict) as meter: work(); work()\n"
        "print(meter.log().peak)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "400\n"


def test_an_exception_switches_the_meter_off():
    with pytest.raises(KeyboardInterrupt), MemoryMeter(dict) as meter:
        raise KeyboardInterrupt
    block(10)
    assert meter.log().peak == 0


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="Unknown kind of memory 'weights'"):
        MemoryMeter(lambda: {"weights": []}).__enter__()
    with pytest.raises(ValueError, match="Use one of 'parameters'"):
        MemoryMeter(dict).log().peak_of("weights")
    with pytest.raises(TypeError, match=r"MemoryMeter\.of"):
        MemoryMeter(nn.Linear(1, 1))
    with pytest.raises(ValueError, match="device must be"):
        reference_peak(list, "meta")


def test_a_meter_dies_without_the_collector_and_frees_its_model():
    model = nn.Linear(2, 2)
    with MemoryMeter.of(model) as meter:
        survivor = block(8)
    watched = [weakref.ref(meter), weakref.ref(model.weight)]
    gc.disable()
    try:
        del meter, model
        assert [alive() for alive in watched] == [None, None]
    finally:
        gc.enable()
    del survivor  # its watcher must not call a dead meter


def test_reading_the_log_early_changes_neither_it_nor_a_later_one():
    held, made_elsewhere = {}, block(7)
    meter = MemoryMeter(lambda: held)
    with meter:
        first = block(100)
    early, pieced = meter.log(), meter._new_samples()
    with meter:
        block(10)
        held.update(gradients=[first], parameters=[made_elsewhere])  # both are dated back
    assert (early.peak_of("activations"), early.peak_of("gradients")) == (100, 0)
    assert levels(meter) == [0, 10, 0] and levels(meter, "gradients") == [0, 100]
    assert meter.log().peak == 117
    pieced._extend(meter._new_samples())
    assert pieced == meter.log()


def test_the_news_of_a_step_do_not_grow_with_the_run():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    meter, sizes = MemoryMeter.of(model, optimizer), []
    pieced = meter._new_samples()
    for _ in range(10):
        with meter:
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        pieced._extend(news := meter._new_samples())
        sizes.append(len(news.times))
    assert len(set(sizes[2:])) == 1 and sum(sizes) == len(pieced.times)
    assert pieced == meter.log()
