"""Move an optimizer's state to stages that are cut differently.

torch knows an optimizer's parameters by their numbers, which depend on the cuts. So a checkpoint uses their names.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, count
from operator import itemgetter
from pathlib import Path
from typing import Any

State = dict[str, Any]  # of one stage
Groups = list[list[str]]  # the names in each of a stage's parameter groups
PORTABLE = {"state", "param_groups", "gap_aware"}  # the parts of an optimizer's state that are known here
BY_GROUP = {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"}


def name_parameters(state: State, groups: Groups) -> None:
    """Replace the parameters' numbers with their names, in place."""
    _replace_keys(state, groups, dict(enumerate(chain(*groups))))
    for holder, key, names in _parameter_lists(state, groups):
        holder[key] = dict(zip(names, holder[key], strict=True))


def number_parameters(state: State, groups: Groups) -> None:
    """Replace the parameters' names with their numbers, in place."""
    _replace_keys(state, groups, dict(zip(chain(*groups), count())))
    for holder, key, names in _parameter_lists(state, groups):
        holder[key] = [holder[key][name] for name in names]


def _replace_keys(state: State, groups: Groups, keys: dict[Any, Any]) -> None:
    optimizer = state.get("optimizer", {})
    if "state" in optimizer and "param_groups" in optimizer:
        optimizer["state"] = {keys.get(key, key): value for key, value in optimizer["state"].items()}
        for group, names in zip(optimizer["param_groups"], groups, strict=True):
            group["params"] = [keys.get(name, name) for name in names]


def _parameter_lists(state: State, groups: Groups) -> Iterator[tuple[State, str, Iterable[str]]]:
    """Gap-Aware and prediction keep lists with an entry for each parameter. Yields each one's dict, key and names."""
    for index, history in _histories(state).items():
        yield history, "mean_squares", groups[index]
    if "predictor" in state:
        yield state["predictor"], "steps", chain(*groups)


def regrouped(path: Path, saved: Sequence[State], fresh: State) -> State:
    """The state for a stage, from stages that were cut otherwise. `fresh` is its present one.

    A group's settings come with its parameters. The rest, such as a loss scale, comes from the stage of the first.
    """

    def refusal(reason: str) -> ValueError:
        return ValueError(
            f"{path} does not match this pipeline: {reason}. Use its own stages and parameter groups."
        )

    groups = groups_in(fresh)
    if not groups:
        return fresh
    # For each parameter: the saved stage that had it, and the index of its group there.
    owner: dict[str, State] = {}
    place: dict[str, int] = {}
    for stage in saved:
        for index, group in enumerate(groups_in(stage)):
            owner |= dict.fromkeys(group, stage)
            place |= dict.fromkeys(group, index)
    names = list(chain(*groups))
    for name in names:
        if name not in owner:
            raise refusal(f"it has no optimizer for {name!r}, which may have been frozen")
        if unknown := owner[name]["optimizer"].keys() - PORTABLE:
            raise refusal(f"its optimizers' {unknown.pop()!r} cannot be dealt to other stages")

    def gathered(table_of: Callable[[State], State]) -> State:
        """Each parameter's entry in this table of its owner's, if it has one."""
        return {name: table_of(owner[name])[name] for name in names if name in table_of(owner[name])}

    donor = owner[names[0]]
    sources = []  # for each group: a saved stage, and the index of one of its groups
    histories = {}
    for index, group in enumerate(groups):
        if not group:
            sources.append((donor, min(index, len(_groups(donor)) - 1)))
            continue
        if len({_settings(_groups(owner[name])[place[name]]) for name in group}) > 1:
            raise refusal(f"the parameters in the group of {group[0]!r} had different settings")
        sources.append((owner[group[0]], place[group[0]]))
        found: dict[str, Any] = {name: _histories(owner[name]).get(place[name]) for name in group}
        if all(found.values()):
            squares = {name: found[name]["mean_squares"][name] for name in group}
            histories[index] = found[group[0]] | {"mean_squares": squares}
    optimizer = donor["optimizer"] | {
        "state": gathered(lambda stage: stage["optimizer"]["state"]),
        "param_groups": [_groups(stage)[index] for stage, index in sources],
    }
    if "gap_aware" in optimizer:
        optimizer["gap_aware"] = optimizer["gap_aware"] | {"histories": histories}
    masters = gathered(itemgetter("masters"))
    new = donor | {"optimizer": optimizer, "masters": masters, "norms": dict.fromkeys(donor["norms"], 0.0)}
    if "scheduler" in donor:
        new["scheduler"] = _scheduler([(stage["scheduler"], index) for stage, index in sources])
    if "predictor" in donor:
        new["predictor"] = {"steps": gathered(lambda stage: stage["predictor"]["steps"])}
    return new


def _scheduler(sources: Sequence[tuple[State, int]]) -> State:
    """A scheduler's state, with each parameter group's entries taken from the saved scheduler that had that group."""
    state = dict(sources[0][0])
    for key in BY_GROUP & state.keys():
        state[key] = [own[key][index] for own, index in sources]
    if "_schedulers" in state:  # a chain of them
        state["_schedulers"] = [
            _scheduler([(own["_schedulers"][n], index) for own, index in sources])
            for n in range(len(state["_schedulers"]))
        ]
    return state


def groups_in(state: State) -> Groups:
    return [group["params"] for group in _groups(state)]


def _groups(state: State) -> list[dict[str, Any]]:
    return state.get("optimizer", {}).get("param_groups", [])


def _histories(state: State) -> dict[int, State]:
    """What Gap-Aware keeps for each parameter group."""
    return state.get("optimizer", {}).get("gap_aware", {}).get("histories", {})


def _settings(group: Mapping[str, Any]) -> str:
    return repr({key: value for key, value in group.items() if key not in ("params", "param_names")})
