"""Where Lowtide enters PyTorch's Python side, from the first limit or profile on."""

import _thread
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.optim import optimizer as torch_optimizer

from . import _core, _inductor, _regions, _subject
from ._inductor import untraced

# An optimizer's tensors are handed to it a few at a time if they are this share of the limit.
_CROWDED = 0.6


@functools.cache
def install_hooks() -> None:
    _watch_optimizers()
    _cut_optimizer_groups()
    _watch_custom_functions()
    _yield_to_saved_tensor_hooks()
    _read_from_copies()
    _inductor.install(_regions.Region, _regions.note_forward)


def _watch_optimizers() -> None:
    def before(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and _core.intercepting():
            _subject.optimizers.add(optimizer)
            _core.mark_phase("optimizer")

    def after(*_: object) -> None:
        if not torch.compiler.is_compiling():
            _core.after_optimizer()

    torch_optimizer.register_optimizer_step_pre_hook(before)
    torch_optimizer.register_optimizer_step_post_hook(after)


class _Pieces(dict[Any, Any]):
    """Groups of tensors by device and dtype, each of which is iterated over in pieces."""

    def items(self) -> Iterator[tuple[Any, Any]]:  # type: ignore[override]
        for key, (lists, indices) in super().items():
            start = 0
            for end in _cuts(lists):
                yield key, ([each[start:end] for each in lists], indices[start:end])
                start = end

    def values(self) -> Iterator[Any]:  # type: ignore[override]
        return (group for _, group in self.items())


def _cuts(lists: list[list[torch.Tensor | None]]) -> list[int]:
    """A list with one odd tensor takes other kernels than its pieces would, and stays whole."""
    places = [
        [t for t in place if t is not None] for place in zip(*filter(None, lists), strict=True)
    ]
    for first, *others in places:
        dense = torch.empty_like(first, device="meta").stride() == first.stride()
        if not (dense and first.numel()) or any(
            other.shape == first.shape and other.stride() != first.stride() for other in others
        ):
            return [len(places)]
    sizes = [sum(tensor.nbytes for tensor in place) for place in places]
    return _core.cut_list(sizes, places[0][0].device)


def _cut_optimizer_groups() -> None:
    """A foreach optimizer goes over all its tensors about ten times, and each would be paged."""
    group_plainly = torch.optim.Optimizer._group_tensors_by_device_and_dtype

    def group(lists: Any, with_indices: bool = False) -> Any:
        groups = group_plainly(lists, with_indices)
        if torch.compiler.is_compiling() or (limit := _core.limit_bytes()) is None:
            return groups
        if any(type(tensor) not in (torch.Tensor, torch.nn.Parameter) for tensor in lists[0]):
            return groups
        full = sum(bool(each) and each[0] is not None and each[0].dim() > 0 for each in lists)
        crowded = full * sum(tensor.nbytes for tensor in lists[0]) > _CROWDED * limit
        return _Pieces(groups) if crowded else groups

    torch.optim.Optimizer._group_tensors_by_device_and_dtype = staticmethod(group)  # type: ignore[method-assign, assignment]


def _watch_custom_functions() -> None:
    @untraced
    def begin(
        *_: object,
    ) -> None:  # The one thing that every call does first is to make its context.
        _core.begin_function()

    unpack = BackwardCFunction.saved_tensors

    @untraced
    def saved_tensors(context: Any) -> Any:
        """The very tensors that were saved, with their attributes."""
        _core.unhook_originals(context)
        return unpack.__get__(context)  # type: ignore[attr-defined]

    BackwardCFunction.__init__ = begin  # type: ignore[method-assign, assignment]
    BackwardCFunction.saved_tensors = property(saved_tensors)  # type: ignore[assignment]


def _yield_to_saved_tensor_hooks() -> None:
    saved_class: Any = torch._C._autograd.SavedTensor
    register_plainly = saved_class.register_hooks

    def register_hooks(saved: Any, pack_hook: Any, unpack_hook: Any) -> None:
        _core.unhook(saved)
        register_plainly(saved, pack_hook, unpack_hook)

    saved_class.register_hooks = register_hooks


def _read_from_copies() -> None:
    """`torch.save` and `tolist` read a CPU's memory with no op, as another thread moves it."""

    def steady(data: object) -> object:
        if isinstance(data, torch.Tensor) and type(data) in (torch.Tensor, torch.nn.Parameter):
            return data.detach().clone()
        return data.clone() if isinstance(data, torch.UntypedStorage) else data

    def from_a_copy(read: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(read)
        def read_safely(*arguments: object) -> Any:
            # While a GPU is in use, it is the one whose memory moves, and that is copied by ops.
            moves = _core.intercepting() and not torch.cuda.is_initialized()
            shared = moves and _thread._count() > 0
            return read(*(map(steady, arguments) if shared else arguments))

        return read_safely

    for owner, name in (
        (torch._C.PyTorchFileWriter, "write_record"),
        (torch.UntypedStorage, "_write_file"),
        (torch.Tensor, "tolist"),
    ):
        setattr(owner, name, from_a_copy(getattr(owner, name)))
