"""The device under test, from $LOWTIDE_TEST_DEVICE, and a memory counter that is not Lowtide's."""

import ctypes
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch._C._profiler import RecordScope
from torch.profiler import ProfilerActivity, record_function

DEVICE = os.environ.get("LOWTIDE_TEST_DEVICE", "cpu")
ON_GPU = DEVICE == "cuda"
# Multiplies batch sizes, so that on a GPU activations dwarf workspaces and rounding.
SCALE = 128 if ON_GPU else 1

torch.set_num_threads(1)
if ON_GPU:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)


def python_with_some_gpu():
    """The command for a Python that sees the GPU under test, or else the mock."""
    if not torch.version.cuda:
        pytest.skip("this torch has no CUDA")
    mock = [] if ON_GPU else [Path(__file__).parents[2] / "scripts" / "mock-gpu"]
    return [*mock, sys.executable]


def run_on_some_gpu(script, *arguments, **environment):
    """What a script of this folder prints as JSON."""
    command = [*python_with_some_gpu(), Path(__file__).parent / script, *arguments]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


@dataclass
class Lap:
    """Bytes allocated between two calls of a counter's `lap`, beyond those at its start."""

    peak: int
    end: int


class CpuCounter:
    """Reads the running total that torch's profiler keeps. `laps` is filled in on exit."""

    start_bytes = 0

    def __enter__(self):
        # Without this flag, the total misses what other threads free, such as gloo's.
        c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
        ctypes.c_bool.in_dll(c10, "FLAGS_caffe2_report_cpu_memory_usage").value = True
        # Started by hand, to leave the ops out: recording them doubles the time of these tests.
        config = torch.autograd.profiler.profile(profile_memory=True).config()
        torch.autograd._prepare_profiler(config, {ProfilerActivity.CPU})
        torch.autograd._enable_profiler(config, {ProfilerActivity.CPU}, {RecordScope.USER_SCOPE})
        self.lap()
        return self

    def lap(self):
        with record_function("[lap]"):
            torch.UntypedStorage(1)  # Freed at once, which reports the total.

    def __exit__(self, *error):
        totals, laps = [], []

        def visit(events):
            for event in events:
                if event.name == "[memory]":
                    totals.append(event.extra_fields.total_allocated)
                elif event.name == "[lap]":
                    end = event.children[-1].extra_fields.total_allocated
                    laps.append(Lap(max([*totals, end]), end))
                    totals[:] = [end]
                else:
                    visit(event.children)

        visit(torch.autograd._disable_profiler().experimental_event_tree())
        start = laps[0].end
        self.laps = [Lap(lap.peak - start, lap.end - start) for lap in laps[1:]]


class GpuCounter:
    """Reads the counters of PyTorch's caching allocator."""

    def __enter__(self):
        _allocate_workspaces()
        self.laps = []
        self.start_bytes = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return self

    def lap(self):
        peak, end = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
        self.laps.append(Lap(peak - self.start_bytes, end - self.start_bytes))
        torch.cuda.reset_peak_memory_stats()

    def __exit__(self, *error):
        torch.cuda.synchronize()


def _allocate_workspaces():
    """cuBLAS keeps some for each thread; they should not count against whichever run is first.

    Lightning frees them, so this is done before every run.
    """
    x = torch.ones(64, 64, device=DEVICE, requires_grad=True)

    def multiply(_=None):
        torch.addmm(x[0], x, x) @ x

    multiply()
    x.register_hook(multiply)
    x.sum().backward()


Counter = GpuCounter if ON_GPU else CpuCounter
