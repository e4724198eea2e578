"""The values that a picture carries for the pointer."""

import io
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mini_lib.viz.bars import draw_stacks
from mini_lib.viz.saving import numbers_of
from mini_lib.viz.style import new_figure, to_png
from scripts.execute_notebooks import with_palette


def marks_of(png):
    (packed,) = (content for name, content in Image.open(io.BytesIO(png)).private_chunks if name == b"mlVa")
    document = json.loads(zlib.decompress(packed))
    assert document["version"] == 1
    return [
        (box, {name: texts[place] for name, texts in series["columns"]})
        for series in document["series"]
        for place, box in enumerate(series["boxes"])
    ]


def blank():
    return new_figure(size=(1, 1), margins=(0, 0, 0, 0))


def test_a_point_is_where_it_is_drawn_as_in_a_stored_picture_of_version_1():
    figure, axes = blank()
    axes.plot([1, 2, 3, 9], [10, np.nan, 100, 10], label="loss")
    axes.set(xlim=(0, 4), ylim=(1, 10_000), yscale="log", xlabel="update")
    wanted = [
        ([25, 75, 25, 75], {"": "loss", "update": "1", "y": "10"}),
        ([75, 50, 75, 50], {"": "loss", "update": "3", "y": "100"}),
    ]
    stored = Path(__file__).with_name("values_v1.png").read_bytes()
    assert marks_of(to_png(figure)) == marks_of(with_palette(to_png(figure))) == marks_of(stored) == wanted


@pytest.mark.parametrize("origin", ["upper", "lower"])
def test_a_cell_is_read_by_its_ticks_and_lies_on_its_own_colour(origin):
    figure, axes = blank()
    axes.imshow([[0, 255], [100, 200]], cmap="gray", origin=origin)
    axes.set_yticks([0, 1], ["low", "high"])
    axes.set(ylabel="rate")
    marks, pixels = marks_of(png := to_png(figure)), Image.open(io.BytesIO(png))
    assert [(row["rate"], row["value"]) for _, row in marks] == [
        ("low", "0"),
        ("low", "255"),
        ("high", "100"),
        ("high", "200"),
    ]
    for (left, top, *_), row in marks:
        assert pixels.getpixel((left + 12, top + 12))[0] == pytest.approx(int(row["value"]), abs=1)


def test_a_photograph_has_no_values_even_with_its_axes_on():
    figure, axes = blank()
    axes.imshow(np.zeros((2, 2, 3)))
    assert marks_of(to_png(figure)) == []


def test_a_part_of_a_bar_reads_its_own_length():
    figure, axes = blank()
    draw_stacks(axes, {0: {"a": 2, "b": 6}}, {"a": "red", "b": "blue"}, "kB")
    axes.set(xlim=(0, 10), ylim=(-0.5, 0.5))
    assert marks_of(to_png(figure))[1] == ([20, 15, 80, 85], {"": "b", "kB": "6"})


def test_a_long_curve_is_thinned_and_keeps_its_spike():
    figure, axes = blank()
    axes.plot(np.arange(100_000) == 54_321)
    rows = [row for _, row in marks_of(to_png(figure))]
    assert len(rows) <= 202 and {"x": "54,321", "y": "1"} in rows


def test_a_cell_with_no_number_reads_none():
    figure, axes = blank()
    axes.imshow([[1, np.nan]])
    assert [row["value"] for _, row in marks_of(to_png(figure))] == ["1", "none"]


def test_a_curve_over_a_heat_map_keeps_its_own_headings():
    figure, axes = blank()
    axes.imshow([[1, 2]])
    axes.plot([0], [0])
    axes.set(xlabel="row", ylabel="loss")
    assert marks_of(to_png(figure))[0][1] == {"row": "0", "loss": "0"}


def test_error_bars_do_not_count_in_the_names_of_bars():
    figure, axes = blank()
    axes.bar([0], [1], yerr=0.1)
    axes.bar([1], [2], yerr=0.1)
    assert [row["series"] for row in numbers_of(figure)] == ["bars 0", "bars 1"]
