"""Copies and kernels stay in order whichever stream falls behind."""

import pytest
import torch

from device import ON_GPU
from harness import assert_same, assert_within, execute
from nets import net, train

pytestmark = pytest.mark.skipif(not ON_GPU, reason="only a GPU has streams")

DELAY_CYCLES = 5_000_000  # A few milliseconds: longer than a block's kernels or copies.


def streams(which):
    if which == "compute":
        return [torch.cuda.current_stream()]
    # Lowtide's two copy streams are neighbours in PyTorch's pool, which hands out 32 in turn.
    pool = [torch.cuda.Stream(priority=priority) for priority in (0, -1) for _ in range(32)]
    pool.sort(key=lambda stream: (stream.priority, stream.stream_id))
    return pool[which == "odd" :: 2]


@pytest.mark.parametrize("late", ["compute", "even", "odd"])
def test_a_late_stream_changes_nothing(late):
    def scenario(run):
        model, delayed = net(), streams(late) if run.limited else []

        def delay(*_):
            for stream in delayed:
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(DELAY_CYCLES)

        for block in model:
            block.register_forward_hook(delay)
            block.down.weight.register_hook(delay)
        train(run, run.limit(model), steps=6)
        if run.limited:
            last_step = run.tide._governor.last_step
            assert last_step.swapped_bytes > 0 and last_step.recomputed_bytes > 0

    plain = execute(scenario)
    # Too little host memory for all that must go, so swaps and recomputation are mixed.
    limited = execute(scenario, plain.half, host_limit=plain.activation_bytes // 4)
    assert_same(plain, limited)
    assert_within(plain.half, limited)
