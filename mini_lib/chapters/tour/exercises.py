"""Checkers for the exercises of the tour."""

import copy
from collections.abc import Callable, Mapping

import torch
from torch import nn

from mini_lib.chapters.common.checking import random_doubles
from mini_lib.chapters.common.training import training_steps
from mini_lib.course.exercise import as_number, checker, require, require_close
from mini_lib.course.models import char_transformer, residual_mlp
from mini_lib.pipeline import Pipeline
from mini_lib.schedule import Action, Kind, make_schedule, simulate

STAGES = [1, 3, 3, 1]


@checker
def check_model_state(model_state_bytes: Callable[[nn.Module], int]) -> str:
    """Compare the answer with the tensors that a real step of Adam leaves behind."""
    blocks, width = int(torch.randint(2, 5, ())), 4 * int(torch.randint(2, 9, ()))
    plain, frozen, mixed = (char_transformer(50, blocks=blocks, width=width) for _ in range(3))
    frozen[:2].requires_grad_(False)
    mixed[1].double()
    models = {
        "a float32 transformer": plain,
        "a transformer whose first two layers are frozen": frozen,
        "a transformer with one block in float64": mixed,
        "a transformer whose output layer shares the embedding's matrix": char_transformer(
            50, tie_weights=True
        ),
        "a layer that has buffers": nn.BatchNorm1d(width),
    }
    for name, model in models.items():
        expected = _measured_model_state(copy.deepcopy(model))
        answer = as_number(model_state_bytes(model), f"The answer for {name} is no number")
        require(
            answer == expected, f"For {name} it gives {answer:,.0f} bytes. Adam's step left {expected:,}."
        )
    return "It agrees with real steps, to the byte."


@checker
def check_first_pipeline(build: Callable[[nn.Sequential], Pipeline]) -> str:
    """Check the pipeline's settings, and then that it trains as a plain loop does."""
    model, plain = (residual_mlp(width=8).double() for _ in range(2))
    data = [(random_doubles(8, 196), torch.randint(10, (8,))) for _ in range(5)]
    pipe = build(model)
    require(isinstance(pipe, Pipeline), f"build should return a Pipeline, and returned {pipe!r:.60}.")
    with pipe:
        require(pipe.model is model, "The pipeline should train the model that build is given.")
        require(pipe.stages == STAGES, f"The stages should hold {STAGES} layers, not {pipe.stages}.")
        require(not pipe.schedule.asynchronous, "This schedule is asynchronous, so its gradients are stale.")
        require(pipe.schedule.microbatches == 4, "Use 4 micro-batches.")
        losses = pipe.fit(data).losses
    for update, loss in enumerate(training_steps(plain, torch.optim.Adam(plain.parameters(), lr=0.01), data)):
        hint = "Use Adam, with a learning rate of 0.01." if update else "Use the cross-entropy."
        require_close(losses[update], loss, f"The loss on batch {update}", hint=hint)
    return "Its losses are those of a plain training loop."


@checker
def check_delays(delays: Callable[[list[str]], Mapping[int, int]]) -> str:
    """Give `delays` a stage's actions from several schedules, and compare its answer with the simulator's."""
    for name, microbatches in [("async", 1), ("1f1b", 2), ("async", 2), ("async", 3)]:
        timeline = simulate(make_schedule(name, len(STAGES), microbatches), batches=6)
        for stage in (3, 2, 0):
            events = [event for event in timeline.events if event.stage == stage]
            actions = ["U" if e.kind == Kind.STEP else str(Action(e.kind, e.microbatch)) for e in events]
            expected = {event.microbatch: event.delay for event in events if event.kind == Kind.BACKWARD}
            answer = delays(list(actions))
            require(
                answer == expected,
                f"For {' '.join(actions)} it returns {answer!r:.100}, and the delays were {expected}.",
            )
    return "It is right for four schedules. The order of the work is all that sets a delay."


def _measured_model_state(model: nn.Module) -> int:
    """The bytes of the parameters, the gradients and Adam's two running means, after a step."""
    optimizer = torch.optim.Adam(model.parameters())
    torch.stack([parameter.sum() for parameter in model.parameters()]).sum().backward()
    optimizer.step()
    tensors = [*model.parameters(), *(parameter.grad for parameter in model.parameters())]
    tensors += [state[name] for state in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)
