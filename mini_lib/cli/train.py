"""Train a pipeline on Fashion-MNIST or on text, or fine-tune a pretrained language model."""

import argparse
import math
import sys
from collections.abc import Iterable
from contextlib import closing
from typing import Any, TextIO

from mini_lib.cli.train_files import (
    check_files,
    check_same_run,
    how_to_resume,
    is_first_rank,
    run_record,
    saved_run,
    text_of,
)
from mini_lib.cli.train_flags import (
    DTYPES,
    add_arguments,
    check_batch,
    check_flags,
    chosen_devices,
    fill_in_defaults,
    optimizer_options,
)
from mini_lib.cli.train_model import open_model
from mini_lib.course.data import accuracy
from mini_lib.course.experiment import make_pipeline
from mini_lib.course.own_model import Job
from mini_lib.course.settings import Settings
from mini_lib.course.tasks import Task, fashion_task, text_task
from mini_lib.course.text import python_help_text, scores_of
from mini_lib.pipeline import Pipeline, StageError, Trace
from mini_lib.pipeline.config import Metric
from mini_lib.schedule import Event

__all__ = ["add_arguments", "run"]

SHOWN_FLAGS = ("schedule", "microbatches", "replicas", "optimizer", "remedy", "rate", "momentum")


def run(arguments: argparse.Namespace) -> int:
    """Returns 0 for a finished run, 1 for one that failed, and 130 for one that was interrupted."""
    saved_flags, saved_updates = saved_run(arguments)
    fill_in_defaults(arguments, saved_flags)
    check_flags(arguments)
    settings = Settings(
        optimizer=arguments.optimizer,
        method="stale" if arguments.remedy == "none" else arguments.remedy,
        stages=arguments.stages,
        rate=arguments.rate,
        momentum=arguments.momentum,
        steps=arguments.steps,
        seed=arguments.seed,
        microbatches=arguments.microbatches,
    )
    options = optimizer_options(arguments, settings)
    text = (
        python_help_text()
        if arguments.text is True
        else arguments.text and text_of(arguments.text, saved_flags)
    )
    if arguments.model is None:
        job, task, model_options = None, text_task(text) if text else fashion_task(), dict[str, Any]()
    else:
        job, task, model_options = open_model(arguments, text)
    check_batch(arguments, task.batch_size)
    record = run_record(arguments, options, text, job)
    if arguments.resume:
        check_same_run(arguments.save, saved_flags, record["flags"])
    if is_first_rank():  # the other ranks may be on machines that do not have the files
        check_files(arguments, saved_updates)

    try:
        with make_pipeline(
            settings,
            task.model(settings.seed),
            task.loss_fn,
            optimizer_options=options,
            schedule=arguments.schedule,
            replicas=arguments.replicas,
            backend=arguments.backend,
            devices=chosen_devices(arguments),
            recompute=arguments.recompute,
            autocast=DTYPES.get(arguments.autocast),
            **model_options,
        ) as pipe:
            flags = ", ".join(f"{name} {getattr(arguments, name)}" for name in SHOWN_FLAGS)
            built_in = "the character transformer" if text else "the residual network on Fashion-MNIST"
            _say(f"Training {arguments.model or built_in} on backend {pipe.backend}: {flags}\n{pipe}")
            if arguments.resume:
                pipe.load(arguments.save)
                _say(f"Resuming after update {pipe.updates} of {arguments.steps}.")
            elif arguments.save:
                # A path that cannot be written shows now, and not an hour in.
                pipe.save(arguments.save, record)
            if job:
                _fine_tune(pipe, job, task, arguments, record)
            else:
                _train(pipe, task, arguments, record)
    except (KeyboardInterrupt, StageError) as error:
        is_failure = isinstance(error, StageError)
        print("mini-lib train:", error if is_failure else "interrupted.", file=sys.stderr)
        _say(how_to_resume(arguments.save), sys.stderr)
        return 1 if is_failure else 130
    return 0


