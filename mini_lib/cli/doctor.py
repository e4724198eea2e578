"""Report versions, devices and native dtypes, and check the library against plain PyTorch."""

import argparse
import platform
from collections.abc import Iterator
from importlib import metadata

import torch

from mini_lib.cli.self_check import CHECKS
from mini_lib.precision import native_half_dtypes

PACKAGES = (
    "mini_lib",
    "numpy",
    "cloudpickle",
    "matplotlib",
    "ipywidgets",
    "ipykernel",
    "jupyterlab",
    "transformers",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check-cpu", action="store_true", help="run the self-check on the CPU as well")


def run(arguments: argparse.Namespace) -> int:
    """Print the report as it is made, so that even a crash leaves most of it. Returns 1 if anything failed."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    failures = 0
    print("Versions")
    for name, version in _versions():
        _row(name, version)

    print("Devices")
    for device in (torch.device("cpu"), *gpus):
        try:
            _row(str(device), _describe(device))
        except Exception as error:  # a broken driver is just what this report is for
            failures += 1
            _row(str(device), _failure(error))
    if not gpus:
        _row("cuda", "no GPU found" if torch.backends.cuda.is_built() else "this build of torch has no CUDA")

    checked = [torch.device("cpu"), *gpus] if arguments.check_cpu else gpus
    for device in checked:
        print(f"Self-check on {device}, against plain PyTorch in float64 on the CPU", flush=True)
        for name, check in CHECKS.items():
            try:
                _row(name, f"ok: {check(device)}")
            except Exception as error:
                failures += 1
                _row(name, _failure(error))
    if failures:
        print(f"{failures} failed. Paste this whole report into your bug report.")
    else:
        print("All checks passed." if checked else "No GPU to check. --check-cpu runs the checks on the CPU.")
    return 1 if failures else 0


def _versions() -> Iterator[tuple[str, str]]:
    yield "system", platform.platform()
    yield "python", platform.python_version()
    toolkits = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    yield "torch", ", ".join([torch.__version__, *(f"{name} {v}" for name, v in toolkits.items() if v)])
    backends = [
        name
        for name in ("gloo", "nccl", "mpi")
        if torch.distributed.is_available() and torch.distributed.is_backend_available(name)
    ]
    yield "distributed", ", ".join(backends) or "not built"
    for package in PACKAGES:
        try:
            yield package, metadata.version(package)
        except metadata.PackageNotFoundError:
            yield package, "not installed"


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        facts = f"{gpu.name}, {gpu.total_memory / 2**30:.1f} GiB, compute capability {gpu.major}.{gpu.minor}"
    else:
        name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        facts = f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} thread(s)"
    native = ", ".join(str(dtype).removeprefix("torch.") for dtype in native_half_dtypes(device))
    return f"{facts}; native half precision: {native or 'none'}"


def _failure(error: Exception) -> str:
    return f"FAILED: {type(error).__name__}: {' '.join(str(error).split())}"


def _row(name: str, value: str) -> None:
    print(f"  {name:<14}{value}", flush=True)
