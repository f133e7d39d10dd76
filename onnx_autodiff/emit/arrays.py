"""Array idioms that work whether or not shapes are known, and cost nothing at run time where they are."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from onnx_autodiff.emit.builder import current_builder
from onnx_autodiff.emit.tensor import END, Tensor, constant, op
from onnx_autodiff.graph.marks import is_ours
from onnx_autodiff.graph.scopes import input_of, made_by
from onnx_autodiff.shapes import dims
from onnx_autodiff.shapes.facts import Facts

Sizes = Tensor | int | Sequence[int]  # Some of a shape: a tensor here is an int64 vector.


def vector(*parts: Sizes) -> Tensor:
    """The parts, joined into one int64 vector."""
    pieces = [part if isinstance(part, Tensor) else constant(np.array(part, np.int64).ravel()) for part in parts]
    pieces = [piece for piece in pieces if piece.shape != (0,)] or [constant([])]
    return pieces[0] if len(pieces) == 1 else op.Concat(*pieces, axis=0)


def scalar(x: Tensor) -> Tensor:
    """A tensor of one element, with no axes."""
    return reshape(x)


def shape_of(x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    def read() -> ir.Value:
        if sizes is not None and all(isinstance(size, int) for size in sizes):
            return constant(np.array(sizes, np.int64)).value  # The builder would fold it too, but slowly.
        return op.Shape(x, start=start or None, end=end).value

    sizes = x.shape and x.shape[start:end]
    return Tensor(read() if sizes is None else current_builder().sizes(sizes, read))


def dim(x: Tensor, axis: int) -> Tensor:
    """The size of one axis, as a vector of one element."""
    return op.Gather(shape_of(x), [axis]) if x.rank is None else shape_of(x, axis, axis + 1 or None)


def count(x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    """How many elements these axes span, as a vector of one element."""
    return product(shape_of(x, start, end))


def product(sizes: Tensor) -> Tensor:
    if sizes.shape in ((0,), (1,)):
        return sizes if sizes.shape == (1,) else vector(1)
    # Older onnxruntimes cannot reduce an empty vector.
    return op.ReduceProd(sizes if sizes.facts.items else vector(sizes, 1))


def rank_of(x: Tensor) -> Tensor:
    """The rank, as a vector of one element."""
    return shape_of(shape_of(x))


def arange(size: Tensor) -> Tensor:
    return op.Range(0, scalar(size), 1)


def axes_from(axis: int, x: Tensor) -> Tensor:
    """`axis` and all the later axes of `x`."""
    return op.Range(axis, scalar(rank_of(x)) if axis >= 0 else 0, 1)


def ones_vector(length: Tensor) -> Tensor:
    return full(length, 1, ir.DataType.INT64)


def full(shape: Sizes, fill: float, dtype: ir.DataType) -> Tensor:
    return op.ConstantOfShape(vector(shape), value=np.array([fill], dtype.numpy()))


def identity_matrix(rows: Tensor, columns: Tensor, dtype: ir.DataType) -> Tensor:
    return op.Equal(op.Unsqueeze(arange(rows), [1]), arange(columns)).cast(dtype)


def zeros_like(x: Tensor) -> Tensor:
    return full(shape_of(x), 0, x.dtype)


def same_shape(a: Tensor, b: Tensor) -> bool:
    """Whether the shapes are equal on every run."""
    return a.shape is not None and a.shape == b.shape


def reshape(x: Tensor, *sizes: Sizes) -> Tensor:
    """A size of 0 means 0. Avoid -1 beside a size that may be 0: `count` gives the size outright."""
    target = vector(*sizes)
    items = target.facts.items
    if items is None or None in items:
        return op.Reshape(_before_reshaping(x), target, allowzero=1)
    if -1 in items:
        return op.Reshape(_before_reshaping(x), target)
    if x.shape == tuple(items):
        return x
    source, result = _before_reshaping(x), [x.facts.shaped(items)] if x.facts.content is None else 1
    if source.shape == tuple(items):
        return source
    if 0 not in items and sum(isinstance(item, dims.Symbolic) for item in items) <= 1:
        return op.Reshape.outputs(result, source, [item if isinstance(item, int) else -1 for item in items])[0]
    return op.Reshape.outputs(result, source, target, allowzero=1)[0]


def reshape_like(x: Tensor, like: Tensor) -> Tensor:
    return x if same_shape(x, like) else reshape(x, shape_of(like))


def flat(x: Tensor) -> Tensor:
    return reshape(x, count(x))


def positions(sizes: Tensor) -> Tensor:
    """A tensor of these sizes whose elements are their own row-major positions."""
    return reshape(arange(product(sizes)), sizes)


def as_matrix(x: Tensor, axis: int = -1) -> Tensor:
    """The axes before `axis` become the rows, and the others the columns."""
    if x.rank == 2 and axis in (1, -1):
        return x
    return reshape(x, count(x, 0, axis), dim(x, -1) if axis == -1 else count(x, axis))


def transpose(x: Tensor, perm: Sequence[int]) -> Tensor:
    producer = _our_producer(x, "Transpose")
    if producer is not None and "perm" in producer.attributes:
        earlier = producer.attributes["perm"].as_ints()
        x, perm = Tensor(input_of(producer)), [earlier[axis] for axis in perm]
    return x if list(perm) == sorted(perm) else op.Transpose(x, perm=list(perm))


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    """`x` may have an unknown rank, at the cost of a few nodes that read its shape."""
    if x.rank is not None:
        perm = list(range(x.rank))
        perm.insert(destination % x.rank, perm.pop(source))
        return transpose(x, perm)
    if source == destination:
        return x
    sizes, rank = shape_of(x), rank_of(x)
    start, stop = vector(source) % rank, vector(destination) % rank
    low, high = op.Min(start, stop), op.Max(start, stop) + 1
    middle = op.Where(start < stop, low + 1, high - 1)
    blocks = [sizes[:low], sizes[low:middle], sizes[middle:high], sizes[high:]]
    swapped = transpose(reshape(x, *map(product, blocks)), [0, 2, 1, 3])
    return reshape(swapped, blocks[0], blocks[2], blocks[1], blocks[3])


def flip(x: Tensor, axis: int) -> Tensor:
    return op.Slice(x, [-1], [-END], [axis], [-1])


def pad_or_crop(x: Tensor, amounts: Tensor, axes: Tensor | None) -> Tensor:
    """A negative amount cuts. OpenVINO's Pad returns nothing for one that it learns only at run time."""
    if amounts.numbers is not None:
        return op.Pad(x, amounts, None, axes)
    padded, cuts, half = op.Pad(x, op.Max(amounts, 0), None, axes), op.Max(-amounts, 0), count(amounts) // 2
    axes = arange(half) if axes is None else axes.cast(ir.DataType.INT64)
    return op.Slice(padded, cuts[:half], op.Gather(shape_of(padded), axes) - cuts[half:], axes)


