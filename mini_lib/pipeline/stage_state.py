"""What a stage needs to be saved, loaded, moved to a device, and copied to another process."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from mini_lib.pipeline.checkpoint.regroup import Groups, State, name_parameters, number_parameters
from mini_lib.pipeline.engine.loss_scaling import LossScaler
from mini_lib.pipeline.engine.stage import Stage
from mini_lib.pipeline.layer_state import read_state
from mini_lib.pipeline.optimizers import members_of
from mini_lib.tree import map_tensors, tensors_in

# A checkpoint's names for `LossScaler`'s fields, in their order.
SCALER_KEYS = ("wish", "wish_before", "safe_updates", "current")


class StatefulStage(Stage):
    loads = 0  # how often a state has been loaded, which its copies cannot always tell from the state itself

    def layer_state(self) -> State:
        """As `read_state`, but without the tied weights that this stage only borrows."""
        return self.weights.owned | read_state(self.layers, parameters=False)

    def state_dict(self) -> State:
        """All of the stage's state apart from its layers', as `Pipeline.save` stores it."""
        updater, groups, state = self.updater, self.names_by_group(), self.updater_state()
        name_parameters(state, groups)
        optimizer = " and ".join(type(member).__name__ for member in members_of(updater.optimizer))
        if updater.remedy:
            optimizer += f"({type(updater.remedy.inner).__name__})"
        state["setup"] = {
            "optimizer": optimizer,
            "parameter groups": list(map(len, groups)),
            "lr_scheduler": updater.scheduler and type(updater.scheduler).__name__,
            "predict": bool(updater.predictor),
            "float16": bool(updater.scaler),
        }
        return state

    def updater_state(self) -> State:
        """The state of the optimizer, the scheduler and so on, with the parameters numbered as torch numbers them."""
        scaler, masters = self.updater.scaler, self.updater.masters.copies
        state = {name: part.state_dict() for name, part in self._parts().items()}
        state["masters"] = {name: weight for name, weight in self.weights.owned.items() if weight in masters}
        state["norms"] = self.updater.clipper.squared_norms
        state["scale"] = scaler and dict(zip(SCALER_KEYS, vars(scaler).values(), strict=True))
        # Each weight stands for its master, also where an optimizer has put the weight itself in its state.
        return map_tensors(lambda tensor: masters.get(tensor, tensor), state)

    def load_state_dict(self, state: State, read: Callable[[Tensor], Tensor] = Tensor.clone) -> None:
        """torch adopts the tensors that it loads, so `read` makes a new tensor of each one in `state`."""
        state = map_tensors(read, state)
        number_parameters(state, self.names_by_group())
        self.loads += 1
        self._load_updater_state(state)

    def settings(self) -> State:
        """The hyperparameters and the scheduler's state, without anything that is kept for each parameter."""
        groups = [{key: group[key] for key in group.keys() - {"params"}} for group in self.param_groups()]
        return {"groups": groups, "scheduler": self.updater.scheduler and self.updater.scheduler.state_dict()}

    def load_settings(self, settings: State) -> None:
        for group, loaded in zip(self.param_groups(), settings["groups"], strict=True):
            group.update(loaded)
        if self.updater.scheduler:
            self.updater.scheduler.load_state_dict(settings["scheduler"])

    def move_to(self, device: torch.device) -> None:
        """Follow the layers, which have been moved to `device`."""
        self.device = self.updater.device = device
        state = self.updater_state()
        if any(tensor.dim() and tensor.device != device for tensor in tensors_in(state)):
            self._load_updater_state(state)  # torch puts what it loads beside the parameters

    def param_groups(self) -> list[dict[str, Any]]:
        return self.updater.optimizer.param_groups if self.updater.optimizer else []

    def optimizers(self) -> list[Optimizer]:
        """The stage's optimizer and, if that is a `Remedy` or a list, those inside it."""
        optimizer, remedy = self.updater.optimizer, self.updater.remedy
        return list(filter(None, dict.fromkeys([optimizer, remedy and remedy.inner, *members_of(optimizer)])))

    def __getstate__(self) -> Any:
        """torch copies an optimizer without its hooks and attributes, so they are listed beside it.

        The wrapper that a scheduler has put around the optimizer's `step` is left out, since it refers to the original.
        """
        attributes = {}
        for optimizer in self.optimizers():
            attributes[optimizer] = {
                name: value
                for name, value in vars(optimizer).items()
                if not hasattr(value, "_wrapped_by_lr_sched")
            }
        return vars(self), attributes

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state[0])
        for optimizer, attributes in state[1].items():
            vars(optimizer).update(attributes)
        if self.updater.scheduler and not self.updater.plateau:
            _StepWrapper(self.updater.scheduler.optimizer)

    def _load_updater_state(self, state: State) -> None:
        updater, masters = self.updater, self.updater.masters
        groups = {member: list(member.param_groups) for member in members_of(updater.optimizer)}
        masters.copies = {}
        with masters.in_place():  # torch casts what it loads to the parameters' dtype
            for name, part in self._parts().items():
                part.load_state_dict(state[name])
        for name, weight in self.weights.owned.items():
            if name in state["masters"] and self.config.master_weights:
                masters.copies[weight] = state["masters"][name].to(weight.device)
        # torch has made new parameter groups, but the user may be holding the old ones.
        for member, own in groups.items():
            for group, loaded in zip(own, member.param_groups, strict=True):
                group.update(loaded)
            member.param_groups[:] = own
        updater.clipper.squared_norms |= state["norms"]
        if updater.scaler:
            scale = state["scale"] or {"wish": self.config.first_loss_scale}
            updater.scaler = LossScaler(*(scale[key] for key in SCALER_KEYS if key in scale))

    def _parts(self) -> dict[str, Any]:
        """The parts of the updater that have a `state_dict`, under the names that a checkpoint gives them."""
        parts = vars(self.updater)
        return {name: parts[name] for name in ("optimizer", "scheduler", "predictor") if parts[name]}

    def names_by_group(self) -> Groups:
        names = {weight: name for name, weight in self.weights.owned.items()}
        return [[names[weight] for weight in group["params"]] for group in self.param_groups()]


class _StepWrapper(LRScheduler):
    """Making one wraps the optimizer's `step` as torch's schedulers expect, and changes no learning rate."""

    def _initial_step(self) -> None:
        pass
