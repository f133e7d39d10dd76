"""The default target: standard operators, in the forms and the order that suit onnxruntime."""

from __future__ import annotations

from onnx_autodiff.emit.barrier import after
from onnx_autodiff.passes.dce import erase_dead_code
from onnx_autodiff.passes.declare import declare_inner_values, shield_outputs
from onnx_autodiff.passes.names import make_names_unique
from onnx_autodiff.primitives.wait import WAIT
from onnx_autodiff.targets.kernels.cuda import CUDA
from onnx_autodiff.targets.onnxruntime import openvino_faults
from onnx_autodiff.targets.onnxruntime.columns import flatten_columns
from onnx_autodiff.targets.onnxruntime.first_factors import transpose_first_factors
from onnx_autodiff.targets.onnxruntime.images import lower_convolutions
from onnx_autodiff.targets.onnxruntime.images.tiles import unpool_by_comparing
from onnx_autodiff.targets.onnxruntime.late_opsets import refuse_lost_kernels
from onnx_autodiff.targets.onnxruntime.pitfalls import avoid_pitfalls
from onnx_autodiff.targets.onnxruntime.portable import make_portable
from onnx_autodiff.targets.onnxruntime.scans import scan_where_possible
from onnx_autodiff.targets.onnxruntime.schedule import order_sinks, slice_partly_read_splits
from onnx_autodiff.targets.onnxruntime.shape_reads import read_sizes_early
from onnx_autodiff.targets.onnxruntime.signed_levels import shield_signed_levels
from onnx_autodiff.targets.onnxruntime.sparse import join_sparse_terms
from onnx_autodiff.targets.onnxruntime.square_weights import separate_square_weights
from onnx_autodiff.targets.onnxruntime.transposed_levels import store_levels_transposed
from onnx_autodiff.targets.onnxruntime.transposed_weights import read_weights_in_place
from onnx_autodiff.targets.onnxruntime.webgpu_faults import avoid_webgpu_faults, upload_scans_at_once
from onnx_autodiff.targets.opsets import lower_opset, lower_with_opset_forms
from onnx_autodiff.targets.target import Only, Target

TARGET = Target(
    "onnxruntime",
    kernels=[CUDA],
    before=[
        Only(slice_partly_read_splits, ["Split"]),
        Only(join_sparse_terms, ["ScatterAdd", "Unslice"]),
        Only(lower_convolutions, ["ConvWeightGrad"]),
        Only(unpool_by_comparing, ["Unpool"]),
        Only(flatten_columns, ["If"]),
    ],
    forms={WAIT: [lambda n: after(*n.inputs)], **openvino_faults.FORMS},
    lower=lower_with_opset_forms,
    after=[
        avoid_webgpu_faults,
        make_portable,
        Only(store_levels_transposed, ["DequantizeLinear"]),
        Only(read_weights_in_place, ["Transpose"]),
        transpose_first_factors,
        Only(shield_signed_levels, ["QuantizeLinear", "DequantizeLinear"]),
        Only(scan_where_possible, ["Loop"]),
        Only(upload_scans_at_once, ["Loop"]),
        avoid_pitfalls,
        separate_square_weights,
        read_sizes_early,
        erase_dead_code,
        order_sinks,
        refuse_lost_kernels,
        lower_opset,
        shield_outputs,
        declare_inner_values,
        make_names_unique,
    ],
    recomputes_cheap_values=True,
    skips_rows=True,
)
