"""Reading a table of kernels, and finding the nodes of a model that it does not take."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.graph.schemas import NEWEST_OPSET, schema_for
from onnx_autodiff.graph.scopes import all_nodes
from onnx_autodiff.shapes.facts import facts_of

FIRST_OPSET = 11
# The tables say nothing of other types, such as strings and those of four bits.
TYPES = {dtype.short_name(): dtype for dtype in ir.DataType if dtype <= 13 or dtype == ir.DataType.BFLOAT16}
del TYPES["undefined"], TYPES["s"]

Constraints = Mapping[str, frozenset[ir.DataType]]  # By type variable. One that is left out may be of any type.


@dataclass(frozen=True, eq=False)
class Kernels:
    """What one runtime takes of the standard operators.

    Attributes:
        name: What users call it.
        version: The release that the rows were taken from.
        rows: From types, such as `T=f32,f16 Tind=i64`, to the operators that take just those. `Pad:11-22` is Pad in a
            model of these opsets, and a bare name is an operator at every opset.
        has_cpu: Whether any other node falls back to the CPU. Otherwise the model does not load.
    """

    name: str
    version: str
    rows: Mapping[str, str]
    has_cpu: bool = True

    @functools.cached_property
    def _by_operator(self) -> Mapping[str, Mapping[int, Constraints]]:
        table: dict[str, dict[int, Constraints]] = defaultdict(dict)
        for types, operators in self.rows.items():
            pairs = (entry.split("=") for entry in types.split())
            constraints = {variable: frozenset(TYPES[name] for name in names.split(",")) for variable, names in pairs}
            for operator, _, opsets in (entry.partition(":") for entry in operators.split()):
                first, last = map(int, opsets.split("-")) if opsets else (FIRST_OPSET, NEWEST_OPSET)
                table[operator] |= dict.fromkeys(range(first, last + 1), constraints)
        return dict(table)

    def opsets(self, operator: str) -> Mapping[int, Constraints]:
        """The opsets at which it takes `operator`, and the types at each."""
        return self._by_operator.get(operator, {})

    def gap(self, node: ir.Node, opset: int) -> str | None:
        """Why a standard node that has facts is not taken in a model of this opset, if it is not."""
        operator = "Cast" if node.op_type == "CastLike" else node.op_type  # Runtimes expand it as they load.
        if operator == "Constant":
            return None
        opsets = self.opsets(operator)
        if (constraints := opsets.get(opset)) is None:
            return f"no kernel at opset {opset}" if opsets else "no kernel"
        for variable, dtype in _bound_types(node, opset):
            if dtype in TYPES.values() and dtype not in constraints.get(variable, [dtype]):
                return f"no kernel for {dtype.numpy().name}"
        return None

    def gaps(self, model: ir.Model, opset: int | None = None) -> dict[ir.Node, str]:
        """Each node that is not taken, and why. The model's values must have their facts.

        `opset` is the one that will be written, if that is not yet the model's. Each runtime has its own share of
        Microsoft's operators, which the tables leave out.
        """
        found = {}
        for node in all_nodes(model):
            if not node.domain:
                found[node] = self.gap(node, opset or model.opset_imports[""])
            elif node.domain != "com.microsoft" and node.op_identifier() not in model.functions:
                found[node] = "no kernel"
        return {node: reason for node, reason in found.items() if reason}


def _bound_types(node: ir.Node, opset: int) -> Iterator[tuple[str, ir.DataType]]:
    if (schema := schema_for(node.op_type, opset)) is not None:
        for formals, values in ((schema.inputs, node.inputs), (schema.outputs, node.outputs)):
            # An input that is still an attribute at this opset has no formal.
            for formal, value in zip(formals, values):
                if value is not None and value.name:
                    yield formal.type_str, facts_of(value).dtype
