"""A loss that is an ONNX model. Its first input takes the output, and its first output holds the losses."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import onnx_ir as ir

from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.engine.interface import Interface
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph import manifest
from onnx_autodiff.graph.scopes import name_of, required_inputs, values_by_name
from onnx_autodiff.shapes.facts import facts_of
from onnx_autodiff.training import guests
from onnx_autodiff.training.padding import find_padding


def read(path: Path, y: ir.Value, model: ir.Model, padding_mask: str | None) -> tuple[ir.Model, manifest.Term]:
    loss = guests.prepared_guest(path)
    inputs, own = list(loss.graph.inputs), set(map(name_of, required_inputs(model.graph)))
    if not inputs or not all(facts_of(value).is_float for value in (inputs[0], loss.graph.outputs[0])):
        raise UsageError(f"the first input and the first output of the loss model {path} must be floats.")
    shared = [name for name in map(name_of, inputs[1:]) if name in own]
    return loss, term_for(loss, path, y, shared, model, padding_mask)


def term_for(
    loss: ir.Model, path: Path, y: ir.Value, shared: list[str], model: ir.Model, padding_mask: str | None
) -> manifest.Term:
    """`shared` are the inputs of `loss` that take the values of the same names."""
    guests.adopt(loss, path.stem, model)
    guests.check_fit(loss, _given(loss, y, shared, model), path)
    losses = loss.graph.outputs[0]
    losses.shape = None  # Its names are the loss model's own.
    is_masked = any("mask" in name.lower() or name == padding_mask for name in shared)
    padding = None if is_masked else find_padding(losses, None, padding_mask, model, source=y)
    return manifest.Term(padding=padding, loss_model=guests.encoded(loss), shared=shared)


def apply(loss: ir.Model, y: Tensor, shared: Collection[str], model: ir.Model, interface: Interface) -> Tensor:
    return guests.run(loss, _given(loss, y.value, shared, model), name_of(y.value), model, interface)[0]


def _given(loss: ir.Model, y: ir.Value, shared: Collection[str], model: ir.Model) -> dict[str, ir.Value]:
    values = values_by_name(model.graph) if shared else {}
    return {name_of(loss.graph.inputs[0]): y, **{name: values[name] for name in shared}}
