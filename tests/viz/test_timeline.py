import io

import numpy as np
import pytest
from matplotlib.colors import to_hex
from PIL import Image

from mini_lib.schedule import make_schedule, simulate
from mini_lib.viz.style import ACTION_COLOURS, new_figure, to_png
from mini_lib.viz.timeline import action_legend, draw_timeline


def events_of(name, stages, microbatches, batches=1):
    return simulate(make_schedule(name, stages, microbatches), batches).events


def picture(events, **options):
    figure, axes = new_figure(margins=(0.7, 0.2, 0.55, 0.35))
    draw_timeline(axes, events, **options)
    return axes, np.asarray(Image.open(io.BytesIO(to_png(figure))))


def colour_at(axes, pixels, time, row):
    x, y = axes.transData.transform((time, row))
    return to_hex(pixels[len(pixels) - 1 - int(y), int(x)] / 255).upper()


@pytest.mark.parametrize("scale", [1, 1000])
def test_each_action_is_drawn_at_its_time_on_its_row_in_its_colour(scale):
    events = events_of("zero-bubble", 16, 4)
    axes, pixels = picture(events, label=None, scale=scale)
    for event in events:
        if event.kind != "step":
            middle = scale * (event.start + event.end) / 2
            assert colour_at(axes, pixels, middle, event.worker) == ACTION_COLOURS[event.kind]
    assert colour_at(axes, pixels, 5 * scale, 15) == "#FFFFFF"
    assert axes.yaxis_inverted()


def test_a_workers_second_stage_is_paler():
    axes, pixels = picture(events_of("interleaved", 2, 1), label=None)
    first, second = (colour_at(axes, pixels, time, 0) for time in (0.5, 1.5))
    assert first == ACTION_COLOURS["forward"] and first < second < "#FFFFFF"


def test_labels_show_what_was_asked_for():
    events = events_of("async", 3, 2, batches=3)
    for name in ("microbatch", "version"):
        blank, named = picture(events, label=None)[1], picture(events, label=name)[1]
        assert not np.array_equal(named, blank)
        assert np.array_equal(named, picture(events, label=lambda event, name=name: getattr(event, name))[1])


@pytest.mark.parametrize(("stages", "batches", "label"), [(4, 40, "microbatch"), (64, 1, "version")])
def test_labels_that_do_not_fit_are_left_out(stages, batches, label):
    events = events_of("1f1b", stages, 4, batches)
    assert np.array_equal(picture(events, label=label)[1], picture(events, label=None)[1])


def test_the_number_of_artists_does_not_grow():
    small, large = (picture(events_of("1f1b", size, size))[0] for size in (2, 16))
    assert len(small.get_children()) == len(large.get_children())


def test_replicas_get_rows_of_their_own():
    events = events_of("gpipe", 2, 2)
    axes, _ = picture(events + [event._replace(replica=1) for event in events])
    assert [label.get_text() for label in axes.get_yticklabels()] == ["0, 0", "0, 1", "1, 0", "1, 1"]


def test_odd_input():
    events = events_of("gpipe", 1, 1)
    assert picture([])[0].get_xlabel() == "time"
    blank = picture(events, label=None)[1]
    assert np.array_equal(picture(events, label=lambda _: "")[1], blank)
    assert not np.array_equal(picture(events, label=lambda _: r"$\no{$")[1], blank)
    with pytest.raises(ValueError, match="Unknown label 'colour'"):
        picture(events, label="colour")
    with pytest.raises(ValueError, match="Unknown label True"):
        picture(events, label=True)


def test_the_legend_lists_only_what_occurs():
    names = [handle.get_label() for handle in action_legend(events_of("gpipe", 2, 2))]
    assert names == ["forward", "backward", "update"]


def test_an_update_is_dark_on_every_stage():
    *_, update = events_of("gpipe", 1, 1)
    axes, pixels = picture([update._replace(stage=1, start=0, end=1)])
    assert colour_at(axes, pixels, 0.5, 0) == ACTION_COLOURS["step"]
