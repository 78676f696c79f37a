"""Copies and kernels stay in order whichever stream falls behind."""

import pytest
import torch

import lowtide
from device import ON_GPU
from harness import assert_same, assert_within, execute
from heavy import WEIGHT_BYTES, heavy, pages, train_heavy
from nets import Apply, net, train

pytestmark = pytest.mark.skipif(not ON_GPU, reason="only a GPU has streams")

DELAY_CYCLES = 5_000_000  # A few milliseconds: longer than a block's kernels or copies.


class Opaque(torch.autograd.Function):
    """What it saves cannot be recomputed."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.sin(), x.cos(), x.tanh(), x.sigmoid())
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * sum(ctx.saved_tensors)


def streams(which):
    if which == "compute":
        return [torch.cuda.current_stream()]
    # Lowtide's two copy streams are neighbours in PyTorch's pool, which hands out 32 in turn.
    pool = [torch.cuda.Stream(priority=priority) for priority in (0, -1) for _ in range(32)]
    pool.sort(key=lambda stream: (stream.priority, stream.stream_id))
    return pool[which == "odd" :: 2]


def hold_up(delayed, modules, weights):
    def delay(*_):
        for stream in delayed:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(DELAY_CYCLES)

    for module in modules:
        module.register_forward_hook(delay)
    for weight in weights:
        weight.register_hook(delay)
    return delay


@pytest.mark.parametrize("late", ["compute", "even", "odd"])
@pages
def test_a_late_stream_changes_no_paged_weight_or_state(run, late):
    model = heavy()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    delayed = streams(late) if run.limited else []
    optimizer.register_step_pre_hook(hold_up(delayed, model[::8], [*model.parameters()][::4]))
    train_heavy(run, model, optimizer, steps=5)


@pytest.mark.parametrize("late", ["compute", "even", "odd"])
def test_a_late_stream_changes_nothing(late):
    def scenario(run):
        model, delayed = net(), streams(late) if run.limited else []
        for block in model[::2]:
            block.middle = Apply(Opaque.apply)

        hold_up(delayed, model, [block.down.weight for block in model])
        train(run, run.limit(model), steps=6)
        if run.limited:
            last_step = run.tide._last_step
            assert last_step.swapped_bytes > 0 and last_step.recomputed_bytes > 0

    plain = execute(scenario)
    # Neither recomputation nor the host limit is enough alone, so the two are mixed.
    limited = execute(scenario, plain.half, host_limit=plain.activation_bytes * 2 // 5)
    assert_same(plain, limited)
    assert_within(plain.half, limited)


def test_a_limit_waits_for_what_another_stream_was_given_before_it():
    before = torch.cuda.memory_allocated()
    model, side = heavy().requires_grad_(False), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for weight in model.parameters():
            weight.fill_(0)  # Loads the kernel, which would wait for the device.
        torch.cuda._sleep(400 * DELAY_CYCLES)
        for weight in model.parameters():
            weight.fill_(1)
    budget = before + WEIGHT_BYTES // 2
    tide = lowtide.limit(model, budget)
    try:
        assert torch.cuda.memory_allocated() <= budget
        torch.cuda.current_stream().wait_stream(side)
        assert all(weight.min() == 1 for weight in model.parameters())
    finally:
        tide.remove()
