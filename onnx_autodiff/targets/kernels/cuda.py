"""onnxruntime's CUDA provider, from the registry in its library, of which docs/OperatorKernels.md is a printout.

`python -m tests.targets.kernels cuda` prints the rows where onnxruntime-gpu is installed.
"""

from __future__ import annotations

from onnx_autodiff.targets.kernels.table import Kernels

_ROWS = {
    "": (
        "Abs Add And AveragePool BatchNormalization:11-13 Cast:11-27 Ceil:11-12 Compress:11-27 Concat "
        "ConcatFromSequence ConstantOfShape Conv ConvTranspose:11-21 Cos CumSum:11-13 DeformConv Div Dropout:11-21 "
        "Elu:11-21 Erf:13-28 Exp Expand Flatten Floor:11-12 GRU:11-21 Gather GatherElements Gelu "
        "GlobalAveragePool:11-21 GlobalMaxPool:11-21 HardSigmoid HardSwish Identity If InstanceNormalization:11-21 "
        "IsInf IsNaN LRN:11-12 LSTM:11-21 LeakyRelu:11-15 Log:11-12 LogSoftmax:11-12 Loop Max:11-11 MaxPool:11-21 "
        "Min:11-11 Mul Neg NonMaxSuppression Not Or Pow:11-11 RMSNormalization RNN:11-21 RandomNormal RandomNormalLike "
        "RandomUniform RandomUniformLike Range:11-26 Reciprocal:11-12 Relu:11-13 Reshape ReverseSequence:11-27 "
        "RoiAlign:16-28 RotaryEmbedding Round:11-21 Scan ScatterElements ScatterND Selu:11-21 SequenceAt "
        "SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength Shape Shrink Sigmoid Sign:13-28 "
        "Sin Size Slice Softmax Softplus Softsign Split Sqrt Squeeze Sub Sum Tanh TensorScatter ThresholdedRelu:11-21 "
        "Transpose Trilu Unsqueeze Xor"
    ),
    "T1=f32": "QuantizeLinear:11-18",
    "T1=f32 T2=f32": "GridSample",
    "T1=f32,f16": "QuantizeLinear:19-20",
    "T1=f32,f16 T2=f32,f16 T3=u8,i8": "QuantizeLinear:23-27",
    "T1=f32,f16 T2=u8,i8": "QuantizeLinear:21-22",
    "T1=f32,f16,bf16 T2=f32,f16,bf16 U=f32,b8,f16,bf16": "Attention:23-24",
    "T1=f32,f64": "RoiAlign:11-15",
    "T1=f32,i32,i64,f16,f64": "Pow:12-14",
    "T1=f32,i32,i64,f16,f64,bf16": "Pow:15-28",
    "T1=f32,i32,i64,f64,u64 T2=f32,i32,i64,f64,u64": "EyeLike:11-21",
    "T1=f32,u8,i32,f16,f64": "Resize",
    "T1=i32,i64 T2=i32,i64 T3=f32,i64,f16": "OneHot:11-27",
    "T1=i8 T2=i8": "MatMulInteger",
    "T1=u8,i8 T2=f32,f16": "DequantizeLinear:19-22",
    "T1=u8,i8 T2=f32,f16 T3=f32,f16": "DequantizeLinear:23-27",
    "T=f32": "Clip:11-11",
    "T=f32,b8,f16,f64": "Pad:13-28",
    "T=f32,f16": "LpNormalization:11-21",
    "T=f32,f16,bf16": "LpNormalization:22-28",
    "T=f32,f16,f64": (
        "ArgMax ArgMin Ceil:13-28 ConvTranspose:22-28 DepthToSpace:11-27 Einsum:12-27 Erf:11-12 Floor:13-28 GRU:22-28 "
        "Gemm:11-12 GlobalAveragePool:22-28 GlobalMaxPool:22-28 LRN:13-28 LSTM:22-28 LeakyRelu:16-28 Log:13-28 "
        "LogSoftmax:13-28 MatMul:11-12 PRelu Pad:11-12 RNN:22-28 Reciprocal:13-28 ReduceLogSum:11-27 "
        "ReduceLogSumExp:11-27 ReduceSumSquare Round:22-28 SpaceToDepth:11-27"
    ),
    "T=f32,f16,f64 T1=f32,f16,f64 T2=f32,f16,f64": "BatchNormalization:15-28",
    "T=f32,f16,f64 U=f32,f16,f64": "BatchNormalization:14-14",
    "T=f32,f16,f64,bf16": "Gemm:13-28 MatMul:13-28 Relu:14-28",
    "T=f32,i16,i32,i64,f64": "Range:27-28",
    "T=f32,i32,f16,f64": "ReduceL1 ReduceL2 ReduceMean:11-12 ReduceProd",
    "T=f32,i32,f16,f64,bf16": "ReduceMean:13-28",
    "T=f32,i32,i64,b8,f16,f64,u32,u64": "Equal",
    "T=f32,i32,i64,f16,f64": "ReduceMax:11-11 ReduceMin:11-11 ReduceSum:11-12 Tile:11-12",
    "T=f32,i32,i64,f16,f64,bf16": "ReduceSum:13-28 Tile:13-28",
    "T=f32,i32,i64,f16,f64,u32,u64": (
        "CumSum:14-28 Greater GreaterOrEqual Less LessOrEqual Max:12-12 Min:12-12 Mod:11-12"
    ),
    "T=f32,i32,i64,f16,f64,u32,u64,bf16": "Max:13-28 Min:13-28 Mod:13-27",
    "T=f32,i64,b8,f16,f64": "GatherND:11-12",
    "T=f32,i64,b8,f16,f64,bf16": "GatherND:13-28",
    "T=f32,u8,i32,i64,b8,f16": "NonZero",
    "T=f32,u8,i32,i64,f16,f64": "Where:11-15",
    "T=f32,u8,i32,i64,f16,f64,bf16": "Where:16-28",
    "T=f32,u8,i8,i16,i32,i64,f16,f64": "TopK:11-23",
    "T=f32,u8,i8,i16,i32,i64,f16,f64,bf16": "TopK:24-28",
    "T=f32,u8,i8,i32,i64,f16,f64": "ReduceMax:12-28 ReduceMin:12-28",
    "T=f32,u8,i8,i64,f16,f64,u64": "Clip:12-28",
    "T=u8,i8": "DequantizeLinear:11-18",
    "U=f32": "LayerNormalization",
}

CUDA = Kernels("CUDA", "onnxruntime-gpu 1.31.1", _ROWS)
