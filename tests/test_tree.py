import dataclasses
import pickle
from collections import OrderedDict, defaultdict, deque, namedtuple

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

from mini_lib import map_tensors
from mini_lib.tree import flatten, tensors_in, unflatten

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object
    name: str = "kept"


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: [x, None],
        lambda x: (x, "text"),
        lambda x: {x},
        lambda x: frozenset([x]),
        lambda x: deque([x]),
        lambda x: {"a": x, "b": 1.5},
        lambda x: OrderedDict(b=True, a=x),
        lambda x: defaultdict(list, a=x),
        lambda x: Pair(x, torch.Size([2, 3])),
        lambda x: Frozen([{"deep": Pair(x, 1)}]),
    ],
)
def test_types_are_kept_and_the_original_is_left_alone(wrap):
    original = wrap(torch.tensor(2.0))
    assert repr(map_tensors(torch.neg, original)) == repr(wrap(torch.tensor(-2.0)))
    tensors, skeleton = flatten(original)
    assert repr(unflatten(tensors, pickle.loads(pickle.dumps(skeleton)))) == repr(wrap(torch.tensor(2.0)))


def test_a_dataclass_may_have_an_unset_field_or_forbid_reading_one():
    @dataclasses.dataclass
    class Settings:
        value: object
        unset: int = dataclasses.field(init=False)

        def __getattribute__(self, name):
            if name == "value":
                raise RuntimeError("It differs from layer to layer, as in Gemma 4's config.")
            return super().__getattribute__(name)

    assert vars(map_tensors(torch.neg, Settings(torch.tensor(2.0)))) == {"value": -2}


def test_a_packed_sequence_keeps_its_bookkeeping():
    rows = [torch.ones(1), torch.arange(3.0)]
    doubled = map_tensors(lambda x: x * 2, pack_sequence(rows, enforce_sorted=False))
    assert [row.tolist() for row in unpack_sequence(doubled)] == [[2], [0, 2, 4]]


def test_torchs_own_return_types_are_entered():
    assert map_tensors(torch.neg, torch.tensor([1.0, 5.0]).max(0)).values == -5


@pytest.mark.parametrize("value", [None, 3, "text", Frozen, len])
def test_anything_else_is_untouched(value):
    assert map_tensors(torch.neg, value) is value
    assert tensors_in(value) == []
