import os
import signal

import pytest
import torch


def pytest_configure():
    """A job in the background inherits an ignored SIGINT, and the tests of interrupts need Python's handler."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` must work where only torch, matplotlib and pytest are installed."""
    if config.option.markexpr == "gpu" and collection_path.is_file() and collection_path.parent.name != "gpu":
        return True
    return None


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """The course would take any GPU. A test that is not marked expects the CPU's numbers."""
    os.environ["MINI_LIB_DEVICE"] = "" if item.get_closest_marker("gpu") else "cpu"


@pytest.fixture(autouse=True)
def repeatable():
    """One thread and one seed, so that results can be compared bit for bit."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
