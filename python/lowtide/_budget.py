"""A budget for whatever runs inside a `with` block, and what it shares with `limit`."""

import numbers
import os
import pathlib

import torch
from torch import nn

from . import _core
from ._hooks import install_hooks
from ._inductor import untraced
from ._subject import Subject
from ._summary import headline, summary
from ._warnings import warn

Size = str | int | float
Path = str | os.PathLike[str]


class BudgetWarning(UserWarning):
    """A step was over its budget."""


def size_text(size: Size | None) -> str:
    """A size as the C++ library parses it. A number is bytes."""
    if size is None:
        return ""
    if isinstance(size, bool) or not isinstance(size, str | numbers.Real):
        raise TypeError(f'{size!r} is not a size. Give a number of bytes, or text such as "20GiB".')
    if isinstance(size, str):
        return size or " "  # Empty text is a mistake, not a default.
    return str(int(size)) if 1 <= size < float("inf") else str(size)


def path_text(path: Path | None) -> str:
    return "" if path is None else str(pathlib.Path(path).expanduser())


@untraced
def _warn(message: str) -> None:
    warn(message, BudgetWarning)


def repr_html(limited: _core.Limited) -> str | None:
    profile = limited.profile
    return profile._repr_html_(limited.plan) if profile else None


def create(
    model: nn.Module | None,
    budget: Size | None,
    plan: _core.Plan | Path | None,
    host_limit: Size | None,
    swap_dir: Path | None,
    strict: bool,
    partition: bool | None,
) -> _core.Options:
    """What the C++ library makes a limit of."""
    if budget is None and plan is None:
        raise ValueError('Give a budget, such as "20GiB" or "50%", or a plan.')
    if not isinstance(plan, _core.Plan | None):
        plan = _core.Plan.load(path_text(plan))
    subject = Subject(model, partition)
    if plan:
        subject.partitioner.follow(plan)
        if _core.is_for_script(plan):  # The optimised model would have other ops.
            torch._C._set_graph_executor_optimize(False)
    install_hooks()
    texts = size_text(budget), size_text(host_limit), path_text(swap_dir)
    return _core.Options(subject, *texts, plan, strict, _warn)


class Budget(_core.Budget):
    """Keeps each step that runs in a `with` block inside `budget`.

    It takes the same arguments as `limit`, but for the model.
    """

    # The block is entered and left in C++, where Ctrl-C cannot come in between.

    def __init__(
        self,
        budget: Size | None = None,
        *,
        plan: _core.Plan | Path | None = None,
        host_limit: Size | None = None,
        swap_dir: Path | None = None,
        strict: bool = False,
        partition: bool | None = None,
    ) -> None:
        super().__init__(create(None, budget, plan, host_limit, swap_dir, strict, partition))

    __repr__ = headline
    __str__ = summary
    _repr_html_ = repr_html
