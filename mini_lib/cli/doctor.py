"""Report versions, devices and native dtypes, and check the library against plain PyTorch."""

import argparse
import platform
from collections.abc import Callable
from importlib import metadata

import torch
import torch.distributed as dist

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
    devices = [torch.device("cpu"), *gpus]
    _print_versions()

    print("Devices")
    failures = sum(_report(str(device), _describe, device) for device in devices)
    if not gpus:
        _line("cuda", "no GPU found" if torch.backends.cuda.is_built() else "this build of torch has no CUDA")

    checked = devices if arguments.check_cpu else gpus
    for device in checked:
        print(f"Self-check on {device}, against plain PyTorch in float64 on the CPU", flush=True)
        failures += sum(_report(name, check, device, "ok: ") for name, check in CHECKS.items())
    if failures:
        print(f"{failures} failed. Paste this whole report into your bug report.")
        return 1
    print("All checks passed." if checked else "No GPU to check. --check-cpu runs the checks on the CPU.")
    return 0


def _report(
    name: str, examine: Callable[[torch.device], str], device: torch.device, prefix: str = ""
) -> bool:
    """Print what `examine(device)` returns, or the error that it raises. Returns whether it failed."""
    try:
        _line(name, prefix + examine(device))
    except Exception as error:  # a broken driver is just what this report is for
        _line(name, f"FAILED: {type(error).__name__}: {' '.join(str(error).split())}")
        return True
    return False


def _print_versions() -> None:
    print("Versions")
    _line("system", platform.platform())
    _line("python", platform.python_version())
    toolkits = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    built_with = [f"{name} {version}" for name, version in toolkits.items() if version]
    _line("torch", ", ".join([torch.__version__, *built_with]))
    backends = filter(dist.is_backend_available, ("gloo", "nccl", "mpi")) if dist.is_available() else ()
    _line("distributed", ", ".join(backends) or "not built")
    for package in PACKAGES:
        try:
            _line(package, metadata.version(package))
        except metadata.PackageNotFoundError:
            _line(package, "not installed")


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        facts = f"{gpu.name}, {gpu.total_memory / 2**30:.1f} GiB, compute capability {gpu.major}.{gpu.minor}"
    else:
        name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        facts = f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} thread(s)"
    native = ", ".join(str(dtype).removeprefix("torch.") for dtype in native_half_dtypes(device))
    return f"{facts}; native half precision: {native or 'none'}"


def _line(name: str, value: str) -> None:
    print(f"  {name:<14}{value}", flush=True)
