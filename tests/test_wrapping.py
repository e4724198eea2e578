import copy
import inspect
import itertools
import pickle
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from mini_lib.wrapping import wrap_forward, wrappers_of


@dataclass
class Tag:
    letter: str

    def __call__(self, module, forward, /, *args, **kwargs):
        return forward(*args, **kwargs) + self.letter


class Name(nn.Module):
    name = "x"

    def forward(self, module=""):
        return self.name + module


@pytest.mark.parametrize("order", ["".join(order) for order in itertools.permutations("abc")])
def test_wrappers_come_off_in_any_order(order):
    layer = Name()
    before = dict(vars(layer))
    handles = {letter: wrap_forward(layer, Tag(letter), innermost=letter == "a") for letter in "bca"}
    left = "abc"
    for letter in order:
        assert layer(module="!") == "x!" + left
        assert wrappers_of(layer) == [Tag(letter) for letter in left]
        handles[letter].remove()
        handles[letter].remove()
        left = left.replace(letter, "")
    assert vars(layer) == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_is_independent(duplicate):
    layer = Name()
    handle = wrap_forward(layer, Tag("a"))
    twin, twin_handle = duplicate((layer, handle))
    twin.name = "y"
    handle.remove()
    assert (layer(), twin()) == ("x", "ya")
    twin_handle.remove()
    assert twin() == "y"


def test_a_forward_set_on_the_instance_is_wrapped_and_put_back():
    layer = Name()
    layer.forward = own = lambda: "own"
    handle = wrap_forward(layer, Tag("a"))
    assert layer() == "owna"
    handle.remove()
    assert layer.forward is own


def test_wrapping_a_shallow_copy_leaves_the_original_alone():
    layer = Name()
    wrap_forward(layer, Tag("a"))
    twin = copy.copy(layer)
    wrap_forward(twin, Tag("b"))
    assert (layer(), twin()) == ("xa", "xab")


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("compile_", [torch.jit.script, lambda layer: torch.jit.trace(layer, torch.ones(2))])
def test_torchscript_is_wrapped_and_put_back(compile_):
    layer, x = compile_(nn.Sequential(nn.Tanh())), torch.ones(2)
    handles = [wrap_forward(part, lambda module, forward, x: forward(x)) for part in layer.children()]
    handles.append(wrap_forward(layer, lambda module, forward, x: -forward(x)))
    assert torch.equal(layer(x), -x.tanh())
    for handle in handles:
        handle.remove()
    assert torch.equal(layer(x), x.tanh())


def test_the_signature_shows_through():
    layer = Name()
    wrap_forward(layer, Tag("a"))
    assert inspect.signature(layer.forward) == inspect.signature(Name().forward)


def test_a_class_is_refused():
    with pytest.raises(TypeError, match="module must be an instance"):
        wrap_forward(Name, Tag("a"))
