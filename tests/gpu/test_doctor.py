import pytest
import torch

from mini_lib.cli.self_check import CHECKS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", CHECKS)
def test_the_gpu_passes_the_check(name):
    CHECKS[name](torch.device("cuda", 0))  # raises `Mismatch` otherwise
