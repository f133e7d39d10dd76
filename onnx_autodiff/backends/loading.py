"""Loading a model that will run step after step, without holding its weights twice."""

from __future__ import annotations

import contextlib
import gc
import tempfile
from pathlib import Path

import onnx
import onnx_ir as ir

from onnx_autodiff.backends.arenas import tight_arena
from onnx_autodiff.backends.failures import RunError
from onnx_autodiff.backends.session import Runtime, Session, Setting
from onnx_autodiff.errors import FileError, UsageError
from onnx_autodiff.graph import manifest, state
from onnx_autodiff.graph.edit import erase, redirect
from onnx_autodiff.graph.marks import SPARE_COPY
from onnx_autodiff.graph.proto import to_proto
from onnx_autodiff.graph.save import move_tensors_out
from onnx_autodiff.graph.scopes import all_nodes, input_of, standard
from onnx_autodiff.graph.tensors import map_tensors

_MANY_LEVELS, _GROWTH_AS_FLOATS = 1 << 29, 8  # In bytes


def load_consuming(model: ir.Model, runtime: Runtime) -> Session:
    spare_memory_if_adapted(model)
    with tempfile.TemporaryDirectory(prefix="onnx-autodiff-", ignore_cleanup_errors=True) as scratch:
        try:
            _move_to_disk(model, path := Path(scratch, "model.onnx"))
            options = runtime.options(Setting(True, runtime.threads or 0, stays=True))
            with tight_arena(options) if runtime.provider.is_cpu else contextlib.nullcontext():
                return Session(path, runtime, options)
        except OSError as error:
            raise FileError(f"cannot write in {scratch}: {error.strerror}. Set TMPDIR to another place.") from error
        except RunError as error:
            raise UsageError(f"{runtime.provider.name} cannot load the step model: {error}.") from error


def spare_memory_if_adapted(model: ir.Model) -> None:
    """That is what adapters are chosen for."""
    if any(transform.options.get("lora") for transform in manifest.read(model)):
        leave_matrices_unpacked(model)


def leave_matrices_unpacked(model: ir.Model) -> None:
    """onnxruntime would copy a frozen matrix once for each product that reads it, unless it is an input with a default.

    Without its copy, a quantized matrix is dequantized whole for each product. That saves memory only in a large model.
    """
    for copy in [node for node in all_nodes(model) if SPARE_COPY in node.metadata_props]:
        redirect(copy.outputs[0], input_of(copy))
        erase(copy)
    stored = {value: value.const_value for value in model.graph.initializers.values() if value.const_value is not None}
    levels = [value for value in stored if any(map(_takes_four_bits, value.uses()))]
    total = sum(stored[value].nbytes for value in levels)
    factors = [
        *(v for v in stored if stored[v].shape.rank() == 2 and standard(v.consumers(), "MatMul", "Gemm")),
        *(v for v in levels if total > _MANY_LEVELS and stored[v].nbytes * _GROWTH_AS_FLOATS < total / 4),
    ]
    for value in (value for value in factors if not value.is_graph_input()):
        value.type, value.shape = ir.TensorType(stored[value].dtype), ir.Shape(stored[value].shape.numpy())
        model.graph.inputs.append(value)


def _takes_four_bits(use: tuple[ir.Node, int]) -> bool:
    node, index = use
    return (node.op_type, index, node.attributes.get_int("bits", 4)) == ("MatMulNBits", 1, 4)


def _move_to_disk(model: ir.Model, path: Path) -> None:
    """Frozen weights may fill the memory, so onnxruntime gets them as a file to map, and `model` lets go of them."""
    state.inherit(model, None)
    move_tensors_out(model, path)
    onnx.save(to_proto(model), path)
    nothing = ir.tensor(0)
    map_tensors(model, lambda _: nothing)  # Even a small tensor keeps all of the file that it was parsed from.
    gc.collect()
