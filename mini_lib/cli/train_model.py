"""Load the pretrained model of `mini-lib train --model`, and set up its fine-tuning."""

import argparse
import warnings
from typing import Any

from mini_lib.cli.train_flags import MODEL_CONTEXT
from mini_lib.course import hub
from mini_lib.course.models import seeded
from mini_lib.course.own_model import Job, Size, longest_sequence
from mini_lib.course.tasks import Task
from mini_lib.course.text import next_token_loss
from mini_lib.pipeline.checkpoint.adapters import initialise_lora

GENERATED_TOKENS = 40  # after the prompt


def open_model(arguments: argparse.Namespace, text: str) -> tuple[Job, Task, dict[str, Any]]:
    """Returns the fine-tuning job, the same job as a `Task`, and the extra arguments that `Pipeline` needs."""
    # Worker processes each read their own part, so this one needs no weights.
    # With an adapter the pipeline reads them on every backend, so that its checkpoints can leave them out.
    on_meta = arguments.backend != "local" or bool(arguments.lora)
    model, tokenizer, weights = hub.load(arguments.model, meta=on_meta)
    longest = longest_sequence(model)
    if arguments.lora:
        model = _with_lora(model, arguments.lora, arguments.seed)
    arguments.context = arguments.context or min(MODEL_CONTEXT, longest)
    if arguments.context > longest:
        raise ValueError(f"--context must be at most the model's {longest} tokens, not {arguments.context}.")
    size = Size(arguments.rows, arguments.context, GENERATED_TOKENS)
    job = Job(text, model, tokenizer, size)
    last, known = int(job.tokens.max()), model.get_input_embeddings().weight.shape[0]
    if last >= known:
        raise ValueError(
            f"The tokenizer of {arguments.model} gives token {last}, and the model has only {known}. "
            "Put the model's own tokenizer in its folder."
        )
    task = Task(
        model=lambda seed: model,
        batches=lambda steps, seed: job.batches(steps, seed=seed),
        loss_fn=next_token_loss,
        scored=job.held_out()[0],
    )
    return job, task, {"sample": job.example, "weights": weights}


def _with_lora(model: Any, rank: int, seed: int) -> Any:
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError:
        raise ValueError("--lora needs peft: pip install peft.") from None
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    # peft warns that it has noticed GPT-2's transposed weights.
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(model, config)
    with seeded(seed):
        initialise_lora(model)
    return model
