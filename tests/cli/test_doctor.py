import argparse
import math
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from mini_lib.cli import doctor, self_check
from mini_lib.wrapping import wrap_forward


@pytest.fixture
def report(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)

    def run(*words):
        parser = argparse.ArgumentParser()
        doctor.add_arguments(parser)
        return doctor.run(parser.parse_args(words)), capsys.readouterr().out

    return run


def test_without_a_gpu_it_reports_and_claims_no_check(report, monkeypatch):
    monkeypatch.setattr(doctor, "PACKAGES", ("pytest", "not-a-package"))
    status, text = report()
    assert status == 0
    for expected in (
        torch.__version__,
        pytest.__version__,
        "not installed",
        "native half",
        "No GPU to check",
    ):
        assert expected in text
    assert "passed" not in text


def test_the_self_check_passes_on_the_cpu(report):
    status, text = report("--check-cpu")
    assert (status, text.count(" ok: ")) == (0, 4), text
    assert str(Path.home()) not in text and text.isascii()


def scaled_by(factor, enable):
    def faulty(module, *args, **kwargs):
        enable(module, *args, **kwargs)
        wrap_forward(module, lambda module, forward, x: factor * forward(x))

    return faulty


def with_another_loss(model, stages, loss_fn, *args, pipeline=self_check.Pipeline, **kwargs):
    return pipeline(model, stages, lambda *pair: 1.001 * loss_fn(*pair), *args, **kwargs)


def with_stale_weights(*args, pipeline=self_check.Pipeline, **kwargs):
    return pipeline(*args, **kwargs | {"schedule": "async"})


@pytest.mark.parametrize(
    ("check", "name", "fault"),
    [
        ("training", "Pipeline", with_another_loss),
        ("training", "Pipeline", with_stale_weights),
        (
            "memory meter",
            "reference_peak",
            lambda *args, real=self_check.reference_peak: real(*args) * 21 // 20,
        ),
        ("offload", "enable_checkpointing", lambda module, offload: None),
        ("offload", "enable_checkpointing", scaled_by(1.0001, self_check.enable_checkpointing)),
        ("autocast", "enable_autocast", lambda module, dtype: None),
        ("autocast", "enable_autocast", scaled_by(1.1, self_check.enable_autocast)),
        ("autocast", "enable_autocast", scaled_by(math.nan, self_check.enable_autocast)),
    ],
)
def test_each_check_notices_a_fault(report, monkeypatch, check, name, fault):
    monkeypatch.setattr(self_check, name, fault)
    monkeypatch.setattr(doctor, "CHECKS", {check: self_check.CHECKS[check], "next": lambda device: "ran"})
    status, text = report("--check-cpu")
    assert status == 1
    assert f"{check:<14}FAILED: Mismatch" in text and "ok: ran" in text


def test_a_faulty_float32_kernel_is_noticed(report, monkeypatch):
    """A reference in float32 would share the fault, and a pipeline in float64 would never meet it."""
    linear = F.linear
    monkeypatch.setattr(
        F, "linear", lambda x, *rest: linear(x, *rest) * (1.001 if x.dtype == torch.float32 else 1)
    )
    monkeypatch.setattr(doctor, "CHECKS", {"training": self_check.check_training})
    status, text = report("--check-cpu")
    assert status == 1 and "FAILED: Mismatch: float32 updates" in text


def test_a_gpu_is_described_and_checked_unasked(report, monkeypatch):
    gpu = SimpleNamespace(name="Tesla T4", total_memory=15 * 2**30, major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(doctor, "CHECKS", {"where": str})
    status, text = report()
    assert status == 0 and "ok: cuda:0" in text
    assert "Tesla T4, 15.0 GiB, compute capability 7.5; native half precision: float16\n" in text


def test_a_broken_driver_is_reported(report, monkeypatch):
    def broken(device):
        raise RuntimeError("driver\ntoo old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", broken)
    monkeypatch.setattr(doctor, "CHECKS", {})
    status, text = report()
    assert status == 1 and "FAILED: RuntimeError: driver too old" in text