def swap_last_axes(x: Tensor) -> Tensor:
    return move_axis(x, -1, -2)


def times_transposed(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix.T`, with no transposed copy."""
    return reshape(op.Gemm(as_matrix(x), matrix, transB=1), shape_of(x, 0, -1), dim(matrix, 0))


def expand(x: Tensor, like: Tensor) -> Tensor:
    """Broadcast `x` to the shape of `like`."""
    return x if same_shape(x, like) else op.Expand.outputs([x.facts.shaped(like.shape)], x, shape_of(like))[0]


def along(x: Tensor, axis: int, like: Tensor) -> Tensor:
    """The vector `x`, shaped to broadcast along one axis of `like`. An axis beyond the last counts as one of size 1."""
    trailing = vector(-axis - 1) if axis < 0 else op.Max(rank_of(like) - (axis + 1), 0)
    return reshape(x, count(x), ones_vector(trailing))


def widened(x: Tensor) -> Tensor:
    """`x` in single precision at least."""
    return x.cast(ir.DataType.DOUBLE if x.dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT)


def add_up(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(lambda total, term: total + term, terms)


def plus(x: Tensor, bias: Tensor | None) -> Tensor:
    """For a term that may be left out."""
    return x if bias is None else x + bias


def divide_by_count(x: Tensor, number: Tensor) -> Tensor:
    """Half precision cannot hold a large count, so the division is done in single."""
    wide = widened(x)
    return (wide / scalar(number).cast(wide.dtype)).cast(x.dtype)


def divide_or_zero(x: Tensor, divisor: Tensor) -> Tensor:
    """0 where the divisor is 0. The divisor is changed, not the quotient, so that no derivative meets 0 / 0."""
    is_zero = op.Equal(divisor, 0)
    return op.Where(is_zero, 0, x) / op.Where(is_zero, 1, divisor)


def assume(x: Tensor, facts: Facts) -> Tensor:
    """`x`, known from here on to have these facts."""
    if x.facts.same_as(facts):
        return x
    return op.Identity.outputs([facts], x)[0]


def _before_reshaping(x: Tensor) -> Tensor:
    producer = _our_producer(x, "Reshape")
    return x if producer is None else Tensor(input_of(producer))


def _our_producer(x: Tensor, op_type: str) -> ir.Node | None:
    """Only our own nodes are looked through: a value of the source's may be differentiated by name."""
    node = made_by(x.value, op_type)
    return node if is_ours(node) else None