def _fine_tune(
    pipe: Pipeline, job: Job, task: Task, arguments: argparse.Namespace, record: dict[str, Any]
) -> None:
    """Train a pretrained model, show what it writes before and after, and export it."""

    def show_sample() -> None:
        if arguments.prompt:
            _say(f"At update {pipe.updates} it writes: {job.sample(pipe, arguments.prompt)!r}")

    folder = arguments.export
    if not arguments.save and not folder:
        _say("The tuned model will not be kept. For that, add --export FOLDER or --save FILE.")
    if pipe.updates < arguments.steps:
        _say(f"At update {pipe.updates} the test loss is {_test(pipe, task):#.4g}.")
        show_sample()
    _train(pipe, task, arguments, record)
    if folder and is_first_rank():
        job.export(pipe, folder)
        _say(f"The tuned weights and the tokenizer are in {folder}. from_pretrained reads them.")
    elif folder:  # every rank has a part of the weights, but one tokenizer is enough
        pipe.export(folder)
    show_sample()


def _train(pipe: Pipeline, task: Task, arguments: argparse.Namespace, record: dict[str, Any]) -> None:
    """Train up to --steps, saving after every --save-every updates. Raises a `ValueError` if the run diverges.

    Each stretch between saves is a `fit` of its own. A `fit` ends with an empty pipeline, so a save loses no
    batch that is in flight.
    """
    batches, save = task.batches(arguments.steps, arguments.seed), arguments.save
    events: list[Event] = []
    is_finite = True
    while is_finite and pipe.updates < arguments.steps:
        start = pipe.updates
        trace, is_finite = _fit(pipe, task, batches[start:][: arguments.save_every], arguments)
        if is_finite and save:
            pipe.save(save, record)
        if arguments.trace:
            clock = max((event.end for event in events), default=0.0)
            events += [_shifted(event, start, arguments.microbatches, clock) for event in trace.events]

    if events and is_first_rank():
        Trace(events=events).export_chrome_trace(arguments.trace)
        _say(f"The trace is in {arguments.trace}. Perfetto opens it.")
    kept = f" Update {pipe.updates if is_finite else start} is saved in {save}." if save else ""
    if not is_finite:
        raise ValueError(
            f"training diverged by update {pipe.updates}: the loss is no longer a finite number. "
            f"Lower --rate or --momentum.{kept}"
        )
    test_accuracy = _test(pipe, task, lambda output, target: accuracy(scores_of(output), target))
    _say(f"Finished {pipe.updates} updates: test accuracy {test_accuracy:.1%}.{kept}")


def _fit(
    pipe: Pipeline, task: Task, batches: Iterable[Any], arguments: argparse.Namespace
) -> tuple[Trace, bool]:
    """Train on `batches`, printing the progress. Returns the trace, and whether the loss stayed finite."""
    reported, steps = 0, arguments.steps
    every = min(math.ceil(steps / 8), 100)
    with closing(pipe.iter_fit(batches, every=every, cuda_events=bool(arguments.trace))) as traces:
        for trace in traces:
            recent, reported = trace.losses[reported:], len(trace.losses)
            # The test loss also sees the newest update, which no training loss has seen yet.
            train_loss, test_loss = sum(recent) / len(recent), _test(pipe, task)
            count = f"{pipe.updates:>{len(str(steps))}}/{steps}"
            _say(f"update {count}   training loss {train_loss:<#7.4g}   test loss {test_loss:#.4g}")
            if not math.isfinite(train_loss + test_loss):
                return trace, False
    return trace, True


def _test(pipe: Pipeline, task: Task, metric: Metric | None = None) -> float:
    """Evaluate the test set in batches of the training size. All its logits at once could fill the memory."""
    inputs, targets = (tensor.split(task.batch_size) for tensor in task.scored)
    return pipe.evaluate(list(zip(inputs, targets, strict=True)), metric)


def _shifted(event: Event, updates: int, microbatches: int, seconds: float) -> Event:
    """Renumber and delay an event of one `fit`, so that it counts from the start of the whole run."""
    return event._replace(
        microbatch=event.microbatch + updates * microbatches,
        batch=event.batch + updates,
        version=event.version + updates,
        start=event.start + seconds,
        end=event.end + seconds,
    )


def _say(message: str, file: TextIO | None = None) -> None:
    if is_first_rank():
        print(message, file=file, flush=True)
