"""What a limit prints."""

import contextlib

from . import _core
from ._core import format_bytes, format_seconds

# What a larger budget would buy is told for one that is this many times as large.
_LARGER = 1.5


def headline(limited: _core.Limited) -> str:
    name, plan = type(limited).__name__, limited.plan
    if plan is None:
        return f"<{name}, with no step measured yet>"
    return f"<{name} of {format_bytes(plan.budget_bytes)}, peak {format_bytes(limited.peak_bytes)}>"


def _moves(step: _core.StepStats) -> str:
    amounts = {
        "recomputed": step.recomputed_bytes,
        "copied to the host": step.swapped_bytes,
        "copied back": step.fetched_bytes,
        "left on the host for want of room": step.spilled_bytes,
    }
    return ", ".join(f"{format_bytes(size)} {how}" for how, size in amounts.items() if size)


def _added(plan: _core.Plan) -> str:
    return f"{max(plan.step_seconds / plan.unplanned_step_seconds - 1, 0):.0%}"


def summary(limited: _core.Limited) -> str:
    plan, step = limited.plan, limited._last_step
    if plan is None:
        return "No training step has been measured."
    lines = [
        f"The peak was {format_bytes(limited.peak_bytes)}, planned for "
        f"{format_bytes(plan.budget_bytes)}. With nothing evicted, a step takes "
        f"{format_bytes(plan.unplanned_peak_bytes)} and "
        f"{format_seconds(plan.unplanned_step_seconds)}."
    ]
    if not (moves := _moves(step)):
        return f"{lines[0]} Nothing had to be."
    lines.append(f"In the last step: {moves}.")
    if step.slowest_op:
        lines.append(f"{step.slowest_op} ran on the host's memory, which is slow.")
    if plan.peak_bytes > plan.budget_bytes:
        lines.append(f"All ops would fit a budget of {format_bytes(plan.peak_bytes)}.")
        return "\n".join(lines)
    lines.append(f"By the plan, that adds {_added(plan)} to a step's time.")
    larger_bytes = int(_LARGER * plan.budget_bytes)
    if limited.profile is not None and larger_bytes < plan.unplanned_peak_bytes:
        with contextlib.suppress(_core.BudgetError):
            larger = _core.plan(limited.profile, str(larger_bytes), "best", "")
            lines[-1] += f" With {format_bytes(larger_bytes)} it would add {_added(larger)}."
    return "\n".join(lines)
