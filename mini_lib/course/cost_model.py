"""The cost model: the time, memory and traffic of one update of a transformer on a cluster (chapter 13).

The schedule is 1F1B, plain or interleaved, and the optimizer is Adam. docs/clusters.md says what is left out.
"""

import dataclasses
import math

from mini_lib.checks import check_count
from mini_lib.course.cluster import Cluster, Strategy
from mini_lib.course.transformer import Transformer

FLOAT = 4  # bytes. Gradients are added up, and sent, in float32.


@dataclasses.dataclass(frozen=True)
class Prediction:
    """The cost of one update. Bytes are those of the GPU that holds or sends the most."""

    time: dict[str, float]  # seconds, by what they go to
    memory: dict[str, float]  # by kind
    sent: dict[str, float]  # along each axis
    mfu: float  # model FLOPs utilization: the model's FLOPs, over what the GPUs could have done at their peak
    fits: bool

    @property
    def seconds(self) -> float:
        return sum(self.time.values())

    @property
    def total_memory(self) -> float:
        return sum(self.memory.values())


def predict(model: Transformer, rows: int, strategy: Strategy, cluster: Cluster) -> Prediction:
    """Predict the time, memory and traffic of one update, on a batch of `rows` sequences."""
    check_count("rows", rows)
    reason = strategy.refusal(model, rows)
    if reason:
        raise ValueError(f"{reason} Change the strategy.")
    gpu = BusiestGpu(model, rows, strategy, cluster)
    microbatches, stages, chunks = gpu.microbatches, strategy.stages, strategy.chunks

    # One micro-batch in one block, and in the head.
    collectives = gpu.collective_bytes()
    block = gpu.block_seconds() | {
        axis: size / cluster.ring_speed(strategy, axis) for axis, size in collectives.items()
    }
    one_block, head = sum(block.values()), gpu.seconds_for(6 * model.embedding)

    # An average GPU's work. The rest of the pipeline's time is idle.
    time = {part: microbatches * model.blocks / stages * seconds for part, seconds in block.items()}
    time["arithmetic"] += microbatches * head / stages
    work, transfer = gpu.blocks * one_block, gpu.message / cluster.boundary_speed(strategy)
    pipeline = pipeline_seconds(stages, microbatches, chunks, work, transfer)
    pipeline += microbatches * gpu.extra(head, one_block)
    time["bubble"] = max(pipeline - sum(time.values()), 0)

    averaging, time["replicas"] = gpu.averaging(work)
    time["memory traffic"] += gpu.step_seconds()
    time = {part: seconds / cluster.efficiency for part, seconds in time.items()}

    sent = {axis: microbatches * gpu.blocks * size for axis, size in collectives.items()}
    sent |= {
        "stages": microbatches * min(stages * chunks - 1, 2 * chunks) * gpu.message,
        "replicas": averaging,
    }
    memory = gpu.state_bytes() | {"activations": gpu.activation_bytes()}
    fits = sum(memory.values()) <= cluster.memory
    at_peak = rows * model.context * model.flops / (strategy.gpus * cluster.flops)
    return Prediction(time, memory, sent, at_peak / sum(time.values()), fits)


def pipeline_seconds(stages: int, microbatches: int, chunks: int, work: float, transfer: float) -> float:
    """The time of 1F1B, where `work` is one micro-batch's forward and backward through a GPU's chunks."""
    if chunks == 1:
        # After the first, a micro-batch adds a transfer each way to the longest path, bar one in every `stages`.
        later = microbatches - 1
        transfers = 2 * (stages - 1 + later - math.ceil(later / stages))
        return (microbatches + stages - 1) * work + transfers * transfer
    # A longer warm-up hides the transfers in between, unless one micro-batch's way there and back sets the pace.
    busy = (microbatches + (stages - 1) / chunks) * work + 2 * (stages - 1) * transfer
    round_trip = (stages + (microbatches - 1) / chunks) * work + 2 * (stages * chunks - 1) * transfer
    return max(busy, round_trip)


def ring_bytes(size: float, gpus: int) -> float:
    """What each GPU sends in an all-gather or a reduce-scatter. An all-reduce is one of each."""
    return size * (gpus - 1) / gpus


