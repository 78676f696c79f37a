"""The suite itself, on machines that are not like CI's."""

import subprocess
from pathlib import Path

import pytest

from device import ON_GPU, python_with_some_gpu

HERE = Path(__file__).parent


@pytest.mark.skipif(ON_GPU, reason="the CPU is not under test")
def test_the_cpu_is_tested_on_a_machine_that_has_a_gpu():
    names_no_device = "test_splitting.py::test_an_op_whose_input_is_twice_the_budget_runs_by_rows"
    subprocess.run(
        [*python_with_some_gpu(), "-m", "pytest", f"{HERE}/{names_no_device}"], check=True
    )
