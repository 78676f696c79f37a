"""What the C++ library is told about the model and the optimizer."""

import weakref
from collections.abc import Iterator

import torch
from torch import nn

from . import _core
from ._inductor import untraced
from ._partitioner import Partitioner
from ._regions import Region
from ._warnings import warn

NamedTensor = tuple[str, str, torch.Tensor]

# Those that have taken a step while Lowtide was watching.
optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


class CheckpointWarning(UserWarning):
    """The model's own checkpointing leaves Lowtide little to choose."""


def weights(module: nn.Module) -> Iterator[NamedTensor]:
    for name, parameter in module.named_parameters():
        if not nn.parameter.is_lazy(parameter):
            yield name, "parameter", parameter
    for name, buffer in module.named_buffers():
        if not nn.parameter.is_lazy(buffer):
            yield name, "buffer", buffer


class Subject:
    """A model, or without one, whichever modules a measured step turns out to run."""

    def __init__(self, model: nn.Module | None = None, partition: bool | None = None) -> None:
        self.name = "a Python step" if model is None else type(model).__name__
        self.complete = model is not None
        self.locator = _core.Locator()
        self.partitioner = Partitioner()
        self._partition = partition
        self._noted_checkpoint = False
        # C++ holds this object out of the garbage collector's sight, so it must not hold the model.
        self._roots = [] if model is None else [weakref.ref(model)]

    def roots(self) -> list[nn.Module]:
        found = self.locator.roots()
        if found and not self.complete:
            self._roots = [weakref.ref(root) for root in found]
        return [root for reference in self._roots if (root := reference()) is not None]

    @untraced
    def tensors(self) -> list[NamedTensor]:
        return [each for root in self.roots() for each in _with_state(root)]

    @untraced
    def before_step(self, measuring: bool) -> None:
        partitions = self._partition
        if partitions is None:  # The choice follows measured times.
            partitions = not torch.are_deterministic_algorithms_enabled()
        Region.chooser = self.partitioner if partitions else None
        self.locator.clear()
        if measuring and self.complete:
            for root in self.roots():
                self.locator.add_root(root)

    @untraced
    def after_step(self) -> None:
        Region.chooser = None
        self.roots()
        if self.locator.saw_checkpoint and not self._noted_checkpoint:
            self._noted_checkpoint = True
            warn(
                "The model checkpoints its blocks, so it reruns each whole, and Lowtide can only "
                "swap their inputs. A plan is usually faster without that. Turn it off: "
                "model.gradient_checkpointing_disable() in transformers, "
                "use_gradient_checkpointing=False in PEFT, or remove the checkpoint() calls.",
                CheckpointWarning,
            )


def _with_state(root: nn.Module) -> Iterator[NamedTensor]:
    for name, kind, tensor in weights(root):
        yield name, kind, tensor
        if (shard := getattr(tensor, "_local_tensor", None)) is not None:
            yield name, kind, shard
        if tensor.is_leaf and tensor.grad is not None:
            yield name, "gradient", tensor.grad
        for optimizer in optimizers:
            for state in optimizer.state.get(tensor, {}).values():
                if isinstance(state, torch.Tensor) and state.device == tensor.device:
                    yield name, "optimizer_state", state
