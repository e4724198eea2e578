"""The widget follows the chapter's formulas, and shows what the text says that it does."""

import pytest

from mini_lib.chapters.data_parallel.figures import zero_figure

OPENING = {"billions": 7.5, "replicas": 64, "microbatches": 4, "bandwidth": 25}


def lengths(axes):
    return [box.get_extents().width for box in axes.collections[0].get_paths()]


def test_the_memory_is_that_of_the_zero_papers_example():
    memory, _ = zero_figure(**OPENING).axes
    assert [float(text.get_text()) for text in memory.texts[:4]] == pytest.approx(
        [120, 31.4, 16.6, 1.9], abs=0.05
    )


def test_the_times_follow_the_number_of_collectives():
    _, time = zero_figure(**OPENING).axes
    assert lengths(time)[::2] == pytest.approx([6 * 7.5e9 * 4096 * 4 / 150e12] * 4)
    assert lengths(time)[1::2] == pytest.approx([count * 15 * 63 / 64 / 25 for count in (2, 2, 5, 12)])


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({"billions": 3}, "no sharding"),
        ({}, "ZeRO-1"),
        ({"billions": 30}, "ZeRO-2"),
        ({"billions": 70}, "ZeRO-3"),
        ({"billions": 70, "replicas": 8}, "nothing fits"),
    ],
)
def test_the_title_names_the_fastest_method_that_fits(changes, verdict):
    title = zero_figure(**OPENING | changes).get_suptitle()
    assert title.startswith("Calculated") and title.endswith(verdict)


def test_each_saved_number_names_its_method_and_its_part():
    first, *_, last = zero_figure(**OPENING).numbers()
    assert list(first.values()) == [0, "no sharding", "parameters", 15]
    assert list(last) == ["panel", "bar", "series", "Time of one update (s)"] and last["bar"] == "ZeRO-3"
