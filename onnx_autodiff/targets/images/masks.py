"""Making a Clip's mask in the forward pass, so that a byte for each element is kept in place of the Clip's input."""

from __future__ import annotations

import itertools

import onnx_ir as ir

from onnx_autodiff.emit.barrier import after
from onnx_autodiff.emit.builder import Builder
from onnx_autodiff.emit.tensor import Tensor
from onnx_autodiff.graph.names import ORIGIN


def make_masks_early(model: ir.Model) -> None:
    """onnxruntime runs a node only when another needs it, so the Clip's readers are made to wait for the mask."""
    graph = model.graph
    for clip, following in itertools.pairwise(list(graph)):
        y = clip.outputs[0]
        tests = y.consumers() if clip.op_type == "Clip" and ORIGIN in clip.metadata_props else ()
        mask = next((n for n in tests if n.op_type == "Equal" and n.inputs[0] is clip.inputs[0]), None)
        if mask is not None and mask.graph is graph and mask is not following:
            readers = [use for use in y.uses() if use.node is not mask]
            graph.insert_after(clip, mask)
            with Builder(model, graph).active() as builder:
                builder.cursor = following
                builder.work_for(clip, "grad")
                waiting = after(Tensor(y), Tensor(mask.outputs[0]))
            for reader, index in readers:
                reader.replace_input_with(index, waiting.value)
