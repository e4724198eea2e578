"""The front door (chapter 0). It checks the arguments, cuts the model, and has a backend run the workers."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from os import PathLike
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from mini_lib.checks import check_callable, check_count
from mini_lib.pipeline import saving
from mini_lib.pipeline.backends import open_backend
from mini_lib.pipeline.backends.base import Rank, interrupt_stops
from mini_lib.pipeline.backends.placement import choose_backend, choose_devices
from mini_lib.pipeline.config import Config
from mini_lib.pipeline.microbatch import Count, Feed, default_count, split_batch, with_progress
from mini_lib.pipeline.partition import check_model, choose_sizes, split
from mini_lib.pipeline.tied import find_ties
from mini_lib.pipeline.trace import Trace, TraceOptions
from mini_lib.pipeline.weights import read_tensors, write_tensors
from mini_lib.pipeline.worker import Run
from mini_lib.schedule import Action, Schedule, make_schedule
from mini_lib.tree import map_tensors

Batches = Iterable[Any]


class Pipeline:
    """Trains an `nn.Sequential` in stages.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> pipe = Pipeline(model, 2, nn.functional.mse_loss, lambda params: torch.optim.SGD(params, lr=0.1))
    >>> len(pipe.fit([(torch.ones(6, 4), torch.zeros(6, 2))] * 3).losses)
    3

    Args:
        model: It holds the trained weights and buffers after each `fit`.
        stages: How many, or the number of layers in each.
        loss_fn: (output, target) -> the mean loss.
        optimizer: parameters -> optimizer. Called for each stage that has trainable parameters.
        lr_scheduler: optimizer -> scheduler. Stepped after every update.
        schedule: "sequential", "gpipe", "1f1b", "interleaved", "zero-bubble", "async", or your own.
        microbatches: For each batch, and each replica. By default 1, or as many as your own schedule has.
        max_delay: Under "async", the most updates between a forward and the update that it joins.
        stash: Whether a delayed backward uses the weights of its forward.
        recompute: Whether a stage keeps only its input, and replays its forward in the backward.
        predict: Whether a delayed forward runs on predicted weights.
        autocast: torch.bfloat16, or torch.float16, which brings loss scaling with it.
        clip_norm: The largest norm of the gradient.
        clip_mode: "global", "local" or "stale". By default "stale" under "async", and otherwise "global".
        count: target -> what `loss_fn` divides by. By default integer targets other than -100, or else rows.
        balance: What a number of stages is balanced by: "parameters", or "time" on the inputs `sample`.
        devices: One device, or one for each stage. By default the layers stay where they are.
        replicas: Copies of the pipeline, which each take a part of every batch.
        backend: "local" (this process), "shm", "gloo", "nccl", "mpi", or "auto" for the best of those processes.
        timeout: The seconds after which worker processes that make no progress count as stuck.
        seed: With the stage and the micro-batch, it decides every random number in a forward.
    """

    def __init__(
        self,
        model: nn.Sequential,
        stages: int | Sequence[int],
        loss_fn: Callable[[Any, Any], Tensor],
        optimizer: Callable[[list[Any]], Optimizer],
        lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        schedule: str | Schedule | Sequence[str | Sequence[Action]] = "async",
        microbatches: int | None = None,
        *,
        max_delay: int | None = None,
        stash: bool = True,
        recompute: bool = False,
        predict: bool = False,
        autocast: torch.dtype | None = None,
        clip_norm: float | None = None,
        clip_mode: str | None = None,
        count: Count | None = None,
        balance: str = "parameters",
        sample: Any = None,
        devices: Any = None,
        replicas: int = 1,
        backend: str = "local",
        timeout: float = 300,
        seed: int = 0,
    ) -> None:
        check_model(model)
        check_count("replicas", replicas)
        check_count("seed", seed, least=0)
        if count is not None:
            check_callable("count", count, "lambda target: len(target)")
        self.model = model
        self.stages = choose_sizes(model, stages, balance, sample)
        self.schedule = make_schedule(schedule, len(self.stages), microbatches, max_delay)
        self.updates = 0
        self._seed = int(seed)
        self._count = count
        self._fit: Run | None = None  # the one under way
        self._parts = split(model, self.stages)
        self._config = Config(
            schedule=self.schedule,
            replicas=replicas,
            devices=choose_devices(devices, self._parts, self.schedule, replicas, backend),
            ties=find_ties(self._parts),
            loss_fn=loss_fn,
            optimizer=optimizer,
            lr_scheduler=lr_scheduler,
            stash=stash,
            recompute=recompute,
            predict=predict,
            autocast=autocast,
            clip_norm=clip_norm,
            clip_mode=clip_mode or ("stale" if self.schedule.asynchronous else "global"),
            timeout=timeout,
        )
        self.backend = choose_backend(
            backend, [self._config.home_of(rank) for rank in range(self._config.world)]
        )
        self._backend = open_backend(self.backend, self._config, self._parts)
        self._structure = _structure(model)

    def fit(
        self,
        batches: Batches,
        *,
        callback: Callable[[Trace], Any] | None = None,
        every: int = 1,
        memory: bool = False,
        cuda_events: bool = False,
        progress: bool = True,
    ) -> Trace:
        """Make one update for each (inputs, target) in `batches`.

        `callback(trace)` runs where `iter_fit` would yield. `memory` puts a meter on each stage, which
        slows it. `cuda_events` has a GPU time its own work, where the trace would otherwise time the launches.
        `progress` shows a bar once the run has taken a few seconds.
        """
        check_count("every", every)
        if callback is not None:
            check_callable("callback", callback, "lambda trace: print(trace.losses[-1])")
        shown = with_progress(batches) if progress and isinstance(batches, Iterable) else batches
        with closing(self._train(shown, every if callback else math.inf, memory, cuda_events)) as traces:
            for trace in traces:
                if callback:
                    callback(trace)
        return trace

    def iter_fit(
        self, batches: Batches, *, every: int = 1, memory: bool = False, cuda_events: bool = False
    ) -> Generator[Trace, None, None]:
        """`fit` as a generator: it yields the growing trace after each `every` updates, and after the last.

        At each yield all stages have made the same number of updates, `model` holds their weights, and
        `evaluate` and `save` work. The pipe is not flushed, so the results are those of `fit`. Closing the
        generator finishes the batches that have entered the pipe.
        """
        check_count("every", every)
        return self._train(batches, every, memory, cuda_events)

    def evaluate(self, batches: Batches, metric: Callable[[Any, Any], Any] | None = None) -> float:
        """The mean of `metric(output, target)`, by default the loss, in evaluation mode and without gradients.

        Micro-batches are weighted as they are in the loss, so `metric` too must be a mean.
        """
        if metric is not None:
            check_callable(
                "metric", metric, "lambda output, target: (output.argmax(1) == target).float().mean()"
            )
        count = self._count or default_count(self._config.loss_fn, class_weights=metric is None)
        feed = Feed(batches, lambda batch: split_batch(batch, self.schedule.microbatches, 1, count))
        trace = Trace()
        if self._fit is None:
            self._push()
        with self._recovering():
            self._backend.call(Rank.begin, Run(self._seed, evaluating=True, metric=metric))
            trace._add(self._backend.work(feed, until=math.inf))
            self._backend.call(Rank.finish)
        self._raise_from(feed, trace)
        counts = self._backend.once(lambda: feed.counts)
        total = sum(counted * mean for counted, mean in zip(counts, trace.losses, strict=True) if counted)
        return total / sum(counts) if any(counts) else math.nan

    def save(self, path: str | PathLike[str], extra: Any = None) -> None:
        """Store all that training needs to go on, and any plain data in `extra`. An older file is replaced whole."""
        content = {**self._state(), "extra": extra}
        self._backend.once(lambda: saving.write_file(Path(path), content))

    def load(self, path: str | PathLike[str]) -> Any:
        """Go on from a file that `save` wrote, on any backend. Returns its `extra`."""
        self._check_idle("load")
        content, before = self._backend.once(lambda: saving.read_file(Path(path))), self._state()
        saving.check_match(Path(path), content["setup"], before["setup"])
        before = map_tensors(lambda tensor: tensor.to("cpu", copy=True), before)
        try:
            self._restore(content)
        except Exception as error:
            self._restore(before)
            raise ValueError(f"{path} is damaged, and nothing was loaded. Load another copy.") from error
        return content["extra"]

    def _start(self) -> bool:
        """Start any worker processes, which takes seconds, and do not wait. Returns whether the wait is over."""
        return self._backend.start()

    def close(self) -> None:
        """Stop the worker processes, if there are any. Another `fit` starts new ones, and goes on."""
        if self.backend != "local":
            self._fit = None
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _train(
        self, batches: Batches, every: float, memory: bool, cuda_events: bool
    ) -> Generator[Trace, None, None]:
        self._check_idle("fit")
        count = self._count or default_count(self._config.loss_fn)
        microbatches, replicas = self.schedule.microbatches, self._config.replicas
        feed = Feed(batches, lambda batch: split_batch(batch, microbatches, replicas, count, training=True))
        trace = Trace(devices=list(self._config.devices), cuda_events=cuda_events)
        self._push()
        zero = perf_counter() if self._backend.shares_clock else None
        run = Run(self._seed, self.updates, TraceOptions(zero, memory, cuda_events))
        with self._recovering():
            self._backend.call(Rank.begin, run)
        self._fit = run
        try:
            while self._fit is run:
                if self._advance(feed, trace, every) and not feed.error:
                    unfinished = self._fit is run
                    yield trace
                    if unfinished and self._fit is not run:
                        raise RuntimeError(
                            "This fit was broken off at a pause, by an error or by close(). Start another."
                        )
        except GeneratorExit:
            feed.stop()
            if self._fit is run:
                self._advance(feed, trace, math.inf)
            raise
        self._raise_from(feed, trace)

    def _advance(self, feed: Feed, trace: Trace, updates: float) -> int:
        """Make that many more updates, or end the fit if the batches run out first. Returns how many it made."""
        before = len(trace.losses)
        with self._recovering(), interrupt_stops(feed):
            trace._add(self._backend.work(feed, until=before + updates))
            made = len(trace.losses) - before
            if made < updates:
                self._backend.call(Rank.finish)
                self._fit = None
            if made:
                self._backend.pull()
                self.updates += made
        return made

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            kept = self._backend.recover()
            if self._fit is not None:
                self.updates = max(self.updates, self._fit.earlier_updates + kept)
            self._fit = None
            raise

    def _push(self) -> None:
        if any(torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")):
            raise RuntimeError(
                "Inside torch.autocast, updates would not reach its cached casts. Use autocast= instead."
            )
        if _structure(self.model) != self._structure:
            raise ValueError(
                "model has had layers or parameters replaced, frozen or unfrozen since this Pipeline was made. "
                "Make a new Pipeline."
            )
        for part in self._parts:
            part.training = self.model.training
        self._backend.push()

    def _raise_from(self, feed: Feed, trace: Trace) -> None:
        if isinstance(feed.error, KeyboardInterrupt) and self._fit is None:
            self.close()
        if feed.error is not None:
            raise feed.error
        if not trace.losses:
            raise ValueError(
                "batches is empty. Pass at least one (inputs, target); a generator can be used only once."
            )

    def _check_idle(self, method: str) -> None:
        if self._fit is not None:
            raise RuntimeError(
                f"{method} cannot run during a fit. Let that end, or close its iter_fit generator."
            )

    def _state(self) -> dict[str, Any]:
        stages = self._backend.stage_states()
        return {
            "setup": saving.describe(self.model, self.stages, stages),
            "model": {name: tensor.detach() for name, tensor in read_tensors(self.model).items()},
            "stages": stages,
            "seed": self._seed,
            "updates": self.updates,
            "random": torch.get_rng_state(),  # a DataLoader shuffles by it
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self._backend.load_stage_states(state["stages"])
        write_tensors(self.model, state["model"])
        self._seed, self.updates = state["seed"], state["updates"]
        torch.set_rng_state(state["random"])


def _structure(model: nn.Sequential) -> list[Any]:
    return [*model, *((id(parameter), parameter.requires_grad) for parameter in model.parameters())]
