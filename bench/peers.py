"""PyTorch's own ways to save activation memory, each as a context around a workload's steps."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from bench.measure import Workload

Peer = Callable[[Workload], contextlib.AbstractContextManager[object]]

_DEAR = {"mm", "addmm", "bmm", "baddbmm", "convolution"}


@contextlib.contextmanager
def checkpointed(work: Workload, every: int = 1, **options: Any) -> Iterator[None]:
    """From the first block on, as the last one's activations are needed again at once."""
    blocks = work.blocks()[::every]
    for block in blocks:
        vars(block)["forward"] = partial(checkpoint, block.forward, use_reentrant=False, **options)
    try:
        yield
    finally:
        for block in blocks:
            del vars(block)["forward"]


def _keeps(_context: object, op: Any, *args: Any, **kwargs: Any) -> bool:
    name = op.overloadpacket.__name__
    if "scaled_dot_product" not in name:
        return name in _DEAR
    # If attention with dropout were left out of the rerun, later dropouts would draw other masks.
    names = (argument.name for argument in op._schema.arguments)
    return not (dict(zip(names, args, strict=False)) | kwargs).get("dropout_p")


def selective(work: Workload) -> contextlib.AbstractContextManager[None]:
    """Keeps matmuls, convolutions and attention, and recomputes the rest of every block."""
    return checkpointed(work, context_fn=partial(create_selective_checkpoint_contexts, _keeps))


def on_cpu(work: Workload) -> contextlib.AbstractContextManager[object]:
    """`save_on_cpu` into pinned memory, with the weights left where they are.

    It is given each tensor in the order of its memory. Left to itself it would undo channels-last
    and transposes, at several times the cost.
    """
    hooks = torch.autograd.graph.save_on_cpu(pin_memory=True)
    weights = {weight.untyped_storage().data_ptr() for weight in work.model.parameters()}

    def pack(tensor: Tensor) -> Any:
        if tensor.untyped_storage().data_ptr() in weights:
            return tensor
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        return hooks.pack_hook(tensor.permute(order)), order

    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        copy, order = packed
        tensor: Tensor = hooks.unpack_hook(copy)
        return tensor.permute([order.index(axis) for axis in range(len(order))])

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


CHECKPOINTS: dict[str, Peer] = {
    f"checkpoint 1/{every}": partial(checkpointed, every=every) for every in (4, 2, 1)
}
PEERS: dict[str, Peer] = CHECKPOINTS | {"selective": selective, "save_on_cpu": on_cpu}
