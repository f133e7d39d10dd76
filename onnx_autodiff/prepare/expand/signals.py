"""The short-time Fourier transform."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.arrays import arange, count, dim, reshape, shape_of, vector
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, op
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.prepare.expand.registry import expansion


@expansion("STFT")
def short_time_fourier_transform(n: Call) -> Tensor:
    (signal, step), window, given_length = n.inputs[:2], n.optional(2), n.optional(3)
    if window is not None:
        length = count(window)
    elif given_length is not None:
        length = reshape(given_length.cast(ir.DataType.INT64), 1)
    else:
        raise Unsupported("it has neither a window nor a frame length")
    step = reshape(step.cast(ir.DataType.INT64), 1)
    starts = arange((dim(signal, 1) - length) // step + 1) * step
    samples = reshape(signal, dim(signal, 0), dim(signal, 1), count(signal, 2))  # PyTorch leaves the last axis off.
    frames = op.Gather(samples, op.Unsqueeze(starts, [1]) + arange(length), axis=1)
    windowed = frames if window is None else frames * reshape(window, length, 1)
    # OpenVINO's DFT is right only along axis 1, and with sizes that vary only for complex numbers.
    numbers = op.Pad(windowed, vector(0, 2 - dim(frames, 3)), None, [3])
    rows = op.DFT(reshape(numbers, count(frames, 0, 2), length, 2), None, 1)
    spectra = reshape(rows, shape_of(frames, 0, 3), 2)
    return op.Slice(spectra, [0], length // 2 + 1, [2]) if n.int("onesided") else spectra
