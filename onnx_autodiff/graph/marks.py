"""What we note on nodes and values, so that no pass has to read a meaning out of a name."""

from __future__ import annotations

import onnx_ir as ir

# In a node's metadata. They are written to the file, so their spelling is format.
ORIGIN = "onnx_autodiff.origin"  # On each node that we made: the source's node or value that it was made for
LANDMARK = "onnx_autodiff.landmark"  # On an Identity at which the written model can be cut or read
STOPPED = "onnx_autodiff.stopped"  # On an Identity whose output is a constant to every later derivative
SPARE_COPY = "onnx_autodiff.spare_copy"  # On a node that copies a weight, which onnxruntime can do without
TRANSPOSED = "onnx_autodiff.transposed"  # On a node whose output is a value of the source with its axes permuted
FACTOR = "onnx_autodiff.factor"  # On an Identity through which a convolution, or a gradient of one, reads
PRODUCT = "onnx_autodiff.product"  # On the Identity that gives its result: the geometry

# In a node's meta
HARMLESS = "onnx_autodiff.harmless"  # On an If both of whose branches can run, and give values of the same shapes
TAKES_FINITE = "onnx_autodiff.takes_finite"  # On an Unpool whose gradient may be multiplied by a mask
GIVEN_BATCH_STATISTICS = "onnx_autodiff.batch_statistics"  # On a BatchNormalization: those of its own input

# In a model's meta
RETYPED = "onnx_autodiff.retyped"  # The type that all its floats were given

# In a value's meta, until the model is converted
TAPE = "onnx_autodiff.tape"  # On a body's input that collects a value of every trip
GRADIENT_OF = "onnx_autodiff.gradient_of"  # On a new output, which an Identity makes: the forward value


def origin_of(node: ir.Node) -> str:
    """The name of the source's node that `node` is, or was made for."""
    return node.metadata_props.get(ORIGIN) or node.name or node.op_type


def is_ours(node: ir.Node | None) -> bool:
    """Whether a transform made it, such as the constant 0.5 in a gradient's formula."""
    return node is not None and ORIGIN in node.metadata_props


def is_disposable(node: ir.Node | None) -> bool:
    """Whether we made it, and nothing depends on its staying as it is."""
    return (
        node is not None and ORIGIN in (marks := node.metadata_props) and LANDMARK not in marks and STOPPED not in marks
    )


def mark_as_ours(node: ir.Node, origin: ir.Node | str) -> None:
    node.metadata_props[ORIGIN] = origin if isinstance(origin, str) else origin_of(origin)


def gradients_in(model: ir.Model) -> dict[ir.Value, ir.Value]:
    return {output: output.meta[GRADIENT_OF] for output in model.graph.outputs if GRADIENT_OF in output.meta}
