"""Published runs on real clusters, and the one number for each kind of GPU that is fitted to them.

The figures are their authors'. docs/clusters.md gives the source of each constant, and every error.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

from mini_lib.course.cluster import Cluster, Strategy
from mini_lib.course.cost_model import Prediction, predict
from mini_lib.course.transformer import Transformer


@dataclass(frozen=True)
class Run:
    """What was trained, how, and the measured seconds for one update."""

    name: str
    model: Transformer
    batch_size: int  # in sequences
    strategy: Strategy
    cluster: Cluster
    seconds: float

    @property
    def mfu(self) -> float:
        flops = self.batch_size * self.model.context * self.model.flops
        return flops / (self.seconds * self.strategy.gpus * self.cluster.flops)

    @property
    def prediction(self) -> Prediction:
        return predict(self.model, self.batch_size, self.strategy, self.cluster)

    @property
    def error(self) -> float:
        """How far the predicted throughput lies above the published one, as a fraction of it."""
        return self.seconds / self.prediction.seconds - 1


# From the data sheets, with Selene's network for the A100 and Meta's for the H100. The efficiency is fitted below.
_A100 = Cluster(312e12, memory=80e9, memory_speed=2039e9, nvlink=300e9, network=25e9)
_H100 = Cluster(989e12, memory=80e9, memory_speed=3350e9, nvlink=450e9, network=50e9)

LLAMA_3 = Transformer(
    blocks=126,
    width=16384,
    heads=128,
    context=8192,
    vocabulary=128256,
    kv_heads=8,
    mlp_width=53248,
    llama=True,
    dropout=False,
    flash=True,
)

# Narayanan et al. 2021, table 1, with the chunks and micro-batches of its scripts.
MEGATRON = {  # blocks, width, heads; tensor, stages, chunks, GPUs; batch, micro-batch; TFLOP/s a GPU
    "1.7B": (24, 2304, 24, 1, 1, 1, 32, 512, 16, 137),
    "3.6B": (30, 3072, 32, 2, 1, 1, 64, 512, 16, 138),
    "7.5B": (36, 4096, 32, 4, 1, 1, 128, 512, 16, 142),
    "18B": (40, 6144, 48, 8, 1, 1, 256, 1024, 8, 135),
    "39B": (48, 8192, 64, 8, 2, 1, 512, 1536, 4, 138),
    "76B": (60, 10240, 80, 8, 4, 3, 1024, 1792, 2, 140),
    "146B": (80, 12288, 96, 8, 8, 2, 1536, 2304, 2, 148),
    "310B": (96, 16384, 128, 8, 16, 2, 1920, 2160, 1, 155),
    "530B": (105, 20480, 128, 8, 35, 3, 2520, 2520, 1, 163),
    "1T": (128, 25600, 160, 8, 64, 1, 3072, 3072, 1, 163),
}
# Korthikanti et al. 2022, table 5. Each is one replica, with a tensor group of 8.
KORTHIKANTI = {  # blocks, width, heads; stages, chunks; batch, micro-batch; seconds, full and selective
    "22B": (48, 6144, 64, 1, 1, 4, 4, 1.42, 1.10),
    "175B": (96, 12288, 96, 8, 3, 64, 1, 18.13, 13.75),
    "530B": (105, 20480, 128, 35, 3, 280, 1, 49.05, 37.83),
    "1T": (128, 25600, 160, 64, 1, 512, 1, 94.42, 71.49),
}
# Grattafiori et al. 2024, table 4.
META = {  # tokens in a sequence; context, replicas; batch; TFLOP/s a GPU
    "8K GPUs": (8192, 1, 64, 2048, 430),
    "16K GPUs": (8192, 1, 128, 2048, 400),
    "long sequences": (131072, 16, 8, 128, 380),
}


def _megatron(name: str) -> Run:
    blocks, width, heads, tensor, stages, chunks, gpus, batch_size, microbatch, tflops = MEGATRON[name]
    model, replicas = Transformer(blocks, width, heads), gpus // (tensor * stages)
    strategy = Strategy(tensor, 1, stages, replicas, chunks, microbatch, 0, "full", False, overlap=False)
    counted = model.flops + blocks * model.block_flops  # this paper counts the recomputed forward too
    seconds = batch_size * model.context * counted / (gpus * tflops * 1e12)
    return Run(f"Megatron {name}", model, batch_size, strategy, _A100, seconds)


def _korthikanti(name: str, recompute: str) -> Run:
    blocks, width, heads, stages, chunks, batch_size, microbatch, full, selective = KORTHIKANTI[name]
    strategy = Strategy(8, 1, stages, 1, chunks, microbatch, 0, recompute, recompute == "selective")
    seconds = full if recompute == "full" else selective
    model = Transformer(blocks, width, heads)
    return Run(f"Korthikanti {name}, {recompute}", model, batch_size, strategy, _A100, seconds)


def _meta(name: str) -> Run:
    tokens, context, replicas, batch_size, tflops = META[name]
    model = replace(LLAMA_3, context=tokens)
    strategy = Strategy(8, context, 16, replicas, chunks=8, zero=2)  # a chunk is one block, or one end
    seconds = batch_size * tokens * model.flops / (strategy.gpus * tflops * 1e12)
    return Run(f"Llama 3, {name}", model, batch_size, strategy, _H100, seconds)


def smallest(runs: Sequence[Run]) -> list[Run]:
    """The runs on the fewest GPUs, which are the only ones fitted. That is 8 A100s, but 8,192 H100s."""
    return [run for run in runs if run.strategy.gpus == min(other.strategy.gpus for other in runs)]


def fit(runs: Sequence[Run]) -> Cluster:
    """The runs' cluster, at the efficiency that makes their predicted times right on average."""
    cluster = runs[0].cluster
    too_fast = geometric_mean(1 + run.error for run in runs)
    return replace(cluster, efficiency=cluster.efficiency / too_fast)


_ON_A100 = [
    *map(_megatron, MEGATRON),
    *(_korthikanti(name, recompute) for name in KORTHIKANTI for recompute in ("full", "selective")),
]
_ON_H100 = list(map(_meta, META))
A100, H100 = fit(smallest(_ON_A100)), fit(smallest(_ON_H100))
FITTED = [run.name for run in smallest(_ON_A100) + smallest(_ON_H100)]
RUNS = {
    run.name: replace(run, cluster=cluster)
    for runs, cluster in [(_ON_A100, A100), (_ON_H100, H100)]
    for run in runs
}
