"""A compiled region's joint FX graph, as the C++ planner takes it."""

import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from . import _core, _timing
from ._inductor import Question, expression

Sizes = tuple[int, ...]  # The values of a region's dynamic sizes.
Saved = tuple[str, ...] | None  # The nodes that a partition saves. None is PyTorch's own choice.

# What Inductor fuses, beyond the ops that are tagged as pointwise.
_POINTWISE = (
    *("arange", "full", "iota", "scalar_tensor", "fma", "convert_element_type", "_to_copy"),
    *("cat", "clone", "constant_pad_nd", "copy", "flip", "repeat", "select_scatter"),
    *("slice_scatter", "embedding", "gather", "index", "_unsafe_index", "inductor_lookup_seed"),
    "_low_memory_max_pool_offsets_to_indices",
)
_REDUCTIONS = (
    *("amax", "amin", "any", "argmax", "argmin", "max", "mean", "min", "prod", "sum", "var"),
    *("var_mean", "prepare_softmax_online", "_low_memory_max_pool_with_offsets"),
)
_FUSIONS = (
    dict.fromkeys(_POINTWISE, _core.Fusion.POINTWISE)
    | dict.fromkeys(_REDUCTIONS, _core.Fusion.REDUCTION)
    | dict.fromkeys(("inductor_random", "inductor_randint"), _core.Fusion.RANDOM)
)
# Their bits vary, or they write what their schemas do not admit to.
_UNREPEATABLE = ("index_put", "index_add", "scatter_add", "scatter_reduce", "batch_norm", "_rnn")


@dataclasses.dataclass
class _Value:
    name: str
    kind: str
    dtype: str
    size: Any  # In bytes: an int, or an expression of the dynamic sizes.
    saved: bool = False
    stable: bool = True
    producer: "_Op | None" = None


@dataclasses.dataclass
class _Op:
    node: fx.Node | None
    forward: bool
    inputs: list[int]
    outputs: list[int] = dataclasses.field(default_factory=list)
    fusion: _core.Fusion = _core.Fusion.NONE
    rerunnable: bool = False
    place: int = 0


class Unsupported(Exception):
    """The graph is left as PyTorch partitions it."""


def _operator(node: fx.Node) -> Any:
    """Its operator, if that is one of PyTorch's own."""
    return node.target if getattr(node.target, "namespace", None) in ("aten", "prims") else None


def _is_view(node: fx.Node) -> bool:
    op = _operator(node)
    return op is not None and (op.is_view or op is torch.ops.aten._unsafe_view.default)


def _fusion(node: fx.Node) -> _core.Fusion:
    if (op := _operator(node)) is None:
        return _core.Fusion.NONE
    tagged = _core.Fusion.POINTWISE if torch.Tag.pointwise in op.tags else _core.Fusion.NONE
    return _FUSIONS.get(op.overloadpacket.__name__, tagged)


def _is_rerunnable(node: fx.Node) -> bool:
    """Inductor's random ops are: they are functions of seeds, which another op draws."""
    op = _operator(node)
    if op is None or op._schema.is_mutable or torch.Tag.nondeterministic_bitwise in op.tags:
        return False
    if node.meta.get("recompute") == CheckpointPolicy.MUST_SAVE:
        return False
    if torch.Tag.nondeterministic_seeded in op.tags:
        arguments = {each.name: each.default_value for each in op._schema.arguments}
        arguments |= dict(zip(arguments, node.args, strict=False)) | dict(node.kwargs)
        return bool(arguments.get("dropout_p") == 0)
    return not any(part in op.name() for part in _UNREPEATABLE)


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _results(node: fx.Node) -> Iterator[fx.Node]:
    if _is_tensor(node):
        yield node
        return
    for user in node.users:
        if user.target is operator.getitem:
            yield from _results(user)


