"""The user's own checkpoint calls and saved-tensor hooks."""

import functools

import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import lowtide
from device import ON_GPU
from harness import assert_same, execute, same_as_plain
from nets import ROWS, Block, batch, language_loss, llama, loss_of, net, simple, train


class CheckpointedBlock(Block):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


def train_checkpointed(run, reentrant, depth):
    model = run.limit(net(functools.partial(CheckpointedBlock, reentrant), depth))
    train(run, model, lambda: loss_of(model(batch(2 * ROWS).requires_grad_())), steps=3)


@pytest.mark.parametrize("reentrant", [False, True])
@same_as_plain
def test_the_inputs_of_checkpointed_blocks_are_swapped(run, reentrant):
    # So deep that the blocks' inputs, all that checkpointing keeps, are most of the peak.
    train_checkpointed(run, reentrant, depth=40)


@pytest.mark.parametrize("reentrant", [False, True])
@same_as_plain
def test_some_blocks_checkpointed(run, reentrant):
    model = net(depth=12)
    for index in (3, 4, 9):
        model[index] = net(functools.partial(CheckpointedBlock, reentrant), depth=1)
    train(run, run.limit(model))


# The user's checkpoint owns all that the model saves.
@pytest.mark.parametrize("reentrant", [False, True])
@same_as_plain
def test_a_limited_model_inside_a_checkpoint(run, reentrant):
    model = run.limit(net())

    def forward():
        return loss_of(checkpoint(model, batch().requires_grad_(), use_reentrant=reentrant))

    train(run, model, forward)


@pytest.mark.parametrize("reentrant", [False, True])
def test_needless_checkpointing_is_pointed_out_once(reentrant):
    scenario = functools.partial(train_checkpointed, reentrant=reentrant, depth=6)
    limited = execute(scenario, "500GiB")
    assert_same(execute(scenario), limited)
    assert len(limited.said(lowtide.CheckpointWarning)) == 1


def test_the_notice_says_how_to_turn_checkpointing_off():
    def scenario(run):
        model = llama()
        model.gradient_checkpointing_enable()
        train(run, run.limit(model), lambda: language_loss(model))

    (text,) = execute(scenario, "500GiB").said(lowtide.CheckpointWarning)
    assert "gradient_checkpointing" in text


def test_no_notice_without_checkpointing():
    assert not execute(simple, "500GiB").said(lowtide.CheckpointWarning)


def rounding_hooks(calls):
    """Lossy, so the gradients show whether each saved tensor went through them."""

    def pack(tensor):
        calls.append("pack")
        return tensor.dtype, tensor.bfloat16() if tensor.is_floating_point() else tensor

    def unpack(packed):
        calls.append("unpack")
        return packed[1].to(packed[0])

    return saved_tensors_hooks(pack, unpack)


@same_as_plain
def test_hooks_around_some_blocks(run):
    calls = []

    class HookedBlock(Block):
        def forward(self, x):
            with rounding_hooks(calls):
                return super().forward(x)

    model = net(depth=12)
    model[2], model[7] = net(HookedBlock, depth=2)
    train(run, run.limit(model))
    run.record(calls=calls)


# The user's hooks own all that is saved.
@pytest.mark.parametrize("kind", ["rounding", "save_on_cpu"])
@same_as_plain(spills=ON_GPU)
def test_hooks_around_a_limited_model(run, kind):
    model, calls = run.limit(net()), []

    def forward():
        with rounding_hooks(calls) if kind == "rounding" else save_on_cpu():
            return loss_of(model(batch()))

    train(run, model, forward)
    run.record(calls=calls)


@same_as_plain
def test_hooks_around_a_budget(run):
    model, budget, calls = net(), run.budget(), []
    for _ in range(3):
        with rounding_hooks(calls), budget:
            loss_of(model(batch())).backward()
        run.end_step(model, calls=len(calls))


@same_as_plain(modes=["half"])
def test_a_region_where_hooks_are_disabled(run):
    model = run.limit(net())

    def forward():
        with torch.autograd.graph.disable_saved_tensors_hooks("not here"):
            return loss_of(model(batch()))

    train(run, model, forward)
