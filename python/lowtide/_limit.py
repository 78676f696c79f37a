"""A budget for the whole process, which finds the training loop's steps by itself."""

import atexit
import contextlib
import weakref

from torch import nn

from . import _core
from ._budget import Path, Size, create, repr_html
from ._summary import headline, summary

# Those in force, by the id of their model. One may have none.
_limits: dict[int | None, "Limit"] = {}


class Limit(_core.Limit):
    """What `limit` returns. Print it for the peak, what was evicted, and what that costs."""

    def __init__(self, options: _core.Options, model: nn.Module | None) -> None:
        super().__init__(options)
        self._key = None if model is None else id(model)
        # Nothing is put on the model, so it can be copied, scripted and freed as ever.
        self._model = model is not None and weakref.ref(model, lambda _: self._end(recall=False))
        earlier = _limits.get(self._key)
        try:
            self._impose()
            _limits[self._key] = self
        except BaseException:
            self.remove()
            raise
        if earlier:
            earlier.remove()

    def remove(self) -> None:
        """Ends the limit. What was paged out comes back to the device, as far as it fits."""
        self._end(recall=True)

    def _end(self, recall: bool) -> None:
        self._model = False
        if _limits.get(self._key) is self:
            del _limits[self._key]
        self._remove(recall)

    __repr__ = headline
    __str__ = summary
    _repr_html_ = repr_html


@atexit.register
def _end_all() -> None:
    """While Python still runs, as the limits hold its objects."""
    for tide in [*_limits.values()]:
        with contextlib.suppress(RuntimeError):  # The device may have failed, and has said so.
            tide._end(recall=False)


def limit(
    model: nn.Module | Size | None = None,
    budget: Size | None = None,
    *,
    plan: _core.Plan | Path | None = None,
    host_limit: Size | None = None,
    swap_dir: Path | None = None,
    strict: bool = False,
    partition: bool | None = None,
) -> Limit:
    """Keeps the process inside `budget` from now on, with the same results as before.

    Call it as `limit("24GiB")` before the model is made, or as `limit(model, "24GiB")`.

    Args:
        model: Says which device is meant, and the limit ends when it is freed. An earlier limit
            with the same model, or with none, is removed.
        budget: The most that PyTorch may have allocated on the device, weights and optimizer state
            included: "20GiB", a number of bytes, "50%" of the peak without a limit, or "auto" for
            what the device allows. May be left out if there is a plan.
        plan: A Plan, or the path of one. It skips the measuring.
        host_limit: The most to have on the host at once. By default, what the host can spare.
        swap_dir: Where a CPU's swap file goes. By default, a temporary directory on a disk.
        strict: Raise BudgetError after a step for which the budget was too low, in place of one
            warning.
        partition: Choose what torch.compile's regions save, which can change their rounding.
            Otherwise their results stay those of the same compiled model without a limit. By
            default it is on, unless torch.use_deterministic_algorithms is.
    """
    if budget is None and isinstance(model, Size):
        model, budget = None, model
    if isinstance(model, nn.DataParallel):
        raise TypeError(
            "A budget is for one device, and DataParallel uses several. "
            "Use DistributedDataParallel, with a limit in each process."
        )
    if not isinstance(model, nn.Module | None):
        raise TypeError(
            f"limit() takes a torch.nn.Module, not {type(model).__name__}. "
            'Leave it out, as in limit("20GiB").'
        )
    return Limit(create(model, budget, plan, host_limit, swap_dir, strict, partition), model)
