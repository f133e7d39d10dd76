"""Loading a model that will run step after step, without holding its weights twice."""

from __future__ import annotations

import gc
import tempfile
from pathlib import Path

import onnx
import onnx_ir as ir

from onnx_autodiff.backends.failures import RunError
from onnx_autodiff.backends.session import Runtime, Session, Setting
from onnx_autodiff.errors import FileError, UsageError
from onnx_autodiff.graph import manifest, state
from onnx_autodiff.graph.edit import erase, redirect
from onnx_autodiff.graph.marks import SPARE_COPY
from onnx_autodiff.graph.proto import to_proto
from onnx_autodiff.graph.save import move_tensors_out
from onnx_autodiff.graph.scopes import all_nodes, input_of, operator_name
from onnx_autodiff.graph.tensors import map_tensors


def load_consuming(model: ir.Model, runtime: Runtime) -> Session:
    if any(transform.options.get("lora") for transform in manifest.read(model)):  # Adapters are chosen to save memory.
        leave_matrices_unpacked(model)
    with tempfile.TemporaryDirectory(prefix="onnx-autodiff-", ignore_cleanup_errors=True) as scratch:
        try:
            _move_to_disk(model, path := Path(scratch, "model.onnx"))
            return Session(path, runtime, runtime.options(Setting(True, runtime.threads or 0, stays=True)))
        except OSError as error:
            raise FileError(f"cannot write in {scratch}: {error.strerror}. Set TMPDIR to another place.") from error
        except RunError as error:
            raise UsageError(f"{runtime.provider.name} cannot load the step model: {error}.") from error


def leave_matrices_unpacked(model: ir.Model) -> None:
    """onnxruntime would copy a frozen matrix once for each product that reads it, unless it is an input with a default.

    Quantized weights stay packed, which is smaller.
    """
    for copy in [node for node in all_nodes(model) if SPARE_COPY in node.metadata_props]:
        redirect(copy.outputs[0], input_of(copy))
        erase(copy)
    for value in model.graph.initializers.values():
        tensor, is_factor = value.const_value, any(operator_name(n) in ("MatMul", "Gemm") for n in value.consumers())
        if is_factor and tensor is not None and tensor.shape.rank() == 2 and not value.is_graph_input():
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            model.graph.inputs.append(value)


def _move_to_disk(model: ir.Model, path: Path) -> None:
    """Frozen weights may fill the memory, so onnxruntime gets them as a file to map, and `model` lets go of them."""
    state.inherit(model, None)
    move_tensors_out(model, path)
    onnx.save(to_proto(model), path)
    nothing = ir.tensor(0)
    map_tensors(model, lambda _: nothing)  # Even a small tensor keeps all of the file that it was parsed from.
    gc.collect()
