"""All the runs of Qi et al. 2024 (tables 3, 4 and 9), for the table of errors in docs/clusters.md."""

from mini_lib.chapters.real_clusters.zero_bubble_runs import PROFILED_RUN, ProfiledRun
from mini_lib.course.transformer import Transformer

MODELS = {  # the model, its GPUs, and the micro-batch size
    "1.5B": (Transformer(22, 2304, 24, context=1024), 8, 6),
    "6.2B": (Transformer(30, 4096, 32, context=1024), 8, 3),
    "14.6B": (Transformer(46, 5120, 40, context=1024), 16, 1),
    "28.3B": (Transformer(62, 6144, 48, context=1024), 32, 1),
}


def _run(
    name: str,
    microbatches: int,
    times: tuple[float, float, float, float],
    measured: tuple[float, float, float],
) -> ProfiledRun:
    model, gpus, microbatch_size = MODELS[name]
    return ProfiledRun(name, model.blocks, gpus, microbatch_size, microbatches, *times, measured)


PROFILED_RUNS = [
    _run("1.5B", 24, (18.522, 18.086, 9.337, 0.601), (11.8, 13.1, 12.9)),
    _run("1.5B", 32, (18.513, 18.086, 9.331, 0.626), (12.5, 13.4, 13.4)),
    _run("1.5B", 64, (18.546, 18.097, 9.321, 0.762), (13.6, 13.9, 14.2)),
    _run("6.2B", 24, (29.718, 29.444, 19.927, 0.527), (3.50, 4.01, 3.88)),
    _run("6.2B", 32, (29.802, 29.428, 19.530, 0.577), (3.70, 4.08, 4.00)),
    _run("6.2B", 64, (29.935, 29.621, 19.388, 0.535), (4.03, 4.19, 4.20)),
    PROFILED_RUN,
    _run("14.6B", 64, (11.307, 11.254, 8.101, 0.379), (1.49, 1.59, 1.67)),
    _run("14.6B", 128, (11.325, 11.308, 8.109, 0.378), (1.64, 1.66, 1.76)),
    _run("28.3B", 96, (10.419, 10.207, 7.715, 0.408), (0.76, 0.82, 0.87)),
    _run("28.3B", 128, (10.408, 10.204, 7.703, 0.408), (0.80, 0.85, 0.90)),
    _run("28.3B", 256, (10.402, 10.248, 7.698, 0.460), (0.88, 0.90, 0.96)),
]
