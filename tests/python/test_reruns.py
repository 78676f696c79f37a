"""A rerun is forward's own call, and takes nothing that the rest of the process shares."""

import contextlib
import os
import threading

import pytest
import torch
from torch import nn

from device import DEVICE, ON_GPU, SCALE
from harness import assert_same, assert_within, execute, same_as_plain
from nets import ROWS, WIDTH, Apply, batch, loss_of, net, net_around, simple, train


@contextlib.contextmanager
def switched(get, set_to, value):
    before = get()
    set_to(value)
    try:
        yield
    finally:
        set_to(before)


SETTINGS = {
    "dtype": lambda: switched(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "onednn": lambda: torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
    "threads": lambda: switched(torch.get_num_threads, torch.set_num_threads, 2),
    "precision": lambda: switched(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
    ),
}


@pytest.mark.parametrize("setting", SETTINGS)
@same_as_plain(modes=["half", "tiny_no_host"])
def test_a_setting_that_ends_with_forward(run, setting):
    def middle(x):
        wave = (torch.arange(x.numel(), device=DEVICE) / 3).cos().float().view_as(x)
        return nn.functional.gelu(x * wave).sin() * (x.detach().sum() / x.numel()).exp()

    model = run.limit(net_around(middle))

    def forward():
        x = batch()
        with SETTINGS[setting]():
            return loss_of(model(x))

    train(run, model, forward)


def test_reruns_leave_the_precision_settings_inherited():
    execute(simple, "1KiB", host_limit=0)
    with switched(
        lambda: torch.backends.fp32_precision,
        lambda value: setattr(torch.backends, "fp32_precision", value),
        "tf32",
    ):
        assert torch.backends.mkldnn.conv.fp32_precision == "tf32"


@pytest.mark.parametrize("deterministic", [False, True])
def test_an_op_that_adds_with_atomics_is_rerun_only_in_deterministic_mode(deterministic):
    def scenario(run):
        places = torch.randint(2 * WIDTH, (2 * WIDTH,), device=DEVICE)
        model = run.limit(net_around(lambda x: x.index_add(1, places, x).sin()))
        get, set_to = torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms
        with switched(get, set_to, deterministic):
            train(run, model, steps=2)
        graph = run.saved_profile()
        sums = [op["outputs"][0] for op in graph["ops"] if op["name"] == "aten::index_add"]
        assert {graph["values"][each]["recomputable"] for each in sums[:10]} == {deterministic}

    execute(scenario, "1TiB")


def test_a_grouped_matmul_is_rerun_outside_deterministic_mode():
    def scenario(run):
        shape, dtype = (4, 64, 64), torch.bfloat16
        experts = [torch.randn(shape, device=DEVICE, dtype=dtype) / 8 for _ in range(24)]
        model = run.limit(nn.ParameterList(experts))
        rows = 2048 * SCALE
        ends = torch.tensor([rows // 8, rows // 8, rows // 2, rows], device=DEVICE).int()

        def forward():
            x = torch.randn(rows, 64, device=DEVICE, dtype=dtype)
            for weight in model:
                x = nn.functional.grouped_mm(x, weight, offs=ends)
            return x.square().mean()

        train(run, model, forward)

    get, set_to = torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms
    with switched(get, set_to, False):
        plain = execute(scenario)
        budget = plain.peak * 3 // 4
        limited = execute(scenario, budget, host_limit=0)
    assert_same(plain, limited)
    assert_within(budget, limited)


@pytest.mark.skipif(not ON_GPU, reason="only cuDNN searches")
def test_with_cudnn_benchmark_backward_sees_what_each_convolution_gave():
    def scenario(run):
        shapes = [(channels, size) for channels in (32, 64) for size in (3, 5, 7)]
        convs = [nn.Conv2d(c, c, size, padding="same", device=DEVICE) for c, size in shapes]
        inputs = [torch.randn(8, c, 56, 56, device=DEVICE) for c, _ in shapes]
        gains = run.limit(nn.ParameterList(map(torch.ones_like, inputs)))
        for _ in range(4):
            gains.zero_grad()
            seen, loss = [], 0
            for conv, x, gain in zip(convs, inputs, gains, strict=True):
                output = conv.requires_grad_(False)(x)
                seen.append(output.cpu())
                loss = loss + (output * gain).sum()
            loss.backward()
            assert all(torch.equal(g.grad.cpu(), y) for g, y in zip(gains, seen, strict=True))

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        execute(scenario, "1KiB", host_limit=0)


@pytest.mark.skipif(ON_GPU, reason="no convolution is rerun there once any has been benchmarked")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_traced_convolution_is_rerun():
    def scenario(run):
        x = torch.randn(16, 4, 32, 32)
        layers = (nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Tanh()) for _ in range(12))
        model = run.limit(torch.jit.trace(nn.Sequential(*layers), x))
        with torch.jit.optimized_execution(False):
            train(run, model, lambda: loss_of(model(x)))

    plain = execute(scenario)
    budget = plain.peak * 3 // 4
    limited = execute(scenario, budget, host_limit=0)
    assert_same(plain, limited)
    assert_within(budget, limited)


@same_as_plain(modes=["half", "tiny_no_host"])
def test_a_thread_that_draws_during_backward_gets_its_own_numbers(run):
    model = run.limit(net())
    for step in range(4):
        torch.manual_seed(step)
        loss, done, drawn = loss_of(model(batch())), threading.Event(), []

        def draw(done=done, drawn=drawn):
            while not done.is_set() or len(drawn) < 50:
                drawn.append(torch.rand((), device=DEVICE).item())

        thread = threading.Thread(target=draw)
        thread.start()
        loss.backward()
        done.set()
        thread.join()
        torch.manual_seed(step)  # How many it drew is a matter of chance.
        run.end_step(model, drawn=drawn[:50])


@same_as_plain(spills=ON_GPU)  # cuDNN's workspace is larger than the budget.
def test_recurrent_layers_with_dropout_between_reruns(run):
    model = net(depth=6)
    model[2].rnn = nn.LSTM(2 * WIDTH, 2 * WIDTH, 2, dropout=0.3, device=DEVICE)
    rnn = model[2].rnn
    model[2].middle = Apply(lambda x: rnn(x.view(ROWS // 128, -1, 2 * WIDTH))[0].reshape_as(x))
    train(run, run.limit(model))


@pytest.mark.skipif(ON_GPU, reason="a forked child cannot use CUDA")
def test_a_forked_child_that_trains_leaves_its_parent_alone():
    def scenario(run):
        model = run.limit(net())
        train(run, model, steps=2)
        loss = loss_of(model(batch()))  # What this saves is in the swap file as the child starts.
        if (child := os.fork()) == 0:
            try:
                loss.backward()
                train(run, model, steps=2)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        loss.backward()
        run.end_step(model)

    assert_same(execute(scenario), execute(scenario, "1KiB"))
