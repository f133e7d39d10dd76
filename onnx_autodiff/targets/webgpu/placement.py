"""Computing on the device what would otherwise be computed on the host and copied over.

Sizes live on the host, and so does all that is in int64, for which WebGPU has no arithmetic. Where a node of ours on
the device reads such a value, as a mask, an index or a count, it gets a *twin* to read instead: the same computation in
int32, on the device. Range is the way in, since it takes its bounds from the host and writes on the device.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator

import numpy as np
import onnx_ir as ir

from onnx_autodiff.emit.arrays import reshape, scalar, shape_of
from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.rewrite import rewrite
from onnx_autodiff.emit.tensor import Operator, Tensor, constant, op
from onnx_autodiff.graph.edit import graph_of
from onnx_autodiff.graph.marks import is_disposable, is_ours
from onnx_autodiff.graph.scopes import CONTROL_FLOW, all_nodes, input_of
from onnx_autodiff.graph.tensors import read, stored_tensor
from onnx_autodiff.graph.traits import COMPARISONS, ELEMENTWISE, REARRANGING, REDUCTIONS, RESHAPES, SHAPE_READERS
from onnx_autodiff.graph.walks import closure
from onnx_autodiff.passes.dce import erase_dead_code
from onnx_autodiff.shapes.facts import Kind, facts_of
from onnx_autodiff.targets.webgpu.uploads import hidden

BOOL, INT32, INT64 = ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64

# How many of an operator's first inputs it reads on the device. The rest are settings, which the host reads.
_OPERANDS = {
    **dict.fromkeys([*SHAPE_READERS, *CONTROL_FLOW, "Range", "ConstantOfShape"], 0),
    **dict.fromkeys([*RESHAPES, *REDUCTIONS, "Expand", "Tile", "Slice", "Split", "Pad", "Resize", "DFT"], 1),
    **dict.fromkeys(["CumSum", "TopK", "Trilu"], 1),
}
_TWIN = "onnx_autodiff.webgpu.twin"  # In the meta of a node that is on the device whatever it reads
_TAKING_INDICES = frozenset(["Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"])
_IN_32_BITS = ELEMENTWISE | COMPARISONS | REARRANGING | {"Gather", "GatherND", "Concat", "Range", "ConstantOfShape"}
_ON_BITS: dict[str, Callable[..., Tensor]] = {
    **{operator: Operator(operator) for operator in (*RESHAPES, "Concat", "Gather", "Cast")},
    "Not": lambda bit: 1 - bit,
    "And": op.Mul,
    "Or": op.Add,
}


def on_the_host(nodes: Iterable[ir.Node]) -> set[ir.Node]:
    """The nodes that give int64, and those of ours that compute from nothing but such values and constants."""
    hosted: set[ir.Node] = set()
    folded: set[ir.Node | None] = set()

    def is_constant(x: ir.Value | None) -> bool:
        return x is None or x.producer() in folded or (x.is_initializer() and not x.is_graph_input())

    for node in nodes:
        if _TWIN in node.meta or node.op_type in CONTROL_FLOW:
            continue
        if all(map(is_constant, node.inputs)):
            folded.add(node)
        result = node.outputs[0]
        operands = [x for index, x in _operands(node) if not is_constant(x) and not _is_index(node, index)]
        follows = is_disposable(node) and operands and all(_is_hosted(x, hosted) for x in operands)
        is_result = result.is_graph_output() and facts_of(result).is_float and node.op_type != "Cast"
        is_integer = facts_of(result).dtype == INT64 and node.op_type != "Constant"
        if is_integer or node.op_type == "ConstantOfShape" or (follows and not is_result):
            hosted.add(node)
    return hosted


def keep_on_device(model: ir.Model) -> None:
    nodes = all_nodes(model)
    hosted = on_the_host(nodes)
    readers = {
        node: uses
        for node in nodes
        if is_ours(node) and node not in hosted
        if (uses := [(index, x) for index, x in _operands(node) if _is_hosted(x, hosted)])
    }

    def redone(values: Iterable[tuple[int, ir.Value]]) -> list[ir.Node]:
        return [node for _, x in values if (node := x.producer()) and node in hosted and _can_be_redone(node)]

    wanted = closure(redone(use for uses in readers.values() for use in uses), lambda node: redone(_operands(node)))
    builders: dict[ir.Graph, Builder] = {}
    twins: dict[ir.Value, Tensor] = {}

    def twin(node: ir.Node, index: int, x: ir.Value) -> Tensor:
        if _is_index(node, index):
            # Indices may stay in int64, and those of the source are on the device already.
            if x not in twins and not (_is_one_integer(x) and x.producer() in hosted and is_ours(x.producer())):
                return Tensor(x)
            if node.op_type.endswith("ND"):  # These take nothing else.
                return Tensor(x)
        return twins[x] if x in twins else _brought_over(Tensor(x), hosted)

    for node in (node for node in nodes if node in wanted or node in readers):
        graph = graph_of(node)
        builder = builders.get(graph) or builders.setdefault(graph, Builder(model, graph))
        with builder.working_for(node, "device", before=node):
            if node in wanted:
                operands = {index: twin(node, index, x) for index, x in _operands(node)}
                twins[node.outputs[0]] = _marked(_redone(node, operands))
            for index, x in readers.get(node, ()):
                if facts_of(x).dtype != INT64 or _is_index(node, index):
                    node.replace_input_with(index, twin(node, index, x).value)
    if readers:
        erase_dead_code(model)


def keep_on_host(model: ir.Model) -> None:
    """What is left on the host is needed there, so it is done in int64 or on sequences, which no provider claims."""
    hosted = on_the_host(nodes := all_nodes(model))
    logic = [node for node in nodes if node in hosted and is_disposable(node) and node.op_type in _ON_BITS]
    rewrite(model, logic, "host", _on_bits)


def _on_bits(n: Call) -> Tensor | None:
    if n.output.facts.is_float and n.node.op_type == "Concat":  # As of the scales of a Resize
        return op.ConcatFromSequence.outputs([n.output.facts], op.SequenceConstruct(*n.inputs), axis=n.int("axis"))[0]
    if n.inputs[0].dtype != BOOL or n.output.dtype not in (BOOL, INT64):
        return None
    bits = [op.Where(x, constant(1), 0) if x.dtype == BOOL else x for x in n.inputs]
    result = _ON_BITS[n.node.op_type](*bits, **n.node.attributes)
    return result if n.output.dtype == INT64 else result > 0


def _operands(node: ir.Node) -> Iterator[tuple[int, ir.Value]]:
    return ((index, x) for index, x in enumerate(node.inputs[: _OPERANDS.get(node.op_type)]) if x is not None)


def _is_index(node: ir.Node, index: int) -> bool:
    return index == 1 and node.op_type in _TAKING_INDICES


def _is_hosted(x: ir.Value, hosted: Container[ir.Node | None]) -> bool:
    return x.producer() in hosted or facts_of(x).dtype == INT64


def _is_one_integer(x: ir.Value) -> bool:
    return facts_of(x).dtype in (INT32, INT64) and facts_of(x).kind is Kind.TENSOR and len(facts_of(x).items or ()) == 1


def _can_be_redone(node: ir.Node) -> bool:
    """The source's integers may need all their bits, and a single size is sooner brought over than computed."""
    result, *others = node.outputs
    facts = [facts_of(result), *(facts_of(x) for index, x in _operands(node) if not _is_index(node, index))]
    if others or node.domain or not is_disposable(node) or any(f.kind is not Kind.TENSOR for f in facts):
        return False
    if _is_one_integer(result) and facts[0].content is not None:
        return False
    return node.op_type in _IN_32_BITS or all(f.dtype != INT64 for f in facts)


