"""Take the course's measurements on a GPU, and write them to one file of figures.

Each is written as soon as it is known, so a run that is stopped keeps what it has. The exit status is 1 if a
measurement fails or misses its target.
"""

import argparse
import gc
import platform
import sys
import traceback
from pathlib import Path

import torch

from benchmarks.gpu_record import GpuRecord
from benchmarks.harness import Row
from mini_lib.course.device import device_name, pick_device
from mini_lib.course.measurements import MEASUREMENTS, Measurement, TransformerSize, pipeline_overhead

GIB = 2**30
AT_MOST = {'4 stages under "1f1b", over the plain step': 1.1}


def fill_the_gpu(device: torch.device) -> Measurement:
    """`pipeline_overhead` on a transformer that takes about three quarters of the GPU's memory."""
    memory = torch.cuda.get_device_properties(device).total_memory / GIB
    # Under mixed precision, a block's weights, optimizer state and activations take about 2 GiB at this size.
    blocks_per_stage = max(1, int(0.8 * memory / 2 / 4))
    size = TransformerSize(4 * blocks_per_stage, width=2048, context=1024, batch_size=16)
    torch.cuda.reset_peak_memory_stats(device)
    measurement = pipeline_overhead(device, size)
    measurement.figures["Peak memory (GiB)"] = [torch.cuda.max_memory_allocated(device) / GIB]
    measurement.figures["The card's memory (GiB)"] = [memory]
    return measurement


def rounded(measurement: Measurement) -> Measurement:
    """Four digits are more than a timing holds, and keep the file small."""
    figures = {
        label: figure if isinstance(figure, str) else [float(f"{value:.4g}") for value in figure]
        for label, figure in measurement.figures.items()
    }
    return measurement._replace(figures=figures)


def report(name: str, measurement: Measurement, on_gpu: bool) -> bool:
    """Print a measurement as lines of the benchmarks' table, and return whether it meets its targets."""
    print(f"| **{name}**: {measurement.setup} | | | |")
    met = True
    for label, figure in measurement.figures.items():
        if isinstance(figure, str):
            print(f"| {label} | {figure} | | |")
        else:
            row = Row(label, figure, unit="", at_most=AT_MOST.get(label) if on_gpu else None)
            print(row)
            met &= row.met
    return met


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("file", type=Path, help="where the figures go, as JSON")
    parser.add_argument("--commit", default="unknown", help="the commit of this source")
    arguments = parser.parse_args()
    device = pick_device()
    versions = {"Python": platform.python_version(), "torch": str(torch.__version__)}
    measurements = dict(MEASUREMENTS)
    on_gpu = device.type == "cuda"
    if on_gpu:
        versions |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
        measurements["pipeline"] = fill_the_gpu
    record = GpuRecord(device_name(device), versions, arguments.commit, {})

    print("| Figure | Median | Range | Target |\n|---|---|---|---|")
    passed = True
    for name, measure in measurements.items():
        gc.collect()  # the last measurement's model may still be held in a cycle
        try:
            record.measurements[name] = rounded(measure(device))
        except Exception as error:
            traceback.print_exc()
            print(f"FAILED {name}: {error!r}")
            passed = False
            continue
        passed &= report(name, record.measurements[name], on_gpu)
        if on_gpu:  # a rehearsal on the CPU must leave nothing that could pass for a GPU's
            record.write(arguments.file)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
