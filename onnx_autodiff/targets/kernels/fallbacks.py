"""What a user should know of the nodes that a runtime does not take."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.graph.marks import is_ours, origin_of
from onnx_autodiff.graph.scopes import all_graphs, all_nodes, operator_name, reads, standard, subgraphs
from onnx_autodiff.graph.traits import DEQUANTIZERS
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.targets.kernels.table import Kernels


@dataclass(frozen=True)
class Fallback:
    """Nodes that a runtime does not take, all for one reason. If they are `added`, `nodes` says what each is for."""

    runtime: str
    operator: str
    reason: str
    added: bool
    nodes: list[str]


def fallbacks(model: ir.Model, table: Kernels) -> list[Fallback]:
    """The source's come first. The model's values must have their facts."""
    groups: dict[tuple[bool, str, str], list[str]] = defaultdict(list)
    harmless = harmless_nodes(model) if table.has_cpu else set()
    for node, reason in table.gaps(model).items():
        if node not in harmless:
            groups[is_ours(node), operator_name(node), reason].append(origin_of(node))
    return [Fallback(table.name, op, why, added, names) for (added, op, why), names in sorted(groups.items())]


def harmless_nodes(model: ir.Model) -> set[ir.Node]:
    """The nodes that onnxruntime folds or removes as it loads, and the arithmetic on sizes that it keeps on the CPU."""
    nodes, found = all_nodes(model), set()
    constants = {x for graph in all_graphs(model) for x in graph.initializers.values() if not x.is_graph_input()}
    sizes = {x for loop in standard(nodes, "Loop") for x in subgraphs(loop)[0].inputs[:2]}
    for node in nodes:
        operands = set(reads(node)) - constants
        if not operands and operator_name(node) not in DEQUANTIZERS and not node.op_type.startswith("Random"):
            constants.update(node.outputs)
        elif node.op_type == "Shape" or (operands <= sizes and not _gives_floats(node)):
            sizes.update(node.outputs)
        elif node.op_type != "Identity":
            continue
        found.add(node)
    return found


def _gives_floats(node: ir.Node) -> bool:
    """More than a few, such as a count to divide by or the scales of a Resize."""
    return any(facts.is_float and facts.items is None for facts in map(facts_of, node.outputs[:1]))