def _redone(node: ir.Node, operands: dict[int, Tensor]) -> Tensor:
    inputs = [None if x is None else operands.get(index, Tensor(x)) for index, x in enumerate(node.inputs)]
    facts = facts_of(node.outputs[0])
    facts = facts.shaped(facts.shape, INT32 if facts.dtype == INT64 else facts.dtype)
    if node.op_type in ("Cast", "CastLike"):
        return operands[0].cast(facts.dtype)
    if node.op_type == "ConstantOfShape":
        fill = node.attributes["value"].as_tensor().numpy().reshape(()) if node.attributes else 0
        return op.Expand.outputs([facts], constant(fill, facts.dtype), *inputs)[0]
    if node.op_type == "Range":
        inputs = [Tensor(input_of(node, index)).cast(facts.dtype) for index in range(3)]
    return Operator(node.op_type).outputs([facts], *inputs, **node.attributes)[0]


def _marked(twin: Tensor) -> Tensor:
    if node := twin.value.producer():
        node.meta[_TWIN] = True
    return twin


def _uploaded(x: Tensor) -> Tensor:
    return _marked(op.Reshape(_marked(hidden(x).cast(INT32)), shape_of(x), allowzero=1))


def _brought_over(x: Tensor, hosted: Container[ir.Node | None]) -> Tensor:
    if (stored := stored_tensor(x.value)) is not None and x.dtype == INT64:
        return constant(np.clip(read(stored), INT32.min, INT32.max), INT32)
    if stored is not None or not _is_hosted(x.value, hosted) or not _is_one_integer(x.value):
        return _uploaded(x) if x.dtype == INT64 else x
    start = scalar(x).cast(INT64)
    single = op.Range.outputs([x.facts.shaped([1], INT32)], start.cast(INT32), (start + 1).cast(INT32), 1)[0]
    return reshape(single, [1] * (x.rank or 0))
