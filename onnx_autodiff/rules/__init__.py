"""The derivative of each operator, one file for each family."""

from onnx_autodiff.rules import (  # noqa: F401  # noqa: F401
    activations,
    classical,
    conv,
    elementwise,
    flat,
    index,
    linalg,
    norm,
    pool,
    quantized,
    reduce,
    resize,
    scatter,
    sequence,
    shape,
    standardize,
)
