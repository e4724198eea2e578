"""What the checkers of several chapters share: small models to try an answer on, and requirements on it."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from mini_lib.course.device import pick_device
from mini_lib.course.exercise import WrongAnswer, require, require_close
from mini_lib.course.settings import Settings
from mini_lib.course.sweep import sweep
from mini_lib.course.tasks import fashion_task
from mini_lib.course.tuning import over_seeds
from mini_lib.schedule import Schedule, Timeline, make_schedule

# In float64, rounding is too small to hide a mistake or to look like one.
random_doubles = partial(torch.randn, dtype=torch.float64)


def small_mlp(middle: type[nn.Module] = nn.Tanh) -> nn.Sequential:
    """Make two linear layers in float64, from 3 features to 2, with a layer of the class `middle` between them."""
    return nn.Sequential(nn.Linear(3, 16), middle(), nn.Linear(16, 2)).double()


class Applies(nn.Module):
    """A layer that applies a function."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function


def weights_of(model: nn.Module) -> Tensor:
    """Return a copy of all the model's parameters, as one vector."""
    return nn.utils.parameters_to_vector(model.parameters())


def watch_passes(model: nn.Sequential, limit: int) -> list[str]:
    """Return a list that gains an "F" for each graph that the model builds, and a "B" for each backward pass.

    From now on, giving the model more than `limit` samples at once is a wrong answer.
    """
    passes = []

    def on_forward(_layer: nn.Module, _inputs: object, output: Tensor) -> None:
        require(
            len(output) <= limit, f"The model got {len(output)} samples at once, and the limit is {limit}."
        )
        if output.requires_grad:
            passes.append("F")

    model[0].register_forward_hook(on_forward)
    next(model.parameters()).register_hook(lambda _: passes.append("B"))
    return passes


def require_same_gradients(
    model: nn.Module, reference: nn.Module, hint: str = "", *, if_missing: str = "", tolerance: float = 1e-6
) -> None:
    """Require each parameter of `model` to have the gradient that it has in `reference`.

    The reader is shown `hint` if a gradient is wrong, and `if_missing` if there is none.
    """
    for weight, (name, expected) in zip(model.parameters(), reference.named_parameters(), strict=True):
        require(weight.grad is not None, f"No gradient reached {name}. {if_missing}")
        require_close(weight.grad, expected.grad, f"The gradient of {name}", tolerance=tolerance, hint=hint)


def require_same_state(model: nn.Module, reference: nn.Module, problem: str) -> None:
    """Require `model` to have the parameters and buffers of `reference`. `problem` has {} for a tensor's name."""
    state = model.state_dict()
    for name, expected in reference.state_dict().items():
        same = name in state and not state[name].is_meta and torch.allclose(state[name], expected)
        require(same, problem.format(name))


def read_schedule(lines: str | Sequence[str]) -> Schedule:
    """Parse the reader's schedule, which has a line for each worker. An invalid one is a wrong answer."""
    try:
        return make_schedule(lines.splitlines() if isinstance(lines, str) else lines)
    except (TypeError, ValueError) as error:
        raise WrongAnswer(str(error)) from None


def require_within_limits(timeline: Timeline, max_time: float, max_held: int) -> str:
    """Require a simulated schedule to meet its limits on time and memory. Return a summary of both.

    `max_held` is the most micro-batches whose activations a worker may hold at once.
    """
    result = f"It takes {timeline.duration:g}, and the workers hold {timeline.held}."
    require(max(timeline.held) <= max_held, f"{result} The limit on memory is {max_held} on each.")
    require(timeline.duration <= max_time, f"{result} The limit on time is {max_time}.")
    return result


def held_out_accuracies(settings: Settings, hint: str = "") -> list[float]:
    """Train on three seeds, and return the accuracies on the validation set. No seed may diverge."""
    runs = sweep(over_seeds([settings], range(3)), fashion_task(tuning=True, device=pick_device()))
    require(not any(run.diverged for run in runs), f"The run diverges. {hint}")
    return [run.accuracy for run in runs]
