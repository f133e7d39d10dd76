"""Putting a trained state into its source. The state's names are the record of the edits that it was trained with."""

from __future__ import annotations

import os
import re
from collections.abc import Container, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_autodiff.edits.adapters import Branches, bases_of, fresh_adapter, merged
from onnx_autodiff.edits.fed import feed_from_state, record_state
from onnx_autodiff.edits.head import Head
from onnx_autodiff.edits.integer_products import keep_in_integers
from onnx_autodiff.edits.latent import Latent, store_levels
from onnx_autodiff.edits.stored_weights import GIVE_THE_SOURCE, Argument, Homes, fingerprint, prepare_with_homes
from onnx_autodiff.edits.untie import Untie
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph import state as state_files
from onnx_autodiff.graph.edit import forget_numbers, graph_of, orphan, rewire
from onnx_autodiff.graph.load import ModelLike, note_sources, working_copy
from onnx_autodiff.graph.marks import origin_of
from onnx_autodiff.graph.outputs import files_at
from onnx_autodiff.graph.scopes import all_nodes, is_used, operator_name
from onnx_autodiff.graph.state import ALPHA, DOWN, UP
from onnx_autodiff.graph.tensors import Array, tensor_of
from onnx_autodiff.options.declare import filled
from onnx_autodiff.options.running import StateLike
from onnx_autodiff.options.transforms import ExportOptions
from onnx_autodiff.prepare.expand.classical import LINEAR_MODELS


def with_trained_state(
    model: ModelLike, state: StateLike, keywords: Mapping[str, object]
) -> tuple[ir.Model, list[str]]:
    """Also returns the names of the tensors that were replaced, or that became inputs."""
    is_fed = filled(ExportOptions, keywords)["weights"] == "inputs"
    file = state_files.read_file(Path(state)) if isinstance(state, str | os.PathLike) else state_files.StateFile(state)
    source = working_copy(model)
    note_sources(source, files_at(state))
    if head := Head.shown_by(file.arrays):
        head.apply(source)
    latent = Latent.shown_by(file.arrays, source).apply(source)
    Untie.shown_by(file.arrays, source).apply(source)
    prepared, homes = prepare_with_homes(source)
    keys = [key for key in file.arrays if key in homes or not _is_optimizers(key, file.arrays)]
    names = {_name_in_source(key, homes): key for key in keys}
    trained = {name: np.asarray(file.arrays[key]) for name, key in names.items()}
    if not trained:
        raise UsageError("the state holds no weights. Give the file that `fit` wrote.")
    for name, array in trained.items():
        if array.dtype.kind == "f" and np.isnan(array).any():
            raise UsageError(f"'{name}' holds NaN in the state. Give a state from before training diverged.")
    if file.source not in (None, identity := fingerprint(prepared)):
        raise UsageError(f"the state was trained from a model with other weights. {GIVE_THE_SOURCE}.")
    attributes = {
        f"{origin_of(node)}.{name}": (node, name)
        for node in all_nodes(source)
        for name in (node.attributes if operator_name(node) in LINEAR_MODELS else ())
    }
    adapted = [name.removesuffix(DOWN) for name in trained if name.endswith(DOWN) and name not in homes]
    for name, array in trained.items():
        if name.endswith((DOWN, UP)) and name.rpartition(".")[0] in adapted:
            continue
        if name in homes:
            put_in(homes[name], name, array)
        elif name in attributes:
            _store_in_attribute(*attributes[name], name, array)
        else:
            raise UsageError(f"the state holds '{name}', which the model does not store. {GIVE_THE_SOURCE}.")
    if adapted:
        _apply_adapters(source, adapted, homes, file.arrays, is_fed=is_fed)
    if is_fed:
        feed_from_state(source, prepared, names, file.arrays)
        record_state(source, identity, keys, {ALPHA: float(file.arrays[ALPHA])} if adapted else {})
    else:
        store_levels(source, latent)
    _leave_training_mode(source)
    return source, keys if is_fed else list(trained)


