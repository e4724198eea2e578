import math
import random

import pytest
import torch

from mini_lib.comm import wire
from mini_lib.comm.base import Label, Wait
from mini_lib.comm.collectives import all_reduce
from mini_lib.pipeline.backends.local import LocalNetwork

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float32, torch.complex128]


def there_and_back(value):
    return wire.read(wire.Frame(wire.to_bytes(value)))


@pytest.mark.parametrize("seed", range(40))
def test_any_tensors_arrive_with_their_values_and_layout(seed):
    rng, tensors = random.Random(seed), []
    for _ in range(rng.randrange(1, 5)):
        shape = [rng.randrange(5) for _ in range(rng.randrange(4))]
        tensor = (
            (torch.rand(shape) * 9).to(rng.choice(DTYPES)).permute(rng.sample(range(len(shape)), len(shape)))
        )
        tensors.append(rng.choice([tensor, tensor.expand(2, *tensor.shape), tensor[None, ..., None][:, ::2]]))
    for sent, arrived in zip(tensors, there_and_back(tensors), strict=True):
        torch.testing.assert_close(arrived, sent, rtol=0, atol=0)
        assert arrived.is_contiguous() == sent.clone().is_contiguous()


def test_other_values_arrive_as_sent():
    value = {
        "none": None,
        "flags": (True, 1, 1.0),
        "size": torch.Size([2, 3]),
        "nan": torch.tensor(math.nan),
        "é": {b"x"},
    }
    assert repr(there_and_back(value)) == repr(value)


def test_what_was_read_survives_the_reuse_of_its_buffer():
    memory = wire.to_bytes(torch.ones(3))
    arrived = wire.read(wire.Frame(memory))
    memory[:] = bytes(len(memory))
    assert arrived.tolist() == [1, 1, 1]


def test_a_slice_travels_without_its_data_set():
    assert len(wire.to_bytes(torch.zeros(10_000)[:2])) < 1000


def test_a_sum_stays_within_its_group_and_skips_none():
    network = LocalNetwork(4)
    tasks = [
        all_reduce(c, [c.rank % 2, c.rank % 2 + 2], Label("x", 0, 0), [10**c.rank, None, c.rank or None])
        for c in network.comms
    ]
    assert network.take_turns(tasks) == [[101, None, 2], [1010, None, 4]] * 2


def test_workers_that_wait_for_each_other_are_reported():
    def task(other):
        yield Wait(other, Label("never", other, 0))

    with pytest.raises(RuntimeError, match="deadlocked"):
        LocalNetwork(2).take_turns([task(1), task(0)])