class JointGraph:
    def __init__(self, question: Question, symbols: Sequence[Any], device: torch.device) -> None:
        self._symbols, self._device = symbols, device
        self._values: list[_Value] = []
        self._ops: list[_Op] = []
        ids: dict[fx.Node, int] = {}  # A view has that of its base.
        *nodes, output = question.graph.nodes
        for node in nodes:
            self._add(node, question, ids)

        # What the program gets, it may write to before backward.
        results = [each for each in output.all_input_nodes if each in ids]
        returned = [ids[each] for each in results if each in question.forward]
        for index in returned:
            self._values[index].stable = False
        for node in filter(_is_tensor, question.own):
            value = self._values[ids[node]]
            if value.kind == "gradient":
                raise Unsupported
            value.saved = value.stable = True

        self._ops.sort(key=lambda op: (not op.forward, op.place))
        forward_ops = sum(op.forward for op in self._ops)
        self._ops.insert(forward_ops, _Op(None, True, returned))
        gradients = [ids[each] for each in results if each in question.backward]
        self._ops.append(_Op(None, False, gradients))
        self._by_name = {value.name: index for index, value in enumerate(self._values)}
        self.weigh = functools.lru_cache(maxsize=1024)(self._weigh)

    def _add(self, node: fx.Node, question: Question, ids: dict[fx.Node, int]) -> None:
        policy = node.meta.get("recompute")
        if policy in (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE):
            raise Unsupported  # The model's own checkpointing decides.
        if "c10d" in getattr(node.target, "namespace", ""):
            raise Unsupported  # Ranks that chose otherwise might order their collectives otherwise.
        inputs = list(dict.fromkeys(ids[each] for each in node.all_input_nodes if each in ids))
        if node.op != "call_function":
            kind = "parameter" if node in question.parameters or node.op == "get_attr" else "input"
            if _is_tensor(node):
                given = node in question.backward and node not in question.forward
                ids[node] = self._new_value(node, "gradient" if given else kind)
                self._values[-1].stable = kind == "parameter" or not question.writes_afterwards
            return
        if node.target is operator.getitem or not (results := list(_results(node))):
            return
        if _is_view(node) and inputs:
            ids |= dict.fromkeys(results, inputs[0])
            return

        op = _Op(node, node in question.forward, inputs, [], _fusion(node), _is_rerunnable(node))
        op.place = len(self._ops)
        sources = [self._values[index] for index in inputs]
        if not op.forward and node not in question.backward and op.rerunnable:
            # Only backward reads it, but forward could make it as soon as its inputs are there.
            op.forward = all(source.kind != "gradient" for source in sources)
            if op.forward:
                op.place = max(
                    (each.producer.place for each in sources if each.producer), default=0
                )
        op.rerunnable &= op.forward
        for result in results:
            ids[result] = self._new_value(result, "activation" if op.forward else "gradient")
            self._values[-1].producer = op
            op.outputs.append(ids[result])
        if _operator(node) is not None and _operator(node)._schema.is_mutable and sources:
            sources[0].stable = self._values[-1].stable = False
            self._values[-1].size = 0
        self._ops.append(op)

    def _new_value(self, node: fx.Node, kind: str) -> int:
        tensor = node.meta["val"]
        size = expression(tensor.numel() * tensor.itemsize)
        if not isinstance(size, int) and not size.free_symbols <= set(self._symbols):
            raise Unsupported  # The size follows the data.
        self._values.append(_Value(node.name, kind, str(tensor.dtype).removeprefix("torch."), size))
        return len(self._values) - 1

    def at(self, sizes: Sizes, timed: bool = False) -> _core.Joint:
        """Unless it is timed, each op is taken to cost what it reads and writes."""
        bindings = dict(zip(self._symbols, sizes, strict=True))

        @functools.cache
        def evaluate(size: Any) -> int:
            return size if isinstance(size, int) else int(size.xreplace(bindings))

        speed = 1e12
        if timed:
            made = (evaluate(value.size) for value in self._values if value.kind == "activation")
            speed = _timing.bytes_per_second(self._device, max(made, default=0))
        joint = _core.Joint(self._device, speed)
        for value in self._values:
            joint.add_value(
                value.kind, value.dtype, evaluate(value.size), value.saved, value.stable
            )
        for op in self._ops:
            seconds = 0.0
            if timed and op.node and op.rerunnable and op.fusion == _core.Fusion.NONE:
                seconds = _timing.node_seconds(op.node, lambda size: evaluate(expression(size)))
            joint.add_op(op.forward, op.fusion, op.rerunnable, seconds, op.inputs, op.outputs)
        return joint

    def _weigh(self, saved: Saved, sizes: Sizes) -> _core.Partition:
        return self.at(sizes).weigh(self.indices(saved))

    def parameter_bytes(self) -> int:
        sizes = (value.size for value in self._values if value.kind == "parameter")
        return sum(size for size in sizes if isinstance(size, int))

    def indices(self, saved: Saved) -> list[int] | None:
        return None if saved is None else [self._by_name[n] for n in saved if n in self._by_name]

    def names(self, indices: Sequence[int] | None) -> Saved:
        return None if indices is None else tuple(self._values[index].name for index in indices)

    def answer(self, question: Question, saved: Saved, sizes: Sizes) -> list[fx.Node]:
        """The nodes to save. Names from a stale plan may give a poor partition, not a wrong one."""
        if saved is None:
            return question.own
        values = [self._values[index] for index in self.weigh(saved, sizes).saved]
        if not all(value.stable for value in values):
            return question.own
        names = {value.name for value in values}
        # A number may come as a tensor, which backward reads with no op.
        for node in filter(_is_tensor, question.graph.find_nodes(op="placeholder")):
            value = self._values[self._by_name[node.name]]
            if node.meta["val"].dim() == 0 and value.stable and value.kind == "input":
                names.add(node.name)

        def is_saved(node: fx.Node) -> bool:
            if _is_tensor(node):
                return node.name in names and node.op != "get_attr"
            # Sizes are saved so that backward needs no tensor for its shape. PyTorch drops spares.
            is_size = isinstance(node.meta.get("val"), torch.SymInt)
            given = node.op == "placeholder" or any(map(_is_tensor, node.all_input_nodes))
            return node in question.own or (is_size and given and node in question.forward)

        return list(filter(is_saved, question.graph.nodes))
