"""Changes that no op announces, made at any step, and tensors that backward must get back whole."""

import numpy as np
import pytest
import torch
from torch import nn

from device import DEVICE, ON_GPU
from harness import assert_same, execute, same_as_plain
from nets import WIDTH, Apply, Block, batch, loss_of, net, net_around, train
from raw import write_raw

LATE = 3  # By this step, Lowtide has stopped measuring.


def by_numpy(target, source):
    np.copyto(target.detach().numpy(), source.numpy())


def by_dlpack(target, source):
    torch.from_dlpack(target.detach()).copy_(source)


WRITES = [write_raw, by_dlpack, *([] if ON_GPU else [by_numpy])]


@pytest.mark.parametrize("read_first", [False, True])
@pytest.mark.parametrize("write", WRITES)
@same_as_plain
def test_a_write_that_begins_in_a_late_step(run, write, read_first):
    def clip(x):
        scaled = x * 2
        early = (scaled + 1).cos() if read_first else 0
        if run.steps >= LATE:
            write(scaled, scaled.detach().clamp(-1, 1))
        return scaled.sin() + early

    train(run, run.limit(net_around(clip)), steps=LATE + 2)


@pytest.mark.parametrize("write", WRITES)
@same_as_plain
def test_a_loader_refills_an_input_before_backward(run, write):
    side = batch().repeat(1, 2)
    model = run.limit(net_around(lambda x: (x + side).sin()))

    def forward():
        loss = loss_of(model(batch()))
        if run.steps >= LATE:
            write(side, torch.full_like(side, run.steps))
        return loss

    train(run, model, forward, steps=LATE + 2)


@same_as_plain
def test_a_custom_function_under_a_budget_writes_to_an_older_tensor(run):
    offset = batch().repeat(1, 2)

    class Shift(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            write_raw(offset, offset + 0.125)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    model, budget = net_around(lambda x: Shift.apply((x + offset).sin())), run.budget()
    for _ in range(LATE + 1):
        with budget:
            loss_of(model(batch())).backward()
        run.end_step(model)


@same_as_plain
def test_other_data_for_a_saved_activation_and_for_a_buffer(run):
    class Rounding(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("gain", torch.ones(2 * WIDTH))

        def forward(self, x):
            scaled = x * self.gain
            result = scaled.sin()
            scaled.data = scaled.data.round()
            self.gain.data = self.gain.data * 0.75
            return result

    train(run, run.limit(net(lambda: Block(Rounding()), depth=16)))


class Gain(torch.autograd.Function):
    """Its weight's gradient goes through the tensor that it saved, as in fused accumulation."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        weight.grad = (gradient * x).sum(0)
        weight.total += weight.grad
        return gradient * weight, None


@same_as_plain
def test_a_custom_function_gets_back_the_very_weight_that_it_saved(run):
    model = net_around(lambda x: Gain.apply(x, weight))
    model[0].gain = weight = nn.Parameter(torch.ones(2 * WIDTH, device=DEVICE))
    weight.total = torch.zeros_like(weight)
    train(run, run.limit(model))
    run.record(total=weight.total)


@same_as_plain
def test_hooks_on_single_saved_tensors(run):
    def lossy(x):
        result = x.cos()
        result.grad_fn._raw_saved_self.register_hooks(torch.Tensor.bfloat16, torch.Tensor.float)
        return result

    model = net()
    model[3].middle = model[8].middle = Apply(lossy)
    train(run, run.limit(model))


def test_thousands_of_slices_of_one_input():
    def scenario(run):
        cell, state = run.limit(nn.RNNCell(WIDTH, WIDTH, device=DEVICE)), None
        for x in torch.randn(2150, 64, WIDTH, device=DEVICE):
            state = cell(x, state)
        state.sum().backward()
        run.end_step(cell)

    assert_same(execute(scenario), execute(scenario, "50%"))
