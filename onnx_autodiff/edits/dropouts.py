"""Putting back the Dropout nodes that an exporter left out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.edits.outline import Outline
from onnx_autodiff.edits.patch import Patch
from onnx_autodiff.graph.edit import graph_of, replace_output
from onnx_autodiff.graph.marks import origin_of
from onnx_autodiff.graph.scopes import final_uses, made_by, producer_of, value_names, values_by_name


@dataclass(frozen=True)
class Dropouts:
    """A Dropout behind each of these values."""

    values: Sequence[str]
    ratio: float

    def apply(self, source: ir.Model) -> None:
        names, values = value_names(source.graph), values_by_name(source.graph)
        for value in (values[name] for name in self.values):
            maker, whole = producer_of(value), ir.Value(name=names.claim(f"{value.name}/whole"))
            replace_output(value, whole)
            emit = Patch(names, f"{origin_of(maker)}/dropout")
            replace_output(emit.dropout(whole, self.ratio, source.opset_imports[""]), value)
            graph_of(maker).insert_after(maker, emit.nodes)


def usual_places(outline: Outline) -> list[ir.Value]:
    """Those that have no Dropout yet."""
    return [
        value
        for value in dict.fromkeys(_places(outline))
        if value.producer() is not None and not made_by(value, "Dropout")
        if not any(node.op_type == "Dropout" for node in value.consumers())
    ]


def _places(outline: Outline) -> Iterator[ir.Value]:
    """A transformer drops its embeddings, its attention weights and each branch. Any model drops before its head."""
    is_first = True
    for node in outline.source.graph:
        if node.op_type == "Softmax":
            readers = final_uses(node.outputs[0], outline.source)
            if any(reader.op_type == "MatMul" and not index for reader, index in readers):
                yield node.outputs[0]
        operands = [x for x in node.inputs if x is not None and x in outline.varying]
        if node.op_type == "Add" and len(operands) == 2:
            branches = [x for x in operands if (layer := outline.layer_behind(x)) and len(layer.shape) == 2]
            if len(branches) == 1:
                yield from operands if is_first else branches
                is_first = False
    if outline.last_layer is not None:
        yield outline.last_layer.operand
