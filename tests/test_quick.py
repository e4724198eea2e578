"""`make quick` finds for itself the tests that start a process, and runs the others."""

import re
import subprocess
import sys
from pathlib import Path

SUITE = """
import pytest, torch
from mini_lib import Pipeline

@pytest.mark.parametrize("backend", ["local", "shm"])
def test_training(backend):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    with Pipeline(model, 2, torch.nn.MSELoss(), torch.optim.SGD, backend=backend) as pipe:
        pipe.fit([(torch.ones(4, 2), torch.ones(4, 2))])

@pytest.mark.slow
def test_marked():
    pass
"""


def test_quick_skips_processes_and_slow_tests(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "--quick", "-v", tmp_path]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    assert dict(re.findall(r"::(\S+) ([A-Z]+)", printed)) == {
        "test_training[local]": "PASSED",
        "test_training[shm]": "SKIPPED",
        "test_marked": "SKIPPED",
    }
