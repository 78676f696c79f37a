"""Other threads use the device while one trains under a limit."""

import _thread
import io
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch
from torch import nn

import lowtide
from device import DEVICE, ON_GPU
from harness import fingerprint
from nets import loss_of


def others_bytes(*tensors):
    """What a GPU has besides those, such as each thread's workspaces."""
    torch.ones((), device=DEVICE)  # A budget is for the GPU only once that is in use.
    return torch.cuda.memory_allocated() - sum(each.nbytes for each in tensors) if ON_GPU else 0


def test_threads_that_allocate_at_once_do_not_take_the_same_room():
    def allocate(_):
        torch.empty(120 * 2**20, dtype=torch.uint8, device=DEVICE)

    others = others_bytes()
    budget = lowtide.Budget(others + 200 * 2**20)
    with budget, ThreadPoolExecutor(4) as threads:
        list(threads.map(allocate, range(20_000)))
    assert 120 * 2**20 <= budget.peak_bytes - others <= 200 * 2**20


def squared(weight):
    return weight @ weight


class SlowFile(io.BytesIO):
    def write(self, data):
        time.sleep(0.03 if len(data) > 2**20 else 0)
        return super().write(data)


def saved_and_loaded(weight):
    torch.save(weight, file := SlowFile())
    return torch.load(io.BytesIO(file.getvalue()))


def listed(weight):
    return torch.tensor(weight[::2].tolist())


def on_a_bare_thread(work):
    """Like one that C++ starts: `threading` and its hooks know nothing of it."""
    future = Future()

    def run():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    _thread.start_new_thread(run, ())
    return future


@pytest.mark.filterwarnings("ignore::lowtide.BudgetWarning")
@pytest.mark.parametrize("read", [squared, saved_and_loaded, listed])
def test_a_thread_older_than_the_limit_reads_weights_that_are_being_paged(read):
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(6))).to(DEVICE)
    weights = [*model.requires_grad_(False).parameters()]
    expected = [fingerprint(read(weight)) for weight in weights]
    x = torch.ones(1, 1024, device=DEVICE, requires_grad=True)
    ready, limited, done = threading.Event(), threading.Event(), threading.Event()

    def watch():
        read(weights[0])
        ready.set()
        limited.wait()
        while not done.is_set():
            assert [fingerprint(read(weight)) for weight in weights] == expected

    watched = on_a_bare_thread(watch)
    loss_of(model(x)).backward()
    assert ready.wait(60)
    tide = lowtide.limit(model, others_bytes(*weights) + 14 * 2**20)
    try:
        limited.set()
        for _ in range(100):
            loss_of(model(x)).backward()
        assert tide._last_step.fetched_bytes > 0
    finally:
        done.set()
        watched.exception()
        tide.remove()
    watched.result()


inside, may_leave = threading.Event(), threading.Event()


@torch.library.custom_op("lowtide_tests::address_holds", mutates_args=())
def address_holds(x: torch.Tensor) -> bool:
    before = x.data_ptr()
    inside.set()
    may_leave.wait()
    return x.data_ptr() == before


@pytest.mark.filterwarnings("ignore::lowtide.BudgetWarning")
def test_a_tensor_that_the_limit_has_yet_to_meet_stays_put_under_another_threads_op():
    shared = torch.ones(2**20, device=DEVICE)
    with lowtide.Budget(others_bytes(shared) + 10 * 2**20):
        held = on_a_bare_thread(lambda: address_holds(shared))
        assert inside.wait(60)
        try:
            others = [shared.sum() + torch.ones_like(shared) for _ in range(4)]
        finally:
            may_leave.set()
        assert held.result()
    assert all(other.min() == 2**20 + 1 for other in others)


def test_with_no_limit_a_thread_runs_what_python_dispatches():
    program = """
import concurrent.futures, lowtide, torch
x = torch.ones(2)
with concurrent.futures.ThreadPoolExecutor() as threads:
    chosen = threads.submit(torch.cond, x.sum() > 0, lambda v: v + 1, lambda v: v - 1, (x,))
assert chosen.result().tolist() == [2, 2]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