def _apply_adapters(
    source: ir.Model, adapted: list[str], homes: Homes, arrays: Mapping[str, Array], *, is_fed: bool
) -> None:
    """Merge each adapter into its weight. One that cannot be merged, or that will be fed, stays a branch."""
    if missing := {ALPHA, *(name + UP for name in adapted)} - arrays.keys():
        raise UsageError(f"the state has adapters, but lacks '{min(missing)}'. Give all of the step model's state.")
    _check_shape(ALPHA, np.shape(arrays[ALPHA]), ())
    alpha, kept = float(arrays[ALPHA]), {}
    for name, base in bases_of(adapted, source, homes).items():
        down, up = np.asarray(arrays[name + DOWN]), np.asarray(arrays[name + UP])
        rank = len(down) if down.ndim and down.size else 1
        for (key, fresh), given in zip(fresh_adapter(name, base, rank).items(), (down, up)):
            _check_shape(key, given.shape, fresh.shape)
        if is_fed:
            kept[name] = base, {name + DOWN: down, name + UP: up}
        elif (total := merged(base, down, up, alpha)) is not None:
            put_in(base.weight, name, total)
        else:
            kept[name] = base, {f"{name}.adapter_down": down, f"{name}.adapter_up": up}
    if kept:
        branches = Branches(source, alpha, "adapter_alpha")
        for base, adapter in kept.values():
            branches.add(base, adapter)
        keep_in_integers(source, [site.node for base, _ in kept.values() for site in base.sites])


def _name_in_source(name: str, homes: Container[str]) -> str:
    """A weight that is named like the loss or a target has counted up in the step model."""
    match = re.fullmatch(r"(loss|(.*_)?target)\d+", name)
    return match[1] if match and name not in homes and match[1] in homes else name


def _is_optimizers(name: str, arrays: Mapping[str, Array]) -> bool:
    return (name.startswith("optimizer.") and np.ndim(arrays[name]) == 0) or state_files.is_slot(name, arrays)


def put_in(home: ir.Value | Argument, name: str, array: Array) -> None:
    if isinstance(home, ir.Value) and (holder := home.producer()) is not None:
        home = Argument(holder.attributes, next(iter(holder.attributes)))
    if isinstance(home, ir.Value):
        home.const_value = _like(tensor_of(home), name, array)
    elif (old := home.attributes[home.name]).type is ir.AttributeType.TENSOR:
        home.attributes[home.name] = ir.AttrTensor(home.name, _like(old.value, name, array))
    else:
        _check_shape(name, array.shape, np.shape(old.value))
        home.attributes[home.name] = ir.Attr(home.name, old.type, array.tolist())


def _like(old: ir.TensorProtocol, name: str, array: Array) -> ir.TensorProtocol:
    _check_shape(name, array.shape, tuple(old.shape.numpy()))
    with np.errstate(over="ignore"):
        rounded = np.require(array, old.dtype.numpy(), "C")
    if rounded.dtype != array.dtype and (np.isinf(rounded) & np.isfinite(array)).any():
        raise UsageError(
            f"'{name}' reaches {np.abs(array).max():.3g}, which is beyond the range of the model's {rounded.dtype}. "
            "Scale the data down and train again, or train a float32 copy of the model."
        )
    return ir.tensor(rounded, old.dtype, name=old.name)


def _store_in_attribute(node: ir.Node, attribute: str, name: str, array: Array) -> None:
    _check_shape(name, (array.size,), (len(node.attributes[attribute].as_floats()),))
    node.attributes.add(ir.AttrFloat32s(attribute, array.ravel().tolist()))


def _check_shape(name: str, given: tuple[int, ...], stored: tuple[int, ...]) -> None:
    if given != stored:
        raise UsageError(
            f"'{name}' has shape {list(given)} in the state, but {list(stored)} in the model. {GIVE_THE_SOURCE}."
        )


def _leave_training_mode(model: ir.Model) -> None:
    """A Dropout whose mode is an input stays as it is: that is the caller's choice."""
    for node in all_nodes(model):
        if operator_name(node) == "Dropout" and len(node.inputs) > 2 and not _is_fed(node.inputs[2], model):
            switch = node.inputs[2]
            node.resize_inputs(2 if node.inputs[1] is not None else 1)
            if switch is not None and switch.is_initializer() and not (is_used(switch) or switch.is_graph_input()):
                forget_numbers(switch)
        elif operator_name(node) == "BatchNormalization" and len(node.outputs) > 1:
            node.attributes.pop("training_mode", None)
            y, *statistics = node.outputs
            given = [*node.inputs[3:], *node.inputs[3:]]
            node = rewire(node, node.inputs, [y])
            for result, stored in zip(statistics, given):
                if is_used(result):
                    graph_of(node).insert_after(node, ir.Node("", "Identity", [stored], outputs=[orphan(result)]))


def _is_fed(value: ir.Value | None, model: ir.Model) -> bool:
    return value is not None and value in model.graph.inputs and not value.is_initializer()
