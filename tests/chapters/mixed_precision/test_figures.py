import re

import pytest
import torch

from mini_lib.chapters.mixed_precision.experiments import example, study_gradients
from mini_lib.chapters.mixed_precision.figures import policy_widget, scaling_widget
from mini_lib.course.device import DEVICE_VARIABLE
from mini_lib.viz.saving import numbers_of
from tests.widgets import apply


def texts(axes):
    return [text.get_text().strip() for text in axes.texts]


def test_with_the_cpu_chosen_cuda_is_traced_and_a_gpu_is_left_alone(monkeypatch):
    monkeypatch.setenv(DEVICE_VARIABLE, "cpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("CUDA was started"))
    widget = policy_widget()
    table, _ = apply(widget, model="ResNet").axes
    assert {"CPU\n(measured)", "CUDA\n(traced)", "0.0:  conv2d"} <= set(texts(table))
    assert {row["error (%)"] for row in widget.figure.numbers() if row["device"] == "CUDA"} == {None}


def test_the_scaling_widget_counts_what_a_real_cast_loses_and_its_panels_agree():
    study = study_gradients(torch.device("cpu"))
    widget = scaling_widget("cpu")
    for power, count in ((0, 12), (6, 12), (30, 12), (32, 12), (30, 0)):
        cast = (study.log2_sizes.double().exp2() * 2 ** (power - count)).half()
        left, right = (
            axes.get_title() for axes in apply(widget, scale_power=power, microbatch_power=count).axes
        )
        for shown, lost in zip(re.findall(r"none|[\d.]+(?=%)", left), (cast == 0, cast.isinf()), strict=True):
            assert (shown == "none") == (not lost.any())
            assert shown == "none" or float(shown) == pytest.approx(
                100 * lost.double().mean().item(), abs=0.1
            )
        assert ("none infinite" in left) == ("overflows" not in right)


def test_the_saved_histogram_gives_both_edges_of_each_bin():
    bins = [row for row in numbers_of(apply(scaling_widget("cpu"))) if "log2 from" in row]
    assert {row["log2 to"] - row["log2 from"] for row in bins} == {1}
    assert sum(row["gradients (%)"] for row in bins) == pytest.approx(100, abs=1)


def test_an_unknown_example_is_refused():
    with pytest.raises(ValueError, match="ResNet"):
        example("resnet")
