"""Stages reseed torch's global generators before each forward. The user's own stream must not notice."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch


def reseed(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif _has_generator(device):
        torch.get_device_module(device).manual_seed(seed)


def _has_generator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


class UserStream:
    """Sets the generators' states aside for the length of a `with`."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.accelerators = [(torch.get_device_module(d), d) for d in set(devices) if _has_generator(d)]

    def __enter__(self) -> Self:
        self.state = torch.get_rng_state()
        self.accelerator_states = [module.get_rng_state(device) for module, device in self.accelerators]
        return self

    def __exit__(self, *_: object) -> None:
        torch.set_rng_state(self.state)
        for (module, device), state in zip(self.accelerators, self.accelerator_states, strict=True):
            module.set_rng_state(state, device)

    def lend_to(self, function: Callable[[], Any]) -> Callable[[], Any]:
        """`function` on the user's stream: a DataLoader shuffles as it would with no pipeline."""

        def on_user_stream() -> Any:
            self.__exit__()
            try:
                return function()
            finally:
                self.__enter__()

        return on_user_stream
