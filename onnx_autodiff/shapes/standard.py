"""ONNX's own inference, one node at a time, for the operators that have no shape rule here."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from onnx_autodiff.graph.schemas import schema_of
from onnx_autodiff.graph.scopes import subgraphs
from onnx_autodiff.shapes.dims import Dim, fresh
from onnx_autodiff.shapes.facts import Facts, Kind, of_type

_FAILURES = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError)


def ask_onnx(node: ir.Node, inputs: Sequence[Facts | None], opsets: Mapping[str, int]) -> list[Facts | None]:
    """The facts of each output, or None where ONNX does not even know the type."""
    schema = schema_of(node, opsets)
    if schema is None or subgraphs(node):
        return [None] * len(node.outputs)
    present = {f"in{index}": facts for index, facts in enumerate(inputs) if facts is not None}
    proto = anonymous(node, (a for a in node.attributes.values() if a.name in schema.attributes))
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    symbols: dict[Dim, str] = {}
    # If the shapes do not fit the node, the types alone still decide the results' types.
    for known in (present, {name: Facts(facts.dtype, kind=facts.kind) for name, facts in present.items()}):
        types = {name: _type_proto(facts, symbols) for name, facts in known.items()}
        data = {name: _tensor_proto(facts) for name, facts in known.items() if _is_constant(facts)}
        try:
            answers = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=imports)
        except _FAILURES:
            continue
        dims = {name: dim for dim, name in symbols.items()}
        return [_facts(answers.get(name), dims) for name in proto.output]
    return [None] * len(node.outputs)


def anonymous(node: ir.Node, attributes: Iterable[ir.Attr]) -> onnx.NodeProto:
    """`node` with these attributes, and with its inputs and outputs named by their positions."""
    return onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        input=["" if value is None else f"in{index}" for index, value in enumerate(node.inputs)],
        output=[f"out{index}" for index in range(len(node.outputs))],
        attribute=map(ir.serde.serialize_attribute, attributes),
    )


def _is_constant(facts: Facts) -> bool:
    return facts.content is not None and facts.numbers is not None


def _tensor_proto(facts: Facts) -> onnx.TensorProto:
    return onnx.numpy_helper.from_array(np.asarray(facts.content).astype(facts.dtype.numpy()))


def _type_proto(facts: Facts, symbols: dict[Dim, str]) -> onnx.TypeProto:
    proto = onnx.TypeProto()
    if facts.kind is not Kind.TENSOR:
        ir.serde.serialize_type_into(proto, facts.ir_type())
        return proto
    proto.tensor_type.elem_type = facts.dtype
    if facts.shape is not None:
        proto.tensor_type.shape.SetInParent()
        for dim in facts.shape:
            if isinstance(dim, int):
                proto.tensor_type.shape.dim.add(dim_value=dim)
            else:
                proto.tensor_type.shape.dim.add(dim_param=symbols.setdefault(dim, f"s{len(symbols)}"))
    return proto


def _facts(proto: onnx.TypeProto | None, dims: dict[str, Dim]) -> Facts | None:
    if proto is None:
        return None
    if proto.HasField("map_type") or proto.sequence_type.elem_type.HasField("map_type"):
        return Facts(ir.DataType.UNDEFINED, kind=Kind.OTHER)
    declared = ir.serde.deserialize_type_proto_for_type(proto)
    if declared is None:
        return None
    if not proto.tensor_type.HasField("shape"):
        return of_type(declared)
    # A size of 0 is not believed: some inference functions compute with a symbolic size as if it were 0.
    shape = [d.dim_value if d.dim_value > 0 else dims.get(d.dim_param) or fresh() for d in proto.tensor_type.shape.dim]
    return of_type(declared, shape)
