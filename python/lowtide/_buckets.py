"""Advice on gradient buckets, for a link that is described or measured."""

import statistics
import time

import torch
import torch.distributed as dist

from . import _core

_MESSAGE_BYTES = [1 << shift for shift in range(12, 27, 2)]  # 4 KiB to 64 MiB
_REPEATS = 7


def _time_all_reduce() -> dict[int, float]:
    if not dist.is_available() or not dist.is_initialized():
        raise ValueError(
            'Give latency and bandwidth, such as "50us" and "10GB/s", or call this on every rank '
            "under torchrun, after init_process_group."
        )
    on_gpu = "nccl" in dist.get_backend()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")

    def seconds(message: torch.Tensor) -> float:
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(message)
        if on_gpu:
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    messages = (
        torch.zeros(size // 4, dtype=torch.float32, device=device) for size in _MESSAGE_BYTES
    )
    medians = [statistics.median(seconds(message) for _ in range(_REPEATS)) for message in messages]
    slowest = torch.tensor(medians, device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return dict(zip(_MESSAGE_BYTES, slowest.tolist(), strict=True))


def advise_buckets(
    profile: _core.Profile, *, latency: str | None = None, bandwidth: str | None = None
) -> _core.BucketAdvice:
    """Says how to merge a profile's gradients into all-reduce messages.

    Give the link's `latency` and `bandwidth`, such as "50us" and "10GB/s". Without them it times
    the default process group, so every rank must call it, and all get rank 0's advice.
    """
    if latency is not None and bandwidth is not None:
        return _core.advise_buckets(profile, str(latency), str(bandwidth))
    if latency is not None or bandwidth is not None:
        raise ValueError(
            'Give both latency and bandwidth, such as "50us" and "10GB/s", or neither.'
        )
    # Each rank has its own profile, but DistributedDataParallel needs one bucket size for all.
    advice = [_core.advise_buckets(profile, _time_all_reduce())]
    dist.broadcast_object_list(advice, src=0)
    return advice[0]
