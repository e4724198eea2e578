import io

import matplotlib as mpl
import numpy as np
import pytest
from PIL import Image

from mini_lib.viz import style
from mini_lib.viz.caption import _lines
from mini_lib.viz.style import literal, new_figure, ran_on, to_png


def pixels(png):
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))


@pytest.mark.parametrize("margins", [None, (0.7, 0.2, 0.5, 0.4)])
def test_the_picture_is_the_one_that_matplotlib_saves(margins):
    def plot(title):
        figure, axes = new_figure(margins=margins)
        axes.plot([1, 3, 2])
        axes.set(title=title, xlabel="update")
        return figure

    settings, saved = dict.copy(mpl.rcParams), io.BytesIO()
    to_png(plot("An earlier figure of the same size"))
    plot("Loss").savefig(saved, format="png")
    picture = pixels(plot("Loss")._repr_png_())
    assert np.array_equal(picture, pixels(saved.getvalue()))
    assert picture[0, 0].tolist() == [255, 255, 255]
    assert dict.copy(mpl.rcParams) == settings


@pytest.mark.parametrize("caption", [[], ["Stages: 8"] * 30, ["W" * 300]])
def test_the_caption_and_the_device_go_under_the_figure_and_inside_the_edges(caption):
    figure, _ = new_figure(margins=(1, 1, 1, 1))
    plain = pixels(to_png(figure))
    captioned = pixels(to_png(ran_on(figure, "cpu"), caption))
    assert np.array_equal(captioned[: len(plain)], plain)
    strip = captioned[len(plain) :]
    assert strip.min() < 100 and np.ptp(strip[:, -4:]) == np.ptp(strip[-1]) == 0
    assert not np.array_equal(captioned, pixels(to_png(ran_on(figure, "meta"), caption)))


def test_margins_are_in_inches():
    _, axes = new_figure(size=(8, 4), margins=(1, 2, 0.5, 0.25))
    assert axes.bbox.extents.tolist() == pytest.approx([100, 50, 600, 375])


@pytest.mark.parametrize("text", [r"$\nonsense{$", r"\$a$ $", "_private", "a_b^c"])
def test_literal_text_is_drawn_as_typed(text):
    def title(label, **options):
        figure, axes = new_figure(margins=(1, 1, 1, 1))
        figure.text(0.1, 0.9, label, **options)
        axes.plot([], label=label)
        return pixels(to_png(figure)), axes.get_legend_handles_labels()[1]

    picture, legend = title(literal(text))
    assert np.array_equal(picture, title(text, parse_math=False)[0])
    assert len(legend) == 1


@pytest.mark.parametrize("name", ["METHOD_COLOURS", "ACTION_COLOURS", "MEMORY_COLOURS", "DTYPE_COLOURS"])
def test_things_that_share_a_figure_do_not_share_a_colour(name):
    colours = getattr(style, name)
    assert len(set(colours.values())) == len(colours)


def test_a_caption_breaks_between_phrases_or_else_between_words():
    phrases = ["Stages: 8", "Schedule: interleaved", "one two three four five six seven eight nine ten"]
    lines = _lines(phrases, width=150)
    assert lines[:2] == phrases[:2] and " ".join(lines[2:]) == phrases[2]
