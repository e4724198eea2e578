import re

import pytest
from matplotlib.colors import to_hex

from mini_lib.course.scaling import Job, Layout, Machine, project
from mini_lib.viz.scaling import layout_widget, plot_layouts
from mini_lib.viz.style import PALE
from tests.widgets import apply


def bars(axes):
    """The (length, colour) of each box that has a length."""
    boxes, colours = axes.collections[0].get_paths(), axes.collections[0].get_facecolors()
    found = [(box.get_extents().width, to_hex(colours[i % len(colours)])) for i, box in enumerate(boxes)]
    return [bar for bar in found if bar[0]]


def test_the_bars_follow_the_controls_and_are_labelled_as_a_projection():
    figure = apply(layout_widget(), gpus=2, width=2048, rows=32, link=1, memory=24)
    job, machine = Job(width=2048, rows=32), Machine(link=1e9)
    plans = [project(job, layout, machine) for layout in (Layout(1, 2), Layout(2, 1))]
    memory, traffic, speed = ([length for length, _ in bars(axes)] for axes in figure.axes)
    assert "Projection" in figure.get_suptitle()
    assert memory == pytest.approx([size / 1e9 for plan in plans for size in plan.memory.values()])
    assert traffic == pytest.approx([4 * job.parameters / 1e9, 32 * 4 * 2048 * 2048 / 1e9])
    assert speed == pytest.approx([job.tokens / plan.seconds / 1000 for plan in plans])
    assert [colour == PALE.lower() for _, colour in bars(figure.axes[2])] == [True, False]
    assert [float(text.get_text()) for text in figure.axes[2].texts[:2]] == pytest.approx(speed, rel=0.005)
    assert [row["projected tokens a second"] / 1000 for row in figure.numbers()] == pytest.approx(speed)


def test_every_layout_has_a_row_and_the_fastest_that_fits_is_named():
    memory, _, speed = apply(layout_widget(), link=300).axes
    rows = [text.get_text() for text in memory.texts if re.match(r"\d+ . \d", text.get_text())]
    assert rows == [str(Layout(stages, 256 // stages)) for stages in (1, 2, 4, 8, 16, 32)]
    assert speed.texts[-1].get_text() == f"fastest that fits: {Layout(2, 128)}"


def test_a_layout_that_cannot_share_the_rows_keeps_its_place_and_says_why():
    figure = apply(layout_widget(), rows=32)
    reasons = [text.get_text() for text in figure.texts if "cannot" in text.get_text()]
    assert reasons == [f"replicas={count} cannot share 32 rows equally." for count in (256, 128, 64)]
    assert [round(box.vertices[:4, 1].mean()) for box in figure.axes[2].collections[0].get_paths()[::2]] == [
        3,
        4,
        5,
    ]


def test_when_nothing_fits_the_least_that_would_is_given():
    said = apply(layout_widget(), memory=16).axes[2].texts[-1].get_text()
    least = project(Job(), Layout(32, 8), Machine()).total_memory / 1e9
    assert said == f"nothing fits in 16 GB:\nthe least is {least:.1f} GB"


def test_too_few_rows_are_explained():
    with pytest.raises(ValueError, match="512 GPUs cannot share 8 rows"):
        plot_layouts(Job(rows=8), Machine(), 512)
