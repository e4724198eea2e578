import pytest
import torch

from mini_lib.course.device import pick_device, sized


@pytest.fixture
def with_gpu(monkeypatch):
    """Every device can be named, and one is a GPU."""
    monkeypatch.delenv("MINI_LIB_DEVICE", raising=False)
    monkeypatch.delenv("MINI_LIB_REHEARSAL", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "empty", lambda _, device: type("Empty", (), {"device": torch.device(device)}))


def test_the_argument_comes_first_then_the_variable_then_a_gpu(with_gpu, monkeypatch):
    assert pick_device().type == "cuda"
    monkeypatch.setenv("MINI_LIB_DEVICE", " CUDA:1 ")
    assert (pick_device(), pick_device("cpu")) == (torch.device("cuda:1"), torch.device("cpu"))
    monkeypatch.setenv("MINI_LIB_DEVICE", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert pick_device().type == "cpu"


@pytest.mark.parametrize("name", ["gpu", "cuda:99"])
def test_a_device_that_is_not_there_is_refused_by_its_source(name, monkeypatch):
    with pytest.raises(ValueError, match=f"^device is '{name}'"):
        pick_device(name)
    monkeypatch.setenv("MINI_LIB_DEVICE", name)
    with pytest.raises(ValueError, match=f"^MINI_LIB_DEVICE is '{name}'"):
        pick_device()


def test_a_gpu_gets_more_and_a_rehearsal_less(with_gpu, monkeypatch):
    assert [sized(3, gpu=8, rehearsal=1, device=device) for device in ("cpu", None)] == [3, 8]
    monkeypatch.setenv("MINI_LIB_REHEARSAL", "1")
    assert (sized(3, gpu=8, rehearsal=1), sized(3)) == (1, 3)
