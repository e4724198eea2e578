"""Make one stage's optimizer with the user's function, and refuse one that would not take the plain step."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mini_lib.devices import ForkedRng
from mini_lib.optim.remedy import parameters_of
from mini_lib.tree import tensors_in

MakeOptimizer = Callable[[list[Any]], Optimizer | Sequence[Optimizer] | None]
# Every optimizer in these packages updates each parameter by its own gradient and state alone.
KNOWN_PACKAGES = ("torch.optim.", "mini_lib.optim.")
TRIAL_STEPS, TRIAL_SIZE = 5, 8


class OptimizerList(Optimizer):
    """Several optimizers as one, such as Muon beside AdamW. Its parameter groups and its state are theirs."""

    def __init__(self, members: list[Optimizer]) -> None:
        self.members = members
        super().__setstate__({})  # torch's hooks, without a second set of parameter groups
        if len(set(parameters_of(self))) < len(parameters_of(self)):
            raise ValueError("optimizer returned a list in which two optimizers have the same parameter.")
        for member in members:
            if type(member).state_dict is not Optimizer.state_dict or hasattr(member, "train"):
                raise TypeError(
                    f"optimizer returned a list with a {type(member).__name__}, which has state or modes beyond "
                    "those of torch's optimizers. Return it alone."
                )

    param_groups = property(lambda self: [group for member in self.members for group in member.param_groups])
    state = property(
        lambda self: {key: value for member in self.members for key, value in member.state.items()}
    )

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """Those that all the members share, since a scheduler takes them to hold for every group."""
        first, *others = (member.defaults for member in self.members)
        return {
            key: value for key, value in first.items() if all(other.get(key) == value for other in others)
        }

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for member in self.members:
            member.step()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups, state = iter(state_dict["param_groups"]), state_dict["state"]
        for member in self.members:
            own = [next(groups) for _ in member.param_groups]
            numbers = state.keys() & {number for group in own for number in group["params"]}
            member.load_state_dict(
                {"param_groups": own, "state": {number: state[number] for number in numbers}}
            )

    def __getstate__(self) -> dict[str, Any]:
        return {"members": self.members}


def members_of(optimizer: Optimizer | None) -> list[Optimizer]:
    """The optimizers that the user's function has returned."""
    if isinstance(optimizer, OptimizerList):
        return optimizer.members
    return [optimizer] if optimizer else []


def make_optimizer(function: MakeOptimizer, own: list[Tensor], everything: list[Tensor]) -> Optimizer | None:
    """The optimizer for a stage's `own` parameters among the model's. None if `function` picks none of them."""
    members = []
    with suppress(ValueError):  # torch refuses an empty list of parameters. Any other error will come again.
        members = _call(function, own)
    if not members:
        members = _call(function, everything)
        if not members:
            raise TypeError(
                "optimizer must return a torch optimizer or a list of them, and it returned nothing."
            )
        members = [member for member in members if _keep_only(member, set(own))]
    for member in members:
        inner = getattr(member, "inner", member)
        if isinstance(inner, torch.optim.LBFGS):
            raise TypeError(
                "optimizer returned LBFGS, which must run the whole model again in its step. Use another."
            )
        if len(own) < len(everything) and _couples_parameters(inner):
            raise ValueError(
                f"The optimizer {type(inner).__name__} uses a statistic over all its parameters, and each stage "
                "would find its own. Use another optimizer. To clip by the whole gradient's norm, pass clip_norm=."
            )
    return OptimizerList(members) if len(members) > 1 else next(iter(members), None)


def _call(function: MakeOptimizer, parameters: list[Tensor]) -> list[Optimizer]:
    """Call the user's function, and return its optimizers as a list."""
    made: Any = function(list(parameters)) or []
    members = list(made) if isinstance(made, Sequence) else [made]
    for member in members:
        if not isinstance(member, Optimizer) or not set(parameters_of(member)) <= set(parameters):
            raise TypeError(
                "optimizer must return a torch optimizer over the parameters that it is given, and no others, "
                "as in lambda params: torch.optim.SGD(params, lr=0.1)."
            )
    return [member for member in members if parameters_of(member)]


def _keep_only(optimizer: Optimizer, own: set[Tensor]) -> bool:
    """Take the other stages' parameters out of an optimizer. Returns whether it has any left."""
    for group in optimizer.param_groups:
        group["params"] = [parameter for parameter in group["params"] if parameter in own]
    for parameter in optimizer.state.keys() - own:
        del optimizer.state[parameter]
    return bool(parameters_of(optimizer))


def _couples_parameters(optimizer: Optimizer) -> bool:
    """Whether one parameter's update depends on another's gradient, as it does under Prodigy or DoG."""
    if not type(optimizer).__module__.startswith(KNOWN_PACKAGES):
        with suppress(Exception):  # an optimizer that cannot run on other parameters shows nothing
            beside_small, beside_large = _trial(optimizer, 1.0), _trial(optimizer, -1000.0)
            return not torch.allclose(beside_small, beside_large, rtol=0, atol=0, equal_nan=True)
    return False


def _trial(optimizer: Optimizer, others_gradient: float) -> Tensor:
    """Step a copy of the optimizer on miniatures of its parameters, and return their values.

    Each parameter group gets one more parameter, which stands for those of the other stages, and has `others_gradient`.
    """
    held = tensors_in([parameters_of(optimizer), list(optimizer.state.values())])
    miniatures: dict[int, Any] = {id(tensor): _miniature(tensor) for tensor in held}
    trial = object.__new__(type(optimizer))
    Optimizer.__setstate__(trial, copy.deepcopy(_without_hooks(optimizer), miniatures))
    own = parameters_of(trial)
    gradients = dict.fromkeys(own, 1.0)
    if len(own) > 1:  # for an optimizer that keeps a list of its own
        gradients[own.pop()] = others_gradient
    for group in trial.param_groups:
        group["lr"] = group.get("lr") or 0.01  # a scheduler may be going to raise it from 0
        if group["params"]:
            first = group["params"][0]
            other, trial.state[other] = copy.deepcopy((first, trial.state[first]))
            group["params"].append(other)
            gradients[other] = others_gradient
    getattr(trial, "train", lambda: None)()
    with ForkedRng([own[0].device]):
        for _ in range(TRIAL_STEPS):
            for parameter, gradient in gradients.items():
                parameter.grad = torch.full_like(parameter, gradient)
            trial.step()
    return torch.cat([parameter.detach().flatten() for parameter in own])


def _without_hooks(optimizer: Optimizer) -> dict[str, Any]:
    return {name: value for name, value in vars(optimizer).items() if not name.endswith("_hooks")}


def _miniature(tensor: Tensor) -> Tensor:
    shape = [min(size, TRIAL_SIZE) for size in tensor.shape]
    small = torch.full(shape, 0.01, device="cpu" if tensor.is_meta else tensor.device)
    return nn.Parameter(small) if isinstance(tensor, nn.Parameter) else small
