"""onnxruntime's products with a weight that is packed into bytes, in blocks that each have a scale."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.emit.arrays import count, dim, flat, plus, reshape, transpose, vector
from onnx_autodiff.emit.call import Call
from onnx_autodiff.emit.tensor import Tensor, constant, op
from onnx_autodiff.errors import Unsupported
from onnx_autodiff.prepare.expand.contrib import MICROSOFT, require_off, understand
from onnx_autodiff.prepare.expand.registry import expansion
from onnx_autodiff.primitives.wait import wait_for
from onnx_autodiff.shapes.facts import Facts
from onnx_autodiff.shapes.infer import Site, shape_rule

# The numbers that four bits stand for, by `quant_type`: FP4, then NF4.
_FP4 = [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]
_CODEBOOKS = {
    0: [*_FP4, *(-number for number in _FP4)],
    1: [
        *(-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
    ],
}


@expansion(f"{MICROSOFT}.MatMulNBits")
def matmul_n_bits(n: Call) -> Tensor:
    """This gives shapes, and the reference for `verify`. The operator has a rule, so `grad` leaves the node alone."""
    weight = interleave(weight_planes(n, range(n.int("N"))), n.int("K"))
    return plus(n.inputs[0] @ transpose(weight, [1, 0]), n.optional(5))


def weight_planes(n: Call, part: range, once: Tensor | None = None) -> list[Tensor]:
    """These rows of the dequantized N x K weight, made no sooner than `once` is there.

    Each place in a byte gets a matrix: with 4 bits, the even and the odd columns.
    """
    understand(n, "K", "N", "bits", "block_size", "accuracy_level", "weight_prepacked", needs=range(3), takes=(3, 5))
    require_off(n, "weight_prepacked")
    rows, bits, block_size, dtype = n.int("N"), n.int("bits", 4), n.int("block_size"), n.inputs[0].dtype
    if bits not in (2, 4, 8):
        raise Unsupported(f"its weight has {bits} bits, and only 2, 4 and 8 are supported")
    if 0 in ((packed := n.inputs[1]).shape or ()):
        raise Unsupported("its weight is empty")
    blocks, per_byte = -(-n.int("K") // block_size), 8 // bits
    scales, zeros = reshape(n.inputs[2], rows, blocks, 1), _zero_points(n, rows, blocks, bits)
    if len(part) < rows:
        start = vector(part.start) if once is None else wait_for(vector(part.start), once)
        packed, scales, zeros = (
            reshape(x[start : part.stop], len(part), blocks, count(x, 1) // blocks) if x.rank else x
            for x in (reshape(packed, rows, blocks, block_size // per_byte), scales, zeros)
        )
    elif once is not None:
        packed = wait_for(packed, once)
    planes = unpack(reshape(packed, len(part), blocks, block_size // per_byte).cast(dtype), bits)
    return [reshape((plane - zeros) * scales, len(part), blocks * block_size // per_byte) for plane in planes]


@expansion(f"{MICROSOFT}.MatMulBnb4")
def matmul_bnb4(n: Call) -> Tensor:
    """Like that of MatMulNBits, this serves only shapes and `verify`."""
    return n.inputs[0] @ transpose(codebook_weight(n, n.inputs[1]), [1, 0])


def codebook_weight(n: Call, packed: Tensor) -> Tensor:
    """The N x K weight of MatMulBnb4. Its blocks run on from row to row, and the high half of a byte comes first."""
    understand(n, "K", "N", "block_size", "quant_type", "training_mode", "transB", needs=range(3))
    if (codebook := _CODEBOOKS.get(n.int("quant_type"))) is None or not n.int("transB", 1):
        raise Unsupported("its quant_type or transB is not supported")
    rows, columns, block_size = n.int("N"), n.int("K"), n.int("block_size")
    blocks = -(-rows * columns // block_size)
    missing = blocks * block_size // 2 - (rows * columns + 1) // 2
    codes = (op.Pad(flat(packed), [0, missing]) if missing else packed).cast(ir.DataType.INT32)
    pairs = constant([[high, low] for high in codebook for low in codebook], n.inputs[0].dtype)
    weight = reshape(op.Gather(pairs, codes), blocks, block_size) * reshape(n.inputs[2], blocks, 1)
    return reshape(flat(weight)[: rows * columns] if rows * columns % block_size else weight, rows, columns)


@shape_rule(f"{MICROSOFT}.GatherBlockQuantized")
def _embedding_facts(n: Site) -> Facts:
    """No gradient passes it, but the shapes of all that follows hang on it."""
    (table, indices, scales), axis = n.inputs[:3], n.int("gather_axis", 0)
    if table.shape is None or indices.shape is None or not isinstance(width := table.shape[-1], int):
        return Facts(scales.dtype)
    per_byte = 8 // n.int("bits", 4) if table.dtype == ir.DataType.UINT8 else 1
    sizes = [*table.shape[:-1], width * per_byte]
    return Facts(scales.dtype, (*sizes[:axis], *indices.shape, *sizes[axis:][1:]))


def interleave(planes: list[Tensor], columns: int | None = None) -> Tensor:
    """One matrix that takes a column from each plane in turn, cut to any true width."""
    first = planes[0]
    stacked = op.Concat(*(op.Unsqueeze(plane, [2]) for plane in planes), axis=2)
    joined = reshape(stacked, dim(first, 0), dim(first, 1) * len(planes))
    return (
        joined if columns is None or (joined.shape or ())[1:] == (columns,) else op.Slice(joined, [0], [columns], [1])
    )


def _zero_points(n: Call, rows: int, blocks: int, bits: int) -> Tensor:
    given, dtype = n.optional(3), n.inputs[0].dtype
    if given is None:
        return constant(2 ** (bits - 1), dtype)
    if given.dtype != ir.DataType.UINT8:
        return reshape(given, rows, blocks, 1).cast(dtype)
    planes = unpack(reshape(given, rows, -(-blocks * bits // 8)).cast(dtype), bits)
    return op.Unsqueeze(interleave(planes, blocks), [2])


def unpack(packed: Tensor, bits: int) -> list[Tensor]:
    """The lowest bits come first. In floats, which is exact: GPUs have no shifts, and OpenVINO's rounds."""
    planes = []
    for _ in range(8 // bits - 1):
        higher = op.Floor(packed * 2.0**-bits)
        planes.append(packed - higher * 2**bits)
        packed = higher
    return [*planes, packed]
