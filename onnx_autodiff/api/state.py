"""`initial_state`: the values to feed for the weights that became inputs."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from onnx_autodiff.edits.choose import as_edited
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph import manifest, state
from onnx_autodiff.graph.load import ModelLike, working_copy
from onnx_autodiff.graph.scopes import defined_in
from onnx_autodiff.graph.tensors import Array, read, stored_tensor
from onnx_autodiff.prepare.pipeline import prepare_in_place


def initial_state(derived: ModelLike, source: ModelLike | None = None) -> dict[str, Array]:
    """The starting state of `derived`, by input name.

    Args:
        derived: An `onnx_ir.Model` carries its state, and a saved model has it in the file beside it.
        source: The model that it was derived from. A `ModelProto` needs this, since it carries no state.

    Raises:
        AutodiffError: A file is bad, or a part of the state is nowhere to be found.
    """
    model = derived if isinstance(derived, ir.Model) else working_copy(derived)
    inputs = manifest.state_inputs(model)
    arrays = state.carried_by(model)
    if source is not None:
        original = prepare_in_place(as_edited(source, manifest.last(model)).model)
        types = {value.name: value.dtype.numpy() for value in model.graph.inputs if value.dtype is not None}
        stored = {value.name: stored_tensor(value) for value in defined_in(original.graph)}
        arrays |= state.carried_by(original) | state.fresh_optimizer_state(model)
        is_imported = any(transform.options.get("adapter") for transform in manifest.read(model))
        for weight, name in inputs.items():
            if is_imported and weight.endswith((state.DOWN, state.UP)):
                if name not in arrays:
                    raise UsageError(
                        "the source does not hold the values of --adapter. Give `grad` a path, not a ModelProto."
                    )
            elif (tensor := stored.get(weight)) is not None:
                arrays[name] = read(tensor).astype(types[name], copy=False)
    for name in inputs.values():
        if name not in arrays:
            is_proto = isinstance(derived, onnx.ModelProto)
            lack = (
                "the source has no such weight"
                if source
                else "a ModelProto has none"
                if is_proto
                else "its file is missing"
            )
            raise UsageError(f"there is no starting state for '{name}': {lack}. Pass the original model as `source`.")
    return {name: arrays[name] for name in inputs.values()}
