"""What the importer of PopART 3.4 accepts, as read from its source. The checker and the lowering both follow this."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from onnx_ir import DataType

OPSET = 11
IR_VERSION = 6

Types = frozenset[DataType]

BOOL = frozenset([DataType.BOOL])
SINGLE = frozenset([DataType.FLOAT])
REAL = SINGLE | {DataType.FLOAT16}
ARITHMETIC = REAL | {DataType.INT32, DataType.UINT32}
NUMBERS = ARITHMETIC | {DataType.INT8, DataType.INT16, DataType.UINT8, DataType.UINT16}
DEVICE_TYPES = NUMBERS | BOOL

LONG = frozenset([DataType.INT64])
INDEX = LONG | {DataType.INT32}

NARROWED = {DataType.INT64: DataType.INT32, DataType.UINT64: DataType.UINT32}

# PopART names its own tensors with these, and refuses an input or output whose name contains one.
RESERVED = re.compile(
    r"(?:Accl[123]?|AcclInto(?:Reduce|Update)|AcclOutOfAcclUpdate|Accum|(?:Adam|Adaptive)Updater|AutomaticLossScaleProxy"
    r"|ConstValue|Counter|GlobalNorm|Gradient|Index|Init|Iterator|LambR[12]Sq|LoopCond|RemoteArg|Restored|Stashed|Step"
    r"|UpdatedVar|anchor(?:Final|Sum)|cycleCount|randomSeed(?:Modifier)?)___"
    r"|(?:adam(?:Beta[12]|Eps|GradientScaling)|adaptive(?:Alpha|Eps|GradientScaling|Momentum)|dampeningScaleFactor[12]"
    r"|learningRate|maxWeightNorm|nesterov(?:Dampening|Grad)ScaleFactor[12]|scaledLearningRate[012]|scaledMomentum[12]"
    r"|scaledWeightDecay1|sgd(?:Momentum|WeightDecay)|step|weightDecay(?:ScaleFactor0)?)___(?:default|specific)___"
    r"|(?:LossScalingRatio|PreviousLossScaling|lossScaling)_"
)


@dataclass(frozen=True)
class Limits:
    """The limits on one operator. Inputs are given by position."""

    types: Types = DEVICE_TYPES  # Of the input `operand`, at run time
    operand: int = 0
    constants: Mapping[int, Types] = field(default_factory=dict)  # Inputs that are read at import
    indices: int | None = None  # An input that must be int32 and not negative
    omissible: Collection[int] = ()  # Inputs that may have an empty name, in the main graph
    forbidden_inputs: Collection[int] = ()
    choices: Mapping[str, Collection[object]] = field(default_factory=dict)  # For an attribute, or each of its items
    required: Collection[str] = ()
    forbidden: Collection[str] = ()
    non_negative: Collection[str] = ()
    outputs: range = range(1, 1 << 30)  # How many must be named
    least_rank: int = 0
    int32_output: int | None = None  # An output that is int64 in ONNX
    in_bodies: bool = True
    folds: bool = False  # Computed at import if all its inputs are known then


def _each(operators: str, limits: Limits) -> dict[str, Limits]:
    return dict.fromkeys(operators.split(), limits)


_EXPLICIT_PADS = {"auto_pad": ["NOTSET"]}
_FORWARD = {"direction": ["forward"]}
_CELL_SETTINGS = ["activation_alpha", "activation_beta", "clip"]

OPERATORS: dict[str, Limits] = {
    **_each("Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan Tanh", Limits(REAL)),
    **_each("Ceil Erf Exp IsNaN Log Reciprocal Round Sqrt Max Mean Min Sum", Limits(REAL)),
    **_each("Dropout LeakyRelu LogSoftmax Relu Sigmoid Softmax", Limits(REAL)),
    **_each("GlobalAveragePool GlobalMaxPool InstanceNormalization LRN Gemm", Limits(REAL)),
    **_each("Abs Elu Greater HardSigmoid Less PRelu Selu Shrink Sign Softplus Softsign", Limits(NUMBERS)),
    **_each("And Not Or If", Limits(BOOL)),
    **_each("Add Div Mod Mul Sub ReduceProd", Limits(ARITHMETIC, folds=True)),
    **_each("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare", Limits(ARITHMETIC)),
    **_each("ReduceMax ReduceMean ReduceMin ReduceSum", Limits(ARITHMETIC)),
    **_each("Cast Concat Flatten Identity Squeeze Transpose Unsqueeze", Limits(folds=True)),
    **_each("DepthToSpace Equal Scan SpaceToDepth Split", Limits()),
    **_each("ArgMax ArgMin", Limits(NUMBERS, least_rank=1, int32_output=0)),
    **_each("RandomNormal RandomNormalLike RandomUniform RandomUniformLike", Limits(forbidden=["seed"])),
    **_each("Scatter ScatterElements", Limits(indices=1)),
    "AveragePool": Limits(REAL, choices={"count_include_pad": [0]}),
    "BatchNormalization": Limits(REAL, least_rank=3),
    "Clip": Limits(REAL, constants={1: SINGLE, 2: SINGLE}, omissible=[1]),
    "Constant": Limits(required=["value"]),
    "ConstantOfShape": Limits(constants={0: INDEX}, required=["value"], in_bodies=False),
    "Conv": Limits(REAL, choices=_EXPLICIT_PADS),
    "ConvTranspose": Limits(REAL, choices={"dilations": [1], **_EXPLICIT_PADS}, forbidden=["output_shape"]),
    "CumSum": Limits(REAL, constants={1: INDEX}),  # It is a matrix product, so integers are in doubt as for MatMul.
    "Expand": Limits(constants={1: INDEX}),
    "Floor": Limits(REAL, folds=True),
    "GRU": Limits(
        REAL, omissible=[3, 4], forbidden_inputs=[4], choices=_FORWARD, forbidden=[*_CELL_SETTINGS, "activations"]
    ),
    "Gather": Limits(indices=1, non_negative=["axis"], folds=True),
    "IsInf": Limits(SINGLE, choices={"detect_negative": [1], "detect_positive": [1]}),
    "LSTM": Limits(
        REAL,
        omissible=[3, 4, 5, 6],
        forbidden_inputs=[7],
        choices={**_FORWARD, "input_forget": [0]},
        forbidden=_CELL_SETTINGS,
    ),
    "Loop": Limits(BOOL, operand=1, constants={0: INDEX}),
    "MatMul": Limits(REAL, least_rank=1),  # Integers are declared, but Poplar seems to multiply only floats.
    "MaxPool": Limits(REAL, choices={"dilations": [1], "storage_order": [0]}, outputs=range(1, 2)),
    "Neg": Limits(REAL | {DataType.INT8, DataType.INT16, DataType.INT32}),
    "OneHot": Limits(operand=2, constants={1: NUMBERS | LONG}, indices=0),
    "Pad": Limits(NUMBERS, constants={1: LONG, 2: SINGLE}, choices={"mode": ["constant", "edge", "reflect"]}),
    "Pow": Limits(REAL | {DataType.INT32}),
    "RNN": Limits(REAL, omissible=[3, 4], forbidden_inputs=[4], choices=_FORWARD, forbidden=_CELL_SETTINGS),
    "Reshape": Limits(constants={1: INDEX}, folds=True),
    "Resize": Limits(
        NUMBERS,
        constants={2: REAL, 3: INDEX},
        omissible=[1, 2],
        choices={
            "coordinate_transformation_mode": ["align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel"],
            "cubic_coeff_a": [-0.75],
            "exclude_outside": [0],
        },
    ),
    "RoiAlign": Limits(REAL, indices=2, choices={"mode": ["avg"]}),
    "Shape": Limits(in_bodies=False),
    "Slice": Limits(constants=dict.fromkeys([1, 2, 3, 4], INDEX), folds=True),
    "ThresholdedRelu": Limits(NUMBERS),
    "Tile": Limits(constants={1: LONG}),
    "TopK": Limits(
        NUMBERS, constants={1: LONG}, required=["axis"], non_negative=["axis"], outputs=range(2, 3), int32_output=1
    ),
    "Where": Limits(operand=1),
}


def spelled(dtype: DataType | None) -> str:
    return "float64" if dtype == DataType.DOUBLE else (dtype or DataType.UNDEFINED).name.lower()
