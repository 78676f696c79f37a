"""Other threads use the device while one trains under a limit."""

import io
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import lowtide
from device import DEVICE
from harness import fingerprint
from nets import loss_of


def test_threads_that_allocate_at_once_do_not_take_the_same_room():
    def allocate(_):
        torch.empty(120 * 2**20, dtype=torch.uint8, device=DEVICE)

    budget = lowtide.Budget("200MiB")
    with budget, ThreadPoolExecutor(4) as threads:
        list(threads.map(allocate, range(20_000)))
    assert 120 * 2**20 <= budget.peak_bytes <= 200 * 2**20


def squared(weight):
    return weight @ weight


class SlowFile(io.BytesIO):
    def write(self, data):
        time.sleep(0.03 if len(data) > 2**20 else 0)
        return super().write(data)


def saved_and_loaded(weight):
    torch.save(weight, file := SlowFile())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.filterwarnings("ignore::lowtide.BudgetWarning")
@pytest.mark.parametrize("read", [squared, saved_and_loaded])
def test_a_thread_older_than_the_limit_reads_weights_that_are_being_paged(read):
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(6))).to(DEVICE)
    weights = [*model.requires_grad_(False).parameters()]
    expected = [fingerprint(read(weight)) for weight in weights]
    x = torch.ones(1, 1024, device=DEVICE, requires_grad=True)
    done = threading.Event()

    def watch():
        while not done.is_set():
            assert [fingerprint(read(weight)) for weight in weights] == expected

    with ThreadPoolExecutor(1) as thread:
        thread.submit(torch.ones, 1).result()
        tide = lowtide.limit(model, "14MiB")
        try:
            loss_of(model(x)).backward()
            watched = thread.submit(watch)
            for _ in range(100):
                loss_of(model(x)).backward()
            assert tide._last_step.fetched_bytes > 0
        finally:
            done.set()
            tide.remove()
        watched.result()


def test_with_no_limit_a_thread_runs_what_python_dispatches():
    program = """
import concurrent.futures, lowtide, torch
x = torch.ones(2)
with concurrent.futures.ThreadPoolExecutor() as threads:
    chosen = threads.submit(torch.cond, x.sum() > 0, lambda v: v + 1, lambda v: v - 1, (x,))
assert chosen.result().tolist() == [2, 2]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
