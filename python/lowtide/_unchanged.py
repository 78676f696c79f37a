"""The limit of a process that `lowtide run` has started, and what it tells the user."""

import functools
import json
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import _core
from ._inductor import untraced
from ._limit import Limit, limit

VARIABLE = "LOWTIDE_RUN"
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


class _Run:
    def __init__(self, report: str | None, quiet: bool, **limits: Any) -> None:
        self._report, self._quiet, self._limits = report, quiet, limits
        self._tide: Limit | None = None
        self._steps = 0
        self._first_rank = True

    @untraced
    def start(self) -> None:
        if self._tide is not None:
            return
        self._tide = limit(**self._limits)
        self._first_rank = all(os.environ.get(name, "0") == "0" for name in _RANK_VARIABLES)
        _core.tell_of_growth(self._first_rank and not self._quiet)
        register_optimizer_step_post_hook(self._after_step)
        # Unlike atexit, this also runs in multiprocessing's children, and never in a fork of ours.
        multiprocessing.util.Finalize(None, self._finish, exitpriority=0)

    def _say(self, text: str) -> None:
        if self._first_rank and not self._quiet:
            print(*(f"lowtide: {line}" for line in text.splitlines()), sep="\n", file=sys.stderr)

    @untraced
    def _after_step(self, *_: object) -> None:
        if torch.compiler.is_compiling() or self._tide is None:
            return
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._first_rank = torch.distributed.get_rank() == 0
        self._steps += 1
        if self._tide._measuring:
            peak = _core.format_bytes(self._tide.peak_bytes)
            self._say(f"Measured step {self._steps}, at a peak of {peak}. Later steps are faster.")

    def _finish(self) -> None:
        if self._tide is None or not self._first_rank:
            return
        profile = self._tide.profile
        if profile is None and multiprocessing.parent_process() is not None:
            return  # A worker, such as a data loader's.
        self._say(str(self._tide))
        if self._report is None:
            return
        try:
            if profile is None:
                raise ValueError("No step got as far as its backward pass.")
            profile.report(self._report, self._tide.plan)
            self._say(f"Wrote {self._report}.")
        except (ValueError, RuntimeError) as error:
            print(f"lowtide: There is no report. {error}", file=sys.stderr)


def arm() -> None:
    """The limit begins with the first weight or optimizer.

    By then a script has chosen its GPUs, and a launcher, which makes neither, is left alone.
    """
    if VARIABLE not in os.environ:
        return
    run = _Run(**json.loads(os.environ[VARIABLE]))

    def starting(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def start_first(*args: Any, **kwargs: Any) -> None:
            if not torch.compiler.is_compiling():
                run.start()
            method(*args, **kwargs)

        return start_first

    for owner, name in (
        (torch.nn.Module, "register_parameter"),
        (torch.optim.Optimizer, "__init__"),
    ):
        setattr(owner, name, starting(getattr(owner, name)))
