"""Steps that fail, and swap space that runs out."""

import contextlib
import functools
import gc
import itertools
import random
import resource
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import lowtide
from device import DEVICE, ON_GPU
from harness import assert_same, assert_within, execute, same_as_plain
from nets import WIDTH, adamw, batch, loss_of, net, net_around, simple, train


def raise_error(*_):
    raise ZeroDivisionError


def press_ctrl_c(*_):
    signal.raise_signal(signal.SIGINT)


def raise_interrupt(*_):
    """Ctrl-C for backward, which on a GPU runs on a thread that signals do not interrupt."""
    raise KeyboardInterrupt


def fail_an_op(_, __, output):
    output @ output


FAILURES = {
    "error_in_forward": ("register_forward_hook", raise_error, ZeroDivisionError),
    "error_in_an_op": ("register_forward_hook", fail_an_op, RuntimeError),
    "ctrl_c_in_forward": ("register_forward_hook", press_ctrl_c, KeyboardInterrupt),
    "error_in_backward": ("register_full_backward_hook", raise_error, ZeroDivisionError),
    "ctrl_c_in_backward": ("register_full_backward_hook", raise_interrupt, KeyboardInterrupt),
}


@pytest.fixture
def ctrl_c():
    """A process started in the background inherits SIGINT as ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.parametrize("interface", ["limit", "budget"])
@pytest.mark.parametrize("failure", FAILURES)
@same_as_plain(modes=["half", "tiny_no_host"])
def test_the_step_after_a_failure_works_and_nothing_leaks(run, failure, interface):
    register, hook, error = FAILURES[failure]
    model = net()
    optimizer = adamw(model)
    budget = run.budget() if interface == "budget" else contextlib.nullcontext(run.limit(model))

    def step():
        optimizer.zero_grad()
        with budget:
            loss_of(model(batch())).backward()
        optimizer.step()

    # Once while measuring, and once while following a plan.
    for fails in (True, False, False, False, True, False):
        if fails:
            with getattr(model[7], register)(hook), pytest.raises(error):
                step()
            # Autograd's engine keeps a failed pass's remaining work until it runs another there.
            torch.ones((), device=DEVICE, requires_grad=True).sin().backward()
            time.sleep(0.2 if ON_GPU else 0)  # A GPU's thread lets go of it in its own time.
            gc.collect()
        else:
            step()
        run.end_step(model)
    # Hooks left in place would make this raise.
    run.record(slope=torch.func.grad(torch.sin)(torch.ones(())))


@pytest.mark.parametrize("interface", ["limit", "budget"])
def test_ctrl_c_at_any_line_of_lowtides_leaves_it_ready(interface):
    package = str(Path(lowtide.__file__).parent)

    def scenario(run, line=None):
        model = net(depth=4)
        optimizer = adamw(model)
        budget = run.budget() if interface == "budget" else contextlib.nullcontext(run.limit(model))

        def step():
            optimizer.zero_grad()
            with budget:
                loss_of(model(batch())).backward()
                optimizer.step()

        def trace(frame, event, _):
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename.startswith(package) else None

        start = {name: each.clone() for name, each in model.state_dict().items()}
        lines = itertools.count()
        sys.settrace(trace)
        with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
            stack.callback(sys.settrace, None)
            step(), step()
        scenario.lines = next(lines)
        model.load_state_dict(start)
        optimizer.state.clear()
        torch.manual_seed(1)
        for _ in range(3):
            step()
            run.end_step(model)

    plain = execute(scenario)
    execute(scenario, plain.half)
    for line in random.Random(0).sample(range(scenario.lines), 12):
        limited = execute(functools.partial(scenario, line=line), plain.half)
        assert_same(plain, limited)
        assert_within(plain.half, limited)


@pytest.mark.parametrize("modified", ["activation", "view", "input", "weight"])
@same_as_plain
def test_modifying_a_saved_tensor_raises_pytorchs_error(run, modified):
    spoil = False

    def activation(x):
        y = x.sigmoid()
        if spoil and modified in ("activation", "view"):
            (y if modified == "activation" else y.detach()[1:]).add_(1)
        return y

    model = run.limit(net_around(activation))

    def spoiled_step():
        x = batch()
        loss = loss_of(model(x))
        if modified in ("input", "weight"):
            (x if modified == "input" else model[4].up.weight).detach().add_(1)
        loss.backward()

    for _ in range(2):
        spoil = True
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            spoiled_step()
        spoil = False
        train(run, model, steps=3)


@pytest.fixture(scope="module")
def plain():
    return execute(simple)


@pytest.mark.parametrize("share", [0, 0.1])
def test_recomputation_takes_over_at_the_host_limit(plain, share):
    limited = execute(simple, plain.half, host_limit=int(share * plain.activation_bytes))
    assert_same(plain, limited)
    assert_within(plain.half, limited)
    assert not limited.said(lowtide.BudgetWarning)


@contextlib.contextmanager
def disk_full_at(size):
    """Writes past `size` bytes into any file fail, as on a full disk."""
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


def test_a_budget_that_no_plan_meets_is_kept_if_evicting_on_demand_keeps_it():
    def scenario(run):
        run.limit(None)
        weights = nn.ParameterList(torch.ones(WIDTH, device=DEVICE) for _ in range(64))

        def forward():
            mask = batch() > 0  # No plan can hold what is made before forward and dropped in it.
            total = sum((weight * torch.where(mask, 1.0, -1.0)).mean() for weight in weights)
            del mask
            return loss_of(total)

        train(run, weights, forward)
        scenario.plan = run.tide and run.tide.plan

    plain = execute(scenario)
    limited = execute(scenario, plain.half, host_limit=0)
    assert scenario.plan.peak_bytes > scenario.plan.budget_bytes
    assert_same(plain, limited)
    assert_within(plain.half, limited)


@pytest.mark.parametrize("good_steps", [0, 3])
def test_recomputation_takes_over_when_the_disk_is_full(tmp_path, good_steps):
    def scenario(run):
        model = run.limit(net())
        train(run, model, steps=good_steps)
        with disk_full_at(300_000):
            train(run, model)

    plain = execute(scenario)
    limited = execute(scenario, plain.half, swap_dir=tmp_path)
    assert_same(plain, limited)
    assert_within(plain.half, limited)
    assert not list(tmp_path.iterdir())


def test_a_missing_swap_folder_is_named(tmp_path):
    with pytest.raises((ValueError, OSError, RuntimeError), match="nowhere"):
        execute(simple, "1KiB", swap_dir=tmp_path / "nowhere")
