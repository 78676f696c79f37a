"""Other threads must have a tensor's memory to themselves while they use it."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from . import _core


def _start(earlier: Callable[..., object] | None, *event: object) -> None:
    _core.enlist_thread()
    sys.setprofile(earlier)
    if earlier:
        earlier(*event)


def follow_new_threads() -> None:
    """Only a thread itself can have its ops seen, so each is asked as it starts."""
    earlier = threading.getprofile()
    if getattr(earlier, "func", None) is not _start:
        threading.setprofile(functools.partial(_start, earlier))


def save_from_copies() -> None:
    """`torch.save` reads a CPU's storage with no op, and another thread may move it meanwhile."""

    def steady(data: object) -> object:
        # A GPU's storages come here as copies, and while it is in use a CPU's stay where they are.
        may_move = threading.active_count() > 1 and not torch.cuda.is_initialized()
        return data.clone() if may_move and isinstance(data, torch.UntypedStorage) else data

    def from_a_copy(write: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: write(*map(steady, arguments))

    for owner, name in (
        (torch._C.PyTorchFileWriter, "write_record"),
        (torch.UntypedStorage, "_write_file"),
    ):
        setattr(owner, name, from_a_copy(getattr(owner, name)))


def _let_control_flow_through() -> None:
    """Operators such as torch.cond are dispatched in Python, and know nothing of Lowtide's key."""
    key = torch._C.DispatchKey.Negative
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for operator in torch._ops._higher_order_ops.values():
        operator.fallthrough(key)


# From the import on, as a thread may be started before any limit is made.
_core.install_interception()
_let_control_flow_through()
follow_new_threads()
