"""A model whose weights dominate, and a way to test it under half of them."""

import functools
import inspect

import torch
from torch import nn

from device import DEVICE, ON_GPU
from harness import assert_same, assert_within, execute
from nets import STEPS, loss_of

SIDE = 1024 if ON_GPU else 64
DEPTH = 40
WEIGHT_BYTES = DEPTH * SIDE * SIDE * 4
BUDGET = WEIGHT_BYTES // 2


def heavy():
    pairs = ((nn.Linear(SIDE, SIDE, bias=False).to(DEVICE), nn.Tanh()) for _ in range(DEPTH))
    model = nn.Sequential(*(layer for pair in pairs for layer in pair))
    for weight in model.parameters():
        nn.init.normal_(weight, std=SIDE**-0.5)
    return model


def narrow_batch():
    return torch.randn(SIDE // 8, SIDE, device=DEVICE)


def train_heavy(run, model, optimizer=None, steps=STEPS):
    optimizer = optimizer or torch.optim.AdamW(w for w in model.parameters() if w.requires_grad)
    for _ in range(steps):
        loss = loss_of(model(narrow_batch()))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.end_step(loss=loss)
    run.record_model(model)
    for index, state in enumerate(optimizer.state.values()):
        run.record(**{f"state {index} {name}": value for name, value in state.items()})


def pages(scenario):
    """Makes a test of a scenario: under BUDGET from its first line on, it has plain results."""

    def test(**arguments):
        def whole(run):
            run.limit(None)
            scenario(run, **arguments)

        plain, limited = execute(whole), execute(whole, BUDGET)
        assert plain.peak > 2 * BUDGET
        assert_same(plain, limited)
        assert_within(BUDGET, limited)

    signature = inspect.signature(scenario)
    functools.update_wrapper(test, scenario)
    test.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])
    return test
