"""A region of torch.compile under Lowtide: one graph, compiled once for each partition in use."""

import contextlib
import dataclasses
import hashlib
import threading
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

from torch import fx

from . import _core, _inductor
from ._inductor import Compiled, Question, Source
from ._joint import JointGraph, Saved, Sizes, Unsupported


@dataclasses.dataclass
class Call:
    region: "Region"
    sizes: Sizes
    saved: Saved = None
    ordinal: int | None = None  # Among its region's calls in the step; None if it has no choice.


class Chooser(Protocol):
    """Whoever governs the open step."""

    compiled: bool
    measuring: bool

    def planned(self, region: "Region", sizes: Sizes) -> tuple[Saved] | None: ...
    def opening(self, region: "Region", sizes: Sizes) -> Saved: ...
    def begin_call(self, region: "Region", sizes: Sizes) -> Call: ...
    def note_forward(self, call: Call | None) -> None: ...


class _Running(threading.local):
    call: Call | None = None


running = _Running()


class _Traced(Exception):
    """Stops a compile that was only after the joint graph."""


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def _cache_key(saved: Saved) -> str:
    return "" if saved is None else f"lowtide-{_digest(repr(saved)):x}"


def _may_choose() -> bool:
    """A checkpoint runs the region again in backward, and expects it to save the same."""
    return not _core.in_backward() and not _inductor.under_saved_tensor_hooks()


def note_forward() -> None:
    """Inductor's code for a forward pass is about to run."""
    if Region.chooser:
        Region.chooser.note_forward(running.call)


class Region:
    """What Dynamo calls in place of Inductor's code."""

    chooser: ClassVar[Chooser | None] = None

    def __init__(self, source: Source, graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self.key = _digest(source.text)
        self.joint: JointGraph | None = None
        self._source = source
        self._traced = False
        self._first: Saved = None
        if any(getattr(each, "requires_grad", False) for each in inputs):
            _core.begin_pass()
        chooser = self.chooser if _may_choose() else None

        def answer(question: Question) -> list[fx.Node]:
            self._read(question)
            if chooser and not planned:
                self._first = chooser.opening(self, source.hints)
            return self._answer(question, self._first)

        planned = chooser.planned(self, source.hints) if chooser else None
        if planned:
            (self._first,) = planned
        # PyTorch's cache skips the partitioner, so it is of use only with a plan.
        key = _cache_key(self._first) if planned else None
        compiled = source.compile_first(graph, inputs, answer, key)
        self._traced |= key is None
        # With the conditions on the sizes that Dynamo does not check.
        self._variants: dict[Saved, tuple[Compiled, list[Any]]] = {self._first: (compiled, [])}
        self._holds: dict[tuple[Saved, Sizes], bool] = {}
        self._note_compile()

    @_inductor.untraced
    def __call__(self, *args: Any) -> Any:
        if _inductor.is_tracing():  # DDP's optimizer calls each piece on fake tensors.
            return self._variants[self._first][0](*args)
        _core.begin_pass(args)
        sizes = tuple(map(args.__getitem__, self._source.symbols))
        if self.chooser and _core.intercepting() and _may_choose():
            if self.chooser.measuring:
                self.trace()
            call = self.chooser.begin_call(self, sizes)
        else:
            call = Call(self, sizes)
        if not self._prepare(call.saved, sizes):
            call.saved = self._first
        outer, running.call = running.call, call
        try:
            return self._variants[call.saved][0](*args)
        finally:
            running.call = outer

    def trace(self) -> JointGraph | None:
        """Only during a call, as that has the settings for which the region was compiled."""

        def stop(question: Question) -> list[fx.Node]:
            self._read(question)
            raise _Traced

        if not self._traced:
            self._traced = True
            self._note_compile()
            with contextlib.suppress(_Traced):
                self._source.compile_again(stop, None)
        return self.joint

    def _read(self, question: Question) -> None:
        self._traced = True
        self.joint = self._joint_of(question)

    def _joint_of(self, question: Question) -> JointGraph | None:
        try:
            return JointGraph(question, list(self._source.symbols.values()), self._source.device)
        except Unsupported:
            return None
        except Exception as error:
            _inductor.warn_of_fault("read a region's joint graph", error)
            return None

    def _answer(self, question: Question, saved: Saved) -> list[fx.Node]:
        joint = None if saved is None else self._joint_of(question)
        return joint.answer(question, saved, self._source.hints) if joint else question.own

    def _note_compile(self) -> None:
        if self.chooser:
            self.chooser.compiled = True

    def _prepare(self, saved: Saved, sizes: Sizes) -> bool:
        """Compiles that partition if need be, and says if it can run at these sizes."""
        if saved not in self._variants:
            self._note_compile()
            try:
                self._variants[saved] = self._source.compile_again(
                    lambda question: self._answer(question, saved), _cache_key(saved)
                )
            except Exception as error:
                self._variants[saved] = (self._variants[self._first][0], [False])
                _inductor.warn_of_fault("compile a region with another partition", error)
        if not (conditions := self._variants[saved][1]):
            return True
        if (saved, sizes) not in self._holds:
            bindings = dict(zip(self._source.symbols.values(), sizes, strict=True))
            self._holds[saved, sizes] = all(
                each is not False and str(each.subs(bindings)) == "True" for each in conditions
            )
        return self._holds[saved, sizes]
