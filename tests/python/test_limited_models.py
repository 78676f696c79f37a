"""A limit holds however a model is trained, and leaves it able to do all that it did."""

import gc
import threading
import weakref

import pytest
import torch
from torch import nn

import lowtide
from device import DEVICE, ON_GPU
from harness import same_as_plain
from nets import WIDTH, Apply, batch, loss_of, net, train


def mlp():
    layers = (layer for _ in range(12) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh()))
    return nn.Sequential(*layers).to(DEVICE)


@same_as_plain
def test_only_its_children_are_called(run):
    model = run.limit(nn.ModuleList([net(depth=5), net(depth=5)]))
    train(run, model, lambda: loss_of(model[1].forward(model[0](batch()))))


# On a GPU its fused kernels take addresses, which keeps their operands where they are.
@same_as_plain(spills=ON_GPU)
def test_it_is_scripted(run):
    model = torch.jit.script(mlp())
    for _ in range(3):  # By now the executor has made one node of it.
        loss_of(model(batch())).backward()
    train(run, run.limit(model), steps=6)


@same_as_plain
def test_backward_runs_in_another_thread(run):
    model = run.limit(net())
    for _ in range(4):
        loss = loss_of(model(batch()))
        run.end_step(loss=loss)
        thread = threading.Thread(target=loss.backward)
        thread.start()
        thread.join()
        run.end_step(model)


@same_as_plain
def test_it_has_a_control_flow_op(run):
    model = net()
    model[4].middle = Apply(lambda x: torch.cond(x.mean() > 0, torch.cos, torch.tanh, (x,)))
    train(run, run.limit(model))


@pytest.mark.parametrize("how", ["script", "export"])
@same_as_plain
def test_it_is_captured_after_training(run, how):
    model = run.limit(mlp())
    train(run, model)
    x = batch(4)
    captured = (
        torch.jit.script(model) if how == "script" else torch.export.export(model, (x,)).module()
    )
    run.record(output=captured(x))


def test_it_is_freed_without_the_cycle_collector():
    model = mlp()
    lowtide.limit(model, "1TiB")
    for _ in range(3):
        loss_of(model(batch())).backward()
    weight = weakref.ref(model[0].weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()
