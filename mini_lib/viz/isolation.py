"""Keep a widget's work and the reader's cells from disturbing each other."""

import contextlib
import gc
from collections.abc import Iterator

import torch


class Isolation:
    """One drawing's or one run's own stream of random numbers, which goes on from each `with` to the next."""

    def __init__(self) -> None:
        self._state = torch.Generator().manual_seed(0).get_state()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        # Gradients are on even if one of the reader's cells has turned them off.
        with torch.random.fork_rng(gpus), torch.enable_grad(), _collector_paused():
            torch.set_rng_state(self._state)
            yield
            self._state = torch.get_rng_state()


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Put off garbage collection, as `timeit` does.

    A figure is thousands of objects. Collections made while it is drawn would age them, and that soon brings
    on a full collection, which stalls the widget for as long as it takes to walk all of torch's objects.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
