"""Profiling a step, and planning from a profile."""

import contextlib
from collections.abc import Callable

import torch
from torch import nn

from . import _core, _inductor
from ._budget import Path, Size, path_text, size_text
from ._hooks import install_hooks
from ._subject import Subject


def _marker(phase: str) -> Callable[..., None]:
    @_inductor.untraced
    def mark(*_: object) -> None:
        if not torch.compiler.is_compiling():
            _core.mark_phase(phase)

    return mark


class _PhaseMarks(contextlib.ExitStack):
    """Runs a step so that the loss, which begins where a model returns, is told from forward."""

    def __init__(self, step: Callable[[], object]) -> None:
        super().__init__()
        self.subject = Subject()
        self._step = step
        self._hooked = False

    def __call__(self) -> None:
        self._step()
        if self._hooked:
            return
        self._hooked = True
        called = self.subject.roots()
        self.subject.locator.clear()
        inner = {id(child) for module in called for child in [*module.modules()][1:]}
        for model in called:
            scripted = hasattr(model, "_c")  # A ScriptModule takes no hooks from Python.
            if id(model) not in inner and not scripted and any(True for _ in model.parameters()):
                self.enter_context(model.register_forward_pre_hook(_marker("forward")))
                self.enter_context(model.register_forward_hook(_marker("loss")))


def profile(
    step: Callable[[], object],
    *,
    mode: str = "memory",
    host_limit: Size | None = None,
    swap_dir: Path | None = None,
    ops_alone: bool = False,
) -> _core.Profile:
    """Measures `step`, a function that runs one training step. It is really run, several times.

    Args:
        step: Takes no arguments.
        mode: "memory"; "time" for times alone; or "swap" to hold saved tensors off the device.
        host_limit: The most to have on the host at once.
        swap_dir: Where a CPU's swap file goes.
        ops_alone: Also benchmark each distinct op, in one more step. The times are cached on disk.
    """
    if not callable(step) or isinstance(step, nn.Module):
        raise TypeError(
            "profile() takes a function that runs one step, such as "
            "`lambda: model(x).sum().backward()`."
        )
    install_hooks()
    with _PhaseMarks(step) as marked:
        return _core.profile(
            marked, marked.subject, mode, size_text(host_limit), path_text(swap_dir), ops_alone
        )


def plan(
    profile: _core.Profile | Path,
    budget: Size,
    *,
    strategy: str = "best",
    host_limit: Size | None = None,
) -> _core.Plan:
    """Plans for a profile, or the path of one. Raises BudgetError if `budget` cannot be met.

    `strategy` is "best", "msps", "recompute" or "swap".
    """
    if not isinstance(profile, _core.Profile):
        profile = _core.Profile.load(path_text(profile))
    return _core.plan(profile, size_text(budget), strategy, size_text(host_limit))
