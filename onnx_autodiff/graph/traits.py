"""Families of operators that several analyses treat alike."""

from __future__ import annotations

CASTS = frozenset(["Cast", "CastLike"])
COPYING = CASTS | {"Identity"}
# The result holds the first input's elements in their order, so a runtime need not copy them.
RESHAPES = frozenset(["Reshape", "Flatten", "Squeeze", "Unsqueeze"])
VIEWS = RESHAPES | {"Identity"}
# The result holds every element of the first input, and no other.
REARRANGING = COPYING | VIEWS | {"Transpose", "Expand", "Tile", "DepthToSpace", "SpaceToDepth"}
# The result holds some elements of the first input.
PICKING = frozenset(["Slice", "Split", "Gather", "GatherElements", "GatherND", "Compress"])
MOVING = REARRANGING | PICKING

# Each element of the result depends on one element of each input, after broadcasting.
ELEMENTWISE = frozenset(
    [
        *("Identity", "Neg", "Add", "Sum", "Mean", "Sub", "Mul", "Div", "Mod", "Reciprocal", "Abs", "Sqrt", "Pow"),
        *("Exp", "Log", "Erf", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
        *("Where", "Max", "Min", "Clip", "Relu", "LeakyRelu", "PRelu", "ThresholdedRelu", "Shrink", "Elu", "Selu"),
        *("Celu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSigmoid", "HardSwish", "Swish", "Mish", "Gelu"),
    ]
)
COMPARISONS = frozenset(["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"])
REDUCTIONS = tuple(
    f"Reduce{kind}" for kind in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")
)

# They tell how large their input is, and read none of its numbers.
SHAPE_READERS = frozenset(["Shape", "Size", "SequenceLength", "OptionalHasElement"])
# They make a tensor of their input's shape, and read none of its numbers.
SHAPED_ALIKE = frozenset(["EyeLike", "RandomNormalLike", "RandomUniformLike"])

COSTLY_WORDS = ("Conv", "MatMul", "Gemm", "Attention")  # In the names of the operators that take the time

DEQUANTIZERS = frozenset(["DequantizeLinear", "com.microsoft.DequantizeLinear"])

EVERY = range(2**31)  # In a table of inputs by operator: all of them
# The inputs that hold the state which a recurrent layer starts from, shaped [directions, batch, hidden]
FIRST_STATES = frozenset([("LSTM", 5), ("LSTM", 6), ("GRU", 5), ("RNN", 5)])
