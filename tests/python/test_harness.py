"""The harness can fail: its counter counts, and its comparison sees one bit."""

import pytest
import torch

from device import DEVICE
from harness import assert_nothing_left, assert_same, assert_saved_some, assert_within, execute
from nets import net, simple, train

MIB = 2**20


@pytest.mark.parametrize("budget", [None, "1TiB"])
def test_the_counter_sees_a_known_allocation(budget):
    def scenario(run):
        with run.budget():
            kept = torch.ones(MIB // 4, dtype=torch.uint8, device=DEVICE)
            torch.ones(MIB // 2, dtype=torch.uint8, device=DEVICE)
        run.end_step(kept=kept)

    (step,) = execute(scenario, budget).steps
    assert step.peak == pytest.approx(MIB * 3 // 4, rel=0.02)
    assert step.end == pytest.approx(MIB // 4, rel=0.02)


def test_one_wrong_bit_in_a_gradient_fails():
    def scenario(run):
        model = net()
        model[0].up.bias.register_hook(lambda g: (g.view(torch.int32) ^ 1).view(torch.float32))
        train(run, run.limit(model))

    with pytest.raises(AssertionError, match=r"step 0 0\.up\.bias\.grad"):
        assert_same(execute(simple), execute(scenario))


def test_plain_pytorch_is_over_the_budget():
    plain = execute(simple)
    assert plain.half < 0.6 * plain.peak
    with pytest.raises(AssertionError, match="over the budget"):
        assert_within(plain.half, plain)
    with pytest.raises(AssertionError, match="saved nothing"):
        assert_saved_some(plain, plain)


def test_one_leaked_activation_fails():
    def scenario(run):
        model, leaked = net(), {}
        model[0].register_forward_hook(lambda _, __, output: leaked.update(last=output.detach()))
        train(run, run.limit(model))

    with pytest.raises(AssertionError, match="extra bytes"):
        assert_nothing_left(execute(simple), execute(scenario))
