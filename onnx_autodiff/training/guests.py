"""A guest is another model that a loss runs, with fixed weights: a loss model or a teacher."""

from __future__ import annotations

import base64
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import InlinePass

from onnx_autodiff.emit.control import inline
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.engine.interface import Interface
from onnx_autodiff.errors import FileError, UsageError
from onnx_autodiff.graph import tensors
from onnx_autodiff.graph.edit import copy_model, forget_numbers, hold_in_constant
from onnx_autodiff.graph.load import ModelLike, note_sources, source_files, working_copy
from onnx_autodiff.graph.manifest import Role
from onnx_autodiff.graph.marks import mark_as_ours
from onnx_autodiff.graph.proto import to_proto
from onnx_autodiff.graph.scopes import defined_in, name_of, nested, required_inputs, roots, value_names, walk
from onnx_autodiff.graph.tensors import map_tensors, shallow_copy, stored_tensor, tensor_of
from onnx_autodiff.passes.dce import erase_dead_code
from onnx_autodiff.passes.declare import declare
from onnx_autodiff.prepare.pipeline import prepared_copy
from onnx_autodiff.prepare.weights import stored_floats
from onnx_autodiff.shapes.dims import Dim, fresh
from onnx_autodiff.shapes.facts import FLOATS, Facts, contradict, facts_of
from onnx_autodiff.shapes.infer import infer_graph

_LARGEST_RECORDED = 1024  # Elements
_LEFT_OUT = "stored in the derived model"


def prepared_guest(given: ModelLike) -> ir.Model:
    guest = prepared_copy(InlinePass()(working_copy(given)).model)
    guest.graph.inputs[:] = required_inputs(guest.graph)
    return guest


def adopt(guest: ir.Model, name: str, model: ir.Model) -> None:
    """Give its weights names that `model` has free, and leave nothing in it that tells of another machine."""
    note_sources(model, source_files(guest))
    _forget_annotations(guest)
    taken = value_names(model.graph)
    for value in list(_weights(guest)):
        value.name = taken.claim(f"{name}.{value.name}")


def run(guest: ir.Model, given: Mapping[str, ir.Value], of: str, model: ir.Model, interface: Interface) -> list[Tensor]:
    """Its outputs. The inputs that are not `given` become targets `of` that value."""
    for root in roots(model):  # From the working opset on, a later one only adds.
        root.opset_imports.update({d: max(v, root.opset_imports.get(d, v)) for d, v in guest.opset_imports.items()})
    model.ir_version = max(model.ir_version, guest.ir_version)
    guest, arguments = prepared_copy(guest), []
    for name, known in zip(map(name_of, guest.graph.inputs), facts_of_inputs(guest, given)):
        fed = given.get(name) or interface.add_input(name, known, Role.TARGET, of).value
        arguments.append(Tensor(fed).cast(known.dtype))
    infer_graph(guest.graph, [argument.facts for argument in arguments], guest)
    for node in walk(guest.graph):
        mark_as_ours(node, "loss")  # So that its constants are not taken for weights.
    for value in list(_weights(guest)):
        if value.is_initializer():
            mark_as_ours(hold_in_constant(value, tensor_of(value), guest.graph), "loss")
    return inline(guest.graph, arguments)


def facts_of_inputs(guest: ir.Model, given: Mapping[str, ir.Value]) -> list[Facts]:
    """The two models may use one name for different sizes, so a name means only what the given inputs show."""
    actuals = {formal: given[name_of(formal)] for formal in guest.graph.inputs if formal.name in given}
    sizes: dict[Dim, Dim] = defaultdict(fresh)
    for formal, actual in reversed(actuals.items()):
        sizes |= zip(facts_of(formal).shape or (), facts_of(actual).shape or ())

    def facts(value: ir.Value) -> Facts:
        declared = facts_of(value)
        shape = declared.shape and tuple(size if isinstance(size, int) else sizes[size] for size in declared.shape)
        return replace(declared, shape=facts_of(actuals[value]).shape if value in actuals else shape)

    return list(map(facts, guest.graph.inputs))


def check_fit(guest: ir.Model, given: Mapping[str, ir.Value], subject: object) -> None:
    """Afterwards its values have the facts that they will have in the model."""
    for formal in guest.graph.inputs:
        if (actual := given.get(name_of(formal))) and contradict(facts_of(actual).shape, facts_of(formal).shape):
            raise UsageError(
                f"'{actual.name}' does not fit {formal.shape}, the input '{formal.name}' of {subject}. Change that."
            )
    infer_graph(guest.graph, facts_of_inputs(guest, given), guest)


def encoded(guest: ir.Model) -> str:
    copy = copy_model(guest)
    erase_dead_code(copy)
    for value in list(_weights(copy)):
        if tensor_of(value).size > _LARGEST_RECORDED:
            forget_numbers(value)
            value.doc_string = _LEFT_OUT
            declare(value)
            copy.graph.inputs.append(value)
    map_tensors(copy, lambda tensor: ir.tensor(tensors.read(tensor), tensor.dtype, name=tensor.name))
    return base64.b64encode(to_proto(copy).SerializeToString()).decode()


def recorded(text: str | None, file: str, derived: ir.Model) -> ir.Model:
    """The guest of a term of `derived`. Format 1 has only the path of its `file`."""
    if text is None:
        return prepared_guest(file)
    try:
        guest = working_copy(onnx.ModelProto.FromString(base64.b64decode(text)))
    except (ValueError, DecodeError) as error:
        raise FileError(f"the model's record of its loss '{file}' is damaged. Derive the model again.") from error
    stored = {value.name: stored_tensor(value) for value in defined_in(derived.graph)}
    for value in [value for value in guest.graph.inputs if value.doc_string == _LEFT_OUT]:
        if (tensor := stored.get(value.name)) is None:
            raise UsageError(
                f"the derived model no longer stores '{value.name}' of its loss, so it cannot be verified."
            )
        guest.graph.inputs.remove(value)
        value.const_value = shallow_copy(tensor)
        guest.graph.register_initializer(value)
    return prepared_copy(guest)


def weight_names(guest: ir.Model) -> list[str]:
    """As the derived model has them. Nothing trains them, since `export` would have no place for them."""
    return [name_of(value) for value, reason in stored_floats(guest).items() if reason is None]


def _weights(guest: ir.Model) -> Iterator[ir.Value]:
    return (
        value
        for value in defined_in(guest.graph)
        if (tensor := stored_tensor(value)) is not None and tensor.shape.rank()
        if tensor.dtype in FLOATS or tensor.size > _LARGEST_RECORDED
    )


def _forget_annotations(guest: ir.Model) -> None:
    """Exporters note the files and lines that each node came from."""
    guest.doc_string = None
    guest.metadata_props.clear()
    for graph in nested(guest.graph):
        for item in (graph, *graph, *defined_in(graph)):
            item.doc_string = None
            item.metadata_props.clear()
