"""Steps that repeat the last one are skimmed, and may still take another turn at any op."""

import json

import pytest
import torch
from torch import nn

import lowtide
from device import DEVICE
from harness import assert_same, assert_within, execute, same_as_plain
from nets import WIDTH, Block, batch, language_loss, llama, loss_of, loss_with_ballast, net, train

SETTLED = 6


def settle(run, model):
    train(run, model, steps=SETTLED)
    if run.limited:
        assert run.tide._last_step.skimmed_ops > 0


def with_room_for_one_step(scenario):
    """The plan then has nothing to do, so that all that can be skimmed is."""
    plain = execute(scenario)
    budget = int(1.1 * max(step.peak for step in plain.steps[:SETTLED]))
    assert plain.peak > 1.3 * budget
    limited = execute(scenario, budget)
    assert_same(plain, limited)
    assert_within(budget, limited)


class Drifting(nn.Module):
    """Its output is cheap to recompute, from a buffer that it then writes to."""

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros(2 * WIDTH))

    def forward(self, x):
        shifted = x.sin() + self.shift
        self.shift.add_(0.25)
        return shifted.cos()


@pytest.mark.parametrize("middle", [nn.GELU, Drifting])
@same_as_plain(modes=["half"])
def test_more_forwards_than_ever_before(run, middle):
    model = run.limit(net(lambda: Block(middle())))
    settle(run, model)
    train(run, model, lambda: sum(loss_of(model(batch())) for _ in range(3)), steps=2)


def test_room_is_made_at_the_end_of_a_skimmed_forward():
    def scenario(run):
        model = run.limit(net(lambda: Block(nn.ReLU(inplace=True))))
        settle(run, model)
        train(run, model, lambda: loss_with_ballast(model), steps=2)

    with_room_for_one_step(scenario)


def test_a_step_that_grows_after_its_first_op_is_evicted_from_and_does_not_spill():
    def scenario(run):
        model = run.limit(net())
        first = nn.Parameter(torch.ones((), device=DEVICE))

        def steps(repeats, count):
            train(run, model, lambda: loss_of(model((batch() * first).repeat(repeats, 1))), count)

        steps(1, SETTLED)
        steps(2, 1)
        if run.limited:
            assert run.tide._last_step.unplanned_evictions > 0
            assert run.tide._last_step.spilled_bytes == 0

    with_room_for_one_step(scenario)


def test_what_a_skimmed_step_left_behind_is_evicted_in_a_later_one():
    def scenario(run):
        model = run.limit(net())
        settle(run, model)
        loss = loss_of(model(batch()))
        loss.backward(retain_graph=True)
        loss_with_ballast(model).backward()
        loss.backward()
        run.end_step(model)

    with_room_for_one_step(scenario)


@pytest.mark.parametrize("autocast", [False, True])
def test_what_a_plan_recomputes_can_still_be_once_steps_are_skimmed(autocast, tmp_path):
    model, path = llama(layers=4, attention_dropout=0.1), tmp_path / "plan.json"

    def step():
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = language_loss(model)
        loss.backward()
        model.zero_grad()

    profile = lowtide.profile(step)
    for share in ("95%", "85%", "75%"):
        lowtide.plan(profile, share, strategy="recompute").save(path)
        # Only with room on the host are steps skimmed.
        path.write_text(json.dumps(json.loads(path.read_text()) | {"strategy": "best"}))
        budget = lowtide.Budget(plan=path)
        for _ in range(3):
            with budget:
                step()
            assert budget._last_step.unplanned_evictions == 0
        assert budget._last_step.skimmed_ops > 0
