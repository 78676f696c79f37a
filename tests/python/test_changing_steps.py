"""Steps whose ops and sizes differ from one to the next."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from harness import assert_same, assert_within, execute, same_as_plain
from nets import ROWS, WIDTH, Apply, Block, batch, language_loss, llama, loss_of, net, train


@same_as_plain
def test_lengths_that_change_and_one_longer_than_any_before(run):
    model = run.limit(llama())
    lengths = [48, 41, 56, 44, 53, 80, 47, 72]
    remaining = iter(lengths)
    train(run, model, lambda: language_loss(model, next(remaining)), steps=len(lengths))


@same_as_plain
def test_a_first_batch_that_fits_then_ones_that_do_not(run):
    model = run.limit(net())
    rows = iter([8, 8, 8, ROWS, ROWS, 8, ROWS])
    train(run, model, lambda: loss_of(model(batch(next(rows)))), steps=7)


def test_new_lengths_are_not_each_measured():
    measured = []

    def scenario(run):
        model = run.limit(net())
        if run.limited:
            model[0].register_forward_hook(lambda *_: measured.append(run.tide._measuring))
        rows = random.sample(range(ROWS * 3 // 4, ROWS), 32)  # No two are the same.
        train(run, model, lambda: loss_of(model(batch(rows.pop()))), steps=len(rows))

    plain = execute(scenario)
    limited = execute(scenario, plain.half)
    assert_same(plain, limited)
    assert_within(plain.half, limited)
    # Early steps keep setting records for length. Once the range is known, measuring must be rare.
    assert measured[0]
    assert sum(measured[16:]) <= 1, measured


class DroppedBlock(Block):
    def forward(self, x):
        return x if random.random() < 0.3 else super().forward(x)


@same_as_plain
def test_layer_drop(run):
    train(run, run.limit(net(DroppedBlock, depth=14)), steps=8)


class Experts(nn.Module):
    """Sends each row to one expert. A random bias changes the loads, and leaves some with none."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 4)
        self.experts = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x):
        scores = self.router(x) + 2 * torch.randn(4, device=x.device)
        weights, choices = scores.softmax(-1).max(-1)
        output = x.clone()
        for index, expert in enumerate(self.experts):
            (rows,) = torch.where(choices == index)
            if len(rows) > 1:
                output.index_add_(0, rows, expert(x[rows]) * weights[rows, None], alpha=0.1)
        return output


@same_as_plain
def test_mixture_of_experts(run):
    model = run.limit(net(Experts, depth=8))
    train(run, model, lambda: loss_of(model(batch(2 * ROWS))), steps=6)


@same_as_plain
def test_layers_unfrozen_in_the_middle_of_a_run(run):
    model = run.limit(net())
    model[:7].requires_grad_(False)
    train(run, model, steps=3)
    model.requires_grad_(True)
    train(run, model, steps=3)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.zeros(len(x), 5 * WIDTH, dtype=torch.float64, device=x.device),
        lambda x: x.repeat(1, 10),
        lambda x: functional.interpolate(x[None], scale_factor=10)[0],
    ],
    ids=["zeros", "repeat", "interpolate"],
)
@same_as_plain(modes=["half"])
def test_room_is_made_for_a_large_tensor_of_a_kind_not_seen_before(run, make):
    model = net()
    model.insert(8, Apply(lambda x: x + make(x.detach())[:, :WIDTH].float()))
    train(run, run.limit(model))
