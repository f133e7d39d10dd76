"""Frozen 3x3 convolutions by Winograd's algorithm. As nodes, its stages would take several times the image's memory."""

from __future__ import annotations

from onnx_autodiff.backends.native.formulas import literal
from onnx_autodiff.backends.native.kernel import IS_TUNED, Kernel
from onnx_autodiff.backends.native.strides import is_plain
from onnx_autodiff.emit.call import Call
from onnx_autodiff.graph.scopes import behind, operator_name
from onnx_autodiff.graph.tensors import Array, stored_tensor
from onnx_autodiff.targets.onnxruntime.images.winograd import transforms_along

_TILE, _WIDEST_VECTOR = 4, 16  # As in the C files
_FEWEST_CHANNELS = 64
_SHORTEST_SIDE = 12  # On a smaller image, transforming the filters costs what it saves.


def frozen_convolution(n: Call) -> Kernel | None:
    if operator_name(n.node) != "Conv" or not IS_TUNED or n.int("group") != 1 or n.string("auto_pad") != "NOTSET":
        return None
    (x, w, *bias), pads, result = n.inputs, n.ints("pads", [0] * 4), n.output.shape
    if (filters := stored_tensor(behind(w.value))) is None or (shape := filters.shape.numpy())[2:] != (3, 3):
        return None
    if not all(is_plain(t.value) for t in (*n.inputs, n.output)) or x.rank != 4 or any(b.rank != 1 for b in bias):
        return None
    is_regular = {*n.ints("strides", [1]), *n.ints("dilations", [1])} == {1} and len(pads) == 4 and {*pads} <= {0, 1, 2}
    is_wide = all(size >= _FEWEST_CHANNELS and size % _WIDEST_VECTOR == 0 for size in shape[:2])
    is_large = result is not None and all(isinstance(size, int) and size >= _SHORTEST_SIDE for size in result[2:])
    if not (is_regular and is_wide and is_large):
        return None
    a, filtering, b = transforms_along(_TILE)
    source = f"""
        static const Transforms SELF_matrices = {{{_table(b.T)}, {_table(filtering)}, {_table(a.T)}}};
        static void SELF_filters(void *s, size_t channel) {{ transform_filters(s, channel, SELF_matrices.filters); }}
        static void SELF_bands(void *s, Size task, float *room) {{ filter_bands(s, task, room, &SELF_matrices); }}
        static Status SELF(Call *call) {{ return winograd(call, SELF_filters, SELF_bands, {str(pads)[1:-1]}); }}"""
    return Kernel("winograd", [n.node], [t.value for t in n.inputs], n.node.outputs, source)


def _table(matrix: Array) -> str:
    return "{" + ", ".join("{" + ", ".join(map(literal, row)) + "}" for row in matrix.tolist()) + "}"
