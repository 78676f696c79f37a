"""Where Lowtide enters torch.compile. All use of the compiler's private names is in this file.

Importing Dynamo and Inductor takes seconds, so nothing here does until a model is compiled.
"""

import contextlib
import copy
import dataclasses
import functools
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import fx

from . import _core
from ._warnings import warn

Compiled = Callable[..., Any]
Function = TypeVar("Function", bound=Callable[..., Any])

_NAMES = (
    "torch._C:_dynamo.eval_frame._FrameAction.SKIP",
    "torch._C:_dynamo.eval_frame._FrameExecStrategy",
    "torch._C:_dynamo.eval_frame.set_code_exec_strategy",
    "torch._C._autograd:_top_saved_tensors_default_hooks",
    "torch._dynamo.convert_frame:compile_lock",
    "torch._dynamo.guards:install_guard",
    "torch._dynamo.source:CallFunctionNoArgsSource",
    "torch._dynamo.source:ImportSource",
    "torch._functorch._aot_autograd.descriptors:InputMutationAOTOutput",
    "torch._functorch.config:enable_autograd_cache",
    "torch._functorch.partitioners:NodeInfo.is_required_fw",
    "torch._functorch.partitioners:choose_saved_values_set",
    "torch._functorch.partitioners:min_cut_rematerialization_partition",
    "torch._guards:TracingContext.try_get",
    "torch._inductor.config:custom_partitioner_fn",
    "torch._inductor.custom_graph_pass:CustomPartitionerFn",
    "torch._inductor.output_code:CompiledFxGraph.__call__",
)

# In a graph's generated code: ops that may write to any argument, calls of PyTorch's own kernels,
# and generated kernels whose bits vary.
_FOREIGN = re.compile(r"torch\.ops\.(?!aten\.|prims\.|inductor\._|mkl)\w+\.")
_CALL = re.compile(r"^[^#\n]*?\b(?:aten|extern_kernels)\.(\w+)(?:\.(\w+))?\(", re.MULTILINE)
_RACY = re.compile(
    r"atomic_\w+[(<]|decoupled_lookback|transposed=True"
    r"|aten\.(_unsafe_)?(index_(put|add|copy|reduce)|scatter|put\b|max_unpool)"
)
_RANDOM = re.compile(r"aten\.rand|dropout")

# Ops whose subgraphs are partitioned by themselves.
_NESTING = (
    "associative_scan",
    "invoke_subgraph",
    "local_map_hop",
    "map_impl",
    "scan",
    "while_loop",
)


class CompileWarning(UserWarning):
    """A compiled model is planned for less well than it could be, or runs otherwise than asked."""


def warn_of_fault(doing: str, error: Exception) -> None:
    """A partition is only advice, so a failure to choose one must not stop the training."""
    warn(
        f"Lowtide could not {doing}, so the region keeps the partition that it has, and the step "
        f"may be slower or larger than it need be. {type(error).__name__}: {error}",
        CompileWarning,
    )


def untraced(function: Function) -> Function:
    """Dynamo compiles neither the function's frame nor any below, unless it inlines the call."""
    with contextlib.suppress(AttributeError):  # It is reported if a model is compiled.
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_tracing() -> bool:
    return torch._guards.TracingContext.try_get() is not None


def under_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def expression(size: int | torch.SymInt) -> Any:
    """An int, or a SymPy expression."""
    return size if isinstance(size, int) else size.node.expr


@dataclasses.dataclass
class Question:
    """What the partitioner is asked: which nodes of `graph` to save."""

    graph: fx.Graph
    forward: set[fx.Node]
    backward: set[fx.Node]  # The rest may go to either side.
    parameters: set[fx.Node]
    own: list[fx.Node]  # PyTorch's answer.
    writes_afterwards: bool  # Some inputs are written once the graph has returned.


Answer = Callable[[Question], list[fx.Node]]


