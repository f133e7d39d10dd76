"""Stopping at a label that names no class. The CPU's GatherElements does, but a shader reads on."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.arrays import dim, scalar
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.checks import checked
from onnx_autodiff.emit.rewrite import rewrite
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.graph.marks import is_ours
from onnx_autodiff.graph.scopes import input_of, reads, standard
from onnx_autodiff.graph.traits import SHAPE_READERS
from onnx_autodiff.graph.walks import closure
from onnx_autodiff.shapes.facts import facts_of


def check_labels(model: ir.Model) -> None:
    picks = [node for node in standard(model.graph, "GatherElements") if is_ours(node) and _is_fed(input_of(node, 1))]
    rewrite(model, picks, "check", _checked)


def _is_fed(indices: ir.Value) -> bool:
    """They come from no float, so the host has them and the check costs no copy."""

    def sources(value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        return [] if node is None or node.op_type in SHAPE_READERS or facts_of(value).is_float else reads(node)

    found = closure([indices], sources)
    return any(x.is_graph_input() for x in found) and not any(facts_of(x).is_float for x in found)


def _checked(n: Call) -> Tensor:
    (scores, labels), axis = n.inputs, n.int("axis")
    is_class = labels < scalar(dim(scores, axis)).cast(labels.dtype)
    picked = op.GatherElements.outputs([n.output.facts], scores, labels, axis=axis)[0]
    return checked(picked, is_class, "A label is no class. Give labels from 0 to the number of classes less one")
