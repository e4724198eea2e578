"""The class that users call. It checks the arguments, cuts the model, and has a backend run the workers."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import accumulate, pairwise
from numbers import Real
from operator import attrgetter
from os import PathLike
from pathlib import Path
from typing import Any, Self, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from mini_lib.checks import LIMITS, check_callable, check_count
from mini_lib.pipeline import audit
from mini_lib.pipeline.autosplit.probing import autocast_if_needed
from mini_lib.pipeline.backends import open_backend
from mini_lib.pipeline.backends.placement import choose_backend, choose_devices, where_they_are
from mini_lib.pipeline.batches.microbatch import (
    Count,
    SplitBatch,
    as_pair,
    default_count,
    is_torch_mean,
    split_batch,
)
from mini_lib.pipeline.batches.position import DataPosition, generators_of
from mini_lib.pipeline.batches.reader import BatchReader, with_progress
from mini_lib.pipeline.check import Outcome, Verdict, check
from mini_lib.pipeline.checkpoint import operations
from mini_lib.pipeline.checkpoint.pretrained import fill, find_sources
from mini_lib.pipeline.config import Config, Metric, RunOptions
from mini_lib.pipeline.driver import Driver, logger
from mini_lib.pipeline.engine.loss_scaling import first_loss_scale
from mini_lib.pipeline.evaluation import named_metrics, weighted_mean
from mini_lib.pipeline.generation import generate
from mini_lib.pipeline.layout import Layout, check_model
from mini_lib.pipeline.loss.paths import DESCRIPTIONS, NOT_ADDITIVE, LossPath
from mini_lib.pipeline.optimizers import MakeOptimizer, members_of
from mini_lib.pipeline.partition import choose_sizes
from mini_lib.pipeline.trace import Trace
from mini_lib.scalars import read_all
from mini_lib.schedule import Action, Schedule, make_schedule

Batches = Iterable[Any]


class Pipeline:
    """Trains a model in stages.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> pipe = Pipeline(model, 2, nn.functional.mse_loss, lambda params: torch.optim.SGD(params, lr=0.1))
    >>> len(pipe.fit([(torch.ones(6, 4), torch.zeros(6, 2))] * 3).losses)
    3

    Args:
        model: Any module. It holds the trained weights and buffers after each `fit`, unless only the workers do.
        stages: How many, or the number of layers in each.
        loss_fn: (output, target) -> the batch's loss. None if the model returns its own.
        optimizer: parameters -> an optimizer, or a list of them. Called for each stage with trainable parameters.
        lr_scheduler: optimizer -> scheduler. Stepped after every update, unless it needs a metric.
        schedule: A name in `mini_lib.schedule.SCHEDULES`, such as "zb-v" or "async", or your own. By default "1f1b".
        microbatches: For each batch, and each replica. By default 1, or as many as your own schedule has.
        max_delay: Under "async", the most updates between a forward and the update that it joins.
        stash: Whether a delayed backward uses the weights of its forward.
        recompute: Whether a stage keeps only its input, and replays its forward in the backward.
        predict: Whether a delayed forward runs on predicted weights.
        autocast: torch.bfloat16, or torch.float16, which brings loss scaling with it.
        master_weights: Whether 16-bit weights get float32 masters, gradient sums and optimizer state.
        clip_norm: The largest norm of the gradient.
        clip_mode: "global", "local" or "stale". By default "stale" under "async", and otherwise "global".
        count: target -> what `loss_fn` divides by, if it is a mean. It spares a loss of your own a second forward.
        balance: What a number of stages is balanced by: "work", "parameters" or "time".
        sample: One batch's inputs, to measure the layers on, and to find those of a model that is not a Sequential.
        weights: A safetensors file, or a Hugging Face folder or name. Each worker reads its part of a meta model.
        devices: One device, or one for each stage. By default the layers stay where they are.
        replicas: Copies of the pipeline, which each take a part of every batch.
        deferred_batchnorm: Whether running statistics follow the whole batch, and not each micro-batch.
        backend: "local" (this process), "shm", "gloo", "nccl", "mpi", or "auto" for the best of those processes.
        timeout: The seconds after which worker processes that make no progress count as stuck.
        seed: With the stage and the micro-batch, it decides torch's random numbers in a forward pass.
    """

    def __init__(
        self,
        model: nn.Module,
        stages: int | Sequence[int],
        loss_fn: Callable[[Any, Any], Tensor] | None,
        optimizer: MakeOptimizer,
        lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        schedule: str | Schedule | Sequence[str | Sequence[Action]] | None = None,
        microbatches: int | None = None,
        *,
        max_delay: int | None = None,
        stash: bool = True,
        recompute: bool = False,
        predict: bool = False,
        autocast: torch.dtype | None = None,
        master_weights: bool = True,
        clip_norm: float | None = None,
        clip_mode: str | None = None,
        count: Count | None = None,
        balance: str = "work",
        sample: Any = None,
        weights: str | PathLike[str] | None = None,
        devices: Any = None,
        replicas: int = 1,
        deferred_batchnorm: bool = False,
        backend: str = "local",
        timeout: float = 300,
        seed: int = 0,
    ) -> None:
        check_model(model)
        check_count("replicas", replicas)
        check_count("seed", seed, least=0)
        if count is not None:
            check_callable("count", count, "lambda target: len(target)")
        needing_delay = {"max_delay": max_delay is not None, "stash=False": not stash, "predict": predict}
        for option, is_given in needing_delay.items():
            if is_given and schedule is None:
                raise ValueError(
                    f'{option} is for delayed gradients, and the default schedule has none. Add schedule="async".'
                )
        sources = find_sources(model, weights)
        sample = as_pair(sample)[0] if loss_fn is None else sample
        self.model = model
        with autocast_if_needed(model, autocast):
            self._layout = layout = Layout(model, sample, has_own_loss=loss_fn is None)
            self.stages = choose_sizes(layout, stages, balance, sample)
        self.layers = [layout.title(index, index + 1) for index in range(len(layout))]
        self.schedule = make_schedule(
            "1f1b" if schedule is None else schedule, len(self.stages), microbatches, max_delay
        )
        self._count = count
        if count is len:  # which asks for the number of samples, also where the target is a dict or a tuple
            self._count = lambda target: None
        elif count and loss_fn is None:
            # The model's own loss must be skipped for a micro-batch with nothing to count, so the host has to know.
            self._count = lambda target: float(count(target) or 0)
        # Which lists in the training batches have an entry for each sample.
        self._known_lists: dict[int, bool] = {}
        self._has_checked_mode = False
        parts = layout.split(self.stages)
        on_meta = {name: source for name, source in sources.items() if attrgetter(name)(model).is_meta}
        self._config = config = Config(
            schedule=self.schedule,
            replicas=replicas,
            devices=choose_devices(devices, parts, self.schedule, replicas, backend),
            ties=audit.find_ties(parts),
            shared_buffers=audit.find_shared_buffers(parts),
            loss_fn=loss_fn,
            optimizer=optimizer,
            trainable=[weight for weight in model.parameters() if weight.requires_grad],
            lr_scheduler=lr_scheduler,
            stash=stash,
            recompute=recompute,
            predict=predict,
            autocast=autocast,
            master_weights=master_weights,
            first_loss_scale=first_loss_scale(model, autocast),
            clip_norm=clip_norm,
            clip_mode=clip_mode or ("stale" if self.schedule.asynchronous else "global"),
            timeout=timeout,
            deferred_batchnorm=deferred_batchnorm,
            sources={} if backend == "local" else on_meta,
            base={
                name: sources[name]
                for name, weight in model.named_parameters()
                if name in sources and not weight.requires_grad
            },
        )
        self.backend = choose_backend(backend, [config.device_of(rank) for rank in range(config.world)])
        if self.backend != "local":
            check_count(
                "stages and replicas make too many processes: their number",
                config.world,
                most=LIMITS["workers"],
            )
        copied = self.backend != "local" or replicas > 1 or config.devices != where_they_are(parts)
        audit.audit_memory(audit.owners_of(parts), copied, config.steps_together)
        fill(model, sources)
        if self.backend == "local":
            for part, device in zip(parts, config.devices, strict=False):
                fill(part, on_meta, device)
        path = LossPath.COUNTED if count or is_torch_mean(loss_fn) else LossPath.WATCHED, ""
        with autocast_if_needed(model, autocast):
            if loss_fn is None and not count and config.splits_batches and not layout.own_loss_adds_up():
                path = LossPath.UNSPLIT, f"the model finds its own loss, and {NOT_ADDITIVE}"
                logger.warning("Each batch goes through the pipeline in one piece, since %s.", path[1])
        self._driver = Driver(model, open_backend(self.backend, config, parts), int(seed), path)
        # An iterator that the last fit left unfinished, and the batches that it read and did not train on
        self._unused: tuple[Iterator[Any], deque[Any]] | None = None

    def __repr__(self) -> str:
        lines = [f"Pipeline of a {type(self.model).__name__}, on backend={self.backend!r}"]
        for index, (start, end) in enumerate(pairwise([0, *accumulate(self.stages)])):
            size = sum(weight.numel() for weight in self._driver.backend.parts[index].parameters())
            where = self._config.devices[index]
            lines.append(
                f"  stage {index}: {self._layout.title(start, end)} ({size:,} parameters, on {where})"
            )
        if self._config.splits_batches:
            (path, reason), _ = self._driver.paths
            lines.append(f"  loss: {DESCRIPTIONS[path].format(reason)}")
        return "\n".join(lines)

    @property
    def updates(self) -> int:
        """The number of optimizer steps that the model has had, over all fits."""
        return self._driver.updates

    def fit(
        self,
        batches: Batches,
        *,
        callback: Callable[[Trace], Any] | None = None,
        every: int = 1,
        copy_weights: bool = True,
        resume: bool = False,
        memory: bool = False,
        cuda_events: bool = False,
        progress: bool = True,
    ) -> Trace:
        """Make one update for each (inputs, target) in `batches`.

        Args:
            callback: It is called with the trace where `iter_fit` would yield.
            copy_weights: Whether worker processes hand the model their weights at each of those pauses. If not,
                they do when `save` or the optimizers need them, and at the end.
            resume: Whether to continue a fit that was interrupted or saved midway. Pass its batches again.
            memory: Whether to put a meter on each stage, which slows it.
            cuda_events: Whether a GPU times its own work, where the trace would otherwise time the launches.
            progress: Whether to show a bar once the run has taken a few seconds.
        """
        check_count("every", every)
        if callback is not None:
            check_callable("callback", callback, "lambda trace: print(trace.losses[-1])")
        traces = self._train(
            batches, every if callback else math.inf, copy_weights, resume, memory, cuda_events, progress
        )
        with closing(traces):
            for trace in traces:
                if callback and trace.losses:
                    callback(trace)
        return trace

    def iter_fit(
        self,
        batches: Batches,
        *,
        every: int = 1,
        copy_weights: bool = True,
        resume: bool = False,
        memory: bool = False,
        cuda_events: bool = False,
        progress: bool = False,
    ) -> Generator[Trace, None, None]:
        """`fit` as a generator: it yields the growing trace after each `every` updates, and after the last.

        At each yield all stages have made the same number of updates, `model` holds their weights, and
        `evaluate` and `save` work. The pipeline is not flushed, so the results are those of `fit`. Closing the
        generator leaves the updates that were seen. Under "async" and "2bw" it also finishes the batches in flight.
        """
        check_count("every", every)
        return self._train(batches, every, copy_weights, resume, memory, cuda_events, progress)

    @overload
    def evaluate(self, batches: Batches, metric: Metric | None = None) -> float: ...

    @overload
    def evaluate(self, batches: Batches, metric: Mapping[str, Metric]) -> dict[str, float]: ...

    def evaluate(self, batches: Batches, metric: Any = None) -> Any:
        """The mean of `metric(output, target)`, by default the loss, in evaluation mode and without gradients.

        A metric is given each whole batch, and the batches are weighted by their labels or samples. A dict of
        metrics gives a dict of their means, with the "loss" too, from one pass.
        """
        metrics = named_metrics(metric)
        _check_iterable(batches)
        count = self._count or default_count(self._config.loss_fn, class_weights=metric is None)
        known_lists: dict[int, bool] = {}

        def split(batch: Any) -> SplitBatch:
            path, _ = max(self._driver.paths)
            # Without a graph the whole batch takes little more memory than its joined outputs would.
            path = LossPath.UNSPLIT if metrics or path > LossPath.WATCHED else path
            return split_batch(
                self._pair(batch), self.schedule.microbatches, 1, count, False, known_lists, path
            )

        reader = BatchReader(batches, split, read_ahead=self.schedule.workers + 3)
        run = RunOptions(self._driver.seed, evaluating=True, metrics=metrics)
        trace, scores = self._driver.run_without_updates(reader, run)
        if not metrics:
            scores = [({"loss": loss}, trace._counts.get(batch)) for batch, loss in enumerate(trace.losses)]
        counts = loss_counts = self._driver.backend.once(lambda: read_all(reader.token_counts))
        # The loss's own counts are better than those read off the targets, and a model's own loss has no target.
        if self._count is None and all(tokens is not None for _, tokens in scores):
            loss_counts = [float(tokens) for _, tokens in scores]
            counts = counts if self._config.loss_fn else loss_counts
        means = {
            name: weighted_mean(scores, name, loss_counts if name == "loss" else counts)
            for name in scores[0][0]
        }
        return means if isinstance(metric, Mapping) else means.popitem()[1]

    def infer(self, batches: Batches) -> Iterator[Any]:
        """The model's output for each batch, on the CPU, in evaluation mode and without gradients.

        The batches are as for `fit`, or without a target. Each goes through the stages whole.
        """

        def inputs_of(batch: Any) -> Any:
            if self._config.loss_fn is None:
                return as_pair(batch)[0]
            if not isinstance(batch, (tuple, list)):
                return batch
            if len(batch) == self._layout.arguments > 1 and not isinstance(batch[0], (tuple, list)):
                return tuple(batch)  # all are the model's, and none is a target
            if len(batch) not in (1, 2):
                raise ValueError(
                    f"batches yielded {len(batch)} values. Give several inputs as ((a, b, c), None)."
                )
            return self._pair((batch[0], None))[0]

        _check_iterable(batches)
        return self._driver.infer(map(inputs_of, batches))

    def generate(
        self, input_ids: Tensor | None = None, max_new_tokens: int | None = None, **options: Any
    ) -> Any:
        """What `model.generate` returns with these arguments, also where only the workers hold the model.

        There is no key-value cache, so each new token costs a forward pass over all the tokens so far.
        """
        driver = self._driver
        if "max_time" in options and not driver.backend.shares_clock:
            raise ValueError(
                "Under a launcher, max_time would stop the ranks at different tokens. Leave it out."
            )
        driver.set_optimizer_mode("eval")
        driver.push()
        # Under a launcher every rank runs the loop, and all must draw the same tokens.
        torch.set_rng_state(driver.backend.once(torch.get_rng_state))

        def infer(inputs: dict[str, Any]) -> Any:
            return driver.outputs_for([inputs], push=False)[0]

        if max_new_tokens is not None:
            options["max_new_tokens"] = max_new_tokens
        return generate(self.model, infer, {"inputs": input_ids, **options})

    def check(self, batch: Any) -> Verdict:
        """Whether the pipeline finds the plain model's loss and gradients for one (inputs, target).

        Nothing is changed. If they differ, the verdict names the first parameter and the likely cause, and is
        also given as a warning. The plain model has to fit on one device, or else on the CPU.
        """
        self._driver.check_idle("check")
        if self._config.model_is_on_meta:
            raise ValueError(
                "check needs the plain model's weights. Check one that is small enough to be real."
            )

        def run() -> Outcome:
            trace, gradients = self._driver.run_without_updates(
                BatchReader([batch], self._split, read_ahead=1), RunOptions(self._driver.seed, checking=True)
            )
            return trace.losses[0], {name: gradient for own in gradients for name, gradient in own.items()}

        parts = [microbatch for replica in self._split(batch).replicas for microbatch in replica]
        verdict = check(self._layout, self._config, self._pair(batch), parts, run)
        if not verdict:
            audit.warn(verdict.message)
        return verdict

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers of all the stages, in order. What is done to them between updates takes effect.

        Under a launcher they are those of this process's stages.
        """
        return [
            member for updater in self._driver.current_updaters() for member in members_of(updater.optimizer)
        ]

    def set_rate(self, rate: float) -> None:
        """Set the learning rate of every parameter group. For one group, go through `optimizers`."""
        if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 <= rate < math.inf:
            raise ValueError(f"rate must be a finite number, 0 or more; got {rate!r}.")
        if any(updater.scheduler and not updater.plateau for updater in self._driver.updaters):
            raise ValueError(
                "lr_scheduler sets the learning rate after every update. Leave it out to set that by hand."
            )
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else float(rate)

    def step_scheduler(self, metric: float) -> None:
        """Tell a `ReduceLROnPlateau` the latest value of its metric."""
        for updater in self._driver.current_updaters():
            if updater.plateau is None:
                raise ValueError(
                    "step_scheduler needs lr_scheduler=ReduceLROnPlateau. Others step by themselves."
                )
            updater.plateau.step(metric)

    def save(self, path: str | PathLike[str], extra: Any = None) -> None:
        """Store all that training needs to continue, and any plain data in `extra`.

        An older file is replaced whole, but never by weights that are NaN or infinite.
        """
        operations.save(self._driver, Path(path).expanduser(), self._setup(), extra)

    def load(self, path: str | PathLike[str]) -> Any:
        """Continue from a file that `save` wrote, on any backend and any cuts. Returns its `extra`."""
        self._driver.check_idle("load")
        return operations.load(self._driver, self._layout, Path(path).expanduser().absolute(), self._setup())

    def export(self, folder: str | PathLike[str], *, merge: bool = False) -> None:
        """Write the whole model as safetensors, which `from_pretrained` and `weights=` read.

        Of a peft model it writes the adapter or, with `merge`, the base model with the adapter merged in.
        """
        operations.export(self._driver, Path(folder).expanduser().absolute(), merge)

    def close(self, *, discard: bool = False) -> None:
        """Stop the worker processes, if there are any. Another `fit` starts new ones, and continues.

        Workers that hold the only copy of unsaved updates live on until `save` or `export`, unless you `discard` those.
        """
        self._driver.close(discard)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> bool:
        """Start any worker processes, which takes seconds, and do not wait. Returns whether the wait is over."""
        return self._driver.backend.start()

    def _train(
        self,
        batches: Batches,
        every: float,
        copy_weights: bool,
        resume: bool,
        memory: bool,
        cuda_events: bool,
        progress: bool,
    ) -> Generator[Trace, None, None]:
        driver = self._driver
        driver.check_idle("fit")
        _check_iterable(batches)
        if self.updates and any(
            updater.plateau and not updater.plateau.last_epoch for updater in driver.updaters
        ):
            audit.warn(
                "ReduceLROnPlateau has had no metric yet. Call pipe.step_scheduler(metric) after each epoch."
            )
        if not self._has_checked_mode:
            self._has_checked_mode = True
            audit.audit_mode(self.model)
        position = driver.position if resume and driver.position else DataPosition(self.updates)
        read_ahead = 3 + len(self.stages) * self.schedule.asynchronous
        shown = with_progress(batches) if progress else batches
        remaining = position.read(shown, generators_of(batches), self.updates)
        reader = BatchReader(remaining, self._split, read_ahead)
        if self._unused and batches is self._unused[0]:  # an iterator cannot give again what was read ahead
            reader.returned = self._unused[1]
        run = RunOptions(driver.seed, self.updates, memory=memory, cuda_events=cuda_events)
        try:
            yield from driver.train(reader, position, every, run, copy_weights)
        finally:
            self._unused = (
                (batches, reader.returned) if reader.returned and isinstance(batches, Iterator) else None
            )

    def _split(self, batch: Any) -> SplitBatch:
        count = self._count or default_count(self._config.loss_fn)
        (path, _), _ = self._driver.paths
        parts, replicas = self.schedule.microbatches, self._config.replicas
        return split_batch(self._pair(batch), parts, replicas, count, True, self._known_lists, path)

    def _pair(self, batch: Any) -> Any:
        """The batch as (inputs, target). Anything malformed is left for `split_batch` to explain."""
        if self._config.loss_fn is None:
            return as_pair(batch)
        match batch:
            # A DataLoader turns a tuple of the model's arguments into a list.
            case [list() as arguments, target] if len(arguments) == self._layout.arguments > 1:
                return tuple(arguments), target
        return batch

    def _setup(self) -> dict[str, Any]:
        """Describes this pipeline in a checkpoint. A run may continue with other choices."""
        return {
            "stages": self.stages,
            "layers": self.layers,
            "microbatches": self.schedule.microbatches,
            "schedule": str(self.schedule),
            "async": self.schedule.asynchronous,
            "backend": self.backend,
            "replicas": self._config.replicas,
            "recompute": self._config.recompute,
            "autocast": self._config.autocast,
        }


def _check_iterable(batches: Any) -> None:
    if isinstance(batches, Mapping):
        raise TypeError("batches is one dict, which is a single batch. Pass a list of them, as in [batch].")
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(f"batches must be an iterable of (inputs, target); got a {type(batches).__name__}.")
