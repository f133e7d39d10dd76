"""The target for onnxruntime's WebGPU providers, on which what we add to a model stays on the device.

It leaves out the default target's forms that only suit a CPU.
"""

from __future__ import annotations

from onnx_autodiff.emit.arrays import count, scalar
from onnx_autodiff.graph.schemas import PRIVATE_DOMAIN
from onnx_autodiff.passes.dce import erase_dead_code
from onnx_autodiff.passes.declare import declare_inner_values, shield_outputs
from onnx_autodiff.passes.names import make_names_unique
from onnx_autodiff.primitives.wait import WAIT
from onnx_autodiff.targets.kernels.webgpu import JSEP, WEBGPU
from onnx_autodiff.targets.onnxruntime.late_opsets import refuse_lost_kernels
from onnx_autodiff.targets.onnxruntime.pitfalls import avoid_pitfalls
from onnx_autodiff.targets.onnxruntime.portable import make_portable
from onnx_autodiff.targets.onnxruntime.schedule import order_sinks
from onnx_autodiff.targets.onnxruntime.shape_reads import read_sizes_early
from onnx_autodiff.targets.onnxruntime.signed_levels import shield_signed_levels
from onnx_autodiff.targets.onnxruntime.transposed_weights import read_weights_in_place
from onnx_autodiff.targets.opsets import lower_opset, lower_with_opset_forms
from onnx_autodiff.targets.pools import pool_and_search, unpool_by_lookup
from onnx_autodiff.targets.target import Only, Target
from onnx_autodiff.targets.webgpu import control
from onnx_autodiff.targets.webgpu.gaps import fill_gaps
from onnx_autodiff.targets.webgpu.labels import check_labels
from onnx_autodiff.targets.webgpu.scatters import add_rows_by_product
from onnx_autodiff.targets.webgpu.searches import search_by_comparing
from onnx_autodiff.targets.webgpu.uploads import give_uploads_own_buffers
from onnx_autodiff.targets.webgpu.volumes import input_grad_by_conv

TARGET = Target(
    "WebGPU",
    newest_opset=21,  # Later, JSEP has no Conv, and then no Reshape.
    kernels=[WEBGPU, JSEP],
    before=[control.select_updates, control.guard_tests_of_finiteness, Only(control.unroll_loops, ["Loop"])],
    forms={
        WAIT: [control.wait_on_device],
        "Size": [lambda n: scalar(count(n.inputs[0]))],  # It has no kernel, so its input would go to the host.
        "CastLike": [lambda n: n.inputs[0].cast(n.output.dtype)],  # So that a constant is folded
        "ArgMax": [search_by_comparing],
        "MaxPool": [pool_and_search],
        f"{PRIVATE_DOMAIN}.ConvInputGrad": [input_grad_by_conv],
        f"{PRIVATE_DOMAIN}.Unpool": [unpool_by_lookup],
        f"{PRIVATE_DOMAIN}.ScatterAdd": [add_rows_by_product],
    },
    lower=lower_with_opset_forms,
    after=[
        check_labels,
        make_portable,
        Only(read_weights_in_place, ["Transpose"]),
        Only(shield_signed_levels, ["QuantizeLinear", "DequantizeLinear"]),
        avoid_pitfalls,
        erase_dead_code,
        fill_gaps,
        read_sizes_early,
        give_uploads_own_buffers,
        erase_dead_code,
        order_sinks,
        shield_outputs,
        control.copy_on_device,
        refuse_lost_kernels,
        lower_opset,
        declare_inner_values,
        make_names_unique,
    ],
    provider="WebGpuExecutionProvider",
)
