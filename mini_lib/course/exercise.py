"""The building blocks of every exercise's checker.

A checker takes the reader's answer, calls `require` for each thing that must hold, and returns a sentence
about what the answer achieved. It never raises, so that Run All continues whatever the answer.

>>> @checker
... def check_double(double):
...     require(double(3) == 6, f"double(3) should be 6, and is {double(3)}.")
...     return "It doubles."
>>> check_double(lambda x: x + 2)
Not yet. double(3) should be 6, and is 5.
>>> check_double(...).status
'untouched'
"""

import dataclasses
import functools
import html
from collections.abc import Callable
from numbers import Real
from typing import Any, Literal, ParamSpec

import torch

from mini_lib.course.models import seeded
from mini_lib.course.readers_code import explain_error

Answers = ParamSpec("Answers")
Status = Literal["correct", "wrong", "error", "untouched"]

HEADINGS = {
    "correct": ("Correct.", "#009E73"),
    "wrong": ("Not yet.", "#D55E00"),
    "error": ("That did not run.", "#D55E00"),
    "untouched": ("Not tried yet.", "#888888"),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Verdict:
    """What a checker found. As a cell's last expression, it shows as a short note.

    It is true only if the answer is correct, so an autograder can write `assert check(answer)`.
    """

    status: Status
    message: str

    def __bool__(self) -> bool:
        return self.status == "correct"

    def __repr__(self) -> str:
        return f"{HEADINGS[self.status][0]} {self.message}"

    def _repr_html_(self) -> str:
        heading, colour = HEADINGS[self.status]
        # Jupyter typesets what stands between dollar signs, but not inside <pre>.
        return (
            f'<pre style="border-left: 4px solid {colour}; margin: 0; padding: 4px 10px; '
            f'white-space: pre-wrap; word-break: normal; font-family: inherit">'
            f"<b>{heading}</b> {html.escape(self.message)}</pre>"
        )


class WrongAnswer(Exception):
    """The answer ran, and is wrong in the way that the message says."""


def require(condition: object, problem: str) -> None:
    """Unless `condition` holds, end the check and tell the reader `problem`."""
    if not condition:
        raise WrongAnswer(problem)


def require_close(actual: Any, expected: Any, what: str, *, tolerance: float = 1e-6, hint: str = "") -> None:
    """Require a number or a tensor to equal `expected`, within `tolerance` both relative and absolute."""
    try:
        got = torch.as_tensor(actual, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError):
        raise WrongAnswer(f"{what} should be a number or a tensor, and is {actual!r:.80}.") from None
    wanted = torch.as_tensor(expected, dtype=torch.float64, device="cpu").detach()
    require(
        got.shape == wanted.shape,
        f"{what} should have the shape {tuple(wanted.shape)}, and has {tuple(got.shape)}.",
    )
    if torch.allclose(got, wanted, rtol=tolerance, atol=tolerance):
        return
    if wanted.numel() == 1:
        fault = f"should be {wanted.item():.7g}, and is {got.item():.7g}"
    else:
        fault = "contains NaN" if got.isnan().any() else f"is off by up to {(got - wanted).abs().max():.3g}"
    raise WrongAnswer(f"{what} {fault}. {hint}".strip())


def as_number(answer: Any, said: str, whole: bool = False) -> float:
    """Convert an answer from Python, NumPy or torch to a float. With `whole`, it must be an integer from 1 up.

    `said` starts the message for an answer of the wrong type, as in "stages is 'four'".
    """
    plain = answer.item() if getattr(answer, "ndim", None) == 0 else answer
    require(isinstance(plain, Real) and not isinstance(plain, bool), f"{said}, and should be a number.")
    require(not whole or (plain >= 1 and plain % 1 == 0), f"{said}, and should be a whole number from 1 up.")
    return float(plain)


def checker(check: Callable[Answers, str | None]) -> Callable[Answers, Verdict]:
    """Turn `check` into a function that returns a `Verdict`, and that draws its own random numbers.

    An answer is untouched while it is `...` or raises `NotImplementedError`.
    """
    untouched = Verdict("untouched", "Write your answer in this cell, and run it again.")

    @functools.wraps(check)
    def judge(*answers: Answers.args, **named: Answers.kwargs) -> Verdict:
        if any(answer is ... for answer in (*answers, *named.values())):
            return untouched
        try:
            with seeded(0), torch.enable_grad():
                return Verdict("correct", check(*answers, **named) or "")
        except WrongAnswer as wrong:
            return Verdict("wrong", str(wrong))
        except Exception as error:
            # torch raises NotImplementedError too, but with a message.
            if isinstance(error, NotImplementedError) and not error.args:
                return untouched
            problem = f"The checker could not use your answer. {type(error).__name__}: {error}"
            return Verdict("error", explain_error(error) or problem)

    return judge
