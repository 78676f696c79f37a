"""Hands each run of Inductor's code to the C++ runtime, as one op."""

from collections.abc import Callable
from typing import Any

from . import _core, _inductor
from ._regions import Call, Region, running


@_inductor.untraced
def begin_function(context: Any, *_: object) -> None:
    """Called as any custom autograd function makes its context."""
    if running.call is not None and _inductor.is_compiled_context(context):
        context.lowtide_call = running.call
    else:
        _core.barrier()  # It may hand its tensors to a raw kernel, with no op to show it.


def _guess_bytes(call: Call | None, forward: bool) -> int | None:
    if call and call.foreseen:
        return 0  # The plan knows better.
    if call is None or call.region.joint is None:
        return None
    partition = call.region.joint.weigh(call.saved, call.sizes)
    if forward:
        return partition.forward_bytes
    return max(partition.backward_bytes - partition.saved_bytes, 1)


def launcher(code: _core.Code) -> _inductor.Launch:
    forward, backward = code.kind == _core.Pass.FORWARD, code.kind == _core.Pass.BACKWARD

    def launch(compiled: Callable[[list[Any]], Any], arguments: list[Any]) -> Any:
        """Like Inductor's code, it empties `arguments`, so that backward frees them as it goes."""
        call = running.call
        if backward:
            call = getattr(_inductor.running_context(), "lowtide_call", None)
        elif forward and Region.chooser:
            Region.chooser.note_forward(call)
        return code.launch(_guess_bytes(call, forward), compiled, arguments)

    return launch
