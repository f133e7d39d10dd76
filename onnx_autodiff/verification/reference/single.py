"""One node on its own: as an onnxruntime session, or as the function body that ONNX defines for it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from onnx_autodiff.backends.session import Runtime, Session
from onnx_autodiff.graph.attributes import Attributes
from onnx_autodiff.graph.schemas import attribute_defaults
from onnx_autodiff.graph.scopes import walk
from onnx_autodiff.verification.values import Datum

_IR_VERSION = 11


class NodeSession:
    """A node in a model of its own, typed for these inputs and for any shapes."""

    def __init__(self, n: Attributes, opsets: dict[str, int], inputs: Sequence[Datum], runtime: Runtime) -> None:
        node = _anonymous(n.node, inputs)
        is_random = "seed" in n.node.attributes
        if n.node.op_type == "Dropout":
            node.output[:] = ["y0", "y1"]  # A replay needs the mask.
        self._outputs = list(node.output)
        declared = [helper.make_value_info(name, _type_of(x)) for name, x in zip(node.input, inputs) if name]
        graph = helper.make_graph([node], "node", declared, [onnx.ValueInfoProto(name=y) for y in node.output if y])
        imports = [helper.make_opsetid(domain, opsets[domain]) for domain in sorted({"", node.domain} & set(opsets))]
        model = helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION).SerializeToString()
        # The provider's kernels are under test, but only it draws as it does in the models.
        shared = functools.partial(_shared_session, model)
        self._session = Session(model, runtime) if is_random else runtime.preferring_cpu(shared)

    def __call__(self, inputs: Sequence[Datum]) -> list[Datum]:
        results = self._session.run({f"x{index}": x for index, x in enumerate(inputs) if x is not None})
        return [results.get(name) for name in self._outputs]


_shared_session = functools.lru_cache(maxsize=1024)(Session)


def function_body(n: Attributes, opset: int, inputs: Sequence[Datum]) -> ir.Graph | None:
    schema = n.schema
    if schema is None:
        return None
    if versions := [v for v in schema.context_dependent_function_opset_versions if v <= opset]:  # type: ignore[attr-defined]
        types = [(onnx.TypeProto() if x is None else _type_of(x, x.shape)).SerializeToString() for x in inputs]
        node = _anonymous(n.node, inputs).SerializeToString()
        text = schema.get_context_dependent_function_with_opset_version(max(versions), node, types)  # type: ignore[attr-defined]
    elif versions := [v for v in schema.function_opset_versions if v <= opset]:  # type: ignore[attr-defined]
        text = schema.get_function_with_opset_version(max(versions))  # type: ignore[attr-defined]
    else:
        return None
    function = onnx.FunctionProto.FromString(text)
    if not function.node:
        return None
    produced = {name for node in function.node for name in node.output}
    function.node.extend(helper.make_node("Optional", [], [name]) for name in function.output if name not in produced)
    body = ir.serde.deserialize_function(function).graph
    given = {**attribute_defaults(schema), **n.node.attributes}
    for inner in walk(body):
        for reference in [attribute for attribute in inner.attributes.values() if attribute.is_ref()]:
            del inner.attributes[reference.name]
            if (bound := given.get(reference.ref_attr_name or "")) is not None:
                inner.attributes.add(ir.Attr(reference.name, bound.type, bound.value))
    return body


def _anonymous(node: ir.Node, inputs: Sequence[Datum]) -> onnx.NodeProto:
    """Without its names, so that equal nodes share a session."""
    proto = helper.make_node(
        node.op_type,
        ["" if x is None else f"x{index}" for index, x in enumerate(inputs)],
        [f"y{index}" if value.name else "" for index, value in enumerate(node.outputs)],
        domain=node.domain,
    )
    # Inputs of rank 4 have their heads apart already, but Attention's function body would go by these attributes.
    ignored = ("q_num_heads", "kv_num_heads") if node.op_type == "Attention" and inputs[0].ndim == 4 else ()
    proto.attribute.extend(ir.serde.serialize_attribute(a) for a in node.attributes.values() if a.name not in ignored)
    return proto


def _type_of(datum: Datum, shape: Sequence[int] | None = None) -> onnx.TypeProto:
    if isinstance(datum, list):
        return helper.make_sequence_type_proto(_type_of(datum[0] if datum else np.zeros(0)))
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(datum.dtype), shape)
