"""Decides, for one run, what each call of a compiled region saves."""

import collections
import operator
from collections.abc import Callable

from . import _core
from ._inductor import untraced
from ._joint import Saved, Sizes
from ._regions import Call, Region

Chosen = list[list[int] | None]

# A graph is a model rather than a block if a partition can lower its peak to this share, or if its
# parameters are this share of the memory in use as the step begins.
_DEEP = 0.6
_LARGE = 0.25
# A graph starts with PyTorch's partition if there is room for this many times its estimated peak,
# and for gradients and an optimizer's state that are this many times its parameters.
_PEAK_MARGIN = 1.25
_STATE_PER_PARAMETER = 3
# Each costs a compile.
_MOST_REVISIONS = 6


def _within(sizes: Sizes, limits: Sizes) -> bool:
    return len(sizes) == len(limits) and all(map(operator.le, sizes, limits))


class Partitioner:
    def __init__(self) -> None:
        self.compiled = False  # In this step.
        self.measuring = False
        # By region and ordinal: what to save, at up to which sizes.
        self._choices: dict[tuple[int, int], tuple[Saved, Sizes]] = {}
        self._openings: dict[int, tuple[Saved, Sizes]] = {}
        self._budget_bytes = self._start_bytes = 0
        self._counts: collections.Counter[int] = collections.Counter()
        self._calls: list[Call | None] = []
        self._revisions = 0
        # The step for which the choices were made: its calls, and its bytes at the start and peak.
        self._basis: tuple[object, int, int] | None = None

    def follow(self, plan: _core.Plan) -> None:
        for entry in _core.partitions_of(plan):
            saved = None if entry.saved is None else tuple(entry.saved)
            self._choices |= {(entry.region, n): (saved, tuple(entry.sizes)) for n in entry.calls}

    # For regions.

    def planned(self, region: Region, sizes: Sizes) -> tuple[Saved] | None:
        choice = self._choices.get((region.key, self._counts[region.key]))
        return (choice[0],) if choice and _within(sizes, choice[1]) else None

    def opening(self, region: Region, sizes: Sizes) -> Saved:
        """For a call that no plan covers. Evictions cannot lower the peak inside a region."""
        earlier = self._openings.get(region.key)
        if earlier and (earlier[0] is not None or _within(sizes, earlier[1])):
            return earlier[0]
        saved = None
        if joint := region.trace():
            sized = joint.at(sizes)
            own_bytes = sized.weigh(None).peak_bytes
            need = _PEAK_MARGIN * own_bytes + _STATE_PER_PARAMETER * joint.parameter_bytes()
            if need + sized.tuning_bytes > self._budget_bytes - self._start_bytes:
                leanest = sized.leanest()
                # A percentage is no number of bytes until a step has been measured.
                sure = self._budget_bytes or joint.parameter_bytes() > _LARGE * self._start_bytes
                if leanest.peak_bytes < (1 if sure else _DEEP) * own_bytes:
                    saved = joint.names(leanest.saved)
        self._openings[region.key] = saved, sizes
        return saved

    def begin_call(self, region: Region, sizes: Sizes) -> Call:
        ordinal = self._counts[region.key]
        if planned := self.planned(region, sizes):
            (saved,) = planned
        else:
            saved = self.opening(region, sizes)
            if saved is None:  # A choice that was made for smaller sizes is better than none.
                saved = self._choices.get((region.key, ordinal), (None,))[0]
        self._counts[region.key] += 1
        return Call(region, sizes, saved, ordinal)

    def note_forward(self, call: Call | None) -> None:
        if self.measuring:
            self._calls.append(call if call and call.ordinal is not None else None)

    # For the governor.

    @untraced
    def begin_step(self, budget_bytes: int, start_bytes: int, measuring: bool) -> None:
        self._budget_bytes, self._start_bytes, self.measuring = budget_bytes, start_bytes, measuring
        self.compiled = False
        self._counts.clear()
        if measuring:
            self._calls = []

    @untraced
    def uses(self, timed: bool) -> list[tuple[_core.Joint | None, list[int] | None]]:
        joints: dict[tuple[int, Sizes], _core.Joint] = {}
        uses: list[tuple[_core.Joint | None, list[int] | None]] = []
        for call in self._calls:
            if call is None or (graph := call.region.joint) is None:
                uses.append((None, None))
                continue
            key = call.region.key, call.sizes
            if key not in joints:
                joints[key] = graph.at(call.sizes, timed)
            uses.append((joints[key], graph.indices(call.saved)))
        return uses

    @untraced
    def known_peak_bytes(self) -> int | None:
        """The unplanned peak, if the measured step is like that for which the choices were made."""
        if self._basis is None:
            return None
        shapes, start_bytes, peak_bytes = self._basis
        alike = shapes == self._shapes() and self._start_bytes <= start_bytes + peak_bytes // 100
        return peak_bytes if alike else None

    @untraced
    def revise(
        self, peak_bytes: int, fits: Callable[[], bool], choose: Callable[[], Chosen]
    ) -> bool:
        if not any(call and call.region.joint for call in self._calls):
            return False
        if self._revisions >= _MOST_REVISIONS or (self.compiled and not self._choices):
            return False
        if (self.compiled or self.known_peak_bytes() is not None) and fits():
            return False
        self._basis = self._shapes(), self._start_bytes, peak_bytes
        changed = False
        for call, indices in zip(self._calls, choose(), strict=True):
            if call and call.ordinal is not None:
                saved = call.region.joint.names(indices) if call.region.joint else None
                self._choices[call.region.key, call.ordinal] = saved, call.sizes
                changed |= saved != call.saved
        self._revisions += changed
        return changed

    @untraced
    def partitions(self) -> list[_core.PlannedPartition]:
        """Those of the last step that was measured."""
        ordinals = collections.defaultdict(list)
        for call in self._calls:
            if call and call.ordinal is not None:
                ordinals[call.region.key, call.sizes, call.saved].append(call.ordinal)
        return [
            _core.PlannedPartition(key, calls, sizes, saved)
            for (key, sizes, saved), calls in ordinals.items()
        ]

    def _shapes(self) -> object:
        return [call and (call.region.key, call.sizes) for call in self._calls]