class Source:
    """A graph from Dynamo, kept so that it can be compiled again with another partition."""

    def __init__(self, backend: Any, graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
        context = torch._guards.TracingContext.get()
        assert context.fake_mode is not None
        self._backend, self._graph = backend, _copy(graph)
        self._fake_mode: Any = context.fake_mode
        self._inputs = [self._fake(each, context) for each in inputs]
        self._guards_before: int | None = None
        # Where the arguments have the value of each dynamic size.
        self.symbols = {
            index: each.node.expr
            for index, each in enumerate(inputs)
            if isinstance(each, torch.SymInt) and each.node.expr.is_Symbol
        }
        self.hints = tuple(int(inputs[index].node.hint or 1) for index in self.symbols)
        tensors = [each for each in self._inputs if isinstance(each, torch.Tensor)]
        self.device = max((each.device for each in tensors), key=str, default=torch.device("cpu"))
        autocast = torch.is_autocast_enabled(self.device.type)
        self.text = repr(
            (
                [
                    (node.name, [each.name for each in node.all_input_nodes])
                    for node in graph.graph.nodes
                ],
                [(each.dtype, each.shape, each.requires_grad) for each in tensors],
                autocast and torch.get_autocast_dtype(self.device.type),
            )
        )

    def _fake(self, value: Any, context: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        symbolic = context.tensor_to_context.get(value)
        source = symbolic and symbolic.tensor_source
        return self._fake_mode.from_tensor(
            value, symbolic_context=symbolic, source=source, trace=False
        )

    def compile_first(
        self, graph: fx.GraphModule, inputs: Sequence[Any], answer: Answer, key: str | None
    ) -> Compiled:
        """While Dynamo waits, so that it guards whatever Inductor assumes of the sizes."""
        compiled = self._compile(graph, inputs, answer, key)
        self._guards_before = len(self._fake_mode.shape_env.guards)
        return compiled

    def compile_again(self, answer: Answer, key: str | None) -> tuple[Compiled, list[Any]]:
        """Also gives the conditions on the sizes under which the result is right."""
        from torch._dynamo.convert_frame import compile_lock

        shapes = self._fake_mode.shape_env
        with (
            compile_lock,
            torch._guards.tracing(torch._guards.TracingContext(self._fake_mode)),
            _replaced(shapes, "frozen", False),
            torch.random.fork_rng([self.device] if self.device.type == "cuda" else []),
        ):
            compiled = self._compile(_copy(self._graph), self._inputs, answer, key)
        return compiled, [guard.expr for guard in shapes.guards[self._guards_before :]]

    def _compile(
        self, graph: fx.GraphModule, inputs: Sequence[Any], answer: Answer, key: str | None
    ) -> Compiled:
        """`key` stands for the answer in PyTorch's cache. Without one, `answer` is always asked."""
        with contextlib.ExitStack() as stack:
            if key is None:
                stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
                stack.enter_context(_answering(answer))
            elif key:
                partitioner = _partitioner_class()(answer, key)
                stack.enter_context(torch._inductor.config.patch(custom_partitioner_fn=partitioner))
            return _core.unintercepted(lambda: self._backend(graph, list(inputs)))


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _copy(graph: fx.GraphModule) -> fx.GraphModule:
    """With what tells parameters from other inputs, and without the real tensors."""
    copied = copy.deepcopy(graph)
    for name in ("_param_name_to_source", "_source_to_user_stacks"):
        if hasattr(graph, name):
            setattr(copied, name, getattr(graph, name))
    for node, twin in zip(graph.graph.nodes, copied.graph.nodes, strict=True):
        twin.meta.pop("grapharg", None)
        if hasattr(node, "_dynamo_source"):
            twin._dynamo_source = node._dynamo_source
    return copied


@contextlib.contextmanager
def _answering(answer: Answer) -> Iterator[None]:
    """Replaces only the choice of saved values: how the graph is then cut remains PyTorch's."""
    from torch._functorch import partitioners

    own_answer = partitioners.choose_saved_values_set

    def choose(graph: fx.Graph, info: Any, *args: Any, **kwargs: Any) -> list[fx.Node]:
        results = {type(each).__name__ for each in graph.output_node().meta["desc"]}
        return answer(
            Question(
                graph,
                forward={node for node in graph.nodes if info.is_required_fw(node)},
                backward=set(info.required_bw_nodes),
                parameters=set(info.static_lifetime_input_nodes),
                own=own_answer(graph, info, *args, **kwargs),
                writes_afterwards="InputMutationAOTOutput" in results,
            )
        )

    with _replaced(partitioners, "choose_saved_values_set", choose):
        yield


@functools.cache
def _partitioner_class() -> Any:
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._inductor.custom_graph_pass import CustomPartitionerFn

    class LowtidePartitioner(CustomPartitionerFn):
        def __init__(self, answer: Answer, key: str) -> None:
            self._answer, self._key = answer, key

        def __call__(self, gm: fx.GraphModule, joint_inputs: Any, **options: Any) -> Any:
            with _answering(self._answer):
                return min_cut_rematerialization_partition(gm, joint_inputs, **options)

        def uuid(self) -> str:
            return self._key

        def __reduce__(self) -> tuple[Any, ...]:  # Cache keys are made by pickling the settings.
            return str, (self._key,)

        def __deepcopy__(self, _: object) -> "LowtidePartitioner":
            return self

    return LowtidePartitioner


def _repeats(graph: Any) -> bool:
    """Whether a second run of the graph's code gives the same bits."""
    source = graph.source_code
    calls = set(_CALL.findall(source))
    names = {name for name, _ in calls}
    on_gpu = "cuda" in graph.device_types
    return not (
        _RACY.search(source)
        # Only one device's random state is kept for a rerun.
        or (len(graph.device_types) > 1 and _RANDOM.search(source))
        or (on_gpu and "convolution" in names and _core.searches_convolutions())
    ) and all(_core.always_repeats(name, "" if kind == "default" else kind) for name, kind in calls)


def _describe(graph: Any) -> _core.Code:
    kind = _core.Pass.FORWARD
    if graph.fx_kwargs.get("is_backward"):
        kind = _core.Pass.BACKWARD
    elif graph.fx_kwargs.get("is_inference"):
        kind = _core.Pass.INFERENCE
    unrepeatable = kind == _core.Pass.FORWARD and not _repeats(graph)
    foreign = unrepeatable or bool(_FOREIGN.search(graph.source_code))
    return _core.Code(kind, sorted(graph.mutated_input_idxs), foreign)


def _lacking() -> str | None:
    for name in _NAMES:
        try:
            pkgutil.resolve_name(name)
        except (AttributeError, ImportError):
            return name.replace(":", ".")
    return None


def _warn_of_version(name: str) -> None:
    warn(
        f"torch {torch.__version__} has no {name}, so Lowtide cannot plan inside torch.compile's "
        "regions. It can only swap what they save, and a whole-model graph may pass the budget. "
        "Update Lowtide, or use a torch that docs/install.md lists.",
        CompileWarning,
    )


def _without_cuda_graphs(wrapper: Any) -> Any:
    if not wrapper.config.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs):
        return wrapper
    warn(
        "CUDA graphs keep their memory in a pool of their own, from which nothing can be evicted, "
        "so Lowtide compiles without them. Use torch.compile's default mode, or "
        '"max-autotune-no-cudagraphs".',
        CompileWarning,
    )
    wrapper = copy.copy(wrapper)
    wrapper.config = {**wrapper.config, "triton.cudagraphs": False}
    return wrapper


def _guard_on_being_followed() -> None:
    """A model is compiled anew for a limit, and goes back to its own code afterwards."""
    from torch._dynamo import guards, source

    core = source.AttrSource(source.ImportSource(__package__), "_core")
    followed = source.CallFunctionNoArgsSource(source.AttrSource(core, "intercepting"))
    guards.install_guard(followed.make_guard(guards.GuardBuilder.CONSTANT_MATCH))


def install(
    make_region: Callable[[Source, fx.GraphModule, Sequence[Any]], Compiled],
    before_forward: Callable[[], None],
) -> None:
    """Sends training graphs to `make_region`, and each run of Inductor's code to the runtime."""
    wrapper_class: Any = getattr(torch, "_TorchCompileInductorWrapper", None)
    if wrapper_class is None:
        _warn_of_version("torch._TorchCompileInductorWrapper")
        return
    compile_plainly = wrapper_class.__call__

    @functools.cache
    def follow_code() -> None:
        graph_class: Any = torch._inductor.output_code.CompiledFxGraph
        call_plainly = graph_class.__call__
        codes: dict[tuple[str, bool], _core.Code] = {}

        @untraced
        def run(graph: Any, arguments: list[Any]) -> Any:  # A rerun may come from any frame.
            return call_plainly(graph, arguments)

        @untraced
        def call(graph: Any, arguments: list[Any]) -> Any:
            if not _core.intercepting():
                return call_plainly(graph, arguments)
            key = graph.cache_key, _core.searches_convolutions()
            if key not in codes:
                codes[key] = _describe(graph)
            if codes[key].kind == _core.Pass.FORWARD:
                before_forward()
            return codes[key].launch(functools.partial(run, graph), arguments)

        graph_class.__call__ = call

    def compile_graph(wrapper: Any, graph: Any, inputs: Sequence[Any], **options: Any) -> Any:
        lacking = _lacking()
        if not lacking and is_tracing():
            _guard_on_being_followed()
        if not _core.intercepting():
            return compile_plainly(wrapper, graph, inputs, **options)
        if lacking:
            _warn_of_version(lacking)
            return compile_plainly(wrapper, graph, inputs, **options)
        follow_code()
        backend = functools.partial(compile_plainly, _without_cuda_graphs(wrapper), **options)
        partitioner = torch._inductor.config.custom_partitioner_fn
        if (
            not torch.is_grad_enabled()
            or wrapper.config.get("custom_partitioner_fn", partitioner) is not None
            or not is_tracing()
            or any(getattr(node.target, "__name__", "") in _NESTING for node in graph.graph.nodes)
        ):
            return _core.unintercepted(lambda: backend(graph, inputs))
        try:
            source = _core.unintercepted(lambda: Source(backend, graph, inputs))
        except Exception as error:
            warn_of_fault("keep a region's graph", error)
            return _core.unintercepted(lambda: backend(graph, inputs))
        return make_region(source, graph, inputs)

    wrapper_class.__call__ = compile_graph
    if "torch._dynamo" in sys.modules:  # What it has compiled so far has no such guard.
        torch._dynamo.reset_code_caches()
