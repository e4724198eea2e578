import re

import pytest
import torch

from mini_lib.chapters.staleness.exercises import check_most_stages
from mini_lib.course.exercise import checker, require_close
from mini_lib.course.source import show_source
from mini_lib.memory import MemoryLog


@checker
def check_double(double):
    x = torch.rand(3) + 1
    require_close(double(x), 2 * x, "double(x)", hint="Add x to itself.")
    return "It doubles."


def answer(body):
    namespace = {"__name__": "__main__", "torch": torch}
    exec(f"def double(x):\n    {body}", namespace)
    return namespace["double"]


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("return x + x", "correct", "It doubles."),
        ("return 2 * x + 0.5", "wrong", "double(x) is off by up to 0.5. Add x to itself."),
        ("return x * torch.nan", "wrong", "contains NaN"),
        ("return 2 * x[None]", "wrong", "should have the shape (3,), and has (1, 3)"),
        ("pass", "wrong", "should be a number or a tensor, and is None"),
        ("raise NotImplementedError", "untouched", "Write your answer"),
        ("raise NotImplementedError('no kernel')", "error", "no kernel"),
        ("return y", "error", "Your double raised NameError: name 'y' is not defined\n    line 2"),
    ],
)
def test_each_kind_of_answer_gets_its_verdict(body, status, message):
    verdict = check_double(answer(body))
    assert verdict.status == status
    assert bool(verdict) == (status == "correct")
    assert message in verdict.message


def test_an_answer_of_the_wrong_kind_is_reported():
    assert check_double(double=...).status == "untouched"
    assert "could not use your answer" in check_most_stages(2).message


def test_a_check_leaves_the_readers_random_numbers_alone():
    state = torch.get_rng_state()
    check_double(answer("return x + x"))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_verdict_keeps_text_as_text():
    assert "&lt;script&gt;" in check_double(answer("raise ValueError('<script>')"))._repr_html_()


def test_source_is_folded_and_escaped():
    page = show_source(test_a_verdict_keeps_text_as_text)._repr_html_()
    assert page.startswith("<details><summary")
    assert "def test_a_verdict_keeps_text_as_text():" in re.sub("</?span[^>]*>", "", page)
    assert "<script>" not in page and '<span style="color' in page


def test_source_is_that_of_the_function_and_not_of_its_wrapper():
    assert show_source(check_double).code.startswith("@checker\ndef check_double")


def test_the_source_of_a_property_is_that_of_its_getter():
    assert "def peak(self)" in show_source(MemoryLog.peak).code


def test_an_object_with_no_source_is_refused():
    with pytest.raises(ValueError, match=r"^obj must"):
        show_source(len)
