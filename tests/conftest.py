import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import warm_start

TEMPLATE = pytest.StashKey[warm_start.Template]()


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="skip slow tests, and those that start another Python"
    )
    parser.addoption("--cold", action="store_true", help="start every worker and kernel as a new Python")
    parser.addoption("--rehearse", default="", help='notebooks to run at rehearsal size, as in "00 07"')


def pytest_configure():
    """A job in the background inherits an ignored SIGINT, and the tests of interrupts need Python's handler."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` must work where only torch, matplotlib and pytest are installed."""
    if config.option.markexpr == "gpu" and collection_path.is_file() and collection_path.parent.name != "gpu":
        return True
    return None


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and (config.option.quick or not torch.cuda.is_available()):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("slow") and config.option.quick:
            item.add_marker(pytest.mark.skip(reason="slow"))


def pytest_collection_finish():
    """What has been imported stays, and walking it would add a third of a second to every full collection."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    option = session.config.option
    # xdist's controller has no items, and CUDA does not survive a fork.
    wanted = getattr(session, "items", None) and not (
        option.cold or option.quick or torch.cuda.is_available()
    )
    if not (wanted and warm_start.AVAILABLE):
        return (yield)
    with warm_start.template() as session.stash[TEMPLATE]:
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A hook, since a notebook has no fixtures."""
    with pytest.MonkeyPatch.context() as patch:
        if TEMPLATE in item.session.stash and not item.get_closest_marker("cold"):
            patch.setattr(subprocess, "_fork_exec", item.session.stash[TEMPLATE].fork_exec)
        if item.path.suffix == ".ipynb" and item.path.name.startswith(
            tuple(item.config.option.rehearse.split())
        ):
            patch.setenv("MINI_LIB_REHEARSAL", "1")
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """The course would take any GPU. A test that is not marked expects the CPU's numbers."""
    os.environ["MINI_LIB_DEVICE"] = "" if item.get_closest_marker("gpu") else "cpu"


@pytest.fixture(autouse=True, scope="session")
def no_processes_when_quick(pytestconfig):
    """A test is skipped at the moment that it would start another Python, so there is no marker to forget."""
    start = subprocess.Popen.__init__

    def start_or_skip(self, args, *others, **options):
        if isinstance(args, list | tuple) and Path(args[0]).name.startswith("python"):
            pytest.skip("starts a process")
        start(self, args, *others, **options)

    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.option.quick:
            patch.setattr(subprocess.Popen, "__init__", start_or_skip)
        yield


@pytest.fixture(autouse=True)
def repeatable():
    """One thread and one seed, so that results can be compared bit for bit."""
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_remembered_comparisons():
    """A comparison's runs and its list outlive the widget, and must not outlive a test."""
    yield
    for module, store in [("course", "RUNS"), ("viz", "LAST_STATES")]:
        getattr(sys.modules.get(f"mini_lib.{module}.contest"), store, {}).clear()


@pytest.fixture
def spy(monkeypatch):
    """spy(owner, name) gives a list of the arguments of each later call of that function."""

    def watch(owner, name):
        real, calls = getattr(owner, name), []
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.append((a, k)) or real(*a, **k))
        return calls

    return watch
