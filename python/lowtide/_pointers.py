"""Addresses that must stay valid past the step in which they are taken."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import dlpack

from . import _core


def pin(tensor: torch.Tensor) -> torch.Tensor:
    """Keeps the tensor's memory on the device, at one address, for as long as it lives.

    Call it before taking a `data_ptr()` that is kept past the end of the step. Returns the tensor.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"pin() takes a tensor, not {type(tensor).__name__}.")
    _core.promise(tensor.untyped_storage(), True)
    return tensor


def _sharing(export: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(export)
    def share(data: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(data, torch.UntypedStorage):
            _core.promise(data, True)
        elif isinstance(data, torch.Tensor) and torch._C._has_storage(data):
            _core.promise(data.untyped_storage(), False)
        return export(data, *args, **kwargs)

    return share


# From the import on, as an array may be made before any limit is. NumPy's own are told by a mark
# that PyTorch leaves.
for _owner, _name in (
    (torch._C, "_to_dlpack"),
    (torch._C, "_to_dlpack_versioned"),
    (torch, "to_dlpack"),
    (dlpack, "to_dlpack"),
    (torch.UntypedStorage, "_share_cuda_"),
):
    setattr(_owner, _name, _sharing(getattr(_owner, _name)))
_interface = _sharing(vars(torch.Tensor)["__cuda_array_interface__"].fget)
torch.Tensor.__cuda_array_interface__ = property(_interface)  # type: ignore[assignment, method-assign]
