"""onnxruntime's two WebGPU providers, as they answer for a node of each operator, version and type.

`python -m tests.targets.kernels webgpu` and `... jsep` print the rows. The sources are webgpu_execution_provider.cc and
js_execution_provider.cc, with the files of their operators.
"""

from __future__ import annotations

from onnx_autodiff.targets.kernels.table import Kernels

# onnxruntime-web 1.31.1 has the same in its `/webgpu` build. Its option `enableInt64` would add a few.
_NATIVE = {
    "": "And DequantizeLinear:11-18 If:11-22 Not",
    "T1=f32,f16": "DFT",
    "T1=f32,f16 T2=f32,f16": "GridSample:16-19",
    "T1=f32,i32,f16,u32": "Resize",
    "T1=f32,u8,i32,b8,f16,u32 T2=f32,u8,i32,i64,b8,f16,u32": "Cast:11-27",
    "T1=u8,i8,i32 T2=f32,f16": "DequantizeLinear:21-23",
    "T2=f32,f16": "DequantizeLinear:19-20",
    "T=f32": "GRU:11-21 LSTM:11-21",
    "T=f32,f16": (
        "Abs Acos:11-21 Acosh:11-21 Asin:11-21 Asinh:11-21 Atan:11-21 Atanh:11-21 AveragePool BatchNormalization Ceil "
        "Clip:11-11 Conv ConvTranspose:11-21 Cos:11-21 Cosh:11-21 DepthToSpace:11-27 Einsum:12-27 Elu:11-21 Erf Exp "
        "Floor GatherElements Gelu GlobalAveragePool:11-21 GlobalMaxPool:11-21 HardSigmoid:11-21 HardSwish:14-21 "
        "InstanceNormalization LayerNormalization LeakyRelu Log LpNormalization MatMul Max:11-11 MaxPool:11-21 "
        "Min:11-11 Neg PRelu Pow:11-11 Reciprocal Relu RotaryEmbedding Sigmoid Sin:11-21 Sinh:11-21 Slice Softmax "
        "Softplus Sqrt Tan:11-21 Tanh ThresholdedRelu:11-21 TopK"
    ),
    "T=f32,f16 V=f32,f16": "RMSNormalization",
    "T=f32,i32": "Range:11-26",
    "T=f32,i32,b8,f16,u32": "Flatten:11-22 Unsqueeze Where",
    "T=f32,i32,f16 T1=f32,i32,f16,u32": "Pow:12-28",
    "T=f32,i32,f16,u32": (
        "Add ArgMax ArgMin Clip:12-28 Concat CumSum:14-28 Div Equal GatherND Gemm Greater GreaterOrEqual "
        "Identity:11-13 Less LessOrEqual Max:12-28 Min:12-28 Mul Pad:11-23 ReduceL1 ReduceL2 ReduceLogSum:11-27 "
        "ReduceLogSumExp:11-27 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare ScatterElements "
        "ScatterND Shape:11-24 Split Squeeze:11-24 Sub Tile Transpose:11-24 Trilu"
    ),
    "T=f32,i32,u32": "CumSum:11-13",
    "T=f32,u8,i32,b8,f16,u32": "Expand Gather Reshape",
    "V=f32,i32,f16,u32": "Identity:14-28",
}
_JSEP = {
    "": "DequantizeLinear:11-18 If:11-22 Not",
    "T1=f32": "DFT",
    "T1=f32,f16 T2=f32,f16": "Resize",
    "T1=f32,i32,b8,f16,u32 T2=f32,i32,b8,f16,u32": "Cast:11-22",
    "T1=f32,i32,f16,u32 T2=f32,f16": "GridSample:16-19",
    "T1=u8,i8,i32 T2=f32,f16": "DequantizeLinear:21-22",
    "T2=f32,f16": "DequantizeLinear:19-20",
    "T=f32": "ArgMax ArgMin Einsum:12-27 Split",
    "T=f32,f16": (
        "Acos:11-21 Acosh:11-21 Asin:11-21 Asinh:11-21 Atan:11-21 Atanh:11-21 AveragePool:11-21 "
        "BatchNormalization:11-13 Ceil Clip Conv:11-21 ConvTranspose:11-21 Cos:11-21 Cosh:11-21 Elu:11-21 Erf Exp "
        "Flatten:11-22 Floor Gelu Gemm GlobalAveragePool:11-21 GlobalMaxPool:11-21 HardSigmoid:11-21 HardSwish:14-21 "
        "InstanceNormalization:11-21 LayerNormalization LeakyRelu Log MatMul MaxPool:11-21 Pad:11-22 Pow:11-11 "
        "Reciprocal ReduceL1 ReduceL2 ReduceLogSum:11-27 ReduceLogSumExp:11-27 ReduceMax ReduceMean ReduceMin "
        "ReduceProd ReduceSum ReduceSumSquare Relu Sigmoid Sin:11-21 Sinh:11-21 Softmax Sqrt Tan:11-21 Tanh "
        "ThresholdedRelu:11-21"
    ),
    "T=f32,f16 T1=f32,f16 T2=f32,f16": "BatchNormalization:15-28",
    "T=f32,f16 U=f32,f16": "BatchNormalization:14-14",
    "T=f32,i32": "Range:11-26",
    "T=f32,i32,b8,f16,u32": "Expand Where",
    "T=f32,i32,f16": "Abs Concat Neg Pow:12-28",
    "T=f32,i32,f16,u32": (
        "Add CumSum:14-28 DepthToSpace:11-27 Div Equal Gather GatherND Greater GreaterOrEqual Less LessOrEqual Mul "
        "Reshape:11-22 ScatterND Shape:11-22 Slice Squeeze:11-22 Sub Tile Transpose:11-22 Unsqueeze:11-22"
    ),
    "T=f32,i32,u32": "CumSum:11-13 GatherElements",
}

WEBGPU = Kernels("WebGPU", "onnxruntime-ep-webgpu 0.4.0", _NATIVE)
JSEP = Kernels("JSEP", "the default build of onnxruntime-web 1.31.1", _JSEP)
