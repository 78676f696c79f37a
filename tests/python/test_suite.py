"""The suite itself, on machines that are not like CI's."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from device import ON_GPU

HERE = Path(__file__).parent


@pytest.mark.skipif(ON_GPU or not torch.version.cuda, reason="it needs the mock GPU")
def test_the_cpu_is_tested_on_a_machine_that_has_a_gpu():
    names_no_device = "test_splitting.py::test_an_op_whose_input_is_twice_the_budget_runs_by_rows"
    mock = HERE.parents[1] / "scripts" / "mock-gpu"
    subprocess.run([mock, sys.executable, "-m", "pytest", f"{HERE}/{names_no_device}"], check=True)
