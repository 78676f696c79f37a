"""What only a GPU's allocator does: running out, and feeding cuDNN's search for kernels."""

import pytest
import torch
from torch import nn

import lowtide
from device import DEVICE, ON_GPU
from harness import assert_same, execute
from nets import WIDTH, loss_of, net, train

pytestmark = pytest.mark.skipif(not ON_GPU, reason="a CPU's allocator has no cap")


def compiled():
    model = net(depth=24)
    for block in model:
        block.compile(dynamic=False)
    return model.insert(0, nn.LayerNorm(WIDTH, device=DEVICE))


@pytest.mark.parametrize("make", [net, compiled])
def test_running_out_below_the_budget_changes_nothing(make):
    def scenario(run):
        model = run.limit(make(), partition=False)
        if run.limited:  # Only now, so that the limit knows nothing of it.
            torch.cuda.empty_cache()
            cap = torch.cuda.memory_reserved() + plain.half
            run.cleanup.callback(torch.cuda.set_per_process_memory_fraction, 1.0)
            torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
        train(run, model, steps=8)

    plain = execute(scenario)
    failures = torch.cuda.memory_stats()["num_ooms"]
    assert_same(plain, execute(scenario, 2 * plain.peak))
    assert torch.cuda.memory_stats()["num_ooms"] > failures, "the cap was never reached"


def test_the_search_for_convolution_kernels_stays_inside_the_budget():
    def block():
        return nn.Sequential(nn.Conv3d(24, 24, 3, padding=1), nn.InstanceNorm3d(24), nn.GELU())

    model, volume = net(block), torch.randn(2, 24, 48, 48, 48, device=DEVICE)
    budget = torch.cuda.memory_allocated() + 20 * volume.nbytes
    tide = lowtide.limit(model, budget)
    torch.cuda.reset_peak_memory_stats()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for _ in range(3):
            loss_of(model(volume)).backward()
    tide.remove()
    assert torch.cuda.max_memory_allocated() <= budget
    assert tide.profile.peak_bytes > budget
    assert torch.cuda.get_per_process_memory_fraction() == 1
