"""Name a memory budget; get the same gradients, inside that budget.

lowtide.limit("20GiB")  # The rest of the script stays as it is.
"""

import torch

from . import _build

if torch.__version__ != _build.TORCH_VERSION:
    # LibTorch has no stable binary interface, so loading the library could crash.
    raise ImportError(
        f"This Lowtide was built for torch {_build.TORCH_VERSION}, but torch {torch.__version__} "
        "is installed. Install the wheel for this torch, or build Lowtide again: python -m pip "
        "install --force-reinstall --no-deps --no-cache-dir <Lowtide's folder or git URL>"
    )

from ._advise import Meter, advise
from ._buckets import advise_buckets
from ._budget import Budget, BudgetWarning
from ._core import Advice, BucketAdvice, BudgetError, Estimate, Plan, Profile
from ._inductor import CompileWarning
from ._limit import Limit, limit
from ._pointers import pin
from ._profile import plan, profile
from ._subject import CheckpointWarning

__version__ = _build.VERSION
__all__ = [
    "Advice",
    "BucketAdvice",
    "Budget",
    "BudgetError",
    "BudgetWarning",
    "CheckpointWarning",
    "CompileWarning",
    "Estimate",
    "Limit",
    "Meter",
    "Plan",
    "Profile",
    "advise",
    "advise_buckets",
    "limit",
    "pin",
    "plan",
    "profile",
]