class BusiestGpu:
    """The work and memory of the busiest GPU in one update. Its seconds are at the cluster's peak speeds."""

    def __init__(self, model: Transformer, batch_size: int, strategy: Strategy, cluster: Cluster) -> None:
        self.model, self.strategy, self.cluster = model, strategy, cluster
        self.microbatches = strategy.microbatches(batch_size)
        self.blocks = math.ceil(model.blocks / (strategy.stages * strategy.chunks)) * strategy.chunks

        # For one micro-batch and one block. Each GPU of a tensor group has a slice of the work on each token.
        self.tokens = strategy.microbatch_size * model.context // strategy.context / strategy.tensor
        size, whole = cluster.number_bytes, 1 if strategy.sequence_parallel else strategy.tensor
        outside, inside, scores = model.saved_bytes(size)
        self.saved = self.tokens * (whole * outside + inside + scores)  # bytes, for the backward
        self.scores = self.tokens * scores  # the part of those that is attention's scores
        self.message = self.tokens * model.width * size  # this GPU's slice of the block's input
        self.block_input = whole * self.message  # what it holds of that input

        ends = self.extra(model.embedding, model.block_parameters)
        held = model.parameters if strategy.stages == 1 else self.blocks * model.block_parameters + ends
        self.parameters = held / strategy.tensor
        # Mixed precision keeps a float32 copy of the weights beside Adam's two moments.
        optimizer_bytes = (3 if size < FLOAT else 2) * FLOAT
        self.bytes_per_parameter = {
            "parameters": size,
            "gradients": FLOAT,
            "optimizer state": optimizer_bytes,
        }
        self.copies = strategy.size("context", "replicas")  # GPUs with the same weights, which ZeRO shards
        # ZeRO gathers and scatters a unit at a time: a block for one micro-batch, or a chunk for a round of them.
        interleaved = strategy.chunks > 1
        self.units = strategy.chunks if interleaved else self.blocks
        self.round = min(self.microbatches, strategy.stages) if interleaved else 1

    def extra(self, end: float, block: float) -> float:
        """What the embedding or the head, of cost `end`, adds to a GPU. If blocks divide unequally, it replaces one."""
        return end if self.blocks * self.strategy.stages == self.model.blocks else max(end - block, 0)

    def seconds_for(self, flops: float) -> float:
        """The seconds of arithmetic for one micro-batch, at `flops` for each token."""
        return self.tokens * flops / self.cluster.flops

    def seconds_to_move(self, size: float) -> float:
        """The seconds that it takes to write `size` bytes to memory once, and to read them once."""
        return 2 * size / self.cluster.memory_speed

    def block_seconds(self) -> dict[str, float]:
        """The seconds of one micro-batch's forward and backward in one block, by what they are spent on."""
        model, recompute = self.model, self.strategy.recompute
        arithmetic, attention = self.seconds_for(model.block_flops), self.seconds_for(model.attention_flops)
        # Norms, softmax and the like wait for memory. A forward writes each activation once, and reads it once.
        traffic = self.seconds_to_move(self.saved)
        recomputed = attention / 2 if model.flash else 0  # its backward always computes the scores again
        if recompute == "full":
            recomputed += arithmetic + traffic
        elif recompute == "selective" and not model.flash:
            recomputed += attention + self.seconds_to_move(self.scores)
        return {"arithmetic": 3 * arithmetic, "memory traffic": 3 * traffic, "recomputation": recomputed}

    def collective_bytes(self) -> dict[str, float]:
        """The bytes that one micro-batch sends in one block, by axis. The block waits for them."""
        tensor, context = self.strategy.tensor, self.strategy.context
        passes = 3 if self.strategy.recompute == "full" else 2
        all_reduce = 2 * ring_bytes(tensor * self.message, tensor)
        keys_and_values = context * self.tokens * 2 * self.model.kv_width * self.cluster.number_bytes
        return {
            "tensor": passes * 2 * all_reduce,  # for attention, and for the MLP
            # Each pass gathers them, and the backward also scatters their gradients.
            "context": (passes + 1) * ring_bytes(keys_and_values, context),
        }

    def averaging(self, work: float) -> tuple[float, float]:
        """The bytes sent to keep the replicas equal, and the seconds of that which no computation hides."""
        size, rounds = self.cluster.number_bytes, math.ceil(self.microbatches / self.round)
        # Bytes a parameter, and how often. What is sharded cannot wait for the batch's end, and goes every round.
        with_forward, with_backward = [
            [(0, 1), (2 * FLOAT, 1)],  # all-reduce the gradients
            [(size, 1), (FLOAT, 1)],  # gather the weights, and scatter the gradients
            [(size, 1), (FLOAT, rounds)],
            [(size, rounds), (size + FLOAT, rounds)],  # the backward must gather the weights again
        ][self.strategy.zero]
        speed, sent, waited = self.cluster.ring_speed(self.strategy, "context", "replicas"), 0.0, 0.0
        for (bytes_each, times), overlapping in [(with_forward, work / 3), (with_backward, 2 * work / 3)]:
            once = ring_bytes(bytes_each * self.parameters, self.copies)
            seconds = times * once / speed
            if self.strategy.overlap:  # nothing hides the first unit's gather, or the last one's scatter
                seconds = max(seconds - times * self.round * overlapping, once / speed / self.units)
            sent, waited = sent + times * once, waited + seconds
        return sent, waited

    def step_seconds(self) -> float:
        """The seconds of the optimizer's step, which reads and writes its weights, gradients and state."""
        stepped = self.parameters / (self.copies if self.strategy.zero else 1)
        return self.seconds_to_move(stepped * sum(self.bytes_per_parameter.values()))

    def state_bytes(self) -> dict[str, float]:
        """The bytes of weights, gradients and optimizer state that the GPU holds."""
        zero, shard = self.strategy.zero, 1 / self.copies
        in_use = min(shard + 2 / self.units, 1)  # two units are whole: one at work, and one on its way
        kept = {
            "parameters": in_use if zero >= 3 else 1,
            "gradients": in_use if zero >= 2 else 1,
            "optimizer state": shard if zero >= 1 else 1,
        }
        return {kind: size * self.parameters * kept[kind] for kind, size in self.bytes_per_parameter.items()}

    def activation_bytes(self) -> float:
        """The bytes of activations on the first stage, which has the most micro-batches in flight."""
        strategy, saved = self.strategy, self.saved
        kept = {"none": saved, "selective": saved - self.scores, "full": self.block_input}[strategy.recompute]
        longer_warmup = (strategy.stages - 1) / strategy.chunks if strategy.chunks > 1 else 0
        in_flight = min(self.microbatches, strategy.stages + longer_warmup)
        logits = FLOAT * self.tokens * self.model.vocabulary if strategy.stages == 1 else 0
        return in_flight * self.blocks * kept + (saved - kept) + logits  # one block at a time is made whole
