"""Advice on the batch size and the method, from a few small steps."""

import gc
import operator
from collections.abc import Callable, Iterable

import torch
from torch import nn

from . import _core
from ._budget import Path, Size, path_text, size_text
from ._hooks import install_hooks
from ._profile import _PhaseMarks


class Meter:
    """Measures a method of your own, such as checkpointing or mixed precision, for `advise`.

    Run a few iterations at each of three batch sizes or more. Each one resets
    `torch.cuda.max_memory_allocated`. On a CPU, make the meter before the model.

    Args:
        name: What the advice calls the method.
        device: By default, the GPU if the process is using one.
    """

    def __init__(self, name: str, *, device: str | torch.device | None = None) -> None:
        self._meter = _core.Meter(name)
        self._device = "" if device is None else str(device)

    def start_iteration(self, batch: int) -> None:
        self._meter.start_iteration(self._device, operator.index(batch))

    def finish_iteration(self) -> None:
        self._meter.finish_iteration()


def _batches_text(batches: Iterable[int] | str) -> str:
    if isinstance(batches, str):
        return batches
    listed = batches if isinstance(batches, Iterable) else [batches]
    return " ".join(str(operator.index(batch)) for batch in listed)


def _is_out_of_memory(error: Exception) -> bool:
    # A CPU's allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def advise(
    make_step: Callable[[int], Callable[[], object]],
    *,
    batches: Iterable[int] | str = (4, 8, 12),
    budget: Size = "auto",
    fragmentation: float | str | None = None,
    global_batch: int | None = None,
    methods: Iterable[Meter] = (),
    tag: str = "",
    host_limit: Size | None = None,
    swap_dir: Path | None = None,
) -> _core.Advice:
    """Measures a few small batch sizes, and predicts the rest. The steps are really run.

    Args:
        make_step: Takes a batch size, a length or a patch size, and returns a function that runs
            one training step of that size.
        batches: Three or more to measure. They are halved if they do not fit.
        budget: The memory to fit in; by default the device's.
        fragmentation: The share of it that cannot be used: by default 0.08 of the device's, and
            nothing of a size that is given.
        global_batch: Samples for each optimizer step, to weigh gradient accumulation.
        methods: Your own, to compare with none, recompute, swap and both.
        tag: A name for this machine; by default the device's.
        host_limit: The most to have on the host at once.
        swap_dir: Where a CPU's swap file goes.
    """
    usage = "advise() takes a function from a batch size to a step, which is a function too"
    if not callable(make_step) or isinstance(make_step, nn.Module):
        raise TypeError(f"{usage}: `lambda batch: lambda: model(x[:batch]).sum().backward()`.")
    meters = [methods] if isinstance(methods, Meter) else list(methods)
    if not all(isinstance(meter, Meter) for meter in meters):
        raise TypeError("methods takes a list of lowtide.Meter. Lowtide's own are always compared.")
    limits = size_text(host_limit), path_text(swap_dir)

    def measure(batch: int, budget_bytes: int | None) -> _core.Profile | str:
        gc.collect()  # What is left of the probe before must not count for this one.
        try:
            step = make_step(batch)
            if not callable(step):
                raise TypeError(f"{usage}, but it returned {type(step).__name__} for {batch}.")
            with _PhaseMarks(step) as marked:
                return _core.probe(marked, marked.subject, budget_bytes, *limits)
        except RuntimeError as error:
            if not _is_out_of_memory(error):
                raise
            return str(error)

    install_hooks()
    with _core.Paused():
        return _core.advise(
            measure,
            _batches_text(batches),
            size_text(budget),
            None if fragmentation is None else str(fragmentation),
            None if global_batch is None else operator.index(global_batch),
            [meter._meter for meter in meters],
            tag,
        )
