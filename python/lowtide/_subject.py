"""What the C++ library is told about the model and the optimizer."""

import functools
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.optim import optimizer as torch_optimizer

from . import _core, _inductor, _launch, _regions
from ._partitioner import Partitioner

NamedTensor = tuple[str, str, torch.Tensor]

# Called after each optimizer step that is not part of a backward pass.
after_optimizer: list[Callable[[], None]] = []

_optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


@functools.cache
def install_hooks() -> None:
    """Makes PyTorch tell of optimizers, custom autograd functions and compiled regions."""

    def before(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and _core.open_step():
            _optimizers.add(optimizer)
            _core.mark_phase("optimizer")

    def after(*_: object) -> None:
        if not torch.compiler.is_compiling() and not _core.in_backward():
            for callback in after_optimizer:
                callback()

    torch_optimizer.register_optimizer_step_pre_hook(before)
    torch_optimizer.register_optimizer_step_post_hook(after)
    _inductor.install(_regions.Region, _launch.launcher)
    # The one thing that every call of a custom function does first is to make its context.
    torch.autograd.function.BackwardCFunction.__init__ = _launch.begin_function  # type: ignore[method-assign, assignment]


def weights(module: nn.Module) -> Iterator[NamedTensor]:
    for name, parameter in module.named_parameters():
        if not nn.parameter.is_lazy(parameter):
            yield name, "parameter", parameter
    for name, buffer in module.named_buffers():
        if not nn.parameter.is_lazy(buffer):
            yield name, "buffer", buffer


class Subject:
    """A model, or without one, whichever modules a measured step turns out to run."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self.name = "a Python step" if model is None else type(model).__name__
        self.complete = model is not None
        self.locator = _core.Locator()
        self.partitioner = Partitioner()
        # C++ holds this object out of the garbage collector's sight, so it must not hold the model.
        self._roots = [] if model is None else [weakref.ref(model)]

    def roots(self) -> list[nn.Module]:
        found = self.locator.take_roots()
        if found and not self.complete:
            self._roots = [weakref.ref(root) for root in found]
        return [root for reference in self._roots if (root := reference()) is not None]

    def tensors(self) -> Iterator[NamedTensor]:
        for root in self.roots():
            for name, kind, tensor in weights(root):
                yield name, kind, tensor
                if (shard := getattr(tensor, "_local_tensor", None)) is not None:
                    yield name, kind, shard
                if tensor.is_leaf and tensor.grad is not None:
                    yield name, "gradient", tensor.grad
                for optimizer in _optimizers:
                    for state in optimizer.state.get(tensor, {}).values():
                        if isinstance(state, torch.Tensor) and state.device == tensor.device:
                            yield name, "optimizer_state", state
