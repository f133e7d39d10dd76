"""Weights that an exporter merged because they were equal, such as all the zero biases of a fresh model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from onnx_autodiff.graph.edit import erase, redirect
from onnx_autodiff.graph.names import ORIGIN, Namespace
from onnx_autodiff.graph.scopes import defined_in, name_of, nested, operator_name, walk
from onnx_autodiff.graph.tensors import chunks, shallow_copy, stored_tensor
from onnx_autodiff.prepare.hoist import is_ours
from onnx_autodiff.prepare.select import Catalogue
from onnx_autodiff.prepare.weights import final_uses
from onnx_autodiff.shapes.facts import FLOATS
from onnx_autodiff.training.homes import store

Copies = Mapping[str, tuple[ir.Node, int]]  # By the name of each copy that untying makes, who will read it.

_READING_NO_NUMBERS = ("Shape", "Size")


def find_ties(source: ir.Model) -> dict[ir.Value, Copies]:
    """Each stored tensor that is read in several places. The first of them keeps the original."""
    values = [value for graph in nested(source.graph) for value in defined_in(graph)]
    names, order = Namespace(map(name_of, values)), {node: index for index, node in enumerate(walk(source.graph))}
    ties: dict[ir.Value, Copies] = {}
    for value in values:
        if len(value.uses()) > 1 and (tensor := stored_tensor(value)) is not None and not is_ours(value):
            uses = [use for use in value.uses() if use.node.op_type not in _READING_NO_NUMBERS]
            others = sorted(uses, key=lambda use: (_is_alias(use.node), order[use.node], use.idx))[1:]
            if others and tensor.dtype in FLOATS and tensor.shape.rank():
                ties[value] = {
                    name_of(node.outputs[0]) if _is_alias(node) else names.claim(name_of(value)): (node, index)
                    for node, index in others
                }
    return ties


def untie(source: ir.Model, ties: Mapping[ir.Value, Copies]) -> None:
    for value, copies in ties.items():
        tensor = stored_tensor(value)
        assert tensor is not None
        for name, (reader, index) in copies.items():
            copy = store(source, name, shallow_copy(tensor))
            if _is_alias(reader):
                redirect(reader.outputs[0], copy)
                erase(reader)
            else:
                reader.replace_input_with(index, copy)


def is_running_statistic(value: ir.Value, model: ir.Model) -> bool:
    return any(node.op_type == "BatchNormalization" and index > 2 for node, index in final_uses(value, model))


def seemingly_merged(weights: Iterable[ir.Value], catalogue: Catalogue) -> list[ir.Value]:
    """The shared weights that look merged, unlike a tied embedding or a layer that is applied twice."""

    def is_suspect(value: ir.Value) -> bool:
        readers = [
            n for n in value.consumers() if n.op_type not in _READING_NO_NUMBERS and ORIGIN not in n.metadata_props
        ]
        if len(readers) < 2 or (tensor := stored_tensor(value)) is None or tensor.size < 2:
            return False
        if any(map(_is_alias, readers)):
            return True
        modules = {catalogue.module_of(node.outputs[0]) for node in readers}
        if None not in modules:
            return len(modules) > 1 and len({node.op_type for node in readers}) == 1
        numbers = next(chunks(tensor))
        return bool((numbers == numbers[0]).all())

    return [value for value in weights if is_suspect(value)]


def _is_alias(node: ir.Node) -> bool:
    """The TorchScript exporter keeps the name of a merged weight on an Identity."""
    return operator_name(node) == "Identity" and not node.outputs[0].is_graph_output()
