"""One model of an encoder and a decoder, which reads each sequence whole. Its names are those of PyTorch's model."""

from __future__ import annotations

import re

import onnx_ir as ir

from onnx_autodiff.errors import FileError
from onnx_autodiff.graph.edit import copy_graph, copy_nodes, erase, forget_numbers, redirect
from onnx_autodiff.graph.names import CACHE_SWITCH, SCOPES, Namespace
from onnx_autodiff.graph.scopes import defined_in, input_of, is_used, name_of, nested, standard, value_names, walk
from onnx_autodiff.graph.tensors import digest_of, stored_tensor

IN_ENCODER = "onnx_autodiff.in_encoder"  # In a node's meta
DECODER_IDS = "decoder_input_ids"
_MERGED = re.compile(r"_merged_\d+")
_DECODERS_PATH = re.compile(r"['/]((?:\w+[./])*?)decoder['/]")


def joined(encoder: ir.Model | None, decoder: ir.Model) -> ir.Model:
    """It changes `decoder`, and returns it."""
    graph = decoder.graph
    for switch in [node for node in standard(graph, "If") if input_of(node).name == CACHE_SWITCH]:
        _take_first_branch(switch, graph)
    graph.outputs[:] = [value for value in graph.outputs if value.name == "logits"] or list(graph.outputs)
    if encoder is not None:
        _add_encoder(encoder, decoder)
    for value in [value for value in graph.initializers.values() if not is_used(value)]:
        forget_numbers(value)
    graph.inputs[:] = list(filter(is_used, graph.inputs))
    return decoder


def _take_first_branch(switch: ir.Node, graph: ir.Graph) -> None:
    """A merged decoder has one for the first tokens, and one for when there is a cache."""
    branch, names = copy_graph(switch.attributes["else_branch"].as_graph()), Namespace(graph.initializers)
    copies = {value: _stored_in(graph, value, names) for value in branch.initializers.values()}
    graph.insert_before(switch, copy_nodes(branch, copies))
    for output, result in zip(switch.outputs, map(copies.__getitem__, branch.outputs)):
        result.type, result.shape, result.name = output.type, output.shape, output.name
        redirect(output, result)
    erase(switch)
    for node in list(branch):
        erase(node)
    for value in list(filter(is_used, graph.initializers.values())):
        if _MERGED.search(name_of(value)):
            value.name = names.claim(_MERGED.sub("", name_of(value)))


def _add_encoder(encoder: ir.Model, decoder: ir.Model) -> None:
    graph, own = decoder.graph, encoder.graph
    fed, given = ({name_of(value): value for value in inputs} for inputs in (graph.inputs, own.inputs))
    if "encoder_hidden_states" not in fed or encoder.opset_imports.get("") != decoder.opset_imports.get(""):
        raise FileError("the encoder and the decoder do not fit together. Export both again, in one run of Optimum.")
    for name, value in fed.items():
        if not name.startswith(("encoder_", "decoder_", "past")):
            value.name = f"decoder_{name}"
            _tell_sizes_apart(value, own.inputs[0])
    path, names = _encoders_path(graph), value_names(graph)
    copies = {value: ir.Value(name=value.name, type=value.type, shape=value.shape) for value in own.inputs}
    graph.inputs[:0] = list(copies.values())
    for value in (value for inner in nested(own) for value in defined_in(inner) if value not in copies):
        value.name = names.claim(_within(path, name_of(value)))
    tables = {digest_of(tensor): table for table in _tables(graph) if (tensor := stored_tensor(table)) is not None}
    looked_up = {table: tables.get(digest_of(table.const_value)) for table in _tables(own) if table.const_value}
    for value in own.initializers.values():  # An embedding that both have is one parameter.
        copies[value] = looked_up.get(value) or _stored_in(graph, value, Namespace())
    graph.insert_before(graph[0], nodes := copy_nodes(own, copies))
    for node in walk(nodes):
        node.name, node.meta[IN_ENCODER] = _within(path, name_of(node)), True
        if SCOPES in node.metadata_props:
            node.metadata_props[SCOPES] = re.sub(r"'([\w.]+)'", rf"'{path}.\1'", node.metadata_props[SCOPES])
    hidden = next((value for value in own.outputs if value.name and "last_hidden_state" in value.name), own.outputs[0])
    redirect(fed["encoder_hidden_states"], copies[hidden])
    if "encoder_attention_mask" in fed and "attention_mask" in given:
        redirect(fed["encoder_attention_mask"], copies[given["attention_mask"]])
    decoder.opset_imports.update(encoder.opset_imports)
    decoder.functions.update(encoder.functions)
    decoder.ir_version = max(decoder.ir_version, encoder.ir_version)


def _stored_in(graph: ir.Graph, value: ir.Value, names: Namespace) -> ir.Value:
    graph.register_initializer(copy := ir.Value(name=names.claim(name_of(value)), const_value=value.const_value))
    return copy


def _tables(graph: ir.Graph) -> list[ir.Value]:
    tables = map(input_of, standard(graph, "Gather"))
    return [table for table in tables if (tensor := stored_tensor(table)) is not None and tensor.shape.rank() == 2]


def _tell_sizes_apart(value: ir.Value, encoders: ir.Value) -> None:
    """The two have one batch, and sequences of their own, whatever their files call those sizes."""
    if value.shape and encoders.shape and not isinstance(value.shape[0], int):
        later = (
            f"decoder_{size}" if size in encoders.shape and isinstance(size, ir.SymbolicDim) else size
            for size in value.shape[1:]
        )
        value.shape = ir.Shape([encoders.shape[0], *later])


def _encoders_path(decoder: ir.Graph) -> str:
    """An encoder is exported alone, and a decoder as a part of the whole, such as `model.decoder`."""
    found = (_DECODERS_PATH.search(node.metadata_props.get(SCOPES) or name_of(node)) for node in decoder)
    return next((match[1] for match in found if match), "").replace("/", ".") + "encoder"


def _within(path: str, name: str) -> str:
    if name.startswith("/"):
        return f"/{path.replace('.', '/')}{name}"
    return name if "::" in name or not name else f"{path}.{name}"
