"""The derivative of each operator, one file for each family."""

from onnx_autodiff.rules import (  # noqa: F401
    activations,
    classical,
    conv,
    cumulative,
    einsum,
    elementwise,
    flat,
    fourier,
    index,
    linalg,
    norm,
    pool,
    quantized,
    reduce,
    regions,
    resize,
    scatter,
    sequence,
    shape,
    standardize,
)
